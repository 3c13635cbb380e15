"""The access logs of nginx, HAProxy, Envoy and Traefik."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from jaxsched.errors import InputError
from jaxsched.formats.logs import matching
from jaxsched.formats.tables import ReadRequest, Table
from jaxsched.formats.times import TRIES

# The path has no query, and no scheme or host, which HTTP/2 requests are logged with.
_REQUEST = r'(?P<request>(?P<method>[^ "]*+) ?+(?:\w+://[^/ "]*+)?(?P<path>[^ ?"]*+)(?:[^"\\]|\\.)*+)'
_COMMON = (
    r"(?<!\S)(?P<remote_addr>\S+) \S+ (?P<remote_user>\S+) \[(?P<time_local>\d[^]]{18,34})\] (?:\S+ )??"
    rf'"{_REQUEST}" (?P<status>\d{{3}}|-) (?P<bytes>\d+|-)'
)
# The combined format. `extra` is what a log_format directive adds after the referrer and the user agent.
NGINX: str = _COMMON + r'(?: "(?!\d+\.\d{3}[", ]|[\d.]+:\d+[",])[^"]*")*+(?P<extra>.*)'
NGINX_TIMES = rf"{TRIES}|\d{{1,5}}\.\d{{3}}"
NGINX_LABELS = {
    "request_time": "rt|req(?:uest)?(?:[_-]?time)?",
    "upstream_response_time": "urt|upstream(?:[_-]?response)?(?:[_-]?time)?",
}
ADDRESS = r'(?:\d{1,3}(?:\.\d{1,3}){3}|\[[\da-f:]+\]):\d+|unix:[^\s",]+'
TRAEFIK: str = _COMMON + r' .* \d+ "(?P<router>.*)" "?(?P<server>[^\s"]*)"? (?P<duration>\d+)ms *$'
# `option httplog` has five timers and `option tcplog` has three. A log-format may add fields before them.
HAPROXY: str = (
    r"(?<!\S)(?P<client>\S+):\d+ \[(?P<date>[^]]{20,30})\] (?P<frontend>\S+) "
    r"(?P<upstream>(?P<backend>[^\s/]+)/(?P<server>\S+)) (?:\S+ ){0,4}?"
    r"(?:(?P<receive_time>-?\d+)/)?(?P<queue_time>-?\d+)/(?P<connect_time>-?\d+)/"
    r"(?(receive_time)(?P<server_time>-?\d+)/)(?P<total_time>\+?\d+) (?(receive_time)(?P<status>-?\d+) )"
    rf'\+?(?P<bytes>\d+)(?:[^"]*"{_REQUEST})?'
)
HAPROXY_TIMERS = ("receive_time", "queue_time", "connect_time", "server_time", "total_time")
# The default format, and Istio's, which has three more fields after the flags.
ENVOY: str = (
    rf'\[(?P<start_time>\d{{4}}-[^]]{{10,32}})\] "{_REQUEST}" (?P<status>\d+) (?P<flags>\S+) (?:\S+ \S+ "[^"]*" )?'
    r'\d+ (?P<bytes>\d+) (?P<duration>\d+) (?P<upstream_service_time>\d+|-) "[^"]*" ".*?" "[^"]*" '
    r'"(?P<authority>[^"]*)" "(?P<upstream_host>[^"]*)"(?: (?P<upstream_cluster>\S+))?'
)
# Marks a line as a request, which must then fit the format. nginx's error log quotes requests too.
LIKE_A_REQUEST = r'(?<!request: )"[A-Z]+ \S+ HTTP/\d|\d:\d+ \[\d\d/\w{3}/\d{4}:[\d:.]+\] [^\s/]+ [^\s/]+/\S+ '


def _first(text: pd.Series, pattern: str) -> pd.Series:
    """What the one named group of `pattern` first matches in each cell."""
    return text.str.extract(pattern, expand=False).fillna("")


def read_nginx(request: ReadRequest) -> Iterator[Table]:
    """A time after the combined format is known by its label, as in rt=0.250, or else by its place."""
    time = rf"(?P<time>{NGINX_TIMES})s?(?:[ ,;\]]|$)"
    for table in matching(request, NGINX, ["extra", "time_local"], LIKE_A_REQUEST):
        # Quoted text is dropped, since a header may hold what looks like a time. Quoted times and addresses are kept.
        quoted = rf'"({NGINX_TIMES}|\d{{10}}\.\d{{3}}|(?:(?:{ADDRESS})[ ,:]*)+)"|"[^"]*"'
        extra = table.column("extra").text().str.replace(quoted, r" \1", regex=True)
        found = {name: _first(extra, rf"(?i)(?:^| )(?:{label})[=: ] *{time}") for name, label in NGINX_LABELS.items()}
        bare = extra.str.replace(rf"(?:[a-zA-Z][=:]|_time) *(?:{NGINX_TIMES})", "", regex=True)
        labelled = found["request_time"] != ""
        found["request_time"] = found["request_time"].where(labelled, _first(bare, rf"(?:^|[ \[]){time}"))
        found["second_time"] = _first(bare, rf"(?:^|[ \[])(?:{NGINX_TIMES})(?: .*?)?? {time}").mask(labelled, "")
        found["msec"] = _first(extra, r"(?:^|[^\d.])(?P<msec>\d{10}\.\d{3})\b")
        found["upstream_addr"] = _first(extra, rf".*(?:^|[ =\[])(?P<address>{ADDRESS})")  # the last one tried
        cells = {i: column for i, column in table.cells.items() if table.names[i] != "extra" or request.wants("extra")}
        yield replace(table, cells=cells).with_columns(found)


def with_nginx_roles(table: Table) -> Table:
    """nginx stamps a line when the request ends, to the millisecond if the log has $msec."""
    if table.column("request_time").missing().all():
        table = replace(table, notes=["No line has a request time; add $request_time to nginx's log_format."])
    second = _first(table.column("time_local").text(), r"\d\d:\d\d:(?P<second>\d\d)(?:[^:]|$)")
    precise = (table.column("msec").numbers() // 1 % 60 == replace(table.column("msec"), values=second).numbers()).all()
    # Of two unlabelled times, the request's includes the upstream's.
    first, other = (_first(table.column(name).text(), r"^(?P<time>[\d.]+)") for name in ("request_time", "second_time"))
    longer = "second_time" if (other.str.pad(9) > first.str.pad(9)).sum() > (other != first).sum() / 2 else None
    roles = {"end": "msec" if precise else "time_local", "response": longer or "request_time"}
    return replace(table, roles=roles | {"server": "upstream_addr"})


def read_haproxy(request: ReadRequest) -> Iterator[Table]:
    """The timers are milliseconds, and -1 for a stage that a request never reached."""
    roles = {"arrival": "date", "response": "response_time", "server": "upstream", "delay": "proxy_time"}
    for table in matching(request, HAPROXY, [*HAPROXY_TIMERS, "date", "upstream"], LIKE_A_REQUEST):
        receive, queue, connect, headers, total = (table.column(name).numbers() for name in HAPROXY_TIMERS)
        early, tcp = table.column("total_time").text().str.startswith("+").to_numpy(bool), np.isnan(receive)
        if (early := early & (tcp | (not request.wants("server_time")))).any():
            raise InputError(
                f"{table.path}, row {table.rows[early][0]} was logged before its request ended; remove HAProxy's "
                "`option logasap` or, if the time to the HTTP headers is all the work, pass --column length=server_time"
            )
        # The cache, the statistics page and the like stand in angle brackets.
        served = (connect >= 0) & ~table.column("upstream").text().str.endswith(">").to_numpy(bool)
        proxy = np.where(tcp, 0, receive) + queue + connect
        response = np.where(served, np.fmax(total - proxy, headers).clip(0), -1)
        timers = receive, queue, connect, np.where(tcp | ~served, response, headers), total, proxy, response
        named = zip((*HAPROXY_TIMERS, "proxy_time", "response_time"), timers, strict=True)
        table = table.with_columns({name: pd.Series(ms / 1000, dtype="float64[pyarrow]") for name, ms in named})
        yield replace(table.with_columns({"upstream": table.column("upstream").text().where(served, "")}), roles=roles)


def read_envoy(request: ReadRequest) -> Iterator[Table]:
    """The columns have the names of Envoy's JSON logs, so its entry in `LAYOUTS` gives their roles."""
    for table in matching(request, ENVOY, ["flags", "upstream_host"], LIKE_A_REQUEST):
        unsent = table.column("flags").text().str.contains(r"\bU[FO]\b").to_numpy(bool)  # no connection, or overflow
        yield table.with_columns({"upstream_host": table.column("upstream_host").text().mask(unsent, "")})


def read_traefik(request: ReadRequest) -> Iterator[Table]:
    """Unlike nginx, Traefik stamps a line with the request's start."""
    roles = {"arrival": "time_local", "response": "duration", "server": "server"}
    for table in matching(request, TRAEFIK, list(roles.values()), LIKE_A_REQUEST):
        yield replace(table, roles=roles, units={"duration": "ms"})
