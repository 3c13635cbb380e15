"""A run that is watched can be given up early, and gives the same totals if it is not."""

import jax
import numpy as np
import pytest

import jaxsched as js
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.policies.registry import FIXED
from jaxsched.dispatch.simulate import simulate


@pytest.mark.parametrize("warm_up", [0, 2000])
def test_a_watched_run_is_seen_early_and_ends_with_the_same_totals(warm_up):
    config, seen = RunConfig(32, warm_up=warm_up, width=16), []
    run = [FIXED["round-robin"]], js.Workload(rate=30, jobs=10_000), js.Fleet.of(8), config
    watched, alone = simulate(*run, watch=lambda counts: seen.append(int(counts.ended))), simulate(*run)
    assert 0 < min(filter(None, seen)) < 0.05 * seen[-1] and seen[-1] == 32 * (10_000 - warm_up)
    jax.tree.map(np.testing.assert_array_equal, watched, alone)
