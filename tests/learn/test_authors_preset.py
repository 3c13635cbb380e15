"""The preset that follows the AIRL authors' code, against a second implementation and against that code's figures."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsched as js
from eval.papers import airl_plain
from jaxsched.learn import qlearning
from jaxsched.learn.dqn import fourth_best
from jaxsched.learn.replay import Transitions

NETWORK = qlearning.AuthorsQNetwork(10, 20, dueling=True)
LAYERS = ("output_hidden", "output", "value_hidden", "value")
init = jax.jit(lambda seed: qlearning.init(NETWORK, 11, 32, False, jax.random.key(seed)))


def as_plain(weights):
    return [np.vstack([weights[name]["kernel"], weights[name]["bias"]]) for name in LAYERS]


@given(st.permutations(range(6)), st.lists(st.booleans(), min_size=6, max_size=6).filter(any))
def test_the_fourth_best_is_usable(values, usable):
    ranked = sorted(np.flatnonzero(usable), key=lambda machine: -values[machine])
    assert jax.jit(fourth_best)(np.float32(values), np.array(usable)) == ranked[:4][-1]


@pytest.mark.slow
def test_first_weights_fill_the_range_that_pytorch_gives_them():
    for layer in as_plain(init(0).agent.weights):
        assert 0.8 < np.abs(layer).max() * np.sqrt(len(layer) - 1) <= 1


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "td_loss"), [("authors", "absolute"), ("printed-smooth", "squared")])
def test_updates_are_those_of_the_second_implementation(recipe, td_loss):
    random, recipe = np.random.default_rng(0), airl_plain.RECIPES[recipe]
    (states, next_states), rewards = random.random((2, 32, 11), np.float32), random.random(32, np.float32)
    machines = random.integers(10, size=32, dtype=np.int32)
    ours, batch = init(0)._replace(target=init(1).target), Transitions(states, next_states, machines, rewards)
    weights = as_plain(ours.agent.weights)
    replay = states, machines, rewards, next_states
    plain = airl_plain.Learner(weights, as_plain(ours.target), optax.adam(1).init(weights), replay)

    @jax.jit
    def update(ours, plain):
        ours, _ = qlearning.learn(NETWORK, ours, batch, recipe.learning_rate, jnp.float32(0.99), None, td_loss)
        return ours, airl_plain.update(recipe, plain, jnp.arange(32))

    for _ in range(5):
        ours, plain = update(ours, plain)
    for found, expected, first in zip(as_plain(ours.agent.weights), plain.weights, weights, strict=True):
        assert np.abs(found - first).max() > 0.004
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.optimised
def test_the_command_reaches_the_authors_figures_on_the_balanced_load(cli, tmp_path):
    """One run of their code gave 0.931 and 0.208 s."""
    cli("train", "dispatch", "--agent", "airl", "--preset", "authors", "--out", tmp_path / "run")
    (row,) = js.compare(tmp_path / "run", breakdown=False).rows
    assert (row["success_rate"], row["mean_response"]) == pytest.approx((0.931, 0.208), rel=0.03)
    _, deviating, greedy = (epoch["success_rate"] for epoch in js.load_run(tmp_path / "run").curves)
    assert deviating + 0.01 < greedy == pytest.approx(row["success_rate"], abs=0.02)


def test_plain_dqn_has_no_such_preset_since_the_authors_dqn_is_another_learner():
    with pytest.raises(js.InputError, match="dqn has no preset 'authors'"):
        js.train_dispatch("dqn", preset="authors")
