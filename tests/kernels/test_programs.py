"""Seeded random programs with nested loops, branches and aliased updates. PROGRAMS=100 in the environment runs more."""

import os
import random

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.kernels.checks import assert_as_xla

pytestmark = pytest.mark.optimised

SHAPES = {"a": (), "b": (), "c": (), "p": (5,), "q": (5,), "x": (70,), "y": (70,), "z": (70,), "t": (5, 70)}
SCALARS, LONG, VECTORS = "abc", "xyz", "pqxyz"


def scalar(rng):
    """A function from the state to an integer, which may be out of range as an index."""
    a, b, v, n = rng.choice(SCALARS), rng.choice(SCALARS), rng.choice(VECTORS), rng.randrange(-3, 80)
    return rng.choice(
        [
            lambda s: s[a],
            lambda s: jnp.int32(n),
            lambda s: (s[a] * 3 + s[b] + n) % 75,
            lambda s: s[v][s[a]],
            lambda s: s[v][n % 5],
            lambda s: s["t"][s[a] % 5, s[b]],
            lambda s: s[v].sum() % 71,
            lambda s: (s[v] ^ s[a]).argmin(),
        ]
    )


def simple(rng):
    """A function from the state to the variables that it changes."""
    i, value, a, v = scalar(rng), scalar(rng), rng.choice(SCALARS), rng.choice(VECTORS)
    x, y, w = (rng.choice(LONG) for _ in range(3))
    p, q = rng.choice("pq"), rng.choice("pq")
    return rng.choice(
        [
            lambda s: {a: value(s)},
            lambda s: {v: s[v].at[i(s)].set(value(s))},
            lambda s: {v: s[v].at[i(s)].add(value(s))},
            lambda s: {x: s[y].at[i(s)].add(1)},
            lambda s: {x: s[x].at[i(s)].set(value(s)), a: s[x][i(s)]},
            lambda s: {x: s[y], y: s[x]},
            lambda s: {p: s[q], q: s[p] + 1},
            lambda s: {x: s[y]},
            lambda s: {x: s[y] + s[w]},
            lambda s: {x: s[x][::-1] - value(s)},
            lambda s: {x: jnp.where(s[y] > value(s), s[x] * 3 - s[w] * s[w], (s[y] >> 1) + 1)},
            lambda s: {x: jnp.full(70, value(s))},
            lambda s: {x: s["t"][i(s)]},
            lambda s: {"t": s["t"].at[i(s) % 5].set(s[x])},
            lambda s: {"t": s["t"].at[i(s) % 5, value(s)].add(1)},
            lambda s: {p: lax.dynamic_slice(s[x], [i(s)], [5])},
            lambda s: {x: lax.dynamic_update_slice(s[x], s[y][3:9], [i(s)])},
            lambda s: {x: s[x].at[s[p]].add(s[y][:5])},
            lambda s: {x: s[x].reshape(7, 10).at[i(s) % 7].add(1).ravel()},
            lambda s: {x: s[y][s[w] % 70]},
        ]
    )


def statement(rng, depth):
    if depth == 0 or rng.random() < 0.55:
        return simple(rng)
    bodies, test, a = [block(rng, depth - 1) for _ in range(3)], scalar(rng), rng.choice(SCALARS)

    def counted(s):
        step = lambda loop: (loop[0] + 1, bodies[0](loop[1] | {a: loop[1][a] + loop[0]}))  # noqa: E731
        return lax.while_loop(lambda loop: loop[0] < test(loop[1]) % 4, step, (0, s))[1]

    def scanned(s):
        def step(state, element):
            return (state := bodies[0](state | {a: element})), test(state)

        state, stacked = lax.scan(step, s, s["p"], reverse=a == "a")
        return state | {"q": stacked}

    return rng.choice(
        [
            lambda s: lax.cond(test(s) % 2 == 0, bodies[0], lambda s: s, s),
            lambda s: lax.cond(test(s) % 2 == 0, lambda: bodies[0](s), lambda: bodies[1](s)),
            lambda s: lax.switch(test(s) % 4, bodies, s),
            lambda s: lax.fori_loop(0, 3, lambda _, s: bodies[0](s), s),
            lambda s: lax.fori_loop(0, test(s) % 3, lambda _, now: bodies[0](now | {"z": s["x"]}), s),
            lambda s: {"y": bodies[0](s)["y"]},
            counted,
            scanned,
        ]
    )


def block(rng, depth):
    statements = [statement(rng, depth) for _ in range(rng.randint(2, 4))]

    def run(state):
        for one in statements:
            state = state | one(state)
        return state

    return run


MORE_SEEDS = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, int(os.environ.get("PROGRAMS", 6)))]


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.short), 1, *MORE_SEEDS])
def test_a_random_program_gives_what_xla_gives(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    program, after = block(rng, 3), block(rng, 1)
    axes = {name: 0 if name == "c" else rng.choice([0, None]) for name in SHAPES}
    state = {
        name: jnp.asarray(numbers.integers(-5, 75, (11, *shape) if axes[name] == 0 else shape), np.int32)
        for name, shape in SHAPES.items()
    }
    assert_as_xla(lambda state: after(program(state)), state, in_axes=(axes,), lanes=(1, rng.choice([2, 4, 16])))
