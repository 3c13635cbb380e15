"""JSON Lines, and JSON documents that hold a table."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, count, islice
from typing import Any

import numpy as np

from jaxsched.errors import InputError
from jaxsched.formats.cells import text_cells
from jaxsched.formats.llm_benchmarks import is_benchmark, with_requests
from jaxsched.formats.opening import MAX_LINE, ending, numbered
from jaxsched.formats.spans import is_spans, spans_in
from jaxsched.formats.tables import NOT_IN_FORMAT, ReadRequest, Table, name_key
from jaxsched.formats.wfformat import is_workflow, workflow_rows

MAX_KEYS = 5_000
MAX_VALUES = 8_000_000  # of one line or document, since each takes some hundred bytes once parsed
RECORDS_AT_ONCE = 10_000
# Numbers stay text, so that they keep every digit.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)
_OPENING = re.compile(r"\s*(?=[{\[])")
OTHER_OUTPUT = object()  # stands for a line that is no JSON, such as a banner


def _flatten(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(str, value))}]"
    return "" if value is None else str(value).strip()


def _documents(request: ReadRequest, text: str) -> list[Any]:
    """The JSON values in `text`. There may be several in a row, as jq writes them."""
    if len(text) > MAX_VALUES and sum(map(text.count, ",[{")) > MAX_VALUES:
        raise InputError(f"{request.path} has over {MAX_VALUES:,} values in one piece of JSON; put a row on each line")
    documents, at = [], 0
    while found := _OPENING.match(text, at):
        document, at = _DECODER.raw_decode(text, found.end())
        documents.append(document)
    if rest := text[at:].lstrip():
        raise json.JSONDecodeError("expected an object or an array", text, len(text) - len(rest))
    return documents


def _on_line(request: ReadRequest, line: str) -> dict[str, Any] | None:
    """The object that fills a line, if one does."""
    with suppress(json.JSONDecodeError):
        if len(found := _documents(request, line)) == 1 and isinstance(found[0], dict):
            return found[0]
    return None


def _by_number(row: Any) -> dict[str, Any]:
    return {str(number): value for number, value in enumerate(row if isinstance(row, list) else [row], 1)}


def _records_in(request: ReadRequest, document: list[Any] | dict[str, Any]) -> list[Any]:
    """The rows of a list, or of an object that holds one list of rows, a list for each column, or named values."""
    if isinstance(document, list):
        return [row if isinstance(row, dict) else _by_number(row) for row in document]
    if is_workflow(document):
        return workflow_rows(request.path, document)
    flat, values = _flatten(document), list(document.values())
    lists = [key for key, value in flat.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    lists = [key for key in lists if key in document] or lists  # The others describe it, as pandas' schema does.
    if not lists and all(isinstance(value, list) for value in values) and len(set(map(len, values))) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if len(values) > bool(lists) and all(isinstance(value, dict) for value in values):
        if all(key.isdecimal() for value in values for key in value):  # As pandas writes columns.
            return [{name: column.get(key) for name, column in document.items()} for key in values[0]]
        return [{"name": name} | value for name, value in document.items()]
    if request.only_known and (not lists or len(request.known & set(map(name_key, flat))) > 1):
        return [document]  # A log of one job.
    if len(lists) > 1:
        raise InputError(f"{request.path} holds several lists ({', '.join(lists)}); save the one to read by itself")
    return flat[lists[0]] if lists else [{"name": name, "value": value} for name, value in document.items()]


def _records(request: ReadRequest) -> Iterable[tuple[int, Any]]:
    """Each record with its line or, in a document, its place."""
    head = "".join(islice(request.blocks, 2))
    blocks = chain([head], request.blocks)
    line, _, rest = head.lstrip().partition("\n")
    several = rest.strip() and _on_line(request, line) is not None
    if several or not _OPENING.match(line) or (ending(request.path) in (".jsonl", ".ndjson") and line[0] == "{"):
        lines = chain.from_iterable(numbered(blocks))
        return (
            (number, _on_line(request, line) if '{"' in line or line[0] == "{" else OTHER_OUTPUT)
            for number, line in lines
        )
    text = ""
    for block in blocks:
        if len(text := text + block) > MAX_LINE:
            raise InputError(f"{request.path} is one JSON document of over {MAX_LINE // 10**6} MB; use JSON Lines")
    try:
        first, *more = documents = _documents(request, text)
    except json.JSONDecodeError as error:
        raise InputError(f"{request.path}, row {error.lineno}: not JSON ({error.msg})") from error
    joined = [row for each in documents for row in (each if isinstance(each, list) else [each])] if more else first
    return enumerate([joined] if is_spans(joined) or is_benchmark(joined) else _records_in(request, joined), 1)


def _with_spans_apart(request: ReadRequest, records: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """Spans are numbered by their place, since one line holds many."""
    places = count(1)
    for number, record in records:
        try:
            yield from ((next(places), span) for span in spans_in(record)) if is_spans(record) else [(number, record)]
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"{request.path}, row {number}: a span is not whole ({error!r})") from error


def read_json(request: ReadRequest) -> Iterator[Table]:
    """A nested key is named `outer.inner`."""
    records = with_requests(request.path, _with_spans_apart(request, _records(request)))
    seen: dict[str, None] = {}
    wanted: dict[int, str] = {}
    while True:
        rows, kept, skipped = [], [], Counter[str]()
        for number, record in islice(records, RECORDS_AT_ONCE):
            if record is OTHER_OUTPUT:
                skipped[NOT_IN_FORMAT] += 1
                continue
            if not isinstance(record, dict):
                raise InputError(f"{request.path}, row {number}: not one whole JSON object, as each row must be")
            flat = _flatten(record)
            for name in [name for name in flat if name not in seen]:
                if request.wants(name):
                    wanted[len(seen)] = name
                if len(seen) in wanted or len(seen) < MAX_KEYS:  # The other names serve only in messages.
                    seen[name] = None
            if len(wanted) > MAX_KEYS:
                raise InputError(f"{request.path} has more than the limit of {MAX_KEYS:,} different keys")
            rows.append(number)
            kept.append({name: _cell(flat[name]) for name in wanted.values() if name in flat})
        if not rows and not skipped:
            return
        cells = {i: text_cells([record.get(name, "") for record in kept]) for i, name in wanted.items()}
        yield Table(request.path, list(seen), cells, np.array(rows, int), skipped)
