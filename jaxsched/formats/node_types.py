"""The table of node types, and a table of pods whose columns name the same resources."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxsched.cluster.model import ARCH, INSTANCE_TYPE, MAX_TYPES, ZONE, Labels, NodeType, Pods, Taint
from jaxsched.errors import InputError
from jaxsched.formats.cells import MISSING, Column, matches
from jaxsched.formats.instances_table import TOTAL
from jaxsched.formats.kubernetes.pods import OLD_LABELS
from jaxsched.formats.registry import read_table
from jaxsched.formats.tables import Table, TableOptions, comma_list, name_key, skipped_in_words
from jaxsched.formats.vectors import UNITS, Resource, parse_resources, read_resource_table

GPU, AMD_GPU = "nvidia.com/gpu", "amd.com/gpu"
MAX_AMOUNT = 1e18
CURRENCY = r"^[$€£] ?| ?([$€£]|hourly)$"
DEFAULT_LABELS = {"kubernetes.io/os": "linux", ARCH: "amd64"}
ARCHITECTURES = {"x86_64": "amd64", "x86-64": "amd64", "x86": "amd64", "aarch64": "arm64", "arm": "arm64"}
ARM_TYPES = r"(a1|[a-z]+\d+g[a-z]*)[.-]|(t2a|[cn]4a)-|Standard_[A-Z]+\d+p"  # at AWS, Google and Azure
ROLES = {  # the headings that each column may have, as `name_key` spells them
    "name": ("name", "apiname", "instancetype", "machinetype", "nodetype", "type", "instance"),
    "price": ("price", "priceperhour", "hourlyprice", "usdperhour", "eurperhour", "costperhour", "cost"),
    "max_nodes": ("maxnodes", "maxcount"),
    "labels": ("labels",),
    "taints": ("taints",),
    "zone": ("zone", ZONE),
    "arch": ("arch", "architecture", ARCH),
    "gpu_name": ("gpuname", "gpumodel"),
}
_BYTES = {"": 1, "bytes": 1} | {
    unit.lower(): Fraction(factor) for unit, factor in UNITS.items() if unit[:1].isupper() and len(unit) > 1
}
# For each resource, the stems of its headings and the units that may follow them.
_KNOWN: dict[str, tuple[str, Mapping[str, int | Fraction]]] = {
    "cpu": ("v?cpus?|cores", {"": 1, "cores": 1, "m": Fraction(1, 1000), "milli": Fraction(1, 1000)}),
    "memory": ("memory|mem|ram", _BYTES),
    "ephemeral-storage": ("ephemeralstorage", _BYTES),
    "pods": ("(?:max)?pods", {"": 1}),
    GPU: ("(?:num)?gpus?|gpucount", {"": 1}),
}


class Heading(NamedTuple):
    """What a column's name says of its amounts."""

    resource: str
    unit: Fraction = Fraction(1)
    known: bool = False
    allocatable: bool = False


def _heading(name: str) -> Heading:
    key = re.sub(r"[()\[\]]|requests?", "", name_key(name))
    for resource, (stems, units) in _KNOWN.items():
        if found := re.fullmatch(rf"(allocatable)?(?:{stems})({'|'.join(units)})", key):
            return Heading(resource, Fraction(units[found[2]]), True, bool(found[1]))
    return Heading(name.strip().casefold(), known=name.strip().casefold() == GPU)


def _resource_columns(table: Table, wanted: Collection[str]) -> dict[str, int]:
    """The column of each resource that is wanted. Of two, the one that says allocatable is taken."""
    found: dict[str, int] = {}
    for resource in wanted:
        headings = {
            i: each for i, name in enumerate(table.names) if (each := _heading(name)).resource == resource.casefold()
        }
        if len(best := [i for i in headings if headings[i].allocatable] or list(headings)) > 1:
            raise InputError(f"{table.path}: {comma_list(table.names[i] for i in best)} all give {resource}; keep one")
        found |= dict.fromkeys([resource], best[0]) if best else {}
    return found


def _exact(column: Column) -> list[Fraction | None]:
    """A column as exact fractions, with None for an empty cell."""
    numbers = column.numbers()
    if (bad := (numbers < 0) | (numbers > MAX_AMOUNT)).any():
        raise column.fault(bad, f"is not from 0 to {MAX_AMOUNT:g}")
    return [None if np.isnan(number) else Fraction(repr(number)) for number in numbers.tolist()]


def _quantities(column: Column) -> list[Fraction | None]:
    unit = _heading(column.name).unit
    parts = column.text().str.extract(rf"^(?P<number>.*\d) ?(?P<unit>{'|'.join(filter(None, UNITS))})$")
    numbers = _exact(replace(column, values=parts["number"].fillna(column.text())))
    units = [Fraction(UNITS[own]) if own else unit for own in parts["unit"].fillna("")]
    return [None if number is None else number * each for number, each in zip(numbers, units, strict=True)]


def _items(column: Column, pattern: str, example: str) -> list[list[tuple[str, ...]]]:
    """Each cell's items, between commas, semicolons or spaces, as the groups of a regular expression."""
    cells = column.text().mask(column.among(["<none>", "-"]), "").tolist()
    found = [[re.fullmatch(pattern, item) for item in re.findall(r"[^\s,;]+", cell)] for cell in cells]
    if (bad := np.array([not all(items) for items in found])).any():
        raise column.fault(bad, f"is not a list such as {example}")
    return [[item.groups("") for item in items if item] for items in found]


def _labels(columns: dict[str, Column]) -> list[Labels]:
    labels = [DEFAULT_LABELS | {INSTANCE_TYPE: name} for name in columns["name"].text()]
    for own in labels:
        own |= {ARCH: "arm64"} if re.match(ARM_TYPES, own[INSTANCE_TYPE]) else {}
    for role, key in (("arch", ARCH), ("zone", ZONE)):
        for own, value in zip(labels, columns[role].text(), strict=True) if role in columns else ():
            own |= {key: ARCHITECTURES.get(value.lower(), value.lower()) if key == ARCH else value} if value else {}
    if "labels" in columns:
        for own, pairs in zip(labels, _items(columns["labels"], "([^=]+)=([^=]*)", "pool=web disk=ssd"), strict=True):
            own |= {OLD_LABELS.get(key, key): value for key, value in pairs}
    return list(labels)


def _taints(column: Column) -> list[tuple[Taint, ...]]:
    items = _items(column, "([^=:]+)(?:=([^=:]*))?:(NoSchedule|NoExecute|PreferNoSchedule)", "gpu=true:NoSchedule")
    return [tuple(Taint(*each) for each in taints if each[2] != "PreferNoSchedule") for taints in items]


class TypeTable:
    """The table, whose columns count as resources only once the pods ask for them."""

    def __init__(self, path: Path, where: Sequence[str] = ()) -> None:
        known = [*ROLES["name"], *ROLES["price"], "cpu", "memory"]
        self.table = read_table(path, known, TableOptions(where=where), max_rows=MAX_TYPES)
        found = {role: [i for i in map(self.table.find, names) if i is not None] for role, names in ROLES.items()}
        self.roles = {role: indices[0] for role, indices in found.items() if indices}
        for role in ("name", "price"):
            self.roles[role] = self.table.index(role) if role not in self.roles else self.roles[role]
        unpriced = self.table.column(self.roles["price"]).among([*MISSING, "unavailable"])
        self.table = self.table.without(unpriced, "without a price")
        self.table = self.table.without(matches(self.table.column(self.roles["name"]).text(), TOTAL), "for a total")
        if not len(self.table):
            raise InputError(f"{path} has no node type with a price")

    def offered(self) -> list[str]:
        """Every column that may be a resource."""
        return [_heading(name).resource for i, name in enumerate(self.table.names) if i not in self.roles.values()]

    def _amounts(self, indices: Mapping[str, int]) -> dict[str, list[Fraction | None]]:
        amounts = {resource: _quantities(self.table.column(index)) for resource, index in indices.items()}
        for resource in ("cpu", "memory"):
            if any(missing := [amount is None for amount in amounts.get(resource, [])]):
                raise self.table.column(indices[resource]).fault(np.array(missing), "is missing")
        if "gpu_name" in self.roles and GPU in amounts and AMD_GPU not in amounts:
            names, gpus = self.table.column(self.roles["gpu_name"]).text(), amounts[GPU]
            amd, intel = matches(names, "(?i).*(amd|radeon).*"), matches(names, "(?i).*gaudi.*")
            for resource, own in ((AMD_GPU, amd), (GPU, ~amd & ~intel)):
                amounts[resource] = [count if has else None for count, has in zip(gpus, own, strict=True)]
        return amounts

    def _prices(self) -> list[tuple[Fraction, int | None]]:
        """Each type's price, and the most nodes of it."""
        column = self.table.column(self.roles["price"])
        limits: list[int | None] = [None] * len(self.table)
        prices = _exact(replace(column, values=column.text().str.replace(CURRENCY, "", regex=True)))
        if "max_nodes" in self.roles:
            counts = _exact(most := self.table.column(self.roles["max_nodes"]))
            if any(bad := [bool(count and count % 1) for count in counts]):
                raise most.fault(np.array(bad), "is not a whole number")
            limits = [None if count is None else int(count) for count in counts]
        if any(bad := [not price and limit is None for price, limit in zip(prices, limits, strict=True)]):
            raise column.fault(np.array(bad), "makes any number of nodes free; give a price or max_nodes, or remove it")
        return [(Fraction(price or 0), limit) for price, limit in zip(prices, limits, strict=True)]

    def _describe(self, used: Mapping[str, int]) -> str:
        names, skipped = self.table.names, self.table.skipped
        read = [f"{role} from {names[i]!r}" for role, i in used.items() if name_key(role) != name_key(names[i])]
        unused = [name for i, name in enumerate(names) if i not in used.values()]
        description = f"It takes {'; '.join(read)}. " * bool(read) + f"Not used: {comma_list(unused)}. " * bool(unused)
        return description + skipped_in_words(skipped) * bool(skipped)

    def types(self, resources: Collection[str]) -> tuple[list[NodeType], str]:
        """The types, with those of these resources that have a column; and sentences on what was read."""
        columns = {role: self.table.column(index) for role, index in self.roles.items()}
        indices = _resource_columns(self.table, dict.fromkeys([*resources, *[GPU] * (AMD_GPU in resources), "pods"]))
        amounts, labels, types = self._amounts(indices), _labels(columns), []
        taints = _taints(columns["taints"]) if "taints" in columns else [()] * len(self.table)
        for row, (name, (price, limit)) in enumerate(zip(columns["name"].text(), self._prices(), strict=True)):
            allocatable = {resource: amount for resource, each in amounts.items() if (amount := each[row]) is not None}
            types.append(NodeType(name, price, allocatable, labels[row], taints[row], limit))
        seen: dict[object, NodeType] = {}
        twice = [seen.setdefault((*sorted(t.labels.items()), t.name, t.taints, t.max_nodes), t) is not t for t in types]
        if any(unnamed := [not kind.name for kind in types]):
            raise columns["name"].fault(np.array(unnamed), "is missing; name the type, or remove the row")
        if any(twice):
            raise columns["name"].fault(np.array(twice), "is listed twice; rename one, or choose with --node-where")
        return types, self._describe(self.roles | indices)


def single_type(capacity: object, resources: Collection[str], max_nodes: int | None) -> NodeType:
    """The one type that --capacity describes, at a price of 1, so that the cost is the number of nodes."""
    spelled, allocatable = {name.casefold(): name for name in resources}, {}
    for given in parse_resources(capacity):
        heading = _heading(given.name)
        amount = Fraction(repr(given.capacity)) * (1 if given.unit else heading.unit)
        allocatable[spelled.get(heading.resource, heading.resource)] = amount
    return NodeType("node", Fraction(1), allocatable, DEFAULT_LABELS, max_nodes=max_nodes)


def read_pod_table(
    path: Path, offer: TypeTable, columns: Sequence[str], options: TableOptions
) -> tuple[list[Pods], str]:
    """Pods from a table with a column for each resource, and sentences on what was read."""
    offered = offer.offered()
    table = read_table(path, ["name", "pod", "cpu", "memory", *offer.table.names], options)
    if not len(table):
        raise InputError(f"{path} has no pods; if kubectl wrote it, check that the command worked")
    headings = {index: _heading(name) for index, name in enumerate(table.names)}
    shared = [
        each.resource
        for index, each in headings.items()
        if each.known or each.resource in offered and matches(table.column(index).text(), r"[\d.].*|").all()
    ]
    if not (indices := _resource_columns(table, [name for name in dict.fromkeys(shared) if name != "pods"])):
        raise InputError(f"{path} and {offer.table.path} share no resource; give both columns such as cpu and memory")
    types, resources = offer.types(indices)[0], []
    for resource, index in indices.items():
        most = max(kind.allocatable.get(resource, 0) for kind in types) / headings[index].unit
        # With the unit, a size that can hardly be meant in bytes is refused.
        in_bytes = _KNOWN.get(resource, ("", {}))[1] is _BYTES and most >= 2**20
        resources.append(Resource(table.names[index], float(most or MAX_AMOUNT), "Gi" * in_bytes))
        if headings[index].unit != 1 and (own := matches(table.column(index).text(), r".*\d ?[a-zA-Z]+")).any():
            raise table.column(index).fault(own, "has a unit, and so has its column's name; leave one out")
    parsed = read_resource_table(path, resources, list(columns), options)
    sizes = map(tuple, (parsed.sizes if parsed.written is None else parsed.written).tolist())
    names, pods = parsed.task_names or [f"row {row}" for row in parsed.rows], []
    for (name, size), copies in groupby(zip(names, sizes, strict=True)):
        amounts = (Fraction(str(each)) * headings[i].unit for each, i in zip(size, indices.values(), strict=True))
        pods.append(Pods(name, dict(zip(indices, amounts, strict=True)), len(list(copies))))
    return pods, parsed.description
