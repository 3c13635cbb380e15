"""What `size --model` found, as rows, sentences and the commands that start it."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jaxsched.dispatch.model.fleet import Fleet, Group
from jaxsched.dispatch.model.llm.roofline import MEMORY_SHARE
from jaxsched.dispatch.model.slo import parse_slos
from jaxsched.errors import counted, printable
from jaxsched.report.grids import Column, Grid, format_metric, metric_columns, text_column
from jaxsched.report.results import Result, Row
from jaxsched.report.summary import TOKEN_METRICS, TOKEN_RATES
from jaxsched.report.words import amount, listed, slo_words

FIGURES = ("slo_values", "mean_response", "p99_response", *TOKEN_METRICS, *TOKEN_RATES, "cache_hit_rate")
TRANSFER = '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'
CONVERSIONS = {"fp8": "--quantization fp8", "fp16": "--dtype float16"}  # from weights in bf16


@dataclass(frozen=True, repr=False)
class DeploymentData(Result):
    fleet: Fleet | None
    replica_range: list[int | None]  # if the servers are as much faster, and slower, as measured ones have been
    beyond_context: float  # the share of the requests that are longer than the model allows
    _curves: Callable[[], list[Row]]  # each kind of deployment at several sizes


def deployment_row(groups: Sequence[Group], fleet: Fleet | None, figures: Row | None) -> Row:
    """The row for one kind of deployment. `fleet` is the smallest of that kind that passes, or None."""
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


def _without_splitting(rows: Sequence[Row]) -> str:
    caution = "Real split deployments mostly gave their first tokens later than predicted."
    if not (row := next((row for row in rows if row["layout"] == "colocated" and row["price"]), None)):
        return caution
    replicas = f"{counted(row['replicas'], 'replica')} of {row['tensor_parallel']} x {row['gpu']}"
    return f"{caution} Without splitting, the cheapest is {replicas}, for {amount(row['price'])} an hour."


def _advice(found: DeploymentData) -> str:
    if any(found.beyond_context > 1 - slo.share for slo in parse_slos(found.settings["slo"])):
        return (
            "No GPU would, since too many requests exceed the model's context. Give a config.json with a longer one, "
            "or shorter requests: generated lengths vary less with a lower --tokens-cv."
        )
    return "Try a faster GPU, a lower --precision or a looser SLO."


def deployment_answer(found: DeploymentData) -> list[str]:
    slos = listed([slo_words(slo, "requests") for slo in parse_slos(found.settings["slo"])])
    if not found.fleet:
        return [f"No deployment was found that would {slos}.", _advice(found)]
    row, (fewest, most) = found.rows[0], found.replica_range
    slower = f"{most:,} at the slow end" if most else "no number was found to pass at the slow end"
    spares = f" That includes {counted(spare, 'spare')} in each pool." if (spare := found.settings["spare"]) else ""
    return [
        f"The cheapest is {listed([*map(_replica_words, found.fleet.groups)])}: {counted(row['gpus'], 'GPU')}, for "
        f"{amount(row['price'])} an hour.{spares} They {slos}.",
        f"Real servers differ from the prediction. Over the speeds of four in five measured ones, it takes "
        f"{counted(fewest or found.fleet.machines, 'replica')}{' in all' * found.fleet.is_split} at the fast end, and "
        f"{slower}. One benchmark of your own narrows that: see jaxsched calibrate.",
        *([_without_splitting(found.rows)] if found.fleet.is_split else []),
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
        *metric_columns(rows, TOKEN_RATES[1:], for_page),
    ]
    slos = parse_slos(found.settings["slo"])
    for slo in slos:
        kind = "time" if slo.is_of_time else "success_rate"
        cells = [format_metric(kind, (row["slo_values"] or {}).get(str(slo))) for row in rows]
        columns.append(Column(slo.name + " (s)" * slo.is_of_time, cells))
    # A deployment can meet an SLO on one of these at any cost in the other.
    unbounded = [f"p99_{name}" for name in ("ttft", "tpot") if all(slo.measure != name for slo in slos)]
    columns += metric_columns(rows, unbounded, for_page)
    return Grid("The fewest replicas of each kind; a dash is none at up to twice the best price", columns)


def serve_command(group: Group, model: str) -> str:
    """The command that starts one replica with the limits that were simulated.

    The checkpoint is left to be named if `model` is a short name, or has weights that vLLM cannot convert as it loads.
    """
    assert group.deployment
    server, checkpoint = group.server, model.removesuffix("/config.json")
    stored, wanted = group.deployment.model.precision, group.deployment.precision
    converts = stored == "bf16" and wanted in CONVERSIONS
    is_named = "/" in model and not checkpoint.endswith(".json") and (converts or wanted == stored)
    words = [
        shlex.quote(checkpoint) if is_named else '"$MODEL"',
        f"--tensor-parallel-size {group.tensor_parallel} --max-num-seqs {server.slots}",
        f"--max-num-batched-tokens {server.batch_tokens} --gpu-memory-utilization {MEMORY_SHARE} --max-model-len auto",
    ]
    if converts:
        words.append(CONVERSIONS[wanted])
    if group.kv_precision == "fp8":
        words.append("--kv-cache-dtype fp8")
    if group.role != "both":
        words.append(f"--kv-transfer-config {shlex.quote(TRANSFER)}")
    about = [f"# Each of {_replica_words(group)}."]
    if not is_named:
        about.append(f"Set MODEL to a checkpoint in {stored if converts else wanted}.")
    if group.tensor_parallel > group.deployment.gpu.node_gpus:
        about.append("It spans several nodes, so add vLLM's flags for those.")
    if group.role == "decode":
        about.append("A proxy must send each request to a prefill replica first, and then to one of these.")
    return f"{' '.join(about)}\nvllm serve {' '.join(words)}"


def serve_commands(found: DeploymentData) -> str:
    return (
        "\n".join(serve_command(group, found.settings["model"]) for group in found.fleet.groups) if found.fleet else ""
    )


def deployment_text(found: DeploymentData) -> str:
    parts = ["\n".join(deployment_answer(found)), str(deployment_grid(found)), serve_commands(found)]
    return printable("\n\n".join(filter(None, [*parts, "\n".join(found.notes)])))
