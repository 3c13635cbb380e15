"""A traced JAX function as an ONNX graph, so that an exported policy is the very code that was trained.

One dimension may be symbolic, so that a file serves any number of machines. jax2onnx cannot trace the scorer with such
a dimension, which is why this module exists.
"""

from collections.abc import Sequence
from itertools import pairwise
from string import ascii_lowercase
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from jax.lax import GatherScatterMode, RoundingMethod

from jaxsched.errors import needs_extra

with needs_extra("onnx"):
    import onnx
    from onnx import helper, numpy_helper

OPSET, IR_VERSION = 18, 8
LACKING = "lacking:"  # begins the operator of a node with no ONNX form, which matters only if an output depends on it
PLAIN = {
    "add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "neg": "Neg", "abs": "Abs", "min": "Min", "max": "Max",
    "eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual", "sign": "Sign",
    "exp": "Exp", "log": "Log", "sqrt": "Sqrt", "pow": "Pow", "tanh": "Tanh", "logistic": "Sigmoid", "erf": "Erf",
    "sin": "Sin", "cos": "Cos", "floor": "Floor", "ceil": "Ceil",
    "copy": "Identity", "stop_gradient": "Identity",
}  # fmt: skip
LOGICAL = {"and": "And", "or": "Or", "xor": "Xor", "not": "Not"}
REDUCTIONS = {f"reduce_{kind}": f"Reduce{kind.title()}" for kind in ("sum", "prod", "min", "max")}
MOST_UNROLLED = 256  # steps of a loop
CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2")


class NoOnnxForm(Exception):
    """Its text is the name of the JAX operation."""


def _onnx_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    shape = [size if isinstance(size, int) else str(size) for size in value.shape]
    return helper.make_tensor_value_info(name, _onnx_type(value.dtype), shape)


def _einsum(left: int, right: int, numbers: Any) -> str:
    """The equation of a `dot_general` of arrays with these ranks."""
    (left_summed, right_summed), (left_batch, right_batch) = numbers
    first, second = list(ascii_lowercase[:left]), list(ascii_lowercase[left : left + right])
    for one, other in zip((*left_summed, *left_batch), (*right_summed, *right_batch), strict=True):
        second[other] = first[one]
    kept = [first[axis] for axis in left_batch] + [x for x in first + second if (x in first) != (x in second)]
    return f"{''.join(first)},{''.join(second)}->{''.join(kept)}"


def _writes_one_row(scatter: Any) -> bool:
    whole, index, update = (atom.aval.shape for atom in scatter.invars)
    numbers = scatter.params["dimension_numbers"]
    on_first_axis = numbers.scatter_dims_to_operand_dims == numbers.inserted_window_dims == (0,)
    return bool(on_first_axis and index == (1,) and update == whole[1:])


class Graph:
    def __init__(self, vector: str, dimension: Any) -> None:
        """`vector` names an input whose length is the symbolic `dimension`."""
        self.nodes: list[onnx.NodeProto] = []
        self.dimension, self.length = dimension, self.add("Shape", vector)

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(value, dtype)))

    def cast(self, value: str, dtype: Any) -> str:
        return self.add("Cast", value, to=_onnx_type(dtype))

    def shape(self, sizes: Sequence[Any]) -> str:
        if all(isinstance(size, int | np.integer) for size in sizes):
            return self.constant(sizes)
        return self.add("Concat", *map(self._size, sizes), axis=0)

    def _size(self, size: Any) -> str:
        if isinstance(size, int | np.integer):
            return self.constant([size])
        return self.length if size == self.dimension else self.add(f"{LACKING}an array of {size} numbers")

    def where(self, flag: str, new: str, old: str, dtype: Any) -> str:
        if dtype == np.bool_:  # ONNX Runtime's Where takes no booleans
            return self.add("Or", self.add("And", flag, new), self.add("And", self.add("Not", flag), old))
        return self.add("Where", flag, new, old)

    def stacked(self, arrays: Sequence[str], axis: int) -> str:
        return self.add("Concat", *(self.add("Unsqueeze", one, self.constant([axis])) for one in arrays), axis=axis)

    def iota(self, shape: Sequence[Any], axis: int, dtype: Any) -> str:
        size = self.add("Squeeze", self._size(shape[axis]))
        column = self.add("Range", self.constant(0), size, self.constant(1))
        column = self.add("Reshape", column, self.constant([-1, *[1] * (len(shape) - 1 - axis)]))
        return self.cast(self.add("Expand", column, self.shape(shape)), dtype)

    def clamped(self, indices: str, last: str) -> str:
        return self.add("Min", self.add("Max", self.cast(indices, np.int64), self.constant(0)), last)

    def window(self, array: str, shape: Sequence[Any], starts: str, sizes: Sequence[Any], axes: Sequence[int]) -> str:
        """A slice that begins at `starts` on these `axes`, moved if need be to lie within the array, as JAX's is."""
        lengths, limits = (self.shape([each[axis] for axis in axes]) for each in (sizes, shape))
        starts = self.clamped(starts, self.add("Sub", limits, lengths))
        return self.add("Slice", array, starts, self.add("Add", starts, lengths), self.constant(axes))

    def top(self, array: str, count: Any, axis: int, largest: bool) -> str:
        """The indices of the `count` largest or smallest entries, in order. Of equal ones the first comes first."""
        indices = self.add("TopK", array, self._size(count), axis=axis, largest=int(largest))
        self.nodes[-1].output.insert(0, f"{indices}_values")
        return indices

    def inline(self, function: Any, inputs: Sequence[str]) -> list[str]:
        jaxpr: Any = getattr(function, "jaxpr", function)
        constants = getattr(function, "consts", ())
        names = dict(zip(jaxpr.invars, inputs, strict=True))
        names |= {v: self.constant(c, v.aval.dtype) for v, c in zip(jaxpr.constvars, constants, strict=True)}

        def name(atom: Any) -> str:
            dtype = atom.aval.dtype
            return self.constant(atom.val, dtype) if isinstance(atom, Literal) else names[atom]

        for equation in jaxpr.eqns:
            operands = [name(atom) for atom in equation.invars]
            steps = self._arithmetic, self._reduction, self._order, self._layout, self._indexing, self._control
            results = next(filter(None, (step(equation, operands) for step in steps)), None)
            results = results or [self.add(LACKING + equation.primitive.name, *operands) for _ in equation.outvars]
            names |= dict(zip(equation.outvars, [results] if isinstance(results, str) else results, strict=True))
        return [name(atom) for atom in jaxpr.outvars]

    # Each of the methods below translates one family of primitives, and gives None for any other.

    def _arithmetic(self, equation: Any, inputs: list[str]) -> str | None:
        kind, dtype = equation.primitive.name, equation.outvars and equation.outvars[0].aval.dtype
        match kind:
            case _ if kind in PLAIN:
                return self.add(PLAIN[kind], *inputs)
            case _ if kind in LOGICAL:
                return self.add(LOGICAL[kind] if dtype == np.bool_ else f"Bitwise{LOGICAL[kind]}", *inputs)
            case "ne":
                return self.add("Not", self.add("Equal", *inputs))
            case "rem":
                return self.add("Mod", *inputs, fmod=1)
            case "round" if equation.params["rounding_method"] == RoundingMethod.TO_NEAREST_EVEN:
                return self.add("Round", *inputs)
            case "round":
                size = self.add("Floor", self.add("Add", self.add("Abs", *inputs), self.constant(0.5, dtype)))
                return self.add("Mul", self.add("Sign", *inputs), size)
            case "square":
                return self.add("Mul", *inputs, *inputs)
            case "integer_pow":
                return self.add("Pow", *inputs, self.constant(equation.params["y"], dtype))
            case "rsqrt":
                return self.add("Reciprocal", self.add("Sqrt", *inputs))
            case "log1p":
                return self.add("Log", self.add("Add", *inputs, self.constant(1, dtype)))
            case "expm1":
                return self.add("Sub", self.add("Exp", *inputs), self.constant(1, dtype))
            case "erfc":
                return self.add("Sub", self.constant(1, dtype), self.add("Erf", *inputs))
            case "is_finite":
                return self.add("Less", self.add("Abs", *inputs), self.constant(np.inf, equation.invars[0].aval.dtype))
            case "clamp":
                return self.add("Min", self.add("Max", *inputs[:2]), inputs[2])
            case "select_n" if equation.invars[0].aval.dtype == np.bool_:
                return self.where(inputs[0], inputs[2], inputs[1], dtype)
            case "convert_element_type":
                return self.cast(inputs[0], dtype)
        return None

    def _reduction(self, equation: Any, inputs: list[str]) -> str | None:
        kind, given = equation.primitive.name, equation.params
        match kind:
            case _ if kind in REDUCTIONS:
                axes = self.constant(given["axes"])
                return self.add(REDUCTIONS[kind], *inputs, axes, keepdims=0, noop_with_empty_axes=1)
            case "reduce_or" | "reduce_and":
                operator, numbers = "ReduceMax" if kind == "reduce_or" else "ReduceMin", self.cast(inputs[0], np.int32)
                return self.cast(self.add(operator, numbers, self.constant(given["axes"]), keepdims=0), bool)
            case "argmin" | "argmax":
                numbers = self.cast(inputs[0], np.int32) if equation.invars[0].aval.dtype == np.bool_ else inputs[0]
                index = self.add("ArgMin" if kind == "argmin" else "ArgMax", numbers, axis=given["axes"][0], keepdims=0)
                return self.cast(index, given["index_dtype"])
            case "cumsum":
                return self.add("CumSum", *inputs, self.constant(given["axis"]), reverse=int(given["reverse"]))
            case "dot_general":
                left, right = (atom.aval.ndim for atom in equation.invars)
                if right <= 2 and given["dimension_numbers"] == (((left - 1,), (0,)), ((), ())):
                    return self.add("MatMul", *inputs)
                return self.add("Einsum", *inputs, equation=_einsum(left, right, given["dimension_numbers"]))
        return None

    def _order(self, equation: Any, inputs: list[str]) -> str | list[str] | None:
        given, shape = equation.params, equation.invars and equation.invars[0].aval.shape
        match equation.primitive.name:
            case "sort" if given["num_keys"] == 1:
                axis = given["dimension"]
                order = self.top(inputs[0], shape[axis], axis, largest=False)
                return [self.add("GatherElements", one, order, axis=axis) for one in inputs]
            case "top_k":
                axis = given.get("axis", -1)
                order = self.top(inputs[0], given["k"], axis, largest=True)
                return [self.add("GatherElements", inputs[0], order, axis=axis), self.cast(order, np.int32)]
            case "rev":
                axes = given["dimensions"]
                last, before_first, step = (self.constant([each] * len(axes)) for each in (-1, -(2**62), -1))
                return self.add("Slice", *inputs, last, before_first, self.constant(axes), step)
        return None

    def _layout(self, equation: Any, inputs: list[str]) -> str | list[str] | None:
        given, result = equation.params, equation.outvars and equation.outvars[0].aval
        match equation.primitive.name:
            case "iota":
                return self.iota(result.shape, given["dimension"], result.dtype)
            case "dim_as_value":
                return self.cast(self.add("Squeeze", self._size(given["dim"])), result.dtype)
            case "broadcast_in_dim":
                new = [axis for axis in range(result.ndim) if axis not in given["broadcast_dimensions"]]
                ranked = self.add("Unsqueeze", inputs[0], self.constant(new)) if new else inputs[0]
                grows = [n for n in result.shape if n != 1] != [n for n in equation.invars[0].aval.shape if n != 1]
                return self.add("Expand", ranked, self.shape(result.shape)) if grows else ranked
            case "squeeze":
                return self.add("Squeeze", *inputs, self.constant(given["dimensions"]))
            case "reshape" if given["dimensions"] is None:
                return self.add("Reshape", inputs[0], self.shape(result.shape), allowzero=1)
            case "transpose":
                return self.add("Transpose", *inputs, perm=list(given["permutation"]))
            case "concatenate":
                return self.add("Concat", *inputs, axis=given["dimension"])
            case "stack":
                return self.stacked(inputs, given["axis"])
            case "slice":
                ends, axes = map(self.shape, (given["start_indices"], given["limit_indices"])), range(result.ndim)
                strides = given["strides"] or [1] * result.ndim
                return self.add("Slice", *inputs, *ends, self.constant(axes), self.constant(strides))
            case "split":
                edges, axis = (
                    [self._size(sum(given["sizes"][:n])) for n in range(len(given["sizes"]) + 1)],
                    given["axis"],
                )
                return [self.add("Slice", *inputs, *ends, self.constant([axis])) for ends in pairwise(edges)]
        return None

    def _indexing(self, equation: Any, inputs: list[str]) -> str | None:
        """Reading by indices that are known only at run time, and writing one entry or one row."""
        kind, given = equation.primitive.name, equation.params
        whole = equation.invars and equation.invars[0].aval
        if kind == "dynamic_slice":
            starts = self.add("Concat", *(self.add("Reshape", one, self.constant([1])) for one in inputs[1:]), axis=0)
            return self.window(inputs[0], whole.shape, starts, given["slice_sizes"], range(whole.ndim))
        if kind == "gather":
            return self._gather(equation, *inputs)
        if kind in ("scatter", "scatter-add") and _writes_one_row(equation):
            chosen = self.add("Equal", self.iota(whole.shape, 0, equation.invars[1].aval.dtype), inputs[1])
            new = inputs[2] if kind == "scatter" else self.add("Add", inputs[0], inputs[2])
            return self.where(chosen, new, inputs[0], whole.dtype)
        return None

    def _gather(self, equation: Any, array: str, indices: str) -> str | None:
        """One window of an array, or its entries along one axis."""
        given, whole, result = equation.params, equation.invars[0].aval, equation.outvars[0].aval
        numbers, sizes = given["dimension_numbers"], given["slice_sizes"]
        axes, index_rank = numbers.start_index_map, equation.invars[1].aval.ndim - 1
        if not axes or any(sizes[axis] != size for axis, size in enumerate(whole.shape) if axis not in axes):
            return None
        last = self.add("Sub", *(self.shape([each[axis] for axis in axes]) for each in (whole.shape, sizes)))
        starts, after = self.clamped(indices, last), range(axes[0] + index_rank, result.ndim)
        if index_rank == 0:
            window = self.window(array, whole.shape, indices, sizes, axes)
            found, after = self.add("Reshape", window, self.shape(result.shape)), range(0)
        elif axes == numbers.collapsed_slice_dims == axes[:1] and numbers.offset_dims == (*range(axes[0]), *after):
            found = self.add("Gather", array, self.add("Squeeze", starts, self.constant([index_rank])), axis=axes[0])
        else:
            return None
        if given["mode"] != GatherScatterMode.FILL_OR_DROP:
            return found
        # `jnp.take` gives its fill value for an index that is out of range.
        unmoved = self.cast(self.add("Equal", starts, self.cast(indices, np.int64)), np.int32)
        inside = self.add("ReduceMin", unmoved, self.constant([index_rank]), keepdims=0)
        inside = self.add("Reshape", inside, self.shape([*equation.invars[1].aval.shape[:-1], *[1] * len(after)]))
        return self.where(
            self.cast(inside, bool), found, self.constant(given["fill_value"], result.dtype), result.dtype
        )

    def _control(self, equation: JaxprEqn, inputs: list[str]) -> list[str] | None:
        kind, given = equation.primitive.name, equation.params
        if kind == "optimization_barrier":
            return inputs
        if kind in CALLS:
            return self.inline(given.get("jaxpr", given.get("call_jaxpr")), inputs)
        if kind == "scan":
            return self._unrolled(equation, inputs)
        if kind != "cond":
            return None
        results, *others = (self.inline(branch, inputs[1:]) for branch in given["branches"])
        dtypes = [aval.dtype for aval in given["branches"][0].out_avals]
        for number, other in enumerate(others, 1):
            taken = self.add("Equal", inputs[0], self.constant(number, np.int32))
            results = [self.where(taken, *each) for each in zip(other, results, dtypes, strict=True)]
        return results

    def _unrolled(self, equation: Any, inputs: list[str]) -> list[str] | None:
        """A loop with a fixed, small number of steps."""
        length, body = equation.params["length"], equation.params["jaxpr"]
        if not isinstance(length, int) or not 0 < length <= MOST_UNROLLED:
            return None
        # The loop's inputs are constants, the carry and sequences; its outputs are the carry and sequences.
        sequences = sum(
            outer.aval.ndim > inner.ndim for outer, inner in zip(equation.invars, body.in_avals, strict=True)
        )
        carried = sum(
            outer.aval.ndim == inner.ndim for outer, inner in zip(equation.outvars, body.out_avals, strict=True)
        )
        first_sequence = len(inputs) - sequences
        constants, carry = inputs[: first_sequence - carried], inputs[first_sequence - carried : first_sequence]
        rows = {}
        for step in range(length)[:: -1 if equation.params["reverse"] else 1]:
            items = [self.add("Gather", sequence, self.constant(step)) for sequence in inputs[first_sequence:]]
            results = self.inline(body, [*constants, *carry, *items])
            carry, rows[step] = results[:carried], results[carried:]
        columns = zip(*(rows[step] for step in range(length)), strict=True)
        return carry + [self.stacked(column, 0) for column in columns]


def to_model(function: ClosedJaxpr, inputs: list[str], outputs: list[str], kept: Sequence[str]) -> onnx.ModelProto:
    """The file has the `kept` inputs, and those that an output depends on. Only the first's length may be symbolic."""
    graph = Graph(inputs[0], function.in_avals[0].shape[0])  # type: ignore[attr-defined]
    for result, name in zip(graph.inline(function, inputs), outputs, strict=True):
        graph.nodes.append(helper.make_node("Identity", [result], [name]))
    needed, nodes = {*outputs, *kept}, []
    for node in reversed(graph.nodes):
        if node.output[-1] in needed:
            needed.update(node.input)
            nodes.append(node)
    nodes.reverse()
    if lacking := [node.op_type for node in nodes if node.op_type.startswith(LACKING)]:
        raise NoOnnxForm(lacking[0].removeprefix(LACKING))
    declared = [_declared(name, value) for name, value in zip(inputs, function.in_avals, strict=True) if name in needed]
    model = helper.make_model(
        helper.make_graph(nodes, "policy", declared, list(map(_declared, outputs, function.out_avals))),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="jaxsched",
    )
    onnx.checker.check_model(model, full_check=True)
    return model
