"""A run gives each job the same fate in any number of lanes, under `vmap`, in 64 bits, and however it is cut up."""

import dataclasses
import threading
from concurrent.futures import CancelledError
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsched as js
from jaxsched.api.policies import load_policies
from jaxsched.dispatch.analysis.totals import quantile
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.engine import blocks, tally
from jaxsched.dispatch.policies.registry import FIXED, NEWER
from jaxsched.dispatch.simulate import _block_size, simulate
from jaxsched.runtime.kernels import call
from tests.dispatch.combined import all_in_one
from tests.dispatch.test_events import SHARED, troubled

BUSY = js.Workload(rate=14, jobs=1100, lengths="exponential")
SMALL = js.Fleet([js.Group(2, "io"), js.Group(1, "compute", 1.5)])
SLOTS = js.Fleet([js.Group(1, "io", slots=2), js.Group(1, "compute")], timeout=1)
LIMITED = dataclasses.replace(SLOTS, queue_limit=4)
CONFIG = RunConfig(streams=4, seed=2, recorded=4)
NOISY = dataclasses.replace(CONFIG, random_ties=True, estimate_error=0.3)


def run(policy, fleet=SMALL, config=CONFIG, workload=BUSY, **more):
    return simulate(load_policies(policy), workload, fleet, config, **more)[0]


def assert_same(ours, theirs):
    np.testing.assert_array_equal(ours.outcomes.machine, theirs.outcomes.machine)
    assert np.abs(ours.histogram - theirs.histogram).sum() <= ours.histogram.sum() / 500  # times at the edge of a bin
    ours, theirs = (totals._replace(histogram=None) for totals in (ours, theirs))
    jax.tree.map(lambda one, other: np.testing.assert_allclose(one, other, 1e-5, 1e-5), ours, theirs)


RULES = [*FIXED, *NEWER]


def assert_as_vmap(monkeypatch, new_policies, fleet, widths):
    """Each run gets policies that JAX has not seen, so that it is traced anew."""
    config, workload = dataclasses.replace(NOISY, streams=6, recorded=6), dataclasses.replace(BUSY, jobs=150)
    # Under `vmap` every branch copies every buffer, so these are made small. The jobs are compared one by one instead.
    for module, name, size in (
        (blocks, "FIRST_CAPACITY", 64),
        (blocks, "ROWS", 64),
        (blocks, "BINS", 4),
        (tally, "BINS", 4),
    ):
        monkeypatch.setattr(module, name, size)

    def results(**trial):
        monkeypatch.setattr(call, "_trial", call.Trial(**trial))  # `trying` would clear what other tests have traced
        return simulate(new_policies(), workload, fleet, config)

    jax.config.update("jax_disable_most_optimizations", True)  # which would take most of the time
    try:
        expected = results(enabled=False)
    finally:
        jax.config.update("jax_disable_most_optimizations", False)
    for lanes in widths:
        for ours, theirs in zip(results(enabled=True, lanes=lanes), expected, strict=True):
            assert_same(ours, theirs)


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("names", "fleet", "widths"),
    [
        (["peak-ewma", "triage"], LIMITED, [16]),
        pytest.param(["least-request"], SHARED, [16], marks=pytest.mark.slow),
        pytest.param(RULES, LIMITED, [1, 4, 16], marks=pytest.mark.slow),
        pytest.param(["peak-ewma", "earliest-finish"], troubled(), [1, 16], marks=pytest.mark.slow),
    ],
    ids=["the shortcut", "shared cores", "every policy on the shortcut", "every kind of event"],
)
def test_the_kernel_agrees_with_vmap_job_by_job(monkeypatch, names, fleet, widths):
    assert_as_vmap(monkeypatch, partial(all_in_one, names), fleet, widths)


@pytest.mark.optimised
@pytest.mark.slow
def test_so_it_does_for_the_scorer_whose_weights_all_lanes_share(monkeypatch):
    (scorer,), fleet = load_policies("scorer"), SMALL
    assert_as_vmap(monkeypatch, lambda: [dataclasses.replace(scorer, act=partial(scorer.act))], fleet, [1, 16])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "fleet"),
    [(["peak-ewma"], SHARED), (RULES, LIMITED), (["earliest-finish"], troubled())],
    ids=["shared cores", "every policy", "every kind of event"],
)
def test_64_bit_mode_changes_nothing(names, fleet):
    policies = all_in_one(names)
    expected = simulate(policies, BUSY, fleet, NOISY)
    with jax.enable_x64():
        for ours, theirs in zip(simulate(policies, BUSY, fleet, NOISY), expected, strict=True):
            assert_same(ours, theirs)


@pytest.mark.parametrize("fleet", [SMALL, SHARED], ids=["fifo", "events"])
@pytest.mark.parametrize("machine", [-1, 7, 2**31 - 1])
def test_a_machine_that_does_not_exist_is_refused(fleet, machine):
    with pytest.raises(js.InputError, match="chose a machine outside 0 to"):
        run(js.Policy(choose_given, params=np.int32(machine)), fleet)


def choose_given(machine, memory, seen, key):
    return memory, jnp.where(seen.gap > 0.2, machine, 0)


def test_the_length_of_a_call_or_of_a_table_of_jobs_changes_no_bit(monkeypatch):
    trace = BUSY.trace()
    expected = run("triage", workload=trace)
    monkeypatch.setattr(blocks, "CALL_WORK", 1)
    monkeypatch.setattr(blocks, "ROWS", 100)
    monkeypatch.setattr(blocks, "LONE_ROWS", 10)
    jax.tree.map(np.testing.assert_array_equal, run("triage", workload=trace), expected)


@pytest.mark.slow
def test_no_loop_copies_a_table():
    with call.trying(lanes=4) as trial:
        run("peak-ewma", troubled(), NOISY)
        run("peak-ewma", LIMITED, NOISY)
    assert len(trial.built) >= 2
    assert [array.shape for *_, module in trial.built for array, _ in module.copies if array.size > 100] == []


def block_size(workload, fleet, config):
    return _block_size(blocks.Setup.of(*load_policies("earliest"), workload, fleet, config), config.streams)


def test_a_block_of_large_streams_stays_within_its_memory():
    assert block_size(js.Workload(), js.Fleet([js.Group(1000, slots=1000)]), RunConfig(2**18, chunk=2**18)) <= 32


@pytest.mark.parametrize(("jobs", "least"), [(10**6, 16_384), (10**8, 256)])
def test_long_streams_fill_a_gpu_as_far_as_a_histogram_can_count_them(monkeypatch, jobs, least):
    monkeypatch.setattr("jaxsched.runtime.devices._platform", lambda: "gpu")
    size = block_size(js.Workload(jobs=jobs), SMALL, RunConfig(16_384))
    assert size >= least
    assert np.bincount(np.arange(size) % 16).max() * jobs < 2**31


def test_slots_that_no_job_can_reach_change_no_count():
    burst = js.Trace.of(np.zeros(7), np.ones(7))
    totals = run(
        "least-request", js.Fleet([js.Group(1, slots=100), js.Group(1, slots=40)]), RunConfig(recorded=1), burst
    )
    assert totals.outcomes.machine[:, 0].tolist() == [0, 1, 0, 0, 1, 0, 0]


def test_counts_within_targets_and_the_waits_histogram_match_the_recorded_jobs():
    config = dataclasses.replace(NOISY, response_targets=(0.2, 0.9), wait_targets=(0.0,), wait_histogram=True)
    watched = []
    totals = run("peak-ewma", LIMITED, config, watch=watched.append)
    jobs, done = totals.outcomes, totals.outcomes.status == 0
    assert totals.responses_within.tolist() == [(done & (jobs.response <= t)).sum(axis=0).tolist() for t in (0.2, 0.9)]
    assert totals.waits_within.tolist() == [(done & (jobs.wait == 0)).sum(axis=0).tolist()]
    for share in (0.01, 0.9):
        exact = np.quantile(jobs.wait[done], share)
        assert quantile(totals.wait_histogram.sum(axis=0), share) == pytest.approx(exact, rel=0.01)
    assert (watched[-1].ended, watched[-1].lost) == (done.size, (~done).sum()) and watched[-1].lost > 0


def test_a_run_stops_after_the_call_in_which_it_is_told_to():
    stop, calls = threading.Event(), []
    with pytest.raises(CancelledError):
        run("triage", stop=stop, progress=lambda *done: (calls.append(done), stop.set()))
    assert len(calls) == 1
