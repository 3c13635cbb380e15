"""The queue's environment against `compare`, and the queue's kernel against `vmap`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env

import jaxsched as js
from jaxsched.dispatch.engine.tables import get
from jaxsched.dispatch.workloads.trace import looped
from jaxsched.learn.episodes import Setting, from_table, job_table
from jaxsched.learn.queue_simulator import QueueSimulator
from jaxsched.runtime.kernels.call import kernel
from tests.dispatch.test_queue import as_trace, random_tasks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::jaxsched.InputWarning")]


def score(task):
    return (task.wait + 1) / task.remaining_work * task.width - task.held


def episode(env, choose, stream=0):
    """The observations, masks, rewards and ends of as many steps as an episode may take."""

    def step(state, _):
        observation, after, reward, terminated, _ = env.step_env(None, state, choose(state), env.default_params)
        return after, (observation, after.action_mask, reward, terminated)

    return jax.lax.scan(step, env.reset_stream(0, stream)[1], length=env.default_params.max_steps_in_episode)[1]


def test_an_agent_that_follows_a_score_gets_that_policys_result():
    trace, fleet = as_trace(random_tasks(0, 30, 5, 6, 15)), js.Fleet.of(6)
    env = js.PureQueueEnv(trace, fleet, objective="slowdown", window=48)

    def choose(state):
        return jnp.where(state.action_mask, score(state.tasks), -jnp.inf).argmax()

    observations, masks, rewards, terminated = episode(env, choose)
    row = js.compare(js.QueuePolicy(score, backfill=True), trace, fleet, streams=1, breakdown=False).rows[0]
    assert -rewards.sum() / 30 == pytest.approx(row["bounded_slowdown"], rel=1e-5)
    assert terminated[-1] and (masks.any(axis=1) == ~terminated).all() and 5 < masks.sum(axis=1).max() < 48
    assert np.abs(observations).max() <= 1 and (observations.reshape(*masks.shape, -1)[..., -1] == masks).all()


def test_a_masked_action_takes_the_first_task_and_episodes_restart_under_vmap():
    workload, fleet = js.Workload(rate=2, jobs=20, lengths="exponential", mean_length=1), js.Fleet.of(2)
    env = js.PureQueueEnv(workload, fleet, window=4)

    def step(states, key):
        _, states, reward, terminated, *_ = jax.vmap(env.step, (None, 0, 0))(key, states, jnp.array([0, 99]))
        return states, (reward, terminated)

    states = jax.vmap(partial(env.reset_stream, 0))(jnp.arange(2))[1]
    states, (rewards, terminated) = jax.lax.scan(step, states, jax.random.split(jax.random.key(0), 20))
    row = js.compare("fcfs", workload, fleet, streams=2, breakdown=False)["fcfs"]
    assert -rewards.mean() == pytest.approx(row["mean_response"], rel=1e-5)
    assert terminated[-1].all() and not terminated[:-1].any() and not states.time.any()


@pytest.mark.parametrize("objective", ["response", "slowdown"])
def test_the_order_that_loses_a_job_earns_less(objective):
    """One of two machines fails at 10 s for 500 s. The wide job is lost if it goes first, and else waits that long."""
    trace = js.trace_of_tasks([0, 0], [20, 15], width=[2, 1])
    fleet = js.Fleet([js.Group(2)], outages=[js.Outage(machine=1, start=10.0, duration=500.0)])
    policy = js.QueuePolicy(lambda sign, task: sign * task.width, params=np.float32(1))
    setting = Setting(trace, fleet)
    simulator, jobs = QueueSimulator.of(setting, policy, objective, 2, 16), looped(trace, np.arange(2))

    def job_at(number):
        job = get(jobs, number)
        return job._replace(gap=jnp.where(number < 2, 0, np.float32(np.inf)))

    sums = jax.jit(kernel(lambda sign: simulator.play(None, sign, None, job_at, 0, 0)))(np.float32([1, -1]))
    assert sums.completed.tolist() == [1, 2] and sums.response.tolist() == [25, 15 + 530]
    assert sums.reward[0] < sums.reward[1]


def test_the_gymnasium_form_passes_its_checker_and_returns_the_objective():
    trace, fleet = as_trace(random_tasks(0, 12, 1, 4, 3)), js.Fleet.of(4)
    env = js.QueueEnv(trace, fleet, window=4)
    check_env(env, skip_render_check=True)
    (_, info), total, ended, terminated = env.reset(seed=0), 0, 0, False
    while not terminated:
        assert info["action_mask"][0]
        _, reward, terminated, truncated, info = env.step(0)
        total, ended = total + reward + info["response"], ended + info["ended"]
    assert (total, ended, truncated) == (0, 12, False) and reward < 0
    with pytest.raises(ResetNeeded):
        env.step(0)


def test_the_kernel_backfills_as_vmap_does():
    setting = Setting(as_trace(random_tasks(1, 200, 1, 8, 3)), js.Fleet.of(8))
    policy = js.QueuePolicy(lambda task: -task.estimate, backfill=True)
    simulator, streams = QueueSimulator.of(setting, policy, "slowdown", 100, 128), np.arange(4, dtype=np.int32)
    jobs = job_table(setting, 0, streams, 100)

    def play(simulator, stream):
        return simulator.play(None, None, None, partial(from_table, jobs, stream, repeats=1), 0, stream)

    ours, theirs = (jax.jit(over(play, (None, 0)))(simulator, streams) for over in (kernel, jax.vmap))
    assert (ours.completed == 100).all() and (ours.reward < -500).all()
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-5), ours, theirs)
