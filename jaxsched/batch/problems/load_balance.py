"""The most even loads on identical nodes."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsched.batch.problems.makespan import evenest_loads
from jaxsched.batch.problems.problem import Bound, Pair, Problem, Spread, Tasks
from jaxsched.batch.sequential import Rank


def deviation(instance: Tasks, loads: Any) -> Any:
    """The standard deviation of the loads. They are centred without a division, so whole numbers stay exact."""
    centred = (instance.nodes * loads - loads.sum()) * (np.arange(len(loads)) < instance.nodes)
    variance = (centred**2).sum() / instance.nodes
    return (jnp.sqrt(variance) if isinstance(variance, Array) else variance**0.5) / instance.nodes


class LoadBalance(Problem):
    name = "load-balance"
    minimizes = "the standard deviation of the loads"
    size_range = (1_000, 50_000)

    def objective(self, instance: Tasks, loads: Any) -> Any:
        return deviation(instance, loads)

    def change(self, instance: Tasks, spread: Spread, old: Pair, new: Pair) -> Rank:
        """Half the change in the sum of the squared loads."""
        return ((new[0] - old[0]) * (new[0] - old[1]),)

    def bound(self, instance: Tasks, whole: bool, seconds: float) -> Bound:
        return Bound(evenest_loads(instance.sizes, int(instance.nodes), whole).std(), np.ones(instance.nodes))
