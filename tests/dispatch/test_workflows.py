"""Wide jobs and task graphs in compare, size, sweep and the report."""

import numpy as np
import pandas as pd
import pytest

import jaxsched as js

CHAIN = "arrival,length,job,task,parents\n0,10,=x,a,\n0,10,=x,b,a\n0,10,=x,c,b\n1,1,y,d,\n"


def test_a_chain_takes_the_sum_of_its_tasks_and_gets_a_gantt_chart(cli, tmp_path):
    (tmp_path / "chain.csv").write_text(CHAIN)
    (row,) = cli(
        "compare", tmp_path / "chain.csv", "--fleet", 1, "--policy", "fcfs", "--out", tmp_path / "o", "--json"
    ).results
    tasks = pd.read_csv(tmp_path / "o/tasks.csv")
    assert tasks[["task", "start", "end"]].to_numpy().tolist() == [
        ["a", 0, 10],
        ["b", 11, 21],
        ["c", 21, 31],
        ["d", 10, 11],
    ]
    assert (row["mean_response"], row["stretch"]) == pytest.approx(((31 + 10) / 2, (31 / 30 + 10) / 2))
    assert (row["bounded_slowdown"], tasks["job_name"][0]) == (pytest.approx((31 / 30 + 1) / 2), "'=x")
    assert (tmp_path / "o/gantt.png").exists()


def test_generated_graphs_follow_the_formulas_and_replay_as_a_trace():
    """With slots to spare, a fork-join of exponential tasks takes two of them and the longest of the branches."""
    workload = js.Workload(rate=0.5, jobs=4000, lengths="exponential", mean_length=1, graphs="fork-join:4")
    fleet = js.Fleet.of(64)
    row = js.compare("fcfs", workload, fleet, streams=1, breakdown=False)["fcfs"]
    assert row["mean_response"] == pytest.approx(2 + 1 + 1 / 2 + 1 / 3 + 1 / 4, abs=0.1)
    assert (row["stretch"], row["offered_load"]) == pytest.approx((1, 0.5 * 6 / 64))
    assert row["mean_response"] == pytest.approx(workload.trace().length.mean(), rel=1e-5)


@pytest.mark.parametrize(("shape", "tasks", "edges", "path"), [("chain:4", 4, 3, 4), ("layered:3x4", 12, 16, 3)])
def test_shapes(shape, tasks, edges, path):
    graphs = js.read_graphs(shape)
    assert (len(graphs.length), len(graphs.child), graphs.critical_path.tolist()) == (tasks, edges, [path])


@pytest.mark.slow
def test_size_fits_the_widest_task_and_sweep_scales_the_tasks():
    trace = js.trace_of_tasks(np.arange(200) * 10, [10] * 200, width=[6] + [2] * 198 + [40])
    assert js.size("p50=10", "easy", trace)["easy"]["machines"] == 40
    assert not js.compare("easy", trace, js.Fleet.of(40))["easy"]["real_balancer"]  # it is told the true lengths
    assert js.size("p99=10", "easy", trace.part(0, 199))["easy"]["machines"] == 6
    with pytest.warns(js.InputWarning, match="rejected 1 task that needed more slots"):
        rows = js.sweep({"speed": [1, 2]}, "easy", trace, js.Fleet.of(6)).rows
    assert [(row["mean_response"], row["rejected"]) for row in rows] == [(10, 1), (5, 1)]
