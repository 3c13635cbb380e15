"""PPO's formulas against their definitions."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxsched.learn import ppo

advantages = jax.jit(ppo.advantages)


@given(st.integers(0, 10**6), st.floats(0, 1), st.floats(0, 1))
def test_an_advantage_is_the_weighted_mean_of_the_n_step_ones(seed, discount, decay):
    rewards, values = np.split(np.random.default_rng(seed).normal(size=11), [5])
    ahead = [rewards[:n] @ discount ** np.arange(n) + discount**n * values[n] - values[0] for n in range(1, 6)]
    weights = [*((1 - decay) * decay ** np.arange(4)), decay**4]
    assert advantages(rewards, values, discount, decay)[0] == pytest.approx(np.dot(weights, ahead), abs=1e-5)


@pytest.mark.parametrize(
    ("ratio", "advantage", "slope"),
    [(1.1, 1.0, -1.1), (1.3, 1.0, 0), (1.3, -1.0, 1.3), (0.7, -1.0, 0), (0.7, 1.0, -0.7)],
)
def test_clipping_stops_only_a_move_that_has_gone_far_enough(ratio, advantage, slope):
    assert jax.grad(ppo.clipped_loss)(np.log(ratio), advantage, 0.2) == pytest.approx(slope)


def test_demand_settles_at_a_machines_share_of_the_jobs_over_its_share_of_the_slots():
    """Two of three jobs match the first machine, which has a quarter of the slots. The last machine is unusable."""
    slots, demand = np.array([1, 3, 0]), ppo.even_demand(None, 3)
    for job in range(300):
        match = np.arange(3) == (job % 3 == 1)
        demand = ppo.with_arrival(demand, SimpleNamespace(slots=slots, match=match), 50)
    np.testing.assert_allclose(demand + 1, [(2 / 3) / (1 / 4), (1 / 3) / (3 / 4), 0], atol=0.01)
    assert np.isfinite(ppo.with_arrival(demand, SimpleNamespace(slots=0 * slots, match=match & False), 50)).all()
