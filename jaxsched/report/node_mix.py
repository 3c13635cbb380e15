"""A mix of nodes as a row, in words and as tables."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import pandas as pd

from jaxsched.cluster.model import ARCH, quantity_words
from jaxsched.cluster.solve import Mix
from jaxsched.errors import counted, printable
from jaxsched.formats.clusters import NamedCluster
from jaxsched.formats.tables import comma_list
from jaxsched.report.grids import Column, Grid

HOURS_IN_A_MONTH = 730
BURSTABLE = r"t[234][ag]?\.|e2-(micro|small|medium)|Standard_B"  # at AWS, Google and Azure
MOST_NAMED = 10  # of the pods that fit nowhere, in a terminal


def _plain(amount: Fraction) -> int | float:
    return int(amount) if amount.denominator == 1 else float(amount)


def _hourly(amount: Fraction) -> str:
    return f"{float(amount):,.{2 if amount >= 100 else 4}f}"


def _monthly(amount: Fraction) -> str:
    return f"{float(amount * HOURS_IN_A_MONTH):,.2f}"


@dataclass(frozen=True)
class MixReport:
    named: NamedCluster
    mix: Mix

    @cached_property
    def resources(self) -> list[str]:
        """The resources that the placed pods request."""
        names = {name for usage in self.mix.usage for name, amount in usage.pods.items() if amount}
        return sorted(names - {"pods"}) or ["pods"]

    @cached_property
    def loads(self) -> pd.DataFrame:
        """For each node and resource, as exact fractions: `allocatable`, `requested`, `daemons` and `stranded`."""
        rows = []
        for number, (node, usage) in enumerate(zip(self.mix.nodes, self.mix.usage, strict=True)):
            for name in self.resources:
                has = self.named.cluster.types[node.type].allocatable.get(name, Fraction(0))
                pods, daemons = usage.pods.get(name, Fraction(0)), usage.daemons.get(name, Fraction(0))
                rows.append((number, node.type, name, has, pods, daemons, has - pods - daemons))
        return pd.DataFrame(
            rows, columns=["node", "type", "resource", "allocatable", "requested", "daemons", "stranded"]
        )

    @cached_property
    def _totals(self) -> pd.DataFrame:
        totals = self.loads.drop(columns=["node", "type"]).groupby("resource").sum()
        return totals.assign(share=[float(row.stranded / row.allocatable) for row in totals.itertuples()])

    @cached_property
    def by_type(self) -> dict[int, int]:
        """How many nodes each type has, from the type that costs the most in all."""
        counts, types = Counter(node.type for node in self.mix.nodes), self.named.cluster.types
        return dict(sorted(counts.items(), key=lambda item: -item[1] * types[item[0]].price))

    @cached_property
    def assignment(self) -> pd.DataFrame:
        """Each pod, in the input's order, with its node; -1 if it fits none."""
        cluster = self.named.cluster
        homes: list[list[int]] = [[] for _ in cluster.pods]
        for number, node in enumerate(self.mix.nodes):
            for index in node.pods:
                homes[index].append(number)
        rows = [
            (p.full_name, node) for p, own in zip(cluster.pods, homes, strict=True) for node in own or [-1] * p.count
        ]
        return pd.DataFrame(rows, columns=["task", "node"])

    @property
    def gap(self) -> float:
        """How far above the bound the cost is, as a share of the bound."""
        cost, bound = self.mix.cost, self.mix.lower_bound
        return 0.0 if cost == bound else float(cost / bound - 1) if bound else math.nan

    @cached_property
    def row(self) -> dict[str, Any]:
        named, mix, totals = self.named, self.mix, self._totals
        names = [named.cluster.types[node.type].name for node in mix.nodes]
        amounts = {
            "allocatable": "allocatable",
            "total_load": "requested",
            "daemon_load": "daemons",
            "stranded": "stranded",
        }
        return {
            "instance": named.name,
            "problem": "vector-packing",
            "algorithm": "best",
            "tasks": len(self.assignment),
            "nodes": len(mix.nodes),
            "objective": _plain(mix.cost),
            "lower_bound": _plain(mix.lower_bound),
            "gap": self.gap,
            "feasible": not mix.unplaced,
            "cost_per_month": float(mix.cost * HOURS_IN_A_MONTH) if named.priced else None,
            "nodes_today": named.nodes_today.total() or None,
            "cost_today": None if named.cost_today is None else float(named.cost_today),
            "seconds": mix.seconds,
            **{key: {name: _plain(each) for name, each in totals[column].items()} for key, column in amounts.items()},
            "stranded_share": totals["share"].to_dict(),
            "binding_resource": totals["share"].idxmin(),
            "nodes_by_type": dict(Counter(names).most_common()),
            "unplaced": {named.cluster.pods[index].full_name: why for index, why in mix.unplaced.items()},
            "node_types": names,
            "node_zones": [node.zone or None for node in mix.nodes],
            "task_names": self.assignment["task"].tolist(),
            "assignment": self.assignment["node"].tolist(),
        }

    def answer(self) -> list[str]:
        """The headline, and the sentences below it."""
        named, mix, placed = self.named, self.mix, int((self.assignment["node"] >= 0).sum())
        headline = f"{counted(placed, 'pod')} fit{'s' * (placed == 1)} on {counted(len(mix.nodes), 'node')}"
        headline += f", for {_hourly(mix.cost)} an hour or {_monthly(mix.cost)} a month." if named.priced else "."
        if left := len(self.assignment) - placed:
            headline = f"{counted(left, 'pod')} fit{'s' * (left == 1)} no node. The other {headline}"
        if self.gap == 0:
            bound = "No mix costs less." if named.priced else "No fewer nodes can hold them."
        elif named.priced:
            bound = f"No mix can cost less than {_hourly(mix.lower_bound)} an hour: the gap is {self.gap:.2%}."
        else:
            bound = f"At least {mix.lower_bound} are needed: the gap is {self.gap:.2%}."
        if not named.nodes_today:
            return [headline, bound]
        today = f"Today the cluster has {counted(named.nodes_today.total(), 'node')}"
        if cost := named.cost_today:
            today += f", for {_hourly(cost)} an hour or {_monthly(cost)} a month"
            change = f"{abs(float(mix.cost / cost - 1)):.1%} {'less' if mix.cost <= cost else 'more'}"
            today += f"; this mix costs {change}, with no room to spare" * (named.whole and not left)
        return [headline, bound, today + "."]

    def cautions(self) -> Iterator[str]:
        cluster = self.named.cluster
        yield from self.named.notes
        names = (cluster.types[index].name for index in self.by_type)
        if burstable := [name for name in names if re.match(BURSTABLE, name)]:
            yield (
                f"By their names, {comma_list(burstable)} are burstable, and sustain only part of their CPU at that "
                "price; to leave a type out, pass --node-where."
            )
        on_arm = (node for node in self.mix.nodes if cluster.types[node.type].labels.get(ARCH) == "arm64")
        pods = (cluster.pods[index] for node in on_arm for index in node.pods)
        if unasked := sum(all(need.key != ARCH for term in each.node_terms for need in term) for each in pods):
            yield (
                f"The mix puts {counted(unasked, 'pod')} with no stated architecture on arm64 nodes, so their images "
                "must be built for it; to rule that out, pass --node-where arch!=arm64."
            )

    def _type_grid(self) -> Grid:
        types, counts = [self.named.cluster.types[index] for index in self.by_type], list(self.by_type.values())
        pods = Counter(node.type for node in self.mix.nodes for _ in node.pods)
        costs = [kind.price * count for kind, count in zip(types, counts, strict=True)]
        columns = [Column("type", [kind.name for kind in types], True), Column("nodes", [f"{n:,}" for n in counts])]
        if any(node.zone for node in self.mix.nodes):
            zones = (Counter(node.zone for node in self.mix.nodes if node.type == index) for index in self.by_type)
            columns.append(
                Column("in zones", [comma_list(f"{z}: {n}" for z, n in each.items()) for each in zones], True)
            )
        columns.append(Column("pods", [f"{pods[index]:,}" for index in self.by_type]))
        columns += [
            Column(name, [quantity_words(name, t.allocatable.get(name, 0)) for t in types]) for name in self.resources
        ]
        if self.named.priced:
            columns.append(Column("price", [_hourly(kind.price) for kind in types]))
            columns += [Column("an hour", list(map(_hourly, costs))), Column("a month", list(map(_monthly, costs)))]
        return Grid("Nodes by type, with the resources and price of one", columns)

    def grids(self, most_named: int | None = None) -> list[Grid]:
        totals, pods = self._totals, self.named.cluster.pods
        headings = {"allocatable": "allocatable", "requested": "pods", "daemons": "DaemonSets", "stranded": "stranded"}
        columns = [Column("resource", self.resources, True)]
        for key, heading in headings.items():
            if key != "daemons" or self.named.cluster.daemons:
                columns.append(Column(heading, [quantity_words(name, totals[key][name]) for name in self.resources]))
        columns.append(Column("stranded share", [f"{totals['share'][name]:.1%}" for name in self.resources]))
        grids = [self._type_grid(), Grid("Resources of all nodes", columns)]
        if unplaced := list(self.mix.unplaced.items())[:most_named]:
            names = Column("pod", [pods[index].full_name for index, _ in unplaced], True)
            title = "Pods that fit no node" + f", the first {most_named}" * (len(unplaced) < len(self.mix.unplaced))
            grids.insert(0, Grid(title, [names, Column("reason", [why for _, why in unplaced], True)]))
        return grids

    def __str__(self) -> str:
        parts = "\n".join(self.answer()), *map(str, self.grids(MOST_NAMED)), "\n".join(self.cautions())
        return printable("\n\n".join(filter(None, parts)))
