"""One column of a user's table, read as numbers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxsched.errors import InputError

MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\\n"]
NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
TEXT = pd.ArrowDtype(pa.string())


def text_cells(values: Any) -> pd.Series:
    """Strings in a list or an Arrow array, as the cells of a column."""
    return pd.Series(values, dtype=TEXT)


def _as_floats(text: pd.Series) -> np.ndarray:
    return pa.array(text).cast(pa.float64()).to_numpy(zero_copy_only=False)


def _grouped(mark: str) -> str:
    return rf"[+-]?[1-9]\d{{0,2}}({mark}\d{{3}})+"


def matches(text: pd.Series, pattern: str) -> np.ndarray:
    return text.str.fullmatch(f"({pattern})").to_numpy(bool, na_value=False)


@dataclass(frozen=True)
class Column:
    """A column's cells, with their file and row numbers for error messages."""

    path: Path
    name: str
    values: pd.Series
    rows: np.ndarray  # each cell's row in the file, from 1
    separator: str = ","  # between the file's cells; semicolons go with decimal commas
    unit: str | None = None  # of bare numbers, where the format or the column's name gives a unit of time

    def fault(self, bad: np.ndarray, why: str) -> InputError:
        """The error for the first cell that `bad` marks."""
        first = int(np.argmax(bad))
        name = f"column {self.name}" if self.name.isdecimal() else self.name
        if (cell := str(self.values.iloc[first])).endswith("+"):
            why = "seems cut short, as sacct does in fixed columns; run sacct with -P, or mend the cell"
        return InputError(f"{self.path}, row {self.rows[first]}: {name} {cell[:60]!r} {why}")

    def where(self, keep: np.ndarray) -> "Column":
        return self if keep.all() else replace(self, values=self.values[keep], rows=self.rows[keep])

    def text(self) -> pd.Series:
        """The cells as text, with the empty string for a null."""
        return self.values.astype(TEXT).fillna("")

    def among(self, words: Sequence[str]) -> np.ndarray:
        """Which cells are one of these words, in any case. No word starts with a digit."""
        if self.values.dtype.kind in "iufmM":
            return self.values.isna().to_numpy(bool) & ("" in words)
        text = self.text()
        # Dates and Unix times nearly always share their first digit, which is quicker to test.
        if not len(text) or (text.iloc[0][:1].isdigit() and text.str.startswith(text.iloc[0][0]).all()):
            return np.zeros(len(text), bool)
        found = ((text < "0") | (text >= ":")).to_numpy(bool, copy=True)
        found[found] = text[found].str.lower().isin(words).to_numpy(bool)
        return found

    def missing(self) -> np.ndarray:
        return self.among(MISSING)

    def plain_numbers(self) -> pd.Series:
        """The cells as text with a decimal point and no grouping; "nan" where missing."""
        text, missing = self.text(), self.missing()
        if self.separator == ";" or not (matches(text, NUMBER) | missing).all():
            text = text.str.replace("\u2212", "-")
            spaced = matches(text, _grouped("[ \xa0\u202f'\u2019]") + r"([.,]\d+)?")
            text = text.mask(spaced, text.str.replace("[ \xa0\u202f'\u2019]", "", regex=True))
            text = self._with_decimal_point(text, missing)
        return text.mask(missing, "nan")

    def _with_decimal_point(self, text: pd.Series, missing: np.ndarray) -> pd.Series:
        english = missing | matches(text, rf"{NUMBER}|{_grouped(',')}(\.\d*)?")
        european = missing | matches(text, rf"[+-]?(\d+,?\d*|,\d+)([eE][+-]?\d+)?|{_grouped('[.]')}(,\d*)?")
        if not (english | european).all():
            raise self.fault(~(english | european), "is not a number")
        if english.all() and european.all():
            if (marked := matches(text, ".*[.,].*")).any():
                in_text = self.path.suffix.lower() != ".xlsx"
                mend = "save with commas between cells and no grouping" if in_text else "store it as a number"
                raise self.fault(marked, f"may be a decimal or thousands; {mend}")
            return text
        if english.all():
            return text.str.replace(",", "")
        if european.all():
            return text.str.replace(".", "").str.replace(",", ".")
        raise self.fault(~english, "has a decimal comma, and other rows have a decimal point; use one of them")

    def floats(self) -> np.ndarray | None:
        """The cells as float64 if all are plain numbers or missing, and otherwise None. This is the fast path."""
        if pd.api.types.is_numeric_dtype(self.values):
            return self.values.to_numpy(np.float64, na_value=np.nan)
        if self.separator != ";":
            with suppress(pa.ArrowInvalid):
                return _as_floats(self.text())
            with suppress(pa.ArrowInvalid):
                return _as_floats(self.text().mask(self.missing(), "nan"))
        return None

    def numbers(self) -> np.ndarray:
        """The cells as float64, NaN where missing."""
        if (values := self.floats()) is None:
            values = _as_floats(self.plain_numbers())
        if np.isinf(values).any():
            raise self.fault(np.isinf(values), "is not a finite number")
        return values


@dataclass(frozen=True)
class Stacked(Column):
    """Columns of one table end to end, so that they share one reading of decimal marks, units and dates."""

    names: tuple[str, ...] = ()

    @classmethod
    def of(cls, columns: Sequence[Column]) -> "Stacked":
        first, names = columns[0], tuple(column.name for column in columns)
        alike = all(column.values.dtype == first.values.dtype for column in columns)
        values = pd.concat([column.values if alike else column.text() for column in columns], ignore_index=True)
        return cls(first.path, first.name, values, np.tile(first.rows, len(columns)), first.separator, None, names)

    def fault(self, bad: np.ndarray, why: str) -> InputError:
        name = self.names[int(np.argmax(bad)) * len(self.names) // len(self.values)]
        return Column(self.path, name, self.values, self.rows).fault(bad, why)
