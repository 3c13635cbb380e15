"""The formats that tables come in, and the one function that reads any of them."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from jaxsched.errors import InputError, printable
from jaxsched.formats import logs, proxies
from jaxsched.formats.binary import read_parquet, read_workbook
from jaxsched.formats.cells import Column, text_cells
from jaxsched.formats.delimited import read_delimited
from jaxsched.formats.json_records import read_json
from jaxsched.formats.layouts import LAYOUT_COLUMNS, with_layout
from jaxsched.formats.opening import MAX_FILE, ending, reading, text_blocks
from jaxsched.formats.spans import SPAN_COLUMNS, outermost_spans
from jaxsched.formats.tables import (
    BLANK,
    NOT_IN_FORMAT,
    ReadRequest,
    Table,
    TableOptions,
    column_in_words,
    comma_list,
    name_key,
)

MAX_ROWS = 20_000_000  # of a file, whether they are kept or not
MAX_ROW_BYTES = 200  # in the columns that are read, on average, once they hold MAX_FILE in all


@dataclass(frozen=True)
class Format:
    read: Callable[[ReadRequest], Iterator[Table]]  # yields the table in parts, each with all the names found so far
    endings: Sequence[str] = ()
    opening: str | None = None  # a regular expression for the first lines, used if the ending is not known
    finish: Callable[[Table], Table] = lambda table: table  # does what needs all the rows


# A request's line may begin with a syslog or container prefix, or a list of addresses, but not with a table's cells.
_PREFIX = r"(?m)^(?:[^\t;,|\n]|[,|] )*?"
OPENING_LINES = 100  # A server's first request may follow other messages.
FORMATS = {
    "csv": Format(read_delimited, [".csv"]),
    "tsv": Format(read_delimited, [".tsv"]),
    "json": Format(read_json, [".json", ".jsonl", ".ndjson"], r'(?m)\A\s*(\{\s*"|\[\s*[{\[])|^\{"[^"]+":'),
    "parquet": Format(read_parquet, [".parquet", ".pq"]),
    "xlsx": Format(read_workbook, [".xlsx", ".xlsm"]),
    "swf": Format(logs.read_swf, [".swf"], r"\A; *Version:", finish=logs.describe_swf),
    "sacct": Format(logs.read_sacct, (), rf"\A\n*(.*\n{logs.RULE}\n|.*\bJobID(Raw)?\||.*\|JobID)"),
    "haproxy": Format(proxies.read_haproxy, (), _PREFIX + proxies.HAPROXY),
    "envoy": Format(proxies.read_envoy, (), _PREFIX + proxies.ENVOY),
    "traefik": Format(proxies.read_traefik, (), _PREFIX + proxies.TRAEFIK),
    "nginx": Format(proxies.read_nginx, (), _PREFIX + proxies.NGINX, proxies.with_nginx_roles),
    "junit": Format(logs.read_junit, [".xml"]),
    "spaces": Format(logs.read_spaces),
    "pattern": Format(logs.read_pattern),
}
ENDINGS = {end: name for name, each in FORMATS.items() for end in each.endings}


def _choose_format(request: ReadRequest) -> tuple[str, ReadRequest]:
    options = request.options
    if options.pattern is not None:
        if options.format not in (None, "pattern"):
            raise InputError("--format and --pattern both say how to read the file; pass one")
        return "pattern", request
    if options.format is not None:
        name = options.format.lower().lstrip(".")
        if (name := ENDINGS.get(f".{name}", name)) not in FORMATS:
            raise InputError(f"--format must be one of {', '.join(FORMATS)}, not {options.format!r}")
        return name, request
    if ending(request.path) in ENDINGS:
        return ENDINGS[ending(request.path)], request
    block = next(request.blocks, "")
    head = "\n".join(line[:2000] for line in block.split("\n", OPENING_LINES)[:OPENING_LINES])
    name = next((name for name, each in FORMATS.items() if each.opening and re.search(each.opening, head)), "csv")
    return name, replace(request, blocks=chain([block], request.blocks))


def _joined(path: Path, parts: Iterator[Table], limit: int) -> Table:
    read, skipped, rows, size = [], Counter[str](), 0, 0
    for part in parts:
        read.append(part)
        skipped.update(part.skipped)
        rows, size = rows + len(part), size + sum(column.nbytes for column in part.cells.values())
        if rows > limit or rows + skipped.total() > 2 * MAX_ROWS:
            raise InputError(f"{path} has more than {limit:,} rows, the limit; use a part of it")
        if size > MAX_FILE + rows * MAX_ROW_BYTES:
            raise InputError(f"{path}: the columns in use hold over {MAX_FILE // 10**6} MB of very long cells")
    if not read:
        return Table(path, [], {}, np.zeros(0, int))
    del skipped[BLANK]
    cells = {
        i: pd.concat(
            [part.cells[i] if i in part.cells else text_cells([""] * len(part)) for part in read], ignore_index=True
        )
        for i in read[-1].cells
    }
    names = [printable(name) for name in read[-1].names]
    return replace(
        read[-1], names=names, cells=cells, rows=np.concatenate([part.rows for part in read]), skipped=+skipped
    )


def _conditions(where: Sequence[str]) -> dict[tuple[str, str], list[str]]:
    """The values for each column and sign. Several that one column should equal are alternatives."""
    values = defaultdict(list)
    for condition in [where] if isinstance(where, str) else where:
        if not (found := re.fullmatch(r"\s*([^=<>]+?)\s*(!=|=)=?(.*)", condition, re.DOTALL)):
            raise InputError(f"--where {condition!r} is neither COLUMN=VALUE nor COLUMN!=VALUE")
        values[found[1], found[2]].append(found[3].strip())
    return values


def _equal(column: Column, value: str) -> np.ndarray:
    """The cells that are `value`, perhaps with ".0" after it; or, if none is, those that differ from it in case."""
    text = column.text()
    found = text.isin([value, value + ".0"] if value.isdecimal() else [value])
    return (found if found.any() else text.str.lower() == value.lower()).to_numpy(bool)


def _filtered(table: Table, name: str, sign: str, values: list[str]) -> Table:
    column = replace(table, unknown=None).column(name)
    equal = np.any([_equal(column, value) for value in values], axis=0)
    unwanted, choices = ~equal if sign == "=" else equal, " or ".join(value or "empty" for value in values)
    if len(table) and unwanted.all():
        seen = comma_list(column.text().unique()[:50])
        raise InputError(
            printable(f"{table.path}: --where {name}{sign}{values[0]} leaves no row; the values are {seen}")
        )
    return table.without(unwanted, f"whose {column_in_words(column.name)} is {'not ' * (sign == '=')}{choices}")


def read_table(
    path: str | Path,
    known: Collection[str] = (),
    options: TableOptions | None = None,
    *,
    only_known: bool = False,
    helpful: Collection[str] = (),
    max_rows: int = MAX_ROWS,
    max_text: int = MAX_FILE,
) -> Table:
    """Read a file in any of the formats. Each row below its header is kept, counted as skipped, or refused.

    `known` are the column names that the caller expects, which mark the header among title rows. `only_known` leaves
    unread all columns but those and the `helpful` ones, which saves memory on a long file. `max_rows` limits the rows
    that are kept, and `max_text` the characters after unzipping.
    """
    path, options = Path(path), options or TableOptions()
    conditions = _conditions(options.where)
    keys = frozenset(map(name_key, [*known, *(name for name, _ in conditions), "JobID", *["1"] * (not options.header)]))
    others = frozenset(map(name_key, [*helpful, *LAYOUT_COLUMNS, *SPAN_COLUMNS, *logs.SLURM_COLUMNS]))
    with reading(path):
        name, request = _choose_format(
            ReadRequest(path, text_blocks(path, max_text), options, keys, only_known, others)
        )
        table = _joined(path, FORMATS[name].read(request), MAX_ROWS if conditions else max_rows)
    if table.skipped[NOT_IN_FORMAT] and table.skipped[NOT_IN_FORMAT] == table.skipped.total() + len(table):
        raise InputError(f"{path}: no line fits the {name} format; describe the lines with --pattern")
    table = replace(table, format=name)
    table = whole = with_layout(logs.finished_slurm_jobs(FORMATS[name].finish(table))) if len(table) else table
    for (column, sign), values in conditions.items():
        table = _filtered(replace(table, unfiltered=whole), column, sign, values) if table.names else table
    table = outermost_spans(table)
    if len(table) > max_rows:
        raise InputError(f"{path} has more than {max_rows:,} rows, the limit; use a part of it")
    if not only_known:
        # A separator at the end of every row makes a column with neither name nor content.
        real = [i for i in table.cells if table.names[i] or not table.column(i).among([""]).all()]
        cells = {new: table.cells[i] for new, i in enumerate(real)}
        table = replace(table, names=[table.names[i] for i in real], cells=cells)
    return table
