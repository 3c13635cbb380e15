"""What the event engine asks of a discipline: the way in which a machine serves its attempts.

The engine keeps each machine's queue and the moment of its next event. It calls one method when something happens to a
machine, and only then may that moment change. An attempt is known by its row in the engine's table.
"""

from typing import Any, NamedTuple, Protocol

from jaxtyping import Array

from jaxsched.dispatch.engine.arrays import FleetArrays
from jaxsched.dispatch.engine.tables import NO, NONE
from jaxsched.dispatch.policies.policy import Observation
from jaxsched.dispatch.workloads.jobs import Job


class Visit(NamedTuple):
    """A machine that something happens to, and the attempt that it concerns."""

    machine: Array
    elapsed: Array  # seconds since its last visit
    row: Array  # of the attempt; NONE in `serve` if the queue is empty
    job: Job
    waited: Any  # on llm machines, seconds since the attempt came to this one


class Served(NamedTuple):
    """What a machine did on a visit. Times are in seconds."""

    next_event: Any  # from now; 0 if there is more to do at once, and NEVER if it is idle
    busy: Any  # slots, until the next visit; a float
    started: Any = NO  # whether the visit's attempt has started
    finished: Any = NONE  # the row of an attempt that has run to its end; only `serve` may have one
    prefill: Any = None  # on llm machines, of the finished request: from its start to its first token
    decode: Any = None  # and from there to its last
    load: Any = None  # on llm machines, what an autoscaler reads in place of the share of busy slots


class Discipline(Protocol):
    """It is hashable. Each method is called from one place, and only in the streams where it applies."""

    def init(self, fleet: FleetArrays, capacity: int) -> Any:
        """The state of idle machines. An array whose size depends on `capacity` is indexed by an attempt's row."""

    def fits(self, fleet: FleetArrays, job: Job) -> Array | None:
        """[machines] Whether each could ever serve `job`; None if any machine can serve any job."""

    def join(self, fleet: FleetArrays, state: Any, visit: Visit) -> tuple[Any, Served]:
        """An attempt arrives. Unless it starts at once, the engine puts it in the machine's queue."""

    def serve(self, fleet: FleetArrays, state: Any, visit: Visit) -> tuple[Any, Served]:
        """The machine's own event is due. The visit's attempt is the first in its queue, and may start."""

    def leave(self, fleet: FleetArrays, state: Any, visit: Visit, started: Array, queued: Array) -> tuple[Any, Served]:
        """An attempt is taken away: from the queue or, if it has `started`, from the machine.

        Its row may be reused at once. `queued` says whether others are still in the queue.
        """

    def crash(self, fleet: FleetArrays, state: Any, machine: Array) -> Any:
        """The machine forgets all its attempts, those in its queue too, and is idle."""

    def observe(self, fleet: FleetArrays, state: Any, elapsed: Array, job: Job, seen: Observation) -> Observation:
        """Add what only this discipline knows, `elapsed` [machines] seconds after the last visits."""

    def totals(self, state: Any) -> dict[str, Any]:
        """Whatever else it has counted, by name. Each is a number or a `Precise` one."""
