"""The columns of a log of requests to a language model: token counts, block hashes and measured times."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxsched.dispatch.model.checks import MAX_TOKENS
from jaxsched.dispatch.workloads.prefixes import BLOCK_TOKENS, BlockHashes
from jaxsched.dispatch.workloads.trace import Trace, in_order_of_arrival
from jaxsched.errors import InputError
from jaxsched.formats.cells import Column, Stacked, matches
from jaxsched.formats.instants import instants
from jaxsched.formats.opening import warn
from jaxsched.formats.tables import Table, counted, name_key
from jaxsched.formats.times import NO_TIME

COUNT_ROLES = ("input_tokens", "output_tokens")
TOKEN_ROLES: tuple[str, ...] = (*COUNT_ROLES, "hash_ids", "first_token")
MOONCAKE_COLUMNS = ("timestamp", "input_length", "output_length")


def token_counts(column: Column) -> np.ndarray:
    """The cells as float64, NaN where missing."""
    counts = column.numbers()
    if (broken := counts % 1 > 0).any():
        raise column.fault(broken, "is not a whole number of tokens")
    if (huge := counts > MAX_TOKENS).any():
        raise column.fault(huge, f"is over the limit of {MAX_TOKENS:,} tokens")
    return counts


def mooncake_unit(table: Table, arrival: Column) -> str | None:
    """The unit of the arrivals if the file is in Mooncake's layout: it has its fields, and whole-number timestamps."""
    names = set(map(name_key, table.names))
    if not names >= set(map(name_key, MOONCAKE_COLUMNS)) or name_key(arrival.name) != "timestamp":
        return None
    text = arrival.text()[~arrival.among(NO_TIME)]
    if name_key("hash_ids") in names and matches(text, r"\d{1,9}([.,]0+)?").all():
        return "ms"
    if matches(text, r"\d{1,9}([.,]\d+)*").all():
        raise InputError(
            f"{table.path}: {arrival.name} may be seconds, or ms as Mooncake's is; pass --time-unit s or ms"
        )
    return None


def _block_hashes(column: Column, input_tokens: np.ndarray, given_tokens: int | None) -> BlockHashes:
    """Lists such as `[7, 8, 9]`, or `7 8 9`. A missing cell is an empty list."""
    text, block_tokens = column.text().mask(column.missing(), ""), given_tokens or BLOCK_TOKENS
    if (cut := text.str.contains("...", regex=False).to_numpy(bool)).any():
        raise column.fault(cut, "was cut short when it was saved; save the whole list")
    bare = pc.utf8_trim_whitespace(pc.replace_substring_regex(pa.array(text), r"""[\[\](){},;|'"]""", " "))
    lists = pc.utf8_split_whitespace(pc.if_else(pc.equal(bare, ""), None, bare))
    counts = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    if (extra := counts > -(-np.maximum(input_tokens, 1) // block_tokens)).any():
        why = f"has more hashes than its prompt has blocks of {block_tokens} tokens"
        raise column.fault(extra, f"{why}; pass --block-tokens with the tokens that one hash stands for")
    covered, total = (counts[counts > 0] + 1).sum() * block_tokens, input_tokens[counts > 0].sum()
    if not given_tokens and covered < 0.75 * total:  # a prompt's last block may have no hash
        why = f"at {block_tokens} tokens a hash, {column.name} covers at most {covered / total:.0%} of the prompts"
        raise InputError(f"{column.path}: {why}; pass --block-tokens with the tokens that one hash stands for")
    names = pc.list_flatten(lists)
    return BlockHashes(pc.index_in(names, pc.unique(names)).to_numpy().astype(np.int64), counts)


def _has_time(column: Column) -> np.ndarray:
    """Which cells hold a measured time. Servers leave a time at 0 or -1 if the request never got that far."""
    known, numbers = ~column.among(NO_TIME), column.floats()
    if numbers is None or not (unset := np.isin(numbers, (0, -1))).any():
        return known
    warn(column.path, f"{column.name} is 0 or -1 for {counted(int(unset.sum()), 'request')}, and counts as unmeasured")
    return known & ~unset


def _measured_times(
    arrival: Column, columns: Mapping[str, Column], unit: str | None, date_format: str | None
) -> dict[str, np.ndarray]:
    """For each of the `columns`, by role, the seconds from a request's arrival until then; NaN where it is missing."""
    times = {}
    for role, column in columns.items():
        known = _has_time(column)
        times[role] = np.full(len(known), np.nan)
        if known.any():
            both = Stacked.of([arrival.where(known), column.where(known)])
            arrived, then = instants(both, unit, date_format).seconds.reshape(2, -1)
            times[role][known] = (then - arrived).round(9)
        if (early := times[role] < 0).any():
            raise column.fault(early, f"is before {arrival.name}; it must be a point in time, on the same clock")
    if len(times) == 2 and (early := times["end"] < times["first_token"]).any():
        raise columns["end"].fault(early, f"is before {columns['first_token'].name}")
    return times


class Requests(NamedTuple):
    """What a log says of its requests besides their arrivals, in the order of its rows."""

    input_tokens: np.ndarray
    output_tokens: np.ndarray
    hashes: BlockHashes | None
    block_tokens: int
    measured: Mapping[str, np.ndarray]

    @classmethod
    def of(
        cls,
        columns: Mapping[str, Column],
        timing: str,
        unit: str | None,
        date_format: str | None,
        block_tokens: int | None,
    ) -> "Requests":
        """From the `columns` by role, of which `timing` holds the arrivals. Every row must have both token counts."""
        inputs, outputs = (token_counts(columns[role]) for role in COUNT_ROLES)
        for column, counts in (columns["input_tokens"], inputs), (columns["output_tokens"], outputs):
            if empty := int((counts == 0).sum()):
                why = f"{column.name} is 0 for {counted(empty, 'request')}, and counts as 1"
                warn(column.path, f"{why}; to skip such rows pass --where '{column.name}!=0'")
        hashes = _block_hashes(columns["hash_ids"], inputs, block_tokens) if "hash_ids" in columns else None
        times = {role: columns[role] for role in ("first_token", "end") if role in columns}
        measured = _measured_times(columns[timing], times, unit, date_format)
        return cls(inputs, outputs, hashes, block_tokens or BLOCK_TOKENS, measured)

    def trace(self, arrival: np.ndarray, type: Any, deadline: Any, types: Sequence[str] | None) -> Trace:
        inputs, outputs, hashes, block, measured = self
        trace = Trace.of_tokens(
            arrival, inputs, outputs, type, deadline, types=types, hash_ids=hashes, block_tokens=block
        )
        order = in_order_of_arrival(arrival, np.ones(len(arrival), bool))
        times = {role: seconds[order] for role, seconds in measured.items()}
        return replace(trace, measured_ttft=times.get("first_token"), measured_response=times.get("end"))


def tokens_in_words(trace: Trace) -> str:
    """The end of a sentence about the sizes of a trace's requests, and a sentence about their prefixes."""
    assert trace.input_tokens is not None and trace.output_tokens is not None
    inputs, outputs = trace.input_tokens.mean(), trace.output_tokens.mean()
    text = f"the mean request has {inputs:,.0f} input and {outputs:,.0f} output tokens. "
    if block := trace.origin.get("block_tokens"):
        share = 0 if trace.prefixes is None else np.minimum(trace.prefixes.tokens(), trace.input_tokens).mean() / inputs
        text += f"{share:.0%} of the input is in blocks of {block} tokens that several prompts share. "
    return text
