"""What a network for dispatch is, whether ours or the user's, and how a trained one becomes a policy."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsched.dispatch.policies.policy import Observation, Policy
from jaxsched.errors import InputError
from jaxsched.learn.fingerprint import fingerprint

# With its default precision, TF32, a GPU would make other choices than a CPU.
matmul = partial(jnp.matmul, precision="highest")
Dense = partial(nn.Dense, precision="highest")

Table = Float[Array, "machines features"]
ZEROS = nn.initializers.constant(0, jnp.float32)


def first_weights(network: nn.Module, key: Array, *input_shape: int) -> Any:
    return network.init(key, jnp.ones(input_shape, jnp.float32))["params"]


def fleet_layer(module: nn.Module, of_machines: Table, of_fleet: Array, width: int) -> Array:
    """A hidden layer of `module` for each machine, on its own features and those that the whole fleet shares."""
    spread = nn.initializers.normal(0.3, jnp.float32)
    machine = module.param("machine", spread, (of_machines.shape[1], width))
    fleet = module.param("fleet", spread, (len(of_fleet), width))
    bias = module.param("bias", ZEROS, (width,))
    return nn.relu(matmul(of_machines, machine) + (bias + matmul(of_fleet, fleet))[None])


def rate(network: nn.Module, weights: Any, inputs: Array) -> tuple[Array, Any]:
    """The network's score for each machine, and its value of the state, which is None if it gives none."""
    outputs: Any = network.apply({"params": weights}, inputs)
    scores, value = outputs if isinstance(outputs, tuple) else (outputs, None)
    return scores.astype(jnp.float32), None if value is None else value.astype(jnp.float32)


def count_weights(weights: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(weights))


def hashable(network: nn.Module) -> nn.Module:
    """The user's network with tuples for its lists, since compiled code is looked up by it."""
    if not isinstance(network, nn.Module):
        raise InputError(f"a network is an instance of a flax.linen.Module, such as Net(), not {network!r}")
    values = {field.name: getattr(network, field.name) for field in fields(network)}
    network = network.clone(**{name: tuple(value) for name, value in values.items() if isinstance(value, list)})  # type: ignore[arg-type]
    try:
        hash(network)
    except TypeError as error:
        raise InputError(f"{type(network).__name__}'s fields must be hashable, such as numbers or tuples") from error
    return network


def _shapes(network: nn.Module, machines: int, features: int) -> tuple[Any, Any]:
    """The shapes of the network's outputs and of its variables."""
    inputs = np.ones((machines, features), np.float32)
    return jax.eval_shape(network.init_with_output, jax.random.key(0), inputs)  # type: ignore[no-any-return]


def check_network(network: nn.Module, machines: int, features: int, needs_value: bool) -> None:
    """Refuse a network of the user's that does not map a table of features to a score for each machine."""
    name, given = type(network).__name__, f"a table of {machines} machines x {features} features"
    try:
        outputs, variables = _shapes(network, machines, features)
    except Exception as error:
        raise InputError(f"{name} failed on {given}: {type(error).__name__}: {error}") from error
    if set(variables) != {"params"}:
        raise InputError(f"{name} must have the collection 'params' and no other, not {sorted(variables)}")
    shapes = jax.tree.map(lambda leaf: list(leaf.shape), outputs)
    if shapes != ([machines], []) and (needs_value or shapes != [machines]):
        wanted = f"a score for each machine, of shape [{machines}]"
        wanted = f"a pair: {wanted}, and the state's value, of shape []" if needs_value else wanted
        raise InputError(f"from {given}, {name} must return {wanted}; it gave {shapes}")


def network_fingerprint(network: nn.Module, machines: int, features: int) -> list[float]:
    weights = _shapes(network, machines, features)[1]["params"]
    return fingerprint(lambda weights, table: rate(network, weights, table)[0], weights, (machines, features))


def fixed_size(network: nn.Module, machines: int, features: int) -> int | None:
    """`machines` if the network's weights or outputs fit no other number of machines, and else None."""
    try:
        (_, weights), (outputs, other_weights) = (
            _shapes(network, count, features) for count in (machines, machines + 1)
        )
    except Exception:
        return machines
    return None if weights == other_weights and jax.tree.leaves(outputs)[0].size == machines + 1 else machines


@dataclass(frozen=True)
class Chooser:
    """The `act` of a trained policy, which also tells its costs.

    `decide(*settings, params, memory, observation)` gives (memory, machine, costs). Choosers with equal fields are
    equal, so all the seeds of a run share compiled code.
    """

    decide: Callable[..., tuple[Any, Array, Array]]
    settings: tuple[Any, ...]

    def with_costs(self, params: Any, memory: Any, observation: Observation) -> tuple[Any, Array, Array]:
        return self.decide(*self.settings, *jax.tree.map(jnp.asarray, (params, memory, observation)))

    def __call__(self, params: Any, memory: Any, observation: Observation, key: Array) -> tuple[Any, Array]:
        return self.with_costs(params, memory, observation)[:2]


def vector_policy(act: Chooser, weights: Any, encoding: str, machines: int) -> Policy:
    """The policy of a network that reads one encoded vector, and so serves one size of fleet."""
    blind = encoding == "balancer"
    sees = "counts, weights, any LLM metrics" if blind else "backlogs, lengths, deadlines"
    return Policy(act, params=weights, sees=sees, machines=machines, tracks_jobs=blind, real_balancer=blind)
