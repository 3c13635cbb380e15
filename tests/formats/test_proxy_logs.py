"""The access logs of proxies, and the spans of tracers. Any warning here is a failure."""

import json

import pytest

import jaxsched as js
from tests.formats.checks import jobs

pytestmark = pytest.mark.filterwarnings("error::jaxsched.InputWarning")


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
    assert read(turned_away, "a.log", where=["status!=503"], served_by="none").jobs == 6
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
