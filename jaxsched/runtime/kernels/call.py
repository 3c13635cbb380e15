"""`kernel`: a function of one stream, applied to many as one operation inside `jit`.

With JAXSCHED_KERNELS=0 in the environment, XLA runs every such function under `vmap`.
"""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxsched.runtime.devices import on_cpu
from jaxsched.runtime.kernels import cpu, cuda
from jaxsched.runtime.kernels.analysis import analysed
from jaxsched.runtime.kernels.module import Module, build
from jaxsched.runtime.kernels.program import Program, Unsupported
from jaxsched.runtime.kernels.rewrites import in_turn

FEWEST_IN_LANES = 4  # streams
MOST_IN_LANES = 2**20  # bytes of a stream's inputs, or of its results: lanes work on copies, and one lane in place
LARGEST = 2**31 - 2  # elements in an array, over all lanes


class NoKernelWarning(RuntimeWarning):
    """A function runs through XLA, which gives the same results more slowly."""


@dataclass(eq=False)
class Function:
    """A traced function of one stream, whose arguments are the jaxpr's constants and then its inputs."""

    name: str
    jaxpr: Any
    program: Program

    def __call__(self, *arrays: Array) -> list[Array]:
        constants = len(self.jaxpr.constvars)
        return jax.core.eval_jaxpr(self.jaxpr, arrays[:constants], *arrays[constants:])


@dataclass
class Trial:
    """How kernels are built inside `trying`, and those that have been."""

    enabled: bool = os.environ.get("JAXSCHED_KERNELS") != "0"
    lanes: int | None = None
    built: list[tuple[Function, tuple[bool, ...], Module]] | None = field(default=None, repr=False)


_trial = Trial()


@contextmanager
def trying(*, enabled: bool = True, lanes: int | None = None) -> Iterator[Trial]:
    """For checks: within the block, all threads use these lanes, or XLA alone. JAX's caches are cleared around it."""
    global _trial
    before, _trial = _trial, Trial(enabled, lanes, [])
    jax.clear_caches()
    try:
        yield _trial
    finally:
        _trial = before
        jax.clear_caches()


def kernel(
    function: Callable[..., Any], in_axes: Any = 0, *, lanes: int | None = None, counts: bool = False
) -> Callable[..., Any]:
    """`jax.vmap(function, in_axes)`, in which each stream takes only its own branches. Every axis is 0 or None.

    `lanes` is the most streams that a CPU runs together, a power of two; by default, as many as its vectors hold.
    Call the result inside `jit`: outside, it is compiled anew each time.

    With `counts`, the last argument and the last result are a tree of integer counters that streams share. They are
    mapped, but may have any number of rows: stream i gets row i % rows, and may only add to it with `.at[].add`.
    """
    name = getattr(getattr(function, "func", function), "__name__", "a function")

    def over_streams(*arguments: Any) -> Any:
        leaves, layout = jax.tree.flatten(arguments)
        prefix = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        axes = layout.flatten_up_to(jax.tree.broadcast(prefix, arguments, is_leaf=lambda axis: axis is None))  # type: ignore[attr-defined]
        own = {place: jnp.asarray(leaves[place]) for place, axis in enumerate(axes) if axis is not None}
        counters = tuple(map(len, jax.tree.leaves(arguments[-1]))) if counts else ()
        lengths = [array.shape[:1] for array in own.values()][: len(own) - len(counters)]
        if set(axes) - {0, None} or len({*lengths, ()}) != 2:
            raise ValueError(f"the mapped arguments of {name} must all have the streams as their first axis")

        def one(*rows: Array) -> Any:
            merged = dict(enumerate(leaves)) | dict(zip(own, rows, strict=True))
            return function(*jax.tree.unflatten(layout, merged.values()))

        if _trial.enabled and not jax.config.values["jax_disable_jit"]:
            rows = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype, weak_type=jax.typeof(x).weak_type) for x in own.values()]
            traced, shapes = jax.make_jaxpr(one, return_shape=True)(*rows)
            try:
                whole = Function(name, traced.jaxpr, analysed(traced.jaxpr, counters))
            except Unsupported as lack:
                message = f"kernels lack {lack}, so XLA runs {name.strip('_')}, which may be many times slower"
                warnings.warn(message, NoKernelWarning, stacklevel=2)
            else:
                mapped = (False,) * len(traced.consts) + (True,) * len(own)
                results = _kernel.bind(*traced.consts, *own.values(), function=whole, mapped=mapped, lanes=lanes)
                return jax.tree.unflatten(jax.tree.structure(shapes), results)
        return _through_xla(one, [*own.values()], (True,) * len(own), len(counters))

    return over_streams


def _through_xla(function: Callable[..., Any], arrays: Sequence[Array], mapped: Sequence[bool], counters: int) -> Any:
    """What a kernel means. Each stream counts from zero in a row of its own, which is then added to the shared one."""
    others, before = arrays[: len(arrays) - counters], arrays[len(arrays) - counters :]
    streams = jnp.arange(len(arrays[mapped.index(True)]))
    zeros = [jnp.zeros((len(streams), *rows.shape[1:]), rows.dtype) for rows in before]
    results, layout = jax.tree.flatten(jax.vmap(function, [0 if own else None for own in mapped])(*others, *zeros))
    for place, rows in enumerate(before, -counters):
        results[place] = rows.at[streams % len(rows)].add(results[place])
    return jax.tree.unflatten(layout, results)


def _results(*arrays: Any, function: Function, mapped: tuple[bool, ...], **_: Any) -> list[Any]:
    avals, counters = [var.aval for var in function.jaxpr.outvars], function.program.counters
    lengths = (arrays[mapped.index(True)].shape[0],) * (len(avals) - len(counters)) + counters
    pairs = zip(lengths, avals, strict=True)
    return [jax.core.ShapedArray((length, *aval.shape), aval.dtype, weak_type=aval.weak_type) for length, aval in pairs]


def _is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _lanes(program: Program, mapped: Sequence[bool], streams: int, most: int | None) -> int:
    own = [var for var, is_mapped in zip(program.inputs, mapped, strict=True) if is_mapped]
    copied = (some[: len(some) - len(program.counters)] for some in (own, program.body.outputs))
    size = max(sum(var.size * var.dtype.itemsize for var in some) for some in copied)
    if streams < FEWEST_IN_LANES or size > MOST_IN_LANES:
        return 1
    return min(most or cpu.vector_width(), 1 << (streams - 1).bit_length())


def _run(target: Any, *arrays: Array, function: Function, mapped: tuple[bool, ...], lanes: int | None) -> list[Array]:
    """The operation on a `target`, which is the module `cpu` or `cuda`, or None for XLA."""
    avals, program = _results(*arrays, function=function, mapped=mapped), function.program
    streams = arrays[mapped.index(True)].shape[0]
    lanes = (_trial.lanes or _lanes(program, mapped, streams, lanes)) if target is cpu else 1
    if (
        not (target and streams)
        or len(avals) == len(program.counters)  # a kernel learns the number of streams from its first result
        or max(var.size for var in program.dependents or program.inputs) * lanes > LARGEST
    ):
        return _through_xla(function, arrays, mapped, len(program.counters))  # type: ignore[no-any-return]
    module = build(program, mapped, lanes, on_gpu=target is cuda)
    if _trial.built is not None:
        _trial.built.append((function, mapped, module))
    words = lambda aval: jax.ShapeDtypeStruct((*aval.shape, 2), np.uint32)  # noqa: E731
    shapes = [words(aval) if _is_key(aval) else jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    *results, _ = target.operation(module, shapes)(*(jax.random.key_data(x) if _is_key(x) else x for x in arrays))
    wrap = partial(jax.random.wrap_key_data, impl="threefry2x32")
    return [wrap(result) if _is_key(aval) else result for result, aval in zip(results, avals, strict=True)]


def _probe(start: Array, visits: Array, odd: Array, counts: Array) -> tuple[Array, Array, Array, Array]:
    """A loop of uneven length, with shared flags, an update in place, a temporary array and shared counters."""

    def step(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        n, visits, sums, counts = state
        following = jnp.where(odd[n % 2], 3 * n + 1, n // 2)
        return following, visits.at[n % 99].add(1.0), sums.at[n % 77].add(n), counts.at[n % 9].add(1)

    first = start, visits, jnp.zeros(77, np.int32), counts
    _, visits, sums, counts = lax.while_loop(lambda state: state[0] > 1, step, first)
    return visits, sums.max(), sums[3] > 0, counts


def _probe_agrees(device: Any) -> bool:
    starts, visits = np.arange(1, 200, dtype=np.int32), np.arange(199 * 99, dtype=np.float32).reshape(199, 99)
    arrays = starts, visits, np.array([False, True]), np.ones((5, 9), np.int32)
    jaxpr = jax.make_jaxpr(_probe)(starts[0], visits[0], arrays[2], arrays[3][0]).jaxpr
    function, arrays = Function("probe", jaxpr, analysed(jaxpr, (5,))), jax.device_put(arrays, device)
    run = partial(_run, function=function, mapped=(True, True, False, True), lanes=1)
    return all(map(np.array_equal, jax.jit(partial(run, cuda))(*arrays), jax.jit(partial(run, None))(*arrays)))


@cache
def _cuda_works() -> bool:
    """Whether a small kernel agrees with XLA on each kind of GPU here. A new thread is outside any tracing."""
    cards = {device.device_kind: device for device in jax.local_devices() if device.platform == "gpu"}
    try:
        with ThreadPoolExecutor(1) as pool:
            cause = "" if all(pool.map(_probe_agrees, cards.values())) else "a test kernel's results are wrong"
    except Exception as error:
        cause = str(error).splitlines()[0]
    if cause:
        message = f"kernels do not run on this GPU ({cause}), so XLA is used, which may be many times slower"
        warnings.warn(message, NoKernelWarning, stacklevel=1)
    return not cause


def _batched(arrays: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple[list[Array], list[int]]:
    """A `vmap` around a kernel adds streams, unless a CPU would then lose what the lanes share, such as weights."""
    mapped, batched = params["mapped"], [axis is not None for axis in axes]
    arrays = [array if axis is None else jnp.moveaxis(array, axis, 0) for array, axis in zip(arrays, axes, strict=True)]
    first = mapped.index(True)
    size, streams = len(arrays[batched.index(True)]), arrays[first].shape[batched[first]]
    unshares = any(b and not m for b, m in zip(batched, mapped, strict=True))
    if params["function"].program.counters or (on_cpu() and streams >= FEWEST_IN_LANES and unshares):
        results = in_turn(partial(_kernel.bind, **params), batched, arrays)
        return results, [0] * len(results)

    def merged(array: Array, is_batched: bool, is_mapped: bool) -> Array:
        row = array.shape[is_batched + is_mapped :]
        array = array.reshape(size if is_batched else 1, streams if is_mapped else 1, *row)
        return jnp.broadcast_to(array, (size, streams, *row)).reshape(size * streams, *row)

    flat = [merged(*each) if any(each[1:]) else each[0] for each in zip(arrays, batched, mapped, strict=True)]
    results = _kernel.bind(*flat, **params | {"mapped": tuple(map(max, batched, mapped))})
    return [result.reshape(size, streams, *result.shape[1:]) for result in results], [0] * len(results)


def _on_gpu(*arrays: Array, **params: Any) -> list[Array]:
    return _run(cuda if _cuda_works() else None, *arrays, **params)


def _differentiated(arrays: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    """Derivatives go through XLA."""
    return jax.jvp(partial(_run, None, **params), tuple(arrays), tuple(map(ad.instantiate_zeros, tangents)))


_kernel = Primitive("kernel")
_kernel.multiple_results = True
_kernel.def_abstract_eval(_results)
_kernel.def_impl(lambda *arrays, **params: jax.jit(partial(_kernel.bind, **params))(*arrays))
batching.primitive_batchers[_kernel] = _batched
ad.primitive_jvps[_kernel] = _differentiated
mlir.register_lowering(_kernel, mlir.lower_fun(partial(_run, None)))
mlir.register_lowering(_kernel, mlir.lower_fun(partial(_run, cpu)), platform="cpu")
mlir.register_lowering(_kernel, mlir.lower_fun(_on_gpu), platform="cuda")
