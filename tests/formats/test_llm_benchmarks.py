"""What load generators and vLLM's tracing write is read without column flags."""

import json

import numpy as np
import pytest

import jaxsched as js
from jaxsched.formats.llm_summary import read_summary

EPOCH = 1_740_988_800
# Each has its start, its seconds to the first token and to the last, and its input and output tokens.
REQUESTS = [(0, 0.05, 0.25, 100, 3), (0.5, 0.125, 1.5, 120, 12), (2.25, 0.06, 0.5, 90, 7)]
FAILED = 1.0, 0, 0, 70, 0


def vllm_bench():
    start, ttft, response, inputs, outputs = zip(*REQUESTS, FAILED, strict=True)
    gaps = [[(whole - first) / (n - 1)] * (n - 1) for first, whole, n in zip(ttft, response, outputs, strict=True)]
    lists = {"input_lens": inputs, "output_lens": outputs, "ttfts": ttft, "itls": gaps, "errors": ["", "", "", "500"]}
    return {"mean_ttft_ms": 78, "total_input_tokens": 310, "start_times": [81234.5 + one for one in start], **lists}


def nanoseconds(seconds):
    return EPOCH * 10**9 + round(seconds * 10**9)


def aiperf():
    def line(start, ttft, response, inputs, outputs):
        values = {"time_to_first_token": (1000 * ttft, "ms"), "input_sequence_length": (inputs, "tokens")}
        values |= {"output_sequence_length": (outputs, "tokens")}
        metrics = {name: {"value": value, "unit": unit} for name, (value, unit) in values.items() if outputs}
        about = {"request_start_ns": nanoseconds(start), "request_end_ns": nanoseconds(start + response)}
        return json.dumps({"metadata": about, "metrics": metrics, "error": None if outputs else {"code": 500}})

    return "\n".join(line(*request) for request in [FAILED, *REQUESTS[::-1]])


def guidellm(made=3):
    def stats(start, ttft, response, inputs, outputs):
        times = {"request_start_time": EPOCH + start, "request_end_time": EPOCH + start + response}
        return times | {"time_to_first_token_ms": 1000 * ttft, "prompt_tokens": inputs, "output_tokens": outputs}

    requests = {"successful": [stats(*one) for one in REQUESTS], "errored": [stats(*FAILED)], "incomplete": []}
    return {"args": {}, "benchmarks": [{"metrics": {"request_totals": {"successful": made}}, "requests": requests}]}


def spans():
    def span(start, ttft, response, inputs, outputs):
        values = {"usage.prompt_tokens": {"intValue": str(inputs)}, "usage.completion_tokens": {"intValue": outputs}}
        values |= {"latency.time_to_first_token": {"doubleValue": ttft}}
        times = {"startTimeUnixNano": str(nanoseconds(start)), "endTimeUnixNano": str(nanoseconds(start + response))}
        return times | {"attributes": [{"key": f"gen_ai.{key}", "value": value} for key, value in values.items()]}

    other = {"name": "load model", "startTimeUnixNano": str(nanoseconds(0)), "endTimeUnixNano": str(nanoseconds(9))}
    return {"resourceSpans": [{"scopeSpans": [{"spans": [other, *(span(*request) for request in REQUESTS)]}]}]}


def jaeger():
    def span(number, start, ttft, response, inputs, outputs):
        values = {
            "usage.prompt_tokens": inputs,
            "usage.completion_tokens": outputs,
            "latency.time_to_first_token": ttft,
        }
        tags = [{"key": f"gen_ai.{key}", "value": value} for key, value in values.items() if outputs]
        times = {"startTime": nanoseconds(start) // 1000, "duration": round(response * 1e6)}
        return {"traceID": f"a{number}", "spans": [{"traceID": f"a{number}", "spanID": "b", "tags": tags} | times]}

    return {"data": [span(number, *request) for number, request in enumerate([*REQUESTS, FAILED])]}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("result.json", json.dumps(vllm_bench())),
        ("indented.json", json.dumps(vllm_bench(), indent=2)),
        ("profile_export.jsonl", aiperf()),
        ("benchmarks.json", json.dumps(guidellm())),
        ("spans.jsonl", json.dumps(spans())),
        ("jaeger.json", json.dumps(jaeger())),
    ],
    ids=lambda value: value[:20],
)
def test_each_request_has_its_tokens_and_times_and_other_rows_are_counted(name, text, read):
    trace = read(text, name)
    found = trace.arrival, trace.measured_ttft, trace.measured_response, trace.input_tokens, trace.output_tokens
    np.testing.assert_allclose(np.transpose(found), REQUESTS, atol=1e-6)
    assert trace.skipped == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"mean_ttft_ms": 78, "total_input_tokens": 310}), "--save-detailed"),
        (json.dumps(vllm_bench() | {"ttfts": [0.1]}), "not whole"),
        (json.dumps(vllm_bench() | {"ttfts": [0.1, float("inf"), 0.1, 0]}), "not a finite number"),
        (json.dumps(vllm_bench()) + "\n" + json.dumps(vllm_bench()), "a second result"),
        (json.dumps(guidellm(made=200)), "kept 3 of its 200 requests"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_not_the_whole_load_is_refused(text, message, read):
    with pytest.raises(js.InputError, match=message):
        read(text, "result.json")


def test_a_summary_is_of_an_open_or_a_closed_loop(tmp_path):
    def summary(**keys):
        totals = {"completed": 50, "num_prompts": 50, "total_input_tokens": 5000, "total_output_tokens": 1000}
        (tmp_path / "a.json").write_text(json.dumps(totals | {"mean_ttft_ms": 80, "mean_tpot_ms": 12} | keys))
        return read_summary(tmp_path / "a.json")[1:]

    assert summary(request_rate=2.0, max_concurrency=None) == (50, 100, 20, 2, None, 0.08, 0.012)
    assert summary(request_rate="inf", max_concurrency=8)[3:5] == (None, 8)
    assert summary(request_rate="inf")[3:5] == (None, 50)
    with pytest.raises(js.InputError, match="only 50 of 60"):
        summary(request_rate=2, num_prompts=60)
    with pytest.raises(js.InputError, match="no time per output token"):
        summary(request_rate=2, mean_tpot_ms=float("inf"))
