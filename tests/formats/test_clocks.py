"""Logs in local time across a change of the clocks, against the same logs with their offsets."""

import numpy as np
import pandas as pd
import pytest

import jaxsched as js

CHANGES = [
    ("Europe/Berlin", "2025-10-26", "repeat"),
    ("America/Chicago", "2024-11-03", "repeat"),
    ("Europe/London", "2025-03-30", "skip"),
    ("Australia/Melbourne", "2025-10-05", "skip"),
]


def log(arrival, length=1):
    return pd.DataFrame({"arrival": arrival, "length": length}).to_csv(index=False)


@pytest.mark.parametrize(("zone", "day", "change"), CHANGES)
def test_a_busy_log_that_shows_a_change_needs_its_zone(read, zone, day, change):
    times = pd.date_range(day, periods=600, freq="30s", tz=zone)
    local, truth = times.tz_localize(None), np.arange(0, 18000, 30)
    for order in local, local.sort_values():
        with pytest.raises(js.InputError, match=f"shows the hour from {day} .* clocks {change}.*--time-zone"):
            read(log(order))
    for clear in times, pd.date_range(day, periods=600, freq="30s"):
        assert read(log(clear)).arrival.tolist() == truth.tolist()
    assert read(log(local), time_zone=zone).arrival.tolist() == truth.tolist()
    in_each_hour = np.bincount((read(log(local.sort_values()), time_zone=zone).arrival // 3600).astype(int))
    np.testing.assert_allclose(in_each_hour, [120] * 5, atol=25)


@pytest.mark.parametrize(("zone", "day", "change"), CHANGES)
def test_a_sparse_log_of_jobs_that_run_across_a_change_needs_its_zone(read, zone, day, change):
    start = pd.Timestamp(day, tz=zone) + pd.to_timedelta([-50, -26, 0.5, 20, 45], "h")
    end = start + pd.Timedelta(hours=4)
    content = pd.DataFrame({"start": start.tz_localize(None), "end": end.tz_localize(None)}).to_csv(index=False)
    with pytest.raises(js.InputError, match=f"may cross .* clocks {change}.*--time-zone"):
        read(content)
    trace = read(content, time_zone=zone)
    assert trace.length.tolist() == [4 * 3600] * 5
    assert trace.arrival.tolist() == (start - start[0]).total_seconds().tolist()
    assert read(content, time_zone="UTC").length[2] == 3600 * (3 if change == "repeat" else 5)


def test_a_change_that_touches_no_job_or_lies_outside_the_log_is_let_pass(read):
    assert read(log(pd.date_range("2025-03-25 12:00", periods=10, freq="D"))).jobs == 10
    assert read(log(pd.date_range("2025-10-26 02:10", periods=10, freq="min"))).jobs == 10


def test_a_job_within_the_repeated_hour_takes_the_least_time_possible(read):
    content = "start,end\n2025-10-26 02:10:00,2025-10-26 02:30:00\n2025-10-26 02:50:00,2025-10-26 02:05:00\n"
    assert sorted(read(content, time_zone="Europe/Berlin").length) == [900, 1200]


@pytest.mark.parametrize(("zone", "cause"), [("Berlin", "not a zone's name"), ("Europe/Berlin", "row 3.*skip")])
def test_a_wrong_zone_is_refused(cli, saved, zone, cause):
    path = saved(log(["2025-03-30 01:30:00", "2025-03-30 02:30:00"]))
    assert pd.Series([cli("compare", path, "--time-zone", zone).refusal]).str.contains(cause).all()
