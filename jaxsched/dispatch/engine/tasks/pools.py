"""The slots behind a central queue: which tasks hold them, which are down, and how long they have been busy."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.engine.arrays import FleetArrays
from jaxsched.dispatch.engine.outages import Outages
from jaxsched.dispatch.engine.precision import NEVER, NOUGHT, Precise
from jaxsched.dispatch.engine.tables import NONE, ZERO, FreeRows, get, put, repeat, table_of, when
from jaxsched.dispatch.engine.tasks.arrays import pace_in


class Pool(NamedTuple):
    used: Any  # slots
    up: Any
    since: Precise  # when those last changed
    busy: Precise  # slot-seconds until then
    downtime: Precise  # likewise, in seconds

    def at(self, now: Precise) -> "Pool":
        seconds = now.minus(self.since)
        busy, downtime = self.used.astype(jnp.float32) * seconds, jnp.where(self.up, 0, seconds)
        since = Precise(*(jnp.broadcast_to(part, seconds.shape) for part in now))
        return self._replace(since=since, busy=self.busy.plus(busy), downtime=self.downtime.plus(downtime))


class Share(NamedTuple):
    """The slots that one task holds in one pool."""

    task: Any  # its row; NONE once they are given back
    pool: Any
    slots: Any
    faster: Any  # the task's share before this one, or NONE


class Pools(NamedTuple):
    pools: Pool  # [pools]
    rows: FreeRows
    shares: Share  # [rows]
    free: Any  # slots, on the machines that are up
    widest: Any  # that a task can be and still start one day

    @classmethod
    def idle(cls, fleet: FleetArrays, rows: int) -> "Pools":
        pools = table_of(Pool(ZERO, np.True_, NOUGHT, NOUGHT, NOUGHT), fleet.width)
        shares = table_of(Share(NONE, ZERO, ZERO, NONE), rows)
        return cls(pools, FreeRows.of(rows), shares, jnp.sum(fleet.slots, dtype=jnp.int32), fleet.tasks.widest)

    def _free_in(self, fleet: FleetArrays, job_type: Array, rank: Array) -> tuple[Array, Array]:
        """The pool with this `rank` by pace, and its free slots."""
        pool = jnp.asarray(fleet.tasks.by_pace).at[job_type, rank].get(mode="clip", wrap_negative_indices=False)
        used, up, slots = get((self.pools.used, self.pools.up, fleet.slots), pool)
        return pool, jnp.where(up, slots - used, 0)

    def pace_for(self, fleet: FleetArrays, job_type: Array, width: Array) -> Array:
        """That of the slowest of the slots that `take` would give. Enough must be free."""

        def pass_over(loop: Any) -> Any:
            pool, free = self._free_in(fleet, job_type, loop[0])
            return loop[0] + 1, loop[1] - free, pool

        return pace_in(fleet, job_type, repeat(lambda loop: loop[1] > 0, pass_over, (ZERO, width, ZERO))[2])

    def _with_more_used(self, now: Precise, pool: Array, slots: Array) -> "Pools":
        own = get(self.pools, pool).at(now)
        pools = put(self.pools, pool, own._replace(used=own.used + slots))
        return self._replace(pools=pools, free=self.free - jnp.where(own.up, slots, 0))

    def take(self, fleet: FleetArrays, now: Precise, task: Array, job_type: Array, width: Array) -> tuple["Pools", Any]:
        """Give a task the fastest free slots. It returns the task's last share, which is its slowest."""

        def from_next(loop: Any) -> Any:
            pools, last, rank, wanted = loop
            pool, free = pools._free_in(fleet, job_type, rank)
            slots = jnp.minimum(free, wanted)

            def share(both: tuple[Pools, Array]) -> tuple[Pools, Array]:
                pools, (rows, row) = both[0], both[0].rows.take()
                shares = put(pools.shares, row, Share(task, pool, slots, last))
                return pools._replace(rows=rows, shares=shares)._with_more_used(now, pool, slots), row

            return *when(slots > 0, share, (pools, last)), rank + 1, wanted - slots

        return repeat(lambda loop: loop[3] > 0, from_next, (self, jnp.asarray(NONE), ZERO, width))[:2]

    def give_back(self, now: Precise, last: Array) -> "Pools":
        """Free the slots of the task whose `last` share this is."""

        def free(loop: tuple[Pools, Array]) -> tuple[Pools, Array]:
            pools, row = loop
            share = get(pools.shares, row)
            shares = pools.shares._replace(task=put(pools.shares.task, row, NONE))
            pools = pools._replace(rows=pools.rows.give_back(row), shares=shares)
            return pools._with_more_used(now, share.pool, -share.slots), share.faster

        return repeat(lambda loop: loop[1] >= 0, free, (self, last))[0]

    def with_outages(self, fleet: FleetArrays, now: Precise, outages: Outages) -> "Pools":
        pools = self.pools.at(now)._replace(up=~outages.down)
        for_good = (outages.edges_passed & 1 == 1) & (outages.next_edge.value > NEVER / 2)
        widest = fleet.tasks.widest - jnp.where(for_good, fleet.slots, 0).sum(dtype=jnp.int32)
        free = jnp.where(pools.up, fleet.slots - pools.used, 0).sum(dtype=jnp.int32)
        return self._replace(pools=pools, free=free, widest=widest)

    def usage(self, fleet: FleetArrays, now: Precise) -> dict[str, Array]:
        """What the fleet has used until now, by the names of `Used`."""
        pools, seconds = self.pools.at(now), now.value
        utilized = pools.busy.value / jnp.maximum(fleet.slots, 1).astype(jnp.float32)
        uptime = jnp.where(jnp.asarray(fleet.slots) > 0, now.minus(pools.downtime), 0)
        return {
            "busy": pools.busy.value.sum(),
            "machine_seconds": seconds * jnp.float32(fleet.size),
            "slot_seconds": seconds * jnp.sum(fleet.slots, dtype=jnp.float32),
            "price_seconds": seconds * jnp.sum(fleet.price),
            "energy": (uptime * fleet.idle_watts + utilized * (fleet.busy_watts - fleet.idle_watts)).sum(),
            "in_service": uptime.sum(),
            "utilized": utilized.sum(),
        }
