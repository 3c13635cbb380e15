"""The scorer: one small network rates each machine, so the same weights serve any fleet.

Every feature is a ratio of times, a share or a flag, and none names a type. A machine's cost is how much later the job
would finish there than on the best one, less the network's score. So zero weights are `earliest-finish`, and since
the score is bounded no queue can run away.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from jaxsched.dispatch.policies.policy import ROUNDING, Observation, Policy
from jaxsched.learn.features import TINY, as_float, share, sign, table
from jaxsched.learn.networks import ZEROS, Chooser, Table, fleet_layer, rate
from jaxsched.runtime.runs import load_arrays

SHIPPED = Path(__file__).with_name("scorer.safetensors")
SEES = "backlogs, lengths, deadlines"
PICKS = "A small trained network rates each machine."
HIDDEN, MACHINE_FEATURES, FLEET_FEATURES = 12, 11, 11
FEATURES = MACHINE_FEATURES + FLEET_FEATURES
RECENT_JOBS = 200
RESPONSE_LIMIT, GUARD_JOBS = 1.03, 100_000
ARRIVALS_PER_QUEUED_JOB = 0.7 / (1 - 0.7)  # until a queue at 70% load is empty


class Recent(NamedTuple):
    """Moving averages over the last arrivals."""

    jobs: Array
    gap: Array
    work: Array  # execution time on the best machine
    spread: Array  # the mean distance of `work` from its average
    demand: Array  # [machines] work for each slot, were jobs shared evenly among the slots that match them


def no_arrivals(params: Any, machines: int) -> Recent:
    zero = jnp.zeros((), jnp.float32)
    return Recent(zero, zero, zero, zero, jnp.zeros(machines, jnp.float32))


def with_arrival(recent: Recent, seen: Observation) -> Recent:
    jobs = jnp.minimum(recent.jobs + 1, RECENT_JOBS)
    work = seen.execution.min()
    matching_slots = jnp.where(seen.match, as_float(seen.slots), 0).sum()
    demand = jnp.where(seen.match, seen.execution / matching_slots, 0)
    mean_work = recent.work + (work - recent.work) / jobs
    return Recent(
        jobs,
        recent.gap + (seen.gap - recent.gap) / jobs,
        mean_work,
        recent.spread + (jnp.abs(work - mean_work) - recent.spread) / jobs,
        recent.demand + (demand - recent.demand) / jobs,
    )


def _features(recent: Recent, seen: Observation, deadline: Array, can_succeed: Array) -> Table:
    """MACHINE_FEATURES columns about each machine, and then FLEET_FEATURES that are the same in every row."""
    wait, machines, unit = seen.wait, as_float(seen.machines), recent.work + TINY
    quickest, usable_wait = seen.execution.min(), jnp.where(seen.usable, wait, -1)

    # A machine's peers are those that, like it, do or do not match the job.
    def among_peers(of_matching: Array, of_others: Array) -> Array:
        return jnp.where(seen.match, of_matching, of_others)

    sides = seen.match, ~seen.match
    idle_matching, idle_others = (as_float(side & (wait == 0)).sum() for side in sides)
    least_wait = among_peers(*(jnp.where(side, wait, 1e30).min() for side in sides))
    most_wait = among_peers(*(jnp.where(side, usable_wait, -1).max() for side in sides))
    of_machines = [
        share(seen.response - seen.response.min(), unit),
        share(wait, unit),
        share(seen.execution - quickest, unit),
        share(wait, deadline),
        share(wait, jnp.maximum(deadline - seen.execution, 0) / 2),
        sign(wait == 0),
        sign(seen.match),
        sign(wait <= least_wait),
        sign(wait >= most_wait),
        share(among_peers(idle_matching, idle_others), 1),
        share(recent.demand, recent.gap),
    ]
    of_fleet = [
        sign(can_succeed),
        share(quickest, deadline),
        share(quickest, unit),
        share(unit, deadline),
        share(recent.spread, unit / 2),
        share(recent.demand.sum(), recent.gap * machines),
        share(jnp.maximum(usable_wait, 0).sum(), unit * machines),
        share(wait.min(), deadline),
        share(idle_matching, 1),
        share(idle_others, 1),
        share(machines, 10),
    ]
    return table(of_machines + of_fleet)


class ScoreNetwork(nn.Module):
    """One hidden layer, with an output for jobs that can succeed and one for the others, whose needs are opposite."""

    @nn.compact
    def __call__(self, features: Table) -> Array:
        of_machines, of_fleet = features[:, :MACHINE_FEATURES], features[0, MACHINE_FEATURES:]
        hidden = fleet_layer(self, of_machines, of_fleet, HIDDEN)
        output = self.param("output", ZEROS, (2, HIDDEN))
        # A matrix-vector product can round equal rows differently, which would break ties between equal machines.
        return -(hidden * jnp.where(of_fleet[0] > 0, output[0], output[1])[None]).sum(axis=1)


def _costs(network: nn.Module, weights: Any, recent: Recent, seen: Observation) -> tuple[Recent, Array]:
    recent, response = with_arrival(recent, seen), seen.response
    deadline = jnp.minimum(jnp.maximum(seen.deadline, 0), 1e30)  # that of a retry may have passed
    can_succeed = response.min() <= deadline * ROUNDING
    score = rate(network, weights, _features(recent, seen, deadline, can_succeed))[0]
    delay = (response - response.min()) / (recent.work + TINY)
    # Without a deadline there is nothing to trade response time for.
    cost = jnp.where(seen.deadline < jnp.inf, delay - score, response)
    # A job that can be on time always is. The choice is which machine it takes, and where a late job goes.
    allowed = seen.usable & ((response <= deadline * ROUNDING) | ~can_succeed)
    return recent, jnp.where(allowed, cost, jnp.inf)


def _decide(network: nn.Module, weights: Any, recent: Recent, seen: Observation) -> tuple[Recent, Array, Array]:
    recent, cost = _costs(network, weights, recent, seen)
    return recent, seen.lowest(cost), cost


class Guarded(NamedTuple):
    recent: Recent
    credit: Array  # seconds of response that may yet be spent
    shadow: Array  # [machines] the backlogs that earliest-finish would have now


def _decide_guarded(network: nn.Module, weights: Any, memory: Guarded, seen: Observation) -> tuple[Any, Array, Array]:
    """Simulate earliest-finish on the side, and act as it does while our responses are over RESPONSE_LIMIT x its.

    Shipped weights meet workloads unlike any that they were trained on. The shadow knows one slot for each machine,
    so a fleet with more runs unguarded.
    """
    recent, cost = _costs(network, weights, memory.recent, seen)
    response, index = jnp.where(seen.usable, seen.response, jnp.inf), jnp.arange(cost.shape[0])
    shadow = jnp.maximum(memory.shadow - seen.gap, 0)
    # Work queued past the shadow's longest backlog is a debt: it may delay every job until the busy period ends.
    stranded = jnp.where(seen.usable, jnp.maximum(seen.wait - shadow.max(), 0), 0).sum()
    arrivals = ARRIVALS_PER_QUEUED_JOB * shadow.sum() / (recent.work + TINY)
    debt = arrivals * stranded / as_float(seen.machines)
    cost = jnp.where((memory.credit < debt) & (seen.slots.max() == 1), response, cost)
    machine = seen.lowest(cost)
    theirs = jnp.where(seen.usable, shadow + seen.execution, jnp.inf)
    earned = RESPONSE_LIMIT * theirs.min() - jnp.where(index == machine, response, 0).sum()
    shadow = jnp.where(index == seen.lowest(theirs), theirs, shadow)
    return Guarded(recent, memory.credit * (1 - 1 / GUARD_JOBS) + earned, shadow), machine, cost


def _start_guarded(params: Any, machines: int) -> Guarded:
    return Guarded(no_arrivals(params, machines), jnp.zeros((), jnp.float32), jnp.zeros(machines, jnp.float32))


def scorer(network: nn.Module, weights: Any) -> Policy:
    act, built_in = Chooser(_decide, (network,)), isinstance(network, ScoreNetwork)
    return Policy(act, no_arrivals, weights, name="scorer", sees=SEES, picks=PICKS, ignores_padding=built_in)


def shipped() -> Policy:
    """The built-in policy. Its file is that of a run folder with one seed."""
    arrays, network = load_arrays(SHIPPED), ScoreNetwork()
    weights = {name: arrays[f"weights/{name}"][0] for name in ("bias", "fleet", "machine", "output")}
    return replace(scorer(network, weights), act=Chooser(_decide_guarded, (network,)), init=_start_guarded)
