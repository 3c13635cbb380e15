"""One replica of a language model, as docs/llm.md describes it: what happens to its batch between two runs of steps.

Preemption takes the request that was admitted last, and readmits it first. So the running requests and the preempted
ones are two stacks, those in prefill are the top of the first, and only the topmost can stay in prefill after a step.
Requests that decode are also in a heap, by the step at which they will end. No event looks at any other request.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxsched.dispatch.engine.heap import Heaps, Node
from jaxsched.dispatch.engine.llm.cache import Cache, Place
from jaxsched.dispatch.engine.llm.run import Run
from jaxsched.dispatch.engine.precision import NOUGHT, Precise
from jaxsched.dispatch.engine.tables import NONE, ZERO, branch, get, put, repeat, row_if, select, when
from jaxsched.dispatch.model.llm.server import Server

NO_TIME = np.float32(0)
DECODING, PREEMPTED = 0, -1  # values of `Request.to_prefill`


class Request(NamedTuple):
    """One that has been admitted."""

    order: Any  # of its first admission
    known: Any  # its input and its output so far; not kept up while it decodes
    final: Any  # what `known` is at the end
    to_prefill: Any  # tokens, or DECODING or PREEMPTED
    node: Any  # where its prompt's shared prefix ends; None if no two prompts begin alike
    last_node: Any  # where the part of its output that its next turn repeats ends; None if none has a next turn
    since: Precise  # the replica's clock at its admission, and later at its first token
    prefill: Any  # the seconds between those two; negative until then


class Stacks(NamedTuple):
    """[rows] The links of any number of stacks, from which any row can be removed. Each is known by its top."""

    below: Any
    above: Any

    def push(self, top: Array, row: Array) -> "Stacks":
        return Stacks(put(self.below, row, top), put(put(self.above, top, row), row, NONE))

    def remove(self, top: Array, row: Array) -> tuple["Stacks", Array]:
        """Also returns the new top."""
        below, above = get(self, row)
        return Stacks(put(self.below, above, below), put(self.above, below, above)), jnp.where(top == row, below, top)


class Batch(NamedTuple):
    """Tokens and counts are as they were when the run began."""

    run: Run
    clock: Precise  # seconds of all earlier runs
    step: Any  # steps of all earlier runs; it may wrap around
    lead: Any  # seconds by which the next step was scheduled before its start
    running: Any  # requests
    decoding: Any
    context: Precise  # the known tokens of those that decode
    to_prefill: Any  # tokens of the other running requests
    preempted_tokens: Any  # the known tokens of the preempted ones
    kv_used: Any
    kv_cached: Any  # tokens that are cached and not held
    kv_evicted: Any  # tokens that have been evicted, and are still in the cache's ring
    kv_released: Any  # tokens that no request will ask for again, and that have yet to be put in that ring
    last_running: Any  # the tops of the two stacks
    first_preempted: Any
    first_in_prefill: Any
    first_done: Node  # the root of the heap


class Tables(NamedTuple):
    """Shared by all replicas."""

    requests: Request  # [rows]
    stacks: Stacks
    ends: Heaps  # the step at which a request that decodes will end, and then its `order`
    cache: Cache


NO_RUN = Run(NO_TIME, ZERO, NO_TIME, NO_TIME, NO_TIME, ZERO, ZERO)
NO_REQUEST = Request(ZERO, ZERO, ZERO, ZERO, None, None, NOUGHT, NO_TIME)
IDLE = Batch._make([ZERO] * len(Batch._fields))._replace(
    run=NO_RUN,
    clock=NOUGHT,
    lead=NO_TIME,
    context=NOUGHT,
    last_running=NONE,
    first_preempted=NONE,
    first_in_prefill=NONE,
    first_done=Node(NONE, (ZERO, ZERO)),
)


class Setup(NamedTuple):
    """What does not change about a replica."""

    server: Server
    place: Place
    own_entries: int  # the cache's entry for the request in row r is this plus r


class Replica(NamedTuple):
    batch: Batch
    tables: Tables

    def changed(self, **values: Any) -> "Replica":
        """With new values for fields of the batch, and for tables."""
        tables = {name: values.pop(name) for name in Tables._fields if name in values}
        return Replica(self.batch._replace(**values), self.tables._replace(**tables))


def as_float(tokens: Any) -> Array:
    return jnp.asarray(tokens, jnp.float32)


def next_prefill(batch: Batch, server: Server) -> Array:
    """The tokens that the running requests would prefill in the next step."""
    return jnp.minimum(batch.to_prefill, server.batch_tokens - batch.decoding)


def room(batch: Batch, server: Server) -> Array:
    """The cache that would be left after that step; negative if it overflows."""
    return server.kv_tokens - batch.kv_used - batch.decoding - next_prefill(batch, server)


def has_place(batch: Batch, server: Server) -> Array:
    """Whether that step has a slot and some of its budget left."""
    return (batch.running < server.slots) & (batch.decoding + batch.to_prefill < server.batch_tokens)


def has_finished(batch: Batch) -> Array:
    return (batch.first_done.row >= 0) & (batch.first_done.key[0] == batch.step)


def evicted_to(batch: Batch, most: Array) -> Batch:
    kept = jnp.minimum(batch.kv_cached, most)
    return batch._replace(kv_cached=kept, kv_evicted=batch.kv_evicted + batch.kv_cached - kept)


def _start_decoding(replica: Replica) -> Replica:
    """The first request in prefill has computed all its tokens, and gains one."""
    (batch, tables), row = replica, replica.batch.first_in_prefill
    request = get(tables.requests, row)
    known, is_first = request.known + 1, request.prefill < 0
    prefill, since = select(is_first, (batch.clock.minus(request.since), batch.clock), (request.prefill, request.since))
    ends, first_done = tables.ends.push(
        batch.first_done.row, Node(row, (batch.step + request.final - known, request.order))
    )
    return replica.changed(
        requests=tables.requests._replace(
            since=put(tables.requests.since, row, since), prefill=put(tables.requests.prefill, row, prefill)
        ),
        ends=ends,
        first_done=first_done,
        decoding=batch.decoding + 1,
        context=batch.context.plus(as_float(known)),
        first_in_prefill=get(tables.stacks.above, row),
    )


def end_run(replica: Replica, server: Server) -> Replica:
    """Book the steps of the run, of which there is at least one."""
    batch, run = replica.batch, replica.batch.run
    seconds, prefilled = run.seconds(run.steps), run.steps * run.prefill
    batch = batch._replace(
        run=run._replace(steps=ZERO),
        clock=batch.clock.plus(seconds),
        step=batch.step + run.steps,
        lead=jnp.where(server.schedules_ahead, seconds - run.seconds(run.steps - 1), 0),
        context=batch.context.plus(as_float(run.steps * run.decoding)),
        to_prefill=batch.to_prefill - prefilled,
        kv_used=batch.kv_used + prefilled + run.steps * run.decoding,
    )

    def prefill_one(loop: tuple[Replica, Array]) -> tuple[Replica, Array]:
        replica, tokens = loop
        requests, row = replica.tables.requests, replica.batch.first_in_prefill
        rest = get(requests.to_prefill, row) - tokens
        requests = requests._replace(to_prefill=put(requests.to_prefill, row, jnp.maximum(rest, DECODING)))
        return when(rest <= 0, _start_decoding, replica.changed(requests=requests)), -rest

    replica = Replica(evicted_to(batch, server.kv_tokens - batch.kv_used), replica.tables)
    return repeat(lambda loop: loop[1] > 0, prefill_one, (replica, prefilled))[0]


def release(replica: Replica, setup: Setup, row: Array, preempts: Any) -> Replica:
    """A running request gives up its room: for good, or else because it is preempted."""
    (batch, tables), place = replica, setup.place
    request = get(tables.requests, row)
    decodes = request.to_prefill == DECODING
    known = jnp.where(decodes, request.final - (get(tables.ends.key[0], row) - batch.step), request.known)
    computed = known - jnp.maximum(request.to_prefill, 1)
    own = computed if request.node is None else jnp.maximum(computed - place.end(request.node), 0)
    first_in_prefill = jnp.where(batch.first_in_prefill == row, get(tables.stacks.above, row), batch.first_in_prefill)
    stacks, last_running = tables.stacks.remove(batch.last_running, row)
    ends, first_done = when(decodes, lambda heap: heap[0].remove(heap[1].row, row), (tables.ends, batch.first_done))

    def preempt(replica: Replica) -> Replica:
        requests, cache = replica.tables.requests, replica.tables.cache.with_unshared(place, batch.kv_released)
        return replica.changed(
            requests=requests._replace(
                known=put(requests.known, row, known), to_prefill=put(requests.to_prefill, row, np.int32(PREEMPTED))
            ),
            stacks=replica.tables.stacks.push(batch.first_preempted, row),
            cache=cache.with_entry(place, setup.own_entries + row, own),
            kv_released=ZERO,
            first_preempted=row,
            preempted_tokens=batch.preempted_tokens + known,
        )

    def leave(replica: Replica) -> Replica:
        if request.node is None:
            return replica.changed(kv_released=batch.kv_released + own)
        if request.last_node is None:
            return replica.changed(cache=replica.tables.cache.with_unshared(place, own))
        return replica.changed(cache=replica.tables.cache.with_output(place, request.last_node, request.node, computed))

    replica = branch(preempts, preempt, leave, replica.changed(stacks=stacks, ends=ends))
    cache, shared = replica.tables.cache, jnp.asarray(ZERO)
    if request.node is not None:
        cache, shared = cache.release(place, request.node, computed)
    return replica.changed(
        cache=cache,
        lead=jnp.where(batch.running > 1, batch.lead, 0),
        running=batch.running - 1,
        decoding=batch.decoding - decodes,
        context=select(batch.decoding > decodes, batch.context.plus(jnp.where(decodes, -as_float(known), 0)), NOUGHT),
        to_prefill=batch.to_prefill - request.to_prefill,
        kv_used=batch.kv_used - own - shared - setup.server.request_tokens,
        kv_cached=batch.kv_cached + own + shared,
        last_running=last_running,
        first_in_prefill=first_in_prefill,
        first_done=first_done,
    )


def take_preempted(replica: Replica, setup: Setup, row: Array, for_good: bool) -> tuple[Replica, Array]:
    """Take a request out of the stack of preempted ones. Also counts its own tokens that are still cached."""
    batch, tables = replica
    stacks, first_preempted = tables.stacks.remove(batch.first_preempted, row)
    cache, found = tables.cache.without(setup.own_entries + row, keeps_room=for_good)
    tokens = batch.preempted_tokens - get(tables.requests.known, row)
    return replica.changed(stacks=stacks, cache=cache, first_preempted=first_preempted, preempted_tokens=tokens), found


def admit(replica: Replica, setup: Setup, row: Array, request: Request, held: Any) -> tuple[Replica, Array]:
    """Let a request run, of whose tokens others have `held` some. Also counts those that it need not compute."""
    server, place, resumes = setup.server, setup.place, replica.batch.first_preempted == row
    batch, has_prefixes = evicted_to(replica.batch, room(replica.batch, server)), request.node is not None

    def evict(replica: Replica) -> Replica:
        cache = replica.tables.cache if has_prefixes else replica.tables.cache.with_unshared(place, batch.kv_released)
        cache = when(batch.kv_evicted > 0, lambda cache: cache.evict(place, batch.kv_evicted), cache)
        return replica.changed(cache=cache, kv_released=ZERO)

    # Without prefixes the ring has entries only while a request is preempted. Until then two counts stand for it.
    replica = Replica(batch._replace(kv_evicted=ZERO, kv_released=batch.kv_released - batch.kv_evicted), replica.tables)
    replica = when(has_prefixes or resumes, evict, replica)
    replica, own = when(resumes, lambda one: take_preempted(one[0], setup, row, False), (replica, jnp.asarray(ZERO)))
    batch, tables = replica
    cache, shared = tables.cache.hold(place, request.node) if has_prefixes else (tables.cache, ZERO)
    found = place.whole_blocks(held + shared + own)
    # A replica that only decodes has been sent the cache of all the prompt but its last token.
    present = jnp.where(server.decodes_only & ~resumes, request.known - 1, found)
    return replica.changed(
        requests=put(tables.requests, row, request._replace(to_prefill=request.known - present)),
        stacks=tables.stacks.push(batch.last_running, row),
        cache=cache,
        running=batch.running + 1,
        to_prefill=batch.to_prefill + request.known - present,
        kv_used=batch.kv_used + present - held + server.request_tokens,
        kv_cached=batch.kv_cached - shared - own,
        last_running=row,
        first_in_prefill=jnp.where(batch.first_in_prefill < 0, row, batch.first_in_prefill),
    ), found


def next_run(replica: Replica, server: Server) -> Run:
    """As many steps as will be alike, unless a request is admitted first. Some request is running."""
    batch, (requests, stacks, *_) = replica
    prefill = next_prefill(batch, server)

    def add_chunk(loop: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        row, budget, pairs = loop
        known, to_prefill = get((requests.known, requests.to_prefill), row)
        chunk = jnp.minimum(to_prefill, budget)
        pairs += as_float(chunk) * (as_float(known - to_prefill) + as_float(chunk) / 2)
        return row_if(chunk < budget, get(stacks.above, row)), budget - chunk, pairs

    first_row = row_if(server.step.attention > 0, batch.first_in_prefill)
    pairs = repeat(lambda at: at[0] >= 0, add_chunk, (first_row, prefill, jnp.asarray(NO_TIME)))[2]
    # A request that shares the step's prefill with another has less left than that, and ends the run after one step.
    chunks = jnp.maximum(lax.div(get(requests.to_prefill, batch.first_in_prefill), jnp.maximum(prefill, 1)), 1)
    steps = lax.div(server.kv_tokens - batch.kv_used, prefill + batch.decoding)
    steps = jnp.where(prefill > 0, jnp.minimum(steps, chunks), steps)
    steps = jnp.where(batch.decoding > 0, jnp.minimum(steps, batch.first_done.key[0] - batch.step), steps)
    step, tokens, decoding = server.step, as_float(prefill), as_float(batch.decoding)
    prefill_seconds = step.prefill_seconds(tokens, pairs)
    first = step.decode_seconds(decoding, batch.context.value) + prefill_seconds
    first = when(step.experts > 0, lambda first: first + step.expert_seconds(tokens + decoding), first)
    growth = step.kv_token * decoding + step.attention * tokens * tokens
    return Run(jnp.asarray(NO_TIME), steps, first, growth, prefill_seconds, prefill, batch.decoding)
