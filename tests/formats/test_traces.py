import gzip
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsched as js
from jaxsched.formats import traces

CLEAN = "arrival,length,type\n0,1.5,io\n2.25,1200,cpu\n1,0,io\n"


def jobs(trace):
    return trace.arrival.tolist(), trace.length.tolist(), [trace.types[code].lower() for code in trace.type]


JOBS = [0, 1, 2.25], [1.5, 0, 1200], ["io", "io", "cpu"]
RECORDS = [
    {"arrival": 0, "length": 1.5, "type": "io"},
    {"type": "cpu", "length": "1200", "arrival": 2.25},
    {"arrival": 1, "length": 0, "type": "io", "ids": [1]},
]
SAVED = {
    "clean.csv": CLEAN,
    "tabs.tsv": CLEAN.replace(",", "\t"),
    "excel.csv": "\ufeffsep=;\r\nArrival;LENGTH; Type ;\r\n0;1,5;io;\r\n;;;\r\n2,25;1.200,0;CPU;\r\n1;0;IO;\r\n",
    "titled.csv": "Requests, by arrival\n\nExported,today,\n" + CLEAN + "\n  \n",
    "mac.csv": CLEAN.replace("\n", "\r"),
    "grouped.csv": CLEAN.replace("1200", '"1,200"'),
    "joined.csv": "arrival,length,type\n0,1.5,io\n# rotated\narrival,length,type\n2.25,1.2e3,cpu\n1,0,io",
    "numpy.csv": "# " + CLEAN,
    "clock.csv": "arrival,length,type\n10:00:00,00:00:01.5,io\n10:00:02.25,0-00:20:00,cpu\n10:00:01,0:00:00,io\n",
    "zipped.csv.gz": gzip.compress(CLEAN.encode(), mtime=0),
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "lines.JSONL.gz": gzip.compress("\r\n".join(map(json.dumps, RECORDS)).encode()),
    "table.parquet": pd.DataFrame(dict(zip(("arrival", "length", "type"), JOBS, strict=True))).to_parquet(),
    "typed.parquet.gz": gzip.compress(
        pd.DataFrame(
            {
                "arrival": pd.to_datetime(np.array(JOBS[0]) * 1000 + 1.7e12, unit="ms", utc=True),
                "length": pd.to_timedelta(JOBS[1], unit="s"),
                "type": pd.Categorical(JOBS[2]),
            }
        ).to_parquet()
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_jobs(read, name):
    assert jobs(read(SAVED[name], name)) == JOBS


@pytest.mark.parametrize(
    "spelling",
    ["%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S,%f", "%d/%m/%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p",
     "%d.%m.%Y %H:%M:%S", "%Y/%m/%d %H:%M:%S", "%d %b %Y %H:%M:%S", "%d/%b/%Y:%H:%M:%S +0100", "%m/%d/%y %H:%M:%S"],
)  # fmt: skip
def test_date_spellings(read, spelling):
    seconds = [0, 2, 13 * 3600, 86400 * 40]
    stamps = (pd.Timestamp("2024-03-05 23:59:59") + pd.to_timedelta(seconds, unit="s")).strftime(spelling)
    assert read("arrival\tlength\n" + "".join(f"{stamp}\t1\n" for stamp in stamps)).arrival.tolist() == seconds


def test_offsets_and_fractions_may_vary(read):
    stamps = ["2024-03-31T01:59:59+01:00", "2024-03-31T03:00:00.0000005+02:00", "2024-03-31T01:00:01.25Z"]
    assert read("arrival,length\n" + ",1\n".join(stamps) + ",1").arrival.tolist() == [0, 1.0000005, 2.25]


def test_an_ambiguous_date_asks_for_its_format(read):
    content = "arrival,length\n01/02/2024 00:00,1\n02/02/2024 00:00,1\n"
    with pytest.raises(js.InputError, match=r"row 3.*day or its month first"):
        read(content)
    assert read(content, date_format="%d/%m/%Y %H:%M").arrival[-1] == 86400


@pytest.mark.filterwarnings("ignore::jaxsched.InputWarning")
@given(st.lists(st.decimals(0, 10**6, places=9), min_size=1, max_size=20))
def test_shifting_a_trace_changes_nothing(tmp_path_factory, times):
    path, arrivals = tmp_path_factory.mktemp("shift") / "trace.csv", []
    for shift in (0, Decimal("1700000000")):
        path.write_text("arrival,length\n" + "".join(f"{time + shift:f},1\n" for time in times))
        arrivals.append(js.read_trace(path, time_unit="s").arrival.tolist())
    assert arrivals[0] == arrivals[1]
    assert arrivals[0] == pytest.approx([float(time - min(times)) for time in sorted(times)], abs=1e-9)


def test_one_type_spelled_in_several_ways_is_one_type(read):
    assert read("arrival,length,type\n0,1,caf\u00e9\n1,1,CAFE\u0301 \n").type.tolist() == [0, 0]


def test_units_columns_and_nested_keys(read):
    content = '{"at": 1700000000500, "usage": {"tokens": 30}, "slo": 2}\n'
    content += '{"at": 1700000000000, "usage": {"tokens": 60}, "slo": 3}'
    trace = read(
        content, "log.jsonl", {"arrival": "at", "length": "usage.tokens", "deadline": "slo"}, time_unit="ms", speed=60
    )
    assert (trace.arrival.tolist(), trace.length.tolist(), trace.deadline.tolist()) == ([0, 0.5], [1, 0.5], [3, 2])


def test_rows_without_a_length_are_skipped_and_counted(read):
    trace = read("arrival,length\n0,\n1,-1\n2,n/a\n3,00:00:00\n3,2-01:00:00\n")
    assert (trace.length.tolist(), trace.skipped) == ([0, 49 * 3600], 3)
    assert read("arrival,length\n0,-1\n,\n1,0\n").skipped == 1


def test_swf_with_comments_extra_fields_and_unknowns(read):
    trace = read(
        "; Computer: x\n 1 1700000005 0 7 4 -1 -1 4 9 -1 1 3 1 1 2 1 -1 -1 more text\r\n"
        "2 1700000000 0 -1\n3\t1700000001 0 2.5\n ",
        "a.swf",
    )
    assert (trace.arrival.tolist(), trace.length.tolist(), trace.skipped) == ([0, 4], [2.5, 7], 1)
    assert trace.work.tolist() == [2.5, 28] and "takes one slot" in trace.notes[0]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "t.csv", "is empty"),
        ("arrival,length\n", "t.csv", "has no jobs"),
        ("\n", "t.jsonl", "has no jobs"),
        ("; nothing\n", "t.swf", "has no jobs"),
        ("when,length\n1,1\n", "t.csv", "no column 'arrival'; its columns are when, length"),
        ("arrival,length,Length\n1,1,2\n", "t.csv", "2 columns are called"),
        ("arrival,length\n2024-01-01 10:00,1\n\nyesterday,1\n", "t.csv", "row 4: arrival 'yesterday'"),
        ("arrival,length\n2024-01-01 10:00Z,1\n2024-01-01 10:00,1\n", "t.csv", "row 3.*time zone"),
        ("arrival,length\n1,1\n,1\n", "t.csv", "row 3.*missing"),
        ("arrival,length\n1,1\n2,5 ms\n", "t.csv", "row 3: length '5 ms' is not a number"),
        ("arrival,length\n1,1\n2,inf\n", "t.csv", "row 3"),
        ("arrival,length\n1,1\n2,1,5\n", "t.csv", "row 3 has 3 cells"),
        ("arrival;length\n1;1.234\n", "t.csv", "decimal or thousands"),
        ("arrival,length\n1,05:30\n", "t.csv", "HH:MM:SS"),
        ("arrival,length\n23:59:00,1\n00:01:00,1\n", "t.csv", "midnight"),
        ("arrival,length\n1700000000000,1\n", "t.csv", "--time-unit"),
        ("arrival,length,deadline\n1700000000,1,1700000005\n", "t.csv", "point in time"),
        ("arrival,length,deadline\n1,1,\n", "t.csv", "row 2.*--deadline"),
        (b"arrival,length,type\n0,1,caf\xe9\n", "t.csv", "UTF-8"),
        (b"arrival,length\n0,1,caf\xe9\n", "t.csv", "row 2 has 3 cells"),
        (CLEAN.encode("utf-16"), "t.csv", "UTF-8"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "t.csv.gz", "cannot be read"),
        ('{"arrival": 1, "length": 1}\n{"arrival": 2,', "t.jsonl", "row 2"),
        (CLEAN, "t.parquet", "not a whole Parquet file"),
        ("1 2 3\n", "t.swf", "row 1"),
    ],
)
def test_bad_input_names_its_cause(read, content, name, message):
    with pytest.raises(js.InputError, match=message):
        read(content, name)


@pytest.mark.parametrize("name", ["clean.csv", "lines.jsonl", "table.parquet"])
def test_too_many_rows_are_refused(read, monkeypatch, name):
    monkeypatch.setattr(traces, "MAX_TRACE_JOBS", 2)
    with pytest.raises(js.InputError, match="more than 2 rows"):
        read(SAVED[name], name)


@pytest.mark.filterwarnings("ignore:queues grow")
@pytest.mark.parametrize(
    ("name", "flags", "rows", "skipped"),
    [
        ("lora_request_trace.csv", "--column arrival=gmt_create --column length=exec_time_seconds", 26_823, 0),
        (
            "AzureLLMInferenceTrace_code.csv",
            "--column arrival=TIMESTAMP --column length=GeneratedTokens --speed 20",
            8819,
            0,
        ),
        (
            "synthetic_trace.jsonl",
            "--column arrival=timestamp --column length=output_length --time-unit ms --speed 50",
            3993,
            0,
        ),
        ("NASA-iPSC-1993-3.1-cln.swf.gz", "--no-widths", 18_239, 0),
        ("hpc2n.swf", "--no-widths", 3170, 25),
        ("easy_mediumWL_smallPF.swf", "--no-widths", 800, 0),
    ],
)
def test_every_public_trace_runs(cli, shared, name, flags, rows, skipped):
    ran = cli("compare", shared / "data/traces" / name, *flags.split(), "--policy", "earliest", "--json")
    (row,) = ran.results
    assert (row["jobs"] + row["skipped"], row["skipped"], row["success_rate"]) == (rows, skipped, None)
    assert 0 < row["utilization"] <= row["offered_load"] < 1
    assert "70% load" in ran.err
