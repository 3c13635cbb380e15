"""Recorded jobs, and streams resampled from them."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxsched.dispatch.model.checks import MAX_SECONDS, MAX_TOKENS, MAX_TRACE_JOBS, MAX_TYPES, check_number
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.workloads.graphs import Graphs
from jaxsched.dispatch.workloads.jobs import Job
from jaxsched.dispatch.workloads.prefixes import BLOCK_TOKENS, BlockHashes, Prefixes, PrefixTree, Turns, shared_prefixes
from jaxsched.errors import InputError

BLOCKS = 20
# The fields of a `Trace` that have a row for each job, or are None.
BY_JOB = (
    "length",
    "type",
    "deadline",
    "input_tokens",
    "output_tokens",
    "prefixes",
    "measured_ttft",
    "measured_response",
    "graph",
)


@dataclass(frozen=True, eq=False)
class Trace:
    """Jobs in order of arrival. Make one with `read_trace`, `Trace.of` or `Trace.of_tokens`.

    Every stream replays the same jobs.
    """

    arrival: np.ndarray  # float64 seconds from the first job
    length: np.ndarray
    type: np.ndarray  # an index into `types`
    types: Sequence[str]
    deadline: np.ndarray | None
    _: KW_ONLY
    skipped: int = 0  # rows of the file that were left out
    notes: Sequence[str] = ()
    origin: Mapping[str, Any] = field(default_factory=dict)  # the file, and how it was read and changed
    # Requests to a language model have token counts, and lengths of 0.
    input_tokens: np.ndarray | None = None
    output_tokens: np.ndarray | None = None
    prefixes: Prefixes | None = None
    measured_ttft: np.ndarray | None = None  # the log's seconds from arrival to first token; NaN where it has none
    measured_response: np.ndarray | None = None  # and to the last token, or the end of the response
    served_by: Fleet | None = None  # the fleet that made the log, if the lengths were recovered from its responses
    # Jobs that are wide, have estimates or have several tasks are runs of graphs. Their lengths are critical paths.
    graphs: Graphs | None = None
    graph: np.ndarray | None = None  # an index into `graphs`

    def __repr__(self) -> str:
        deadlines = "with" if self.has_deadline else "no"
        size = f"mean length {self.mean_length:.3g} s"
        if self.input_tokens is not None and self.output_tokens is not None:
            size = f"mean tokens {self.input_tokens.mean():,.0f} in and {self.output_tokens.mean():,.0f} out"
        return (
            f"<Trace: {self.jobs:,} jobs over {self.arrival[-1]:,.6g} s, {size}, "
            f"{len(self.types)} type{'s' * (len(self.types) > 1)}, {deadlines} deadlines>"
        )

    @classmethod
    def of(
        cls,
        arrival: ArrayLike,
        length: ArrayLike,
        type: ArrayLike | None = None,
        deadline: ArrayLike | None = None,
        *,
        types: Sequence[str] | None = None,
    ) -> "Trace":
        """Sort jobs stably by arrival, and skip those whose length is missing or negative. Times are in seconds.

        `type` holds each job's type name or, with `types`, an index into it. `deadline` may be one number for all.
        """
        arrivals, lengths = np.asarray(arrival, np.float64), np.asarray(length, np.float64)
        if arrivals.ndim != 1 or any(np.shape(x) != arrivals.shape for x in (lengths, type) if x is not None):
            raise InputError("arrival, length and type must be lists with one entry for each job")
        rows, jobs = len(lengths), int(np.count_nonzero(lengths >= 0))
        if not jobs:
            raise InputError("the trace has no job with a length")
        check_number("the number of jobs in a trace", jobs, 1, MAX_TRACE_JOBS, whole=True)
        order = in_order_of_arrival(arrivals, lengths >= 0)
        arrivals, lengths = arrivals[order], lengths[order]
        check_number("the seconds from first to last arrival", float(arrivals[-1] - arrivals[0]), 0, 100 * MAX_SECONDS)
        check_number("the longest length, in seconds at the given speed,", float(lengths.max()), 0, MAX_SECONDS)
        codes: np.ndarray
        if type is None:
            types, codes = [""], np.zeros(jobs, np.int32)
        elif types is None:
            names, codes = np.unique(np.asarray(type, str)[order], return_inverse=True)
            types = names.tolist()
        else:
            codes = np.asarray(type)[order]
        check_number("the number of job types", len(types), 1, MAX_TYPES, whole=True)
        deadlines = None
        if deadline is not None:
            deadlines = np.broadcast_to(np.asarray(deadline, np.float32), rows)[order]
            check_number("deadline", float(deadlines.min()), 0, np.inf)
        return cls(arrivals - arrivals[0], lengths, codes.astype(np.int32), list(types), deadlines, skipped=rows - jobs)

    @classmethod
    def of_tokens(
        cls,
        arrival: ArrayLike,
        input_tokens: ArrayLike,
        output_tokens: ArrayLike,
        type: ArrayLike | None = None,
        deadline: ArrayLike | None = None,
        *,
        types: Sequence[str] | None = None,
        hash_ids: Sequence[Sequence[Any]] | BlockHashes | None = None,
        block_tokens: int = BLOCK_TOKENS,
    ) -> "Trace":
        """`Trace.of` for requests to a language model. A count of 0 is taken as 1, and a negative one as missing.

        `hash_ids` has a list for each request, with a hash for each block of `block_tokens` in its prompt.
        """
        arrivals, inputs, outputs = (np.asarray(each, np.float64) for each in (arrival, input_tokens, output_tokens))
        hashes = hash_ids if hash_ids is None or isinstance(hash_ids, BlockHashes) else BlockHashes.of(hash_ids)
        if any(each.shape != arrivals.shape for each in (inputs, outputs, hashes.counts if hashes else inputs)):
            raise InputError("arrival, the token counts and hash_ids must be lists with one entry for each request")
        if not (used := (inputs >= 0) & (outputs >= 0)).any():
            raise InputError("the trace has no request with both its token counts")
        for name, counts in ("input_tokens", inputs[used]), ("output_tokens", outputs[used]):
            if (wrong := counts[(counts > MAX_TOKENS) | (counts != counts.round())]).size:
                check_number(name, float(wrong[0]), 0, MAX_TOKENS, whole=True)
        check_number("block_tokens", block_tokens, 1, MAX_TOKENS, whole=True)
        trace = cls.of(arrivals, np.where(used, 0.0, np.nan), type, deadline, types=types)
        prompts, answers = (np.where(used, np.maximum(counts, 1), 1).astype(np.int32) for counts in (inputs, outputs))
        if hashes and (extra := used & (hashes.counts > -(-prompts // block_tokens))).any():
            why = f"more hash_ids than its prompt has blocks of {block_tokens} tokens"
            raise InputError(f"request {extra.argmax()} has {why}; block_tokens is what one hash stands for")
        prefixes = shared_prefixes(hashes, Turns(arrivals, prompts, answers), block_tokens) if hashes else None
        order = in_order_of_arrival(arrivals, used)
        prefixes = None if prefixes is None else prefixes[order]
        return replace(trace, input_tokens=prompts[order], output_tokens=answers[order], prefixes=prefixes)

    @property
    def jobs(self) -> int:
        return len(self.arrival)

    @property
    def has_deadline(self) -> bool:
        return self.deadline is not None

    @property
    def has_tokens(self) -> bool:
        return self.input_tokens is not None

    @property
    def sharing(self) -> PrefixTree | None:
        return None if self.prefixes is None else self.prefixes.tree

    @property
    def concurrency(self) -> None:
        return None

    @property
    def mean_length(self) -> float:
        """In seconds on a matching machine of speed 1."""
        return float(self.length.mean())

    @property
    def work(self) -> np.ndarray:
        """[jobs] Slot-seconds on matching machines of speed 1."""
        return self.graphs.work[self.graph] if self.graphs else self.length

    def demand(self) -> np.ndarray:
        work = np.bincount(self.type, self.work, len(self.types))
        if self.graphs and self.graphs.type is not None:
            work = self.graphs.demand(np.bincount(self.graph, minlength=len(self.graphs.sizes)), len(self.types))  # type: ignore[arg-type]
        return work / self.arrival[-1] if self.arrival[-1] else np.where(work > 0, np.inf, 0)

    def scaled(self, load: float) -> "Trace":
        """The same jobs, arriving `load` times as fast."""
        check_number("the load scale", load, 1e-6, 1e6)
        origin = {**self.origin, "load_scale": load * self.origin.get("load_scale", 1)}
        return replace(self, arrival=self.arrival / load, origin=origin)

    def window(self, start: float = 0, end: float = np.inf) -> "Trace":
        """The jobs that arrive from `start` until before `end`, in seconds after the first."""
        first, last = np.searchsorted(self.arrival, [start, end])
        if first >= last:
            raise InputError(f"no job arrives from {start:g} s to {end:g} s; the trace spans {self.arrival[-1]:g} s")
        part = self.part(int(first), int(last))
        return replace(part, origin={**part.origin, "window": f"{start:g}:{end:g}"})

    def part(self, first: int, last: int) -> "Trace":
        """Jobs `first` until before `last`."""
        rows = slice(first, last)
        offset = self.origin.get("offset", 0) + float(self.arrival[first]) * self.origin.get("load_scale", 1)
        columns = {name: column[rows] for name in BY_JOB if (column := getattr(self, name)) is not None}
        return replace(
            self,
            arrival=self.arrival[rows] - self.arrival[first],
            **columns,
            origin={**self.origin, "offset": offset} if offset else self.origin,  # seconds after the file's first job
        )

    @cached_property
    def _columns(self) -> Job:
        """All jobs in float32. The first gap is the mean one, which stands where a loop of the trace wraps around."""
        gap = np.diff(self.arrival, prepend=-self.arrival[-1] / self.jobs)
        deadline = np.broadcast_to(np.float32(np.inf), self.jobs) if self.deadline is None else self.deadline
        tokens = self.input_tokens, self.output_tokens, None if self.prefixes is None else self.prefixes.nodes
        columns = gap.astype(np.float32), self.length.astype(np.float32), self.type, deadline
        return Job(*columns, None, *tokens, self.graph)  # type: ignore[arg-type]

    def draw(self, seed: int, streams: np.ndarray, start: int, steps: int) -> Job:
        index = np.arange(start, start + steps)
        return _take(self, index[:, None], index)


def in_order_of_arrival(arrival: np.ndarray, used: np.ndarray) -> np.ndarray:
    """An index that takes the `used` rows, sorted stably by `arrival`."""
    if (arrival[1:] >= arrival[:-1]).all():
        return used
    return np.flatnonzero(used)[np.argsort(arrival[used], kind="stable")]


def looped(trace: Trace, rows: np.ndarray) -> Job:
    """The jobs in these rows of the trace repeated without end."""
    rows = rows % trace.jobs
    return jax.tree.map(lambda column: column[rows], trace._columns)


def _take(trace: Trace, rows: np.ndarray, index: np.ndarray) -> Job:
    """The jobs in `rows` [steps, streams], to stand at the steps `index` of their streams."""
    job = looped(trace, rows)
    job.gap[(index == 0) | (index >= trace.jobs)] = 0
    job.length[index >= trace.jobs] = 0
    return job


def digest(trace: Trace) -> str:
    """SHA-256 of the columns that the simulator reads, without what is inferred from them."""
    if trace.prefixes and trace.prefixes.of_prompts:
        trace = replace(trace, prefixes=trace.prefixes.of_prompts)
    found = hashlib.sha256()
    for column in jax.tree.leaves((trace._columns, trace.sharing)):
        found.update(np.ascontiguousarray(column).data)
    return found.hexdigest()


@dataclass(frozen=True)
class Resampled:
    """A circular block bootstrap: each stream is 20 runs of consecutive jobs, from random places in the trace."""

    trace: Trace

    @property
    def jobs(self) -> int:
        return self.trace.jobs

    @property
    def types(self) -> Sequence[str]:
        return self.trace.types

    @property
    def has_deadline(self) -> bool:
        return self.trace.has_deadline

    @property
    def has_tokens(self) -> bool:
        return self.trace.has_tokens

    @property
    def sharing(self) -> PrefixTree | None:
        return self.trace.sharing

    @property
    def graphs(self) -> Graphs | None:
        return self.trace.graphs

    @property
    def concurrency(self) -> None:
        return None

    def demand(self) -> np.ndarray:
        return self.trace.demand()

    def draw(self, seed: int, streams: np.ndarray, start: int, steps: int) -> Job:
        index = np.arange(start, start + steps)
        block, offset = np.divmod(index, -(-self.jobs // BLOCKS))
        places = np.stack([np.random.default_rng([seed, s]).integers(self.jobs, size=BLOCKS) for s in streams], axis=1)
        return _take(self.trace, places[block % BLOCKS] + offset[:, None], index)
