"""The one loop of the dispatch model, for one stream: jobs arrive, events happen, a policy decides, and jobs end."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxsched.dispatch.engine.arrays import FleetArrays
from jaxsched.dispatch.engine.outcome import Ended
from jaxsched.dispatch.engine.precision import NEVER, NOUGHT, Precise
from jaxsched.dispatch.engine.tables import NO, YES, ZERO, when
from jaxsched.dispatch.policies.policy import INDEX_BITS, Observation
from jaxsched.dispatch.workloads.jobs import Job
from jaxsched.runtime import draws

Carry = TypeVar("Carry")
OnEnd = Callable[[Carry, Ended], Carry]

JOB_BITS = 27  # hold a job's number


class Stream(NamedTuple):
    """The part of a state that all engines have, as `state.stream`. Moments count from the first arrival."""

    seed: Any
    number: Any  # among the streams of that seed
    now: Precise
    arrived: Any  # the number of the next job
    last_arrival: Precise
    needs_job: Any  # whether the next job has yet to be offered
    job: Job  # the next one
    next_arrival: Precise  # NEVER if there is none
    asks: Any  # whether the policy must decide now
    asked_job: Any  # the number of the job that it decides about
    asked_retries: Any  # and the attempts that this job has had
    invalid: Any  # choices of a machine that does not exist

    @classmethod
    def new(cls, seed: Any, number: Any, job: Job) -> "Stream":
        """`job` is any job with the right fields."""
        seed, number = jnp.asarray(seed, jnp.uint32), jnp.asarray(number, jnp.int32)
        return cls(seed, number, NOUGHT, ZERO, NOUGHT, YES, job, NOUGHT, NO, ZERO, ZERO, ZERO)

    @property
    def has_job(self) -> Array:
        """Whether a job that has been offered is still to arrive."""
        return ~self.needs_job & (self.next_arrival.value < NEVER / 2)

    @property
    def exhausted(self) -> Array:
        return ~self.needs_job & ~self.has_job

    def offered(self, job: Job) -> "Stream":
        """With `job` as the next to arrive. An infinite gap says that there is none."""
        return self._replace(needs_job=NO, job=job, next_arrival=self.last_arrival.plus(job.gap))

    def after_arrival(self, now: Precise) -> "Stream":
        return self._replace(now=now, last_arrival=now, arrived=self.arrived + 1, needs_job=YES)

    def key(self, purpose: str) -> draws.Words:
        """For the draws of one kind that the fleet makes in this stream."""
        return draws.threefry(draws.purpose_key(self.seed, purpose), self.number, 0)

    def decision_words(self, purpose: str) -> draws.Words:
        counter = self.asked_job + (self.asked_retries << JOB_BITS)
        return draws.threefry(draws.purpose_key(self.seed, purpose), self.number, counter)

    def policy_key(self) -> Array:
        return draws.to_key(self.decision_words("policy"))

    def with_random_ties(self, seen: Observation) -> Observation:
        bits = draws.spread_bits(self.decision_words("ties")[0], seen.tiebreak)
        return seen._replace(tiebreak=(bits >> (INDEX_BITS + 1)).astype(jnp.int32) << INDEX_BITS | seen.tiebreak)


class Engine(Protocol):
    """The dynamics of a fleet as pure functions of one stream: `Fifo` or `Events`.

    An engine is a frozen dataclass, and holds only what changes the compiled code. All numbers are in `FleetArrays`.
    `step` and `place` pass each job that ends to `on_end(carry, ended) -> carry`.
    """

    @property
    def capacity(self) -> int:
        """The rows of its tables. A state goes on under a greater one after `grown`."""

    def init(self, fleet: FleetArrays, seed: Any = 0, stream: Any = 0) -> Any:
        """The state of idle machines. `seed` and `stream` decide what chance does to them."""

    def step(self, fleet: FleetArrays, state: Any, carry: Carry, on_end: OnEnd[Carry]) -> tuple[Any, Carry]:
        """Take the next event or two. The state must not need a job, ask, or be full."""

    def observe(self, fleet: FleetArrays, state: Any) -> Observation:
        """What the policy is shown in a state that asks."""

    def place(
        self, fleet: FleetArrays, state: Any, machine: Array, carry: Carry, on_end: OnEnd[Carry]
    ) -> tuple[Any, Carry]:
        """Apply the policy's choice in a state that asks."""

    def is_over(self, state: Any) -> Array:
        """Whether every job has arrived and ended."""

    def is_full(self, state: Any) -> Any:
        """Whether the next step could need more than the capacity."""

    def totals(self, fleet: FleetArrays, state: Any) -> dict[str, Any]:
        """What the fleet has used so far, and what else only the engine counts. Each is a number or a `Precise`."""


def run(
    engine: Engine,
    fleet: FleetArrays,
    state: Any,
    carry: Carry,
    *,
    job_at: Callable[[Array], Job],
    on_end: OnEnd[Carry],
    decide: Callable[[Carry, Stream, Observation], tuple[Carry, Array]] | None = None,
    pauses: Callable[[Carry, Stream], Array] | None = None,
    most_steps: Any = 2**31 - 1,
) -> tuple[Any, Carry]:
    """Run until all jobs have ended, the state is full, `pauses` holds or `most_steps` have been taken.

    `job_at(number)` is that job of the stream, with an infinite gap past the last. `decide` returns the carry and a
    machine. Without it the run also stops at the next decision, for the caller to `observe` and `place`.
    """

    def goes_on(loop: tuple[Any, Carry, Array]) -> Array:
        state, carry, steps = loop
        stops = engine.is_over(state) | engine.is_full(state) | (steps >= most_steps)
        if decide is None:
            stops |= state.stream.asks
        return ~(stops | pauses(carry, state.stream)) if pauses else ~stops

    def offer(stream: Stream) -> Stream:
        return stream.offered(job_at(stream.arrived))

    def ask(both: tuple[Any, Carry]) -> tuple[Any, Carry]:
        assert decide
        state, carry = both
        carry, machine = decide(carry, state.stream, engine.observe(fleet, state))
        return engine.place(fleet, state, jnp.asarray(machine).astype(jnp.int32), carry, on_end)

    def step(loop: tuple[Any, Carry, Array]) -> tuple[Any, Carry, Array]:
        state, carry, steps = loop
        state = state._replace(stream=when(state.stream.needs_job, offer, state.stream))
        state, carry = engine.step(fleet, state, carry, on_end)
        return *when(decide is not None and state.stream.asks, ask, (state, carry)), steps + 1

    return lax.while_loop(goes_on, step, (state, carry, jnp.int32(0)))[:2]
