"""`jaxsched solve`."""

import csv
import json
import signal
import subprocess
import sys
import time

import pytest

import jaxsched
from jaxsched import ALGORITHMS

pytestmark = pytest.mark.filterwarnings("default::jaxsched.InputWarning")
TASKS = "task,size\nbuild,1200.5\ntest,30\nship,7.25\n"


@pytest.fixture
def saved(tmp_path):
    def save(text, name="tasks.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return save


def test_json_rows_are_exact(cli, saved):
    path = saved("task,size\na,0.1\nb,0.3\nc,0.2\n")
    (row,) = cli("solve", path, "--problem", "makespan", "--nodes", 2, "--json").results
    assert (row["instance"], row["algorithm"], row["feasible"]) == ("tasks.csv", "best", True)
    assert (row["objective"], row["lower_bound"], row["gap"]) == (0.3, 0.3, 0)
    assert row["assignment"][0] == row["assignment"][2] != row["assignment"][1]


def test_digits_that_a_float_drops_still_count(cli, saved):
    path = saved("size\n0.50000000000000000001\n0.5\n")
    (row,) = cli("solve", path, "--problem", "bin-packing", "--capacity", 1, "--algorithm", "ff", "--json").results
    assert (row["objective"], row["feasible"]) == (2, True)


def test_an_infeasible_answer_is_reported_and_saved_and_fails_a_script(cli, saved, tmp_path):
    ran = cli("solve", saved(TASKS), "--problem", "bin-packing", "--capacity", 100, "--out", tmp_path / "out")
    assert ran.code == 1
    assert "infeasible" in ran.out
    assert "row 2: 'build' fits no node: it needs 1,200.5, and a node has 100" in ran.err
    page = (tmp_path / "out/report.html").read_text()
    assert "<h1>tasks.csv: infeasible" in page and "fits no node: it needs 1,200.5" in page


def test_the_report_has_the_answer_and_keeps_names_as_text(cli, saved, tmp_path):
    command = "solve", saved(TASKS, "<b>.csv"), "--problem=makespan", "--nodes=2", "--algorithm=lpt"
    assert cli(*command, "--out", tmp_path / "out").code == 0
    page = (tmp_path / "out/report.html").read_text()
    assert "<h1>&lt;b&gt;.csv: the largest load is 1,200.5 with lpt, which is optimal.</h1>" in page
    assert "<b>" not in page and "data:image/png" in page


def test_shards_hold_each_collected_test_once_whatever_was_recorded(cli, saved, tmp_path):
    saved("import warnings\nwarnings.warn('a::b')\n" + "".join(f"def test_{x}(): pass\n" for x in "abcd"), "test_x.py")
    collect = sys.executable, "-m", "pytest", "--collect-only", "-q", "--disable-plugin-autoload"
    collected = saved(subprocess.check_output(collect, cwd=tmp_path), "tests.txt")
    times = saved(json.dumps({"test_x.py::test_a": 5, "test_x.py::test_b": 1, "test_x.py::test_gone": 90}), "t.json")
    command = "solve", times, "--names", collected, "--problem=makespan", "--nodes=2", "--algorithm=lpt", "--json"
    assert cli(*command, "--out", tmp_path / "out").results[0]["objective"] == 6  # 5 + 1, and 3 + 3
    shards = [path.read_text().split() for path in sorted((tmp_path / "out").glob("*.nodes/*.txt"))]
    assert shards == [[f"test_x.py::test_{x}" for x in shard] for shard in ("ab", "cd")]
    for text, cause in {
        "test_x.py::test_a\n\n1 test collected, 1 error in 0.1s\n": "lacks some tests",
        "<Module test_x.py>\n\n==== 1 test collected in 0.1s ====\n": "exactly one -q",
        "tests/test_x.py::test_a\n": "no name in",
    }.items():
        collected.write_text(text)
        assert cause in cli(*command).refusal


@pytest.mark.slow
def test_an_interrupt_stops_an_algorithm_that_would_never_end(saved, tmp_path):
    endless = f"""
import jax, jaxsched, pathlib
def method(one, key):
    pathlib.Path({str(tmp_path / "traced")!r}).touch()
    return jax.numpy.zeros(one.max_tasks, int), jax.lax.while_loop(lambda x: x < 1, jax.numpy.sqrt, 0 * one.sizes[0])
mine = jaxsched.Algorithm("endless", "makespan", method)
"""
    flags = "--problem=makespan", "--nodes=2", "--algorithm=endless", f"--add-algorithm={saved(endless, 'own.py')}:mine"
    command = sys.executable, "-m", "jaxsched", "solve", saved(TASKS), *flags
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        try:
            while process.poll() is None and not (tmp_path / "traced").exists():
                time.sleep(0.05)
            time.sleep(3)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()


OWN = """
import jax.numpy as jnp, jaxsched
mine = jaxsched.Algorithm("Turns", "makespan", lambda one, key: (jnp.arange(one.max_tasks) % one.nodes, 0))
"""


@pytest.mark.slow
def test_a_selector_can_be_given_the_users_algorithm(cli, saved, tmp_path):
    exec(OWN, scope := {})
    few = {"generate": lambda seed: jaxsched.generate_instances("makespan", 1, seed)}
    labels = jaxsched.label_pool(30, algorithms=["lpt", scope["mine"]], **few)
    jaxsched.train_selector(labels.examples(), "dn1", out=tmp_path / "run")
    command = "solve", saved(TASKS), "--problem=makespan", "--nodes=2", "--json"
    auto, own = ("--algorithm=auto", "--weights=0,1"), ("--add-algorithm", f"{saved(OWN, 'own.py')}:mine")
    assert "--add-algorithm" in cli(*command, *auto, "--selector", tmp_path / "run").refusal
    assert "not trained with 'Turns'" in cli(*command, *auto, *own).refusal
    for flags in [*auto, "--selector", tmp_path / "run"], ["--algorithm=Turns"]:
        (row,) = cli(*command, *flags, *own).results
        assert (row["algorithm"], row["assignment"]) == ("Turns", [0, 1, 0])


@pytest.mark.slow
def test_all_tabulates_the_pool(cli, saved):
    flags = "--problem", "makespan", "--nodes", 2, "--algorithm", "all", "--weights", "2,1"
    rows = cli("solve", saved(TASKS), *flags, "--json").results
    assert [row["algorithm"] for row in rows] == [n for n, a in ALGORITHMS.items() if "makespan" in a.problems]
    assert all(row["cost"] == 2 * row["objective"] + row["work"] for row in rows)
    assert all(word in cli("solve", saved(TASKS), *flags).out for word in ("bound", "time", "lpt-bfd-ns", "1,200.5"))


def test_auto_runs_what_it_picks(cli, saved):
    command = "solve", saved(TASKS), "--problem", "makespan", "--nodes", 2, "--json", "--algorithm"
    (picked,) = cli(*command, "auto", "--weights", "1,0.5").results
    (named,) = cli(*command, picked["algorithm"]).results
    assert (picked["selected_by"], picked["assignment"]) == ("auto", named["assignment"])
    assert picked["cost"] == named["objective"] + 0.5 * named["work"]


def test_out_keeps_names_as_text_and_files_apart(cli, saved, tmp_path):
    path = saved('task,$x^$,=gpu\n=1+1,4,2.5\n007,1,9\n"a, b",3,3\n', "$a_$.csv")
    command = "solve", path, path, "--problem", "unrelated-makespan", "--algorithm", "greedy", "--out", tmp_path / "out"
    assert cli(*command).code == 0
    with open(tmp_path / "out/_a__-2.assignment.csv") as file:
        assert list(csv.reader(file)) == [
            ["task", "node", "node_name", "size"],
            ["'=1+1", "1", "'=gpu", "2.5"],
            ["007", "0", "$x^$", "1.0"],
            ["a, b", "0", "$x^$", "3.0"],
        ]
    assert (tmp_path / "out/_a__.assignment.png").read_bytes().startswith(b"\x89PNG")
    assert len((tmp_path / "out/summary.csv").read_text().splitlines()) == 3
    assert "--overwrite" in cli(*command).refusal


def test_out_lists_each_nodes_tasks_and_leaves_no_stale_list(cli, saved, tmp_path):
    path = saved("test,seconds\nt.py::a[1],5\n=b,4\nc c,3\nd,2\n")
    command = "solve", path, "--problem=makespan", "--algorithm=lpt", "--out", tmp_path / "out", "--overwrite"
    assert cli(*command, "--nodes=4").code == 0
    (tmp_path / "out/tasks.nodes/node-mine.txt").write_text("kept")
    assert cli(*command, "--nodes=2").code == 0
    assert {file.name: file.read_text() for file in (tmp_path / "out/tasks.nodes").iterdir()} == {
        "node-0.txt": "t.py::a[1]\nd\n",
        "node-1.txt": "=b\nc c\n",
        "node-mine.txt": "kept",
    }


def test_it_says_what_it_read_and_where_it_ran(cli, saved):
    path = saved("a,x,5\nb,y,7\nc,x,3\n")
    ran = cli("solve", path, "--problem=makespan", "--nodes=1", "--no-header", "--column=3", "--where=2=x", "--json")
    assert ran.results[0]["objective"] == 8
    assert ran.err.startswith("Read 2 tasks from tasks.csv, with a mean size of 4.")
    assert "Ran on the CPU" in ran.err


def test_names_cannot_drive_the_terminal(cli, saved):
    path = saved("task,\x1b[31mcpu\n\x1b[2Ja,9\n", "\x1b]0;x.csv")
    ran = cli("solve", path, "--problem=vector-packing", r"--capacity=\x1b[31mcpu=4")
    assert "fits no node" in ran.err
    assert "\x1b" not in ran.out + ran.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--nodes", 2, "--algorithm", "ffd"], "ffd does not apply to makespan; choose from best, random, greedy, rr"),
        (["--nodes", 2, "--algorithm", "fast"], "no algorithm 'fast'"),
        ([], "pass --nodes"),
        (["--nodes", 10**9], "100,000 nodes"),
        (["--nodes", 5000, "--algorithm", "aco"], "2,048 nodes"),
        (["--nodes", 2, "--time-limit", "nan"], "--time-limit"),
        (["--nodes", 2, "--capacity", -1], "--capacity"),
        (["--nodes", 2, "--capacity", "cpu=4"], "--problem vector-packing"),
        (["--nodes", 2, "--column", "hours"], "no column 'hours'"),
        (["--nodes", 2, "--weights", "1,1"], "--weights"),
        (["--nodes", 2, "--subsystems", 2], "--subsystems"),
        (["--nodes", 2, "absent.csv"], "absent.csv"),
    ],
)
def test_mistakes_in_flags(cli, saved, flags, message):
    assert message in cli("solve", saved(TASKS), "--problem", "makespan", *flags).refusal
