"""A kernel among JAX's transformations, its way out through XLA, its use of memory, and its cache."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxsched.runtime.kernels import call, compiler, cpu, cuda
from jaxsched.runtime.kernels.analysis import analysed
from jaxsched.runtime.kernels.call import NoKernelWarning, kernel
from jaxsched.runtime.kernels.module import build
from tests.kernels.checks import assert_as_xla

pytestmark = pytest.mark.optimised

STARTS, COUNTS = np.arange(1, 20, dtype=np.int32), np.arange(19 * 99, dtype=np.int32).reshape(19, 99)


def collatz(start, counts, weights=np.ones(99, np.int32)):  # noqa: B008
    def step(state):
        n, counts = state
        return lax.cond(
            n % 2, lambda: (3 * n + 1, counts.at[n % 99].add(jnp.asarray(weights)[n % 99])), lambda: (n // 2, counts)
        )

    return lax.while_loop(lambda state: state[0] > 1, step, (start, counts))[1]


@pytest.mark.short
@pytest.mark.parametrize("streams", [0, 1, 5, 19])
def test_any_number_of_streams(streams):
    counts = np.arange(streams * 301, dtype=np.int32).reshape(streams, 301)
    assert_as_xla(collatz, STARTS[:streams], counts, lanes=(4, 32))


def test_arguments_survive_and_donated_ones_are_updated_in_place():
    expected, counts = jax.vmap(collatz)(STARTS, COUNTS), jnp.array(COUNTS)
    np.testing.assert_array_equal(kernel(collatz, lanes=1)(STARTS, counts), expected)
    np.testing.assert_array_equal(counts, COUNTS)
    address = counts.unsafe_buffer_pointer()
    result = jax.jit(kernel(collatz, lanes=1), donate_argnums=1)(STARTS, counts)
    np.testing.assert_array_equal(result, expected)
    assert result.unsafe_buffer_pointer() == address


@pytest.mark.short
def test_one_array_as_several_arguments():
    def run(batch):
        counts = COUNTS + jnp.zeros((), np.int32)
        return batch(lambda n, a, b, c: (collatz(n, a, c), collatz(n + 1, b, c)))(STARTS, counts, counts, counts)

    np.testing.assert_array_equal(jax.jit(lambda: run(lambda f: kernel(f, lanes=1)))(), run(jax.vmap))


@pytest.mark.short
@pytest.mark.parametrize("axes", [(0, None, None), (None, 1, None), (0, None, 0)])
@pytest.mark.parametrize("streams", [2, 19])
def test_under_vmap_in_a_scan_and_in_another_kernel(axes, streams):
    arguments = STARTS[:streams], COUNTS[:streams], COUNTS[0]
    arguments = [
        x if axis is None else np.stack([x, x + 1, x + 2], axis) for x, axis in zip(arguments, axes, strict=True)
    ]

    def twice(batch):
        inner = batch(collatz, (0, 0, None))
        return lambda starts, counts, weights: lax.fori_loop(0, 2, lambda _, c: inner(starts, c, weights), counts)

    expected = jax.jit(jax.vmap(twice(jax.vmap), axes))(*arguments)
    np.testing.assert_array_equal(jax.jit(jax.vmap(twice(kernel), axes))(*arguments), expected)
    if 1 not in axes:
        np.testing.assert_array_equal(jax.jit(kernel(twice(kernel), axes))(*arguments), expected)


@pytest.mark.parametrize(
    ("function", "lack"),
    [
        (lambda x: jnp.fft.fft(x).real, "the type complex64"),
        (lax.lgamma, "the primitive lgamma"),
        (lambda x: x.at[1].apply(jnp.sqrt), "`.at\\[\\].apply`"),
        (lambda x: jax.random.bits(jax.random.key(x[0].astype(int), impl="rbg")) * 0, "the type key<rbg>"),
        (lambda x: lax.platform_dependent(x, tpu=jnp.sin, cpu=jnp.cos), "`platform_dependent` without a default"),
        (lambda x: jax.debug.callback(len, x) or x, "the side effect of debug_callback"),
    ],
)
def test_what_the_tables_lack_runs_through_xla_with_one_line(function, lack):
    rows = np.float32(COUNTS[:3, :4])
    with pytest.warns(NoKernelWarning, match=f"kernels lack {lack}, so XLA runs") as caught:
        np.testing.assert_array_equal(jax.jit(kernel(function))(rows), jax.jit(jax.vmap(function))(rows))
    assert len(caught) == 1


def test_unusual_functions():
    def function(x):
        with jax.threefry_partitionable(False):
            bits = jax.random.bits(jax.random.key(x[0]), (3,))
        lax.while_loop(lambda _: x[0] < 0, lambda nothing: nothing, ())
        for _ in range(1100):
            x = lax.rev(x, [0])
        return bits, lax.platform_dependent(x, tpu=jnp.negative, default=jnp.abs)

    assert_as_xla(function, COUNTS[:5, :3], lanes=(4,))


def test_derivatives_and_running_without_jit():
    rows, cube = np.float32(COUNTS[:5, :3]), kernel(lambda x, n: (x**3 * n).sum())
    np.testing.assert_array_equal(jax.grad(lambda x: cube(x, np.full(5, 2)).sum())(rows), 6 * rows**2)
    with jax.disable_jit():
        np.testing.assert_array_equal(cube(rows, np.ones(5)), (rows**3).sum(1))


def test_other_accelerators_get_plain_xla_and_a_gpu_gets_one_call():
    traced = jax.jit(kernel(collatz)).trace(STARTS, COUNTS)
    assert "custom_call" not in traced.lower(lowering_platforms=("tpu",)).as_text()
    for_gpu = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert for_gpu.count("custom_call") == 1 and "stablehlo.while" not in for_gpu


def test_a_gpu_that_fails_the_first_check_gets_plain_xla(monkeypatch):
    class Card:
        platform, device_kind = "gpu", "a card"

    def broken(device):
        raise RuntimeError("CUDA_ERROR_INVALID_PTX")

    monkeypatch.setattr(call, "_cuda_works", call._cuda_works.__wrapped__)
    monkeypatch.setattr(call, "_probe_agrees", broken)
    traced = jax.jit(kernel(collatz)).trace(STARTS, COUNTS)
    monkeypatch.setattr(jax, "local_devices", lambda: [Card])
    with pytest.warns(NoKernelWarning, match="CUDA_ERROR_INVALID_PTX"):
        assert "custom_call" not in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_mapped_arguments_of_different_lengths_are_refused():
    with pytest.raises(ValueError, match="streams as their first axis"):
        kernel(collatz)(STARTS, COUNTS[:5])


@pytest.mark.parametrize("lanes", [1, 8])
def test_a_copy_in_a_loop_is_reported(lanes):
    def copies(function):
        program = analysed(jax.make_jaxpr(function)(STARTS[0], COUNTS[0], COUNTS[0]).jaxpr)
        return [array.shape for array, _ in build(program, (True, True, False), lanes).copies]

    def keeps_both(start, counts, _):
        return lax.fori_loop(0, start, lambda i, pair: (pair[0].at[i].add(1), pair[0]), (counts, counts))

    assert copies(collatz) == []
    assert (99,) in copies(keeps_both)


def test_the_cache_is_used_and_a_damaged_entry_is_replaced(tmp_path, monkeypatch):
    compiles, target = [], compiler.Target("a", "b")
    monkeypatch.setattr(compiler, "_compile", lambda text, *_: compiles.append(text) or text.encode())
    monkeypatch.setattr(compiler, "_folder", lambda: tmp_path)
    assert [compiler.compiled(text, target, 1) for text in ("one", "two", "one")] == [b"one", b"two", b"one"]
    assert compiles == ["one", "two"]
    entry = tmp_path / compiler.fingerprint("one", target)
    entry.write_bytes(entry.read_bytes()[:-1])
    assert [compiler.compiled("one", target, 1) for _ in range(2)] == [b"one", b"one"]
    assert compiles == ["one", "two", "one"]


def test_the_first_check_of_a_gpu_tells_right_from_wrong(monkeypatch):
    def off_by_one(module, results):
        return lambda *arrays: [result + 1 for result in cpu.operation(module, results)(*arrays)]

    monkeypatch.setattr(cuda, "operation", cpu.operation)
    assert call._probe_agrees(jax.devices("cpu")[0])
    monkeypatch.setattr(cuda, "operation", off_by_one)
    assert not call._probe_agrees(jax.devices("cpu")[0])
