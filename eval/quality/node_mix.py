"""The cheapest mix of nodes: beside known mixes, a plain rule and CP-SAT; and on large clusters.

It needs the `bench` extra, and JAXSCHED_SHARED must name the folder with data/ and reference/.
"""

import json
import math
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from ortools.sat.python import cp_model

import jaxsched
from eval.measuring import Rows, command, run_parts
from eval.quality.time_limits import CLOCK, run_cp_sat

SECONDS, ZONES = 10, "a,b,c"
CAPACITIES = ["allocatable_cpu_milli", "allocatable_memory_mib", "max_pods"]
PRICE_UNIT = 1e-6
Nodes = list[tuple[int, np.ndarray]]  # each node's type, and how many pods of each shape it has


def shared(name: str) -> Path:
    return Path(os.environ["JAXSCHED_SHARED"], name)


class Packing:
    """Pods by shape and node types as arrays, for the peers and for a check of every solver alike."""

    def __init__(self, pods: pd.DataFrame, types: pd.DataFrame) -> None:
        sizes = pods[["cpu_milli", "memory_mib"]].assign(pods=1).to_numpy()
        self.sizes, self.shape_of, self.counts = np.unique(sizes, axis=0, return_inverse=True, return_counts=True)
        self.capacities, self.prices = types[CAPACITIES].to_numpy(), types["usd_per_hour"].to_numpy()
        self.names = types["name"].tolist()

    def cost(self, nodes: Nodes) -> float:
        assert all((pattern @ self.sizes <= self.capacities[kind]).all() for kind, pattern in nodes)
        assert np.array_equal(sum(pattern for _, pattern in nodes), self.counts)
        return sum(self.prices[kind] for kind, _ in nodes)

    def of_row(self, row: dict[str, Any]) -> Nodes:
        patterns = np.zeros((row["nodes"], len(self.counts)), int)
        np.add.at(patterns, (row["assignment"], self.shape_of), 1)
        return list(zip(map(self.names.index, row["node_types"]), patterns, strict=True))

    def plain_rule(self) -> Nodes:
        """Fill a node of each type, largest pod first, and keep the one that holds the most for its price.

        Pods are valued by a least-squares fit of the prices to the types' CPU and memory.
        """
        rates = np.linalg.lstsq(self.capacities[:, :2] / self.prices[:, None], np.ones(len(self.prices)))[0]
        values, left, nodes = self.sizes[:, :2] @ np.abs(rates), self.counts.copy(), []
        while left.any():
            free, patterns = self.capacities.copy(), np.zeros((len(self.prices), len(left)), int)
            for shape in sorted(np.flatnonzero(left), key=lambda shape: -values[shape]):
                patterns[:, shape] = (free // self.sizes[shape]).min(1).clip(max=left[shape])
                free -= np.outer(patterns[:, shape], self.sizes[shape])
            kind = int((patterns @ values / self.prices).argmax())
            while (patterns[kind] <= left).all():
                nodes.append((kind, patterns[kind]))
                left -= patterns[kind]
        return nodes

    def cp_sat(self, start: Nodes) -> Nodes:
        """On all cores, with `start` as its hint and its fallback. Building the model is not counted in its time."""
        model, slots, unit_prices = cp_model.CpModel(), [], (self.prices / PRICE_UNIT).round().astype(int).tolist()
        for kind, pattern in [*start, *[(-1, 0 * self.counts)] * math.ceil(len(start) / 5)]:
            chosen = [model.new_bool_var("") for _ in self.prices]
            pods = [model.new_int_var(0, int(count), "") for count in self.counts]
            model.add_at_most_one(chosen)
            for needs, has in zip(self.sizes.T.tolist(), self.capacities.T.tolist(), strict=True):
                model.add(cp_model.LinearExpr.weighted_sum([*pods, *chosen], [*needs, *(-each for each in has)]) <= 0)
            for variable, hint in zip([*chosen, *pods], [*(np.arange(len(chosen)) == kind), *pattern], strict=True):
                model.add_hint(variable, int(hint))
            slots.append((chosen, pods))
        for shape, count in enumerate(self.counts.tolist()):
            model.add(sum(pods[shape] for _, pods in slots) == count)
        model.minimize(sum(cp_model.LinearExpr.weighted_sum(chosen, unit_prices) for chosen, _ in slots))
        if not (solver := run_cp_sat(model, SECONDS)):
            return start
        found = [[np.array([solver.value(each) for each in part]) for part in slot] for slot in slots]
        return [(int(chosen.argmax()), pods) for chosen, pods in found if pods.any()]


def real_pods() -> Rows:
    """Alibaba's pods that need no GPU: on the families of the known mixes, and others of them on other families."""
    pods = pd.read_csv(shared("data/vector-packing/openb_pod_list_default.csv")).query("num_gpu == 0")
    types, rows = pd.read_csv(shared("data/nodes/aws-instances.csv")), []
    known = pd.read_csv(shared("reference/node-mix.csv")).to_dict("records")
    cases: list[tuple[pd.DataFrame, str, dict]] = [
        (pods.head(each["first_cpu_only_pods"]), "7i", each) for each in known
    ]
    cases += [(pods.tail(100), "6a", {}), (pods.tail(500), "7g", {})]
    for some, family, reference in cases:
        offered = types[types["name"].str.fullmatch(rf"[cmr]{family}\.\w*large")]
        with tempfile.TemporaryDirectory() as folder:
            some.to_csv(Path(folder, "pods.csv"), index=False)
            offered.to_csv(Path(folder, "types.csv"), index=False)
            row = jaxsched.cheapest_nodes(Path(folder, "pods.csv"), Path(folder, "types.csv")).row
        packing = Packing(some, offered)
        start = packing.plain_rule()
        found = {"plain_rule": start, "cp_sat": packing.cp_sat(start), "best": packing.of_row(row)}
        rows.append(
            {"pods": len(some), "family": family}
            | {key: reference.get(key) for key in ("karpenter_like", "best_found")}
            | {name: packing.cost(nodes) for name, nodes in found.items()}
            | {"bound": row["lower_bound"], "best_seconds": row["seconds"], "cp_sat_clock": CLOCK}
        )
    return rows


def deployments(median_cpu: float, constrained: bool) -> list[dict[str, Any]]:
    """5,000 pods of 300 log-normal shapes. If `constrained`, half have rules, and there is a DaemonSet."""
    random, objects = np.random.default_rng(2026), []
    replicas = 1 + random.multinomial(4_700, random.dirichlet(np.ones(300)))
    for number, count in enumerate(replicas.tolist() + [None] * constrained):
        cpu = int(np.clip(1000 * median_cpu * random.lognormal(), 10, 60_000)) if count else 200
        requests = {"cpu": f"{cpu}m", "memory": f"{int(cpu * random.lognormal(1, 0.8)) + 16}Mi"}
        spec: dict[str, Any] = {"containers": [{"resources": {"requests": requests}}]}
        labels, rule = {"app": f"app{number}"}, random.integers(8) if constrained and count else None
        host = {"labelSelector": {"matchLabels": labels}, "topologyKey": "kubernetes.io/hostname", "maxSkew": 1}
        zone = host | {"topologyKey": "topology.kubernetes.io/zone"}
        if rule == 0:
            spec["affinity"] = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [host]}}
        elif rule in (1, 2, 3):
            spec["topologySpreadConstraints"] = [zone, host] if rule == 1 else [zone]
        template = {"metadata": {"labels": labels}, "spec": spec}
        kind = {"apiVersion": "apps/v1", "kind": "Deployment" if count else "DaemonSet"}
        objects.append(kind | {"metadata": {"name": labels["app"]}, "spec": {"replicas": count, "template": template}})
    return objects


def large() -> Rows:
    """The whole command with its defaults, on all 1,345 types."""
    rows, types = [], shared("data/nodes/aws-instances.csv")
    for median_cpu, constrained in ((0.25, False), (1, False), (8, False), (0.5, True)):
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "pods.json")).write_text(json.dumps(deployments(median_cpu, constrained)))
            flags = "--node-types", types, "--zones", ZONES, "--out", (out := Path(folder, "out"))
            seconds, gigabytes = command("solve", path, *flags, cache=Path(folder, "cache"))
            (row,) = pd.read_csv(out / "summary.csv")[["nodes", "objective", "lower_bound", "gap"]].to_dict("records")
        case = {"median_cpu": median_cpu, "constrained": constrained}
        rows.append(case | row | {"command_seconds": seconds, "command_gb": gigabytes})
    return rows


PARTS: dict[str, Callable[[], Rows]] = {"pods": real_pods, "large": large}

if __name__ == "__main__":
    run_parts("node-mix", PARTS, __doc__)
