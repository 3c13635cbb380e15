"""The pairing heaps against sorting."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxsched.dispatch.engine.heap import Heaps, Node
from jaxsched.dispatch.engine.tables import NONE

ROWS = 40
push, remove = jax.jit(Heaps.push), jax.jit(Heaps.remove)


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, ROWS - 1), st.integers(0, 5)), min_size=60, max_size=200))
def test_two_heaps_that_share_their_links_each_keep_their_least_key_at_the_root(moves):
    """A move adds its row to a heap or, if the row is in one, removes it. The second key wraps around."""
    heaps, roots, held = Heaps.empty(ROWS, (np.float32(0), NONE), removable=True), [NONE, NONE], [{}, {}]
    for turn, (which, row, key) in enumerate(moves):
        which = next((number for number in (0, 1) if row in held[number]), which)
        if held[which].pop(row, None):
            heaps, root = remove(heaps, roots[which], np.int32(row))
        else:
            held[which][row] = key, turn
            wrapping = jnp.int32(2**31 - 30) + turn
            heaps, root = push(heaps, roots[which], Node(np.int32(row), (np.float32(key), wrapping)))
        roots[which] = root.row
        assert root.row == min(held[which], key=held[which].get, default=-1)
