"""Reading instances, and `jaxsched solve`."""

import csv
import gzip

import pytest

from jaxsched import ALGORITHMS, InputError, InputWarning, read_instances

pytestmark = pytest.mark.filterwarnings("default::jaxsched.InputWarning")
TASKS = "task,size\nbuild,1200.5\ntest,30\nship,7.25\n"
MATRIX = [[4, 2.5], [1, 9], [3, 3]]


@pytest.fixture
def saved(tmp_path):
    def save(text, name="tasks.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return save


def only(path, problem, **flags):
    (instance,) = read_instances(path, problem, **flags).values()
    return instance


@pytest.mark.parametrize(
    "text",
    [
        TASKS,
        "\ufeff" + TASKS.replace("\n", "\r\n") + ",\r\n",
        "Task;Size\nbuild;1.200,5\ntest;30\nship;7,25\n",
        'Nightly jobs,\n,\nname,Duration (s)\nbuild,"1,200.50"\n\ntest, 30\nship,7.25',
        "id\towner\tminutes\n1\tx\t1200.5\n2\ty\t30\n3\tz\t7.25\n",
        ",task,priority,size,\n0,build,3,1200.5,\n1,test,1,30,\n2,ship,2,7.25,\n",
        "seconds\n1200.5\n30\n7.25\n",
        TASKS + "Total,1237.75\n",
    ],
)
def test_a_saved_table_reads_as_the_clean_one(saved, text):
    assert only(saved(text), "makespan", nodes=2).sizes.tolist() == [1200.5, 30, 7.25]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("task,cpu,gpu\na,4,2.5\nb,1,9\nc,3,3\n", "m.csv"),
        ("cpu;gpu\n4;2,5\n1;9\n3;3\n", "m.csv"),
        ("task,cpu,Remarks,gpu\na,4,slow,2.5\nb,1,,9\nc,3,see 2,3\n", "m.csv"),
        (",0,1\n0,4,2.5\n1,1,9\n2,3,3\n", "m.csv"),
        ("job,cpu,gpu,Total\n7,4,2.5,6.5\n8,1,9,10\n9,3,3,6\n", "m.csv"),
        ("3 2 0\n4\n2.5\n1\n9\n3\n3\n", "m.0"),
        ("3 2 0\r\n4 2.5\r\n1 9\r\n3 3", "m.txt"),
        ("# times\n4 2.5\n1\t9\n\n3 3\n", "m.txt"),
        ("4\n2.5\n1\n9\n3\n3\n", "m.txt"),
        (gzip.compress(b"3 2\n4\n2.5\n1\n9\n3\n3\n", mtime=0), "m.txt.gz"),
    ],
)
def test_matrices(saved, text, name):
    assert only(saved(text, name), "unrelated-makespan", nodes=2).sizes.tolist() == MATRIX


@pytest.mark.parametrize("text", ["2 \r\n3 \r\n 5  6 7", "p p_cmax 3 2\n5 6 7 0\n", "c note\np p_cmax 3 2\n5\n6\n7\n"])
def test_identical_machines(saved, text):
    instance = only(saved(text, "i.txt"), "makespan")
    assert (instance.sizes.tolist(), instance.nodes) == ([5, 6, 7], 2)
    assert only(saved(text, "i.txt"), "load-balance", nodes=3).nodes == 3


def test_bin_packing_layouts(saved):
    found = read_instances(saved("2\n a_0 \n 10.0 2 1\n4.5\n5.5\n a_1\n 12 1 1\n7\n", "b.txt"), "bin-packing")
    assert {name: (each.sizes.tolist(), each.capacity) for name, each in found.items()} == {
        "a_0": ([4.5, 5.5], 10),
        "a_1": ([7], 12),
    }
    instance = only(saved("3\n10\n4\n5\n6\n", "b.bpp"), "bin-packing")
    assert (instance.sizes.tolist(), instance.capacity) == ([4, 5, 6], 10)


@pytest.mark.parametrize(("text", "row"), [("size\n\n1\n2\n", 2), ('size\n1\n""\n2\n\n', 3)])
def test_a_blank_in_a_lone_column_is_pointed_out(saved, text, row):
    with pytest.warns(InputWarning, match=f"row {row}: blank"):
        assert only(saved(text), "makespan", nodes=2).sizes.tolist() == [1, 2]


def test_columns_can_be_chosen(saved):
    path = saved("no,gpu,owner,cpu\n1,2.5,x,4\n2,9,y,1\n3,3,z,3\n")
    assert only(path, "unrelated-makespan", columns=["CPU", "gpu"]).sizes.tolist() == MATRIX
    assert only(path, "makespan", nodes=2, columns=["cpu"]).sizes.tolist() == [4, 1, 3]


def test_brauns_matrices_without_a_header(saved):
    with pytest.warns(InputWarning, match="512 tasks on 16 nodes"):
        assert only(saved("1.5\n" * 8192, "u.0"), "unrelated-makespan").sizes.shape == (512, 16)


@pytest.mark.parametrize(
    ("problem", "name", "text", "message"),
    [
        ("makespan", "t.csv", "task,size\na,1\nb,-2\n", "row 3: size '-2' is negative"),
        ("makespan", "t.csv", "task,size\na,1\n\nb,\n", "row 4: size '' is missing"),
        ("makespan", "t.csv", "task,size\na,1\nb,two\n", "row 3: size 'two' is not a number"),
        ("makespan", "t.csv", "task,size\na,1e30\n", "row 2.*limit"),
        ("makespan", "t.csv", "task,size\n", "no tasks"),
        ("makespan", "t.csv", "", "empty"),
        ("makespan", "t.csv", "5\n6\n7\n", "put a header"),
        ("makespan", "t.csv", "a,5\nb,6\n", "put a header"),
        ("makespan", "t.csv", "task,5\nb,6\n", "put a header"),
        ("makespan", "t.csv", "task,cpu,gpu\na,1,2\n", "--column"),
        ("makespan", "t.csv", "size\n" + "1\n" * 100_001, "100,000"),
        ("unrelated-makespan", "t.csv", "task,cpu,gpu\na,1,2\nb,3\n", "row 3 has 2 cells"),
        ("unrelated-makespan", "t.csv", "task,cpu,gpu\na,1,2\nb,3,x\n", "row 3: gpu 'x'"),
        ("unrelated-makespan", "t.csv", "cpu,gpu\n1,2\nx,3\n", "row 3: cpu 'x'"),
        ("unrelated-makespan", "t.csv", "task,cpu,gpu,owner\na,1,2,x\n", "row 2: owner 'x'.*--column"),
        ("unrelated-makespan", "t.csv", "a,1,2\nb,3,4\n", "put a header"),
        ("unrelated-makespan", "t.csv", "no,cpu,gpu\n1,5,6\n2,5,6\n3,5,6\n", "may be a node or number the tasks"),
        ("unrelated-makespan", "t.csv", TASKS, "a column for each node"),
        ("unrelated-makespan", "t.txt", "1 2 3 4\n1 2 3\n1 2 3 4\n1 2 3 4\n", "row 2: there are 3 sizes"),
        ("unrelated-makespan", "t.txt", "2 2 0\n1\n2\n3\n", "row 1: the header promises 2 tasks on 2 nodes, but 3"),
        ("unrelated-makespan", "t.txt", "2 2\n1 2\n3 4\n", "row 1: this may be a header"),
        ("unrelated-makespan", "t.txt", "1\n2\n3\n4\n", "--nodes"),
        ("unrelated-makespan", "t.txt", "90000 90000 0\n1\n", "row 1.*limit"),
        ("makespan", "t.txt", "2\n4\n5 6 7\n", "row 2: the header promises 4 tasks, but 3"),
        ("makespan", "t.txt", "2\n2\n5 6 7\n", "row 2: the header promises 2 tasks, but 3"),
        ("makespan", "t.txt", "p p_cmax 4 2\n5 6 7 0\n", "row 1: the header promises 4 tasks, but 3"),
        ("makespan", "t.txt", "2.5\n1\n5\n", "row 1: the number of machines"),
        ("makespan", "t.txt", "2\n", "row 1: the file ends"),
        ("bin-packing", "t.txt", "3\n10\n4\n-5\n6\n", "row 4: size '-5' is negative"),
        ("bin-packing", "t.txt", "2\na\n10 3 1\n4\n5\nb\n10 1 1\n4\n", "row 3: the header promises 3 tasks, but 2"),
        ("bin-packing", "t.txt", "2\na\n10 1 1\n4\n", "row 1: the header promises 2 instances"),
        ("bin-packing", "t.csv", TASKS, "--capacity"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_files_name_the_cause(saved, problem, name, text, message):
    with pytest.raises(InputError, match=message):
        read_instances(saved(text, name), problem, nodes=2 if problem == "makespan" else None)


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


def test_an_oversized_item_is_reported(cli, saved):
    ran = cli("solve", saved(TASKS), "--problem", "bin-packing", "--capacity", 100)
    assert ran.code == 0
    assert "infeasible" in ran.out
    assert "row 2 (1200.5)" in ran.err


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
        (["--nodes", 2, "--column", "hours"], "no column 'hours'"),
        (["--nodes", 2, "--weights", "1,1"], "--weights"),
        (["--nodes", 2, "--subsystems", 2], "--subsystems"),
        (["--nodes", 2, "absent.csv"], "absent.csv"),
    ],
)
def test_mistakes_in_flags(cli, saved, flags, message):
    assert message in cli("solve", saved(TASKS), "--problem", "makespan", *flags).refusal
