"""The logs of real programs, and the general tools that they rest on. Any warning here is a failure."""

import datetime
import io
import json

import openpyxl
import pandas as pd
import pytest

import jaxsched as js
from jaxsched.formats.traces import describe_trace

pytestmark = pytest.mark.filterwarnings("error::jaxsched.InputWarning")


def jobs(trace):
    return trace.arrival.round(6).tolist(), trace.length.tolist(), trace.skipped


def nginx(second, tail, request="GET /shop?page=1.500 HTTP/1.1"):
    return f'203.0.113.9 - - [07/Apr/2024:10:00:{second} +0200] "{request}" 200 812 "-" "Fetch/1.200 (x 0.100)"{tail}\n'


@pytest.mark.parametrize(
    "tail",
    [
        " {}",
        ' "10.120.3.4" {}',
        ' "{}"',
        " {} 0.001 .",
        ' uct="0.001" rt={} urt="0.002, 0.003"',
        " 1712476800.123 request_time={}",
        " upstream_response_time 0.001 msec 1712476800.123 request_time {}",
        " upstream: 0.001 request: {}",
        " urt=0.001, 0.002 : 0.003 {}",
        ' uct=0.001 "a 0.002 b" HIT [{}]',
        " 417 {} [shop-80] [] 10.0.0.5:80 812 0.004 200 9f1c",
    ],
)
def test_nginx_logs_a_request_when_it_ends(read, tail):
    log = nginx(10, tail.format("2.000")) + "a line of another program\n" + nginx(11, tail.format("0.250"), r"\x16\x03")
    for options in ({}, {"format": "nginx"}):
        trace = read(log, "access.log.1", **options)
        assert jobs(trace) == ([0, 2.75], [2, 0.25], 1)
    assert trace.origin["start"] == "2024-04-07 08:00:08 UTC"


def test_nginx_columns_can_be_chosen_and_filtered(read):
    log = nginx(10, ' rt=3.000 urt="0.500, 0.250 : 1.000"') + nginx(12, ' rt=0.000 urt="-"')
    log += nginx(13, ' rt=1.000 urt="0.900"', "GET /health HTTP/1.1")
    trace = read(log, "a.log", {"length": "upstream_response_time", "type": "method"}, where=["path!=/health"])
    assert (jobs(trace), trace.types) == (([0], [1.75], 2), ["GET"])
    with pytest.raises(js.InputError, match=r"add \$request_time"):
        read(nginx(10, "") + nginx(11, ' "-"'), "a.log")


def test_nginx_arrivals_rest_on_the_request_time_whatever_the_length(read):
    log = nginx(10, " 3.000 0.500") + nginx(12, " 1.000 0.250")
    assert jobs(read(log, "a.log", {"length": "second_time"}, speed=2)) == ([0, 4], [0.25, 0.125], 0)
    assert read(nginx(10, " urt=0.500"), "a.log", {"length": "upstream_response_time"}).length.tolist() == [0.5]


@pytest.mark.parametrize("prefix", ["web-1  | ", "198.51.100.7, "])
def test_nginx_is_known_after_a_banner_and_behind_a_prefix(read, prefix):
    log = "worker started\n" * 30 + (prefix + nginx(10, " 2.000")) * 40
    log = log.encode().replace(b"Fetch", b"F\xe9tch")
    assert jobs(read(log, "a.log")) == ([0] * 40, [2] * 40, 30)


def test_haproxy_lengths_leave_out_the_queue(read):
    start = "Apr  7 10:00:09 edge haproxy[5]: "
    log = (
        f"{start}Proxy web started.\n"
        f"{start}203.0.113.9:5100 [07/Apr/2024:10:00:01.250] web~ shop/a 3/900/1/120/1030 200 81 - - ---- 1/1/0/0/0 0/4"
        ' {example.org} "GET / HTTP/1.1"\n'
        f"{start}2001:db8::7:5101 [07/Apr/2024:10:00:02.000] web shop/<NOSRV> 0/-1/-1/-1/0 503 21 - - SC--\n"
        f"{start}203.0.113.9:5102 [07/Apr/2024:10:00:03.000] db db/b 500/2/2502 4096 -- 1/1/0/0/0 0/0\n"
    )
    assert jobs(read(log, "haproxy.log")) == ([0, 1.75], [0.126, 2], 2)
    assert read(log, "haproxy.log", {"length": "server_time"}).length.tolist() == [0.12, 2]


def haproxy(second, middle, request="GET /cart HTTP/1.1"):
    return f'198.51.100.4:7 [07/Apr/2024:10:00:{second:02}.500] web {middle} 9 - - ---- 1/1/0/0/0 0/0 "{request}"\n'


@pytest.mark.parametrize(
    ("middle", "lengths"),
    [
        ("shop/a 0/0/2/-1/5002 504", [0.04, 5]),  # it timed out at the server
        ("shop/a 0/0/2/30/4002 200", [0.04, 4]),  # its body was streamed
        ("shop/a shop.example TLSv1.3 0/0/0/70/70 200", [0.04, 0.07]),
        ("shop/<CACHE> 0/0/0/0/0 200", [0.04]),
        ("shop/a 0/900/-1/-1/900 503", [0.04]),
    ],
)
def test_haproxy_counts_all_the_time_for_which_a_server_was_held(read, middle, lengths):
    assert read(haproxy(1, "shop/a 0/0/0/40/40 200") + haproxy(9, middle), "a.log").length.tolist() == lengths


def test_the_path_of_an_absolute_url_has_no_host(read):
    paths = ("https://shop.example/ping?x=1", "https://shop.example/cart", "/ping")
    log = "".join(haproxy(i, "shop/a 0/0/0/40/40 200", f"GET {path} HTTP/2.0") for i, path in enumerate(paths))
    assert jobs(read(log, "a.log", where=["path!=/ping"])) == ([0], [0.04], 2)


def test_lines_that_would_lose_work_are_refused(read):
    early, whole = haproxy(1, "shop/a 0/0/0/40/+40 200"), haproxy(2, "shop/a 0/0/0/40/40 200")
    for log in early, "198.51.100.4:7 [07/Apr/2024:10:00:01.500] db db/a 0/2/+2 +0 -- 1/1/1/1/0 0/0\n":
        with pytest.raises(js.InputError, match="row 1.*logasap"):
            read(log, "a.log")
    assert read(early, "a.log", {"length": "server_time"}).length.tolist() == [0.04]
    turned_away = (whole.replace(" web ", "\xa0web ") + haproxy(4, "shop/<NOSRV> 0/900/-1/-1/900 503")) * 6
    with pytest.raises(js.InputError, match="no server took 50% of the requests"):
        read(turned_away, "a.log")
    assert read(turned_away, "a.log", where=["status!=503"]).jobs == 6
    with pytest.raises(js.InputError, match="row 2 is a request in another format"):
        read(whole + haproxy(3, "shop/a took=40 200") + whole, "a.log")


ENVOY = '[2024-04-07T10:00:0{}.250Z] "POST /pay HTTP/2" {} 31 77 {} 12 "-" "app/2" "f3" "shop" "{}"{}\n'
TRAEFIK = '192.0.2.4 - - [07/Apr/2024:10:00:0{} +0000] "GET / HTTP/1.1" 200 7 "-" "app/2" 8 "shop@file" {} {}ms\n'
ROWS = (1, 300, "10.0.0.1:80"), (2, 0, "-"), (4, 900, "10.0.0.2:80")


@pytest.mark.parametrize(
    "line",
    [
        lambda at, ms, to: ENVOY.format(at, "200 -", ms, to, ""),
        lambda at, ms, to: ENVOY.format(at, "503 UF" if to == "-" else "504 UT", ms, "10.0.0.1:80", ""),
        lambda at, ms, to: ENVOY.format(at, '200 - via_upstream - "-"', ms, to, " outbound|80||shop 10.0.0.9:4 - -"),
        lambda at, ms, to: TRAEFIK.format(at, f'"http://{to}"' if ms else '"-"', ms),
        lambda at, ms, to: nginx(10 + at, f' rt={ms / 1000:.3f} {1712476810 + at + ms / 1000:.3f} ua="{to}"'),
        lambda at, ms, to: nginx(10 + at, f' "{to}" 0.000 {ms / 1000:.3f} {1712476810 + at + ms / 1000:.3f}'),
        lambda at, ms, to: json.dumps({"start_time": f"2024-04-07T10:00:0{at}Z", "duration": ms, "upstream_host": to}),
        lambda at, ms, to: json.dumps(
            {"StartUTC": f"2024-04-07T10:00:0{at}Z", "Duration": ms * 10**6, "ServiceAddr": to}
        ),
        lambda at, ms, to: json.dumps(
            {"msec": 1712476800 + at + ms / 1000, "request_time": ms / 1000, "upstream_addr": to}
        ),
    ],
    ids=["envoy", "flags", "istio", "traefik", "nginx", "nginx bare", "envoy json", "traefik json", "nginx json"],
)
def test_each_proxy_gives_arrivals_responses_and_servers(read, line):
    trace = read("\n".join(line(*row).strip() for row in ROWS), "access.log")
    assert jobs(trace) == ([0, 3], [0.3, 0.9], 1) and "server" in trace.origin["columns"]


SPANS = [
    ("1", None, "gate", 0, 900),
    ("2", "1", "cart", 1, 300),
    ("3", "2", "cart", 2, 100),
    ("4", None, "gate", 5000, 400),
]


def jaeger():
    spans = [
        {
            "traceID": "t",
            "spanID": own,
            "startTime": (1712476800000 + at) * 1000,
            "duration": ms * 1000,
            "processID": name,
        }
        | {"references": [{"refType": "CHILD_OF", "spanID": parent}] * bool(parent)}
        for own, parent, name, at, ms in SPANS
    ]
    processes = {name: {"serviceName": name} for name in ("gate", "cart")}
    return json.dumps({"data": [{"traceID": "t", "spans": spans, "processes": processes}]}, indent=1)


def opentelemetry():
    def line(own, parent, name, at, ms):
        times = {
            "startTimeUnixNano": f"{1712476800000 + at}000000",
            "endTimeUnixNano": f"{1712476800000 + at + ms}000000",
        }
        resource = {"attributes": [{"key": "service.name", "value": {"stringValue": name}}]}
        span = {"traceId": "t", "spanId": own, "parentSpanId": parent or ""} | times
        return json.dumps({"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": [span]}]}]})

    return "\n".join(line(*span) for span in SPANS)


@pytest.mark.parametrize(("content", "service"), [(jaeger(), "serviceName"), (opentelemetry(), "service.name")])
def test_a_span_is_a_job_unless_it_is_inside_another(read, content, service):
    assert jobs(read(content, "spans.json")) == ([0, 5], [0.9, 0.4], 2)
    assert jobs(read(content, "spans.json", where=[f"{service}=cart"])) == ([0], [0.3], 3)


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
