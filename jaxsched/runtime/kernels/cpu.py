"""A module as a handler of XLA's foreign function interface, which runs all the streams on the calling core."""

import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
import llvmlite.binding as llvm
import numpy as np

from jaxsched.runtime.kernels.compiler import LONG, Target, compiled, fingerprint
from jaxsched.runtime.kernels.module import Module

# The offsets are those of the structures in xla/ffi/api/c_api.h, a stable interface. XLA first calls a handler with
# a request for its metadata, which is answered with XLA's own version. The first result's length counts the streams.
HANDLER = """
define internal ptr @field(ptr %structure, i64 %offset) alwaysinline {{
  %address = getelementptr i8, ptr %structure, i64 %offset
  %pointer = load ptr, ptr %address
  ret ptr %pointer
}}
define ptr @handler(ptr %frame) {{
entry:
  %extension = call ptr @field(ptr %frame, i64 8)
  %extended = icmp ne ptr %extension, null
  br i1 %extended, label %extras, label %start
extras:
  %kind.at = getelementptr i8, ptr %extension, i64 8
  %kind = load i32, ptr %kind.at
  %asks = icmp eq i32 %kind, 1
  br i1 %asks, label %describe, label %start
describe:
  %api = call ptr @field(ptr %frame, i64 16)
  %version.at = getelementptr i8, ptr %api, i64 16
  %metadata = call ptr @field(ptr %extension, i64 24)
  %answer.at = getelementptr i8, ptr %metadata, i64 8
  call void @llvm.memcpy.p0.p0.i64(ptr %answer.at, ptr %version.at, i64 24, i1 0)
  br label %done
start:
  %inputs = call ptr @field(ptr %frame, i64 72)
  %outputs = call ptr @field(ptr %frame, i64 112)
{pointers}
  %shape = call ptr @field(ptr %b{inputs}, i64 40)
  %streams = load i64, ptr %shape
  br label %lanes
lanes:
  %first = phi i64 [0, %start], [%next, %lanes]
  call void @run(i64 %first, i64 %streams, {arguments})
  %next = add i64 %first, {lanes}
  %more = icmp slt i64 %next, %streams
  br i1 %more, label %lanes, label %done
done:
  ret ptr null
}}"""

_libraries: dict[str, Any] = {}  # they own the code that XLA calls
_registering = threading.Lock()


def host() -> Target:
    """This CPU, or the older one that JAXSCHED_CPU names in LLVM's words, such as `haswell` for AVX2 alone."""
    if name := os.environ.get("JAXSCHED_CPU"):
        return Target(llvm.get_process_triple(), name)
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


def vector_width() -> int:
    """How many 32-bit numbers the kernels' widest registers hold, or 8 if that is fewer."""
    return 16 if "+avx512vl" in host().features.split(",") else 8


@cache
def _loader(target: Target) -> Any:
    return llvm.create_lljit_compiler(target.machine(), use_jit_link=target.near)


def with_handler(module: Module) -> str:
    inputs, results = module.inputs, module.pointers - module.inputs - 1
    lists = [("%inputs", place) for place in range(inputs)] + [("%outputs", place) for place in range(results + 1)]
    pointers = "\n".join(
        f"  %b{number} = call ptr @field(ptr {some}, i64 {8 * place})\n"
        f"  %p{number} = call ptr @field(ptr %b{number}, i64 24)"
        for number, (some, place) in enumerate(lists)
    )
    arguments = ", ".join(f"ptr %p{number}" for number in range(module.pointers))
    return module.text + HANDLER.format(pointers=pointers, inputs=inputs, arguments=arguments, lanes=module.lanes)


def operation(module: Module, results: Sequence[jax.ShapeDtypeStruct]) -> Callable[..., Any]:
    """A function of the inputs that gives the results, and the workspace after them."""
    text = with_handler(module)
    target = host()._replace(optimised=not jax.config.values["jax_disable_most_optimizations"])
    # Under AVX-512 scalar choices are slower, through masks, and only long loops make up for that.
    if vector_width() == 16 and not module.has_vectors and module.longest_loop <= 64:
        target = target._replace(features=f"{target.features},-avx512f")
    in_full = module.lanes == 1 and (module.longest_loop > 16 or text.count("\n") < LONG)
    name = f"jaxsched_{fingerprint(text, target)}"
    with _registering:
        if name not in _libraries:
            builder = llvm.JITLibraryBuilder().add_object_img(compiled(text, target, in_full))
            _libraries[name] = builder.add_current_process().export_symbol("handler").link(_loader(host()), name)
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.c_void_p(_libraries[name]["handler"])))
    workspace = jax.ShapeDtypeStruct((module.workspace,), np.uint8)
    return jax.ffi.ffi_call(name, [*results, workspace], input_output_aliases=module.aliases)
