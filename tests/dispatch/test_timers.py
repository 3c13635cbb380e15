"""The timers against a dictionary, over more rows than are left unordered."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxsched.dispatch.engine.heap import Node
from jaxsched.dispatch.engine.precision import Precise
from jaxsched.dispatch.engine.tables import branch, put
from jaxsched.dispatch.engine.timers import UNORDERED_ROWS, Timers
from jaxsched.runtime.kernels.call import kernel

ROWS, STEPS, STREAMS = UNORDERED_ROWS + 30, 600, 8


def script(rng):
    """Rows to start or stop, with moments that often tie, and the key and row that come first after each step."""
    running, steps = {}, []
    for order in range(STEPS):
        soonest = min(running, key=running.get, default=None)
        row = soonest if running and rng.random() < 0.3 else int(rng.integers(ROWS))
        starts, moment = row not in running, order // 20 + rng.integers(8)
        if starts:
            running[row] = moment, order
        else:
            del running[row]
        first = min(running, key=running.get, default=-1)
        steps.append((starts, row, moment, order // 20 + rng.integers(-8, 4), first, running.get(first, [1e30])[0]))
    return steps


def firsts(starts, rows, moments, horizons):
    def step(order, state):
        timers, found = state
        row, (moment, horizon) = rows[order], (Precise(x[order], jnp.float32(0)) for x in (moments, horizons))
        new = Node(row, (moment, order))
        timers = branch(starts[order], lambda own: own.started(new), lambda own: own.stopped(row), timers)
        timers = timers.known_until(horizon, ROWS)
        return timers, put(found, order, (timers.first.row, timers.first.key[0].value))

    found = jnp.zeros(STEPS, jnp.int32), jnp.zeros(STEPS, jnp.float32)
    return jax.lax.fori_loop(jnp.int32(0), STEPS, step, (Timers.none(ROWS), found))[1]


def test_the_first_timer_is_exact_up_to_the_horizon_and_a_lower_bound_beyond_it():
    scripts = np.array([script(np.random.default_rng(seed)) for seed in range(STREAMS)], np.float32)
    starts, rows, moments, horizons, first, due = scripts.transpose(2, 0, 1)
    row, moment = jax.jit(kernel(firsts))(starts > 0, rows.astype(np.int32), moments, horizons)
    known = np.asarray((row >= 0) & (moment < 1e29))
    np.testing.assert_array_equal(row[known], first[known])
    np.testing.assert_array_equal(moment[known], due[known])
    assert (moment <= due).all() and (moment > horizons)[~known].all()
    assert (~known).sum() > 20 and (first[known] >= UNORDERED_ROWS).sum() > 20
