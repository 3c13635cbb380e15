"""The state of a fleet with a central queue."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.engine.loop import Stream
from jaxsched.dispatch.engine.outages import Outages
from jaxsched.dispatch.engine.precision import Precise
from jaxsched.dispatch.engine.tables import NO, NONE, FreeRows, get, put
from jaxsched.dispatch.engine.tasks.arrays import Needs
from jaxsched.dispatch.engine.tasks.pools import Pools
from jaxsched.dispatch.engine.tasks.queue import ANY_WIDTH, Heap, Queue
from jaxsched.dispatch.engine.usage import Usage

# Fates beside the statuses of an outcome. The task goes back into the queue: after a backoff, or, if it waits for
# faster slots, after this round.
RETRIED, DEFERRED = np.int32(-1), np.int32(-2)


class Entry(NamedTuple):
    """A task as it came to the queue."""

    number: Any  # in the order of their coming
    arrival: Precise
    job: Any  # a `Job` with an estimate and no gap
    needs: Needs


class Run(NamedTuple):
    """What is to happen to a task that has left the queue."""

    fate: Any
    started: Precise
    share: Any = NONE  # in `Pools`: the last that it holds, or the one that it waits for


class Round(NamedTuple):
    """The policy's choices at one moment. If its first task does not fit, slots are reserved for that one."""

    goes_on: Any = NO
    reserved_in: Any = np.float32(np.inf)  # seconds until enough are free
    spare: Any = ANY_WIDTH  # of the slots that are free then, those that it leaves

    @property
    def has_reserved(self) -> Array:
        return jnp.asarray(self.spare < ANY_WIDTH)


class State(NamedTuple):
    stream: Stream
    rows: FreeRows
    entries: Entry  # [rows], like the next two
    runs: Run
    retried: Any  # how often
    queue: Queue
    ends: Heap  # when each task that has left the queue meets its fate
    pools: Pools
    held: Any  # [owners] slots; None if the policy never asks
    has_changed: Any  # whether something has happened since the last round
    round: Round
    outages: Outages | None
    next_change: Precise
    usage: Usage | None  # only for its samples
    retries: Any
    too_large: Any

    @property
    def now(self) -> Precise:
        return self.stream.now

    def with_fate(self, row: Array, run: Run, at: Precise) -> "State":
        ends = self.ends.push(row, (at, get(self.entries.number, row)))
        return self._replace(runs=put(self.runs, row, run), ends=ends)

    def with_more_held(self, owner: Array, slots: Array) -> "State":
        if self.held is None:
            return self
        return self._replace(held=put(self.held, owner, get(self.held, owner) + jnp.asarray(slots)))
