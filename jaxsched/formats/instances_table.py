"""A table of tasks: an optional column of names, and a size for each task or for each task and node."""

import re
import warnings
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from jaxsched.batch.instance import MAX_CELLS, MAX_SIZE, MAX_TASKS
from jaxsched.errors import InputError, InputWarning
from jaxsched.formats.cells import Column, matches
from jaxsched.formats.tables import Table, name_key, open_text, read_table

NAME_WORDS = ("name", "task", "job", "item", "id", "label", "index", "file", "test")
NAME_COLUMNS = [*NAME_WORDS, *(word + end for word in NAME_WORDS for end in ("name", "id", "s"))]
SIZE_COLUMNS = ["size", "time", "length", "duration", "weight", "load", "runtime", "processingtime", "demand"]
NOTE_COLUMNS = ("note", "notes", "remark", "remarks", "comment", "comments", "description")
TOTALS = ("total", "sum", "grandtotal", "totals")
NUMERIC = r"[+\-\x{2212}]?[.,]?\d[\d.,' ]*([eE][+-]?\d+)?"


@dataclass
class Parsed:
    """One instance as a file gives it."""

    sizes: np.ndarray
    rows: np.ndarray  # where each task is in the file
    written: np.ndarray | None = None
    name: str = ""
    nodes: int | None = None
    capacity: float | None = None
    task_names: list[str] = field(default_factory=list)
    node_names: list[str] | None = None


@dataclass(frozen=True)
class Cells(Column):
    """Several columns as one, row by row, so that they share one reading of decimal marks."""

    names: tuple[str, ...] = ()

    def fault(self, bad: np.ndarray, why: str) -> InputError:
        name = self.names[int(np.argmax(bad)) % len(self.names)]
        return Column(self.path, name, self.values, self.rows).fault(bad, why)


def sizes_in(column: Column) -> tuple[np.ndarray, np.ndarray | None]:
    """A column's sizes, and their text if a float may not hold all its digits."""
    sizes = column.numbers()
    if np.isnan(sizes).any():
        raise column.fault(np.isnan(sizes), "is missing; give every task a size")
    if (sizes < 0).any():
        raise column.fault(sizes < 0, "is negative; a size is zero or more")
    if (sizes > MAX_SIZE).any():
        raise column.fault(sizes > MAX_SIZE, f"is past the limit of {MAX_SIZE:g}; use a larger unit")
    if (column.text().str.len() <= 15).all():
        return sizes, None
    # What a float rounds to zero is zero, or an exponent of many digits would take forever to write out.
    return sizes, np.where(sizes == 0, "0", column.plain_numbers().to_numpy(object))


def _numeric(text: pd.Series) -> np.ndarray:
    return matches(text, NUMERIC)


def _is_number(name: str) -> bool:
    return re.fullmatch(NUMERIC.replace(r"\x{2212}", "\u2212"), name) is not None


def _counts(labels: list[str]) -> bool:
    """Whether these are 0, 1, 2, ... or 1, 2, 3, ..."""
    return any(labels == [str(first + i) for i in range(len(labels))] for first in (0, 1))


def _name_columns(table: Table, chosen: list[int]) -> list[int]:
    """The columns that label tasks: those called so, or else a first one with no heading or no numbers."""
    found = [i for i, name in enumerate(table.names) if name_key(name) in NAME_COLUMNS and i not in chosen]
    unnamed = not table.names[0] or table.names[0].startswith("Unnamed: ")
    if 0 not in chosen + found and name_key(table.names[0]) not in SIZE_COLUMNS:
        found += [0] if unnamed or not _numeric(table.cells[0]).any() else []
    return found if len(table.names) > 1 else []


def _size_column(table: Table, others: list[int]) -> int:
    known = [i for i in others if re.split(r"\s*[(\[]", name_key(table.names[i]))[0] in SIZE_COLUMNS]
    candidates = known or [i for i in others if _numeric(table.cells[i]).any()] or others
    if len(candidates) != 1:
        names = ", ".join(table.names[i] for i in candidates or range(len(table.names)))
        raise InputError(
            f"{table.path}: which column holds the sizes ({names[:200]})? Pass --column NAME; "
            "or, if there is one for each node, choose an unrelated problem"
        )
    return candidates[0]


def _check_header(table: Table, labels: list[int], sizes: list[int]) -> None:
    """Refuse a first row of data, which would be lost as a header, and text or row numbers in place of a node."""
    headings = [table.names[i] for i in sizes]
    titled = any(name_key(table.names[i]) in (*NAME_COLUMNS, "") for i in labels)
    if any(map(_is_number, headings)) and not (titled and len(sizes) > 1):
        raise InputError(f"{table.path} starts with numbers and not names; put a header such as task,size above them")
    for i in sizes:
        if len(sizes) > 1 and not _numeric(table.cells[i]).any():
            why = "is not a number; if that column is no node, name those that are with --column"
            raise table.column(i).fault(np.ones(1, bool), why)
    first = table.cells[sizes[0]]
    if not labels and len(sizes) > 1 and len(first) > 2 and _counts(first.tolist()):
        raise InputError(
            f"{table.path}: column {headings[0]!r} may be a node or number the tasks; "
            "call it task, or name each node's column with --column"
        )


def _warn_of_blanks(table: Table) -> None:
    """In a lone column, a missing size looks like a blank line."""
    with open_text(table.path) as file:
        lines = islice(enumerate(file, 1), table.rows[0] - 2, table.rows[-1])
        blank = next((row for row, line in lines if not line.strip(' ",;\t\n')), None)
    if blank:
        message = f"{table.path}, row {blank}: blank rows are no tasks; if a size is missing there, fill it in"
        warnings.warn(message, InputWarning, stacklevel=2)


def _is_total(path: Path, label: str, last: np.ndarray, rest: np.ndarray) -> bool:
    found = name_key(label.rstrip(":")) in TOTALS and len(rest) > 0 and np.allclose(last, rest.sum(0), 1e-6, 0)
    if found:
        warnings.warn(f"{path}: left out {label!r}, which is the sum of the others", InputWarning, stacklevel=2)
    return bool(found)


def read_task_table(path: Path, unrelated: bool, columns: list[str]) -> Parsed:
    table = read_table(path, [*NAME_COLUMNS, *SIZE_COLUMNS, *columns], max_rows=MAX_TASKS)
    if len(columns) > 1 and not unrelated:
        raise InputError("this problem has one size for each task; pass --column once")
    chosen = [table.names.index(table.column(name).name) for name in columns]
    labels = _name_columns(table, chosen)
    others = [i for i, name in enumerate(table.names) if i not in labels and name_key(name) not in NOTE_COLUMNS]
    if not len(table) and not any(map(_is_number, table.names)):
        raise InputError(f"{path} has no tasks under its header")
    if not others:
        raise InputError(f"{path} has no column of sizes, only {', '.join(table.names)}")
    if not chosen:
        chosen = others if unrelated else [_size_column(table, others)]
        _check_header(table, labels, chosen)
        if unrelated and len(chosen) == 1:
            raise InputError(f"{path} has one size for each task, and this problem needs a column for each node")
    if len(table) * len(chosen) > MAX_CELLS:
        raise InputError(f"{path} has {len(table) * len(chosen):,} sizes, past the limit of {MAX_CELLS:,}")
    if len(table.names) == 1:
        _warn_of_blanks(table)
    headings = [table.names[i] or f"column {i + 1}" for i in chosen]
    by_row = np.arange(len(table) * len(chosen)).reshape(len(chosen), -1).T.ravel()
    text = pd.concat([table.cells[i] for i in chosen]).take(by_row).reset_index(drop=True)
    sizes, written = sizes_in(Cells(path, "", text, table.rows.repeat(len(chosen)), table.separator, tuple(headings)))
    sizes = sizes.reshape(len(table), -1)
    # Of several label columns, one with words says more than one with numbers.
    names = table.cells[min(labels, key=lambda i: _numeric(table.cells[i]).all())].tolist() if labels else []
    tasks = len(table) - bool(names and _is_total(path, names[-1], sizes[-1], sizes[:-1]))
    nodes = len(chosen) - _is_total(path, headings[-1], sizes[:, -1], sizes[:, :-1].T)
    keep = (slice(tasks), slice(nodes) if unrelated else 0)
    written = None if written is None else written.reshape(sizes.shape)[keep]
    node_names = headings[:nodes] if unrelated else None
    return Parsed(sizes[keep], table.rows[:tasks], written, task_names=names[:tasks], node_names=node_names)
