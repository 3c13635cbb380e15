"""The table that every format is read into, and CSV that is safe to open in a spreadsheet."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxsched.errors import InputError
from jaxsched.errors import counted as counted
from jaxsched.formats.cells import Column
from jaxsched.formats.times import LIKE_A_DURATION, unit_in
from jaxsched.runtime.files import replacing

BLANK = "blank"  # Blank rows are counted only towards the limit on rows.
NOT_IN_FORMAT = "not in the format"
# A number, date or duration, but not a name such as p4d. A header that holds one is probably a row of data.
LIKE_A_VALUE = re.compile(
    rf"(?i)[+\-\u2212]?[.,]?\d[\d.,:/' T+-]*(e[+-]?\d+|Z| ?[AP]M| UTC)?|(?=[\d.]|P(\d+D)?T)({LIKE_A_DURATION})"
)


def name_key(name: str) -> str:
    """A column name without the case, spaces and punctuation that people vary."""
    return re.sub(r"[\s_\-]+", "", name.casefold())


def column_in_words(name: str) -> str:
    return f"column {name}" if name.isdecimal() else repr(name) if name else "the unnamed column"


def comma_list(names: Iterable[str]) -> str:
    text = ", ".join(names)
    return text if len(text) <= 600 else text[:600] + "..."


def skipped_in_words(skipped: Mapping[str, int]) -> str:
    """A sentence from the counts of skipped rows by their reason."""
    counts = {reason: count for reason, count in skipped.items() if count}
    reasons = ": " + ", ".join(f"{count:,} {reason}" for reason, count in counts.items())
    if len(counts) == 1:
        reasons = " " + next(iter(counts))
    return f"Skipped {counted(sum(counts.values()), 'row')}{reasons}." if counts else "No row was skipped."


@dataclass(frozen=True)
class TableOptions:
    """How the user wants a file read: the flags --format, --pattern, --no-header and --where."""

    format: str | None = None
    pattern: str | None = None
    header: bool = True
    where: Sequence[str] = ()


@dataclass(frozen=True)
class ReadRequest:
    """The file and the options that a format's reader is given."""

    path: Path
    blocks: Iterator[str]  # the file as text, which is not opened until it is asked for
    options: TableOptions
    known: frozenset[str]  # the `name_key` of each column that the caller expects
    only_known: bool  # whether to read only the `known` and `helpful` columns
    helpful: frozenset[str] = frozenset()  # the keys of optional columns, which do not mark the header

    def wants(self, name: str) -> bool:
        return not self.only_known or name_key(name) in self.known or name_key(name) in self.helpful

    def wanted(self, names: Sequence[str]) -> list[int]:
        """Which of these columns to read: at least one, so that the rows can be counted."""
        return [i for i, name in enumerate(names) if self.wants(name)] or [0]


@dataclass(frozen=True)
class Table:
    """The cells of a table or of some of its rows. Text has no surrounding spaces."""

    path: Path
    names: list[str]  # of every column
    cells: dict[int, pd.Series]  # the columns that were read, by their index in `names`
    rows: np.ndarray  # each row's number in the file, from 1
    skipped: Counter[str] = field(default_factory=Counter)  # by a reason that reads well after the count
    separator: str = ","
    header_row: int = 0  # 0 if the names come from no row
    unknown: str | None = None  # the format's own word for a missing value
    format: str = ""
    roles: Mapping[str, str] = field(default_factory=dict)  # the columns that a trace's roles have in this format
    units: Mapping[str, str] = field(default_factory=dict)  # by column, where the format fixes a unit of time
    unfiltered: "Table | None" = None  # the table before --where
    notes: Sequence[str] = ()  # what a reader of the results should know
    facts: Mapping[str, Any] = field(default_factory=dict)  # for a trace's `origin`

    def __len__(self) -> int:
        return len(self.rows)

    def find(self, name: str) -> int | None:
        """The index of the column called `name`. Spaces and underscores count only where two columns differ by them."""
        found = [i for i, other in enumerate(self.names) if other.casefold() == name.casefold()]
        found = found or [i for i, other in enumerate(self.names) if name_key(other) == name_key(name)]
        if len(found) > 1:
            raise InputError(f"{self.path}: {len(found)} columns are called {name!r}; rename all but one")
        return found[0] if found else None

    def index(self, name: str, mend: str = "") -> int:
        """The index of the column that the user named. `mend` ends the refusal if there is none."""
        index = self.names.index(name) if self.names.count(name) == 1 else self.find(name)
        if index is not None:
            return index
        if self.header_row and (name.isdecimal() or any(map(LIKE_A_VALUE.fullmatch, self.names))):
            mend = ". If that row is no header, pass --no-header and give columns by number, from 1"
        elif len(self.names) == 1 and " " in self.names[0]:
            mend = ". If no comma, tab, semicolon or bar separates the cells, pass --format spaces or --pattern"
        raise InputError(f"{self.path} has no column {name!r}; its columns are {comma_list(self.names)}{mend}")

    def column(self, key: int | str) -> Column:
        """A column by index or name."""
        index = self.index(key) if isinstance(key, str) else key
        name, values = self.names[index], self.cells[index]
        if self.unknown:
            values = values.mask(values == self.unknown, "")
        unit = next((unit for other, unit in self.units.items() if name_key(other) == name_key(name)), unit_in(name))
        return Column(self.path, name or f"column {index + 1}", values, self.rows, self.separator, unit)

    def with_columns(self, columns: Mapping[str, pd.Series]) -> "Table":
        """The table with these columns added, or in place of those of the same names."""
        names = [*self.names, *(name for name in columns if name not in self.names)]
        return replace(self, names=names, cells=self.cells | {names.index(name): columns[name] for name in columns})

    def without(self, rows: np.ndarray, reason: str) -> "Table":
        """The table less the rows that a mask marks, which are counted as skipped."""
        if not rows.any():
            return self
        cells = {i: column[~rows].reset_index(drop=True) for i, column in self.cells.items()}
        skipped = self.skipped + Counter({reason: int(rows.sum())})
        return replace(self, cells=cells, rows=self.rows[~rows], skipped=skipped)


def _as_text(value: object) -> object:
    return "'" + value if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def spreadsheet_safe(frame: pd.DataFrame) -> pd.DataFrame:
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""
    text = [name for name in frame if not pd.api.types.is_numeric_dtype(frame[name])]
    return frame.assign(**{name: frame[name].map(_as_text) for name in text}).rename(columns=_as_text)


def write_csv(path: str | Path, frame: pd.DataFrame) -> None:
    with replacing(path) as scratch:
        spreadsheet_safe(frame).to_csv(scratch, index=False)
