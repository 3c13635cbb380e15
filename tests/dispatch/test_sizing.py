"""`size` against a scan of `compare` over every size, judged from the records of single jobs."""

import dataclasses
import signal
import time
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxsched as js

pytestmark = pytest.mark.filterwarnings("ignore::jaxsched.InputWarning")

MOST = 10
FOUR_AT_ONCE = js.Trace.of(np.zeros(4), np.ones(4))


def holds(slos, policy, workload, fleet, streams=1):
    result = js.compare(policy, workload, fleet, streams=streams, records=True)
    every = result.table("jobs")

    def one(jobs, name, limit):
        if name == "success":
            return jobs["success"].mean() >= limit
        done = jobs[jobs["status"] == "completed"]
        column, share = "wait" if name.startswith("wait") else "response", float(name.rpartition("p")[2]) / 100
        return len(done) / len(jobs) >= share and (done[column] <= limit * (1 + 1e-6)).mean() >= share

    parts = [every, *(every[every["arrival"].between(outage.start, outage.end, "left")] for outage in fleet.outages)]
    limits = [slo.split("=") for slo in slos]
    is_met = all(one(jobs, name, float(limit)) for jobs in parts if len(jobs) for name, limit in limits)
    return is_met and not result.rows[0]["queues_grow"]


def scan(slos, policy, workload, like, streams=1):
    return next((n for n in range(1, MOST + 1) if holds(slos, policy, workload, like.resized(n), streams)), None)


groups = st.builds(
    js.Group, st.integers(1, 5), st.sampled_from(["io", "compute"]), st.sampled_from([0.1, 0.5, 1.0, 2.0, 4.0])
)
slo_lists = st.lists(
    st.sampled_from(["success=0.6", "success=0.9", "p50=1", "p90=2.5", "p99=8", "wait.p50=0", "wait.p90=1"]),
    min_size=1,
    max_size=2,
)


def random_trace(seed, rate):
    rng = np.random.default_rng(seed)
    types = rng.choice(["io", "compute"], 200)
    return js.Trace.of(rng.exponential(1 / rate, 200).cumsum(), rng.lognormal(-0.7, 0.7, 200), types, deadline=2)


def test_the_answer_equals_a_scan_on_mixed_fleets():
    answers = []

    @settings(max_examples=30)
    @given(st.lists(groups, min_size=1, max_size=3), slo_lists, st.integers(0, 99), st.sampled_from([1, 3, 8]))
    def check(groups, slos, seed, rate):
        trace, like = random_trace(seed, rate), js.Fleet(groups)
        answers.append(js.size(slos, "round-robin", trace, like, max_machines=MOST).rows[0]["machines"])
        assert answers[-1] == scan(slos, "round-robin", trace, like)

    check()
    assert len(set(answers)) > 4 and None in answers


@pytest.mark.slow
@settings(max_examples=20)
@given(st.lists(groups, min_size=1, max_size=2), slo_lists, st.sampled_from([1, 3]))
def test_the_answer_equals_a_scan_with_streams_chunks_chance_and_lost_jobs(groups, slos, rate):
    workload = js.Workload(rate, 1500, deadline=2, lengths="exponential", mean_length=0.6)
    like = js.Fleet(groups, timeout=1.5)
    (row,) = js.size(slos, "random", workload, like, max_machines=MOST, streams=3).rows
    assert row["machines"] == scan(slos, "random", workload, like, streams=3)


@pytest.mark.slow
def test_spares_cover_every_way_to_lose_machines():
    trace, like = random_trace(0, 4), js.Fleet([js.Group(1, "io", 3.0), js.Group(2, "compute")])

    def survives(size):
        machines = [dataclasses.replace(g, count=1) for g in like.resized(size).groups for _ in range(g.count)]
        left = {kept for count in range(size - 2, size + 1) for kept in combinations(machines, count)}
        return all(holds(["p90=2.5"], "round-robin", trace, js.Fleet(kept)) for kept in left)

    spared, plain = (js.size("p90=2.5", "round-robin", trace, like, spare=spare).rows[0] for spare in (2, 0))
    assert spared["machines"] == next(filter(survives, range(3, MOST + 1))) >= plain["machines"] + 2
    assert js.size("p99=1", "earliest", FOUR_AT_ONCE, spare=3).rows[0]["machines"] == 7


@pytest.mark.parametrize(("zones", "machines"), [(2, 8), (3, 6), (5, 5)])
def test_a_spare_zone_leaves_enough_machines_whichever_zone_is_lost(zones, machines):
    (row,) = js.size("p99=1", "earliest", FOUR_AT_ONCE, js.Fleet([js.Group(1)], zones=zones), spare="zone").rows
    assert (row["machines"], row["working_fleet"]) == (machines, "4")


def test_a_spare_zone_may_hold_the_fast_machine(cli, tmp_path):
    """Only a fast machine is in time, and the second of those is the fourth machine."""
    (log := tmp_path / "log.csv").write_text("arrival,length\n0,2\n")
    js.write_fleet(js.Fleet([js.Group(1), js.Group(1, speed=2)], zones=3), fleet := tmp_path / "fleet.toml")
    flags = "size", log, "--slo=p99=1", "--policy=earliest-finish", "--spare=zone"
    assert cli(*flags, "--fleet", fleet).out.startswith("4 machines under earliest-finish")
    assert "zones = 3" in cli(*flags).refusal


def test_a_limit_on_energy_is_for_the_run_or_for_a_job(tmp_path):
    """Four machines at 900 W for a second use 3,600 J, which is 0.001 kWh."""
    like = js.Fleet([js.Group(1, idle_watts=100, busy_watts=900)])

    def sized(limit):
        return js.size(["p99=1", f"energy={limit}"], "earliest", FOUR_AT_ONCE, like, max_machines=6)

    limits = "0.0011kWh", "0.0009", "901J", "899J"
    assert [sized(limit).rows[0]["machines"] for limit in limits] == [4, None, 4, None]
    sized("901J").save(tmp_path)
    assert "use at most 901 J for a job" in (tmp_path / "report.html").read_text()


def test_every_slo_must_hold():
    def machines(*slos):
        return js.size(slos, "earliest", FOUR_AT_ONCE).rows[0]["machines"]

    assert (machines("p50=5"), machines("p99=1", "p50=5"), machines("p50=5", "p99=1")) == (1, 4, 4)
    assert (machines("wait.p50=0"), machines("wait.p100=0"), machines("wait.p100=1")) == (2, 4, 2)


def test_a_small_fleet_is_found_though_all_larger_ones_fail():
    trace, like = (
        js.Trace.of(0.3 * np.arange(500), np.ones(500)),
        js.Fleet([js.Group(9, speed=4), js.Group(1, speed=0.1)]),
    )
    assert js.size("p99=2", "round-robin", trace, like).rows[0]["machines"] == 1


def test_a_response_equal_to_the_target_meets_it_in_many_streams():
    (row,) = js.size("p99=120", "earliest", js.Trace.of(200 * np.arange(50), np.full(50, 120)), streams=4).rows
    assert (row["machines"], row["slo_value"]) == (1, 120)


@pytest.mark.slow
def test_compare_gives_the_same_figures_and_confirms_the_headroom():
    def longest_idle(observation):
        return observation.backlog.argmin()

    def figures(machines, load=1):
        return js.compare(longest_idle, trace.scaled(load), like.resized(machines), breakdown=False).rows[0]

    trace, like = random_trace(1, 3), js.Fleet([js.Group(1, "io", price=3), js.Group(2, "compute")])
    (row,) = js.size("p90=3", longest_idle, trace, like).rows
    machines, load = row["machines"], 1 + row["headroom"]
    for own, size in ((row, machines), (row["one_below"], machines - 1)):
        assert all(own[name] == figures(size)[name] for name in ("success_rate", "mean_response", "p99_response"))
    assert holds(["p90=3"], longest_idle, trace.scaled(load), like.resized(machines))
    assert not holds(["p90=3"], longest_idle, trace.scaled(1.15 * load), like.resized(machines))
    assert row["price"] == sum(group.count * group.price for group in like.resized(machines).groups)


def test_size_says_why_no_fleet_passes():
    too_long = js.size("p99=0.21", "round-robin", js.Workload(jobs=1000), streams=4).rows[0]
    assert too_long["machines"] is None and "even with no waiting" in too_long["note"]
    assert "up to 3 machines" in js.size("p99=1", "earliest", FOUR_AT_ONCE, max_machines=3).rows[0]["note"]


@pytest.mark.slow
def test_past_the_budget_large_sizes_are_probed_and_an_answer_is_still_the_smallest(monkeypatch):
    monkeypatch.setattr("jaxsched.api.size.SCAN_BUDGET", 0)
    burst = js.Trace.of([*[0] * 150, 1e6], np.ones(151))
    assert js.size("p100=1", "round-robin", burst).rows[0]["machines"] == 150
    probed, scanned = (js.size("p100=1", "round-robin", burst, max_machines=140, every_size=e) for e in (False, True))
    assert probed.rows[0]["note"] == "no fleet of up to 64 machines passes, nor does one of 128 or 140"
    assert scanned.rows[0]["note"] == "no fleet of up to 140 machines passes"


def test_lost_jobs_are_shown_and_do_not_buy_a_quantile():
    trace, like = js.Trace.of(np.repeat(np.arange(50) * 10, 4), np.ones(200)), js.Fleet([js.Group(1)], timeout=0)
    assert js.size("p99=2", "round-robin", trace, like).rows[0]["machines"] == 4
    headline = str(js.size("p50=2", "round-robin", trace, like)).splitlines()[0]
    assert headline.startswith("2 machines") and "50.0% of jobs are lost" in headline


@pytest.mark.slow
def test_the_headline_names_a_real_balancer_and_what_knowing_lengths_would_buy():
    result = js.size("p99=4", ["earliest", "round-robin"], js.Trace.of(np.arange(300), [4, 1, 1, 4, 1] * 60))
    knowing, real = (row["machines"] for row in result.rows)
    headline = str(result).splitlines()[0]
    assert knowing < real and headline.startswith(f"{real} machines under round-robin")
    assert f"would save {real - knowing} machine" in headline and f"earliest needs {knowing}" in headline


@pytest.mark.slow
def test_an_interrupt_stops_a_search_whichever_thread_receives_it():
    """A user's policy is traced, on a worker's thread, for each size that is tried."""
    sizes = set()

    def interrupting(observation):
        is_first = not sizes
        sizes.add(len(observation.backlog))
        if is_first:
            signal.raise_signal(signal.SIGINT)
            time.sleep(1)
        return observation.backlog.argmin()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            js.size("p100=1", interrupting, js.Trace.of([*[0] * 8, 1e6], np.ones(9)))
    finally:
        signal.signal(signal.SIGINT, before)
    assert max(sizes) < 8
