"""One column of a user's table, read as numbers."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxsched.errors import InputError

MISSING = ["", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-"]
NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"


def _grouped(mark: str) -> str:
    return rf"[+-]?[1-9]\d{{0,2}}({mark}\d{{3}})+"


def matches(text: pd.Series, pattern: str) -> np.ndarray:
    return text.str.fullmatch(f"({pattern})").to_numpy(bool, na_value=False)


@dataclass(frozen=True)
class Column:
    """Cells with enough about their origin to name a bad one."""

    path: Path
    name: str
    values: pd.Series
    rows: np.ndarray
    separator: str = ","

    def fault(self, bad: np.ndarray, why: str) -> InputError:
        """The error for the first cell that `bad` marks."""
        first = int(np.argmax(bad))
        return InputError(
            f"{self.path}, row {self.rows[first]}: {self.name} {str(self.values.iloc[first])[:60]!r} {why}"
        )

    def where(self, keep: np.ndarray) -> "Column":
        return self if keep.all() else replace(self, values=self.values[keep], rows=self.rows[keep])

    def text(self) -> pd.Series:
        """The cells as text, with the empty string for a null."""
        return self.values.astype(pd.ArrowDtype(pa.string())).fillna("")

    def missing(self) -> np.ndarray:
        return self.text().str.lower().isin(MISSING).to_numpy(bool)

    def plain_numbers(self) -> pd.Series:
        """The cells as text with a decimal point and no grouping; "nan" where missing."""
        text, missing = self.text(), self.missing()
        plain = matches(text, NUMBER) | missing
        if not plain.all():
            text = text.str.replace("\u2212", "-")
            spaced = matches(text, _grouped("[ \xa0\u202f'\u2019]") + r"([.,]\d+)?")
            text = text.mask(spaced, text.str.replace("[ \xa0\u202f'\u2019]", "", regex=True))
        if not plain.all() or self.separator == ";":
            text = self._with_decimal_point(text, missing)
        return text.mask(missing, "nan")

    def _with_decimal_point(self, text: pd.Series, missing: np.ndarray) -> pd.Series:
        english = missing | matches(text, rf"{NUMBER}|{_grouped(',')}(\.\d*)?")
        european = missing | matches(text, rf"[+-]?(\d+,?\d*|,\d+)([eE][+-]?\d+)?|{_grouped('[.]')}(,\d*)?")
        if not (english | european).all():
            raise self.fault(~(english | european), "is not a number")
        if english.all() and european.all():
            if (marked := matches(text, ".*[.,].*")).any():
                raise self.fault(
                    marked, "may be a decimal or thousands; save with commas between cells and no grouping"
                )
            return text
        if english.all():
            return text.str.replace(",", "")
        if european.all():
            return text.str.replace(".", "").str.replace(",", ".")
        raise self.fault(~english, "has a decimal comma, and other rows have a decimal point; use one of them")

    def numbers(self) -> np.ndarray:
        """The cells as float64, NaN where missing."""
        if pd.api.types.is_numeric_dtype(self.values):
            values = self.values.to_numpy(np.float64, na_value=np.nan)
        else:
            values = self.plain_numbers().astype(pd.ArrowDtype(pa.float64())).to_numpy(np.float64, na_value=np.nan)
        if np.isinf(values).any():
            raise self.fault(np.isinf(values), "is not a finite number")
        return values
