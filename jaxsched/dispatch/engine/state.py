"""The event engine's state. A part that the fleet has no use for is None."""

from typing import Any, NamedTuple

import numpy as np

from jaxsched.dispatch.engine.arrays import Breaker
from jaxsched.dispatch.engine.autoscaler import Autoscaler
from jaxsched.dispatch.engine.backlogs import Slots
from jaxsched.dispatch.engine.ejection import Ejection
from jaxsched.dispatch.engine.heap import Heaps, Node
from jaxsched.dispatch.engine.loop import Stream
from jaxsched.dispatch.engine.outages import Outages
from jaxsched.dispatch.engine.precision import Precise
from jaxsched.dispatch.engine.tables import NONE, FreeRows
from jaxsched.dispatch.engine.timers import Timers
from jaxsched.dispatch.engine.usage import Activity, Usage
from jaxsched.dispatch.engine.view import Finished
from jaxsched.dispatch.workloads.jobs import Job
from jaxsched.runtime import draws

# The kinds of event, in the order that they take at the same moment. The three timers go by their jobs instead.
LOSS, SERVICE, CHANGE, FAILURE, RELEASE, QUEUE_TIMEOUT, CLIENT_TIMEOUT, RETRY, ARRIVAL = np.arange(9, dtype=np.int32)


class Event(NamedTuple):
    kind: Any
    at: Precise
    row: Any = NONE  # of the attempt that it happens to


class Attempt(NamedTuple):
    """One try at a job."""

    number: Any  # the job's, in its stream
    job: Job
    arrival: Precise  # of the job
    sent: Precise | None  # when the attempt reached the balancer, or will
    retries: Any  # attempts of this job before this one
    last_machine: Any  # that one of those was sent to


class Progress(NamedTuple):
    """How far an attempt has come."""

    machine: Any  # that holds it, or NONE
    placed: Precise | None  # when it came there
    waiting: Any  # whether it has yet to start
    started: Precise | None
    orphan: Any  # whether its client has given up on it


class Sending(NamedTuple):
    """The attempt that has reached the balancer at this moment, or left its queue."""

    row: Any  # NONE if there is none
    attempt: Attempt
    released: Any  # whether it has left the queue


class Loss(NamedTuple):
    """An attempt that was lost as it was sent, and is still to be retried or reported."""

    row: Any  # NONE if there is none
    status: Any
    machine: Any
    final: Any  # whether the circuit breaker turned it away, which rules out a retry


class Queues(NamedTuple):
    """By priority and then by entry. A dead machine's queue has all its attempts instead, by job."""

    heaps: Heaps
    first: Any  # [machines] the root of each machine's queue
    first_at_balancer: Any
    at_balancer: Any  # attempts
    entries: Any  # so far; it may wrap around


class Retries(NamedTuple):
    key: draws.Words  # for jitter
    saved: Precise  # the budget
    made: Any


class Roster(NamedTuple):
    """What changes of the fleet decide."""

    next_change: Precise
    paid: Any  # [machines], like the next four
    started: Any  # wanted, and past its start-up
    in_service: Any  # and also not known to be down
    open: Any  # whether the balancer sends new attempts there
    passed_over: Any  # whether it has had room since before the balancer's queue formed; None unless `draws_full`
    serving: Any  # how many are open
    with_room: Any  # and how many of those hold fewer than `max_jobs`
    will_start: Any  # whether the fleet has scaled to zero, and attempts wait for it


class Notes(NamedTuple):
    """What the balancer keeps for the policy."""

    asked: Precise  # when the policy last was
    forecast: Slots | None
    finished: Finished | None


class State(NamedTuple):
    stream: Stream
    rows: FreeRows
    attempts: Attempt  # [rows]
    progress: Progress  # [rows]
    sending: Sending
    loss: Loss
    held: Any  # [machines] attempts
    activity: Activity  # [machines]
    soonest: Node  # the machine whose own event is due first, and when
    discipline: Any  # its state
    queues: Queues | None
    timers: Timers | None
    retries: Retries | None
    breaker: Breaker | None
    ejection: Ejection | None
    roster: Roster
    outages: Outages | None
    autoscaler: Autoscaler | None
    usage: Usage
    notes: Notes
    unanswered: Any  # jobs that have arrived and not ended; None unless the loop is closed
    too_large: Any  # attempts that their machine could never serve

    @property
    def now(self) -> Precise:
        return self.stream.now
