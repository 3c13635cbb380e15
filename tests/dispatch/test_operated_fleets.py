"""`compare`, `size`, `sweep` and the report on the event engine, against the records of single jobs."""

import re
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxsched as js
from jaxsched.dispatch.policies.registry import FIXED
from jaxsched.report.answers import comparison_answer
from jaxsched.report.fleet_words import fleet_facts
from tests.dispatch.test_report import Page
from tests.dispatch.test_sizing import holds, scan, slo_lists

pytestmark = pytest.mark.filterwarnings("ignore::jaxsched.InputWarning")

POLICY = "round-robin"


def daily(jobs=900):
    """An hour whose middle is several times as busy as its ends."""
    rng = np.random.default_rng(0)
    return js.Trace.of(rng.triangular(0, 1800, 3600, jobs), rng.gamma(2, 4, jobs))


def scaled(target=0.5):
    return js.Fleet(
        [js.Group(12, price=2, discipline="shared", idle_watts=100, busy_watts=100)],
        outages=[js.Outage(start=1800, duration=200)],
        detection_delay=10,
        client=js.Client(retries=1),
        autoscale=js.Autoscale(target=target, startup=20, stabilization=60, min_machines=2, initial=2),
    )


def requests(jobs=300):
    rng = np.random.default_rng(0)
    outputs = np.where(rng.random(jobs) < 0.3, 1, rng.integers(2, 60, jobs))
    return js.Trace.of_tokens(rng.exponential(0.1, jobs).cumsum(), rng.integers(100, 1500, jobs), outputs)


def replicas(count=1, kv_tokens=4000):
    step = {"base": 0.01, "prefill_token": 2e-4, "sequence": 1e-4, "kv_token": 1e-7}
    return js.Fleet([js.Group(count, slots=8, discipline="llm", batch_tokens=512, kv_tokens=kv_tokens, step=step)])


def test_a_row_and_the_fleet_over_time_agree_with_the_records():
    result = js.compare(POLICY, daily(), scaled(), records=True)
    (row,), jobs, fleet = result.rows, result.table("jobs"), result.table("fleet_over_time")
    assert row["retries"] == (jobs["attempts"] - 1).sum() > 0
    assert (row["failed"], row["completed"]) == tuple((jobs["status"] == s).sum() for s in ("failed", "completed"))
    assert row["cost"] == pytest.approx(2 * row["machine_hours"])
    hours = (fleet["paid_for"] * (fleet["end"] - fleet["start"])).sum() / 3600
    assert hours == pytest.approx(row["machine_hours"], rel=0.01)
    assert 0.1 * (hours - 200 / 3600) == pytest.approx(row["energy_kwh"], rel=0.01)
    down = fleet[(fleet["start"] > 1810) & (fleet["end"] < 2000)]
    assert len(down) and (down["paid_for"] - down["in_service"] > 0.99).all()


@pytest.mark.slow
def test_the_cheapest_target_and_the_smallest_fixed_fleet_equal_a_scan_and_the_page_tells_them(tmp_path):
    trace, slos = daily(), ["p95=40"]
    result = js.size(slos, POLICY, trace, scaled())
    (row,) = result.rows
    targets = [step / 20 for step in range(1, 18)]  # at 90% and above, a full machine that reads 99% adds no other
    passing = [one for one in targets if all(holds(slos, POLICY, trace, scaled(one * low)) for low in (1, 1.02))]
    costs = {target: js.compare(POLICY, trace, scaled(target)).rows[0]["cost"] for target in passing}
    assert row["autoscaled"]["target"] == min(costs, key=costs.get) < 1
    assert row["autoscaled"]["cost"] == pytest.approx(min(costs.values()))
    fixed = replace(scaled(), autoscale=None)
    assert [holds(slos, POLICY, trace, fixed.resized(row["machines"] - fewer)) for fewer in (0, 1)] == [True, False]

    result.save(tmp_path)
    text, target = Page(tmp_path).text, row["autoscaled"]["target"]
    assert text.startswith(f"Autoscaling to {target:.0%} utilization under round-robin can answer 95% of")
    assert f"saves {1 - row['autoscaled']['cost'] / row['cost']:.1%}" in text and not re.search(r"--[a-z]", text)
    assert "The fleet over time" in text and "1 machine is down from 30 min to 33.3 min after the first job" in text
    assert js.read_fleet(tmp_path / "sized-fleet.toml") == scaled(target)
    assert set(pd.read_csv(tmp_path / "targets_tried.csv").query("passes")["target"]) <= set(passing)


@pytest.mark.slow
def test_the_smallest_fleet_equals_a_scan_with_shared_cores_an_outage_and_retries():
    answers, like = [], replace(scaled(), autoscale=None)

    @settings(max_examples=15)
    @given(st.lists(st.sampled_from([2, 8, 30]), min_size=1, max_size=2), slo_lists, st.integers(0, 3000))
    def check(speeds, slos, start):
        groups = [replace(like.groups[0], count=1, speed=speed) for speed in speeds]
        fleet = replace(like, groups=groups, outages=[js.Outage(start=start, duration=400)])
        trace = replace(daily(), deadline=np.full(900, 2, np.float32))
        answers.append(js.size(slos, POLICY, trace, fleet, max_machines=10).rows[0]["machines"])
        assert answers[-1] == scan(slos, POLICY, trace, fleet)

    check()
    assert len(set(answers)) > 2


@pytest.mark.slow
def test_a_sweep_varies_the_keys_of_a_fleet_file(cli, tmp_path):
    trace = daily()
    pd.DataFrame({"arrival": trace.arrival, "length": trace.length}).to_csv(log := tmp_path / "log.csv", index=False)
    js.write_fleet(scaled(), fleet := tmp_path / "fleet.toml")
    varied = "--vary=autoscale.target=0.3,0.8", "--vary=outage.start=900", "--vary=detection-delay=5"
    rows = cli("sweep", log, "--fleet", fleet, "--policy", POLICY, *varied, "--json").results
    for row, target in zip(rows, (0.3, 0.8), strict=True):
        same = replace(scaled(target), outages=[js.Outage(start=900, duration=200)], detection_delay=5)
        (expected,) = js.compare(POLICY, trace, same).rows
        assert row["autoscale.target"] == target
        assert (row["cost"], row["p99_response"]) == pytest.approx((expected["cost"], expected["p99_response"]))
    assert "choose from autoscale.target, " in cli("sweep", "--vary=autoscale.goal=1").refusal
    assert "target is a utilization" in cli("sweep", "--vary=autoscale.target=0.5,60").refusal


def test_the_times_of_tokens_are_those_of_the_records_and_a_request_that_cannot_fit_is_told():
    trace = requests()
    with pytest.warns(js.InputWarning, match="can never fit its KV cache"):
        result = js.compare(POLICY, trace, replicas(3, kv_tokens=1450), records=True)
    (row,), jobs = result.rows, result.table("jobs")
    assert row["rejected"] == (trace.input_tokens + trace.output_tokens > 1450).sum() > 0
    for name in ("ttft", "tpot"):
        times = jobs[name].dropna()
        assert row[f"mean_{name}"] == pytest.approx(times.mean(), rel=1e-4)
        assert row[f"p99_{name}"] == pytest.approx(np.quantile(times, 0.99, method="inverted_cdf"))


@pytest.mark.slow
def test_replicas_for_slos_on_tokens_equal_a_scan():
    trace, answers = requests(), []
    runs = [js.compare(POLICY, trace, replicas(count), records=True).table("jobs") for count in range(1, 9)]
    for ttft, tpot in (0.5, 1), (100, 0.02), (2, 0.05):
        met = [(jobs["ttft"] <= ttft).mean() >= 0.95 and (jobs["tpot"].dropna() <= tpot).mean() >= 0.9 for jobs in runs]
        answers.append(js.size([f"ttft.p95={ttft}", f"tpot.p90={tpot}"], POLICY, trace, replicas()).rows[0]["machines"])
        assert answers[-1] == 1 + met.index(True)
    assert len(set(answers)) > 1


@pytest.mark.parametrize(
    ("slo", "kv_tokens", "reason"),
    [("ttft.p99=0.2", 4000, "get a first token within 0.2 s"), ("tpot.p50=9ms", 4000, "0% of"), ("p99=9", 999, "KV")],
)
def test_size_says_at_once_why_no_number_of_replicas_passes(slo, kv_tokens, reason):
    (row,) = js.size(slo, POLICY, requests(), replicas(kv_tokens=kv_tokens)).rows
    assert row["machines"] is None and reason in row["note"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: js.compare(POLICY, replace(daily(), deadline=np.ones(900)), scaled(), bound=True), "does not apply"),
        (lambda: js.compare(POLICY, daily(), scaled(), resamples=10), "does not apply to autoscaling"),
        (lambda: js.size("p99=1", POLICY, daily(), scaled(), spare=1), r"add an \[\[outage\]\]"),
        (lambda: js.size("ttft.p99=1", POLICY, daily()), "is about tokens"),
        (lambda: js.compare(POLICY, requests()), "need a --fleet file"),
        (lambda: js.size("p99=1", POLICY, requests(), js.Fleet.of(2)), "need a --fleet file"),
        (lambda: js.compare(POLICY, daily(), replicas()), "needs tokens"),
    ],
)
def test_what_does_not_apply_is_refused(call, message):
    with pytest.raises(js.InputError, match=message):
        call()


def test_settings_that_cannot_matter_get_a_warning_and_size_refuses_an_outage_that_it_cannot_test():
    short, fleet = daily().window(0, 300), replace(scaled(), priority={"gold": 1})
    with pytest.warns(js.InputWarning) as caught:
        js.compare(POLICY, short, fleet)
    text = " ".join(str(one.message) for one in caught)
    assert "before the start of 1 outage" in text and "'gold'" in text
    with pytest.raises(js.InputError, match="the outage at start = 1800 would not be tested"):
        js.size("p99=1", POLICY, short, fleet)


def test_on_a_log_the_autoscaler_starts_with_the_machines_that_the_first_load_asks_for():
    """A minute of jobs that keep 1.9 machines busy: at a target of 50%, that asks for 4 of the 12."""
    trace, fleet = js.Trace.of(np.arange(600) / 10, np.full(600, 0.19)), scaled(0.5)
    fleet = replace(fleet, autoscale=replace(fleet.autoscale, initial=None, min_machines=1), outages=())
    (row,) = js.compare(POLICY, trace, fleet).rows
    assert row["machine_hours"] * 3600 / 60 == pytest.approx(4, abs=0.1)


def test_defaults_that_do_not_suit_a_language_model_get_a_warning():
    unbatched = js.Fleet([replace(replicas().groups[0], slots=1)])
    with pytest.warns(js.InputWarning) as caught:
        js.size("ttft.p99=1ms", POLICY, js.Workload(jobs=10, input_tokens=100, output_tokens=10), unbatched, streams=1)
    text = " ".join(str(one.message) for one in caught)
    assert "max_num_seqs" in text and js.Workload(input_tokens=100, output_tokens=10).deadline is None


@pytest.mark.slow
def test_a_run_that_ends_before_the_replicas_fill_gets_a_warning():
    def told(trace):
        with warnings.catch_warnings(record=True, action="always") as caught:
            js.compare(POLICY, trace, replicas(16))
        return any("replicas start empty" in str(one.message) for one in caught)

    # A request takes about 10 s alone.
    brief = js.Trace.of_tokens(np.arange(300) / 10, [10] * 300, [1000] * 300)
    assert (told(brief), told(brief.scaled(0.01))) == (True, False)


@pytest.mark.optimised
@pytest.mark.slow
def test_size_names_no_replica_that_passes_only_because_the_requests_end():
    """A replica takes over 0.1 s for each of 20 prompts a second."""
    workload = js.Workload(rate=20, jobs=300, input_tokens=500, output_tokens=2, tokens_cv=0)
    assert js.compare(POLICY, workload, replicas(), streams=1).rows[0]["p99_ttft"] < 25
    assert js.size("ttft.p99=25", POLICY, workload, replicas(), streams=1).rows[0]["machines"] == 3


@pytest.mark.slow
def test_requests_too_large_to_serve_make_no_queue_grow():
    workload = js.Workload(rate=2, jobs=300, deadline=None, input_tokens=5000, output_tokens=2, tokens_cv=0)
    (row,) = js.compare(POLICY, workload, replicas(), streams=1).rows
    assert row["offered_load"] > 1 and row["rejected"] == 300 and not row["queues_grow"]


def test_a_prefix_cache_without_a_limit_gets_a_warning():
    trace = js.Trace.of_tokens([0, 1], [600, 600], [2, 2], hash_ids=[[1], [1]])
    with pytest.warns(js.InputWarning, match="never evicts"):
        js.size("ttft.p99=1ms", POLICY, trace, replicas(kv_tokens=None))


def test_an_overloaded_shared_fleet_is_told_though_no_job_waits():
    steady = js.Trace.of(np.arange(900), np.full(900, 3))
    calm, overloaded = (js.compare(POLICY, steady.scaled(load), scaled()).rows[0] for load in (1, 6))
    assert (calm["queues_grow"], overloaded["queues_grow"]) == (False, True)


@pytest.mark.slow
def test_a_timeout_on_waiting_does_not_hide_the_overload_of_shared_machines():
    fleet = js.Fleet([js.Group(2, discipline="shared")], timeout=5)
    with pytest.warns(js.InputWarning, match="the timeout on waiting does nothing"):
        result = js.compare(POLICY, js.Trace.of(np.arange(900), np.full(900, 6)), fleet)
    assert result.rows[0]["timed_out"] == 0 and result.rows[0]["queues_grow"]
    assert "gives up" not in fleet_facts(result.settings)["Fleet"]


def test_an_outage_that_may_miss_the_running_machines_gets_a_warning():
    with pytest.warns(js.InputWarning, match="the outage of machine 11 may hit one that is not running"):
        result = js.compare(POLICY, daily(), replace(scaled(), outages=[js.Outage(start=0, machine=11)]))
    assert result.rows[0]["retries"] == 0


def test_the_page_gives_the_autoscalers_real_thresholds_and_the_causes_of_retries():
    def facts(target):
        fleet = replace(scaled(target), client=js.Client(retries=2, retry_on=["failed"]))
        return fleet_facts({"fleet": fleet.settings(), "workload": {}})

    assert re.search(r"added when they are over 99.0% busy.* under 81.0% for 60 s", facts(0.9)["Autoscaling"])
    assert "Load never adds one" in facts(0.95)["Autoscaling"]
    assert facts(0.9)["Clients"] == "A job that fails is tried up to 2 more times."


@pytest.mark.slow
def test_streams_that_lose_every_job_leave_the_others_their_mean_response():
    fleet = js.Fleet([js.Group(1, mtbf=100, mttr=100)])
    result = js.compare(POLICY, js.Trace.of([0], [70]), fleet, streams=12)
    (row,) = result.rows
    assert 0 < row["failed"] < 1 and row["mean_response"] == pytest.approx(70)
    assert "the average response takes 70 s" in comparison_answer(result)[0]
    assert "fleet_over_time" not in result.tables


@pytest.mark.slow
def test_a_fleet_that_is_down_for_good_is_paid_for_draws_nothing_and_has_no_best_policy():
    fleet = replace(scaled(), outages=[js.Outage(start=0, count=12)])
    rows = js.compare([POLICY, FIXED[POLICY]], js.Trace.of([0, 1800], [1, 1]), fleet).rows
    for row in rows:
        assert (row["failed"], row["retries"], row["energy_kwh"], row["tied"]) == (2, 2, 0, True)
        assert (row["machine_hours"], row["cost"]) == pytest.approx((1, 2))


@pytest.mark.slow
def test_size_names_no_target_at_which_full_machines_might_add_no_other():
    steady, fleet = js.Trace.of(np.arange(900) * 4, np.full(900, 19)), scaled(0.9)
    fleet = replace(fleet, autoscale=replace(fleet.autoscale, initial=12))
    assert holds(["p90=200"], POLICY, steady, fleet)
    assert js.size("p90=200", POLICY, steady, fleet).rows[0]["autoscaled"]["target"] <= 0.85


def test_evenly_spaced_jobs_offer_their_steady_load():
    assert js.compare(POLICY, js.Trace.of([0, 2, 4], [1, 1, 1]), js.Fleet.of(1)).rows[0]["offered_load"] == 0.5
