"""Tables that particular programs write, which are known by their column names in any format."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from jaxsched.formats.tables import Table, name_key


class Layout(NamedTuple):
    roles: Mapping[str, str]  # the column for each role of a trace
    units: Mapping[str, str] = {}  # of columns that hold bare numbers
    optional: tuple[str, ...] = ("server",)  # A table has the layout if it has the columns of the other roles.
    marks: tuple[str, ...] = ()  # other columns that it must have


SLURM_UNITS = {"TimelimitRaw": "min"}
LAYOUTS = {
    "Slurm": Layout({"arrival": "Submit", "length": "Elapsed"}, SLURM_UNITS),
    "Slurm, in seconds": Layout({"arrival": "Submit", "length": "ElapsedRaw"}, SLURM_UNITS),
    "Slurm, with no length": Layout({"arrival": "Submit"}, SLURM_UNITS, marks=("Start", "End")),
    "Slurm, with no Submit": Layout({"length": "Elapsed"}, SLURM_UNITS, marks=("JobID",)),
    "Envoy": Layout(
        {"arrival": "start_time", "response": "duration", "server": "upstream_host"}, {"duration": "ms"}, optional=()
    ),
    "Traefik": Layout({"arrival": "StartUTC", "response": "Duration", "server": "ServiceAddr"}, {"Duration": "ns"}),
    "nginx": Layout({"end": "msec", "response": "request_time", "server": "upstream_addr"}),
    "nginx, in seconds": Layout({"end": "time_local", "response": "request_time", "server": "upstream_addr"}),
    "nginx, in ISO 8601": Layout({"end": "time_iso8601", "response": "request_time", "server": "upstream_addr"}),
    "vLLM's spans": Layout({"arrival": "arrival"}, marks=("gen_ai.latency.time_to_first_token",)),
    "Jaeger": Layout(
        {"arrival": "startTime", "response": "duration"}, {"startTime": "us", "duration": "us"}, marks=("spanID",)
    ),
    "OTLP": Layout({"start": "startTimeUnixNano", "end": "endTimeUnixNano", "response": "durationNano"}),
}
POOL_COLUMNS = ("backend", "upstream_cluster", "ServiceName")  # as HAProxy, Envoy and Traefik name a pool of servers
STATUS_COLUMNS = ("status", "response_code", "DownstreamStatus")  # as most logs, Envoy and Traefik name HTTP's
LAYOUT_COLUMNS = {name for layout in LAYOUTS.values() for name in (*layout.roles.values(), *layout.marks)}
LAYOUT_COLUMNS |= set(POOL_COLUMNS)


def with_layout(table: Table) -> Table:
    """The table with the roles and units of the first layout that it has, unless its format gave it roles."""
    names = set(map(name_key, table.names))
    for layout in () if table.roles else LAYOUTS.values():
        needed = [name for role, name in layout.roles.items() if role not in layout.optional]
        if names.issuperset(map(name_key, [*needed, *layout.marks])):
            return replace(table, roles=layout.roles, units=layout.units)
    return table
