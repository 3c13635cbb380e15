"""The `llm` discipline for a whole fleet in many streams: the batches of its replicas, without the queues before them.

The state is a `Replica` whose leaves are [machines, streams, ...]. Its tables are large and are updated in place, so
each function takes a mask of the streams that it applies to, and no caller should select between two states.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.engines.llm_cache import Cache
from jaxsched.dispatch.engines.llm_replica import EMPTY, NO_ROW, Batch, Counters, Run, cancelled, next_event
from jaxsched.dispatch.engines.llm_replica import Fired as Fired
from jaxsched.dispatch.engines.llm_replica import Replica as Replica
from jaxsched.dispatch.engines.llm_replica import Request as Request
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.model.llm_servers import Server
from jaxsched.dispatch.model.llm_step import MAX_KV_TOKENS
from jaxsched.dispatch.policies.policy import Observation, one_hot
from jaxsched.dispatch.workloads.jobs import Job, Source, power_of_two
from jaxsched.dispatch.workloads.prefixes import Prefix
from jaxsched.errors import InputError
from jaxsched.runtime.cells import read_cells, update_cells

MAX_CACHE_ENTRIES = 2**22  # of all the replicas of a stream


def _of_machine(values: Any, machine: Array) -> Array:
    """[streams] Each stream's entry of `values` [machines, 1]."""
    return jnp.asarray(values)[:, 0].at[machine].get(mode="clip", wrap_negative_indices=False)


@dataclass(frozen=True)
class Llm:
    """The sizes that change the compiled code."""

    slots: int
    levels: int = 0  # of a `Prefix`; 0 where no two prompts begin alike
    entries: int = 0  # of a replica's prefix cache

    @classmethod
    def of(cls, source: Source, fleet: Fleet) -> "Llm":
        if not source.has_tokens:
            raise InputError(
                'discipline = "llm" needs requests with tokens: for a trace --column input_tokens=NAME and --column '
                "output_tokens=NAME, and otherwise --input-tokens and --output-tokens"
            )
        if (sharing := source.sharing) is None:
            return cls(fleet.most_slots)
        # No two entries start in one segment. Each has a whole block, except the one that is being evicted and those
        # of requests that gave up their room during their prefill: one that was preempted, or any that were cancelled.
        blocks = max(group.kv_tokens or MAX_KV_TOKENS for group in fleet.groups) // sharing.block_tokens + 3
        entries = sharing.segments if fleet.client and fleet.client.cancels else min(sharing.segments, blocks)
        if entries * fleet.machines > MAX_CACHE_ENTRIES:
            raise InputError(
                f"{fleet.machines:,} replicas could each cache {entries:,} prefixes, and the limit for all is "
                f"{MAX_CACHE_ENTRIES:,}; set kv_tokens, or take a --window of the trace"
            )
        return cls(fleet.most_slots, sharing.levels, power_of_two(max(entries, 16)))

    @property
    def words(self) -> int:
        """About how many 32-bit words the state has for each machine of a stream."""
        return 20 + self.slots * (8 + 2 * self.levels) + self.entries * (4 + 2 * self.levels)

    def init(self, servers: Server, streams: int) -> Replica:
        """Idle replicas with empty caches."""

        def whole(*shape: int, value: int = 0) -> Array:
            return jnp.full((len(servers.slots), streams, *shape), value, jnp.int32)

        def real(*shape: int) -> Array:
            return whole(*shape).astype(jnp.float32)

        def prefixes(count: int) -> Any:
            return Prefix(*(tuple(whole(count) for _ in range(self.levels)) for _ in range(2))) if self.levels else None

        slots, entries = self.slots, self.entries
        order = whole(slots, value=-1)
        tokens = whole(slots), whole(slots), whole(slots), whole(slots, value=EMPTY)
        return Replica(
            run=Run(real() + jnp.inf, real(), whole(), real(), real(), whole(), whole()),
            running=whole(),
            kv_used=whole(),
            to_prefill=whole(),
            lost=whole().astype(bool),
            counters=Counters(whole(), whole(), (real(), real()), (real(), real())),
            batch=Batch(whole(slots), order, *tokens, real(slots), real(slots), prefixes(slots)),
            cache=Cache(whole(), prefixes(entries), *(whole(entries) for _ in range(4))) if entries else None,
        )

    def fits(self, servers: Server, machine: Array, input_tokens: Array, output_tokens: Array) -> Array:
        """[streams] Whether a request could finish on `machine` if it had that to itself."""
        return input_tokens + output_tokens <= _of_machine(servers.kv_tokens, machine)

    def advance(self, state: Replica, seconds: Array) -> Replica:
        """Some `seconds` [machines, streams] later, which are at most those until each machine is `due`."""
        run = state.run
        return state._replace(run=run._replace(due=run.due - seconds, elapsed=run.elapsed + seconds))

    def wake(self, servers: Server, state: Replica, machine: Array, active: Array) -> Replica:
        """Have `machine` look at its queue before its next step, because another request may be first there."""
        return state._replace(run=state.run.interrupted(one_hot(machine, state.due) & active[None]))

    def fire(
        self, servers: Server, state: Replica, machine: Array, active: Array, head: Request, followed: Array
    ) -> tuple[Replica, Fired]:
        """Take the event that is due on `machine`, whose queue has `head` first, perhaps `followed` by others."""
        own = Server(*(_of_machine(values, machine) for values in servers))
        no_time = jnp.zeros(active.shape, jnp.float32)
        nothing = Fired(jnp.zeros_like(active), jnp.full(active.shape, NO_ROW, jnp.int32), no_time, no_time)
        return update_cells(next_event, state, machine, active, (own, head, followed), nothing)

    def drop(self, servers: Server, state: Replica, machine: Array, row: Array, active: Array) -> Replica:
        """Cancel the admitted request in `row`. It gives up its room before the next step."""
        return self.wake(servers, update_cells(cancelled, state, machine, active, row, None)[0], machine, active)

    def clear(self, state: Replica, down: Array) -> Replica:
        """Lose the batches and caches of the machines that are `down` [machines, streams]."""

        def zeroed(values: Array) -> Array:
            return jnp.where(down, 0, values)

        return state._replace(
            run=state.run._replace(due=jnp.where(down, jnp.inf, state.due), steps=zeroed(state.run.steps)),
            running=zeroed(state.running),
            kv_used=zeroed(state.kv_used),
            to_prefill=zeroed(state.to_prefill),
            lost=state.lost | down,
            cache=state.cache and state.cache._replace(height=zeroed(state.cache.height)),
        )

    def observe(
        self,
        servers: Server,
        state: Replica,
        observation: Observation,
        job: Job,
        queued_tokens: Array,
        asked: Any = True,
    ) -> Observation:
        """Add what a router may know, which is nothing about outputs to come. `queued_tokens` are the queues' input.

        The caches are searched only in the streams whose policy is `asked`.
        """
        assert job.input_tokens is not None
        run, ended = state.run, state.run.ended()
        kv_tokens = jnp.broadcast_to(servers.kv_tokens, ended.shape)
        kv_used = state.kv_used + jnp.minimum(ended + 1, run.steps) * (run.prefill + run.decoding)
        prefill_tokens = queued_tokens + state.to_prefill - ended * run.prefill
        cached = None if job.prefix is None else _cached_tokens(state, kv_tokens - kv_used, job.prefix, asked)
        to_compute = job.input_tokens[None] - (0 if cached is None else cached)
        decode_step = run.first + run.growth * ended - servers.prefill_token * run.prefill
        backlog = servers.prefill_token * prefill_tokens + jnp.where(run.steps > 0, decode_step, 0)
        return observation._replace(
            backlog=observation.backlog + backlog,
            execution=servers.prefill_token * to_compute,
            input_tokens=job.input_tokens,
            running=state.running,
            kv_used=kv_used,
            kv_tokens=kv_tokens,
            prefill_tokens=prefill_tokens,
            cached_tokens=cached,
        )

    def totals(self, state: Replica) -> dict[str, np.ndarray]:
        """[streams] Preemptions, and the tokens of all admitted prompts and of those that were cached, on the host."""
        counters = state.counters._asdict()
        names = "preemptions", "prompt_tokens", "cached_tokens"
        return {name: np.array(jax.tree.leaves(counters[name]), np.float64).sum(axis=(0, 1)) for name in names}


def _cached_tokens(state: Replica, room: Array, prefix: Prefix, asked: Any) -> Array:
    """[machines, streams] The tokens of each stream's prompt that a replica has, with that `room` for its cache."""

    def on_one(cell: tuple[Batch, Cache, Array], prefix: Prefix) -> Array:
        batch, cache, room = cell
        return batch.held(prefix) + cache.evicted_to(room).hit(prefix)

    shares = asked & (prefix.tokens > 0)
    tokens = read_cells(on_one, (state.batch, state.cache, room), shares, prefix, jnp.zeros_like(room))
    return jnp.where(state.lost, 0, tokens)
