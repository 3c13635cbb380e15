"""One decision of a policy, with its features and their scaling, as an ONNX file."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxsched.api.policies import PolicyLike, load_policies, load_trained
from jaxsched.dispatch.model.checks import MAX_MACHINES, check_number
from jaxsched.dispatch.policies.policy import Policy
from jaxsched.dispatch.policies.queue import QueuePolicy
from jaxsched.errors import InputError, needs_extra
from jaxsched.learn.standalone import ALWAYS, FIELDS, TOKENS, Standalone
from jaxsched.runtime.files import replacing

CHECKED_DECISIONS, CHECKED_SIZES = 200, (3, 10)
NEAR_TIES = 0.01  # the share of decisions in which other rounding may pick another machine
OUTPUTS = {"machine": "the choice, from 0; -1 if no machine is usable", "cost": "the choice has the lowest usable one"}


def _standalone(policy: Policy, machines: int | None, tokens: bool) -> Standalone:
    return Standalone(policy, machines or jax.export.symbolic_shape("machines")[0], tokens)


def _model(policy: Policy, machines: int | None, tokens: bool) -> Any:
    from jaxsched.formats.onnx_graph import to_model

    standalone = _standalone(policy, machines, tokens)
    inputs = standalone.input_shapes()
    outputs: list[str] = []

    def decide(*arrays: Any) -> list[Any]:
        results = standalone.decide(dict(zip(inputs, arrays[:-1], strict=True)), arrays[-1])
        outputs.extend(results)
        return list(results.values())

    traced = jax.make_jaxpr(decide)(*inputs.values(), jax.random.key(0))
    kept = [name for name in inputs if name in ALWAYS or name not in FIELDS]
    return to_model(traced, [*inputs, "key"], outputs, kept)


def _model_or_cause(policy: Policy, machines: int | None, tokens: bool, advice: str = "") -> Any:
    from jaxsched.formats.onnx_graph import NoOnnxForm

    try:
        return _model(policy, machines, tokens)
    except Exception as error:
        if machines is None:
            # This raises any cause that a fixed size would not mend.
            _model_or_cause(policy, CHECKED_SIZES[-1], tokens, " If it serves one size of fleet, pass --machines.")
            raise InputError(f"{policy.name} cannot be written for any number of machines; pass --machines") from error
        if not isinstance(error, NoOnnxForm):
            cause = str(error).partition("\n")[0]
            advice = advice if "shapes" in cause else ""
            raise InputError(f"{policy.name} cannot be compiled: {type(error).__name__}: {cause}{advice}") from error
        what = "draws random numbers" if str(error).startswith("random") else f"uses JAX's `{error}`"
        raise InputError(f"{policy.name} {what}, for which there is no ONNX form here") from error


def _reads_tokens(policy: Policy, machines: int | None) -> bool:
    """Whether the policy needs an LLM fleet's inputs. One that uses them only where they exist is refused."""
    if not any(one.name in TOKENS for one in _model_or_cause(policy, machines, True).graph.input):
        return False
    try:
        _model_or_cause(policy, machines, False)
    except InputError:
        return True
    raise InputError(f"{policy.name} reads tokens on an LLM fleet and not on others; pass --tokens or --no-tokens")


def _check(model: Any, standalone: Standalone) -> None:
    """Refuse a file that, run by ONNX Runtime, does not decide as the policy does."""
    with needs_extra("onnx"):
        import onnxruntime

    policy = standalone.policy
    observations, decide = standalone.random_inputs(CHECKED_DECISIONS), jax.jit(standalone.decide)
    memory = {name: np.zeros(x.shape, x.dtype) for name, x in standalone.input_shapes().items() if name not in FIELDS}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors have no base class of their own
        raise InputError(f"ONNX Runtime cannot run {policy.name}, so no file was written: {error}") from error
    names, key, differing = [one.name for one in session.get_outputs()], jax.random.key(0), 0
    for row in range(CHECKED_DECISIONS):
        inputs = {name: values[row, ...] for name, values in observations.items()} | memory
        expected = jax.device_get(decide(inputs, key))
        found = session.run(names, {one.name: inputs[one.name] for one in session.get_inputs()})
        pairs = zip(found, (expected[name] for name in names), strict=True)
        same = (np.shape(a) == np.shape(b) and np.allclose(a, b, 1e-3, 1e-4, equal_nan=True) for a, b in pairs)
        differing += found[0] != expected["machine"] or not all(same)
        memory = {name: expected[f"next_{name}"] for name in memory}
    if differing > NEAR_TIES * CHECKED_DECISIONS:
        raise InputError(
            f"under ONNX Runtime, the file for {policy.name} differs from it in {differing} of {CHECKED_DECISIONS} "
            "random decisions, so it was not written"
        )


def _doc_string(model: Any) -> str:
    meanings = {name: field.meaning for name, field in FIELDS.items()} | OUTPUTS
    inputs = [f"{x.name}: {meanings.get(x.name, f'zeros at first, then next_{x.name}')}" for x in model.graph.input]
    outputs = [f"{x.name}: {meanings.get(x.name, 'for the next call')}" for x in model.graph.output]
    return "\n".join(["Inputs", *inputs, "Outputs", *outputs])


def export_onnx(
    policy: PolicyLike,
    path: str | Path,
    *,
    index: int = 0,
    machines: int | None = None,
    tokens: bool | None = None,
    overwrite: bool = False,
) -> Policy:
    """Write one decision of a policy as ONNX, after checking it with ONNX Runtime; and return that policy.

    Of a run it takes the first policy, or the one at `index`. The file's doc string lists its inputs and outputs. It
    serves any number of machines if the policy does, unless `machines` fixes one. `tokens` says whether it is for an
    LLM fleet, where neither the run nor the policy tells. An existing file is replaced only with `overwrite`.
    """
    run, path = load_trained(policy), Path(path)
    policies = load_policies(run or policy)
    if not 0 <= index < len(policies):
        raise InputError(f"--index must be from 0 to {len(policies) - 1}, for the policies of {policies[0].name}")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists; name another file, or pass --overwrite")
    chosen = policies[index]
    if isinstance(chosen, QueuePolicy):
        raise InputError(f"{chosen.name} is a queue policy, and only those that choose a machine can be exported")
    if machines is not None:
        check_number("--machines", machines, chosen.machines or 1, chosen.machines or MAX_MACHINES, whole=True)
    machines = machines or chosen.machines
    tokens = getattr(run, "tokens", None) if tokens is None else tokens
    with jax.enable_x64(False):
        tokens = _reads_tokens(chosen, machines) if tokens is None else tokens
        model = _model_or_cause(chosen, machines, tokens)
        for size in [machines] if machines else CHECKED_SIZES:
            _check(model, _standalone(chosen, machines, tokens).sized(size))
    model.doc_string = _doc_string(model)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as scratch:
        scratch.write_bytes(model.SerializeToString())
    return chosen
