"""Losses against worked examples, and the learner on environments small enough to solve by hand."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import jensenshannon
from scipy.special import softmax

import jaxsched as js
from jaxsched.dispatch.engine.arrays import fleet_arrays
from jaxsched.dispatch.engine.outcome import Outcome
from jaxsched.dispatch.workloads.jobs import Job
from jaxsched.learn import losses, qlearning, replay, rewards
from jaxsched.learn.qlearning import Imitation, QNetwork

LOGITS = st.lists(st.integers(-120, 120), min_size=4, max_size=4).map(lambda values: np.array(values, np.float32))


@pytest.mark.parametrize(("kind", "value", "slope"), [("squared", 0.5 * 1.2**2, -1.2), ("absolute", 1.2, -1)])
def test_td_loss_and_its_gradient(kind, value, slope):
    def loss(q, next_q):
        return losses.TD_LOSSES[kind](losses.td_error(q, 1, 0.5, 0.9, next_q))  # the error is 0.5 + 0.9 x 3 - 2

    found, gradients = jax.value_and_grad(loss, (0, 1))(jnp.array([1.0, 2.0]), jnp.array([3.0, -1.0]))
    assert found == pytest.approx(value)
    np.testing.assert_allclose(gradients, [[0, slope], [0, 0]], rtol=1e-6)


@given(LOGITS, LOGITS)
def test_imitation_loss_is_scipys_divergence_with_finite_gradients(q, logits):
    value, gradients = jax.value_and_grad(losses.imitation_loss, (0, 1))(q, logits)
    expected = np.nan_to_num(jensenshannon(softmax(q.astype(float)), softmax(logits.astype(float)))) ** 2
    assert value == pytest.approx(expected, abs=1e-6)
    assert np.isfinite(gradients).all()


def test_cloning_loss():
    assert losses.cloning_loss(jnp.log(jnp.array([1.0, 3.0])), 0) == pytest.approx(np.log(4))


@pytest.mark.parametrize(("kind", "late"), [("deadline", 0), ("smooth", 0.5), ("both", 0.25)])
def test_rewards(kind, late):
    outcome = Outcome(*map(jnp.array, ([1, 0, 0, 0], [0.05, 0.2, 0, 0], [0.2, 0.2, 0, 0], [0, 0, 0, 1])))
    fleet = fleet_arrays(js.Fleet([js.Group(1), js.Group(1, speed=2)]), js.Workload(mix={"": 1}))

    def earned(length, outcome):
        ended = SimpleNamespace(job=Job(0, length, 0, 0.25), outcome=outcome, attempts=1)
        return rewards.REWARDS[kind](rewards.placed_job(fleet, ended))

    np.testing.assert_allclose(jax.vmap(earned)(jnp.array([0.4, 0.2, 0, 0.2]), outcome), [0.8, late, 1, 0])


# Two states. Action 0 stays and action 1 switches; only staying in the second state pays.
STATES = jnp.eye(2)
CHAIN = replay.Transitions(
    STATES[jnp.array([0, 0, 1, 1])], STATES[jnp.array([0, 1, 1, 0])], jnp.array([0, 1, 0, 1]), jnp.array([0.0, 0, 1, 0])
)


@pytest.mark.parametrize("dueling", [False, True])
def test_q_values_of_a_two_state_chain(dueling):
    network = QNetwork(2, 16, dueling)
    learner = qlearning.init(network, 2, 4, False, jax.random.key(0))
    learner = learner._replace(replay=replay.add(learner.replay, 0, CHAIN))

    def update(step, learner):
        batch = replay.sample(learner.replay, jnp.arange(4))
        learner, _ = qlearning.learn(network, learner, batch, 0.01 * (1 - step / 3000), 0.5, Imitation(0, False, 0))
        return learner._replace(target=optax.periodic_update(learner.agent.weights, learner.target, step, 50))

    q = qlearning.values(network, jax.lax.fori_loop(0, 3000, update, learner).agent.weights, STATES)
    np.testing.assert_allclose(q, [[0.5, 1], [2, 0.5]], atol=0.01)


NETWORK = QNetwork(2, 8, dueling=True)
init = jax.jit(lambda seed: qlearning.init(NETWORK, 2, 4, True, jax.random.key(seed)))
clone, learn = (jax.jit(partial(function, NETWORK)) for function in (qlearning.clone, qlearning.learn))


@jax.jit
def expert_logits(expert):
    return qlearning.values(qlearning.expert_network(NETWORK), expert.weights, STATES)


@jax.jit
def divergence(agent, expert):
    return jax.vmap(losses.imitation_loss)(
        qlearning.values(NETWORK, agent.weights, STATES), expert_logits(expert)
    ).mean()


@pytest.mark.parametrize("seed", range(2))
def test_pretraining_moves_the_expert_toward_the_director(seed):
    before, choices = init(seed).expert, jnp.array([1, 0])
    after = clone(before, STATES, choices, 0.01)
    chances = [jax.nn.log_softmax(expert_logits(expert))[jnp.arange(2), choices].sum() for expert in (before, after)]
    assert chances[1] > chances[0]


@pytest.mark.parametrize("seed", range(2))
def test_the_adversarial_expert_moves_away_and_the_agent_follows(seed):
    before = init(seed)
    frozen, after = (learn(before, CHAIN, 0.001, 0.5, Imitation(1e4, on, 0.001))[0] for on in (False, True))
    start = divergence(before.agent, before.expert)
    assert divergence(before.agent, frozen.expert) == start
    assert divergence(before.agent, after.expert) > start > divergence(after.agent, before.expert)
