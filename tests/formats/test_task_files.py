"""Reading batch instances."""

import gzip

import pytest

from jaxsched import InputError, read_instances
from jaxsched.formats.instances import describe_instances, read_named_instances

pytestmark = pytest.mark.filterwarnings("error::jaxsched.InputWarning")
TASKS = "task,size\nbuild,1200.5\ntest,30\nship,7.25\n"
JUNIT = """<?xml version="1.0" encoding="UTF-8"?>
<testsuites time="1202.5"><testsuite><testsuite time="1200.5">
  <testcase classname="cart" name="adds" time="1,200.5"><failure>a &lt; b</failure></testcase>
  <testcase classname="cart" name="empties"><skipped/></testcase>
</testsuite><testcase classname="pay" name="adds" time="2"/></testsuite></testsuites>"""
MATRIX = [[4, 2.5], [1, 9], [3, 3]]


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
        ("stage,p4d,g5\na,4,2.5\nb,1,9\nc,3,3\n", "m.csv"),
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
def test_a_blank_in_a_lone_column_is_refused(saved, text, row):
    with pytest.raises(InputError, match=f"row {row} is blank"):
        only(saved(text), "makespan", nodes=2)


def test_columns_can_be_chosen(saved):
    path = saved("no,gpu,owner,cpu\n1,2.5,x,4\n2,9,y,1\n3,3,z,3\n")
    assert only(path, "unrelated-makespan", columns=["CPU", "gpu"]).sizes.tolist() == MATRIX
    assert only(path, "makespan", nodes=2, columns=["cpu"]).sizes.tolist() == [4, 1, 3]


def test_brauns_matrices_without_a_header(saved):
    assert only(saved("1.5\n" * 8192, "u_i_lolo.0"), "unrelated-makespan").sizes.shape == (512, 16)
    with pytest.raises(InputError, match="--nodes"):
        only(saved("1.5\n" * 8192, "mine.txt"), "unrelated-makespan")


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
        ("makespan", "t.csv", "a,1m30s\nb,6s\n", "put a header"),
        ("makespan", "t.csv", "a,PT5S\nb,PT6S\n", "put a header"),
        ("makespan", "t.csv", "a,10 sec\nb,6 sec\n", "put a header"),
        ("makespan", "t.txt", "a 5\nb 6\n", "--format spaces --no-header"),
        ("makespan", "t.csv", "task,size\na,512M\nb,20M\n", "'512M' is not a duration"),
        ("makespan", "t.csv", "task,5\nb,6\n", "put a header"),
        ("makespan", "t.csv", "task,cpu,gpu\na,1,2\n", "--column"),
        ("makespan", "t.csv", "file,size,duration_s\na.py,900,10\n", "size or duration_s"),
        ("makespan", "t.csv", "task,size,amount\na,9,2\n", "does amount count the tasks"),
        ("makespan", "t.csv", "task,size\na,4\nb,5\nc,2\nIn all,11", "row 5: 'In all' is the sum of the other"),
        ("makespan", "t.csv", "task,size\na,4\nb,5\nAverage,4.5", "'Average' is not the sum"),
        ("makespan", "t.xml", JUNIT[:-9], "not XML"),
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


@pytest.mark.parametrize(
    ("text", "name", "options", "sizes"),
    [
        ("stage,minutes\nbuild,4\ntest,5\nload,6\n", "t.csv", {}, [4, 5, 6]),
        ('size\ttask\n4\ta\n5\t"long one\n6\tc\n', "t.tsv", {}, [4, 5, 6]),
        ("Tasks\nstage,took\nbuild,4 sec\ntest,PT5S\n", "t.csv", {}, [4, 5]),
        ("Tasks, March\nsize\n4\n5\n", "t.csv", {}, [4, 5]),
        ("size\n1,5\n2,5\n", "t.csv", {}, [1.5, 2.5]),
        ("task,took\nbuild,00:10:00\ntest,1m30s\n", "t.csv", {}, [600, 90]),
        ("part,Qty,width\nshelf,2,60\nspare,0,9\nleg,1,40\nTotal,3,\n", "t.csv", {}, [60, 60, 40]),
        ("part,n,width\nshelf,2,60\n", "t.csv", {"columns": ["count=n"]}, [60, 60]),
        ("part,qty,size\nshelf,2,60\n", "t.csv", {"columns": ["count=", "size"]}, [60]),
        ("task,size,Count\na,7,2\nb,3,1\n", "t.csv", {}, [7, 7, 3]),
        ("task,size,num_jobs,gpu_count\na,7,2,3\n", "t.csv", {}, [7, 7]),
        (JUNIT, "report.xml", {}, [1200.5, 0, 2]),
        (JUNIT, "report.xml", {"where": ["classname=cart"]}, [1200.5, 0]),
        ("task,quantity\na,2\nb,3\n", "t.csv", {}, [2, 3]),
        ('{\n "a.py::test[1]": 3.5,\n "test": 1e-05\n}', ".test_durations", {}, [3.5, 1e-5]),
        ('[["a.py::x", 3.5], ["a.py::y", 2]]', "d.json", {}, [3.5, 2]),
        ('{"a": {"duration": 3, "outcome": "ok"}, "b": {"duration": 4}}', "d.json", {}, [3, 4]),
        ("a,5\nb,6\n", "t.csv", {"header": False}, [5, 6]),
        ("5\n6\n", "t.txt", {"header": False}, [5, 6]),
        ("1,a,5\n2,b,6\n", "t.csv", {"header": False, "columns": ["size=3", "name=2"]}, [5, 6]),
        ("task,suite,size\na,unit,1\nb,slow,2\nc,unit,3\n", "t.csv", {"where": ["suite=unit"]}, [1, 3]),
        (
            "2.50s call t.py::a\n0.10s setup t.py::a\n",
            "t.log",
            {"pattern": r"(?P<time>\S+) (call|setup) (?P<test>.*)"},
            [2.5, 0.1],
        ),
    ],
)
def test_task_lists_as_people_bring_them(saved, text, name, options, sizes):
    assert only(saved(text, name), "makespan", nodes=2, **options).sizes.tolist() == sizes


def test_a_task_called_like_a_column_is_no_header(saved):
    path = saved("stage,cpu,gpu\nbuild,4,2.5\ntest,1,9\nload,3,3\n")
    assert only(path, "unrelated-makespan").sizes.tolist() == MATRIX


@pytest.mark.parametrize(("text", "name"), [("2\n10\n6 2\n4 3\n", "b.txt"), ("length,demand\n6,2\n4,3\n", "b.csv")])
def test_cutting_stock(saved, text, name):
    assert only(saved(text, name), "bin-packing", capacity=10).sizes.tolist() == [6, 6, 4, 4, 4]


@pytest.mark.parametrize(
    ("rows", "sizes"),
    [
        ("Total,9\na,4\nb,5", [4, 5]),
        ("a,3.33\nb,3.33\nc,3.33\nTOTAL:,10.00", [3.33] * 3),
        ("a,1\nb,2\nSubtotal,3\nc,4\nd,5\nSubtotal,9\nGrand Total,12", [1, 2, 4, 5]),
        ("a,4\nb,5\n,9", [4, 5]),
        ("a,4\nb,5\nc,2\nTotaal,11", [4, 5, 2]),
        ("a,4\nb,5\nc,2\nd,11", [4, 5, 2, 11]),
        ("a,4\ncart total,7\nb,5", [4, 7, 5]),
    ],
)
def test_totals_are_no_tasks(saved, rows, sizes):
    assert only(saved("task,size\n" + rows), "makespan", nodes=2).sizes.tolist() == sizes


def test_the_account_names_the_column_taken_and_the_one_left(saved):
    path = saved("file,size,test_count\na.py,900,3\n# b.py,1,1\nc.py,100,2\n")
    assert describe_instances(read_named_instances(path, "makespan", 2, None, None)) == (
        "Read 2 tasks from tasks.csv, with a mean size of 500. It takes sizes from 'size'; names from 'file'. "
        "Not used: 'test_count'. Skipped 1 row commented out."
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("item,size,qty\na,1,2.5\n", "row 2: qty '2.5' is not a whole number"),
        ("item,size,qty\na,1,1e12\n", "limits are 100,000 tasks"),
        ("item,length\na,2m\nb,1.5m\n", "minutes or metres"),
        ("item,size\na,2 GB\n", "'2 GB' is not a number"),
    ],
)
def test_bad_counts_and_units_name_the_cause(saved, text, message):
    with pytest.raises(InputError, match=message):
        read_instances(saved(text), "bin-packing", capacity=9)
