"""The pure dispatch environment, against `compare` and a plain float64 loop."""

import pickle
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsched as js
from tests.dispatch.peers import plain_loop

KEY = jax.random.key(0)


def play(env, state, actions, params=None):
    """The last state, and each step's (observation, reward, terminated, truncated, info)."""

    def step(state, inputs):
        observation, state, *rest = env.step(inputs[0], state, inputs[1], params)
        return state, (observation, *rest)

    return jax.lax.scan(step, state, (jax.random.split(KEY, len(actions)), jnp.asarray(actions)))


@pytest.mark.parametrize("x64", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.short
def test_vmap_over_random_settings_agrees_with_a_float64_loop(x64):
    rng, base, count = np.random.default_rng(0), js.Workload(jobs=80, lengths="exponential"), 12
    rates, deadlines = rng.uniform(2, 30, count), rng.uniform(0.1, 1, count)
    weights, speeds = rng.uniform(0, 3, (count, 2)), rng.uniform(0.5, 3, (count, 3))
    actions = rng.integers(3, size=(count, base.jobs))
    with jax.enable_x64(x64):
        env = js.PureDispatchEnv(base, js.Fleet.of(io=1, compute=2))

        def episode(stream, rate, mix, deadline, speeds, actions):
            params = env.default_params.replace(rate=rate, mix=mix, deadline=deadline, speeds=speeds)
            return play(env, env.reset_stream(7, stream, params)[1], actions, params)[1]

        results = jax.jit(jax.vmap(episode))(np.arange(count), rates, weights, deadlines, speeds, actions)
    seen, earned, terminated, truncated, info = jax.device_get(results)
    assert seen.dtype == earned.dtype == np.float32 and np.abs(seen).max() <= 1
    assert not terminated.any() and (truncated == (np.arange(base.jobs) == base.jobs - 1)).all()
    for row in range(count):
        mix = dict(zip(base.types, weights[row] / weights[row].sum(), strict=True))
        jobs = replace(base, rate=rates[row], mix=mix).trace(7, row)
        match = jobs.type[:, None] == [0, 1, 1]
        execution = jobs.length[:, None] * np.where(match, 1, 2) / speeds[row]
        response = plain_loop(jobs.arrival, execution, match, machines=actions[row])[1]
        in_time = response <= deadlines[row]
        np.testing.assert_allclose(info["response"][row], response, rtol=1e-4)
        np.testing.assert_array_equal(info["success"][row], in_time)
        ideal = jobs.length / speeds[row, actions[row]]
        np.testing.assert_allclose(earned[row], ideal / response * np.where(in_time, 1, 0.5), rtol=1e-4)


@pytest.mark.slow
def test_an_agent_makes_the_same_choices_here_and_in_compare():
    workload = js.Workload(rate=30, jobs=200, burstiness=3, burst_jobs=20, cycle_amplitude=0.5, cycle_seconds=5)
    fleet = js.Fleet([js.Group(2, "io", slots=2), js.Group(2, "compute", speed=1.5)], queue_limit=2, timeout=0.3)
    env = js.PureDispatchEnv(workload, fleet, estimate_error=0.3)

    def agent(observation):
        return jnp.argmin(observation[:4] - 0.3 * observation[-4:])

    def step(carry, _):
        observation, state, *_, info = env.step(KEY, carry[1], agent(carry[0]))
        return (observation, state), (agent(carry[0]), info)

    machine, info = jax.lax.scan(step, jax.jit(env.reset_stream)(3, 1), length=workload.jobs)[1]
    policy = js.Policy(lambda params, memory, seen, key: (memory, agent(env.encode(seen))))
    jobs = js.compare(policy, workload, fleet, streams=2, seed=3, records=True, estimate_error=0.3).table("jobs")[200:]
    assert not info["completed"].all()
    np.testing.assert_array_equal(machine, jobs["machine"])
    np.testing.assert_array_equal(info["success"], jobs["success"])
    np.testing.assert_allclose(np.where(info["completed"], info["response"], np.nan), jobs["response"], rtol=1e-5)


def test_an_episode_ends_in_a_new_one_with_other_jobs():
    env = pickle.loads(pickle.dumps(js.PureDispatchEnv(js.Workload(jobs=50), js.Fleet.of(1))))
    params = env.default_params.replace(max_steps_in_episode=5, rate=1000.0)
    state, (seen, _, _, truncated, info) = play(env, env.reset(KEY, params)[1], np.zeros(15, int), params)
    assert np.flatnonzero(truncated).tolist() == [4, 9, 14] and state.time == 0
    waits, last_waits = seen[:, 0], info["final_observation"][:, 0]
    assert (waits[truncated] == -1).all() and (last_waits[truncated] > 0.5).all()
    np.testing.assert_array_equal(waits[~truncated], last_waits[~truncated])
    assert len(set(info["response"][::5].tolist())) == 3
    assert env.observation_space(params).contains(seen) and env.action_space(params).sample(KEY) == 0


def test_a_machine_that_does_not_exist_is_no_success_and_takes_no_work():
    trace = js.Trace.of(np.arange(5), np.full(5, 10))
    with jax.enable_x64(True):
        env = js.PureDispatchEnv(trace, js.Fleet.of(2))
        actions = [-1, 2, 2**32, 0, 1]
        _, earned, _, _, info = jax.device_get(play(env, env.reset_stream(0, 0)[1], actions)[1])
    assert earned.tolist() == [0, 0, 0, 1, 1] and info["response"].tolist() == [np.inf] * 3 + [10, 10]
    assert info["success"].tolist() == info["completed"].tolist() == [False] * 3 + [True] * 2


def test_a_trace_takes_another_rate_and_deadline_and_the_users_reward():
    trace = js.Trace.of([0, 1, 4, 8], [3, 3, 3, 3], deadline=100)  # four jobs in 8 s
    env = js.PureDispatchEnv(trace, js.Fleet.of(1), reward=lambda job: 10 * job.success - job.wait)
    params = env.default_params.replace(rate=1.0, deadline=6.0)
    earned = play(env, env.reset_stream(0, 0, params)[1], [0] * 4, params)[1][1]
    assert earned.tolist() == [10, 7.5, -4, -5]


@pytest.mark.slow
def test_the_users_generator_at_twice_its_rate():
    def generator(key, index, stream_key):
        return jax.random.uniform(key), jax.random.uniform(stream_key) + index % 3, 0

    workload = js.Workload.of(generator, jobs=40)
    env, jobs = js.PureDispatchEnv(workload, js.Fleet.of(2)), workload.trace(4, 2)
    params, machines = env.default_params.replace(rate=2 * workload.rate), np.arange(40) % 2
    info = play(env, jax.jit(env.reset_stream)(4, 2, params)[1], machines, params)[1][-1]
    response = plain_loop(jobs.arrival / 2, np.tile(jobs.length[:, None], 2), None, machines=machines)[1]
    np.testing.assert_allclose(info["response"], response, rtol=1e-5)
    with pytest.raises(js.InputError, match="mix must be None"):
        env.reset(KEY, params.replace(mix=np.ones(1)))


def test_mistakes_are_named():
    env = js.PureDispatchEnv(js.Workload(jobs=50))
    for change, message in [
        ({"rate": np.ones(3)}, "params.rate must have shape"),
        ({"speeds": 2.0}, r"params.speeds must have shape \(10,\)"),
        ({"mix": np.ones(3)}, r"params.mix must have shape \(2,\)"),
        ({"max_steps_in_episode": 51}, "from 1 to 50"),
    ]:
        with pytest.raises(js.InputError, match=message):
            env.reset(KEY, env.default_params.replace(**change))
    with pytest.raises(js.InputError, match="one integer"):
        jax.eval_shape(lambda: env.step(KEY, env.reset(KEY)[1], 1.5))


@pytest.mark.slow
def test_gymnaxs_wrappers_take_it():
    wrappers, spaces = map(pytest.importorskip, ("gymnax.wrappers", "gymnax.environments.spaces"))
    env = wrappers.LogWrapper(js.PureDispatchEnv(js.Workload(jobs=6)))
    _, earned, _, _, info = play(env, env.reset(KEY)[1], np.arange(6))[1]
    assert info["returned_episode_returns"][-1] == pytest.approx(earned.sum())
    assert isinstance(env.action_space(None), spaces.Discrete)
