"""One replica of a language model, as docs/llm.md describes it, taken from one event to the next.

Steps with the same requests and the same tokens form a *run*, whose time has a closed form. An event ends a run, lets
at most one request leave the batch and one enter it, and starts the next run unless more is to be done at this moment.

Preemption takes the request that was admitted last and readmits it first. So the order of admission never changes, the
running requests are the first in it, and only the last of those can be left with a part of its prefill after a step.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsched.dispatch.engines.llm_cache import Cache, first_marked
from jaxsched.dispatch.model.llm_servers import Server
from jaxsched.dispatch.precision import add_exactly
from jaxsched.dispatch.workloads.prefixes import Prefix

NO_ROW = -1
EMPTY, PREEMPTED, DECODING = -2, -1, 0  # values of `Batch.to_prefill` that are no counts
LAST = 2**31 - 1


class Request(NamedTuple):
    """The first request in a replica's queue."""

    row: Array  # by which the engine knows it; NO_ROW if the queue is empty
    input_tokens: Array
    output_tokens: Array
    prefix: Prefix | None


class Fired(NamedTuple):
    """What an event did."""

    admitted: Array  # whether the first request left the queue
    row: Array  # of the request that completed, or NO_ROW
    prefill: Array  # that request's seconds from its admission to its first token,
    decode: Array  # and from there to its last


class Batch(NamedTuple):
    """[slots] The requests that have been admitted and have not left, in no order."""

    row: Array
    order: Array  # of admission
    input_tokens: Array
    known: Array  # the input, and the output so far
    final: Array  # what `known` is at the end; 0 for a request that has been cancelled
    to_prefill: Array  # tokens, or EMPTY, PREEMPTED or DECODING
    prefill: Array  # the seconds of `Fired`, so far
    decode: Array
    prefix: Prefix | None

    @property
    def running(self) -> Array:
        return self.to_prefill >= DECODING

    @property
    def done(self) -> Array:
        return (self.to_prefill != EMPTY) & (self.known >= self.final)

    def held(self, prefix: Prefix | None) -> Array:
        """How many tokens at the start of a prompt the running requests hold, or are computing."""
        if prefix is None or self.prefix is None:
            return jnp.int32(0)
        return jnp.where(self.running, self.prefix.common(prefix), 0).max()

    def at(self, chosen: Array) -> "Batch":
        """The one `chosen` request, or any if none is."""
        slot = jnp.where(chosen, jnp.arange(len(chosen), dtype=jnp.int32), 0).max()
        return jax.tree.map(
            lambda x: jax.lax.dynamic_index_in_dim(x, slot, 0, False, allow_negative_indices=False), self
        )


class Run(NamedTuple):
    """The steps under way."""

    due: Array  # seconds until the next event; infinite on an idle replica
    elapsed: Array  # seconds since the run began
    steps: Array  # 0 between two runs
    first: Array  # the seconds of the first step
    growth: Array  # how much longer each step is than the one before
    prefill: Array  # tokens in each step
    decoding: Array  # requests

    def seconds(self, steps: Array) -> Array:
        """From the run's start to the end of that many `steps`."""
        count = steps.astype(jnp.float32)
        return count * (self.first + self.growth * (count - 1) / 2)

    def ended(self) -> Array:
        """How many steps have ended. The root of the quadratic may be one off, which the comparisons mend."""
        slope, elapsed = self.first - self.growth / 2, jnp.maximum(self.elapsed, 0)
        root = 2 * elapsed / jnp.maximum(slope + jnp.sqrt(slope * slope + 2 * self.growth * elapsed), 1e-30)
        steps = jnp.minimum(root, self.steps.astype(jnp.float32)).astype(jnp.int32)
        steps += (self.seconds(steps + 1) <= elapsed).astype(jnp.int32) - (self.seconds(steps) > elapsed)
        return jnp.minimum(steps, self.steps)

    def interrupted(self, active: Array) -> "Run":
        """Where `active`, cut short at the first boundary between two steps from now on."""
        ended = self.ended()
        steps = jnp.minimum(ended + (self.seconds(ended) < self.elapsed), self.steps)
        due = jnp.where(steps > 0, jnp.maximum(self.seconds(steps) - self.elapsed, 0), 0)
        cut = active & ((steps < self.steps) | (steps == 0))
        return self._replace(due=jnp.where(cut, due, self.due), steps=jnp.where(cut, steps, self.steps))


class Counters(NamedTuple):
    """Since the stream began. Tokens are a value and its residue, and count at a request's first admission."""

    admissions: Array
    preemptions: Array
    prompt_tokens: tuple[Array, Array]
    cached_tokens: tuple[Array, Array]


class Replica(NamedTuple):
    run: Run
    running: Array  # requests
    kv_used: Array  # tokens, when the run began
    to_prefill: Array  # tokens of running and preempted requests, when the run began
    lost: Array  # whether the batch and the cache are void, because the replica has been down since its last event
    counters: Counters
    batch: Batch
    cache: Cache | None

    @property
    def due(self) -> Array:
        return self.run.due


class Demand(NamedTuple):
    """What the running requests would compute in the next step."""

    decoding: Array
    prefill: Array

    @classmethod
    def of(cls, batch: Batch, server: Server) -> "Demand":
        decoding = (batch.to_prefill == DECODING).sum(dtype=jnp.int32)
        to_prefill = jnp.maximum(batch.to_prefill, 0).sum(dtype=jnp.int32)
        return cls(decoding, jnp.minimum(to_prefill, server.batch_tokens - decoding))

    @property
    def tokens(self) -> Array:
        return self.decoding + self.prefill


def _choose(flag: Array, one: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), one, other)


def _end_run(replica: Replica, server: Server) -> Replica:
    """Book the steps of the run, if there was one."""
    run, batch, cache = replica.run, replica.batch, replica.cache
    batch = batch._replace(to_prefill=jnp.where(replica.lost, EMPTY, batch.to_prefill))
    seconds, answering = run.seconds(run.steps), batch.known > batch.input_tokens
    prefilled = (batch.to_prefill > 0) & (run.steps > 0)
    rest = jnp.maximum(batch.to_prefill, 0).sum(dtype=jnp.int32) - run.steps * run.prefill
    rest = jnp.where(batch.order == jnp.where(batch.running, batch.order, -1).max(), rest, 0)
    batch = batch._replace(
        known=batch.known + jnp.where(batch.to_prefill == DECODING, run.steps, prefilled & (rest == 0)),
        to_prefill=jnp.where(prefilled, rest, batch.to_prefill),
        prefill=batch.prefill + jnp.where(answering, 0, seconds),
        decode=batch.decode + jnp.where(answering, seconds, 0),
    )
    kv_used = replica.kv_used + run.steps * (run.prefill + run.decoding)
    if cache is not None:
        cache = cache._replace(gap=jnp.where(replica.lost, 0, cache.gap)).evicted_to(server.kv_tokens - kv_used)
    return replica._replace(kv_used=kv_used, lost=jnp.zeros_like(replica.lost), batch=batch, cache=cache)


def _release(replica: Replica, server: Server, active: Array) -> tuple[Replica, Fired]:
    """Let the first request that is done leave. If none is and the cache overflows, preempt the last one running."""
    batch, cache, counters = replica.batch, replica.cache, replica.counters
    first_done = jnp.where(batch.done, batch.order, LAST).min()
    leaves = active & (first_done < LAST)
    preempts = active & ~leaves & (replica.kv_used + Demand.of(batch, server).tokens > server.kv_tokens)
    order = jnp.where(leaves, first_done, jnp.where(batch.running, batch.order, -1).max())
    chosen = (leaves | preempts) & (batch.order == order) & (batch.to_prefill != EMPTY)
    request = batch.at(chosen)
    batch = batch._replace(to_prefill=jnp.where(chosen, jnp.where(leaves, EMPTY, PREEMPTED), batch.to_prefill))
    computed = request.known - jnp.maximum(request.to_prefill, 1)
    held, computed = _choose((leaves | preempts) & request.running, (batch.held(request.prefix), computed), (0, 0))
    if cache is not None and request.prefix is not None:
        cache = cache.pushed(request.prefix, held, computed)
    counters = counters._replace(preemptions=counters.preemptions + preempts)
    row = jnp.where(leaves & (request.final > 0), request.row, NO_ROW)
    replica = replica._replace(kv_used=replica.kv_used - (computed - held), counters=counters, batch=batch, cache=cache)
    return replica, Fired(jnp.bool(False), row, request.prefill, request.decode)


def _admit(replica: Replica, server: Server, head: Request, active: Array) -> tuple[Replica, Array, Array, Array]:
    """Admit the first preempted request, or else the `head` of the queue, if there is room for it.

    Also returns whether the batch was ready for that, whether a request entered it, and whether that was the `head`.
    """
    batch, cache, counters = replica.batch, replica.cache, replica.counters
    demand = Demand.of(batch, server)
    room = server.kv_tokens - replica.kv_used - demand.tokens
    ready = active & (room >= 0) & ~batch.done.any()

    first_preempted = jnp.where(batch.to_prefill == PREEMPTED, batch.order, LAST).min()
    resumes, tokens, zero = first_preempted < LAST, head.input_tokens, jnp.float32(0)
    slot = first_marked(jnp.where(resumes, batch.order == first_preempted, batch.to_prefill == EMPTY))
    new = Batch(
        head.row, counters.admissions, tokens, tokens, tokens + head.output_tokens, tokens, zero, zero, head.prefix
    )
    request = _choose(resumes, batch.at(slot), new)
    held = batch.held(request.prefix)
    enters = ready & (resumes | (head.row != NO_ROW)) & (request.known - held <= room)
    enters &= (demand.tokens < server.batch_tokens) & (batch.running.sum(dtype=jnp.int32) < server.slots)

    found = jnp.int32(0)
    if cache is not None and request.prefix is not None:
        cache, found = cache.evicted_to(jnp.where(enters, room, LAST)).taken(request.prefix, enters)
    batch = _choose(slot & enters, request._replace(to_prefill=request.known - held - found), batch)
    admitted = enters & ~resumes
    counters = counters._replace(
        admissions=counters.admissions + admitted,
        prompt_tokens=add_exactly(*counters.prompt_tokens, jnp.where(admitted, tokens, 0).astype(jnp.float32)),
        cached_tokens=add_exactly(*counters.cached_tokens, jnp.where(admitted, held + found, 0).astype(jnp.float32)),
    )
    replica = replica._replace(kv_used=replica.kv_used + found, counters=counters, batch=batch, cache=cache)
    return replica, ready, enters, admitted


def _start_run(replica: Replica, server: Server, settled: Array, candidates: Array) -> Replica:
    """Start as many steps as will be alike, if the batch is `settled` and has no room for any `candidates`."""
    batch, demand = replica.batch, Demand.of(replica.batch, server)
    decoding, running = batch.to_prefill == DECODING, batch.running.sum(dtype=jnp.int32)
    starts = settled & ~(candidates & (demand.tokens < server.batch_tokens) & (running < server.slots))

    # A request that shares the step's prefill with another has less left than that, and ends the run after one step.
    least_prefill = jnp.where(batch.to_prefill > 0, batch.to_prefill, LAST).min()
    steps = jnp.minimum(
        jnp.where(decoding, batch.final - batch.known, LAST).min(),
        jnp.maximum(least_prefill // jnp.maximum(demand.prefill, 1), 1),
    )
    steps = jnp.minimum(steps, (server.kv_tokens - replica.kv_used) // jnp.maximum(demand.tokens, 1))

    sequences, prefill = demand.decoding.astype(jnp.float32), demand.prefill.astype(jnp.float32)
    context = jnp.where(decoding, batch.known, 0).astype(jnp.float32).sum()
    first = server.base + server.prefill_token * prefill + server.sequence * sequences + server.kv_token * context
    steps, zero = jnp.where(starts & (running > 0), steps, 0), jnp.float32(0)
    run = Run(zero, zero, steps, first, server.kv_token * sequences, demand.prefill, demand.decoding)
    run = run._replace(due=jnp.where(starts & (running == 0), jnp.inf, run.seconds(steps)))
    to_prefill = jnp.where(batch.to_prefill == PREEMPTED, batch.known, jnp.maximum(batch.to_prefill, 0))
    return replica._replace(run=run, running=running, to_prefill=to_prefill.sum(dtype=jnp.int32))


def next_event(replica: Replica, given: tuple[Server, Request, Array]) -> tuple[Replica, Fired]:
    """The event that is due, `given` the replica's server, its queue's first request and whether others follow that."""
    server, head, followed = given
    replica = _end_run(replica, server)
    whole = jnp.bool(True) if replica.cache is None else replica.cache.is_whole
    replica, fired = _release(replica, server, whole)
    replica, settled, entered, admitted = _admit(replica, server, head, whole)
    if replica.cache is not None:
        replica = replica._replace(cache=(cache := replica.cache.closed()))
        settled &= cache.is_whole
    return _start_run(replica, server, settled, entered & (followed | ~admitted)), fired._replace(admitted=admitted)


def cancelled(replica: Replica, row: Array) -> tuple[Replica, None]:
    """With the request in `row` set to leave at the next event, unreported."""
    batch = replica.batch
    return replica._replace(batch=batch._replace(final=jnp.where(batch.row == row, 0, batch.final))), None
