"""Which engine a run gets, and which of its features are compiled."""

from dataclasses import replace

from jaxsched.dispatch.engines.engine import Engine
from jaxsched.dispatch.engines.events.cores import Cores
from jaxsched.dispatch.engines.events.engine import Events
from jaxsched.dispatch.engines.events.view import View
from jaxsched.dispatch.engines.fifo import Fifo
from jaxsched.dispatch.model.checks import MAX_HELD_JOBS
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.policies.policy import Batched, Policy
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.jobs import STEPS, Source, power_of_two
from jaxsched.errors import InputError

UNCOMPENSATED_JOBS = 2**17  # up to here, the rounding errors of random gaps average out


def _shows_counts(policy: Policy | None, tracks_jobs: bool) -> bool:
    return tracks_jobs or (policy is not None and policy.tracks_jobs)


def engine_for(
    source: Source,
    fleet: Fleet,
    *,
    estimate_error: float = 0.0,
    policy: Policy | None = None,
    tracks_jobs: bool = False,
    episode_jobs: int | None = None,
    room: int | None = None,
) -> Engine:
    """The cheapest engine that runs the jobs of `source` on `fleet`, and shows what `policy` reads.

    `tracks_jobs` asks for counts and finished responses whatever the policy. `episode_jobs` is the length of a
    training episode, which a state then serves instead of a whole stream, and in which rounding does no harm. `room`
    is the event engine's, and by default holds every attempt that the stream or episode can have at once.
    """
    fifo = fifo_for(source, fleet, estimate_error, policy, tracks_jobs, episode_jobs)
    if not fleet.needs_events:
        return fifo
    blind = fleet.is_llm or (isinstance(policy, Batched) and policy.real_balancer)
    forecast = None if blind else replace(fifo, queued_jobs=0, responses=False)
    return Events(
        room=room or min(power_of_two(most_held(fleet, episode_jobs or source.jobs)), MAX_HELD_JOBS),
        discipline=Cores(),
        view=View(forecast, _shows_counts(policy, tracks_jobs), fifo.responses),
        job_words=4 + fifo.estimates,
    )


def most_held(fleet: Fleet, jobs: int) -> int:
    """A room that a stream of so many `jobs` cannot overflow."""
    client = fleet.client
    if client and client.retries:
        return jobs * (1 + client.retries if client.timeout and not client.cancels else 1)
    if fleet.queue_limit is None:
        return jobs
    on_machines = sum(group.count * (group.slots + fleet.queue_limit) for group in fleet.groups)
    return min(jobs, on_machines + fleet.queue_limit + 1)


def fifo_for(
    source: Source,
    fleet: Fleet,
    estimate_error: float = 0.0,
    policy: Policy | None = None,
    tracks_jobs: bool = False,
    episode_jobs: int | None = None,
) -> Fifo:
    """`engine_for` a fleet that needs no events."""
    if source.has_tokens and not fleet.is_llm:
        raise InputError('these jobs have tokens and no length, so they need a fleet with discipline = "llm"')
    counts = _shows_counts(policy, tracks_jobs)
    counts_only = not tracks_jobs and isinstance(policy, Batched) and policy.counts_only
    jobs = episode_jobs or power_of_two(max(source.jobs, STEPS))  # rounded up, so that runs share compiled code
    return Fifo(
        slots=min(fleet.most_slots, power_of_two((episode_jobs or source.jobs) + 1)),  # no more than the jobs can use
        compensated=not episode_jobs and (not isinstance(source, Workload) or source.jobs > UNCOMPENSATED_JOBS),
        estimates=estimate_error > 0,
        queued_jobs=jobs if counts or fleet.queue_limit is not None else 0,
        responses=counts and not counts_only,
    )
