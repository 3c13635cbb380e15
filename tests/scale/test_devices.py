import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsched as js
from jaxsched.dispatch.engine import blocks
from jaxsched.learn import driver
from jaxsched.runtime import devices

pytestmark = pytest.mark.filterwarnings("ignore:queues grow")

SHORT = {"epochs": 2, "epoch_steps": 40, "learning_starts": 20}
LIMITED = js.Fleet([js.Group(3, "io", slots=2), js.Group(2, "compute")], queue_limit=2, timeout=1)


@contextlib.contextmanager
def as_accelerator():
    """The CPU's devices are taken for accelerators, in sharing out the work."""
    with mock.patch.object(devices, "_platform", lambda: "gpu"), mock.patch.object(devices, "cores", lambda: 0):
        yield


def figures():
    workload, options = js.Workload(jobs=1100), {"streams": 37, "random_ties": True, "estimate_error": 0.2}
    result = js.compare("least-request-2", workload, LIMITED, records=True, **options)
    training = js.train_dispatch("dqn", seeds=5, hyperparameters=SHORT)
    return {
        "streams": result.table("streams")[["success_rate", "mean_response", "rejected"]].values.tolist(),
        "machines": result.table("jobs")["machine"].tolist(),
        "quantiles": [row["p99_response"] for row in result.rows],
        "losses": [row["loss"] for row in training.curves],
    }


@pytest.mark.slow
def test_three_accelerators_share_uneven_work_and_agree_with_the_cpu():
    script = """
import json, jax
from tests.scale.test_devices import as_accelerator, blocks, driver, figures
used = {"run": set(), "_advanced": set()}
def spy(owner, name):
    real = getattr(owner, name)
    setattr(owner, name, lambda *given: (used[name].add(jax.numpy.zeros(()).device.id), real(*given))[1])
spy(blocks.Runner, "run"), spy(driver, "_advanced")
with as_accelerator():
    print(json.dumps([figures(), [sorted(ids) for ids in used.values()]]))
"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "3", "JAX_PLATFORMS": "cpu"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=Path(__file__).parents[2])
    (theirs, used), ours = json.loads(output), figures()
    assert used == [[0, 1, 2]] * 2
    assert (theirs["machines"], theirs["quantiles"]) == (ours["machines"], ours["quantiles"])
    np.testing.assert_allclose(theirs["streams"], ours["streams"], rtol=1e-6)
    np.testing.assert_allclose(theirs["losses"], ours["losses"], rtol=1e-2)


@pytest.mark.parametrize("cores", [1, 7])
def test_results_do_not_depend_on_the_number_of_cores(monkeypatch, cores):
    def run():
        comparison = js.compare(["random", "earliest-finish"], js.Workload(jobs=300), streams=131, breakdown=False)
        outcomes = js.run_pool(js.generate_instances("makespan", 150), ["random", "lpt"], assignments=True)
        return comparison.table("streams").to_csv(), outcomes.assignment.tolist(), outcomes.work.tolist()

    expected = run()
    monkeypatch.setattr(devices, "cores", lambda: cores)
    assert run() == expected


def test_a_block_that_exhausts_memory_is_split_and_gives_the_same_results(monkeypatch):
    def run():
        result = js.compare("random", js.Workload(jobs=1100), streams=27, records=True, chunk=20)
        return result.table("jobs").to_csv(), result.table().to_csv()

    expected, place, widths = run(), blocks.Runner.run, set()

    def cramped(runner, rows):
        widths.add(runner.size)
        yield from place(runner, rows)
        if runner.size > 6:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(blocks.Runner, "run", cramped)
    assert run() == expected
    assert min(widths) <= 6 < max(widths)


@given(st.integers(1, 200), st.integers(1, 200))
def test_halving_covers_each_row_once_and_in_order(count, room):
    def work(rows):
        if len(rows) > room:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")
        return list(rows)

    assert sum(devices.halving_if_out_of_memory(work, range(5, 5 + count)), []) == list(range(5, 5 + count))


@pytest.mark.parametrize("message", ["RESOURCE_EXHAUSTED", "INTERNAL"])
def test_halving_gives_up_on_one_row_and_on_other_errors(message):
    tried = []

    def work(rows):
        tried.append(len(rows))
        raise jax.errors.JaxRuntimeError(message)

    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        devices.halving_if_out_of_memory(work, range(4))
    assert tried == ([4] if message == "INTERNAL" else [4, 2, 1])


@pytest.mark.slow
def test_blocks_shrink_to_an_accelerator_s_memory(monkeypatch):
    widths = []
    run, advanced = blocks.Runner.run, driver._advanced
    monkeypatch.setattr(blocks.Runner, "run", lambda runner, rows: widths.append(runner.size) or run(runner, rows))
    monkeypatch.setattr(
        driver, "_advanced", lambda chunk, block: widths.append(len(block.rows)) or advanced(chunk, block)
    )
    monkeypatch.setattr(devices, "most_that_fit", lambda item_bytes: 3)
    with as_accelerator():
        js.compare("random", js.Workload(jobs=10), streams=8, breakdown=False)
        simulated = len(widths)
        js.train_dispatch("dqn", seeds=6, hyperparameters={"epochs": 1, "epoch_steps": 10})
    assert max(widths) <= 3 and 0 < simulated < len(widths)


def test_narrow_work_stays_on_the_cpu_unless_a_device_was_chosen(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(devices, "cores", lambda: 4)
    for width, expected in ((40, True), (41, False)):
        with devices.cpu_if_narrow(width, 10):
            assert devices.on_cpu() == expected
    with jax.default_device("gpu"), devices.cpu_if_narrow(1, 10):
        assert not devices.on_cpu()
