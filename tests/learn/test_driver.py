"""The driver, on a learner whose answer is known: least squares on one number."""

import signal
import threading
from typing import NamedTuple

import jax
import numpy as np
import pytest

from jaxsched.learn import driver
from jaxsched.learn.learner import Cohort, Learner
from jaxsched.learn.trainer import Epochs, Trainer
from jaxsched.runtime import devices


class Estimate(NamedTuple):
    mean: jax.Array


class RunningMean(Learner):
    scale: jax.Array

    def init(self, start):
        return Estimate(start)

    def update(self, state, step, batch):
        return Estimate(state.mean + (self.scale * batch - state.mean) / (step + 2)), {"sample": batch}

    def weights(self, state):
        return state.mean


SAMPLES = np.random.default_rng(0).random((5, 11), np.float32)


def cohort(samples, scale=1):
    """The first sample starts a member, and the other ten come in chunks of four."""
    return Cohort(
        RunningMean(np.float32(scale)),
        len(samples),
        updates=10,
        chunk=4,
        starts=lambda rows: scale * samples[rows, 0],
        batches=lambda rows, steps: samples[rows][:, 1:][:, steps],
        evaluate=lambda means, steps: {"done": np.full(len(means), steps.stop)},
    )


def test_each_member_meets_each_of_its_batches_once():
    learned = driver.train([cohort(SAMPLES[:2], 1), cohort(SAMPLES[2:], 3)])
    np.testing.assert_allclose(learned.weights, SAMPLES.mean(axis=1) * [1, 1, 3, 3, 3], rtol=1e-5)
    np.testing.assert_allclose(learned.history["sample"][:, 2], SAMPLES[:, 9:].mean(axis=1), rtol=1e-6)
    assert learned.history["done"].tolist() == [[4, 8, 10]] * 5


def test_a_stopped_run_resumes_to_the_same_result(tmp_path):
    def stop(done, total):
        raise KeyboardInterrupt

    cohorts, checkpoint, later = [cohort(SAMPLES[:2]), cohort(SAMPLES[2:], 3)], tmp_path / "state", []
    with pytest.raises(KeyboardInterrupt):
        driver.train(cohorts, checkpoint, stop)
    resumed = driver.train(cohorts, checkpoint, lambda done, total: later.append((done, total)))
    assert later == [(2, 3), (3, 3)]
    np.testing.assert_equal(resumed, driver.train(cohorts))


class Counter(Trainer):
    """Sums the numbers of its steps. An eighth of an epoch takes several calls, of which the last is shorter."""

    epoch_steps = 300

    def init(self, start):
        return Estimate(start)

    def step(self, state, episodes, number, batch):
        return Estimate(state.mean + number), None, None, {"loss": number}

    def weights(self, state):
        return state.mean


COUNTING = Cohort(Counter(), 1, 2, 1, lambda rows: np.zeros(1, int), lambda *_: np.zeros(1), run=Epochs(None, False))


def test_an_epoch_in_several_calls_takes_and_logs_each_step_once():
    learned = driver.train([COUNTING])
    assert learned.weights.tolist() == [sum(range(600))]
    assert learned.history["loss"].tolist() == [[149.5, 449.5]]
    assert learned.history["log/loss"][0, 0, 0] == np.mean(range(37))


def test_ctrl_c_waits_for_no_call_and_ends_the_epoch_after_the_one_that_is_running(monkeypatch):
    heard, workers, waits, run_steps = threading.Event(), [], [], Counter.run_steps

    def interrupted(*arguments):
        workers.append(threading.current_thread())
        if len(workers) == 1:
            signal.raise_signal(signal.SIGINT)
            waits.append(heard.wait(30))
        return run_steps(*arguments)

    monkeypatch.setattr(Counter, "run_steps", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            driver.train([COUNTING])
    finally:
        signal.signal(signal.SIGINT, before)
    heard.set()
    workers[0].join()
    assert waits == [True] and len(workers) == 1


def test_a_wide_block_keeps_its_states_on_the_device_and_is_split_if_it_does_not_fit(monkeypatch):
    expected, fetched, device_get = driver.train([cohort(SAMPLES)]), [], jax.device_get
    monkeypatch.setattr(devices, "workers", lambda: 1)
    monkeypatch.setattr(jax, "device_get", lambda tree: fetched.append(tree) or device_get(tree))

    def cramped(rows, steps):
        if len(rows) > 2 and steps.start:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return cohort(SAMPLES).batches(rows, steps)

    learned = driver.train([cohort(SAMPLES)._replace(batches=cramped, members_at_once=5)])
    np.testing.assert_allclose(learned.weights, expected.weights, rtol=1e-6)
    assert len(fetched[0]["sample"]) == 5 and not any(isinstance(tree, Estimate) for tree in fetched)
