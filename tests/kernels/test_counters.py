"""Counters that streams share."""

import jax
import numpy as np
import pytest
from jax import lax

from jaxsched.runtime.kernels.call import kernel, trying

pytestmark = pytest.mark.optimised

STARTS = np.arange(1, 20, dtype=np.int32)


def count_odd_steps(start, counts):
    def step(state):
        n, counts = state
        return lax.cond(n % 2, lambda: (3 * n + 1, counts.at[n % 9].add(n, mode="drop")), lambda: (n // 2, counts))

    return lax.while_loop(lambda state: state[0] > 1, step, (start, counts))


def by_hand(starts, before):
    counts = before.copy()
    for stream, n in enumerate(starts):
        while n > 1:
            if n % 2 and n % 9 < counts.shape[1]:
                counts[stream % len(counts), n % 9] += n
            n = 3 * n + 1 if n % 2 else n // 2
    return counts


@pytest.mark.parametrize("how", [{"lanes": 1}, {"lanes": 8}, {"lanes": 32}, {"enabled": False}])
def test_streams_add_to_the_rows_in_turn(how):
    before = np.arange(3 * 7, dtype=np.int32).reshape(3, 7)
    with trying(**how):
        ends, counts = jax.jit(kernel(count_odd_steps, counts=True))(STARTS, before)
    np.testing.assert_array_equal(ends, np.ones(19))
    np.testing.assert_array_equal(counts, by_hand(STARTS, before))


def test_they_may_be_the_only_results():
    before = np.zeros((3, 7), np.int32)
    counts = jax.jit(kernel(lambda start, counts: count_odd_steps(start, counts)[1], counts=True))(STARTS, before)
    np.testing.assert_array_equal(counts, by_hand(STARTS, before))


def test_each_member_of_an_outer_vmap_has_its_own():
    starts, before = np.stack([STARTS, STARTS + 30]), np.zeros((3, 7), np.int32)
    _, counts = jax.jit(jax.vmap(kernel(count_odd_steps, counts=True), (0, None)))(starts, before)
    np.testing.assert_array_equal(counts, [by_hand(row, before) for row in starts])


@pytest.mark.parametrize("use", [lambda n, c: (c[n], c.at[n].add(1)), lambda n, c: (n, c.at[n].set(1))])
def test_they_can_only_be_added_to(use):
    with pytest.raises(ValueError, match="only add to its counters"):
        jax.jit(kernel(use, counts=True))(STARTS, np.zeros((3, 7), np.int32))
