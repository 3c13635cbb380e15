"""Kernels for other machines than this one: a CPU with AVX2 alone, Arm, and an NVIDIA GPU."""

import ctypes
import platform
import re
from types import SimpleNamespace

import jax
import llvmlite.binding as llvm
import numpy as np
import pytest

from eval.kernels.assemble import kernels_of
from eval.kernels.catalogue import WORK
from eval.kernels.targets import assemble, for_arm
from jaxsched.runtime.kernels import compiler, cpu, cuda
from jaxsched.runtime.kernels.analysis import analysed
from jaxsched.runtime.kernels.module import build
from tests.kernels import test_primitives, test_programs
from tests.kernels.checks import assert_as_xla
from tests.kernels.test_call import COUNTS, STARTS, collatz

pytestmark = pytest.mark.optimised

needs_assembler = pytest.mark.skipif(platform.system() != "Linux", reason="NVIDIA's assembler is installed on Linux")


def many_primitives(x, y, whole):
    real = test_primitives.exact_operations(y[0], y[1]), test_primitives.smooth_functions(y[2], y[3])
    wide = test_primitives.smooth_functions(*y[4:6].astype(np.float64)), y[6].astype(np.float64) % 3
    normal = jax.random.normal(jax.random.key(whole[0]), dtype=np.float32)
    return real, wide, normal, test_primitives.exact_operations(*whole), x.T @ x, y.sort(), y.min(), y.argmax(), y.sum()


@pytest.fixture(scope="module")
def program():
    with jax.enable_x64(True):
        shapes = np.ones((3, 4), np.float32), np.ones(99, np.float32), np.ones(2, np.int32)
        traced = jax.make_jaxpr(many_primitives)(*shapes)
        return analysed(traced.jaxpr), (False,) * len(traced.consts) + (True,) * 3


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs code for an x86 CPU")
def test_a_cpu_with_avx2_alone(monkeypatch):
    monkeypatch.setenv("JAXSCHED_CPU", "haswell")
    assert cpu.vector_width() == 8
    assert_as_xla(collatz, STARTS, COUNTS, lanes=(None,))
    test_programs.test_a_random_program_gives_what_xla_gives(1)
    test_primitives.test_exact_operations_on_all_pairs_of_edge_values("float32")


def test_the_primitives_compile_for_arm(program):
    assert for_arm(*program, lanes=8)[18] == 183  # the ELF header's number for AArch64


@needs_assembler
def test_the_primitives_assemble_for_a_gpu_and_call_no_library(program):
    assert 0 < assemble(*program).registers <= 255
    assert b".extern" not in cuda.ptx(build(*program, lanes=1, on_gpu=True))


@pytest.mark.slow
@needs_assembler
@pytest.mark.parametrize("work", ["outages and retries", "LLM replicas", "best, bin-packing"])
def test_the_largest_models_assemble_and_copy_no_table_in_a_loop(work):
    """`make kernels` does the same for all."""
    for row in kernels_of(WORK[work]):
        assert 0 < row["registers"] <= 255 and row["arm_bytes"] > 0
        assert row["largest_copy"] < 1000


class Driver:
    """Stands in for the CUDA driver, and runs a kernel's own entry code on the CPU, a thread at a time."""

    def __init__(self, module):
        text = cuda.with_entry(module).replace("ptx_kernel", "")
        text = re.sub(r"call i32 @llvm.nvvm.read.ptx.sreg.(\w+).x\(\)", r"load i32, ptr @\1", text)
        code = compiler.compiled(f"@ctaid = global i32 0\n@tid = global i32 0\n{text}", cpu.host(), 1)
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in ("entry", "ctaid", "tid"):
            builder.export_symbol(name)
        self.library, self.count, self.calls = builder.link(cpu._loader(cpu.host()), "gpu"), module.pointers + 1, []

    def __getattr__(self, name):
        return lambda *_: self.calls.append(name)

    def cuLaunchKernel(self, function, blocks, y, z, threads, ty, tz, shared, queue, arguments, extra):
        assert (y, z, ty, tz, shared, queue.value, extra, len(arguments)) == (1, 1, 1, 1, 0, 7, None, self.count)
        entry = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * self.count)(self.library["entry"])
        for numbers in np.ndindex(blocks, threads):
            for name, number in zip(("ctaid", "tid"), numbers, strict=True):
                ctypes.c_int32.from_address(self.library[name]).value = number
            entry(*(ctypes.c_int64.from_address(address).value for address in arguments))


def test_a_launch_gives_each_thread_its_stream_and_its_workspace(monkeypatch):
    def function(start, counts, weights):
        return collatz(start, counts, weights), collatz(start + 1, weights, weights).sum()

    inputs = np.arange(1, 71, dtype=np.int32), np.resize(COUNTS, (70, 99)), COUNTS[1]
    expected = jax.jit(jax.vmap(function, (0, 0, None)))(*inputs)
    program = analysed(jax.make_jaxpr(function)(inputs[0][0], COUNTS[0], COUNTS[0]).jaxpr)
    module = build(program, (True, True, False), 1, on_gpu=True)
    assert module.aliases == {1: 0} and module.workspace > 0
    monkeypatch.setattr(cuda, "_driver", lambda driver=Driver(module): driver)  # noqa: B008

    def on_card(array):
        return SimpleNamespace(shape=array.shape, __cuda_array_interface__={"data": (array.ctypes.data, False)})

    counts, sums, workspace = inputs[1].copy(), np.full(71, -1, np.int32), np.zeros((70, module.workspace), np.uint8)
    outputs = [*map(on_card, (counts, sums, workspace))]
    cuda.launch(b"", SimpleNamespace(stream=7), outputs, on_card(inputs[0]), outputs[0], on_card(inputs[2]))
    np.testing.assert_array_equal(counts, expected[0])
    np.testing.assert_array_equal(sums, [*expected[1], -1])
    assert workspace.any(axis=1).all()
    assert [name for name in cuda._driver().calls if "Current" in name] == ["cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2"]
