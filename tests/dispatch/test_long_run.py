"""A generated workload answers for its steady state, against the formulas of queueing theory."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import jaxsched as js
from tests.dispatch.test_report import Page

pytestmark = pytest.mark.filterwarnings("ignore::jaxsched.InputWarning")

POLICY = "round-robin"
ONE_SLOW = js.Fleet([js.Group(1, speed=3), js.Group(1)])  # turns overload the second machine from a rate of 10 on


def row_of(workload, fleet, **more):
    return js.compare(POLICY, workload, fleet, breakdown=False, **more).rows[0]


def machines_for(slo, workload, like=None, **more):
    return js.size(slo, POLICY, workload, like or js.Fleet.of(1), **{"streams": 4} | more).rows[0]["machines"]


def test_a_queue_near_its_limit_runs_until_it_has_the_mean_of_its_formula():
    """Pollaczek and Khinchine's, at 99% load. From idle, 8,000 jobs give about two thirds of it."""
    workload, exact = js.Workload(rate=4.95), 0.2 + 0.2 * 0.99 * (1 + 0.1**2) / (2 * 0.01)
    long, short = (row_of(one, js.Fleet.of(1)) for one in (workload, replace(workload, jobs=8000)))
    assert abs(long["mean_response"] - exact) < long["mean_response_ci"] < 0.15 * exact
    assert long["utilization"] == pytest.approx(0.99, abs=0.002) and long["machine_hours"] == pytest.approx(1)
    assert long["completed"] == long["jobs"] > long["warm_up"] > 0 and not long["queues_grow"]
    assert short["mean_response"] < 0.8 * exact and (short["jobs"], short["warm_up"]) == (8000, 0)


def test_the_papers_setting_keeps_its_jobs_from_idle():
    default, given = (row_of(js.Workload(rate=30, **jobs), None) for jobs in ({}, {"jobs": 8000}))
    assert default == given and default["warm_up"] == 0


@pytest.mark.parametrize(("rate", "fleet"), [(25, js.Fleet.of(4)), (10.5, ONE_SLOW)])
def test_a_fleet_that_cannot_keep_up_has_no_mean(rate, fleet):
    with pytest.warns(js.InputWarning, match="cannot keep up"):
        result = js.compare(POLICY, js.Workload(rate=rate), fleet, breakdown=False)
    (row,) = result.rows
    assert row["queues_grow"] and row["mean_response"] == row["p99_response"] == np.inf
    assert np.isnan(row["mean_response_ci"]) and "cannot keep up" in str(result)
    assert not row_of(js.Workload(rate=9.5), fleet)["queues_grow"]


@pytest.mark.slow
def test_an_overload_with_a_long_timeout_loses_the_excess():
    workload, fleet = js.Workload(rate=25), replace(js.Fleet.of(4), timeout=300)
    row = row_of(workload, fleet)
    assert row["timed_out"] / row["jobs"] == pytest.approx(1 - 20 / 25, abs=0.005) and not row["queues_grow"]
    assert row_of(replace(workload, jobs=8000), fleet)["queues_grow"]


@pytest.mark.slow
@pytest.mark.parametrize("length", [{}, {"jobs": 300}])
def test_size_names_no_fleet_that_cannot_keep_up(length):
    """Each of these SLOs holds on fewer machines for 300 jobs."""
    workload = js.Workload(rate=52, **length)
    assert machines_for("p99=30", workload) == 11
    assert machines_for("p99=30", workload, replace(js.Fleet.of(1), timeout=300)) == 11
    assert machines_for("p99=30", replace(workload, rate=22), ONE_SLOW) == 5


@pytest.mark.slow
@pytest.mark.parametrize("length", [{}, {"jobs": 300}])
def test_size_covers_the_peak_of_a_cycle(length):
    """The peak needs 9.5 machines, and the mean 5."""
    assert machines_for("p99=1", js.Workload(cycle_amplitude=0.9, cycle_seconds=3600, **length)) == 10


def test_a_cycle_that_is_too_long_to_run_is_refused():
    with pytest.raises(js.InputError, match="over the limit .* --jobs"):
        row_of(js.Workload(rate=2000, cycle_amplitude=0.5), js.Fleet.of(800))


@pytest.mark.slow
def test_machines_fail_and_scale_as_in_the_long_run():
    flaky = js.Fleet([js.Group(1, slots=16, mtbf=3000, mttr=1000)])
    row = row_of(js.Workload(rate=0.5), flaky)
    assert row["failed"] / row["jobs"] == pytest.approx(0.25, abs=0.03)
    scaled = js.Fleet([js.Group(16)], autoscale=js.Autoscale(target=0.5))
    for jobs in {}, {"jobs": 1000}:
        assert row_of(js.Workload(**jobs), scaled, streams=4)["utilization"] == pytest.approx(0.5, abs=0.05)
    # Five busy machines at a target of 60% ask for nine, and the tolerance keeps them.
    scaled = replace(scaled, autoscale=js.Autoscale(target=0.6, initial=16))
    assert row_of(js.Workload(), scaled, streams=4)["utilization"] == pytest.approx(5 / 9, abs=0.005)


@pytest.mark.slow
def test_the_slo_holds_for_the_jobs_that_arrive_during_an_outage():
    """Two jobs of a second arrive each second, and two machines are down for four seconds of a thousand."""
    trace = js.Trace.of(np.arange(2000) // 2, np.ones(2000))
    like = js.Fleet([js.Group(3)], outages=[js.Outage(start=499.5, duration=4, count=2)], client=js.Client(retries=1))
    overall = js.compare(POLICY, trace, like, records=True).table("jobs")
    assert (overall["response"] <= 2.5).mean() > 0.99
    (row,) = js.size("p99=2.5", POLICY, trace, like).rows
    during = overall.query("499.5 <= arrival < 503.5")["response"]
    assert row["machines"] == 4 and row["one_below"]["slo_value"] == pytest.approx(during.max(), rel=0.01)


def test_the_terminal_counts_no_misses_of_a_deadline_that_was_never_set(cli):
    flags = "--policy", POLICY, "--rate", 9.5, "--fleet", 4
    for command in ("compare", "--by-type"), ("sweep", "--vary", "seed=0,1"):
        unset, given = (cli(*command, *flags, *more).out.split() for more in ((), ("--deadline", 0.25)))
        assert "success" in given and "success" not in " ".join(unset).replace("no success rate", "").split()
    assert "success" in str(js.compare(POLICY, js.Workload(rate=30), breakdown=False)).split()


def test_a_large_fleet_of_unlike_machines_is_bisected():
    """Turns give a slow machine as many jobs as a fast one, so at 1,000 jobs a second 200 are exactly full."""
    result = js.size("p99=1", POLICY, js.Workload(rate=1000), ONE_SLOW, streams=4)
    tried = result._tried([])["sizes_tried"]
    assert 200 < result.rows[0]["machines"] <= 206 and len(tried) < 15


@pytest.mark.slow
def test_replicas_whose_batches_fill_slowly_are_run_until_they_have():
    """A step takes 10 ms and 1 ms a request, so at 80% of the limit on requests it settles at 50 ms."""
    step = {"base": 0.01, "prefill_token": 0, "sequence": 1e-3, "kv_token": 0}
    fleet = js.Fleet([js.Group(40, discipline="llm", slots=256, step=step)])
    workload = js.Workload(rate=40 * 0.8 / (1e-3 * 200), input_tokens=10, output_tokens=201, tokens_cv=0)
    row = row_of(workload, fleet, streams=2)
    assert row["mean_tpot"] == pytest.approx(0.01 / (1 - 0.8), rel=0.03) and row["jobs"] < 200_000


def steady_log(rates, seconds=100):
    """Jobs of a second, at each rate in turn."""
    rng = np.random.default_rng(0)
    arrival = [rng.uniform(seconds * i, seconds * (i + 1), rate * seconds) for i, rate in enumerate(rates)]
    return js.Trace.of(np.concatenate(arrival), np.ones(seconds * sum(rates)))


@pytest.mark.parametrize(
    ("rates", "grows"),
    [([12], True), ([9], False), ([4, 4, 4, 13], True), ([4, 13, 4, 4], False), ([2, 4, 6, 8], False)],
)
def test_a_logs_backlog_grows_only_if_it_ends_in_an_overload(rates, grows):
    assert row_of(steady_log(rates), js.Fleet.of(10))["queues_grow"] == grows


@pytest.mark.slow
def test_size_passes_no_fleet_whose_backlog_is_growing_when_the_log_ends():
    assert machines_for("p99=1000", steady_log([4, 4, 4, 13]), streams=1) == 13
    assert machines_for("p99=1000", js.Trace.of(np.zeros(500), np.ones(500)), streams=1) == 1


@pytest.mark.slow
def test_a_long_run_has_its_tables_and_a_page_that_counts_no_unset_deadline(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxsched.api.compare.RECORDED_JOBS", 2000)
    fleet = js.Fleet([js.Group(8)], queue_limit=0, client=js.Client(retries=2))
    result = js.compare(POLICY, js.Workload(rate=30), fleet, streams=1)
    result.save(tmp_path)
    (row,), rates = result.rows, pd.read_csv(tmp_path / "fleet_over_time.csv").mean(numeric_only=True)
    assert rates["job_rate"] == pytest.approx(30, rel=0.03)
    assert rates["attempt_rate"] / rates["job_rate"] == pytest.approx(1 + row["retries"] / row["jobs"], rel=0.03)
    assert result.table("by_type")["jobs"].sum() == pytest.approx(row["jobs"], abs=11)
    assert result.table("over_time")["load"].mean() == pytest.approx(0.75, rel=0.03)
    assert row["success_rate"] > 0 and "deadline" not in Page(tmp_path).text.partition("Settings and versions")[0]
