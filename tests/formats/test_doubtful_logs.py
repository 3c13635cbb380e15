"""Logs that may not tell their work: each gives it nearly right, or is refused."""

from collections import Counter
from itertools import product

import numpy as np
import pandas as pd
import pytest

import jaxsched as js
from jaxsched.dispatch.analysis.work import Service
from tests.formats.test_responses import fifo_ends, served, shared_ends, text


def test_short_logs_of_shared_cores_are_right_or_refused(read):
    outcomes = Counter()
    for seed, (cores, load, jobs) in enumerate(product((1, 2, 4, 8), (0.5, 0.8, 0.95), (40, 150, 600))):
        log = served([Service(None, cores)], load, jobs + 100, seed=seed)[50:-50]
        try:
            is_right = read(text(log)).mean_length == pytest.approx(log["work"].mean(), rel=0.1)
            outcomes["right" if is_right else "wrong"] += 1
        except js.InputError as error:
            assert "--served-by" in str(error)
            outcomes["refused"] += 1
    assert outcomes["wrong"] == 0 and outcomes["right"] >= 8


def test_busy_workers_that_share_cores_are_not_taken_for_slow_workers(read):
    log = served([Service(4, 2)], load=0.9)
    assert read(text(log)).mean_length == pytest.approx(log["work"].mean(), rel=0.01)


def behind_single_workers(log):
    """The log with responses in place of its servers."""
    done = log.groupby("server")["work"].cumsum()
    end = done + (log["arrival"] - done + log["work"]).groupby(log["server"]).cummax()  # Lindley's recursion
    return log.assign(response=end - log["arrival"]).drop(columns="server")


def large_fleet(machines, jobs, halves=False):
    """A stretch of the steady state of single workers at 60% load, whose log names no servers."""
    rng, warm_up = np.random.default_rng(0), 50 * machines
    running = np.where(halves & (np.arange(warm_up + jobs) > warm_up + jobs / 2), machines // 2, machines)
    log = pd.DataFrame({"arrival": rng.exponential(0.2 / 0.6 / running).cumsum(), "server": rng.integers(running)})
    log["work"] = rng.gamma(2, 0.1, len(log))
    return behind_single_workers(log)[warm_up:]


@pytest.mark.parametrize("shape", [(64, 300), (64, 2000), (1000, 20_000), (64, 20_000, True), (1000, 100_000, True)])
def test_a_large_fleet_does_not_hide_its_queues(read, shape):
    with pytest.raises(js.InputError, match="queueing.*names no server"):
        read(text(large_fleet(*shape)))


def test_a_large_fleet_without_queues_is_read(read):
    log = large_fleet(64, 20_000)
    assert read(text(log.assign(response=log["work"]))).mean_length == pytest.approx(0.2, rel=0.02)


def with_timeout(load, timeout, drops=True):
    """One worker behind a proxy that gives up after `timeout` seconds, when the worker `drops` the request or not."""
    rng, free, response = np.random.default_rng(0), 0.0, []
    arrival, work = rng.exponential(0.2 / load, 4000).cumsum(), rng.gamma(2, 0.1, 4000)
    for at, seconds in zip(arrival, work, strict=True):
        end = max(free, at) + seconds
        free = max(free, min(end, at + timeout)) if drops else end
        response.append(min(end - at, timeout))
    log = pd.DataFrame({"arrival": arrival, "response": response, "work": work, "server": "a"})
    return log.assign(status=np.where(log["response"] >= timeout, 504, 200))


@pytest.mark.parametrize("columns", [[], ["status"]], ids=["by status", "by their time"])
def test_the_work_of_requests_that_timed_out_in_a_queue_is_estimated(read, columns):
    log = with_timeout(0.9, 1.5)
    assert 0.05 < (log["status"] == 504).mean() < 0.1
    assert read(text(log.drop(columns=columns))).mean_length == pytest.approx(log["work"].mean(), rel=0.02)
    log = with_timeout(0.75, 1.5, drops=False)
    assert 0.99 < read(text(log.drop(columns=columns))).mean_length / log["work"].mean() < 1.1
    with pytest.raises(js.InputError, match="timed out on crowded servers.*calmer period"):
        read(text(with_timeout(1.15, 1.5).drop(columns=columns)))


def test_size_names_no_fleet_for_requests_whose_end_was_never_seen(read):
    hangs = (np.arange(200) % 20 == 0) & (np.arange(200) < 100)
    log = pd.DataFrame({"arrival": 40 * np.arange(200), "response": np.where(hangs, 30, 1), "server": "a"})
    trace = read(text(log.assign(status=np.where(hangs, 504, 200))))
    assert trace.length.max() == 30
    with pytest.raises(js.InputError, match="2.5% of the requests timed out.*cancels = true"):
        js.size("p99=60", "round-robin", trace)
    assert "no size can pass" in js.size("p99=10", "round-robin", trace).rows[0]["note"]
    assert js.size("p99=60", "round-robin", trace.window(4000, 8000)).rows[0]["machines"] == 1
    dropping = js.Fleet([js.Group(1)], client=js.Client(timeout=29.9, cancels=True))
    assert js.size("p95=60", "round-robin", trace, dropping).rows[0]["timed_out"] == 5


def proxied(cores, load, jobs, seed):
    """Quick, heavy-tailed requests as a proxy logs them: in whole milliseconds, and with a short way to the server."""
    rng = np.random.default_rng(seed)
    arrival, work = rng.exponential(0.01 / load / cores, jobs).cumsum(), 0.01 * rng.lognormal(-0.845, 1.3, jobs)
    end = shared_ends(arrival, work, cores) + rng.exponential(0.0004, jobs)
    return pd.DataFrame({"arrival": arrival.round(3), "response": end.round(3) - arrival.round(3), "work": work})


@pytest.mark.parametrize("seed", range(4))
def test_the_rounding_of_quick_requests_adds_no_cores(read, seed):
    log = proxied(2, 0.75, 3000, seed).assign(server="a")
    assert read(text(log)).served_by == js.Fleet([js.Group(1, slots=2, discipline="shared")])


@pytest.mark.parametrize("seed", range(6))
def test_a_handful_of_crowded_requests_is_refused_until_its_servers_are_stated(read, saved, seed):
    log = served([Service(None, 1)], load=0.9, jobs=25, seed=seed)
    with pytest.raises(js.InputError, match='--served-by FILE.toml.*discipline = "shared"'):
        read(text(log))
    stated = saved('[[group]]\ncount = 1\nslots = 1\ndiscipline = "shared"\n', "servers.toml")
    np.testing.assert_allclose(read(text(log), served_by=stated).length, log["work"], atol=0.003)


def test_stating_the_inferred_servers_gives_the_same_work(read):
    log = text(served([Service(4, 2)], jobs=1500))
    inferred = read(log)
    np.testing.assert_array_equal(read(log, served_by=inferred.served_by).length, inferred.length)


def test_small_servers_beside_large_ones_are_told_apart(read):
    trace = read(text(served([Service(1), Service(3), Service(3)], jobs=1000)))
    assert trace.served_by == js.Fleet([js.Group(1), js.Group(2, slots=3)])


def test_a_few_requests_that_waited_long_are_not_taken_as_work(read):
    """Of 24 requests with no server, four queued behind one that took ten seconds."""
    arrival = np.array([*range(0, 400, 20), 381, 382, 383, 384]) + 0.001
    work = np.where(np.arange(24) == 19, 10, 0.5)
    with pytest.raises(js.InputError, match="queueing.*only one, state it with --served-by"):
        read(log := text(pd.DataFrame({"arrival": arrival, "response": fifo_ends(arrival, work, 1) - arrival})))
    np.testing.assert_allclose(read(log, served_by="1").length, work, atol=1e-6)


def test_a_server_that_never_held_two_requests_does_not_get_the_slots_of_a_larger_one(read):
    large = served([Service()], capacity=6, jobs=2000)
    small = large[:150].assign(arrival=np.arange(150) * 0.5, response=large["work"].clip(upper=0.4), server="small")
    trace = read(text(pd.concat([large, small]).sort_values("arrival")))
    assert [group.slots > 1 for group in trace.served_by.groups] == [True, False]


def test_a_large_fleet_at_light_load_does_not_hide_a_quarter_of_its_time(read):
    """In this draw, responses happen to grow less with the requests in flight than their waiting would suggest."""
    rng, jobs = np.random.default_rng([0, 32, 3000]), 4920
    arrival, work = rng.exponential(1 / 32, jobs).cumsum(), rng.lognormal(np.log(0.2) - 0.5, 1, jobs)
    log = behind_single_workers(pd.DataFrame({"arrival": arrival, "work": work, "server": rng.integers(32, size=jobs)}))
    assert log["work"][-3000:].sum() < 0.75 * log["response"][-3000:].sum()
    with pytest.raises(js.InputError, match="queueing.*names no server"):
        read(text(log[-3000:]))
