"""What a policy is, and what it is shown."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

NO_RANK = np.int32(2**31 - 1)  # what `lowest` finds beside a NaN, which is no machine
TRACKED = ("unfinished", "finished", "mean_response", "peak_response")
INDEX_BITS = 14  # the low bits of `Observation.tiebreak`, which hold the machine's index
ROUNDING = 1 + 1e-6  # so that 0.1 s of waiting and 0.2 s of work meet a deadline of 0.3 s


class Observation(NamedTuple):
    """The arriving job and the fleet. Fields have shape [] or [machines], and times are in seconds."""

    length: Array  # the job's, as estimated
    deadline: Array  # infinite when there is none
    type: Array  # an index into the workload's `types`
    gap: Array  # since the last arrival
    machines: Array  # how many there are
    backlog: Array  # [machines] until a slot is free; negative when one has been idle for that long
    execution: Array  # [machines] what this job would take there, as estimated
    match: Array  # [machines] whether the machine's type suits this job best
    speed: Array  # [machines]
    slots: Array  # [machines]
    tiebreak: Array  # [machines] the order in which `lowest` prefers equal machines
    # The next four are None unless the policy sets `tracks_jobs`.
    unfinished: Array | None = None  # [machines] jobs running or waiting
    finished: Array | None = None  # [machines] jobs that finished since the last arrival
    mean_response: Array | None = None  # [machines] of those jobs; 0 if none
    peak_response: Array | None = None  # [machines] of those jobs; 0 if none
    usable: Any = True  # [machines] whether it can take the job
    # The next six are None unless the machines are replicas of a language model.
    input_tokens: Array | None = None  # of this request's prompt
    running: Array | None = None  # [machines] sequences in the batch
    kv_used: Array | None = None  # [machines] tokens of KV cache that they hold
    kv_tokens: Array | None = None  # [machines] the size of that cache
    prefill_tokens: Array | None = None  # [machines] tokens still to prefill there, in the queue and in the batch
    cached_tokens: Array | None = None  # [machines] of this prompt; None if no two prompts begin alike
    idle_watts: Any = None  # [machines] 0 if the fleet gives none
    busy_watts: Any = None  # [machines] with all its slots busy

    @property
    def wait(self) -> Array:
        """[machines] How long the job would wait."""
        return jnp.where(self.backlog > 0, self.backlog, 0)

    @property
    def response(self) -> Array:
        """[machines] How long the job would take from arrival to finish."""
        return self.wait + self.execution

    def lowest(self, cost: Array) -> Array:
        """The usable machine with the lowest `cost`, with ties broken as the run asks."""
        worst = cost.dtype.type(jnp.iinfo(cost.dtype).max) if jnp.issubdtype(cost.dtype, jnp.integer) else jnp.inf
        cost = jnp.where(self.usable, cost, worst)
        rank = jnp.where(self.usable & (cost == cost.min()), self.tiebreak, NO_RANK).min()

        def first_lowest() -> Array:
            """XLA may compute a cost twice and round it in two ways, so that none equals the minimum."""
            return jnp.where(self.usable.any() & (cost == cost).all(), cost.argmin().astype(rank.dtype), rank)

        return jax.lax.cond(rank == NO_RANK, first_lowest, lambda: rank) & (2**INDEX_BITS - 1)  # type: ignore[no-any-return]


Act = Callable[[Any, Any, Observation, Array], tuple[Any, Array]]


def no_memory(params: Any, machines: int) -> None:
    return None


@dataclass(frozen=True, eq=False)
class Policy:
    """Two pure JAX functions, for one stream.

    `init(params, machines) -> memory` starts a stream, and `act(params, memory, observation, key) -> (memory, machine)`
    places a job. `tracks_jobs` asks for the observation's counts and finished responses, which slow a run down.
    """

    act: Act
    init: Callable[[Any, int], Any] = no_memory
    params: Any = None
    _: KW_ONLY
    name: str = "policy"
    sees: str = ""  # what it needs to know, in words, for the table of results
    picks: str = ""  # how it chooses, in a sentence, for the report
    tracks_jobs: bool = False
    ignores_padding: bool = False  # whether more machines, which are never usable and have no slots, change nothing
    real_balancer: bool = False  # whether it reads only what a real load balancer knows
    panic_threshold: float = 0.0  # with under this share of the machines healthy, all are usable, as in Envoy
    draws_full: bool = False  # whether machines at `max_jobs` are usable; an attempt for one waits at the balancer
    machines: int | None = None  # the only fleet size that it serves, if it has one
    seed: int | None = None  # the training seed that made it, if any
    grid_point: Mapping[str, Any] | None = None  # the values of a training grid that made it, if any

    def __repr__(self) -> str:
        return f"<Policy {self.name}{'' if self.seed is None else f', seed {self.seed}'}>"


def rule(name: str, init: Callable[[Any, int], Any] = no_memory, **fields: Any) -> Callable[[Act], Policy]:
    """A decorator that makes a built-in policy of its `act` function."""
    return partial(Policy, init=init, name=name, ignores_padding=True, **fields)


blind_rule = partial(rule, real_balancer=True)  # it needs no job's length, so a real load balancer can run it
balancer = partial(blind_rule, tracks_jobs=True)  # it also counts unfinished jobs


def first_memory(policy: Policy, machines: int) -> Any:
    """What `init` gives, as arrays of the types that JAX computes in."""

    def typed(leaf: Any) -> Any:
        return leaf if isinstance(leaf, jax.Array) and not leaf.weak_type else np.asarray(leaf, jnp.result_type(leaf))

    return jax.tree.map(typed, policy.init(policy.params, machines))
