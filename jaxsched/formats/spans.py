"""Distributed traces as Jaeger and OpenTelemetry export them in JSON, with a row for each span."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from jaxsched.formats.tables import Table

SERVER_KEYS = ("k8s.pod.name", "service.instance.id", "host.name", "hostname")
SPAN_COLUMNS = ("traceID", "spanID", "parentSpanID")


def _attributes(pairs: list[dict[str, Any]] | None) -> dict[str, Any]:
    """OpenTelemetry wraps each value in an object that names its type, and Jaeger does not."""
    values = {pair["key"]: pair.get("value") for pair in pairs or ()}
    return {
        key: next(iter(value.values()), None) if isinstance(value, dict) else value for key, value in values.items()
    }


def _row(span: dict[str, Any], resource: dict[str, Any], attributes: dict[str, Any]) -> dict[str, Any]:
    server = next((resource[key] for key in SERVER_KEYS if key in resource), None)
    fields = {key: value for key, value in span.items() if not isinstance(value, list)}
    return resource | attributes | fields | {"server": server}


def _jaeger(traces: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for trace in traces:
        for span in trace["spans"]:
            process = span.get("process") or trace.get("processes", {}).get(span.get("processID"), {})
            resource = _attributes(process.get("tags")) | {"serviceName": process.get("serviceName")}
            parents = (each["spanID"] for each in span.get("references") or () if each.get("refType") == "CHILD_OF")
            yield {"parentSpanID": next(parents, None)} | _row(span, resource, _attributes(span.get("tags")))


def _opentelemetry(batches: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        resource = _attributes(batch.get("resource", {}).get("attributes"))
        for span in (span for scope in batch.get("scopeSpans", ()) for span in scope.get("spans", ())):
            duration = {"durationNano": int(span["endTimeUnixNano"]) - int(span["startTimeUnixNano"])}
            yield _row(span, resource, _attributes(span.get("attributes"))) | duration


def is_spans(document: Any) -> bool:
    match document:
        case {"resourceSpans": list()} | {"traceID": _, "spans": list()} | {"data": [{"traceID": _, "spans": _}, *_]}:
            return True
    return False


def spans_in(document: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if "resourceSpans" in document:
        return _opentelemetry(document["resourceSpans"])
    return _jaeger(document.get("data") or [document])


def outermost_spans(table: Table) -> Table:
    """Skip each span whose parent is a row too, since the parent's time includes it."""
    if any(table.find(name) not in table.cells for name in SPAN_COLUMNS):
        return table
    trace, span, parent = (table.column(name).text() for name in SPAN_COLUMNS)
    inside = ((trace + parent).isin(trace + span) & (parent != "")).to_numpy(bool)
    return replace(table, unfiltered=None).without(inside, "for spans inside others")
