import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsched as js
from jaxsched.dispatch import blocks
from jaxsched.learn import dqn
from jaxsched.runtime import devices
from tests.scale.hot_loops import HARD_FLEET, LOOPS, as_accelerator

pytestmark = pytest.mark.filterwarnings("ignore:queues grow")

HOST_CALL = re.compile(r"callback|stablehlo\.(?:infeed|outfeed|send|recv)|_xla_compute_type|xla_cpu_small_call")
SHORT = {"epochs": 2, "epoch_steps": 40, "learning_starts": 20, "adversarial_epoch": 1, "pretraining_steps": 20}


def for_cuda(function, arguments, keywords):
    return function.trace(*arguments, **keywords).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.short
def test_every_hot_loop_lowers_for_cuda_and_none_calls_the_host():
    with as_accelerator():
        texts = {name: for_cuda(*loop()) for name, loop in LOOPS.items()}
    assert {name: HOST_CALL.findall(text) for name, text in texts.items() if HOST_CALL.search(text)} == {}
    assert {name for name, text in texts.items() if "stablehlo.while" not in text} <= {"drawing", "counting"}


def test_that_check_would_find_a_call_to_the_host():
    assert HOST_CALL.search(jax.jit(lambda x: jax.debug.print("{}", x)).lower(1.0).as_text())


def figures():
    workload, options = js.Workload(jobs=1100), {"streams": 37, "random_ties": True, "estimate_error": 0.2}
    result = js.compare(["two-choices", "least-request"], workload, HARD_FLEET, records=True, **options)
    training = js.train_dispatch("airl", seeds=5, hyperparameters=SHORT)
    return {
        "streams": result.table("streams")[["success_rate", "mean_response", "rejected"]].values.tolist(),
        "machines": result.table("jobs")["machine"].tolist(),
        "quantiles": [row["p99_response"] for row in result.rows],
        "losses": [row["loss"] for row in training.curves],
    }


def test_three_accelerators_share_uneven_work_and_agree_with_the_cpu():
    script = """
import json, jax
from tests.scale.test_devices import as_accelerator, blocks, dqn, figures
used = {"place": set(), "train_epoch": set()}
def spy(owner, name):
    real = getattr(owner, name)
    setattr(owner, name, lambda *given: (used[name].add(jax.numpy.zeros(()).device.id), real(*given))[1])
spy(blocks.Block, "place"), spy(dqn, "train_epoch")
with as_accelerator():
    print(json.dumps([figures(), [sorted(ids) for ids in used.values()]]))
"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "3"}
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

    expected, place, widths = run(), blocks.Block.place, set()

    def cramped(block, start):
        if len(block.streams) > 6 and start:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        widths.add(len(block.streams))
        place(block, start)

    monkeypatch.setattr(blocks.Block, "place", cramped)
    assert run() == expected
    assert widths == {20, 10, 5}


@given(st.integers(1, 200), st.integers(1, 200))
def test_halving_covers_each_row_once_and_in_order(count, room):
    def work(rows):
        if len(rows) > room:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")
        return list(rows)

    assert sum(devices.in_halves(work, range(5, 5 + count)), []) == list(range(5, 5 + count))


@pytest.mark.parametrize("message", ["RESOURCE_EXHAUSTED", "INTERNAL"])
def test_halving_gives_up_on_one_row_and_on_other_errors(message):
    tried = []

    def work(rows):
        tried.append(len(rows))
        raise jax.errors.JaxRuntimeError(message)

    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        devices.in_halves(work, range(4))
    assert tried == ([4] if message == "INTERNAL" else [4, 2, 1])


def test_blocks_shrink_to_an_accelerator_s_memory(monkeypatch):
    widths = []
    monkeypatch.setattr(blocks.Block, "place", lambda block, start: widths.append(len(block.streams)))
    monkeypatch.setattr(
        dqn, "train_epoch", lambda shape, setting, some, states, _: widths.append(len(some)) or (states, 0)
    )
    monkeypatch.setattr(devices, "most_that_fit", lambda item_bytes: 3)
    with as_accelerator():
        js.compare("random", js.Workload(jobs=10), streams=8, breakdown=False)
        js.train_dispatch("dqn", seeds=4, hyperparameters={"epochs": 1})
    assert widths == [3, 3, 3, 3, 1]


def test_narrow_work_stays_on_the_cpu_unless_a_device_was_chosen(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(devices, "cores", lambda: 4)
    for width, expected in ((40, True), (41, False)):
        with devices.cpu_if_narrow(width, 10):
            assert devices.on_cpu() == expected
    with jax.default_device("gpu"), devices.cpu_if_narrow(1, 10):
        assert not devices.on_cpu()
