"""The balancers that follow nginx, HAProxy and Envoy, against plain loops in exact arithmetic."""

from fractions import Fraction
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsched as js
from jaxsched.dispatch.policies.policy import first_memory
from jaxsched.dispatch.policies.registry import FIXED, NEWER

pytestmark = pytest.mark.filterwarnings("ignore:queues grow")


def nginx(weights):
    credit = [0] * len(weights)

    def choose(counts):
        loads = [Fraction(count, weight) for count, weight in zip(counts, weights, strict=True)]
        tied = [i for i, load in enumerate(loads) if load == min(loads)]
        for i in tied:
            credit[i] += weights[i]
        best = max(tied, key=credit.__getitem__)
        credit[best] -= sum(weights[i] for i in tied)
        return best

    return choose


def haproxy(weights):
    """A machine goes to the back of the line whenever its count changes."""
    line, known = list(range(len(weights))), [0] * len(weights)

    def choose(counts):
        line.sort(key=lambda i: (i + 1) * (counts[i] != known[i]))
        best = min(line, key=lambda i: Fraction(counts[i] + 1, weights[i]) if counts[i] else 0)
        line.append(line.pop(line.index(best)))
        known[:] = counts
        known[best] += 1
        return best

    return choose


def envoy(weights):
    deadlines = [Fraction(1, weight) for weight in weights]

    def choose(counts):
        best = deadlines.index(min(deadlines))
        deadlines[best] += Fraction(counts[best] + 1, weights[best])
        return best

    return choose


def plain_run(choose, trace, groups):
    """Each job's machine, with FIFO machines simulated one job at a time."""
    machines = [group for group in groups for _ in range(group.count)]
    free, ends, chosen = [[0.0] * group.slots for group in machines], [[] for _ in machines], []
    for arrival, length in zip(trace.arrival, trace.length, strict=True):
        i = choose([sum(end > arrival for end in own) for own in ends])
        free[i].sort()
        free[i][0] = max(free[i][0], arrival) + length / machines[i].speed
        ends[i].append(free[i][0])
        chosen.append(i)
    return chosen


def jobs(policy, trace, groups):
    return js.compare(policy, trace, js.Fleet(groups), records=True).table("jobs")


@pytest.mark.parametrize(
    ("name", "plain", "speeds"),
    [
        ("nginx-least-conn", nginx, (1, 2, 3, 6)),
        ("haproxy-leastconn", haproxy, (1, 2, 3, 6)),
        ("envoy-least-request", envoy, (1, 4)),  # its schedule is in floating point, which is exact for powers of two
    ],
)
@given(data=st.data(), seed=st.integers(0, 1000), load=st.sampled_from([0.3, 0.7, 1.1]))
def test_every_choice_equals_a_plain_loops(name, plain, speeds, data, seed, load):
    groups = [
        js.Group(count, speed=data.draw(st.sampled_from(speeds)), slots=slots) for count, slots in ((2, 1), (3, 2))
    ]
    weights = [int(group.speed) * group.slots for group in groups for _ in range(group.count)]
    rng = np.random.default_rng(seed)
    trace = js.Trace.of(rng.exponential(1 / (load * sum(weights)), 200).cumsum(), rng.exponential(1, 200))
    assert jobs(name, trace, groups)["machine"].tolist() == plain_run(plain(weights), trace, groups)


def test_envoy_draws_two_equal_machines_with_replacement():
    """One of two machines stays busy. It gets a short job only if it is drawn twice: a chance of 1/4."""
    trace = js.Trace.of(np.arange(1000.0), [1e6] + [0.5] * 999)
    chosen = jobs("envoy-least-request", trace, [js.Group(2)])["machine"]
    assert (chosen[1:] == chosen[0]).mean() == pytest.approx(1 / 4, abs=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["least-request", "least-request-2", "peak-ewma", "two-choices"])
def test_our_own_balancers_do_not_depend_on_the_order_of_the_groups(name):
    workload = js.Workload(rate=5, jobs=4000, deadline=0.3, mix={"io": 0.9, "compute": 0.1})
    for groups in [js.Group(4, speed=2), js.Group(4, speed=0.5)], [js.Group(4, "io"), js.Group(4, "compute")]:
        one, other = (js.compare(name, workload, js.Fleet(order), streams=4)[name] for order in (groups, groups[::-1]))
        assert one["success_rate"] == pytest.approx(other["success_rate"], abs=0.02)


@pytest.mark.slow
def test_haproxys_newer_versions_break_ties_by_chance_and_by_rate():
    idle, groups = js.Trace.of(np.arange(4000) / 400, np.full(4000, 1e-4)), [js.Group(4)]
    chosen = {name: jobs(name, idle, groups)["machine"] for name in (*NEWER, "haproxy-leastconn", "haproxy-random")}
    repeats = {name: (machines.diff() == 0).mean() for name, machines in chosen.items()}
    assert repeats["haproxy-leastconn"] == 0 and repeats["haproxy-3.2-leastconn"] == pytest.approx(1 / 4, abs=0.03)
    uneven = {name: np.ptp(np.bincount(machines)) / 4000 for name, machines in chosen.items()}
    assert uneven["haproxy-3.4-random"] < 0.01 < 0.08 < uneven["haproxy-random"]


@pytest.mark.parametrize(("name", "chance"), [("nginx-random-two", 0), ("haproxy-random", 1 / 16)])
def test_only_haproxy_can_draw_a_busy_machine_twice(name, chance):
    """The first machine has a quarter of the weight, and from some job on it stays busy."""
    groups, lengths = [js.Group(1), js.Group(1, slots=3)], np.full(4000, 0.5)
    idle = jobs(name, js.Trace.of(np.arange(4000.0), lengths), groups)["machine"]
    # Idle machines tie, and the second draw wins. nginx's is the machine that its first was not.
    assert (idle == 0).mean() == pytest.approx(1 / 4 if chance else 3 / 4, abs=0.025)
    lengths[stuck := idle.idxmin()] = 1e6
    busy = jobs(name, js.Trace.of(np.arange(4000.0), lengths), groups)["machine"]
    assert (busy[stuck + 1 :] == 0).mean() == pytest.approx(chance, abs=0.015)


@partial(jax.jit, static_argnums=0)
def choices_among(policy, usable, slots):
    """[steps, streams] The choices among idle machines. `usable` is [steps, machines, streams]."""
    _, machines, streams = usable.shape
    none, zero = jnp.zeros(machines, jnp.int32), jnp.zeros(machines)

    def step(memory, inputs):
        usable, key = inputs
        observation = js.Observation(
            **{"length": 1.0, "deadline": 1.0, "gap": 1.0, "type": 0, "machines": jnp.int32(machines)},
            **{"backlog": zero, "execution": zero + 1, "tiebreak": jnp.arange(machines), "usable": usable},
            **{"match": usable, "speed": usable.astype(float), "slots": usable * slots},
            **{"unfinished": none, "finished": none, "mean_response": zero, "peak_response": zero},
        )
        return policy.act(None, memory, observation, key)

    def stream(*inputs):
        return jax.lax.scan(step, first_memory(policy, machines), inputs)[1]

    return jax.vmap(stream, -1, -1)(usable, jax.random.split(jax.random.key(0), (len(usable), streams)))


@pytest.mark.parametrize(
    ("policy", "slots"),
    [
        pytest.param(
            policy, slots, id=f"{policy.name}-{slots[0]}", marks=() if "envoy" in policy.name else pytest.mark.slow
        )
        for policy in (FIXED | NEWER).values()
        if policy.real_balancer
        for slots in ([1, 1, 1, 1], [2, 1, 1, 4])
    ],
)
def test_a_balancer_passes_over_unusable_machines_and_takes_them_back(policy, slots):
    usable, rng = np.ones((300, 4, 32), bool), np.random.default_rng(0)
    usable[100:200] = rng.random((100, 4, 32)) < 0.4
    usable[100:200, 2] |= ~usable[100:200].any(axis=1)
    chosen = np.asarray(choices_among(policy, usable, np.int32(slots)))
    assert np.take_along_axis(usable, chosen[:, None], axis=1).all()
    before, after = (np.bincount(part.ravel(), minlength=4) / part.size for part in (chosen[:100], chosen[200:]))
    np.testing.assert_allclose(after, before, atol=0.04)
