"""What `size --model` found, as rows, sentences and the commands that start it."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jaxsched.dispatch.model.fleet import Fleet, Group
from jaxsched.dispatch.model.llm.roofline import MEMORY_SHARE
from jaxsched.dispatch.model.slo import parse_slos
from jaxsched.errors import counted, printable
from jaxsched.report.grids import Column, Grid, figure, figure_columns, text_column
from jaxsched.report.results import Result, Row
from jaxsched.report.summary import TOKEN_METRICS, TOKEN_RATES
from jaxsched.report.words import amount, listed, slo_words

FIGURES = ("slo_values", "mean_response", "p99_response", *TOKEN_METRICS, *TOKEN_RATES, "cache_hit_rate")
TRANSFER = '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'


@dataclass(frozen=True, repr=False)
class DeploymentData(Result):
    fleet: Fleet | None
    replica_range: list[int | None]  # if the servers are as much faster, and slower, as measured ones have been
    _curves: Callable[[], list[Row]]  # each kind of deployment at several sizes


def deployment_row(groups: Sequence[Group], fleet: Fleet | None, figures: Row | None) -> Row:
    """For a kind of deployment, and the `fleet` of that kind if there is one."""
    last, first = (fleet.groups if fleet else groups)[-1], (fleet.groups if fleet else groups)[0]
    split = first.role != "both"
    return {
        "gpu": last.gpu,
        "layout": "split" if split else "colocated",
        "tensor_parallel": last.tensor_parallel if fleet or not split else None,
        "replicas": fleet and last.count,
        "prefill_tensor_parallel": first.tensor_parallel if fleet and split else None,
        "prefill_replicas": first.count if fleet and split else None,
        "gpus": fleet and sum(group.count * group.tensor_parallel for group in fleet.groups),
        "price": fleet and fleet.price,
        **{name: (figures or {}).get(name) for name in FIGURES},
    }


def kind_words(row: Row) -> str:
    if row["layout"] == "colocated":
        return f"{row['gpu']}, TP {row['tensor_parallel']}"
    ways = f", TP {row['prefill_tensor_parallel']} + {row['tensor_parallel']}" if row["gpus"] else ""
    return f"{row['gpu']}, split{ways}"


def _replica_words(group: Group) -> str:
    role = "" if group.role == "both" else f"{group.role} "
    return f"{counted(group.count, f'{role}replica')} of {group.tensor_parallel} x {group.gpu}"


def deployment_answer(found: DeploymentData) -> list[str]:
    slos = listed([slo_words(slo, "requests") for slo in parse_slos(found.settings["slo"])])
    if not found.fleet:
        return [f"No deployment was found that would {slos}.", "Try a faster GPU, a lower --precision or a looser SLO."]
    row, (fewest, most) = found.rows[0], found.replica_range
    slower = f"{most:,} if they are slower" if most else "no number passes if they are slower"
    return [
        f"The cheapest is {listed([*map(_replica_words, found.fleet.groups)])}: {counted(row['gpus'], 'GPU')}, for "
        f"{amount(row['price'])} an hour. They {slos}.",
        f"It takes {counted(fewest or found.fleet.machines, 'replica')} if your servers are faster than predicted, and "
        f"{slower}, within the range of four in five measured servers. One benchmark of your own narrows that: see "
        "jaxsched calibrate.",
    ]


def deployment_grid(found: DeploymentData, *, for_page: bool = False) -> Grid:
    rows: list[Row] = [row | {"kind": kind_words(row)} for row in found.rows]

    def replicas(row: Row) -> str:
        return " + ".join(f"{count:,}" for count in (row["prefill_replicas"], row["replicas"]) if count) or "-"

    columns = [
        text_column("deployment", rows, "kind"),
        Column("replicas", [*map(replicas, rows)]),
        Column("GPUs", [f"{row['gpus']:,}" if row["gpus"] else "-" for row in rows]),
        Column("price an hour", [amount(row["price"]) if row["gpus"] else "-" for row in rows]),
        *figure_columns(rows, TOKEN_RATES[1:], for_page),
    ]
    for slo in parse_slos(found.settings["slo"]):
        kind = "time" if slo.is_of_time else "success_rate"
        cells = [figure(kind, (row["slo_values"] or {}).get(str(slo))) for row in rows]
        columns.append(Column(slo.name + " (s)" * slo.is_of_time, cells))
    return Grid("The fewest replicas of each kind; a dash is none at up to twice the best price", columns)


def serve_command(group: Group, model: str) -> str:
    """Starts one replica with the limits that were simulated. A short name leaves the checkpoint to be named."""
    server, checkpoint = group.server, model.removesuffix("/config.json")
    words = [
        shlex.quote(checkpoint) if "/" in model else '"$MODEL"',
        f"--tensor-parallel-size {group.tensor_parallel} --max-num-seqs {server.slots}",
        f"--max-num-batched-tokens {server.batch_tokens} --gpu-memory-utilization {MEMORY_SHARE} --max-model-len auto",
    ]
    if group.precision == "fp8" and group.deployment and group.deployment.model.precision == "bf16":
        words.append("--quantization fp8")
    if group.kv_precision == "fp8":
        words.append("--kv-cache-dtype fp8")
    if group.role != "both":
        words.append(f"--kv-transfer-config {shlex.quote(TRANSFER)}")
    weights = f", from a checkpoint in {group.precision}" if group.precision not in (None, "fp8") else ""
    return f"# Each of {_replica_words(group)}{weights}\nvllm serve {' '.join(words)}"


def serve_commands(found: DeploymentData) -> str:
    return (
        "\n".join(serve_command(group, found.settings["model"]) for group in found.fleet.groups) if found.fleet else ""
    )


def deployment_text(found: DeploymentData) -> str:
    parts = ["\n".join(deployment_answer(found)), str(deployment_grid(found)), serve_commands(found)]
    return printable("\n\n".join(filter(None, [*parts, "\n".join(found.notes)])))
