"""Tasks that need several resources: a table with a column for each, in Kubernetes's quantities, or a .vbp file."""

import re
from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from functools import partial, reduce
from itertools import islice
from operator import add
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxsched.batch.instance import MAX_SIZE
from jaxsched.batch.problems.vector_packing import MAX_RESOURCES
from jaxsched.errors import InputError
from jaxsched.formats.cells import NUMBER, Column, matches, text_cells
from jaxsched.formats.instances_table import Parsed, read_task_table, sizes_in
from jaxsched.formats.instances_text import Words
from jaxsched.formats.opening import warn
from jaxsched.formats.tables import Table, TableOptions

_MULTIPLES = {
    **{prefix: Decimal(1000) ** power for power, prefix in enumerate("kMGTPE", 1)},
    **{f"{prefix}i": Decimal(1024) ** power for power, prefix in enumerate("KMGTPE", 1)},
}
UNITS = {
    **{"": Decimal(1), "m": Decimal("1e-3"), "u": Decimal("1e-6"), "n": Decimal("1e-9"), "K": Decimal(1000)},
    **_MULTIPLES,
    **{f"{prefix}B": factor for prefix, factor in _MULTIPLES.items()},
}
_UNIT = "|".join(filter(None, UNITS))
ABSENT = ["", "-", "<none>"]
FINISHED = ["succeeded", "failed", "completed", "evicted"]  # a pod that has ended holds no resources
EXAMPLE = "cpu=96,memory=384Gi"


class Resource(NamedTuple):
    name: str
    capacity: float  # of one node, with the unit multiplied out
    unit: str = ""  # in which the capacity was given

    def in_words(self, amount: float, digits: int = 12) -> str:
        rounded = float(f"{amount / float(UNITS[self.unit]):.{digits}g}")
        return f"{rounded:,.15g}{self.unit}"


def parse_resources(capacity: object) -> list[Resource]:
    """The resources of a node, from text such as "cpu=96,memory=384Gi" or from a mapping."""
    pairs = [item.rpartition("=")[::2] for item in str(capacity).split(",")]
    resources = []
    for name, value in capacity.items() if isinstance(capacity, Mapping) else pairs:
        name, found = str(name).strip(), re.fullmatch(rf"(?P<number>{NUMBER}) ?(?P<unit>{_UNIT}|)", str(value).strip())
        if not name:
            raise InputError(f"--capacity names each resource's column, as in {EXAMPLE}; {value!r} has no name")
        if not found or not 0 < float(found["number"]) * float(UNITS[found["unit"]]) <= MAX_SIZE:
            raise InputError(f"--capacity: {name} must be a positive quantity such as 96 or 384Gi, not {value!r}")
        resources.append(Resource(name, float(Decimal(found["number"]) * UNITS[found["unit"]]), found["unit"]))
    if not 1 <= len(resources) <= MAX_RESOURCES:
        raise InputError(f"--capacity names {len(resources)} resources; the limit is 1 to {MAX_RESOURCES}")
    return resources


def _check_units(column: Column, resource: Resource, units: np.ndarray, amounts: list[Decimal]) -> None:
    """Refuse quantities whose unit, or lack of one, is far from the capacity's, such as `512m` of memory."""
    large = np.isin(units, [unit for unit, factor in UNITS.items() if factor > 1])
    if large.any() and not resource.unit and np.median(np.array(amounts, float)[large]) > resource.capacity:
        mend = f"give the capacity one too, as in {resource.name}={resource.capacity:g}{units[large][0]}"
        raise column.fault(large, f"has a unit; {mend}")
    milli = units == "m"
    if milli.any() and not resource.unit and max(1, *map(float, amounts)) <= resource.capacity / 1000:
        mend = f"give the capacity a unit too, as in {resource.name}={resource.capacity:g}m"
        raise column.fault(milli, f"is in thousandths, and the capacity seems to be as well; {mend}")
    if UNITS[resource.unit] > 1 and (large.any() or UNITS[resource.unit] > 1024):
        # A plain number beside gigabytes is a count of bytes only if it is large.
        tiny = ~large & np.array([0 < amount < resource.capacity / 2**20 for amount in amounts])
        if tiny.any():
            mend = "give it a unit such as Mi or Gi, or write the sizes and the capacity without units"
            raise column.fault(
                tiny, f"is next to nothing beside a capacity of {resource.in_words(resource.capacity)}; {mend}"
            )


def _lists_containers(table: Table, indices: list[int]) -> bool:
    """Whether commas separate the requests of a pod's containers, as in kubectl's `500m,100m`."""
    columns = [table.column(i) for i in indices]
    if any(matches(column.text(), rf".*(\d({_UNIT})|<none>),.+").any() for column in columns):
        return table.separator != ";"  # semicolons go with decimal commas
    # A leading 0 or a unit shows that commas are decimal marks, and groups of three digits are thousands.
    decimal = table.separator == ";" or any(matches(each.text(), r"0,\d+|\d+,\d+ ?\pL+").any() for each in columns)
    for column in () if decimal else columns:
        listed = matches(column.text(), r"[\d.]+(,[\d.]+)+") & ~matches(column.text(), r"\d{1,3}(,\d{3})+(\.\d+)?")
        if listed.any():
            raise column.fault(listed, "may be a decimal or the requests of two containers; write one number")
    return False


def _amounts(column: Column, resource: Resource) -> list[Decimal]:
    """Quantities with their units multiplied out. Like Kubernetes, it takes an absent request for 0."""
    if re.search("(?i)cpu|core|mem|ram", resource.name) and (blank := column.among([""])).any():
        raise column.fault(blank, "is empty; fill it in, with 0 if nothing is requested")
    if (absent := column.among(ABSENT)).any():
        count = f"{absent.sum():,} of {len(absent):,} rows, first in row {column.rows[absent][0]}"
        warn(column.path, f"{column.name} is empty in {count}; that counts as 0")
    text = column.text().mask(absent, "0")
    parts = text.str.extract(rf"^(?P<number>.*?\d) ?(?P<unit>{_UNIT})$")
    if (unknown := ~matches(text, rf".*\d\.?|.*\d ?({_UNIT})")).any():
        raise column.fault(unknown, "is not a quantity such as 4, 500m or 2Gi")
    bare, units = replace(column, values=parts["number"].fillna(text)), parts["unit"].fillna("").to_numpy(str)
    bare.numbers()  # refuses what is infinite, before any exact arithmetic on it
    amounts = [Decimal(number) * UNITS[unit] for number, unit in zip(bare.plain_numbers(), units, strict=True)]
    _check_units(column, resource, units, amounts)
    return amounts


def _parts(column: Column, resource: Resource, lists: bool) -> list[list[Decimal]]:
    """The quantities in each cell, of which there may be several if `lists` is true."""
    cells = [cell.split(",") if lists else [cell] for cell in column.text().tolist()]
    counts, parts = list(map(len, cells)), text_cells([part.strip() for cell in cells for part in cell])
    each = iter(_amounts(replace(column, values=parts, rows=np.repeat(column.rows, counts)), resource))
    return [list(islice(each, count)) for count in counts]


def _requests(table: Table, index: int, resource: Resource, lists: bool) -> pd.Series:
    """Each pod's request as an exact plain number: its containers' sum, or its largest init container's if more."""
    amounts = [reduce(add, parts) for parts in _parts(table.column(index), resource, lists)]
    if (init := table.find(f"init {table.names[index]}")) is not None:
        column = table.column(init)
        column = replace(column, values=column.text().mask(column.among(ABSENT), "0"))
        amounts = [max(amount, *parts) for amount, parts in zip(amounts, _parts(column, resource, True), strict=True)]
    # Digits and an exponent read the same whatever the file's decimal mark.
    powers = [min(int(amount.as_tuple().exponent), 0) for amount in amounts]
    spelled = [f"{x.scaleb(-power):f}" + f"e{power}" * bool(power) for x, power in zip(amounts, powers, strict=True)]
    return text_cells(spelled)


def _with_plain_amounts(resources: list[Resource], table: Table) -> Table:
    indices = [table.index(resource.name) for resource in resources]
    if len(set(indices)) < len(indices):
        twice = next(table.names[i] for i in indices if indices.count(i) > 1)
        raise InputError(f"--capacity names {twice} twice; give each resource once")
    for index in (index for index in map(table.find, ("phase", "status")) if index is not None):
        table = table.without(table.column(index).among(FINISHED), "for pods that have ended")
    if not len(table):
        raise InputError(f"{table.path} has only pods that have ended")
    lists, pairs = _lists_containers(table, indices), zip(indices, resources, strict=True)
    plain = {i: _requests(table, i, resource, lists) for i, resource in pairs}
    return replace(table, cells={**table.cells, **plain})


def read_resource_table(path: Path, resources: list[Resource], columns: list[str], options: TableOptions) -> Parsed:
    if any(not column.startswith(("name=", "task=", "count=")) for column in columns):
        raise InputError("--capacity names the columns of the resources; --column takes only name= and count= here")
    columns = [*columns, *(f"size={resource.name}" for resource in resources)]
    parsed = read_task_table(
        path, True, columns, options, packing=True, prepare=partial(_with_plain_amounts, resources)
    )
    return replace(parsed, node_names=None)


def read_vbp(path: Path, problem: str) -> tuple[Parsed, list[Resource]]:
    """The number of resources, their capacities, the number of kinds of task, and each kind's sizes and count."""
    words = Words(path, problem)
    if (width := words.count(0, "resources")) > MAX_RESOURCES:
        raise words.fault(0, f"the header promises {width:,} resources, and the limit is {MAX_RESOURCES}")
    resources = [Resource(f"resource {number}", words.capacity(number)) for number in range(1, width + 1)]
    kinds, first = words.count(width + 1, "kinds of task"), width + 2
    if len(words) - first != kinds * (width + 1):
        promised = f"{kinds:,} rows of {width} sizes and a count, but {len(words) - first:,} numbers follow"
        raise words.fault(width + 1, f"the header promises {promised}; mend the count or the short row")
    rows = words.rows[first:].reshape(kinds, -1)
    if (split := np.flatnonzero(rows[:, 0] != rows[:, -1])).size and words.widths[-1] > 1:
        raise words.fault(first + split[0] * (width + 1), f"a row has {width} sizes and a count; mend this one")
    sizes, written = sizes_in(words.column("size", slice(first, None)))
    written = None if written is None else written.reshape(kinds, -1)[:, :-1]
    parsed = Parsed(sizes.reshape(kinds, -1)[:, :-1], rows[:, 0], written)
    return parsed.repeated(words.column("count", slice(first + width, None, width + 1))), resources
