"""The cheapest way to serve a language model within some SLOs, from its architecture and the prices of GPUs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxsched.api.deployment_search import DeploymentSearch, fleet_of
from jaxsched.api.judge import Judge, counting
from jaxsched.api.policies import PolicyLike
from jaxsched.api.setting import describe, named_policies, run_config
from jaxsched.dispatch.analysis.load import check_suited
from jaxsched.dispatch.analysis.run_length import is_open
from jaxsched.dispatch.model.checks import MAX_MACHINES, check_number
from jaxsched.dispatch.model.fleet import Fleet, Group
from jaxsched.dispatch.model.llm.architecture import architecture_of
from jaxsched.dispatch.model.llm.gpus import gpu_of
from jaxsched.dispatch.model.llm.roofline import speed_range
from jaxsched.dispatch.model.slo import parse_slos
from jaxsched.dispatch.simulate import Progress
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.trace import Trace
from jaxsched.errors import InputError
from jaxsched.report.deployments import DeploymentData, deployment_row, deployment_text
from jaxsched.report.results import Row
from jaxsched.runtime import devices

WAYS, ACROSS_NODES = (1, 2, 4, 8), 16  # of tensor parallelism; the last only for a model that needs it
DEARER = 2  # a kind of deployment is given up at this many times the best price so far
STREAMS = 4
PLOTTED = (0.8, 1, 1.25, 1.6, 2)  # sizes around each answer


class Deployment(DeploymentData):
    """What `deploy` found. `fleet` is the cheapest, or None, and `rows` has the keys of `size --model --json`."""

    def __repr__(self) -> str:
        return deployment_text(self)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the fleet file, the `vllm serve` commands, the tables, cost against latency and an HTML report."""
        from jaxsched.report.deployment_page import save_deployment

        save_deployment(self, folder, overwrite)


def _kinds(gpu: str, price: float, keys: Mapping[str, Any]) -> tuple[list[Group], str]:
    """A replica for each tensor parallelism at which the model fits this GPU, and why the last one did not."""
    kinds: list[Group] = []
    why = ""
    for ways in *WAYS, ACROSS_NODES:
        if ways == ACROSS_NODES and kinds:
            break
        try:
            kinds.append(Group(1, price=ways * price, discipline="llm", gpu=gpu, tensor_parallel=ways, **keys))
        except InputError as error:
            why = why if "fit" in why and "fit" not in str(error) else str(error)
    return kinds, why


def _all_kinds(gpus: Mapping[str, float], keys: Mapping[str, Any]) -> tuple[dict[str, list[Group]], list[str]]:
    """By GPU, with a note on each that cannot hold the model."""
    kinds, notes = {}, []
    for gpu, price in gpus.items():
        gpu_of(gpu)
        check_number(f"the price of an hour of {gpu}", price, 1e-6, 1e6)
        found, why = _kinds(gpu, price, keys)
        if found:
            kinds[gpu] = found
        else:
            notes.append(f"on {gpu}, {why}")
    if not kinds:
        raise InputError("; ".join(notes) or "name a GPU and the price of its hour, such as --gpu h100=2.5")
    return kinds, [f"O{note[1:]}." for note in notes]


def deploy(
    slo: str | Sequence[str],
    model: str,
    gpus: Mapping[str, float],
    workload: Workload | Trace,
    *,
    policy: PolicyLike | None = None,
    precision: str | None = None,
    kv_precision: str = "bf16",
    spare: int = 0,
    max_machines: int = 1024,
    streams: int | None = None,
    seed: int = 0,
    device: str = "auto",
    progress: Progress | None = None,
) -> Deployment:
    """The cheapest vLLM deployment of `model` that meets every SLO, on any of the `gpus` at their prices for an hour.

    It searches tensor parallelism, the number of replicas, and whether prefill and decoding have replicas of their
    own. `model`, `precision` and `kv_precision` are as in a fleet file, and `slo` as for `size`. The router is
    `prefix-affinity` if prompts share prefixes and else `least-request`. Each pool gets `spare` more replicas.
    """
    slos = parse_slos(slo)
    check_number("max_machines", max_machines, 2, MAX_MACHINES // 2, whole=True)
    check_number("spare", spare, 0, max_machines, whole=True)
    architecture = architecture_of(model)
    kinds, notes = _all_kinds(gpus, {"model": model, "precision": precision, "kv_precision": kv_precision})
    colocated = [kind for some in kinds.values() for kind in some]
    example = Fleet(colocated[:1])
    check_suited(workload, example)
    ((router, seeds),) = named_policies(
        policy or ("prefix-affinity" if workload.sharing else "least-request"), example
    ).items()
    config = counting(
        run_config(workload, streams or (None if isinstance(workload, Trace) else STREAMS), seed=seed), slos
    )
    search = DeploymentSearch(Judge(seeds, workload, slos, config, None), max_machines)
    rows: list[Row] = []
    fleets: list[Fleet] = []

    def with_spares(working: Fleet) -> Fleet:
        return fleet_of(working.groups, [group.count + spare for group in working.groups])

    def row_of(working: Fleet) -> Row:
        """The times are those with the spares down, and the costs include the spares."""
        whole = with_spares(working)
        row = deployment_row(working.groups, whole, search.judge.run(working, to_the_end=True))
        if row["cost_per_million_tokens"]:
            row["cost_per_million_tokens"] *= whole.price / working.price
        return row

    def record(groups: Sequence[Group], found: Fleet | None) -> None:
        rows.append(row_of(found) if found else deployment_row(groups, None, None))
        fleets.extend([found] if found else [])
        if progress:
            progress(len(rows), len(colocated) + len(kinds))

    def budget() -> float:
        return DEARER * min((with_spares(fleet).price for fleet in fleets), default=math.inf)

    with devices.use(device):
        for kind in sorted(colocated, key=lambda kind: search.least_price([kind])):
            record([kind], search.colocated(kind, budget()))
        for some in kinds.values():
            record([replace(some[0], role="prefill")], search.split(some, budget()))
        rows.sort(key=lambda row: (row["price"] or math.inf, row["layout"] != "colocated"))
        best = min(fleets, key=lambda fleet: (with_spares(fleet).price, fleet.is_split), default=None)
        ends = [search.at_speed(best, one) for one in speed_range(architecture, best.is_split)[::-1]] if best else []

    def curves() -> list[Row]:
        resized = [
            fleet.resized(size)
            for fleet in fleets
            for size in sorted({round(fleet.machines * factor) for factor in PLOTTED})
            if len(fleet.groups) <= size <= max_machines
        ]
        with devices.use(device):
            return [*map(row_of, resized)]

    settings, more = describe(workload, best or example, config, is_open(workload))
    settings |= {"slo": ", ".join(map(str, slos)), "model": model, "gpus": dict(gpus), "policy": router, "spare": spare}
    notes += ["Replicas whose KV cache cannot hold the longest request were passed over."] * bool(search.too_small)
    if search.beyond_context:
        notes.append(
            f"The model's context of {architecture.context_tokens:,} tokens is too short for "
            f"{100 * search.beyond_context:.2g}% of the requests. They are rejected, and count against every SLO."
        )
    counts = [with_spares(end).machines if end else None for end in ends]
    fleet = best and with_spares(best)
    return Deployment(rows, settings, [*notes, *more], [], fleet, counts, search.beyond_context, curves)
