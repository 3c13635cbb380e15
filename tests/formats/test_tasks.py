"""Widths, estimates and task graphs, as logs and workflow files hold them."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxsched import InputError, Workload, read_graphs, read_trace, trace_of_tasks
from jaxsched.dispatch.analysis.load import offered_load, with_defaults

GRAPH = "arrival,length,job,task,parents\n"


@pytest.fixture
def read(tmp_path):
    def read(text, name="tasks.csv", **options):
        (tmp_path / name).write_text(text)
        return read_trace(tmp_path / name, **options)

    return read


def swf(*jobs):
    """Each job is a submit time, a run time, its processors, those that it asked for, and the time that it did."""
    rows = ["{} {} 0 {} {} -1 -1 {} {} -1 1 {} 1 -1 1 -1 -1 -1".format(i, *job, i % 2) for i, job in enumerate(jobs)]
    return "\n".join(["; MaxProcs: 16", *rows])


def test_swf_fills_widths_and_estimates(read):
    text = swf((0, 10, 4, 3, 60), (5, 20, -1, 8, 15), (9, 0, -1, -1, -1), (10, 30, 1, 1, -1))
    trace = read(text, "log.swf")
    assert (trace.graphs.width.tolist(), trace.graphs.estimate.tolist()) == ([4, 8, 1, 1], [60, 20, 0, 30])
    assert (trace.length.tolist(), trace.work.tolist()) == ([10, 20, 0, 30], [40, 160, 0, 30])
    assert trace.graphs.user.tolist() == [0, 1, 0, 1]
    assert with_defaults(trace, None)[1].slots == 16
    assert read(text, "log.swf", widths=False).graphs is None
    assert read(text, "log.swf", speed=2).graphs.estimate.tolist() == [30, 10, 0, 15]


@pytest.mark.parametrize(
    ("columns", "cells", "widths", "estimates"),
    [
        ("NNodes|Timelimit", ["2|01:00:00", "1|UNLIMITED"], [2, 1], [3600, 120]),
        ("NNodes|AllocCPUS|TimelimitRaw", ["2|64|60", "1|4|Partition_Limit"], [64, 4], [3600, 120]),
        ("AllocTRES|Timelimit", ["billing=9,cpu=8,mem=4G,node=1|30:00", "cpu=2|1-00:00:00"], [8, 2], [1800, 86400]),
    ],
)
def test_sacct_fills_widths_and_estimates(read, columns, cells, widths, estimates):
    rows = [f"{i}|2025-03-03T08:0{i}:00|00:0{i}:00|{cell}" for i, cell in enumerate(cells, 1)]
    graphs = read("\n".join([f"JobID|Submit|Elapsed|{columns}", *rows]), "sacct.txt").graphs
    assert (graphs.width.tolist(), graphs.estimate.tolist()) == (widths, estimates)


@pytest.mark.parametrize(
    ("name", "seconds"),
    [("Estimate (min)", 60), ("estimate_s", 1), ("Estimate [h]", 3600), ("Requested time (days)", 86400)],
)
def test_an_estimates_name_may_end_in_its_unit(read, name, seconds):
    trace = read(f"arrival,length,{name}\n0,1,2\n1,1,3\n")
    assert trace.graphs.estimate.tolist() == pytest.approx([2 * seconds, 3 * seconds])


@pytest.mark.parametrize("parents", ["a b", '"a,b"', "a; b", "\"['a', 'b']\""])
def test_a_job_is_as_long_as_its_critical_path(read, parents):
    trace = read(f"{GRAPH}0,1,x,c,{parents}\n3,1,y,a,-\n0,10,x,a,\n0,4,x,b,\n")
    assert (trace.arrival.tolist(), trace.length.tolist(), trace.work.tolist()) == ([0, 3], [11, 1], [15, 1])


def test_other_ways_to_write_a_graph(read):
    assert read("task,length,parents\nload data,2,\nfit,3,load data\n").length.tolist() == [5]
    assert read("task,length,depends_on\na,2,\nb,3,a\n").length.tolist() == [5]
    assert read("arrival,length,processors\n0,2,4\n").work.tolist() == [8]
    assert read(f"{GRAPH}0,1,1,1,\n0,2,1,2,1.0\n").length.tolist() == [3]
    assert read(f"{GRAPH}0,1,1,a,\n7,2,1,b,a\n").length.tolist() == [9]
    assert read("arrival,length,run\n0,1,7\n0,2,7\n", columns={"job": "run"}).length.tolist() == [2]


@pytest.mark.parametrize(
    "text", ["arrival,length,job,user\n0,1,a,u\n1,1,a,u\n", "arrival,length,width,height\n0,1,512,512\n1,1,64,64\n"]
)
def test_such_names_in_other_senses_are_left_alone(read, text):
    assert (read(text).graphs, read(text).jobs) == (None, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{GRAPH}0,1,1,z,b\n0,1,1,a,b\n0,1,1,b,a\n", r"row [34]: parents .* a cycle"),
        (f"{GRAPH}0,1,1,a,a\n", "row 2: parents 'a' lead back"),
        (f"{GRAPH}0,1,1,a,\n0,1,2,b,a\n", "row 3: parents 'a' names 'a', which is no task of this job"),
        (f"{GRAPH}0,1,1,a,\n5,1,1,a,\n", "row 3: task 'a' is in its job twice"),
        (f"{GRAPH}0,1,1,a,\n0,1,,b,a\n", "row 3: job '' is missing"),
        (f"{GRAPH}0,1,1,a,\n0,,1,b,a\n", "row 3: task 'b' lacks its length"),
        (f"{GRAPH}0,1,1,,\n0,1,2,,a\n", "row 3: parents 'a' names 'a'"),
        ("arrival,length,parents\n0,1,\n0,1,1\n", "--column task=NAME"),
        ("arrival,length,width\n0,1,2\n0,1,1.5\n", "row 3: width '1.5' is not a whole number"),
        ("arrival,length,width\n0,1,2\n0,1,\n", "row 3: width '' is not a whole number"),
    ],
)
def test_a_broken_graph_is_refused_with_its_row(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("arrival", "parents", "message"),
    [(np.nan, [0], "task 1: its arrival"), (0, [0.5], "positions"), (0, [2], "no task")],
)
def test_broken_lists_are_refused(arrival, parents, message):
    with pytest.raises(InputError, match=message):
        trace_of_tasks([0, arrival], [1, 1], parents=[[], parents])


def test_wfformat_in_both_layouts_and_as_a_stream(read, tmp_path):
    tasks = [{"id": "a b", "children": ["c"]}, {"id": "d", "parents": []}, {"id": "c", "parents": ["d"]}]
    runs = [{"id": "c", "runtimeInSeconds": 1, "coreCount": 2}, {"id": "d", "runtimeInSeconds": 2}]
    new = {"specification": {"tasks": tasks}, "execution": {"tasks": [*runs, {"id": "a b", "runtimeInSeconds": 4.5}]}}
    old = {"tasks": [{"name": "a", "runtime": 3, "parents": []}, {"name": "b", "runtime": 4, "parents": ["a"]}]}
    trace = read(json.dumps({"workflow": new}, indent=1), "new.json")
    assert (trace.length.tolist(), trace.work.tolist()) == ([5.5], [8.5])
    assert read(json.dumps({"workflow": old}), "old.json").length.tolist() == [7]
    workload = Workload(rate=0.1, jobs=400, graphs=read_graphs(tmp_path / "new.json", tmp_path / "old.json"))
    assert workload.demand().sum() == pytest.approx(0.1 * (8.5 + 7) / 2)
    assert (workload.trace().length == 7).mean() == pytest.approx(0.5, abs=0.08)
    with pytest.raises(InputError, match="task a b has no runtimeInSeconds"):
        read(json.dumps({"workflow": new | {"execution": {"tasks": runs}}}), "new.json")


@given(st.data())
def test_the_critical_path_is_the_longest_in_any_order_of_rows(data):
    lengths = data.draw(st.lists(st.integers(0, 9), min_size=1, max_size=8))
    parents = [sorted(data.draw(st.sets(st.integers(0, i - 1)))) if i else [] for i in range(len(lengths))]
    order = data.draw(st.permutations(range(len(lengths))))

    def longest(task):
        return lengths[task] + max(map(longest, parents[task]), default=0)

    moved = [[order.index(parent) for parent in parents[task]] for task in order]
    trace = trace_of_tasks(np.zeros(len(order)), [lengths[task] for task in order], parents=moved)
    assert trace.length.tolist() == [max(map(longest, order))]


def test_the_nasa_log_has_its_published_load(shared):
    trace, fleet = with_defaults(read_trace(shared / "data/traces/NASA-iPSC-1993-3.1-cln.swf.gz"), None)
    assert (fleet.machines, round(offered_load(trace, fleet), 3)) == (128, 0.466)
