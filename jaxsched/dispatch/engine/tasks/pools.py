"""The slots behind a central queue: which tasks hold them, which are down, and how long they have been busy."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxsched.dispatch.engine.arrays import FleetArrays
from jaxsched.dispatch.engine.outages import Outages
from jaxsched.dispatch.engine.precision import NEVER, NOUGHT, Precise
from jaxsched.dispatch.engine.tables import NONE, ZERO, FreeRows, get, put, repeat, select, table_of, when
from jaxsched.dispatch.engine.tasks.arrays import pace_in
from jaxsched.dispatch.engine.tasks.queue import over_chunks

INFINITE = np.float32(np.inf).view(np.int32)  # the bits of floats from 0 up have their order


class Pool(NamedTuple):
    used: Any  # slots
    since: Precise  # when that last changed
    busy: Precise  # slot-seconds until then

    def at(self, now: Precise) -> "Pool":
        return Pool(self.used, now, self.busy.summed(self.used.astype(jnp.float32) * now.minus(self.since)))


class Share(NamedTuple):
    """The slots that one task holds in one pool."""

    task: Any  # its row
    pool: Any
    slots: Any  # 0 once they are given back
    faster: Any  # the task's share before this one, or NONE
    expected_end: Precise


class Pools(NamedTuple):
    pools: Pool  # [pools], like the next two
    up: Any
    downtime: Precise  # seconds, until `changed`
    changed: Precise
    rows: FreeRows
    shares: Share  # [rows]
    booked: Any  # [rows] seconds until the tasks that wait for a share, in this round, would leave it
    free: Any  # slots, on the machines that are up
    widest: Any  # that a task can be and still start one day

    @classmethod
    def idle(cls, fleet: FleetArrays, rows: int) -> "Pools":
        pools = table_of((Pool(ZERO, NOUGHT, NOUGHT), np.True_, NOUGHT), fleet.width)
        shares = table_of((Share(NONE, ZERO, ZERO, NONE, NOUGHT), np.float32(0)), rows)
        return cls(
            *pools, NOUGHT, FreeRows.of(rows), *shares, jnp.sum(fleet.slots, dtype=jnp.int32), fleet.tasks.widest
        )

    def _over_fastest(
        self, fleet: FleetArrays, job_type: Array, width: Array, visit: Callable[..., Any], start: Any
    ) -> tuple["Pools", Any]:
        """Fold `visit(pool, slots, pools, value)` over the fastest `width` free slots. Enough must be free."""
        if fleet.width == 1:
            return visit(ZERO, width, self, start)  # type: ignore[no-any-return]

        def next_pool(loop: Any) -> Any:
            rank, wanted, (pools, value) = loop
            pool = jnp.asarray(fleet.tasks.by_pace).at[job_type, rank].get(mode="clip", wrap_negative_indices=False)
            used, up, slots = get((pools.pools.used, pools.up, fleet.slots), pool)
            slots = jnp.minimum(jnp.where(up, slots - used, 0), wanted)
            return rank + 1, wanted - slots, when(slots > 0, lambda both: visit(pool, slots, *both), (pools, value))

        return repeat(lambda loop: loop[1] > 0, next_pool, (ZERO, width, (self, start)))[2]  # type: ignore[no-any-return]

    def pace_for(self, fleet: FleetArrays, job_type: Array, width: Array) -> Array:
        """That of the slowest of the slots that `take` would give."""
        pool = ZERO
        if fleet.tasks.paces_differ is not None:
            pool = self._over_fastest(fleet, job_type, width, lambda pool, _, pools, __: (pools, pool), pool)[1]
        return pace_in(fleet, job_type, pool)

    def _with_more_used(self, now: Precise, pool: Array, slots: Array) -> "Pools":
        own = get(self.pools, pool).at(now)
        pools = put(self.pools, pool, own._replace(used=own.used + slots))
        return self._replace(pools=pools, free=self.free - jnp.where(get(self.up, pool), slots, 0))

    def take(
        self, fleet: FleetArrays, now: Precise, task: Array, job_type: Array, width: Array, expected_end: Precise
    ) -> tuple["Pools", Array]:
        """Give a task the fastest free slots. It returns the task's last share, which is its slowest."""

        def share(pool: Array, slots: Array, pools: Pools, last: Array) -> tuple[Pools, Array]:
            rows, row = pools.rows.take()
            shares = put(pools.shares, row, Share(task, pool, slots, last, expected_end))
            return pools._replace(rows=rows, shares=shares)._with_more_used(now, pool, slots), row

        return self._over_fastest(fleet, job_type, width, share, NONE)

    def give_back(self, now: Precise, last: Array) -> "Pools":
        """Free the slots of the task whose `last` share this is."""

        def free(loop: tuple[Pools, Array]) -> tuple[Pools, Array]:
            pools, row = loop
            share = get(pools.shares, row)
            shares = pools.shares._replace(slots=put(pools.shares.slots, row, ZERO))
            pools = pools._replace(rows=pools.rows.give_back(row), shares=shares)
            return pools._with_more_used(now, share.pool, -share.slots), share.faster

        return repeat(lambda loop: loop[1] >= 0, free, (self, last))[0]

    def reservation(self, now: Precise, width: Array) -> tuple[Array, Array]:
        """The seconds until `width` slots are free by the estimates, and how many more are free then.

        It bisects the range of the expected ends, so that running tasks need not be kept in their order.
        """

        def halve(loop: Any) -> Any:
            low, high, spare = loop
            middle = low + ((high - low) >> 1)

            def add(_: Array, shares: tuple[Array, Precise], found: Any) -> Any:
                (slots, expected_end), (free, before, after) = shares, found
                end = lax.bitcast_convert_type(expected_end.minus(now), jnp.int32)
                early, late = (slots > 0) & (end <= middle), (slots > 0) & (end > middle)
                before = jnp.maximum(before, jnp.where(early, end, 0).max())
                after = jnp.minimum(after, jnp.where(late, end, INFINITE).min())
                return free + jnp.where(early, slots, 0).sum(dtype=jnp.int32), before, after

            columns = self.shares.slots, self.shares.expected_end
            free, before, after = over_chunks(columns, self.rows.untouched, add, (self.free, ZERO, INFINITE))
            return select(free >= width, (low, before, free - width), (after, high, spare))

        start: Any = ZERO, INFINITE, ZERO
        _, end, spare = repeat(lambda loop: loop[0] < loop[1], halve, start)
        return lax.bitcast_convert_type(end, jnp.float32), spare

    def _downtime(self, now: Precise) -> Precise:
        return self.downtime.plus(jnp.where(self.up, 0, now.minus(self.changed)))

    def with_outages(self, fleet: FleetArrays, now: Precise, outages: Outages) -> "Pools":
        for_good = (outages.edges_passed & 1 == 1) & (outages.next_edge.value > NEVER / 2)
        widest = fleet.tasks.widest - jnp.where(for_good, fleet.slots, 0).sum(dtype=jnp.int32)
        free = jnp.where(outages.down, 0, fleet.slots - self.pools.used).sum(dtype=jnp.int32)
        return self._replace(up=~outages.down, downtime=self._downtime(now), changed=now, free=free, widest=widest)

    def usage(self, fleet: FleetArrays, now: Precise) -> dict[str, Array]:
        """What the fleet has used until now, by the names of `Used`."""
        pools, seconds = self.pools.at(now), now.value
        utilized = pools.busy.value / jnp.maximum(fleet.slots, 1).astype(jnp.float32)
        uptime = jnp.where(jnp.asarray(fleet.slots) > 0, now.minus(self._downtime(now)), 0)
        return {
            "busy": pools.busy.value.sum(),
            "machine_seconds": seconds * jnp.float32(fleet.size),
            "slot_seconds": seconds * jnp.sum(fleet.slots, dtype=jnp.float32),
            "price_seconds": seconds * jnp.sum(fleet.price),
            "energy": (uptime * fleet.idle_watts + utilized * (fleet.busy_watts - fleet.idle_watts)).sum(),
            "in_service": uptime.sum(),
            "utilized": utilized.sum(),
        }
