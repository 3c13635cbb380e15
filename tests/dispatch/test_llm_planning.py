"""Closed loops, tables of token counts, autoscaling replicas, and `size --model`."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsched as js
from jaxsched.api.deployment_search import fewest
from jaxsched.report.deployments import serve_command

STEP = {"base": 0.01, "prefill_token": 1e-4, "sequence": 0, "kv_token": 0}
REPLICAS = js.Group(8, slots=256, discipline="llm", kv_tokens=20_000, step=STEP)
DEPLOY = "size", "--model", "qwen3-8b", "--gpu", "l4=0.4,h100=2.5", "--rate", "30", "--input-tokens", "800"
DEPLOY += (
    "--output-tokens",
    "100",
    "--jobs",
    "1500",
    "--streams",
    "1",
    "--slo",
    "ttft.p90=0.3",
    "--slo",
    "tpot.p90=25ms",
)


@given(answer=st.integers(1, 300), first=st.integers(1, 300), most=st.integers(0, 200))
def test_the_search_finds_the_least_number_that_passes(answer, first, most):
    assert fewest(lambda count: count >= answer, first, most) == (answer if answer <= most else None)


def test_a_closed_loop_on_one_machine_keeps_every_client_waiting():
    workload = js.Workload(jobs=400, concurrency=5, mean_length=2, length_cv=0, deadline=None)
    jobs = js.compare("round-robin", workload, js.Fleet.of(1), streams=1, records=True).table("jobs")
    assert jobs["response"].tolist() == [2, 4, 6, 8] + [10] * 396
    assert jobs["arrival"].tolist() == [0] * 5 + list(range(2, 792, 2))


def test_a_row_has_tokens_a_second_and_their_cost(cli, tmp_path):
    """Two requests at a time take 0.01 + 0.1 s for their prompts, and 0.01 s for each of 19 more tokens."""
    js.write_fleet(js.Fleet([replace(REPLICAS, count=1, price=3.6)]), tmp_path / "llm.toml")
    (tmp_path / "tokens.csv").write_text("prompt,answer\n500,20\n,3\n")
    flags = "--concurrency", "2", "--jobs", "100", "--streams", "1", "--policy", "round-robin", "--json"
    ran = cli("compare", tmp_path / "tokens.csv", "--fleet", tmp_path / "llm.toml", *flags)
    assert ran.results[0]["output_tokens_per_second"] == pytest.approx(40 / 0.3, rel=1e-4)
    assert ran.results[0]["cost_per_million_tokens"] == pytest.approx(1000 * 0.3 / 40, rel=1e-4)
    assert "1 that lack a count" in ran.err


def test_requests_are_drawn_from_the_rows_of_a_table():
    trace = js.Workload.of_tokens([900, 1800, 300], [40, 60, 200], rate=2, jobs=3000).trace()
    pairs, counts = np.unique(np.c_[trace.input_tokens, trace.output_tokens], axis=0, return_counts=True)
    assert pairs.tolist() == [[300, 200], [900, 40], [1800, 60]]
    assert counts == pytest.approx([1000] * 3, rel=0.1)
    assert trace.arrival[-1] == pytest.approx(1500, rel=0.06)


@pytest.mark.slow
def test_the_autoscaler_follows_what_is_full():
    """The cache fills with under 4% of the slots in use."""
    workload = js.Workload(rate=6, jobs=12_000, input_tokens=2000, output_tokens=200, tokens_cv=0.1)

    def scaled(**keys):
        fleet = js.Fleet([REPLICAS], autoscale=js.Autoscale(**keys))
        (row,) = js.compare("least-request", workload, fleet, streams=1, breakdown=False).rows
        return row["machine_hours"] * 3600 / 2000, row["p99_ttft"]

    replicas, ttft = scaled(target=0.6)
    assert 4 <= replicas < 6.5
    assert ttft < 0.7
    assert scaled(target=0.97)[1] < 10
    assert scaled(target=0.3, metric="cache")[0] > scaled(target=0.6, metric="cache")[0] > 3
    assert scaled(target=0.6, metric="busy")[0] == pytest.approx(8, rel=0.02)  # a replica that decodes is never idle
    assert 3 < scaled(target=0.2, metric="waiting")[0] < 8
    assert scaled(target=5, metric="waiting")[0] < scaled(target=0.2, metric="waiting")[0]


@pytest.mark.optimised
@pytest.mark.slow
def test_size_finds_the_cheapest_deployment_and_writes_its_fleet(cli, tmp_path):
    ran = cli(*DEPLOY, "--out", tmp_path / "out", "--json")
    rows, fleet = ran.results, js.read_fleet(tmp_path / "out/sized-fleet.toml")
    assert {(row["gpu"], row["layout"]) for row in rows} == {
        (g, k) for g in ("l4", "h100") for k in ("colocated", "split")
    }
    assert fleet.price == rows[0]["price"] == min(row["price"] for row in rows if row["price"])
    fewest_needed, most_needed = json.loads(ran.out)["replica_range"]
    assert fewest_needed <= fleet.machines <= most_needed

    # The plain search, which tries every size, agrees on each kind that the quick one found.
    workload = js.Workload(rate=30, jobs=1500, input_tokens=800, output_tokens=100, mix={"": 1})
    for row in (row for row in rows if row["price"] and row["layout"] == "colocated"):
        keys = {"model": "qwen3-8b", "gpu": row["gpu"], "tensor_parallel": row["tensor_parallel"]}
        like = js.Fleet([js.Group(1, discipline="llm", **keys)])
        sized = js.size("ttft.p90=0.3,tpot.p90=25ms", "least-request", workload, like, streams=1)
        assert sized.rows[0]["machines"] == row["replicas"]
    assert f"--tensor-parallel-size {rows[0]['tensor_parallel']} " in Path(tmp_path, "out/vllm-serve.sh").read_text()
    assert Path(tmp_path, "out/cost-latency.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.optimised
@pytest.mark.slow
def test_spares_are_in_every_cost_and_a_split_answer_names_the_plain_one(tmp_path):
    workload = js.Workload(rate=30, jobs=1500, input_tokens=4000, output_tokens=100, tokens_cv=0.1)
    found = js.deploy("tpot.p90=12ms", "qwen3-8b", {"h100": 2.5}, workload, spare=1, streams=1)
    for row in (row for row in found.rows if row["price"]):
        millions_an_hour = row["output_tokens_per_second"] * 3600 / 1e6
        assert row["cost_per_million_tokens"] == pytest.approx(row["price"] / millions_an_hour, rel=1e-3)
    assert found.rows[0] in found._curves()  # so the picture's star is on its line
    plain = next(row for row in found.rows if row["layout"] == "colocated")
    assert found.fleet.is_split
    assert "p99 ttft" in repr(found)  # which no SLO holds down
    assert f"Without splitting, the cheapest is {plain['replicas']} replicas of" in repr(found)


@pytest.mark.optimised
@pytest.mark.slow
def test_requests_beyond_the_models_context_count_against_the_slo_and_are_named():
    workload = js.Workload.of_tokens([500] * 49 + [50_000], [50] * 50, rate=5, jobs=1500)
    loose, strict = (js.deploy(f"ttft.{p}=2", "qwen3-8b", {"h100": 2.5}, workload, streams=1) for p in ("p90", "p99"))
    assert (loose.fleet.machines, strict.fleet) == (1, None)
    assert "context of 40,960 tokens is too short" in repr(strict)


@pytest.mark.parametrize(("slo", "advice"), [("ttft.p99=2", "No GPU would"), ("ttft.p90=1ms", "Try a faster GPU")])
def test_a_faster_gpu_is_not_advised_where_the_context_is_too_short(slo, advice):
    workload = js.Workload(rate=5, jobs=1500, input_tokens=1000, output_tokens=200)  # 2% are over 4,096 tokens
    assert advice in repr(js.deploy(slo, "llama-2-7b", {"h100": 2.5}, workload, streams=1))


@pytest.mark.parametrize(
    ("model", "precision", "checkpoint", "said"),
    [
        ("Qwen/Qwen3-8B", None, "Qwen/Qwen3-8B", "# Each of 1 replica of 1 x h100.\n"),
        ("Qwen/Qwen3-8B", "fp8", "Qwen/Qwen3-8B", "--quantization fp8"),
        ("Qwen/Qwen3-8B", "int4", '"$MODEL"', "a checkpoint in int4"),
        ("openai/gpt-oss-20b", "fp8", '"$MODEL"', "a checkpoint in fp8"),
        ("qwen3-8b", "fp8", '"$MODEL"', "a checkpoint in bf16"),
    ],
)
def test_the_command_serves_the_weights_that_were_simulated(model, precision, checkpoint, said):
    command = serve_command(js.Group(1, discipline="llm", model=model, gpu="h100", precision=precision), model)
    assert f"\nvllm serve {checkpoint} " in command
    assert said in command


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("--model", "deepseek-v3", "--gpu", "l4=1"), "on l4, the model does not fit"),
        (("--gpu", "h100"), "NAME=PRICE"),
        (("--gpu", "h1000=2"), "unknown"),
        (("--precision", "fp7"), "precision must be one of"),
        (("--fleet", "4"), "describes a fleet"),
    ],
)
def test_a_deployment_that_cannot_be_searched_is_refused(change, message, cli):
    assert message in cli(*DEPLOY, *change).refusal


@pytest.mark.slow
def test_one_summary_scales_the_model_to_a_slower_server(cli, tmp_path):
    predicted = js.Group(1, discipline="llm", model="qwen3-8b", gpu="h100")
    workload = js.Workload(jobs=160, concurrency=16, input_tokens=1000, output_tokens=100, tokens_cv=0.05)
    (real,) = js.compare("round-robin", workload, js.Fleet([replace(predicted, speed=0.7)]), streams=4, seed=5).rows
    result = {"completed": 160, "total_input_tokens": 160_000, "total_output_tokens": 16_000, "request_rate": "inf"}
    result |= {
        "max_concurrency": 16,
        "mean_ttft_ms": 1000 * real["mean_ttft"],
        "mean_tpot_ms": 1000 * real["mean_tpot"],
    }
    (tmp_path / "result.json").write_text(json.dumps(result))
    js.write_fleet(js.Fleet([predicted]), tmp_path / "in.toml")
    cli("calibrate", tmp_path / "result.json", "--fleet", tmp_path / "in.toml", "--out", tmp_path / "out.toml")
    (scaled,) = js.read_fleet(tmp_path / "out.toml").groups
    assert scaled.speed == pytest.approx(0.7, rel=0.02)
    assert replace(scaled, speed=1) == predicted
