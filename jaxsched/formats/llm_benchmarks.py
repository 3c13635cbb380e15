"""What load generators for language models and vLLM's tracing write, as records with a key for each role of a trace.

Numbers come and go as text, so that moments keep every digit.
"""

from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from jaxsched.errors import InputError

Record = dict[str, Any]

NANOSECONDS, PER_SECOND = 10**9, {"s": 1, "sec": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def _request(arrival: Decimal, ttft: Decimal | None, end: Decimal | None, inputs: Any, outputs: Any) -> Record:
    """Times are in seconds. A request without token counts is one that failed, and the reader counts it as skipped."""
    if any(time is not None and not time.is_finite() for time in (arrival, ttft, end)):
        raise ValueError("a time is not a finite number")
    first_token = None if ttft is None or end is None else min(arrival + ttft, end)  # each was rounded apart
    times = {"arrival": arrival, "first_token": first_token, "end": end}
    counts = {"input_tokens": inputs, "output_tokens": outputs}
    return {role: None if time is None else f"{time:.9f}" for role, time in times.items()} | counts


def _vllm_bench(result: Record) -> Iterator[Record]:
    """`vllm bench serve --save-detailed` has a list for each field, and the gaps between a request's tokens."""
    if "start_times" not in result:
        raise InputError("this result has no start_times of single requests; run a recent vLLM with --save-detailed")
    columns = [result[name] for name in ("start_times", "ttfts", "itls", "input_lens", "output_lens")]
    errors = result.get("errors") or [""] * len(columns[0])
    for start, ttft, gaps, inputs, outputs, error in zip(*columns, errors, strict=True):
        arrival, first = Decimal(start), Decimal(ttft)
        end = arrival + first + sum(map(Decimal, gaps))
        yield _request(arrival, first, end, inputs, None if error or not first else outputs)


def _aiperf(record: Record) -> Record:
    """A line of profile_export.jsonl. The phase is kept, for --where."""
    about, metrics = record["metadata"], {} if record.get("error") else record["metrics"]
    arrival, end = (Decimal(about[f"request_{edge}_ns"]) / NANOSECONDS for edge in ("start", "end"))
    first = metrics.get("time_to_first_token")
    ttft = Decimal(first["value"]) / PER_SECOND[first["unit"]] if first else None
    counts = (metrics.get(f"{side}_sequence_length", {}).get("value") for side in ("input", "output"))
    return record | _request(arrival, ttft, end, *counts)


def _guidellm(report: Record) -> Iterator[Record]:
    """benchmarks.json has a run for each rate, one after another. Requests that a run cut off were still load."""
    for number, benchmark in enumerate(report["benchmarks"], 1):
        requests = benchmark["requests"]
        made = benchmark.get("metrics", {}).get("request_totals", {}).get("successful")
        if made is not None and len(requests["successful"]) < int(made):
            raise InputError(
                f"benchmark {number} kept {len(requests['successful'])} of its {made} requests, which is not its load; "
                "run GuideLLM without sampling its requests"
            )
        for status in ("successful", "incomplete", "errored"):
            for request in requests.get(status) or ():
                if (start := request.get("request_start_time") or request.get("start_time")) is None:
                    continue  # it was never sent
                ttft, end = (
                    request.get("time_to_first_token_ms"),
                    request.get("request_end_time") or request["end_time"],
                )
                times = (ttft and Decimal(ttft) / 1000, Decimal(end)) if status == "successful" else (None, None)
                counts = request.get("prompt_tokens"), None if status == "errored" else request.get("output_tokens")
                yield {"benchmark": number} | _request(Decimal(start), times[0], times[1], *counts)


def _vllm_span(span: Record) -> Record:
    """As OpenTelemetry's collector or Jaeger exports it. It is a request even where a proxy's span encloses it."""
    if "startTimeUnixNano" in span:
        arrival, end = (Decimal(span[f"{edge}TimeUnixNano"]) / NANOSECONDS for edge in ("start", "end"))
    else:
        arrival = Decimal(span["startTime"]) / PER_SECOND["us"]
        end = arrival + Decimal(span["duration"]) / PER_SECOND["us"]
    counts = (span.get(f"gen_ai.usage.{side}_tokens") for side in ("prompt", "completion"))
    parents = dict.fromkeys(span.keys() & {"parentSpanId", "parentSpanID"})
    return span | parents | _request(arrival, Decimal(span["gen_ai.latency.time_to_first_token"]), end, *counts)


def is_benchmark(document: Any) -> bool:
    """Whether this is the whole result of `vllm bench serve` or of GuideLLM."""
    match document:
        case {"ttfts": list(), "input_lens": list()} | {"mean_ttft_ms": _, "total_input_tokens": _}:
            return True
        case {"benchmarks": [{"requests": dict()}, *_]}:
            return True
    return False


def with_requests(path: Path, records: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """The numbered records of a JSON file, with those of these programs turned into requests."""
    runs = 0
    for number, record in records:
        try:
            if is_benchmark(record):
                if (runs := runs + 1) > 1:
                    raise InputError("this is a second result, whose clock may be another; keep one in a file")
                yield from enumerate((_guidellm if "benchmarks" in record else _vllm_bench)(record), 1)
                continue
            match record:
                case {"metadata": {"request_start_ns": _}, "metrics": dict()}:
                    record = _aiperf(record)
                case {"gen_ai.latency.time_to_first_token": _, "startTimeUnixNano": _} | {
                    "gen_ai.latency.time_to_first_token": _,
                    "spanID": _,
                }:
                    record = _vllm_span(record)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{path}, row {number}: a benchmark's record is not whole ({error!r})") from error
        yield number, record
