"""A table of tasks: optional columns of names and counts, and a size for each task or for each task and node."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from jaxsched.batch.instance import MAX_CELLS, MAX_SIZE, MAX_TASKS
from jaxsched.errors import InputError
from jaxsched.formats.cells import NUMBER, Column, Stacked, matches
from jaxsched.formats.registry import read_table
from jaxsched.formats.tables import (
    LIKE_A_VALUE,
    Table,
    TableOptions,
    column_in_words,
    comma_list,
    name_key,
    skipped_in_words,
)
from jaxsched.formats.times import durations, has_units

NAME_WORDS = ("name", "task", "job", "item", "id", "label", "index", "file", "test")
NAME_COLUMNS = [*NAME_WORDS, *(word + end for word in NAME_WORDS for end in ("name", "id", "s"))]
# These name tasks only in vector packing. In other problems, `vm` may be the column of one node's sizes.
POD_COLUMNS = [word + end for word in ("pod", "vm", "workload", "deployment", "service") for end in ("", "name", "id")]
SIZE_COLUMNS = ["size", "time", "length", "duration", "weight", "load", "runtime", "processingtime", "demand"]
_THINGS = "(task|job|item|pod|vm|replica|instance|piece)s?"
COUNT_COLUMN = (
    "quantity|qty|copies|pieces|pcs|multiplicity|count|replicas|instances|repeats?|repetitions"
    f"|(n|num|number(of)?){_THINGS}|{_THINGS}count"
)
NOTE_COLUMNS = ("note", "notes", "remark", "remarks", "comment", "comments", "description")
LIKE_A_SIZE = "|".join([*SIZE_COLUMNS, "secs?", "seconds", "minutes", "hours", "elapsed", "took"])
LIKE_A_COUNT = "n|num|number|amount|times"
TOTAL = r"(?i)(((sub|grand)[ -]?)?tota(ls?|al|le|lt)|sum|summe|summa|somme|suma|gesamt|average|mean):?"
LIKE_A_TOTAL = rf"{TOTAL}|((sub|grand)[ -]?)?totals? .*|.* total:?"
NUMERIC = r"[+\-\x{2212}]?[.,]?\d[\d.,' ]*([eE][+-]?\d+)?"


@dataclass
class Parsed:
    """One instance as a file gives it."""

    sizes: np.ndarray  # [tasks] or [tasks, columns]
    rows: np.ndarray  # where each task is in the file
    written: np.ndarray | None = None  # the sizes as text, where a float may not hold all their digits
    name: str = ""
    nodes: int | None = None
    capacity: float | None = None
    task_names: list[str] = field(default_factory=list)
    node_names: list[str] | None = None
    description: str = ""  # sentences on which columns were read, and which rows skipped

    def repeated(self, counts: Column) -> "Parsed":
        """Each task as many times as `counts` says."""
        times = counts.numbers()
        if (bad := ~(times >= 0) | (times % 1 > 0)).any():
            raise counts.fault(bad, "is not a whole number of items; mend it, or pass --column count= to ignore counts")
        if not 0 < times.sum() <= min(MAX_TASKS, MAX_CELLS // self.sizes[0].size):
            limits = f"{MAX_TASKS:,} tasks and {MAX_CELLS:,} sizes"
            raise InputError(f"{counts.path}: the counts add up to {times.sum():,.0f} tasks; the limits are {limits}")
        each = np.repeat(np.arange(len(times)), times.astype(int))
        written = None if self.written is None else self.written[each]
        names = [self.task_names[i] for i in each] if self.task_names else []
        return replace(self, sizes=self.sizes[each], rows=self.rows[each], written=written, task_names=names)


def sizes_in(column: Column) -> tuple[np.ndarray, np.ndarray | None]:
    """A column's sizes, with times in seconds, and their text if a float may not hold all its digits."""
    timed = has_units(column)
    if timed and (bare := matches(column.text(), r"[\d.,]+ ?m")).all():
        raise column.fault(bare, "may be minutes or metres; write min, or leave the unit out")
    sizes = durations(column) if timed else column.numbers()
    if np.isnan(sizes).any():
        raise column.fault(np.isnan(sizes), "is missing; give every task a size")
    if (sizes < 0).any():
        raise column.fault(sizes < 0, "is negative; a size is zero or more")
    if (sizes > MAX_SIZE).any():
        raise column.fault(sizes > MAX_SIZE, f"is past the limit of {MAX_SIZE:g}; use a larger unit")
    if timed or (column.text().str.len() <= 15).all():
        return sizes, None
    # Sizes that underflow are written as 0, since exact arithmetic on 1e-999999 would take very long.
    return sizes, np.where(sizes == 0, "0", column.plain_numbers().to_numpy(object))


def _numeric(table: Table, index: int) -> np.ndarray:
    return matches(table.column(index).text(), NUMERIC)


def _has_sizes(table: Table, index: int) -> bool:
    return bool(_numeric(table, index).any()) or has_units(table.column(index))


def _roles(columns: list[str]) -> dict[str, list[str]]:
    """The names in --column by their role: size=NAME or just NAME, name=NAME, and count=NAME."""
    roles: dict[str, list[str]] = {"size": [], "name": [], "count": []}
    for item in map(str, columns):
        role, equals, name = item.partition("=")
        role = {"length": "size", "task": "name"}.get(role, role)
        role, name = (role, name) if equals and role in roles else ("size", item)
        roles[role].append(name.strip())
    return roles


def _name_columns(table: Table, taken: list[int], words: list[str]) -> list[int]:
    """The columns of task names: those with a usual heading, and a first column that is unnamed or holds text."""
    found = [i for i, name in enumerate(table.names) if name_key(name) in words and i not in taken]
    unnamed = not table.names[0] or table.names[0].startswith("Unnamed: ")
    if 0 not in taken + found and name_key(table.names[0]) not in SIZE_COLUMNS:
        found += [0] if unnamed or not _has_sizes(table, 0) else []
    return found if len(table.names) > 1 else []


def _count_column(table: Table, others: list[int], has_sizes: bool, packing: bool) -> list[int]:
    """The column that counts the copies of each task. If it is the only numeric one, it holds the sizes instead."""
    words = COUNT_COLUMN + "|demand" * packing  # Elsewhere a demand is a size.
    found = [i for i in others if re.fullmatch(words, name_key(table.names[i]).rstrip("."))]
    if not has_sizes and not any(_has_sizes(table, i) for i in others if i not in found):
        return []
    if len(found) > 1:
        names = comma_list(table.names[i] for i in found)
        raise InputError(f"{table.path}: which column counts the items ({names})? Pass --column count=NAME")
    return found


def _size_column(table: Table, others: list[int]) -> int:
    known = [i for i in others if re.split(r"\s*[(\[]", name_key(table.names[i]))[0] in SIZE_COLUMNS]
    numeric = [i for i in others if _numeric(table, i).any()]
    candidates = known or numeric or [i for i in others if _has_sizes(table, i)] or others
    if len(candidates) != 1:
        raise InputError(
            f"{table.path}: which column holds the sizes ({comma_list(table.names[i] for i in candidates)})? "
            "Pass --column NAME; or, if there is one for each node, choose an unrelated problem"
        )
    return candidates[0]


def _check_header(table: Table, labels: list[int], sizes: list[int], guessed: bool) -> None:
    """Refuse a header that looks like data, and a node's column that holds text or row numbers."""
    headings = [table.names[i] for i in sizes]
    titled = any(name_key(table.names[i]) in (*NAME_COLUMNS, "") for i in labels)
    numbered_nodes = titled and (len(sizes) > 1 or not guessed)
    if table.header_row and len(table.names) == 1 and re.fullmatch(rf"\S+ +{NUMBER}", headings[0]):
        raise InputError(f"{table.path} seems to have spaces between its cells; pass --format spaces --no-header")
    if table.header_row and any(map(LIKE_A_VALUE.fullmatch, headings)) and not numbered_nodes:
        mend = "put a header such as task,size above them, or pass --no-header"
        raise InputError(f"{table.path} starts with numbers and not names; {mend}")
    if not guessed or len(sizes) == 1:
        return
    for i in sizes:
        if not _has_sizes(table, i):
            why = "is not a number; if that column is no node, name those that are with --column"
            raise table.column(i).fault(np.ones(1, bool), why)
    first = table.column(sizes[0]).text().tolist()
    if not labels and len(first) > 2 and any(first == [str(i + one) for i in range(len(first))] for one in (0, 1)):
        raise InputError(
            f"{table.path}: column {headings[0]!r} may be a node or number the tasks; "
            "call it task, or name each node's column with --column"
        )


def _totals(path: Path, labels: pd.Series, sizes: np.ndarray) -> np.ndarray:
    """Which rows are labelled as totals and equal the sum of all other rows, or of those since the last total."""
    labelled = matches(labels, LIKE_A_TOTAL).copy()
    # A spreadsheet's sum often stands under the last row with no label at all.
    labelled[-1] |= len(labels) > 2 and labels.iloc[-1] == "" and (labels.iloc[:-1] != "").all()
    found, whole, since = np.zeros(len(labels), bool), sizes[~labelled].sum(0), 0
    for row in np.flatnonzero(labelled).tolist() if not labelled.all() else ():
        # Rounded figures add up only roughly.
        found[row] = any(np.allclose(sizes[row], total, 0.01, 0) for total in (whole, sizes[since:row].sum(0)))
        since = row + 1
    if (wrong := matches(labels, TOTAL) & ~found).any():
        mend = "delete it, or rename it if it belongs with them"
        raise InputError(f"{path}: {labels[wrong].iloc[0]!r} is not the sum of the others; {mend}")
    return found


def _check_no_total(parsed: Parsed, path: Path) -> None:
    """A first or last row that is the sum of three or more others may be a total, unless it is named like t4 or d."""
    for row in (-1, 0) if len(parsed.rows) > 3 and parsed.task_names and parsed.sizes.any() else ():
        name, others = parsed.task_names[row], parsed.sizes.sum(0) - parsed.sizes[row]
        if not re.fullmatch(r"[a-zA-Z]{1,2}|.*\d.*", name) and np.allclose(parsed.sizes[row], others, 0.002, 0):
            mend = "delete it if it is a total, or move it among them if it is a task"
            raise InputError(f"{path}, row {parsed.rows[row]}: {name[:60]!r} is the sum of the other tasks; {mend}")


def _without_totals(table: Table, label: int, chosen: list[int], counts: list[int]) -> Table:
    """The table less its totals, which may leave empty the cells that they do not add up."""
    if not matches(table.column(label).text(), f"{LIKE_A_TOTAL}|").any():
        return table
    empty = np.any([table.column(i).missing() for i in chosen + counts], axis=0)
    table = table.without(empty & matches(table.column(label).text(), LIKE_A_TOTAL), "for a total")
    if not len(table):
        raise InputError(f"{table.path} has no tasks, only a total")
    sizes = sizes_in(Stacked.of([table.column(i) for i in chosen]))[0].reshape(len(chosen), -1).T
    summed = table.column(counts[0]).numbers()[:, None] if counts else sizes
    return table.without(_totals(table.path, table.column(label).text(), summed), "for a total")


def _describe(table: Table, roles: dict[str, list[int]], unused: list[int]) -> str:
    """Sentences that name the columns read for each role, the unused columns and the skipped rows."""

    def names(columns: list[int]) -> str:
        return comma_list(column_in_words(table.names[i]) for i in columns)

    read = "; ".join(f"{role} from {names(columns)}" for role, columns in roles.items() if columns)
    left = f" Not used: {names(unused)}." if unused else ""
    header = f" The header is row {table.header_row}." if table.header_row > 1 else ""
    return f"It takes {read}.{left}{header} {skipped_in_words(table.skipped)}"


def _check_unused(table: Table, unused: list[int], given: dict[str, list[str]], sizes: int, counted: bool) -> None:
    """Refuse to guess where an unused column may hold the sizes or the counts."""
    for name in (table.names[i] for i in unused):
        if re.fullmatch(LIKE_A_COUNT, name_key(name)) and not counted:
            mend = f"Pass --column count={name}, or --column count= if each row is one task"
            raise InputError(f"{table.path}: does {name} count the tasks? {mend}")
        timed = re.search(rf"(?i)(?<![a-z])({LIKE_A_SIZE})(?![a-z])", name) or has_units(table.column(name))
        if timed and not given["size"]:
            raise InputError(f"{table.path}: which holds the sizes, {table.names[sizes]} or {name}? Pass --column NAME")


def _without_subtotals(table: Table, label: int) -> Table:
    """kube-capacity and the like write * for "all": a row is a subtotal of tasks, a task, or a part of one."""
    table = table.without((table.column(label).text() == "*").to_numpy(bool), "for a subtotal")
    for index in table.cells:
        if name_key(table.names[index]) == "container" and (whole := table.column(index).text() == "*").any():
            table = table.without(~whole.to_numpy(bool), "for a pod's container")
    if not len(table):
        raise InputError(f"{table.path} has no tasks, only subtotals")
    return table


def _choose_columns(
    table: Table, given: dict[str, list[str]], per_node: bool, packing: bool
) -> tuple[list[int], list[int], list[int]]:
    """Three lists of indices: the size columns, the name columns with the best first, and at most one count column."""
    chosen, named, counts = ([table.index(name) for name in given[role] if name] for role in ("size", "name", "count"))
    # Of several label columns, one with words says more than one with numbers.
    found = _name_columns(table, chosen + named + counts, NAME_COLUMNS + POD_COLUMNS * (per_node and packing))
    labels = named + sorted(found, key=lambda i: _numeric(table, i).all())
    taken = {*labels, *chosen, *counts}
    others = [i for i, name in enumerate(table.names) if i not in taken and name_key(name) not in NOTE_COLUMNS]
    if not given["count"]:
        counts = _count_column(table, others, bool(chosen), packing)
        others = [i for i in others if i not in counts]
    if guessed := not chosen:
        if not others:
            raise InputError(f"{table.path} has no column of sizes, only {comma_list(table.names)}")
        chosen = others if per_node else [_size_column(table, others)]
    _check_header(table, labels, chosen, guessed)
    if per_node and guessed and len(chosen) == 1:
        raise InputError(f"{table.path} has one size for each task, and this problem needs a column for each node")
    if len(table) * len(chosen) > MAX_CELLS:
        raise InputError(f"{table.path} has {len(table) * len(chosen):,} sizes, past the limit of {MAX_CELLS:,}")
    return chosen, labels, counts[:1]


def read_task_table(
    path: Path,
    per_node: bool,
    columns: list[str],
    options: TableOptions | None = None,
    *,
    packing: bool = False,
    prepare: Callable[[Table], Table] | None = None,
) -> Parsed:
    """Read one size for each task or, with `per_node`, one from each of several columns.

    `columns` is --column. `prepare` may rewrite the cells before any is read as a size.
    """
    given = _roles(columns)
    known = [*NAME_COLUMNS, *SIZE_COLUMNS, *(name for names in given.values() for name in names if name)]
    table = read_table(path, known, options, max_rows=MAX_TASKS)
    if len(table.names) > 1:
        table = table.without(
            np.all([table.column(i).among(["", "-"]) for i in table.cells], axis=0), "with only dashes"
        )
    if len(given["size"]) > 1 and not per_node:
        raise InputError("this problem has one size for each task; pass --column once")
    if not len(table):
        if table.header_row and any(map(LIKE_A_VALUE.fullmatch, table.names)):
            raise InputError(f"{path} starts with numbers; put a header such as task,size above, or pass --no-header")
        raise InputError(f"{path} has no tasks" + f". {skipped_in_words(table.skipped)}" * bool(table.skipped))
    table = prepare(table) if prepare else table
    chosen, labels, counts = _choose_columns(table, given, per_node, packing)
    if len(table.names) == 1 and not table.skipped:
        blank = np.setdiff1d(np.arange(table.header_row + 1, table.rows[-1]), table.rows)
        if blank.size:
            raise InputError(f"{path}, row {blank[0]} is blank, so a size may be missing; fill it in or delete the row")
    table = _without_subtotals(table, labels[0]) if labels else table
    for label in labels:
        table = _without_totals(table, label, chosen, counts)
    if counts and (times := table.column(counts[0]).numbers()).any():
        table = table.without(times == 0, "with a count of 0")

    cells = Stacked.of([table.column(i) for i in chosen])
    sizes, written = sizes_in(cells)
    shape = len(chosen), len(table)
    kept: np.ndarray | int = np.arange(len(chosen)) if per_node else 0
    if per_node and not packing:  # resources have unlike units, so none is the total of the others
        kept = np.flatnonzero(~_totals(path, pd.Series(cells.names), sizes.reshape(shape)))
    chosen = np.array(chosen)[kept].ravel().tolist()
    unused = [i for i in sorted(table.cells.keys() - {*labels, *chosen, *counts}) if _has_sizes(table, i)]
    _check_unused(table, unused, given, chosen[0], bool(counts or given["count"]))
    roles = {"sizes in seconds" if has_units(cells) else "sizes": chosen, "names": labels[:1], "counts": counts}
    parsed = Parsed(
        sizes.reshape(shape)[kept].T.copy(),
        table.rows,
        None if written is None else written.reshape(shape)[kept].T,
        task_names=table.column(labels[0]).text().tolist() if labels else [],
        node_names=[table.column(i).name for i in chosen] if per_node else None,
        description=_describe(table, roles, unused),
    )
    _check_no_total(parsed, path)
    return parsed.repeated(table.column(counts[0])) if counts else parsed
