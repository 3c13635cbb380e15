from pathlib import Path

import pytest

import jaxsched as js

STORED = Path(__file__).parents[1] / "data/fleet-format-1.toml"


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
