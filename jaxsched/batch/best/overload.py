"""The inner loop of `best` on the packing problems: a local search that removes the overload from a set of nodes.

A step takes a task off an overloaded node, and weighs all its moves and swaps at once. It makes the best unless that
adds weighted overload. Where nothing gains, the weights of the node's overloaded resources rise, until some move pays.
This is Morris's breakout method, with weights that fade. One step in eight takes two tasks together, and one in eight
takes a task from any node, which regroups the free room.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsched.batch.draws import draw
from jaxsched.batch.sequential import pick
from jaxsched.runtime.kernels.call import kernel

PLACE_BITS = 8
PLACES = 2**PLACE_BITS  # in a window; the same loop then serves instances of every size
_BARRED = 2**22  # above every key
_ANY_TASK, _TWO_TASKS = 0, 1  # two of the eight equally likely kinds of step
_SALTS = np.random.default_rng(0).integers(2**31, size=PLACES, dtype=np.uint32) * 2 + 1


class Window(NamedTuple):
    """Some nodes and their tasks. Each place holds a task, or a node itself as a task of size zero that never moves.

    A move is then a swap with the node's own place, and a step is arithmetic on whole rows.
    """

    sizes: Any  # [resources, PLACES]
    over: Any  # [resources, PLACES]: the load of the place's node less the capacity
    node: Any  # [PLACES]: -1 for padding
    is_task: Any  # [PLACES]
    capacity: Any  # [resources]


class Style(NamedTuple):
    seed: Any
    fee: Any  # what any overload costs beside its amount, as a share of the capacity
    rise: Any  # of a weight, which starts at 1
    fading: Any  # the share of their excess over 1 that all weights lose at each rise
    settling: Any  # the steps before a state may count as the chain's best, so that it can leave its start


class Chain(NamedTuple):
    step: Array
    node: Array
    over: Array
    weights: Array  # [resources, PLACES]: those of the place's node
    least: Array  # the least overload seen, in 4,096ths of a capacity
    best: Array  # [PLACES]: the nodes that gave it


class Place(NamedTuple):
    """One column of a window and its chain."""

    node: Array
    sizes: Array
    over: Array
    weights: Array


def _rounded(values: Array) -> Array:
    """float32 to int32 within +-2**21. A CPU converts one element at a time, but adds and reads bits in vectors."""
    shift = np.float32(1.5 * 2**23)  # from here on, float32 counts in whole numbers
    values = jnp.where(values > 2**21, 2**21, jnp.where(values < -(2**21), -(2**21), values))
    return lax.bitcast_convert_type(values + shift, jnp.int32) - shift.view(np.int32)


def _lowest(keys: Array, allowed: Array, bits: Array) -> tuple[Array, Array]:
    """The place of the lowest allowed key, with ties broken at random, and that key."""
    # With the place in the low bits this is a plain minimum of integers, which a CPU vectorizes.
    salt = (bits % PLACES).astype(jnp.int32)
    packed = jnp.min(jnp.where(allowed, keys, _BARRED) << PLACE_BITS | (lax.iota(jnp.int32, PLACES) ^ salt))
    return (packed & (PLACES - 1)) ^ salt, packed >> PLACE_BITS


def _cost(window: Window, style: Style, resource: int, over: Array) -> Array:
    """The cost of being so far over the capacity in one resource."""
    share = (1 / window.capacity[resource]).astype(jnp.float32)
    return jnp.where(over > 0, over.astype(jnp.float32) * share + style.fee, 0)


def _place(window: Window, chain: Chain, index: Array) -> Place:
    arrays = chain.node, window.sizes, chain.over, chain.weights
    return Place(*(lax.dynamic_slice_in_dim(each, index, 1, -1, allow_negative_indices=False) for each in arrays))


def _best_swap(window: Window, style: Style, chain: Chain, own: Place, bits: Array) -> tuple[Array, Array]:
    """The place whose swap with `own` adds the least weighted overload, and about how much it adds."""
    added, differs = jnp.zeros(PLACES, jnp.float32), jnp.zeros(PLACES, bool)
    for resource in range(len(window.capacity)):
        cost, gained = partial(_cost, window, style, resource), window.sizes[resource] - own.sizes[resource]
        added += own.weights[resource] * (cost(own.over[resource] + gained) - cost(own.over[resource]))
        added += chain.weights[resource] * (cost(chain.over[resource] - gained) - cost(chain.over[resource]))
        differs |= gained != 0
    return _lowest(_rounded(added * 2**16), differs & (chain.node != own.node) & (chain.node >= 0), bits)


def _step(window: Window, style: Style, chain: Chain) -> Chain:
    bits, places = draw(style.seed, chain.step), lax.iota(jnp.int32, PLACES)
    overload = sum(_cost(window, style, resource, over) for resource, over in enumerate(chain.over))
    total = jnp.sum(_rounded(jnp.where(window.is_task, 0, 4096 * overload)), dtype=jnp.int32)
    keep = (total <= chain.least) | ((chain.step <= style.settling) & (chain.least > 0))
    least, best = pick(keep, (total, chain.node), (chain.least, chain.best))

    luck, kind = ((_SALTS * (bits | 1)) >> 10).astype(jnp.int32), bits >> 29
    task, task_key = _lowest(luck, window.is_task & ((overload > 0) | (kind == _ANY_TASK)), bits)
    own = _place(window, chain, task)
    mate, mate_key = _lowest(luck, window.is_task & (chain.node == own.node) & (places != task), bits)
    paired = (kind == _TWO_TASKS) & (mate_key != _BARRED)
    own = own._replace(sizes=own.sizes + jnp.where(paired, _place(window, chain, mate).sizes, 0))

    partner, added = _best_swap(window, style, chain, own, bits >> 8)
    other, moves = _place(window, chain, partner), (added <= 0) & (task_key != _BARRED)
    node = jnp.where(moves & (places == partner) & window.is_task, own.node, chain.node)
    node = jnp.where(moves & ((places == task) | (paired & (places == mate))), other.node, node)
    at_home, away = (node == own.node)[None], (node == other.node)[None]
    gained = jnp.where(moves, other.sizes - own.sizes, 0)
    over = jnp.where(at_home, own.over + gained, jnp.where(away, other.over - gained, chain.over))
    weights = jnp.where(at_home, own.weights, jnp.where(away, other.weights, chain.weights))
    # A swap that gains nothing raises the weights too, or two overloaded nodes could trade tasks for ever.
    raised = weights + style.fading * (1 - weights) + jnp.where(at_home & (over > 0), style.rise, 0)
    return Chain(chain.step + 1, node, over, jnp.where(added >= 0, raised, weights), least, best)


def relieve(window: Window, style: Style, steps: Array) -> tuple[Array, Array, Array]:
    """Search for `steps` steps, or until no overload is left. Returns the least overload, its nodes and the steps."""
    weights = jnp.ones(window.over.shape, jnp.float32)
    start = Chain(jnp.int32(0), window.node, window.over, weights, jnp.int32(2**30), window.node)
    end = lax.while_loop(lambda chain: (chain.step < steps) & (chain.least > 0), partial(_step, window, style), start)
    return end.least, end.best, end.step


@jax.jit
def relieve_windows(windows: Window, styles: Style, steps: Array) -> tuple[Array, Array, Array]:
    return kernel(relieve, (0, 0, None), lanes=1)(windows, styles, steps)
