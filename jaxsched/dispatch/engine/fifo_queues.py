"""Which jobs wait on each machine of the FIFO shortcut: needed for queue limits and for policies that count.

A job's fate is known when it is placed, and a machine's waiting jobs leave its queue in order. So each queue is a
linked list of leaving times. A waiting job starts when the last job of its slot ends, so its entry also reports that
job's response.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxsched.dispatch.engine.backlogs import NO_JOB
from jaxsched.dispatch.engine.precision import NOUGHT, Precise
from jaxsched.dispatch.engine.tables import NONE, ZERO, FreeRows, first_marked, get, put, row_if, table_of
from jaxsched.dispatch.engine.view import Finished


class Entry(NamedTuple):
    """A waiting job."""

    leaves: Precise
    ends: Any  # the response of the job that finishes at that moment, or NO_JOB; None if no responses are shown
    row: Any  # of the table, where the entry of the next in its queue is kept


class Queues(NamedTuple):
    waiting: Any  # [machines] jobs
    first: Entry  # [machines]
    last_row: Any  # [machines]
    following: Entry  # [rows]
    rows: FreeRows

    @classmethod
    def empty(cls, machines: int, capacity: int, responses: bool) -> "Queues":
        entry = Entry(NOUGHT, NO_JOB if responses else None, NONE)
        return cls(*table_of((ZERO, entry, NONE), machines), table_of(entry, capacity), FreeRows.of(capacity))

    def entered(self, machine: Array, leaves: Precise, ends: Any) -> "Queues":
        rows, row = self.rows.take()
        entry, waiting = Entry(leaves, ends, row), get(self.waiting, machine)
        return Queues(
            put(self.waiting, machine, waiting + 1),
            put(self.first, row_if(waiting == 0, machine), entry),
            put(self.last_row, machine, row),
            put(self.following, row_if(waiting > 0, get(self.last_row, machine)), entry),
            rows,
        )

    def at(self, now: Precise, finished: Finished | None) -> tuple["Queues", Finished | None]:
        """Without the jobs that have left by `now`. Those that made way for them are added to `finished`."""

        def due(queues: Queues) -> Array:
            return first_marked((queues.waiting > 0) & ~now.is_before(queues.first.leaves))

        def leave(loop: tuple[Queues, Finished | None, Array]) -> tuple[Queues, Finished | None, Array]:
            queues, finished, machine = loop
            entry = get(queues.first, machine)
            queues = queues._replace(
                waiting=put(queues.waiting, machine, get(queues.waiting, machine) - 1),
                first=put(queues.first, machine, get(queues.following, entry.row)),
                rows=queues.rows.give_back(entry.row),
            )
            return queues, finished and finished.with_one(row_if(entry.ends >= 0, machine), entry.ends), due(queues)

        return lax.while_loop(lambda loop: loop[2] >= 0, leave, (self, finished, jnp.asarray(due(self))))[:2]
