"""A sweep gives what `compare` gives at each combination."""

import json

import pandas as pd
import pytest

import jaxsched as js
from tests.dispatch.test_report import Page

QUICK = ["--policy", "earliest", "--jobs", 300, "--streams", 4]


def same_figures(row, expected):
    return {name: row[name] for name in expected} == expected


def test_each_row_equals_compare_with_those_flags(cli, tmp_path):
    fixed = [*QUICK, "--load-scale", 0.5, "--speed", 2, "--timeout", 0.05, "--machines", 10]
    varied = ["--vary", "rate=60,150", "--vary", "fleet=io=1,compute=1;io=4,compute=1", "--vary", "mean-length=0.3"]
    rows = cli("sweep", *fixed, *varied, "--out", tmp_path, "--json").results
    fleets = ["io=1,compute=1", "io=4,compute=1"]
    assert [(row["rate"], row["fleet"]) for row in rows] == [(rate, fleet) for rate in (60, 150) for fleet in fleets]
    for row in rows:
        flags = "--rate", row["rate"], "--fleet", row["fleet"], "--mean-length", 0.3
        assert same_figures(row, cli("compare", *fixed, *flags, "--json").results[0])
    saved = pd.read_csv(tmp_path / "sweep.csv")
    assert list(saved["success_rate_ci"]) == pytest.approx([row["success_rate_ci"] for row in rows])
    assert json.loads((tmp_path / "settings.json").read_text())["vary"]["rate"] == [60, 150]
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
    page = Page(tmp_path).text
    assert page.startswith("earliest was run at 4 settings of rate and fleet.") and "io=4,compute=1" in page


def test_a_trace_keeps_one_fleet_and_a_warning_names_its_point(cli, tmp_path):
    (log := tmp_path / "log.csv").write_text("arrival,length\n" + "".join(f"{i},2\n" for i in range(200)))
    ran = cli("sweep", log, "--policy=earliest", "--vary=load_scale=1,2", "--vary=deadline=none,3", "--json")
    assert [row["machines"] for row in ran.results] == [3] * 4
    assert [row["success_rate"] for row in ran.results[:2]] == [None, 1]
    flags = "--policy=earliest", "--fleet=3", "--load-scale=2", "--deadline=3", "--json"
    assert same_figures(ran.results[3], cli("compare", log, *flags).results[0])
    assert "warning: at load_scale=2, deadline=None; load_scale=2, deadline=3: queues grow" in ran.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--vary colour=red", "choose from rate"),
        ("--vary discount=0.5", "--agent"),
        ("--vary rate", "NAME=A,B,C"),
        ("--vary rate=10,fast", "rate must be"),
        ("--vary machines=4,0", "number of machines"),
        ("--vary rate=1 --vary rate=2", "pass one"),
        ("--vary random-ties=yes,no", "true and false"),
        ("--vary generator=a", "cannot be varied"),
        ("--vary rate=1 --seeds 4", "need --agent"),
    ],
)
def test_a_mistake_is_refused(cli, flags, message):
    assert message in cli("sweep", *QUICK, *flags.split()).refusal


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*queues grow")
def test_hyperparameters_become_columns(tmp_path):
    workload, small = js.Workload(jobs=300), {"epochs": 1, "epoch_steps": 300}
    grid = {"discount": [0.5, 0.9]}
    result = js.sweep(grid, None, workload, agent="dqn", seeds=2, hyperparameters=small, streams=4)
    pairs = [(row["policy"], row["discount"]) for row in result.rows]
    assert pairs == [("dqn", 0.5), ("dqn", 0.9), ("earliest-finish", None)]
    run = js.train_dispatch("dqn", workload, seeds=2, hyperparameters=small, grid=grid)
    alone = js.compare(run, workload, streams=4).table()
    assert list(alone["discount"]) == grid["discount"]
    assert list(alone["mean_response"]) == [row["mean_response"] for row in result.rows[:2]]
    result.save(tmp_path)
    assert len(pd.read_csv(tmp_path / "sweep.csv")) == 3
