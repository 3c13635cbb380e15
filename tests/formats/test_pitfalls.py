"""No row is lost unseen, and a file that would mislead, or is past the limits, is read right or refused."""

import csv
import gzip
import io

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsched as js
from jaxsched.formats import opening

pytestmark = pytest.mark.filterwarnings("error::jaxsched.InputWarning")


def table(*arrivals, length=5):
    return "arrival,length\n" + "".join(f"{arrival},{length}\n" for arrival in arrivals)


@pytest.mark.parametrize("separator", "|\t,")
@pytest.mark.parametrize("names", [['"first', "b", "c"], ['"first', '"second', '"x"'], ['5" nail', '"a""', "c"]])
def test_a_stray_quote_swallows_no_row(read, separator, names):
    log = "arrival,length,name\n" + "".join(f"{i},1,{name}\n" for i, name in enumerate(names)) + "3,1,d\n"
    assert read(log.replace(",", separator)).arrival.tolist() == [0, 1, 2, 3]


def test_quotes_that_pair_up_across_rows(read):
    log = 'arrival,length,name\n0,1,"first\n1,1,b\n2,1,nail 5"\n'
    assert read(log.replace(",", "|")).jobs == 3
    with pytest.raises(js.InputError, match="quotes join the lines"):
        read(log)
    assert read('arrival,length,name\n0,1,"first\nthen, at last, this"\n').jobs == 1


@given(st.lists(st.text('ab ,"\n#', max_size=12), min_size=1, max_size=30), st.integers(20, 200))
def test_any_cell_that_csv_writes_leaves_its_row_whole_across_blocks(tmp_path_factory, notes, block):
    text, path = io.StringIO(), tmp_path_factory.mktemp("quotes") / "a.csv"
    csv.writer(text).writerows([("arrival", "note", "length"), *((i, note, i + 1) for i, note in enumerate(notes))])
    path.write_bytes(text.getvalue().encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(opening, "BLOCK", block)
        trace = js.read_trace(path)
    assert (trace.length.tolist(), trace.skipped) == (list(range(1, len(notes) + 1)), 0)


def test_a_long_file_keeps_its_row_numbers(read):
    log = table(*range(600_000))
    assert read(log + "  \n# end\n").arrival.tolist() == list(range(600_000))
    with pytest.raises(js.InputError, match="row 600002 has 3 cells"):
        read(log + "1,2,3\n" + log)


def test_every_row_is_a_job_or_counted(read):
    log = 'id,arrival,length\n#1,0,5\n# 2,1,"5\n#end of day\n3,,\n\n,,\nid,arrival,length\n4,None,5\n5,9,5\n'
    trace = read(log)
    assert trace.arrival.tolist() == [0, 9]
    assert trace.origin["skipped_rows"] == {
        "commented out": 2,
        "repeating the header": 1,
        "with a missing or negative length": 1,
        "with no arrival time": 1,
    }
    assert trace.skipped == 5
    with pytest.raises(js.InputError, match="row 11 has 4 cells"):
        read(log + "#6,9,5,more\n")


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (table("23:50", "00:05"), {"date_format": "%H:%M"}, "row 3.*midnight"),
        (table("25/03/30 23:59:00", "25/03/31 00:01:00"), {}, "its day or its year first.*%y/%m/%d"),
        (table("085959", "090000"), {}, "--date-format %H%M%S"),
        (table(20240407085959, 20240407090000), {}, "--date-format %Y%m%d%H%M%S"),
        ("start,end\n23:59:00,00:01:00\n23:59:30,23:59:40\n", {}, "row 2: end.*midnight"),
        (table(0, length="2M"), {}, "'2M' is not a duration"),
        (table("1.71248E+12", "1.71249E+12"), {"time_unit": "ms"}, "lost most of its digits"),
        (table("59:58.3", "59:59.1"), {}, "--date-format"),
        ("arrival;length\n0;1,200 ms\n", {}, "'1,200 ms'"),
        (table("2024-04-07", "1970-01-01", "2024-04-08"), {}, "row 3.*54.3 years from the other jobs"),
        (table(1712476800, 1712476801, 1712476802, 2412476800), {}, "row 5.*from the other jobs"),
        (table(*range(60), 900_000), {}, "row 62.*10.4 days from the other jobs"),
        (table(*range(0, 10**9, 10**7)), {}, "spans 31.4 years.*--time-unit"),
        (table(1712476800000, 1712476801000), {"time_unit": "s"}, "too large for s; pass --time-unit ms"),
        (table(135959, 140000), {}, "--date-format %H%M%S"),
        (table(20240430, 20240501), {}, "--date-format %Y%m%d"),
        (table(45389.25, 45389.5), {}, "--time-unit days or s"),
        (table("09:00:00", "11:00:00", "09:30:00"), {}, "row 4.*goes back"),
        ("due_date,arrival,length\n2024-04-07,09:00,5\n", {}, r"--column arrival=due_date\+arrival"),
        ("metric_name,arrival,length\nvus,0,1\nduration,0,1\n", {}, "--where metric_name=NAME"),
        ("metric,arrival,length,code\na,0,1,2\nb,0,1,2\n", {"where": ["code=2"]}, "--where metric=NAME"),
        ("4,5\n" + table(6), {}, "row 1 looks like data, above the header"),
        ("arrival,length,n\n0,1,2\n", {"columns": {"length": "length", "input_tokens": "n"}}, "only one of them"),
        (table(0), {"format": "yaml"}, "--format must be one of csv"),
    ],
)
def test_what_can_be_read_in_two_ways_is_refused(read, content, options, cause):
    with pytest.raises(js.InputError, match=cause):
        read(content, **options)


def test_a_stated_unit_is_obeyed_with_a_warning_if_the_numbers_look_like_unix_time_in_another(read):
    with pytest.warns(js.InputWarning, match="--time-unit s"):
        trace = read(table(1712476800, 1712476801), time_unit="ms")
    assert trace.arrival[-1] == 0.001 and "--time-unit s" in trace.origin["warnings"][0]


@pytest.mark.parametrize(("speed", "length"), [(1, 0.25), (1000, 0.25), (2, 0.125), (2000, 0.125)])
def test_a_columns_name_gives_its_unit(read, speed, length):
    columns = {"arrival": "at (min)", "length": "tookMs", "deadline": "slo_us"}
    trace = read("at (min),tookMs,slo_us\n1,250,500000\n3,250,500000\n", "a.csv", columns, speed=speed)
    assert (trace.arrival[1], trace.length[0], trace.deadline[0]) == (120, length, 0.5)


@pytest.mark.parametrize(
    ("name", "seconds"),
    [("run_h", 3600), ("Run (h)", 3600), ("runDays", 86400)]
    + [(name, 1) for name in ("length", "LENGTH", "width", "batch", "mean_24h", "zeit_früh", "workdays")],
)
def test_only_a_whole_word_is_a_unit(read, name, seconds):
    assert read(f"arrival,{name}\n0,2\n1,3\n", "a.csv", {"length": name}).length[0] == 2 * seconds


@pytest.mark.parametrize(
    ("name", "seconds"), [("Deadline (min)", 120), ("deadline_h", 7200), ("deadlinems", 0.002), ("Deadline [s]", 2)]
)
def test_a_deadline_is_found_beside_its_unit(read, name, seconds):
    assert read(f"arrival,length,{name}\n0,1,2\n1,1,3\n").deadline[0] == pytest.approx(seconds)
    assert read(f"arrival,length,{name},deadline\n0,1,2,9\n1,1,3,8\n").deadline[0] == 9


@pytest.mark.parametrize("role", ["arrival", "start"])
def test_times_of_day_take_the_tables_dates(read, role):
    log = f"Day,{role},length\n2024-04-07,23:00,5\n2024-04-09,01:00,5\n"
    assert read(log).arrival.tolist() == [0, 26 * 3600]


@pytest.mark.parametrize(("name", "cell"), [("items", 5), ("status", 5), ("p_min_s", 5), ("took_ms", "5000ms")])
def test_names_that_give_no_other_unit_change_nothing(read, name, cell):
    assert read(f"arrival,{name}\n0,{cell}\n", "a.csv", {"length": name}).length.tolist() == [5]


@pytest.mark.parametrize(("spelling", "step"), [("{}", 1), ("17124768{:02}", 1), ("2024-04-07 10:{:02}", 60)])
def test_rounded_times_do_not_become_bursts(read, spelling, step):
    ticks = np.sort(np.random.default_rng(0).integers(0, 40, 2000))
    trace = read(table(*map(spelling.format, ticks), length=0.05))
    gaps = np.diff(trace.arrival)
    assert gaps.std() / gaps.mean() == pytest.approx(1, abs=0.08)  # as for Poisson arrivals
    assert np.abs(trace.arrival - ticks * step).max() < step and "at random" in trace.notes[0]


@pytest.mark.parametrize(
    ("times", "length"),
    [
        ([0, 0, 1, 1], 0.1),
        ([0, 60, 120] * 50, 0.1),
        (["0.000", "1.000"] * 60, 0.1),
        ([1712476800, 1712476801] * 60, 20),
    ],
)
def test_ties_that_are_meant_or_do_no_harm_stay(read, times, length):
    assert len(set(read(table(*times, length=length)).arrival)) == len(set(times))


def test_the_parts_of_an_swf_job_count_once(read):
    log = "; UnixStartTime: 1712476800\n" + "".join(
        f"{job} 60 0 {run} {used} -1 -1 64 -1 -1 {status} 1 1 1 1 1 -1 -1\n"
        for job, run, used, status in ((1, 30, 8, 1), (1, 10, -1, 2), (1, 20, 8, 3), (2, 7, 1, 3))
    )
    trace = read(log, "a.swf")
    assert (trace.length.tolist(), trace.skipped) == ([30, 7], 2)
    assert (trace.graphs.width.tolist(), trace.origin["start"]) == ([8, 1], "2024-04-07 08:01:00 UTC")


def test_a_long_unused_cell_is_fine(read):
    prompt = 'Say ""yes"", then stop.\n' * 250_000
    assert read(f'arrival,prompt,length\n0,"{prompt}",1\n1,{"x" * 3_000_000},2\n').length.tolist() == [1, 2]
    assert read(b"arrival,note,length\n0,caf\xe9,1\n").jobs == 1


@pytest.mark.parametrize("name", ["a.csv.gz", "a.jsonl.gz", "a.swf.gz", "a.txt.gz"])
def test_limits_hold_after_unzipping(saved, name):
    path = saved(gzip.compress(b"1" * 10**6) * 2000, name)
    with pytest.raises(js.InputError, match="line longer than the limit"):
        js.read_instances(path, "makespan", nodes=2) if ".txt" in name else js.read_trace(path)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", "[" + "[]," * 5_000_000 + "[]]", "values in one piece"),
        ("a.csv", "arrival,length" + ",x" * 200_000, "110,000 columns"),
        ("a.csv", "arrival,length" + ",x" * 1000 + "\n" * 100_000, "blank or short lines"),
    ],
    ids=["values", "columns", "blanks"],
)
def test_small_files_that_would_take_gigabytes_are_refused(read, name, content, cause):
    with pytest.raises(js.InputError, match=cause):
        read(content, name)


@pytest.mark.slow
def test_many_long_lines_are_refused_after_unzipping(saved):
    path = saved(gzip.compress(b"note,size\n") + gzip.compress(b"x" * 10**6 + b",1\n") * 2000, "a.csv.gz")
    with pytest.raises(js.InputError, match="limit of 200 MB"):
        js.read_instances(path, "makespan", nodes=2)


@pytest.mark.parametrize(
    ("name", "content", "reader"),
    [
        ("a.jsonl", '{"a":' * 100_000, js.read_trace),
        ("a.json", "[" * 100_000, js.read_trace),
        ("a.toml", "a = " + "[" * 100_000, js.read_fleet),
    ],
    ids=["lines", "document", "fleet"],
)
def test_deep_nesting_gets_one_line(saved, name, content, reader):
    with pytest.raises(js.InputError, match="nested too deeply"):
        reader(saved(content, name))


def test_names_carry_no_terminal_escapes(read):
    assert read("arrival,length,type\n0,1,\x1b[31mred\n").types == [r"\x1b[31mred"]
    with pytest.raises(js.InputError) as refusal:
        read("\x1b[2Jwhen,length\n0,1\n")
    assert "\x1b" not in str(refusal.value)


def test_a_workbooks_text_does_not_tell_its_decimal_mark(read):
    def lengths(*cells):
        book, file = openpyxl.Workbook(), io.BytesIO()
        for row in [("arrival", "length"), *enumerate(cells)]:
            book.active.append(row)
        book.save(file)
        return read(file.getvalue(), "a.xlsx").length.tolist()

    with pytest.raises(
        js.InputError, match="row 3: length '2.000' may be a decimal or thousands; store it as a number"
    ):
        lengths("750", "2.000")
    assert lengths("0.750", "2.000") == [0.75, 2]
    assert lengths("0,75", "2.000") == [0.75, 2000]
    assert lengths(750, 2.125) == [750, 2.125]
