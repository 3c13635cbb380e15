"""Joins the replicas to the event engine, which keeps their queues.

A replica's own event comes at the end of a run of steps. It lets at most one request leave the batch and one enter it,
and then starts the next run, unless there is more to do at that moment.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxsched.dispatch.engine.arrays import FleetArrays
from jaxsched.dispatch.engine.discipline import Served, Visit
from jaxsched.dispatch.engine.heap import Heaps
from jaxsched.dispatch.engine.llm import replica as replicas
from jaxsched.dispatch.engine.llm.cache import Cache, Place
from jaxsched.dispatch.engine.llm.replica import NO_TIME, Batch, Replica, Request, Setup, Stacks, Tables, as_float
from jaxsched.dispatch.engine.llm.run import Run
from jaxsched.dispatch.engine.precision import NEVER, NOUGHT, Precise
from jaxsched.dispatch.engine.tables import (
    NO,
    NONE,
    ZERO,
    branch,
    count,
    get,
    put,
    row_if,
    select,
    table_of,
    traced_once,
    when,
)
from jaxsched.dispatch.model.llm.server import Server
from jaxsched.dispatch.model.operations import METRICS
from jaxsched.dispatch.policies.policy import Observation
from jaxsched.dispatch.workloads.jobs import Job
from jaxsched.dispatch.workloads.prefixes import ROOT

MOST_TOKENS_SHOWN = 2**30  # of a queue, so that sums of them fit int32
ROUNDING = 1e-6  # an idle replica that wakes this many seconds too early for a request does not sleep again


class Queue(NamedTuple):
    """What a replica knows of the engine's queue before it."""

    requests: Any
    tokens: Precise  # of their prompts
    refused: Any  # whether the last event turned a request away for lack of room

    def changed(self, requests: Any, job: Job) -> "Queue":
        tokens = self.tokens.plus(as_float(requests * job.input_tokens))
        return Queue(self.requests + requests, tokens, self.refused)


class Counters(NamedTuple):
    """Of all replicas. A prompt counts at its first admission."""

    admissions: Any
    preemptions: Any
    prompt_tokens: Precise
    cached_tokens: Precise


class State(NamedTuple):
    batches: Batch  # [machines]
    queues: Queue  # [machines]
    tables: Tables
    counters: Counters


NO_QUEUE = Queue(ZERO, NOUGHT, NO)


def _setup(fleet: FleetArrays, machine: Any) -> Setup:
    server, tree = get(fleet.llm.servers, machine), fleet.llm.tree
    return Setup(server, Place(tree, machine * len(tree.end), server.block_size), fleet.width * len(tree.end))


def _caught_up(state: State, visit: Visit) -> Batch:
    batch = get(state.batches, visit.machine)
    return batch._replace(run=batch.run._replace(elapsed=batch.run.elapsed + visit.elapsed))


def _overhead(server: Server, job: Job) -> Array:
    return server.step.overhead + server.step.overhead_token * as_float(job.input_tokens)


def _cut_for(batch: Batch, server: Server, ready: Array) -> Run:
    """The run, up to the first step that can take a request which is `ready` that many seconds after its start."""
    steps = jnp.where(-ready >= batch.lead, 0, batch.run.begun_before(ready) + server.schedules_ahead)
    return batch.run._replace(steps=jnp.minimum(batch.run.steps, steps))


def _served(fleet: FleetArrays, batch: Batch, queue: Queue, server: Server) -> Served:
    """A replica is as busy as the fullest of its slots, its cache and its time, which prefill takes from decoding."""
    run, running = batch.run, as_float(batch.running)
    halfway = as_float(batch.kv_used) + as_float(run.steps * (run.prefill + run.decoding)) / 2
    cache = halfway / as_float(server.kv_tokens)
    prefilling = jnp.where(run.steps > 0, run.prefill_seconds / run.first, 0)
    is_full = (batch.first_preempted >= 0) | (queue.requests > 0) & (queue.refused | ~replicas.has_place(batch, server))
    share = jnp.where(is_full, 1, jnp.maximum(running / as_float(server.slots), jnp.maximum(cache, prefilling)))
    served = Served(jnp.maximum(run.seconds(run.steps) - run.elapsed, 0), share * as_float(server.slots))
    if not (fleet.autoscale and fleet.autoscale.target):
        return served
    waiting = as_float(queue.requests)
    demand = share + jnp.where(is_full, waiting / jnp.maximum(running, 1), 0)
    loads = {"demand": demand, "waiting": waiting, "cache": cache, "busy": as_float(batch.running > 0)}
    return served._replace(load=get(jnp.stack([loads[name] for name in METRICS]), fleet.autoscale.target.metric))


def _leave_one(replica: Replica, setup: Setup) -> tuple[Replica, Array, Array]:
    """Let the first request that has finished leave, or else preempt one if the cache overflows. Says which it did."""
    batch = replica.batch
    finishes = replicas.has_finished(batch)
    preempts = ~finishes & (replicas.room(batch, setup.server) < 0)
    row = jnp.where(finishes, batch.first_done.row, batch.last_running)
    replica = when(finishes | preempts, lambda replica: replicas.release(replica, setup, row, preempts), replica)
    return replica, row_if(finishes, row), preempts


def _admit_one(replica: Replica, counters: Counters, setup: Setup, visit: Visit) -> tuple[Replica, Counters, Array]:
    """Admit the first preempted request, or else the first in the queue, if the cache has room. Says whether it had."""
    (batch, tables), server, job = replica, setup.server, visit.job
    assert job.input_tokens is not None and job.output_tokens is not None
    resumes = batch.first_preempted >= 0
    final = job.input_tokens + jnp.where(server.prefills_only, 1, job.output_tokens)
    node = None if job.prefix is None else setup.place.within(job.prefix, job.input_tokens)
    last_node = None if tables.requests.last_node is None else job.prefix
    new = Request(counters.admissions, job.input_tokens, final, ZERO, node, last_node, batch.clock, np.float32(-1))
    request = when(resumes, lambda _: get(tables.requests, batch.first_preempted), jax.tree.map(jnp.asarray, new))
    held = ZERO if node is None else tables.cache.held(setup.place, request.node)
    enters = request.known - held + server.request_tokens <= replicas.room(batch, server)

    def enter(before: tuple[Replica, Counters]) -> tuple[Replica, Counters]:
        row = jnp.where(resumes, batch.first_preempted, visit.row)
        replica, found = replicas.admit(before[0], setup, row, request, held)
        counted = as_float(~resumes & ~server.decodes_only)
        return replica, counters._replace(
            admissions=counters.admissions + 1,
            prompt_tokens=counters.prompt_tokens.plus(counted * as_float(request.known)),
            cached_tokens=counters.cached_tokens.plus(counted * as_float(found)),
        )

    return *when(enters, enter, (replica, counters)), enters


def _cached_tokens(fleet: FleetArrays, cache: Cache, node: Array, evicted: Array) -> Array:
    """[machines] How much of the prefix that ends at `node` each has."""

    def look(machine: Array, found: Array) -> Array:
        return put(found, machine, cache.hit(_setup(fleet, machine).place, node, get(evicted, machine)))

    return lax.fori_loop(ZERO, jnp.where(node == ROOT, 0, fleet.size), look, jnp.zeros_like(evicted))


@dataclass(frozen=True)
class Replicas:
    """A `Discipline`."""

    def init(self, fleet: FleetArrays, capacity: int) -> State:
        tree = fleet.llm.tree
        node, last_node = ROOT if len(tree.end) > 1 else None, None if tree.has_outputs is None else ROOT
        tables = Tables(
            table_of(replicas.NO_REQUEST._replace(node=node, last_node=last_node), capacity),
            table_of(Stacks(NONE, NONE), capacity),
            Heaps.empty(capacity, (ZERO, ZERO), removable=True),
            Cache.empty(fleet.width * len(tree.end) + capacity),
        )
        counters = Counters(ZERO, ZERO, NOUGHT, NOUGHT)
        return State(table_of(replicas.IDLE, fleet.width), table_of(NO_QUEUE, fleet.width), tables, counters)

    def fits(self, fleet: FleetArrays, job: Job) -> Array:
        return fleet.llm.servers.holds(job.input_tokens, job.output_tokens)

    def join(self, fleet: FleetArrays, state: State, visit: Visit) -> tuple[State, Served]:
        server, batch = get(fleet.llm.servers, visit.machine), _caught_up(state, visit)
        queue = get(state.queues, visit.machine).changed(1, visit.job)
        may_enter = replicas.has_place(batch, server) & (batch.first_preempted < 0)
        may_enter &= (queue.requests == 1) | (fleet.priority is not None)
        cut = _cut_for(batch, server, batch.run.elapsed + _overhead(server, visit.job))
        run = select(may_enter, cut, batch.run)
        batches = state.batches._replace(run=put(state.batches.run, visit.machine, run))
        state = state._replace(batches=batches, queues=put(state.queues, visit.machine, queue))
        return state, _served(fleet, batch._replace(run=run), queue, server)

    @staticmethod
    @traced_once
    def serve(fleet: FleetArrays, state: State, visit: Visit) -> tuple[State, Served]:
        setup, replica = _setup(fleet, visit.machine), Replica(get(state.batches, visit.machine), state.tables)
        server = setup.server
        replica = when(replica.batch.run.steps > 0, lambda replica: replicas.end_run(replica, server), replica)
        replica, finished, preempted = _leave_one(replica, setup)
        counters = state.counters._replace(preemptions=state.counters.preemptions + preempted)
        prefill, since = get((replica.tables.requests.prefill, replica.tables.requests.since), finished)

        batch, ready = replica.batch, _overhead(server, visit.job) - visit.waited
        settled = ~replicas.has_finished(batch) & (replicas.room(batch, server) >= 0)
        resumes, early = batch.first_preempted >= 0, jnp.where(batch.running == 0, ROUNDING, 0)
        asks = resumes | ((visit.row >= 0) & (early - ready >= batch.lead))
        replica, counters, entered = when(
            settled & asks & replicas.has_place(batch, server),
            lambda before: _admit_one(before[0], before[1], setup, visit),
            (replica, counters, jnp.asarray(NO)),
        )
        started, batch = entered & ~resumes, replica.batch
        queue = get(state.queues, visit.machine).changed(-count(started), visit.job)._replace(refused=asks & ~entered)
        has_place = replicas.has_place(batch, server)
        settled &= ~(entered & has_place & ((queue.requests > 0) | (batch.first_preempted >= 0)))
        awaits = (visit.row >= 0) & ~asks & has_place

        def start_run(_: Run) -> Run:
            started = batch._replace(run=replicas.next_run(replica, server))
            return when(awaits, lambda _: _cut_for(started, server, ready), started.run)

        batch = batch._replace(run=when(settled & (batch.running > 0), start_run, batch.run._replace(elapsed=NO_TIME)))
        served = _served(fleet, batch, queue, server)
        next_event = jnp.where(settled & (batch.running == 0), jnp.where(awaits, ready, NEVER), served.next_event)
        batches, queues = put((state.batches, state.queues), visit.machine, (batch, queue))
        served = served._replace(next_event=next_event, started=started, finished=finished)
        return State(batches, queues, replica.tables, counters), served._replace(
            prefill=prefill, decode=batch.clock.minus(since)
        )

    def leave(
        self, fleet: FleetArrays, state: State, visit: Visit, started: Array, queued: Array
    ) -> tuple[State, Served]:
        """The step under way goes on. A running request's row must be free at once, so that step is booked early."""
        setup, batch = _setup(fleet, visit.machine), _caught_up(state, visit)
        run = batch.run._replace(steps=jnp.minimum(batch.run.ended_by(batch.run.elapsed) + 1, batch.run.steps))
        queue = get(state.queues, visit.machine).changed(-count(~started), visit.job)

        def cancel(replica: Replica) -> Replica:
            replica = when(run.steps > 0, lambda replica: replicas.end_run(replica, setup.server), replica)
            replica = replica.changed(run=run._replace(steps=ZERO, elapsed=run.elapsed - run.seconds(run.steps)))
            return branch(
                get(replica.tables.requests.to_prefill, visit.row) == replicas.PREEMPTED,
                lambda replica: replicas.take_preempted(replica, setup, visit.row, for_good=True)[0],
                lambda replica: replicas.release(replica, setup, visit.row, NO),
                replica,
            )

        batch, tables = when(started, cancel, Replica(batch._replace(run=run), state.tables))
        batches, queues = put((state.batches, state.queues), visit.machine, (batch, queue))
        return State(batches, queues, tables, state.counters), _served(fleet, batch, queue, setup.server)

    def crash(self, fleet: FleetArrays, state: State, machine: Array) -> State:
        batches, queues = put((state.batches, state.queues), machine, (replicas.IDLE, NO_QUEUE))
        cache = state.tables.cache.cleared(_setup(fleet, machine).place)
        return State(batches, queues, state.tables._replace(cache=cache), state.counters)

    def observe(self, fleet: FleetArrays, state: State, elapsed: Array, job: Job, seen: Observation) -> Observation:
        """A router is shown nothing about outputs to come."""
        assert job.input_tokens is not None
        servers, batches, run = fleet.llm.servers, state.batches, state.batches.run
        ended, step = run.ended_by(run.elapsed + elapsed), servers.step
        kv_used = batches.kv_used + jnp.minimum(ended + 1, run.steps) * (run.prefill + run.decoding)
        queued, residue = state.queues.tokens
        tokens = jnp.minimum(queued, MOST_TOKENS_SHOWN).astype(jnp.int32) + residue.astype(jnp.int32)
        tokens += batches.preempted_tokens + batches.to_prefill - ended * run.prefill
        cached = None
        if job.prefix is not None:
            evicted = replicas.evicted_to(batches, servers.kv_tokens - kv_used).kv_evicted
            node = _setup(fleet, ZERO).place.within(job.prefix, job.input_tokens)
            cached = _cached_tokens(fleet, state.tables.cache, node, evicted)
        decode_step = run.first - run.prefill_seconds + step.kv_token * as_float(ended * run.decoding)
        decode_step = jnp.where(run.steps > 0, decode_step, 0)
        return seen._replace(
            backlog=seen.backlog + step.prefill_token * as_float(tokens) + decode_step,
            execution=step.prefill_token * as_float(job.input_tokens - (0 if cached is None else cached)),
            input_tokens=job.input_tokens,
            running=batches.running,
            kv_used=kv_used,
            kv_tokens=servers.kv_tokens,
            prefill_tokens=tokens,
            cached_tokens=cached,
        )

    def totals(self, state: State) -> dict[str, Any]:
        return {name: getattr(state.counters, name) for name in ("preemptions", "prompt_tokens", "cached_tokens")}
