"""One decision of a policy as a function of plain named arrays, which is the form that an exported file has."""

from copy import copy
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.engine.precision import NEVER
from jaxsched.dispatch.policies.policy import Observation, Policy
from jaxsched.learn.networks import Chooser
from jaxsched.learn.standalone_memory import SAMPLE_SIZES, first_memory, machine_axes, packed, unpacked

Arrays = dict[str, Any]


class Field(NamedTuple):
    dtype: type
    per_machine: bool
    meaning: str
    largest: float = 1  # of the values in `random_inputs`


ALWAYS = {
    "backlog": Field(np.float32, True, "seconds until the machine has a free slot; 0 or less if it has one", 0.5),
    "execution": Field(np.float32, True, "seconds that this job would run there", 0.5),
    "match": Field(np.bool_, True, "whether the machine's type suits this job best"),
    "slots": Field(np.int32, True, "jobs that the machine runs at once", 3),
    "usable": Field(np.bool_, True, "whether the machine can take this job; no other is ever chosen"),
    "length": Field(np.float32, False, "the job's seconds on a matching machine of speed 1", 0.5),
    "deadline": Field(np.float32, False, "seconds from now; infinity for none"),
    "gap": Field(np.float32, False, "seconds since the last job arrived", 0.1),
}
IF_READ = {
    "type": Field(np.int32, False, "the index of the job's type"),
    "speed": Field(np.float32, True, "the machine's speed", 2),
    "idle_watts": Field(np.float32, True, "the machine's power when idle", 100),
    "busy_watts": Field(np.float32, True, "its power when all its slots are busy", 300),
    "unfinished": Field(np.int32, True, "jobs running or waiting", 8),
    "finished": Field(np.int32, True, "jobs that finished since the last call", 2),
    "mean_response": Field(np.float32, True, "seconds, of those jobs; 0 if none"),
    "peak_response": Field(np.float32, True, "seconds, of those jobs; 0 if none"),
}
TOKENS = {
    "input_tokens": Field(np.int32, False, "of this request's prompt", 2000),
    "running": Field(np.int32, True, "sequences in the replica's batch", 8),
    "kv_used": Field(np.int32, True, "tokens of KV cache that they hold", 10_000),
    "kv_tokens": Field(np.int32, True, "the size of that cache", 20_000),
    "prefill_tokens": Field(np.int32, True, "tokens still to prefill there, in the queue and in the batch", 5000),
    "cached_tokens": Field(np.int32, True, "tokens of this prompt in the replica's prefix cache", 100),
}
FIELDS = ALWAYS | IF_READ | TOKENS


class Standalone:
    """A policy for `machines`, which may be symbolic. With `tokens` it is shown what a router of an LLM fleet is."""

    def __init__(self, policy: Policy, machines: Any, tokens: bool) -> None:
        self.policy, self.machines = policy, machines
        self.fields = FIELDS if tokens else ALWAYS | IF_READ
        first = policy.init(policy.params, machines if isinstance(machines, int) else SAMPLE_SIZES[0])
        self.starts_at_zero = not any(np.any(leaf) for leaf in jax.tree.leaves(first))
        self.axes = machine_axes(jax.tree.leaves(self._traced(self._first_memory)), machines)

    def sized(self, machines: int) -> Self:
        """For one size of fleet, with the memory laid out as it is here."""
        other = copy(self)
        other.machines = machines
        return other

    def _traced(self, function: Any) -> Any:
        """The shapes of what `function()` gives. An argument must bring a symbolic size into scope."""
        return jax.eval_shape(lambda _: function(), jax.ShapeDtypeStruct((self.machines,), np.float32))

    def _first_memory(self) -> tuple[Any, Any]:
        """A file's memory starts as zeros. If the policy's does not, a flag is added that is 0 on the first call."""
        return first_memory(self.policy, self.machines), None if self.starts_at_zero else jnp.float32(1)

    def input_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        memory = self._traced(lambda: packed(jax.tree.leaves(self._first_memory()), self.axes, self.machines))
        row = (self.machines,)
        shapes = {name: (row if field.per_machine else (), field.dtype) for name, field in self.fields.items()}
        return {name: jax.ShapeDtypeStruct(*shape) for name, shape in shapes.items()} | memory  # type: ignore[no-any-return]

    def _observation(self, inputs: Arrays) -> Observation:
        """As the simulator shows it, where an unusable machine has no slots, no speed and an endless backlog."""
        seen = {name: inputs.get(name) for name in FIELDS}
        usable = inputs["usable"] & (inputs["slots"] > 0)
        seen |= {name: jnp.where(usable, inputs[name], 0) for name in ("slots", "speed")}
        seen |= {"usable": usable, "match": inputs["match"] & usable}
        seen["backlog"] = jnp.where(usable, inputs["backlog"], NEVER)
        index = jnp.arange(self.machines, dtype=jnp.int32)
        return Observation(**seen, machines=jnp.asarray(self.machines, jnp.int32), tiebreak=index)  # type: ignore[arg-type]

    def decide(self, inputs: Arrays, key: Array) -> Arrays:
        policy, seen, first = self.policy, self._observation(inputs), self._first_memory()
        like, layout = jax.tree.flatten(first)
        memory, begun = jax.tree.unflatten(layout, unpacked(inputs, like, self.axes))
        if begun is not None:
            memory = jax.tree.map(lambda later, start: jnp.where(begun > 0, later, start), memory, first[0])
        params, outputs = jax.tree.map(jnp.asarray, policy.params), {}
        if isinstance(policy.act, Chooser):
            memory, machine, outputs["cost"] = policy.act.with_costs(params, memory, seen)
        else:
            memory, machine = policy.act(params, memory, seen, key)
        allowed = (seen.usable & (seen.tiebreak == machine)).any()
        otherwise = jnp.where(seen.usable.any(), seen.lowest(seen.wait), -1)
        later = packed([jnp.asarray(leaf) for leaf in jax.tree.leaves((memory, first[1]))], self.axes, self.machines)
        chosen = {"machine": jnp.where(allowed, machine, otherwise).astype(jnp.int32)}
        return chosen | outputs | {f"next_{name}": array for name, array in later.items()}

    def random_inputs(self, count: int) -> Arrays:
        """`count` observations on a first axis, with idle and unusable machines, and jobs with no deadline."""
        random = np.random.default_rng(0)
        inputs: Arrays = {}
        for name, field in self.fields.items():
            draws = random.random((count, self.machines) if field.per_machine else count)
            values = draws > 0.25 if field.dtype is np.bool_ else draws * (field.largest + (field.dtype is np.int32))
            inputs[name] = values.astype(field.dtype)
        inputs["backlog"] -= np.float32(0.15)
        inputs["deadline"][9::10] = np.inf
        return inputs
