"""Replicas give each request the same fate in the kernel's lanes as under `vmap`."""

from functools import partial

import jax
import numpy as np
import pytest

import jaxsched as js
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.engine import blocks
from jaxsched.dispatch.policies import routers
from jaxsched.dispatch.simulate import simulate
from jaxsched.runtime.kernels import call
from tests.dispatch.test_llm import MORE_EXACT, replicas


@pytest.mark.optimised
@pytest.mark.slow
def test_the_kernel_agrees_with_vmap_request_by_request(monkeypatch):
    tokens = {"input_tokens": 30, "output_tokens": 14, "prefixes": 5, "prefix_tokens": 18}
    workload = js.Workload(rate=0.5, jobs=50, deadline=None, **tokens)
    fleet = js.Fleet([replicas(2, step=MORE_EXACT, batch_tokens=16, kv_tokens=100)])
    for name in "FIRST_CAPACITY", "ROWS":  # under `vmap` every branch copies every buffer
        monkeypatch.setattr(blocks, name, 64)

    def run():
        """A new function is traced anew."""
        return simulate(
            [js.Policy(partial(routers.least_prefill.act), tracks_jobs=True)],
            workload,
            fleet,
            RunConfig(streams=6, recorded=6),
        )[0]

    ours = run()
    monkeypatch.setattr(call._trial, "enabled", False)
    jax.config.update("jax_disable_most_optimizations", True)  # which would take most of the time
    try:
        expected = run()
    finally:
        jax.config.update("jax_disable_most_optimizations", False)
    np.testing.assert_array_equal(ours.outcomes.machine, expected.outcomes.machine)
    assert_close = partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)
    jax.tree.map(assert_close, *((one.outcomes, one.details, one.sums) for one in (ours, expected)))
    assert all(ours.sums[name].sum() > 5 for name in ("preemptions", "cached_tokens"))
