"""Logs that may not tell their work: each gives it nearly right, or is refused."""

from collections import Counter
from itertools import product

import numpy as np
import pandas as pd
import pytest

import jaxsched as js
from jaxsched.dispatch.analysis.work import Service
from tests.formats.test_responses import served, text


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


def large_fleet(machines, jobs, halves=False):
    """A stretch of the steady state of single workers at 60% load, whose log names no servers."""
    rng, warm_up = np.random.default_rng(0), 50 * machines
    running = np.where(halves & (np.arange(warm_up + jobs) > warm_up + jobs / 2), machines // 2, machines)
    log = pd.DataFrame({"arrival": rng.exponential(0.2 / 0.6 / running).cumsum(), "server": rng.integers(running)})
    log["work"] = rng.gamma(2, 0.1, len(log))
    done = log.groupby("server")["work"].cumsum()
    end = done + (log["arrival"] - done + log["work"]).groupby(log["server"]).cummax()  # Lindley's recursion
    return log.assign(response=end - log["arrival"]).drop(columns="server")[warm_up:]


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
