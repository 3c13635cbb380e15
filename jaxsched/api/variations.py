"""Changing a workload or a fleet by the names of `compare`'s flags."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np

from jaxsched.dispatch.model.checks import MAX_SECONDS, check_number
from jaxsched.dispatch.model.fleet import Fleet, Group, type_key
from jaxsched.dispatch.model.operations import Autoscale, Outage
from jaxsched.dispatch.model.schema import keys_of
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.trace import Trace
from jaxsched.errors import InputError
from jaxsched.formats.fleets import TABLES, read_fleet

OWN_NAMES = tuple(name for name, key in keys_of(Fleet).items() if not key.table and key.default != {})
# A group's count is set by `machines`, and `speed` is the flag that shortens the jobs.
GROUP_NAMES = tuple(name for name in keys_of(Group) if name not in ("count", "type", "speed"))


def fleet_names(source: Workload | Trace) -> tuple[str, ...]:
    """What `changed_fleet` can change for these jobs. A key of a fleet file's table is `TABLE.KEY`."""
    keys = (f"{table}.{name}" for table, kind in ({"outage": Outage} | TABLES).items() for name in keys_of(kind))
    return (
        "fleet",
        "machines",
        *OWN_NAMES,
        *GROUP_NAMES,
        *keys,
        *(f"priority.{name}" for name in source.types if name),
    )


def source_names(source: Workload | Trace) -> tuple[str, ...]:
    """What `changed_source` can change in this source of jobs."""
    if isinstance(source, Trace):
        return ("deadline", "speed", "load_scale")
    return (*(field.name for field in fields(source) if field.name != "generator"), "io_share", "speed", "load_scale")


def changed_source(source: Workload | Trace, values: Mapping[str, Any]) -> Workload | Trace:
    """Apply to the jobs the `values` that `source_names` lists. `speed` and `load_scale` apply last."""
    speed, load_scale = values.get("speed", 1.0), values.get("load_scale", 1.0)
    check_number("speed", speed, 1e-12, 1e18)
    check_number("load_scale", load_scale, 1e-6, 1e6)
    if source.has_tokens and speed != 1:
        raise InputError("speed divides lengths, and tokens have none; set speed in the fleet file")
    if isinstance(source, Trace):
        if "deadline" in values:
            if (deadline := values["deadline"]) is not None:
                check_number("deadline", deadline, 0, MAX_SECONDS)
            source = replace(source, deadline=None if deadline is None else np.full(source.jobs, deadline, np.float32))
        if speed != 1:
            check_number("the longest length, in seconds at that speed,", source.length.max() / speed, 0, MAX_SECONDS)
            source = replace(source, length=source.length / speed)
            if source.graphs:
                graphs = source.graphs.faster(speed)
                source = replace(source, graphs=graphs, length=graphs.critical_path[source.graph])
    else:
        changes = {field.name: values[field.name] for field in fields(source) if field.name in values}
        if "io_share" in values:
            check_number("io_share", values["io_share"], 0, 1)
            changes["mix"] = {"io": values["io_share"], "compute": 1 - values["io_share"]}
        source = replace(source, **changes)
        if (
            source.graphs
            and not source.graphs.is_shape
            and (drawn := changes.keys() & {"lengths", "mean_length", "length_cv"})
        ):
            raise InputError(f"{min(drawn)} is for shapes, and these graphs have their own lengths; vary speed")
        source = replace(
            source, mean_length=source.mean_length / speed, graphs=source.graphs and source.graphs.faster(speed)
        )
    return source if load_scale == 1 else source.scaled(load_scale)


def _changed_tables(fleet: Fleet, values: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of the fleet that names of the form `TABLE.KEY` change."""

    def of(table: str) -> dict[str, Any]:
        return {name.partition(".")[2]: value for name, value in values.items() if name.startswith(f"{table}.")}

    changes: dict[str, Any] = {}
    if keys := of("outage"):
        if not fleet.outages and "start" not in keys:
            raise InputError("the fleet has no [[outage]] to change; add one, or vary outage.start too")
        changes["outages"] = [replace(outage, **keys) for outage in fleet.outages] or [Outage(**keys)]
    for table, kind in TABLES.items():
        given, keys = getattr(fleet, table), of(table)
        if kind is Autoscale and keys.get("target", 1) is None and not keys.get("schedule", given and given.schedule):
            changes[table] = None
        elif keys:
            changes[table] = replace(given, **keys) if given else kind(**keys)
    if keys := of("priority"):
        kept = {name: rank for name, rank in fleet.priority.items() if type_key(name) not in map(type_key, keys)}
        changes["priority"] = kept | keys
    return changes


def changed_fleet(fleet: Fleet, values: Mapping[str, Any]) -> Fleet:
    """Apply to the fleet the `values` that `fleet_names` lists. `fleet` applies first.

    A group's key changes every group, and an outage's every outage.
    """
    if "fleet" in values:
        fleet = values["fleet"] if isinstance(values["fleet"], Fleet) else read_fleet(str(values["fleet"]))
    groups = [
        replace(group, **{name: values[name] for name in GROUP_NAMES if name in values}) for group in fleet.groups
    ]
    fleet = replace(fleet, groups=groups)
    fleet = fleet.resized(values["machines"]) if "machines" in values else fleet
    return replace(
        fleet, **{name: values[name] for name in OWN_NAMES if name in values}, **_changed_tables(fleet, values)
    )
