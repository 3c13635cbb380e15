"""Slurm's accounting, in each layout that sacct prints. Any warning here is a failure."""

import pytest

import jaxsched as js
from tests.formats.checks import jobs

pytestmark = pytest.mark.filterwarnings("error::jaxsched.InputWarning")


SACCT = [
    ("JobID", "Submit", "Start", "Elapsed", "Timelimit", "State"),
    ("812_1", "2024-04-07T10:00:00", "2024-04-07T10:05:00", "1-00:00:30", "2-00:00:00", "COMPLETED"),
    ("812_1.batch", "2024-04-07T10:05:00", "2024-04-07T10:05:00", "1-00:00:30", "", "COMPLETED"),
    ("813", "2024-04-07T10:01:00", "2024-04-07T10:15:00", "00:02:00", "UNLIMITED", "FAILED"),
    ("813.0", "2024-04-07T10:15:00", "2024-04-07T10:15:00", "00:01:59", "", "COMPLETED"),
    ("814", "2024-04-07T10:02:00", "None", "00:00:00", "Partition_Limit", "CANCELLED by 7"),
]


@pytest.mark.parametrize(
    "log",
    [
        "".join("|".join(row) + "\n" for row in SACCT),
        "".join("|".join(row) + "|\n" for row in SACCT),
        "".join(",".join(row) + "\n" for row in SACCT),
        "".join(",".join(row) + "\n" for row in SACCT).replace("JobID", "Job ID").replace("Submit", "SUBMIT"),
        "".join(" ".join(f"{cell:>19}" for cell in row) + " \n" for row in (SACCT[0], ["-" * 19] * 6, *SACCT[1:])),
    ],
)
def test_sacct_steps_are_no_jobs(read, log):
    columns = {"arrival": "Start", "length": "Elapsed", "deadline": "Timelimit"}
    trace = read(log, "sacct.txt", columns)
    assert (jobs(trace), trace.deadline.tolist()) == (([0, 600], [86430, 120], 3), [172800, float("inf")])
    assert jobs(read(log, "sacct.txt", columns, where=["State=completed"])) == ([0], [86430], 4)
    assert jobs(read(log, "sacct.txt")) == ([0, 60, 120], [86430, 120, 0], 2)


def test_sacct_limits_are_minutes_and_unfinished_jobs_are_skipped(read):
    log = "JobID|Submit|Start|ElapsedRaw|TimelimitRaw|State\n" + "".join(
        f"{i}|2024-04-07T10:0{i}:00|2024-04-07T12:00:00|90|30|{state}\n"
        for i, state in enumerate(("TIMEOUT", "RUNNING", "PENDING", "COMPLETED"))
    )
    trace = read(log, "export.csv", {"deadline": "TimelimitRaw"})
    assert (jobs(trace), trace.deadline.tolist()) == (([0, 180], [90, 90], 2), [1800, 1800])


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ("JobID|Submit|Elapsed\n1|0|00:10:00\n2|5|12-03:00:+\n", r"row 3: Elapsed '12-03:00:\+' seems cut short"),
        ("JobName|Submit|Elapsed\nfold|0|00:10:00\nbatch|5|00:10:00\n", "job steps.*-X"),
        ("JobID|Submit|Elapsed\n4815162342_+|0|00:10:00\n4815162342_+|5|00:10:00\n", "row 3.*id cut short"),
    ],
)
def test_what_sacct_cut_or_left_out_is_named(read, log, cause):
    with pytest.raises(js.InputError, match=cause):
        read(log, "sacct.txt")


def test_without_a_header_columns_are_numbered(read):
    log = "".join("|".join(row) + "\n" for row in SACCT[1:])
    assert jobs(read(log, "sacct.txt", {"arrival": 2, "length": 4}, header=False)) == ([0, 60, 120], [86430, 120, 0], 2)
    for columns in ({}, {"arrival": SACCT[1][1], "length": SACCT[1][3]}, {"arrival": 2, "length": 4}):
        with pytest.raises(js.InputError, match="--no-header"):
            read(log, "sacct.txt", columns)


def test_a_cell_that_overflows_a_fixed_column_is_refused(read):
    with pytest.raises(js.InputError, match="row 4 does not keep to the columns"):
        read("name arrival length\n---- ------- ------\na          0      1\nlonger       1      1\n", "a.txt")


def test_dotted_ids_that_are_not_slurms_stay(read):
    assert (
        read("job_id,arrival,length\n1,0,1\n1.1,1,1\n").jobs
        == read("JobID,arrival,length\n7.pbs,0,1\n8.pbs,1,1\n").jobs
        == read("JobID,arrival,length\n1,0,1\n1.1,1,1\n").jobs
        == 2
    )
    assert read("1|0|5\n1.0|0|5\n", "a.txt", {"arrival": 2, "length": 3}, header=False, format="sacct").jobs == 1
