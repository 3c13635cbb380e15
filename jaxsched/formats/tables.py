"""Delimited text as people save it, and CSV that is safe to open in a spreadsheet."""

import csv
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from jaxsched.errors import InputError
from jaxsched.formats.cells import Column
from jaxsched.formats.opening import open_text, reading
from jaxsched.runtime.files import replacing

HEAD_ROWS = 100
SEPARATORS = "\t;,|"


def name_key(name: str) -> str:
    """A column name without the case, spaces and punctuation that people vary."""
    return re.sub(r"[\s_\-]+", "", name.casefold())


def find_column(path: Path, names: Collection[str], name: str) -> int | None:
    """The index of the column called `name`, if there is one."""
    found = [i for i, other in enumerate(names) if name_key(other) == name_key(name)]
    if len(found) > 1:
        raise InputError(f"{path}: {len(found)} columns are called {name!r}; rename all but one")
    return found[0] if found else None


@dataclass(frozen=True)
class Table:
    """The cells of a table, as text without surrounding spaces. Blank rows and repeated headers are gone."""

    path: Path
    names: list[str]  # every name in the header
    cells: dict[int, pd.Series]  # the columns that were read, by their index in `names`
    rows: np.ndarray  # each row's number in the file, from 1
    separator: str = ","

    def __len__(self) -> int:
        return len(self.rows)

    def find(self, name: str) -> int | None:
        return find_column(self.path, self.names, name)

    def column(self, key: int | str) -> Column:
        """A column by index or name."""
        index = self.find(key) if isinstance(key, str) else key
        if index is None:
            raise InputError(f"{self.path} has no column {key!r}; its columns are {', '.join(self.names)}")
        return Column(self.path, self.names[index], self.cells[index], self.rows, self.separator)


def check_rows(path: Path, rows: int, limit: int | None) -> None:
    if limit is not None and rows > limit:
        raise InputError(f"{path} has more than {limit:,} rows, the limit; use a part of it")


def _filled(row: list[str]) -> int:
    return 0 if row and row[0].startswith("#") else sum(bool(cell.strip()) for cell in row)


def _layout(lines: list[str], known: set[str]) -> tuple[str, int, int, list[str]]:
    """The separator, the rows and lines up to and including the header, and the header's cells."""
    best = None
    for separator in SEPARATORS:
        reader = csv.reader(lines, delimiter=separator)
        parsed = [(row, reader.line_num) for row in reader]
        hits = [len(known & {name_key(cell.lstrip("#")) for cell in row}) for row, _ in parsed]
        widths = Counter(len(row) for row, _ in parsed if _filled(row))
        width = max(widths, key=lambda size: (widths[size], size), default=1)
        if max(hits):
            header = max(range(len(parsed)), key=lambda i: (hits[i], len(parsed[i][0]) == width))
        else:
            # A title is narrower than the table, whose header may leave one corner cell empty.
            full = max(_filled(row) for row, _ in parsed)
            header = next(i for i, (row, _) in enumerate(parsed) if _filled(row) >= max(full - 1, min(full, 2)))
        row, line = parsed[header]
        # A lone column whose numbers have decimal commas also splits evenly, but its header does not.
        score = (max(hits), len(row) > 1, widths[len(row)] - header, separator == "," and len(row) == 1)
        if best is None or score > best[0]:
            best = score, (separator, header + 1, line, row)
    assert best is not None
    return best[1]


def read_table(
    path: str | Path, known: Collection[str] = (), *, only_known: bool = False, max_rows: int | None = None
) -> Table:
    """Read comma-, semicolon-, tab- or bar-separated text that has a header.

    The header is the early row with the most of the `known` column names or, failing that, the first row as wide as
    the table. `only_known` leaves other columns unread, which saves memory on a long file.
    """
    path, keys = Path(path), {name_key(name) for name in known}
    with open_text(path) as file:
        head = list(islice(file, HEAD_ROWS))
        if not "".join(head).strip(SEPARATORS + " \n"):
            raise InputError(f"{path} is empty")
        separator, header_row, header_line, header = _layout(head, keys)
    names = [cell.strip().removeprefix("#").strip() or cell.strip() for cell in header]
    wanted = [i for i, name in enumerate(names) if not only_known or name_key(name) in keys]
    wanted = wanted or [0]
    dropped: list[int] = []
    ragged: list[str] = []

    def on_uneven_row(row: pyarrow.csv.InvalidRow) -> str:
        number = row.number - header_line + header_row
        if row.text.strip(SEPARATORS + ' "\xa0\x1a') and not row.text.startswith("#"):
            ragged.append(f"row {number} has {row.actual_columns} cells and the header has {row.expected_columns}")
            return "error"
        dropped.append(number)
        return "skip"

    labels = [str(i) for i in range(len(names))]
    with reading(path), pa.input_stream(path, "gzip" if path.suffix.lower() == ".gz" else None) as stream:
        try:
            # The header is read as a row, so that a file with nothing under it is no special case.
            batches = pyarrow.csv.open_csv(
                stream,
                pyarrow.csv.ReadOptions(use_threads=False, skip_rows=header_line - 1, column_names=labels),
                pyarrow.csv.ParseOptions(
                    delimiter=separator,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=on_uneven_row,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(labels, pa.string()), include_columns=[labels[i] for i in wanted]
                ),
            )
            read, count = [], -1
            for batch in batches:
                read.append(batch)
                count += len(batch)
                check_rows(path, count, max_rows)
            body = pa.Table.from_batches(read, batches.schema)
        except pa.ArrowInvalid as error:
            cause = f"{ragged[0]}; mend that row" if ragged else f"not a table in UTF-8 text ({error})"
            raise InputError(f"{path}: {cause}") from error
    rows = np.delete(np.arange(body.num_rows + len(dropped)), np.array(dropped, int) - header_row) + header_row
    cells = {i: pd.Series(pd.arrays.ArrowExtensionArray(body[labels[i]])).str.strip() for i in wanted}
    del body, read
    blank, repeated = np.ones(len(rows), bool), np.ones(len(rows), bool)
    for i, column in cells.items():
        blank &= (column == "").to_numpy(bool)
        repeated &= (column.str.removeprefix("\ufeff") == header[i].strip()).to_numpy(bool)
    keep = ~(blank | repeated) & (rows > header_row)
    cells = {i: column[keep].reset_index(drop=True) for i, column in cells.items()}
    if not only_known:
        # A separator at the end of every row makes a column with neither name nor content.
        real = [i for i in cells if names[i] or (cells[i] != "").any()]
        names, cells = [names[i] for i in real], {new: cells[i] for new, i in enumerate(real)}
    return Table(path, names, cells, rows[keep], separator)


def _as_text(value: object) -> object:
    return "'" + value if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def spreadsheet_safe(frame: pd.DataFrame) -> pd.DataFrame:
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""
    text = [name for name in frame if not pd.api.types.is_numeric_dtype(frame[name])]
    return frame.assign(**{name: frame[name].map(_as_text) for name in text}).rename(columns=_as_text)


def write_csv(path: str | Path, frame: pd.DataFrame) -> None:
    with replacing(path) as scratch:
        spreadsheet_safe(frame).to_csv(scratch, index=False)
