"""What the reading of any log rests on: filters, patterns, times and kinds of file. Any warning here is a failure."""

import datetime
import io
import json

import openpyxl
import pandas as pd
import pytest

import jaxsched as js
from jaxsched.formats.traces import describe_trace
from tests.formats.checks import jobs

pytestmark = pytest.mark.filterwarnings("error::jaxsched.InputWarning")


def test_where_keeps_rows(read):
    log = "metric,arrival,length,code\nduration,0,200,200.0\nbytes,0,9e9,\nduration,1,300,404\nduration,2,400,500\n"
    assert jobs(read(log, where=["metric=duration"], speed=1000)) == ([0, 1, 2], [0.2, 0.3, 0.4], 1)
    assert read(log, where=["code=200", "code=404"]).length.tolist() == [200, 300]
    assert read(log, where=["code!=", "code != 404"]).length.tolist() == [200, 400]
    for where, cause in (
        ("metric=took", "leaves no row.*duration, bytes"),
        ("kind=a", "no column 'kind'"),
        ("a>1", "neither"),
    ):
        with pytest.raises(js.InputError, match=cause):
            read(log, where=[where])


def test_a_pattern_names_the_columns(read):
    log = "booting\nI 10:00:01 served in 1m30s (ok)\nI 10:00:04 served in 250ms (slow)\n"
    assert jobs(read(log, "app.log", pattern=r"(?P<arrival>[\d:]{8}) served (in|after) (?<length>\S+)")) == (
        [0, 3],
        [90, 0.25],
        1,
    )
    for pattern, cause in (
        ("(", "not a regular expression"),
        ("served", "named group"),
        ("(?P<length>z)", "no line fits"),
    ):
        with pytest.raises(js.InputError, match=cause):
            read(log, "app.log", pattern=pattern)


def test_spaces_may_separate_cells(read):
    assert jobs(read("arrival  length\n0 2\n# note\n 1\t3\n", "a.dat", format="spaces")) == ([0, 1], [2, 3], 1)
    with pytest.raises(js.InputError, match="--format spaces"):
        read("arrival length\n0 2\n", "a.dat")


@pytest.mark.parametrize(
    ("times", "options"),
    [
        (["100", "100", "104", "105", "106", "106.5"], {}),
        ([f"1712476{ms}" for ms in (800000, 800000, 804000, 805000, 806000, 806500)], {"time_unit": "ms"}),
        (
            ["13/04/2024 23:59:55"] * 2
            + ["13/04/2024 23:59:59", *(f"14/04/2024 00:00:{s}" for s in ("00", "01", "01.5"))],
            {},
        ),
    ],
)
def test_a_length_is_end_minus_start(read, times, options):
    log = "made,began,done,length\n{0},{1},{2},77\n{3},{4},{5},77\n{0},,{0},77\n".format(*times)
    columns = {"start": "began", "end": "done"}
    assert jobs(read(log, "a.csv", columns | {"arrival": "made"}, **options)) == ([0, 5], [4, 0.5], 1)
    assert jobs(read(log, "a.csv", columns, **options)) == ([0, 6], [4, 0.5], 1)


@pytest.mark.parametrize(
    ("cells", "seconds"),
    [
        (["1.5s", "250 ms", "40µs", "0"], [1.5, 0.25, 4e-5, 0]),
        (["1h2m3.5s", "2 min 5 sec", "PT1M30S", "1 day", "0,5 s"], [3723.5, 125, 90, 86400, 0.5]),
        (["00:12.500", "01:00:00", "0 days 00:00:02"], [12.5, 3600, 2]),
        (["5:30", "1:00:00"], [330, 3600]),
        (["0.100", "0.100, 0.200", "-, 0.050"], [0.1, 0.3, 0.05]),
    ],
)
def test_lengths_with_units(read, cells, seconds):
    assert (
        read("arrival\tlength\n" + "".join(f"{i}\t{cell}\n" for i, cell in enumerate(cells))).length.tolist() == seconds
    )


@pytest.mark.parametrize(
    ("cells", "seconds"),
    [
        (["08:00", "08:05", "09:30"], [0, 300, 5400]),
        (["11:59 AM", "1:00 PM"], [0, 3660]),
        (["0s", "1.5s", "2000ms"], [0, 1.5, 2]),
        (["13/03/25 23:59:00", "14/03/25 00:01:00"], [0, 120]),
        (["2024-04-07 10:00:00 +0200 CEST", "2024-04-07 10:00:01.5 +0200 CEST"], [0, 1.5]),
        (["000000", "000010", "000070"], [0, 10, 70]),
    ],
)
def test_arrivals_as_logs_spell_them(read, cells, seconds):
    assert read("arrival,length\n" + "".join(f"{cell},100\n" for cell in cells)).arrival.tolist() == seconds


def test_a_date_and_a_time_can_be_joined(read):
    log = "Date,Time,length\n2024-04-07,23:00:00,5\n2024-04-08,01:00:00,5\n"
    assert read(log, "a.csv", {"arrival": "date+time"}).arrival.tolist() == [0, 7200]


FRAME = pd.DataFrame({"arrival": [0, 2], "length": [1.5, 3]})


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (FRAME.to_json(orient="records", lines=True), "service.log"),
        (FRAME.to_json(orient="records"), "a.json"),
        (FRAME.to_json(orient="records", indent=2), "a.txt"),
        (FRAME.to_json(), "a.json"),
        (FRAME.to_json(orient="table"), "a.json"),
        (json.dumps({"log": {"version": 1, "entries": FRAME.to_dict("records")}}), "a.har"),
        ("\n".join(json.dumps(row, indent=1) for row in FRAME.to_dict("records")), "jq.json"),
        ("".join(json.dumps([row]) for row in FRAME.to_dict("records")), "pages.json"),
        (json.dumps(FRAME.to_dict("list")), "a.json"),
        (json.dumps({"errors": [], "count": 2, "jobs": FRAME.to_dict("records")}, indent=1), "a.json"),
        ('{"arrival":0,"_arrival":9,"length":1.5}\n{"_arrival":99,"arrival":2,"length":3}', "a.jsonl"),
        (FRAME.assign(arrival=pd.to_timedelta([0, 2], "s").as_unit("ms")).to_parquet(), "a.parquet"),
    ],
    ids=range(12),
)
def test_json_and_parquet_as_programs_write_them(read, content, name):
    assert jobs(read(content, name)) == ([0, 2], [1.5, 3], 0)


def test_other_output_among_json_lines_is_counted(read):
    log = "listening on 80\n" + FRAME.to_json(orient="records", lines=True) + "[notice] bye\n"
    assert jobs(read(log, "service.log")) == ([0, 2], [1.5, 3], 2)
    with pytest.raises(js.InputError, match="row 2: not JSON"):
        read(FRAME.to_json(orient="records") + "\n3,4", "a.json")


def test_jobs_of_no_length_are_pointed_out(read):
    assert "The length is 0 for 2 jobs." in describe_trace(read("arrival,length\n0,0\n1,5\n2,0\n"))


def test_a_workbook_with_a_cover_a_title_and_typed_cells(read):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["See the next sheet"])
    sheet = book.create_sheet("Jobs")
    sheet.append(["Night jobs"])
    sheet.append(["arrival", "length", "note"])
    sheet.append([datetime.datetime(2024, 4, 7), datetime.timedelta(hours=25), 'says "hi",\ntwice'])
    sheet.append([datetime.datetime(2024, 4, 7, 0, 0, 2), datetime.timedelta(seconds=1.5)])
    book.save(file)
    with pytest.warns(js.InputWarning, match="read the sheet 'Jobs' and not Sheet"):
        assert jobs(read(file.getvalue(), "a.xlsx")) == ([0, 2], [90000, 1.5], 0)
    book.copy_worksheet(sheet)
    book.save(twice := io.BytesIO())
    with pytest.raises(js.InputError, match="several sheets"):
        read(twice.getvalue(), "a.xlsx")
    with pytest.raises(js.InputError, match="not a whole Excel workbook"):
        read(file.getvalue()[:-50], "a.xlsx")


def test_a_command_first_says_what_it_read(cli, saved):
    path = saved("a|0|100|ok\nb|0|300|ok\nc|30|-|ok\nd|60|200|ok\ne|61|9|lost\n", "jobs.log")
    flags = "--no-header --column arrival=2 --column length=3 --where 4=ok --speed 1000 --fleet 1 --policy earliest"
    ran = cli("compare", path, *flags.split(), "--json")
    assert (ran.results[0]["jobs"], ran.results[0]["skipped"]) == (3, 2)
    assert ran.err.splitlines()[0] == (
        "Read 3 jobs from jobs.log (csv): arrival from column 2, length from column 3 divided by 1000. "
        "The span is 60 s, and the mean length is 0.2 s. "
        "Skipped 2 rows: 1 whose column 4 is not ok, 1 with a missing or negative length."
    )
    twice = cli("compare", path, "--column", "length=2", *flags.split())
    assert "--column gives length as 2 and as 3" in twice.refusal
    assert "--no-header needs a trace" in cli("compare", "--no-header").refusal
