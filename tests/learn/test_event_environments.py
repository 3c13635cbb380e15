"""The environments on fleets in which a job's fate falls later, against the plain loop of the event engine."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import jaxsched as js
from tests.dispatch.plain_events import Run

KEY = jax.random.key(0)
WORKLOAD = js.Workload(rate=3, jobs=60, lengths="exponential", mean_length=1, deadline=3)
FLEET = js.Fleet(
    [
        js.Group(2, "io", slots=2, discipline="shared", max_jobs=4, mtbf=8, mttr=2),
        js.Group(1, "compute", speed=2, max_jobs=3, mtbf=8, mttr=2),
    ],
    detection_delay=0.5,
    client=js.Client(timeout=4, retries=2, backoff=0.2),
)
REPLICAS = js.Fleet(
    [js.Group(2, discipline="llm", slots=8, step={"base": 0.01, "prefill_token": 1e-4, "sequence": 0, "kv_token": 0})]
)


def priced(job):
    return job.success - 0.1 * job.response


def plain_return(run):
    """The sum of `priced` over the jobs of a run of the plain loop."""
    return sum((status == "completed" and a + b <= 3) - 0.1 * (a + b) for _, status, a, b in run.fates)


def play(env, seed, stream, choose, steps):
    """Each step's policy observation, mask, reward, termination and info, up to the end of the episode."""

    def step(state, number):
        seen = env.policy_observation(state)
        _, after, *results = env.step_env(KEY, state, choose(seen, number), env.default_params)
        return after, (seen, state.action_mask, *results)

    results = jax.jit(lambda: jax.lax.scan(step, env.reset_stream(seed, stream)[1], jnp.arange(steps))[1])()
    assert results[3][-1] and not results[2][-1]  # the episode is over, and earns no more
    return jax.tree.map(lambda column: np.asarray(column)[: results[3].argmax() + 1], results)


def test_an_episode_shows_and_pays_what_the_plain_loop_does():
    env = js.PureDispatchEnv(WORKLOAD, FLEET, reward=priced)
    seen, mask, earned, _, info = play(env, 5, 2, lambda seen, _: seen.lowest(seen.unfinished), 200)
    plain = Run(WORKLOAD.trace(5, 2), FLEET, lambda seen: np.argmin(np.where(seen.usable, seen.unfinished, 99)), 5, 2)
    assert len(earned) == len(plain.asked) != WORKLOAD.jobs and not mask.all()
    np.testing.assert_array_equal(mask, [shown.usable for _, shown, _ in plain.asked])
    for name in ("gap", "deadline", "length", "slots", "unfinished", "finished", "mean_response", "peak_response"):
        expected = [getattr(shown, name) for _, shown, _ in plain.asked]
        np.testing.assert_allclose(getattr(seen, name), expected, atol=1e-4, err_msg=name)
    assert earned.sum() == pytest.approx(plain_return(plain), abs=1e-3)
    steps = np.maximum([decisions for _, decisions in plain.settled], 1) - 1
    np.testing.assert_array_equal(info["ended"], np.bincount(steps, minlength=len(earned)))
    assert info["completed"].sum() == sum(fate[1] == "completed" for fate in plain.fates) < WORKLOAD.jobs


@pytest.mark.slow
def test_a_step_earns_what_its_job_adds_to_the_rewards_of_all():
    """On shared cores a job slows the earlier ones. By brute force: the jobs up to this one, less those before it."""
    fleet, trace = js.Fleet([js.Group(3, discipline="shared")]), WORKLOAD.trace()
    machines = np.random.default_rng(0).integers(3, size=trace.jobs + 1)
    env = js.PureDispatchEnv(trace, fleet, reward=priced)
    earned = play(env, 0, 0, lambda _, number: jnp.asarray(machines)[number], len(machines))[2]

    def total(jobs):
        choices = iter(machines)
        return plain_return(Run(trace.part(0, jobs), fleet, lambda seen: next(choices)))

    np.testing.assert_allclose(earned, np.diff([0, *map(total, range(1, trace.jobs + 1))]), atol=1e-3)
    assert earned.min() < -1  # a job made others late


@pytest.mark.slow
def test_an_overloaded_fleet_is_run_ahead_less_often_and_pays_the_same_return():
    fleet, trace = (
        js.Fleet([js.Group(3, discipline="shared")]),
        js.Trace.of(np.arange(600) / 100, [1] * 600, deadline=3),
    )
    env = js.PureDispatchEnv(trace, fleet, reward=priced)
    earned = play(env, 0, 0, lambda _, number: number % 3, trace.jobs + 1)[2]
    turns = iter(range(trace.jobs))
    assert earned.sum() == pytest.approx(plain_return(Run(trace, fleet, lambda seen: next(turns) % 3)), rel=1e-4)
    assert np.count_nonzero(earned[:128]) == 128 and np.count_nonzero(earned[300:500]) == 50


@pytest.mark.slow
def test_a_router_is_shown_no_outputs_length_and_is_paid_for_first_tokens():
    def episode(last_output):
        trace = js.Trace.of_tokens([0, 0.02, 0.04], [1000, 500, 200], [30, 20, last_output])
        env = js.PureDispatchEnv(trace, REPLICAS, reward=lambda job: -job.ttft, inputs="balancer")
        seen, _, earned, *_ = play(env, 0, 0, lambda _, number: number % 2, 4)
        return jax.vmap(env.encode)(seen), earned

    (shown, earned), (shown_longer, _) = episode(5), episode(500)
    np.testing.assert_array_equal(shown, shown_longer)
    assert np.abs(shown).max() <= 1
    # The third waits 0.07 s for a prefill and 0.01 s for a step already scheduled, and then takes 0.03 s.
    np.testing.assert_allclose(earned, [-0.11, -0.06, -0.11], rtol=1e-4)


@pytest.mark.slow
def test_each_stream_of_the_vector_environment_begins_anew_when_it_ends():
    env = gymnasium.make_vec("jaxsched.gym:jaxsched/Dispatch-v0", 2, workload=WORKLOAD, fleet=FLEET, reward=priced)
    (_, info), returns, ends = env.reset(seed=5), [[0.0], [0.0]], []
    while min(map(len, returns)) < 3:
        seen, earned, terminated, truncated, info = env.step(info["action_mask"].argmax(axis=1))
        assert seen in env.observation_space and not truncated.any()
        ends.append(terminated)
        for own, gain, over in zip(returns, earned, terminated, strict=True):
            own[-1:] = [own[-1] + gain, *[0.0] * int(over)]
    assert (np.sum(ends, axis=1) == 1).any()
    plain = [Run(WORKLOAD.trace(5, n), FLEET, lambda seen: seen.usable.argmax(), 5, n) for n in (0, 2, 1, 3)]
    np.testing.assert_allclose(returns[0][:2] + returns[1][:2], list(map(plain_return, plain)), atol=2e-3)


@pytest.mark.slow
def test_gymnasiums_checker_passes_and_too_little_room_truncates_an_episode():
    env = js.DispatchEnv(WORKLOAD, js.Fleet([js.Group(2, discipline="shared")]), inputs="balancer", room=4)
    check_env(env, skip_render_check=True)
    env.reset(seed=0)
    with pytest.warns(js.InputWarning, match="room"):
        while not (last := env.step(0))[3]:
            assert last[4]["ended"] == last[4]["completed"] and not last[2]
    assert last[4]["overflowed"]


def test_the_jobs_energy_adds_up_to_that_of_a_fleet_that_draws_nothing_when_idle():
    groups = [
        js.Group(1, "io", 2, 2, discipline="shared", idle_watts=0, busy_watts=300),
        js.Group(1, "compute", idle_watts=0, busy_watts=80),
    ]
    env = js.PureDispatchEnv(WORKLOAD, js.Fleet(groups), reward=lambda job: job.energy)
    earned = play(env, 0, 0, lambda _, number: number % 2, 61)[2]
    (row,) = js.compare("round-robin", WORKLOAD, js.Fleet(groups), streams=1, breakdown=False).rows
    assert earned.sum() == pytest.approx(3.6e6 * row["energy_kwh"], rel=1e-4)


def test_mistakes_are_named():
    for options, message in [
        ({"inputs": "raw"}, "inputs must be one of bounded, balancer"),
        ({"room": 0}, "room must be"),
        ({"reward": lambda job: -job.ttft}, "only an LLM fleet's jobs have"),
        ({"fleet": REPLICAS}, "needs tokens"),
    ]:
        with pytest.raises(js.InputError, match=message):
            js.PureDispatchEnv(**options)


@pytest.mark.slow
def test_under_vmap_each_environment_resets_by_itself_when_its_jobs_have_ended():
    env = js.PureDispatchEnv(js.Workload(jobs=5), js.Fleet([js.Group(2, discipline="shared")]), reward=lambda job: 1)

    def episodes(key):
        def step(state, number):
            _, state, reward, terminated, *_ = env.step(jax.random.fold_in(key, number), state, number % 2)
            return state, (reward, terminated)

        return jax.lax.scan(step, env.reset(key)[1], jnp.arange(12))[1]

    reward, terminated = jax.jit(jax.vmap(episodes))(jax.random.split(KEY, 4))
    assert (reward == 1).all() and (terminated == (np.arange(12) % 5 == 4)[None]).all()
