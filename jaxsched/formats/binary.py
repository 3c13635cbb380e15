"""Parquet files and Excel workbooks."""

import csv
import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from jaxsched.errors import InputError, needs_extra
from jaxsched.formats.delimited import read_delimited
from jaxsched.formats.opening import MAX_FILE, warn
from jaxsched.formats.tables import ReadRequest, Table, comma_list, name_key

DOTTED = re.compile(r"\s*[+-]?[1-9]\d{0,2}\.\d{3}\s*")  # two or, in much of the world, two thousand


def _is_nested(kind: pa.DataType) -> bool:
    """Whether a cell of this type holds more than one value or one plain list."""
    return bool(kind.value_type.num_fields if hasattr(kind, "value_field") else kind.num_fields)


def _cells(values: pa.Array) -> pd.Series:
    """A list becomes text, as it does in JSON."""
    if values.type.num_fields:
        joined = pc.binary_join(values.cast(pa.list_(pa.string())), ",")
        values = pc.binary_join_element_wise("[", joined, "]", "")
    return pd.Series(pd.arrays.ArrowExtensionArray(values))


def read_parquet(request: ReadRequest) -> Iterator[Table]:
    path, first = request.path, 1
    with pa.input_stream(path) as stream:
        try:
            file = pyarrow.parquet.ParquetFile(stream if stream.seekable() else pa.BufferReader(stream.read(MAX_FILE)))
            schema = file.schema_arrow
            names = [name.replace("__index_level_0__", "index") for name in schema.names]  # as pandas stores its own
            unread = [_is_nested(kind) if request.only_known else kind.num_fields for kind in schema.types]
            wanted = [i for i, field in enumerate(schema) if request.wants(field.name) and not unread[i]]
            for field in schema:
                if _is_nested(field.type) and request.only_known and name_key(field.name) in request.known:
                    raise InputError(f"{path}: the column {field.name} holds {field.type}, not one value for each row")
            for batch in file.iter_batches(columns=[schema.names[i] for i in wanted]):
                cells = {i: _cells(batch[schema.names[i]]) for i in wanted}
                yield Table(path, names, cells, np.arange(first, first := first + len(batch)))
        except (pa.ArrowException, KeyError) as error:
            raise InputError(f"{path} is not a whole Parquet file with distinct column names: {error}") from error


def _cell_text(value: Any) -> Any:
    if isinstance(value, datetime.timedelta):
        return f"{value.total_seconds():f}s"
    # A workbook stores a date as its midnight.
    return str(value).removesuffix(" 00:00:00") if isinstance(value, datetime.datetime) else value


class _Sheet(NamedTuple):
    csv: str
    has_dotted_text: bool  # whether a cell such as 2.000 is stored as text, which does not tell its decimal mark


def _read_sheet(request: ReadRequest, sheet: Any) -> _Sheet:
    sheet.reset_dimensions()  # Some programs record a wrong extent.
    rows, width, size, dotted = [], 0, 0, False
    for row in sheet.iter_rows(values_only=True):
        dotted = dotted or any(isinstance(value, str) and DOTTED.fullmatch(value) for value in row)
        cells = ["" if value is None else str(_cell_text(value)) for value in row]
        while cells and not cells[-1]:
            cells.pop()
        rows.append(cells)
        width, size = max(width, len(cells)), size + len(row) + sum(map(len, cells))
        if size + len(rows) * width > MAX_FILE:
            raise InputError(f"{request.path} holds more than the limit of {MAX_FILE // 10**6} MB; save it as CSV")
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(cells + [""] * (width - len(cells)) for cells in rows)
    return _Sheet(text.getvalue() if width else "", dotted)


def read_workbook(request: ReadRequest) -> Iterator[Table]:
    """The visible sheet with the most expected column names. A formula gives its saved value."""
    with needs_extra("excel"):
        import openpyxl
    path = request.path
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > MAX_FILE:
                raise InputError(f"{path} unzips to more than the limit of {MAX_FILE // 10**6} MB; save it as CSV")
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            sheets = {sheet.title: read for sheet in visible if (read := _read_sheet(request, sheet)).csv}
    except InputError:
        raise
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, SyntaxError) as error:
        raise InputError(f"{path} is not a whole Excel workbook: {error}") from error

    def known_names(title: str) -> int:
        cells = sheets[title].csv[:10_000].replace("\n", ",").split(",")
        return len(request.known & set(map(name_key, cells)))

    title = max(sheets, key=known_names, default="")
    if others := [other for other in sheets if other != title]:
        if alike := [other for other in others if known_names(other) == known_names(title)]:
            raise InputError(f"{path} has several sheets to read ({comma_list([title, *alike])}); save one by itself")
        warn(path, f"read the sheet {title!r} and not {comma_list(others)}, which have fewer of the expected columns")
    text, has_dotted_text = sheets.get(title, _Sheet("", False))
    tables = read_delimited(replace(request, blocks=iter([text])), ",")
    # As in a file with semicolons, the column's other cells must then settle the decimal mark.
    return (replace(table, separator=";") for table in tables) if has_dotted_text else tables
