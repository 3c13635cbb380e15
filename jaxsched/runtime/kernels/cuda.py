"""A module as a CUDA kernel with a thread for each stream, which the driver loads and launches on XLA's stream."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from jaxsched.runtime.kernels.compiler import Target, compiled
from jaxsched.runtime.kernels.module import Module

TARGET = Target("nvptx64-nvidia-cuda", "sm_75")  # the driver compiles this PTX for any later card
THREADS = 64  # in a block: few, so that a few thousand streams reach every multiprocessor

ENTRY = """
define ptx_kernel void @entry(i64 %streams, {parameters}, ptr %workspaces) "nvvm.maxntid"="{threads}" {{
  %block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %before = mul i32 %block, {threads}
  %number = add i32 %before, %thread
  %stream = zext i32 %number to i64
  %exists = icmp slt i64 %stream, %streams
  br i1 %exists, label %work, label %done
work:
  %workspace = getelementptr [{workspace} x i8], ptr %workspaces, i64 %stream
  call void @run(i64 %stream, i64 %streams, {parameters}, ptr %workspace)
  br label %done
done:
  ret void
}}"""


def with_entry(module: Module) -> str:
    parameters = ", ".join(f"ptr %p{number}" for number in range(module.pointers - 1))
    return module.text + ENTRY.format(parameters=parameters, threads=THREADS, workspace=module.workspace)


def ptx(module: Module) -> bytes:
    return compiled(with_entry(module), TARGET, in_full=True)


@cache
def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_driver(), function)(*arguments):
        name = ctypes.c_char_p()
        _driver().cuGetErrorName(status, ctypes.byref(name))
        cause = "RESOURCE_EXHAUSTED: " * (status == 2) + (name.value or b"error %d" % status).decode()
        raise RuntimeError(f"{cause} in the CUDA driver's {function}")


@cache
def _loaded(code: bytes, context: int | None) -> ctypes.c_void_p:
    """The kernel in the current context, of which each card has its own."""
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    _call("cuModuleLoadData", ctypes.byref(module), code)
    _call("cuModuleGetFunction", ctypes.byref(function), module, b"entry")
    return function


def launch(code: bytes, execution: Any, outputs: Sequence[Any], *inputs: Any) -> None:
    """Queue the kernel on XLA's stream, in that stream's context."""
    context, queue, streams = ctypes.c_void_p(), ctypes.c_void_p(execution.stream), outputs[0].shape[0]
    addresses = [array.__cuda_array_interface__["data"][0] for array in (*inputs, *outputs)]
    values = [ctypes.c_int64(streams), *map(ctypes.c_void_p, addresses)]
    arguments = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    grid, block = (-(-streams // THREADS), 1, 1), (THREADS, 1, 1)
    _call("cuStreamGetCtx", queue, ctypes.byref(context))
    _call("cuCtxPushCurrent_v2", context)
    try:
        _call("cuLaunchKernel", _loaded(code, context.value), *grid, *block, 0, queue, arguments, None)
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(context))


def operation(module: Module, results: Sequence[jax.ShapeDtypeStruct]) -> Callable[..., Any]:
    """A function of the inputs that gives the results, and the workspace after them."""
    code, workspace = ptx(module), jax.ShapeDtypeStruct((results[0].shape[0], module.workspace), np.uint8)
    callback = lambda *arguments: launch(code, *arguments)  # noqa: E731
    return buffer_callback(callback, [*results, workspace], input_output_aliases=module.aliases)
