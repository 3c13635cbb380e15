"""From a jaxpr to a block of steps: calls are inlined, and a `scan` becomes a `while`."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jaxsched.runtime.kernels.program import Block, Step, Unsupported, Var
from jaxsched.runtime.kernels.rewrites import rewritten

CALLS = {"jit", "closed_call", "call", "custom_jvp_call", "custom_vjp_call", "remat2", "custom_vmap_call"}
IDENTITIES = {"copy", "stop_gradient", "optimization_barrier", "name", "device_put", "random_clone"}


def variable(aval: Any) -> Var:
    """A Threefry key is held as one 64-bit word, so that primitives that only move elements need not know of keys."""
    name = str(aval.dtype)
    if name == "key<fry>":
        name = "uint64"
    if name not in ("bool", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))):
        raise Unsupported(f"the type {name}")
    return Var(tuple(aval.shape), np.dtype(name))


def _constant(value: Any, aval: Any) -> Var:
    var = variable(aval)
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            value = np.ascontiguousarray(jax.random.key_data(value)).view(np.uint64)
    var.constant = np.asarray(value).astype(var.dtype).reshape(var.shape)
    return var


def _index(value: int) -> Var:
    return Var((), np.dtype(np.int32), np.asarray(value, np.int32))


class Steps(list[Step]):
    """The steps of a block, as it is being written."""

    def add(self, name: str, inputs: Sequence[Var], shape: tuple[int, ...], dtype: Any, **params: Any) -> Var:
        self.append(Step(name, list(inputs), [Var(shape, np.dtype(dtype))], params))
        return self[-1].outputs[0]

    def call(self, jaxpr: Any, inputs: Sequence[Var]) -> list[Var]:
        """Inline a jaxpr that may bring constants of its own."""
        values, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        constants = [_constant(value, var.aval) for value, var in zip(values, jaxpr.constvars, strict=True)]
        return self.inline(jaxpr, [*constants, *inputs])

    def inline(self, jaxpr: Any, inputs: Sequence[Var]) -> list[Var]:
        names = dict(zip((*jaxpr.constvars, *jaxpr.invars), inputs, strict=True))

        def read(atom: Any) -> Var:
            return _constant(atom.val, atom.aval) if isinstance(atom, Literal) else names[atom]

        for equation in jaxpr.eqns:
            if equation.effects:
                raise Unsupported(f"the side effect of {equation.primitive.name}")
            names.update(zip(equation.outvars, self._equation(equation, [*map(read, equation.invars)]), strict=True))
        return [*map(read, jaxpr.outvars)]

    def _equation(self, equation: Any, inputs: list[Var]) -> list[Var]:
        name, params = equation.primitive.name, equation.params
        if name in CALLS:
            return self.call(next(params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in params), inputs)
        if name in IDENTITIES or (name == "convert_element_type" and inputs[0].dtype == params["new_dtype"]):
            return inputs
        outputs = [variable(var.aval) for var in equation.outvars]
        if (replacement := rewritten(equation)) is not None:
            results = self.call(replacement, inputs)
            if [(var.shape, var.dtype) for var in results] != [(var.shape, var.dtype) for var in outputs]:
                raise Unsupported(f"this form of {name}")
            return results
        step = Step(name, inputs, outputs, params, origin=equation.source_info)
        control: dict[str, Any] = {"cond": self._cond, "while": self._while, "scan": self._scan}
        if name in control:
            return control[name](step, **params)
        self.append(step)
        return outputs

    def _cond(self, step: Step, branches: Sequence[Any], **_: Any) -> list[Var]:
        step.inputs, operands = step.inputs[:1], step.inputs[1:]
        step.blocks = [_block(branch, operands) for branch in branches]
        self.append(step)
        results = zip(step.outputs, *(block.outputs for block in step.blocks), strict=True)
        return [first if others and all(one is first for one in others) else out for out, first, *others in results]

    def _while(self, step: Step, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, **_: Any) -> list[Var]:
        constants = len(step.inputs) - len(step.outputs)
        fixed, step.inputs = step.inputs[:constants], step.inputs[constants:]
        step.carried = [var.like() for var in step.outputs]
        step.blocks = [
            _block(cond_jaxpr, fixed[:cond_nconsts] + step.carried),
            _block(body_jaxpr, fixed[cond_nconsts:] + step.carried),
        ]
        return self._loop(step)

    def _scan(self, step: Step, jaxpr: Any, length: int, reverse: bool, **_: Any) -> list[Var]:
        # The arrays that are scanned or stacked come last, and have one axis more than the body sees.
        scanned = [var for var, aval in zip(step.inputs, jaxpr.in_avals, strict=True) if len(var.shape) > aval.ndim]
        stacked = [var for var, aval in zip(step.outputs, jaxpr.out_avals, strict=True) if len(var.shape) > aval.ndim]
        carries, others = len(step.outputs) - len(stacked), step.inputs[: len(step.inputs) - len(scanned)]
        fixed, first = others[: len(others) - carries], others[len(others) - carries :]
        zeros = [Var((), var.dtype, np.zeros((), var.dtype)) for var in stacked]
        for zero, var in zip(zeros, stacked, strict=True):
            first.append(self.add("broadcast_in_dim", [zero], var.shape, var.dtype, broadcast_dimensions=()))
        step.name, step.inputs = "while", [*first, _index(0)]
        step.outputs.append(Var((), np.dtype(np.int32)))
        *state, count = step.carried = [var.like() for var in step.outputs]

        test, body, rows = Steps(), Steps(), []
        at = body.add("sub", [_index(length - 1), count], (), np.int32) if reverse else count
        corner = lambda var: [at, *(_index(0) for _ in var.shape[1:])]  # noqa: E731
        for var in scanned:
            row = body.add("dynamic_slice", [var, *corner(var)], (1, *var.shape[1:]), var.dtype)
            rows.append(body.add("squeeze", [row], var.shape[1:], var.dtype))
        results = body.call(jaxpr, fixed + state[:carries] + rows)
        for place, var in enumerate(state[carries:], carries):
            row = body.add("reshape", [results[place]], (1, *var.shape[1:]), var.dtype)
            results[place] = body.add("dynamic_update_slice", [var, row, *corner(var)], var.shape, var.dtype)
        step.blocks = [
            Block(test, [test.add("lt", [count, _index(length)], (), bool)]),
            Block(body, [*results, body.add("add", [count, _index(1)], (), np.int32)]),
        ]
        return self._loop(step)[:-1]

    def _loop(self, step: Step) -> list[Var]:
        """What the body hands on unchanged is not carried, so that it stays the same for all streams if it was."""
        results = list(step.outputs)
        for place in reversed(range(len(results))):
            if step.blocks[1].outputs[place] is step.carried[place]:
                results[place] = step.inputs.pop(place)
                self.append(Step("copy", [results[place]], [step.carried.pop(place)]))
                del step.outputs[place], step.blocks[1].outputs[place]
        self.append(step)
        return results


def _block(jaxpr: Any, inputs: Sequence[Var]) -> Block:
    steps = Steps()
    return Block(steps, steps.call(jaxpr, inputs))
