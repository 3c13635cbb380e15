"""A batch problem as a pure environment. A step places one task."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxsched.batch.evaluate import evaluate, loads_of
from jaxsched.batch.float64 import in_float64
from jaxsched.batch.generate import draw_instances
from jaxsched.batch.instance import Instance, in_whole_numbers
from jaxsched.batch.objective import power_of_ten
from jaxsched.batch.stage import with_zero_padding
from jaxsched.errors import InputError
from jaxsched.learn.environments.pure import Info, PureEnv, action_index
from jaxsched.learn.learner import take


class BatchParams(struct.PyTreeNode):
    max_steps_in_episode: int = struct.field(pytree_node=False)  # static; an earlier end counts as a failure
    instances: Instance | None = None  # the batch that episodes are taken from; None where they are drawn anew
    decimals: ArrayLike | None = None  # [instances]: the decimal places of each one's numbers


class BatchState(struct.PyTreeNode):
    time: Array  # the index of the task to place
    instance: Instance
    decimals: Array
    assignment: Array  # [max_tasks]: -1 for a task that is not placed
    loads: Array  # [max_nodes], or [max_nodes, resources]
    objective: Array  # of the tasks placed so far
    action_mask: Array  # [max_nodes]: the nodes that exist and have room for the task


def _sizes_on_nodes(instance: Instance, task: Array) -> Array:
    """What a task would add to each node, in the shape of the loads."""
    size = instance.sizes.at[task].get(mode="fill", fill_value=0)
    return size if instance.unrelated else jnp.broadcast_to(size, (instance.max_nodes, *size.shape))


def _measure(instance: Instance, decimals: Array, assignment: Array, task: Array) -> tuple[Array, Array, Array]:
    """The loads, objective and action mask. It runs in float64 on whole numbers, as the pool does."""
    wide, scale = with_zero_padding(instance.widened()), power_of_ten(decimals)
    sizes, capacity = (jnp.where(decimals > 0, jnp.rint(x * scale), x) for x in (wide.sizes, wide.capacity))
    whole, nodes = replace(wide, sizes=sizes, capacity=capacity), jnp.arange(instance.max_nodes)
    assignment = jnp.where(assignment < 0, instance.max_nodes, assignment)  # past the last node, a task adds no load
    loads, objective = loads_of(whole, assignment), evaluate(whole, assignment).objective
    fits = whole.kind.fits(whole, loads + _sizes_on_nodes(whole, task))
    return loads / scale, objective / whole.kind.objective_scale(scale), fits & (nodes < whole.nodes)


def _state(instance: Instance, decimals: Array, assignment: Array, time: Array) -> BatchState:
    return BatchState(time, instance, decimals, assignment, *in_float64(_measure, instance, decimals, assignment, time))


class PureBatchEnv(PureEnv):
    """A batch problem in gymnax's shape. The action is the node for the next task, in the order of the instance.

    A step's reward is minus the rise in the objective, so an episode's return is minus the objective. A node that
    does not exist or has no room ends the episode, with a return below that of every complete assignment.

    Args:
        instances: A problem's name, for a new random instance in each episode. Or one instance or a batch, from which
            each episode takes one at random.
        options: With a name, the further arguments of `draw_instances`, such as `nodes` and `tasks`.
    """

    def __init__(self, instances: str | Instance, **options: Any) -> None:
        if isinstance(instances, str):
            self._draw: Any = partial(draw_instances, instances, 1, **options)
            batch = jax.eval_shape(self._draw, jax.random.key(0))
            self.default_params = BatchParams(batch.max_tasks)
        elif options:
            raise InputError(f"{', '.join(options)} can be given with a problem's name, but not with instances")
        else:
            with jax.enable_x64(True):
                batch = jax.tree.map(np.asarray, instances.widened())
            batch = batch if batch.batched else batch[None]
            decimals = np.rint(np.log10(in_whole_numbers(batch)[1])).astype(np.int32)
            self.default_params = BatchParams(batch.max_tasks, batch, decimals)
        resources = batch.sizes.shape[-1] if batch.kind.vector else 1
        self.num_actions, self.obs_shape = batch.max_nodes, ((2 * resources + 1) * batch.max_nodes + 2,)

    def _begin(self, batch: Instance, decimals: ArrayLike, row: ArrayLike) -> tuple[Array, BatchState]:
        instance, places = take(jax.tree.map(jnp.asarray, (batch, decimals)), row)
        state = _state(instance, places, jnp.full(instance.max_tasks, -1, jnp.int32), jnp.int32(0))
        return self.get_obs(state), state

    def reset_instance(self, row: ArrayLike, params: Any = None) -> tuple[Array, BatchState]:
        """`reset` to the instance in this row of the batch that the environment was made with."""
        params = params or self.default_params
        if params.instances is None:
            raise InputError("this environment draws new instances; make it with a batch to choose among them")
        return self._begin(params.instances, params.decimals, row)

    def reset_env(self, key: Array, params: BatchParams) -> tuple[Array, BatchState]:
        if params.instances is None:
            return self._begin(self._draw(key), np.zeros(1, np.int32), 0)
        return self.reset_instance(jax.random.randint(key, (), 0, len(params.instances), jnp.int32), params)

    def step_env(
        self, key: Array, state: BatchState, action: ArrayLike, params: BatchParams
    ) -> tuple[Array, BatchState, Array, Array, Info]:
        instance, node = state.instance, action_index(action, self.num_actions)
        valid = (node >= 0) & state.action_mask[node]
        assignment = state.assignment.at[state.time].set(jnp.where(valid, node, -1))
        after = _state(instance, state.decimals, assignment, state.time + 1)
        solved = valid & (after.time == instance.tasks)
        failed = ~valid | (self.is_truncated(after, params) & ~solved)
        earned = state.objective - jnp.where(failed, 1 + instance.kind.worst_objective(instance), after.objective)
        info = {"objective": jnp.where(failed, jnp.inf, after.objective), "solved": solved, "assignment": assignment}
        return self.get_obs(after), after, earned, solved | failed, info

    def get_obs(self, state: BatchState, params: Any = None, key: Array | None = None) -> Array:
        """The observation of a state: loads, the task's sizes, the action mask, and the tasks and work still left."""
        instance, left = state.instance, jnp.arange(state.instance.max_tasks) >= state.time
        work = instance.sizes.reshape(instance.max_tasks, -1).sum(1)
        target = instance.kind.target_load(instance, work.sum() / (instance.nodes if instance.unrelated else 1))
        unit = jnp.where(target > 0, target, 1)[None]
        amounts = [1 - 2 * unit / (x + unit) for x in (state.loads, _sizes_on_nodes(instance, state.time))]
        shares = 1 - state.time / instance.tasks, work.sum(where=left) / jnp.where(work.any(), work.sum(), 1)
        rows = *(x.ravel() for x in amounts), jnp.where(state.action_mask, 1, -1), 2 * jnp.stack(shares) - 1
        return jnp.clip(jnp.concatenate(rows, dtype=jnp.float32), -1, 1)
