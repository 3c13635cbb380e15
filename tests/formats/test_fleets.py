import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsched as js

STORED = Path(__file__).parents[1] / "data/fleet-format-1.toml"
OPERATIONS, LLM = (STORED.with_stem(f"fleet-format-1-{name}") for name in ("operations", "llm"))


def test_a_format_1_file_opens_whole(tmp_path):
    groups = [js.Group(6, "cpu", slots=4), js.Group(2, "gpu", speed=1.5, price=8)]
    assert js.read_fleet(STORED) == js.Fleet(
        groups, slowdown={"render": {"cpu": 10, "gpu": 1}}, queue_limit=20, timeout=5
    )
    (tmp_path / "windows.toml").write_text(STORED.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert js.read_fleet(tmp_path / "windows.toml") == js.read_fleet(STORED)


def test_counts():
    assert js.read_fleet("8") == js.Fleet.of(8)
    assert js.read_fleet("io=5, compute = 0") == js.Fleet.of(io=5, compute=0)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("speed =", "sped =", "group 2: unknown key 'sped'"),
        ("timeout", "time_out", "unknown key 'time_out'"),
        ("speed = 1.5", "speed = 0", "group 2: speed must be"),
        ("count = 6", "count = 6.5", "group 1: count must be a whole number"),
        ("count = 6", "", "group 1: count is missing"),
        ("count = 6", "count = 9999", "number of machines"),
        ("cpu = 10, ", "", r"slowdown.render must be a table with a number for each machine type \(cpu, gpu\)"),
        ("{ cpu = 10, gpu = 1 }", "[10, 1]", "slowdown.render must be"),
        ("cpu = 10", "cpu = 0", "slowdown.render.cpu"),
        ("format = 1", "format = 2", "upgrade"),
        ('"cpu"', "cpu", "line 6"),
    ],
)
def test_a_bad_file_names_the_key(tmp_path, old, new, message):
    (tmp_path / "fleet.toml").write_text(STORED.read_text().replace(old, new))
    with pytest.raises(js.InputError, match=f"fleet.toml: .*{message}"):
        js.read_fleet(tmp_path / "fleet.toml")


def test_every_key_of_an_operated_fleet_is_read():
    group = {"discipline": "shared", "max_jobs": 8, "mtbf": 86400, "mttr": 120, "idle_watts": 90, "busy_watts": 240}
    retries = {"retries": 2, "retry_on": ["rejected", "failed"], "budget": 0.2, "budget_burst": 20}
    limits = {"min_machines": 2, "initial": 4, "up_machines": 2, "up_percent": 50, "down_machines": 1}
    timing = {"repeat": 86400, "startup": 30, "period": 30, "stabilization": 600}
    assert js.read_fleet(OPERATIONS) == js.Fleet(
        [js.Group(12, "web", slots=4, price=0.2, **group)],
        queue_limit=50,
        detection_delay=2,
        silent_outages=True,
        priority={"checkout": 1},
        outages=[js.Outage(start=3600, duration=300, machine=1, count=2)],
        client=js.Client(timeout=10, cancels=True, backoff=0.1, max_backoff=2, jitter=0.5, **retries),
        autoscale=js.Autoscale(target=0.6, schedule=[(0, 2), (28800, 6)], tolerance=0.05, **limits, **timing),
    )


def test_every_key_of_an_llm_fleet_is_read():
    step = {"base": 0.0156, "prefill_token": 9.5e-5, "sequence": 4e-6, "kv_token": 2e-7}
    group = js.Group(2, slots=128, discipline="llm", batch_tokens=2048, kv_tokens=41408, step=step)
    assert js.read_fleet(LLM) == js.Fleet([group])


@pytest.mark.parametrize("stored", [STORED, OPERATIONS, LLM])
def test_a_written_file_reads_as_the_same_fleet(stored, tmp_path):
    js.write_fleet(js.read_fleet(stored), tmp_path / "copy.toml", comment="Two lines\ncount = 3")
    assert js.read_fleet(tmp_path / "copy.toml") == js.read_fleet(stored)


@given(st.text(min_size=1), st.text(), st.floats(1e-6, 1e6))
def test_any_name_and_number_survive_writing(tmp_path_factory, machine, job, factor):
    fleet = js.Fleet([js.Group(1, machine, factor)], slowdown={job: {machine: factor}}, priority={f"{job}!": 1})
    js.write_fleet(fleet, path := tmp_path_factory.mktemp("fleet") / "fleet.toml", comment=job)
    assert js.read_fleet(path) == fleet


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max_jobs", "maxjobs", "group 1: unknown key 'maxjobs'; did you mean max_jobs"),
        ("target = 0.6", "max_machines = 9", "autoscale: .*the groups' counts are the most"),
        ("max_jobs", "detection_delay", "group 1: .*'detection_delay' here; it belongs above the first table"),
        ("queue_limit", "retries", r"'retries' here; it belongs under \[client\]"),
        ("checkout", "timeout", "priority: timeout belongs above the first table"),
        ("mttr = 120", "", "group 1: mtbf needs mttr"),
        ("start = 3600", "", "outage 1: start is missing"),
        ("machine = 1", "machine = 11", "outage 1: machine 12 does not exist"),
        ("[[outage]]", "[outage]", "in double brackets"),
        ("[[outage]]", "[[outages]]", "did you mean outage"),
        ("[client]", "[[client]]", "in single brackets"),
        ("timeout = 10.0", 'timeout = "10s"', "client: timeout must be a number"),
        ("target = 0.6", "target = 60", "autoscale: target is a utilization such as 0.6, not 60"),
        ("[28800, 6]", "[28800, 60]", "autoscale.schedule asks for 60 machines"),
    ],
)
def test_a_bad_operation_names_the_key(tmp_path, old, new, message):
    (tmp_path / "fleet.toml").write_text(OPERATIONS.read_text().replace(old, new))
    with pytest.raises(js.InputError, match=f"fleet.toml: .*{message}"):
        js.read_fleet(tmp_path / "fleet.toml")


@pytest.mark.parametrize("bad", [True, float("nan"), "4", 2.0, None, [4]])
def test_a_count_is_a_whole_number_and_nothing_else(bad):
    with pytest.raises(js.InputError, match="count must be a whole number from 0 to 10,000"):
        js.Group(bad)


def test_numpys_numbers_are_numbers(tmp_path):
    schedule = js.Autoscale(schedule=np.array([[0, 1], [60, 2]]))
    js.write_fleet(js.Fleet([js.Group(np.int64(2), speed=np.float32(1.5))], autoscale=schedule), tmp_path / "a.toml")
    expected = js.Fleet([js.Group(2, speed=1.5)], autoscale=js.Autoscale(schedule=[(0, 1), (60, 2)]))
    assert js.read_fleet(tmp_path / "a.toml") == expected


@given(st.lists(st.integers(1, 20), min_size=1, max_size=4), st.integers(2, 5))
def test_zones_spread_the_fleet_and_every_group_evenly(counts, zones):
    fleet = js.Fleet([*map(js.Group, counts)], zones=zones, outages=[js.Outage(start=z, zone=z) for z in range(zones)])
    machines, zone, _ = np.array(sorted(fleet.downtimes())).T
    assert machines.tolist() == list(range(sum(counts)))
    for some in (zone, *np.split(zone, np.cumsum(counts)[:-1])):
        assert np.ptp(np.bincount(some.astype(int), minlength=zones)) <= 1


def test_an_outage_of_a_zone_or_a_whole_group_grows_with_the_fleet():
    def down(groups, **outage):
        fleet = js.Fleet([*map(js.Group, groups)], zones=3, outages=[js.Outage(start=1, **outage)])
        return [one.machine for one in fleet.resized(12).downtimes()]

    assert down([3], zone=1) == [1, 4, 7, 10]
    assert down([1, 1, 1], machine=1) == [4, 5, 6, 7]
    assert down([2, 2], machine=2) == [6]
    assert down([1], machine=0) == [0]


@pytest.mark.parametrize("stored", [STORED, OPERATIONS, LLM])
def test_a_fleet_is_rebuilt_from_a_runs_settings(stored):
    fleet = js.read_fleet(stored)
    assert js.Fleet.from_settings(json.loads(json.dumps(fleet.settings()))) == fleet
