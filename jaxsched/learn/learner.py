"""What a learner is: two pure functions over a named state. `driver.train` runs any of them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, dataclass_transform

import jax
import numpy as np
from flax import struct
from jaxtyping import Array

Metrics = dict[str, Array]


def static() -> Any:
    """Marks a field of a learner that compiled code depends on, such as a size. It must be hashable."""
    return struct.field(pytree_node=False)


@dataclass_transform(field_specifiers=(static,))
class Learner(struct.PyTreeNode):
    """A learning algorithm, written for one member of a run: one seed, at one point of a grid.

    A subclass is a frozen dataclass. Its fields are what all members share: arrays, which are traced and are put on the
    device once, and those marked `static()`.
    """

    def init(self, start: Any) -> Any:
        """The first state, a named tuple of arrays, from the member's part of `Cohort.starts`."""
        raise NotImplementedError

    def update(self, state: Any, step: Array, batch: Any) -> tuple[Any, Metrics]:
        """The state after update number `step`, from 0, and what to log. `batch` comes from `Cohort.batches`.

        The log holds a scalar's mean over each chunk, and any other array for every update.
        """
        raise NotImplementedError

    def weights(self, state: Any) -> Any:
        """The part of the state that is the result of training."""
        raise NotImplementedError

    @jax.jit
    def all_weights(self, states: Any) -> Any:
        return jax.vmap(self.weights)(states)


def map_members(function: Callable[..., Any], *arguments: Any) -> Any:
    """`jax.vmap`, except that a single member is not batched, so that its branches stay branches."""
    if len(jax.tree.leaves(arguments)[0]) > 1:
        return jax.vmap(function)(*arguments)
    return jax.tree.map(lambda leaf: leaf[None], function(*take(arguments, 0)))


@jax.jit
def run_updates(learner: Learner, states: Any, steps: Any, batches: Any) -> tuple[Any, Metrics]:
    """The updates `steps` of each member, and what they log. `steps` has no axis for the members."""

    def run(state: Any, batches: Any) -> tuple[Any, Metrics]:
        state, metrics = jax.lax.scan(lambda state, inputs: learner.update(state, *inputs), state, (steps, batches))
        return state, {name: values.mean() if values.ndim == 1 else values for name, values in metrics.items()}

    return map_members(run, states, batches)  # type: ignore[no-any-return]


class Cohort(NamedTuple):
    """Members that share a learner, and the data that the host hands them. `rows` is a range of the members.

    The data must depend only on the member and the step: then a resumed run ends exactly as an unbroken one.
    """

    learner: Learner
    members: int
    updates: int
    chunk: int  # updates in one compiled loop, after which the driver logs and may save
    starts: Callable[[range], Any]  # rows -> arrays [rows, ...]
    batches: Callable[[range, range], Any]  # rows, steps -> arrays [rows, steps, ...]
    evaluate: Callable[[Any, range], dict[str, Any]] | None = None  # weights [rows, ...], steps -> more to log, [rows]
    member_bytes: int = 2**26  # roughly what one member needs of an accelerator's memory
    members_per_core: float = 0  # with at most so many members for each core, a CPU is faster than an accelerator
    members_at_once: int = 1  # on a core
    run: Callable[[Any, Any, np.ndarray, Any], tuple[Any, Any]] = run_updates  # takes a block through one chunk


def stack(trees: Sequence[Any]) -> Any:
    """Pytrees of one structure as a single one, with a new first axis."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def take(tree: Any, rows: Any) -> Any:
    """These entries of the first axis of every array."""
    return jax.tree.map(lambda leaf: leaf[rows], tree)
