"""Text with commas, tabs, semicolons or bars between its cells, as people and programs save it."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxsched.errors import InputError
from jaxsched.formats.cells import MISSING, text_cells
from jaxsched.formats.opening import BLOCK, MAX_LINE
from jaxsched.formats.tables import BLANK, ReadRequest, Table, name_key

HEAD_LINES = 100
MAX_COLUMNS = 110_000
SEPARATORS = "\t;,|"


class Dialect(NamedTuple):
    separator: str
    above: list[list[str]]  # the rows before the header
    header: list[str]
    below: list[str]  # the row after it
    lines: int  # up to and including the header, whose cells may span several
    usual_width: int


class Fit(NamedTuple):
    """How well a separator suits a file's first lines. Earlier fields outweigh later ones."""

    known_names_if_split: int
    has_plain_header: bool  # of several names, as wide as most rows
    known_names: int
    splits_header: bool
    rows_like_header: int  # as wide as it, less the rows above it
    is_default: bool  # a comma, where the header has no separator


def _filled(row: list[str]) -> int:
    """The number of filled cells, or 0 for a comment. An empty first cell counts, as above a column of row names."""
    if not row or row[0].startswith(("# ", "##")) or (len(row) == 1 and row[0].startswith("#")):
        return 0
    return sum(bool(cell.strip()) for cell in row) + (not row[0].strip() and bool(row[-1].strip()))


def _has_values(row: Iterable[str]) -> bool:
    return any(re.match(r"\s*([-+]?[.,]?|PT)\d", cell) or cell.strip().lower() in filter(None, MISSING) for cell in row)


def _numbers_at(row: list[str]) -> tuple[int, ...]:
    """The places of a row's numbers, which are the same in most rows of a table."""
    return tuple(i for i, cell in enumerate(row) if re.fullmatch(r"\s*-?\d+([.,]\d+)?\s*", cell))


def _known_names(row: list[str], known: frozenset[str], width: int) -> int:
    """How many expected column names a row has. A title, or data with a task called "test", counts as having none."""
    keys = {cell: name_key(cell.lstrip("#")) for cell in row if cell.strip()}
    if sum(cell in keys for cell in row) < min(width, 2):
        return 0
    hits = known & set(keys.values())
    return 0 if hits and _has_values(cell for cell, key in keys.items() if key not in known) else len(hits)


def _dialect(lines: list[str], separator: str, known: frozenset[str]) -> tuple[Fit, Dialect]:
    """How well `separator` fits the first lines, and the dialect that it gives them.

    The header is the row with the most `known` names, or else the first row that fills about as many cells as any.
    """
    reader = csv.reader(lines, delimiter=separator)
    rows, ends = zip(*((row[: MAX_COLUMNS + 1], reader.line_num) for row in reader), strict=True)
    filled = [_filled(row) for row in rows]
    widths = Counter(len(row) for row, cells in zip(rows, filled, strict=True) if cells)
    width = max(widths, key=lambda size: (widths[size], size), default=1)
    hits = [_known_names(row, known, width) for row in rows]
    if max(hits):
        at = max(range(len(rows)), key=lambda i: (hits[i], len(rows[i]) == width))
    else:
        at = next(i for i, cells in enumerate(filled) if cells >= max(max(filled) - 1, min(max(filled), 2)))
    header = rows[at]
    # A lone column whose numbers have decimal commas also splits evenly, but its header does not.
    split = len(header) > 1
    named = split and not _has_values(header) and len(header) == width
    fit = Fit(max(hits) * split, named, max(hits), split, widths[len(header)] - at, separator == "," and not split)
    return fit, Dialect(separator, list(rows[:at]), header, rows[min(at + 1, len(rows) - 1)], ends[at], width)


def _whole_rows(request: ReadRequest, blocks: Iterable[str], separator: str, width: int) -> Iterator[tuple[str, int]]:
    """Blocks of well-formed rows, each with its number of comments, which become blank lines.

    A comment starts with "# " or "##", or starts with "#" and has no separator. A quote that opens a cell and is
    never properly closed is part of the cell's text, and does not swallow the rows after it.
    """
    mark = re.escape(separator)
    comment = re.compile(rf"#(?:[ #].*|[^{mark}\n]*)\n")
    quoted = r'"(?:[^"\n]++|"")*+"'
    one_line = rf'[^"\n]++|(?<=[^{mark}\n])"|{quoted}'
    plain_rows = re.compile(rf"(?:(?!{comment.pattern})(?:{one_line})*+\n)*+")
    long_row = re.compile(rf'(?:{one_line}|"(?:[^"]++|"")*+"(?= *[{mark}\n]))*+\n')
    stray = re.compile(rf'(?<![^{mark}])(?:{quoted}|("[^{mark}\n]*))')
    text = ""
    for block in chain(blocks, [None]):
        text, at, parts, comments = text + (block or ""), 0, [], 0
        if '"' not in text and "#" not in text:
            at, parts = len(text), [text]
        while at < len(text):
            if (found := plain_rows.match(text, at)) and found[0]:
                part, at = found[0], found.end()
            elif found := comment.match(text, at):
                part, at, comments = "\n", found.end(), comments + 1
            else:
                found = long_row.match(text, at)
                if not found and block is not None and len(text) - at < MAX_LINE:
                    break  # The next block may close the quote.
                lines = [line.split(separator) for line in found[0].splitlines()] if found else []
                like_rows = all(len(cells) == width for cells in lines)
                if found and not (like_rows and separator in "\t|"):
                    part, at = found[0], found.end()
                    if like_rows and _numbers_at(lines[0]) and len(set(map(_numbers_at, lines))) == 1:
                        why = "each of which looks like a row; remove the quotes, or the line breaks inside them"
                        raise InputError(f"{request.path}: quotes join the lines {part[:80]!r}, {why}")
                else:
                    line = text[at : (at := text.index("\n", at) + 1)]
                    part = stray.sub(
                        lambda cell: '"{}"'.format(cell[1].replace('"', '""')) if cell[1] else cell[0], line
                    )
            parts.append(part)
        text = text[at:]
        if at:
            yield "".join(parts), comments


def _parse(
    request: ReadRequest, text: bytes, dialect: Dialect, wanted: Iterable[int], first: int
) -> tuple[list[pa.ChunkedArray], np.ndarray, int]:
    """The wanted columns of a block whose first row has the number `first`, their rows' numbers, and the next one."""
    labels = [str(i) for i in range(len(dialect.header))]
    dropped: list[int] = []
    ragged: list[str] = []

    def on_uneven_row(row: pyarrow.csv.InvalidRow) -> str:
        if not row.text.strip(SEPARATORS + ' "\xa0\x1a'):
            dropped.append(row.number - 1)
            return "skip"
        ragged.append(
            f"row {first + row.number - 1} has {row.actual_columns} cells and the table has {row.expected_columns}; "
            + ("mend that row, or start a comment with '# '" if row.text.startswith("#") else "mend that row")
        )
        return "error"

    def parsed(threads: bool) -> pa.Table:
        return pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(
                use_threads=threads, block_size=BLOCK // 3 if threads else len(text) + 1, column_names=labels
            ),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.separator,
                newlines_in_values=b'"' in text,
                ignore_empty_lines=False,
                invalid_row_handler=None if threads else on_uneven_row,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(labels, pa.string()),
                include_columns=[labels[i] for i in wanted],
            ),
        )

    try:
        try:
            body = parsed(threads=len(text) > BLOCK // 2)
        except pa.ArrowInvalid:
            body = parsed(threads=False)  # Only one thread knows the number of an uneven row.
    except pa.ArrowInvalid as error:
        cause = ragged[0] if ragged else f"not a table ({error})"
        raise InputError(f"{request.path}: {cause}") from error
    after = first + body.num_rows + len(dropped)
    return (
        list(map(pc.utf8_trim_whitespace, body.columns)),
        np.delete(np.arange(first, after, dtype=np.int32), dropped),
        after,
    )


def _all_among(columns: Iterable[pa.ChunkedArray], spellings: Iterable[list[str]], rows: int) -> np.ndarray:
    """The rows in which each column's cell is one of that column's spellings."""
    found = np.ones(rows, bool)
    for column, words in zip(columns, spellings, strict=False):
        if found.any():
            found &= np.any([pc.equal(column, word).to_numpy() for word in words], axis=0)
    return found


def _head(request: ReadRequest, block: str, separators: str) -> Dialect:
    lines = [line + "\n" for line in block.split("\n", HEAD_LINES)[:-1]]
    if not "".join(lines).strip(SEPARATORS + " \n"):
        raise InputError(f"{request.path} is empty")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE + BLOCK))
    dialect = max((_dialect(lines, separator, request.known) for separator in separators), key=lambda fit: fit[0])[1]
    if max(len(dialect.header), dialect.usual_width) > MAX_COLUMNS:
        raise InputError(f"{request.path} has more than the limit of {MAX_COLUMNS:,} columns")
    if not request.options.header:
        return dialect._replace(above=[], header=[str(i + 1) for i in range(dialect.usual_width)], lines=0)
    if any(cell.endswith("\n") for cell in dialect.header) and "".join(lines[: dialect.lines]).count('"') % 2:
        raise InputError(f"{request.path}: the header has a quote that is never closed; remove it")
    for number, row in enumerate(dialect.above, 1):
        if _filled(row) >= _filled(dialect.header) and _numbers_at(row) == _numbers_at(dialect.below) != ():
            raise InputError(f"{request.path}, row {number} looks like data, above the header; move it or delete it")
    return dialect


def read_delimited(request: ReadRequest, separators: str = SEPARATORS) -> Iterator[Table]:
    block = next(request.blocks, "")
    dialect = _head(request, block, separators)
    header_row = len(dialect.above) + 1 if request.options.header else 0
    names = [cell.strip().removeprefix("#").strip() or cell.strip() for cell in dialect.header]
    wanted, first = request.wanted(names), header_row + 1
    headings = [[dialect.header[i].strip(), "\ufeff" + dialect.header[i].strip()] for i in wanted]
    blocks = chain([block.split("\n", dialect.lines)[-1] or "\n"], request.blocks)
    for text, comments in _whole_rows(request, blocks, dialect.separator, len(names)):
        # A blank line becomes a row of empty cells, so it takes memory in proportion to the width.
        if len(names) > 10 and text.count("\n") * len(names) > len(text) + 10 * BLOCK:
            raise InputError(f"{request.path} has a great many blank or short lines; remove them")
        data = text.encode(errors="backslashreplace")
        columns, rows, after = _parse(request, data, dialect, wanted, first)
        if not text.isascii() and any(pc.any(pc.match_substring(cells, r"\udc")).as_py() for cells in columns):
            text.encode()  # Raises UnicodeError: a column in use has bytes that are not UTF-8.
        blank = _all_among(columns, [[""]] * len(names), len(rows))
        if blank.any() and len(wanted) < len(names):
            every = _parse(request, data, dialect, range(len(names)), first)[0]
            blank = _all_among(every, [[""]] * len(names), len(rows))
        repeated = _all_among(columns, headings, len(rows)) & bool(header_row)
        skipped = Counter({"commented out": comments, BLANK: after - first - len(rows) - comments})
        skipped.update({"repeating the header": int(repeated.sum()), BLANK: int(blank.sum())})
        if (dropped := blank | repeated).any():
            columns, rows = [column.filter(~dropped) for column in columns], rows[~dropped]
        cells = dict(zip(wanted, map(text_cells, columns), strict=True))
        yield Table(request.path, names, cells, rows, skipped, dialect.separator, header_row)
        first = after
