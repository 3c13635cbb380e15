"""A trained policy, with its features and their scaling, as an ONNX file."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.policy import Observation, Policy
from jaxsched.errors import InputError
from jaxsched.formats.policies import PolicyLike, load_policies
from jaxsched.learn.networks import Chooser
from jaxsched.runtime.files import replacing

INPUTS = {
    "backlog": "[machines] seconds until the machine has a free slot; 0 or less if it has one",
    "execution": "[machines] seconds that this job would run there",
    "match": "[machines] whether the machine's type suits this job best",
    "slots": "[machines] jobs that the machine runs at once",
    "length": "[] the job's seconds on a matching machine of speed 1",
    "deadline": "[] seconds from now; infinity for none",
    "gap": "[] seconds since the last job arrived",
    "memory": "[4] zeros at first, then the last call's next_memory",
    "machine_memory": "[machines] zeros at first, then the last call's next_machine_memory",
}
OUTPUTS = {
    "machine": "[] the choice, from 0",
    "cost": "[machines] the choice has the lowest",
    "next_memory": "[4]",
    "next_machine_memory": "[machines]",
}


def _one_seed(policy: PolicyLike, index: int) -> Policy:
    policies = load_policies(policy)
    if not isinstance(policies[0].act, Chooser):
        raise InputError(f"{policies[0].name} is not a trained network; export a run folder, or scorer")
    if not 0 <= index < len(policies):
        raise InputError(f"--index must be from 0 to {len(policies) - 1}, for the policies of {policies[0].name}")
    return policies[index]


def export_onnx(policy: PolicyLike, path: str | Path, *, index: int = 0, overwrite: bool = False) -> Policy:
    """Write one decision of a run's first policy, or the one at `index`, as ONNX; and return that policy.

    The file's doc string lists its inputs and outputs. A scorer's serves any number of machines.
    """
    from jaxsched.formats.onnx_graph import to_model

    chosen, path = _one_seed(policy, index), Path(path)
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists; name another file, or pass --overwrite")
    chooser: Any = chosen.act
    layout = jax.tree.structure(chosen.init(chosen.params, 1))

    def decide(backlog: Array, execution: Array, match: Array, slots: Array, *rest: Array) -> tuple[Array, ...]:
        length, deadline, gap, *remembered = rest
        unused, count = jnp.zeros_like(slots), jnp.asarray(backlog.shape[0])
        seen = Observation(length, deadline, count, gap, count, backlog, execution, match, unused, slots, unused)
        memory = jax.tree.unflatten(layout, [*remembered[0], remembered[1]] if remembered else [])
        memory, cost = chooser.costs(chosen.params, *jax.tree.map(lambda leaf: leaf[..., None], (memory, seen)))
        cost, *leaves = (leaf[..., 0] for leaf in (cost, *jax.tree.leaves(memory)))
        return cost.argmin(), cost, *((jnp.stack(leaves[:-1]), leaves[-1]) if leaves else ())

    each = jax.export.symbolic_shape("machines") if chosen.machines is None else (chosen.machines,)
    shapes = [(each, np.float32), (each, np.float32), (each, bool), (each, np.int32), *[((), np.float32)] * 3]
    shapes += [((layout.num_leaves - 1,), np.float32), (each, np.float32)] if layout.num_leaves else []
    traced = jax.make_jaxpr(decide)(*(jax.ShapeDtypeStruct(*shape) for shape in shapes))
    inputs, outputs = list(INPUTS)[: len(shapes)], list(OUTPUTS)[: len(traced.out_avals)]
    model = to_model(traced, inputs, outputs, "backlog")
    lines = [f"{name}: {(INPUTS | OUTPUTS)[name]}" for name in (*inputs, *outputs)]
    model.doc_string = "\n".join(["Inputs", *lines[: len(inputs)], "Outputs", *lines[len(inputs) :]])
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as scratch:
        scratch.write_bytes(model.SerializeToString())
    return chosen
