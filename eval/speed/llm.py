"""The llm discipline's speed and memory, beside a plain step-by-step loop. JAXSCHED_SHARED names the public traces."""

import os
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jaxsched
from eval.measuring import Rows, command, fastest, run_parts, seconds
from eval.peers.llm import mean_ttft_step_by_step

STEP = {"base": 0.0156, "prefill_token": 9.5e-5, "sequence": 4e-6, "kv_token": 2e-7}
GROUP: dict[str, Any] = {"count": 8, "discipline": "llm", "slots": 128, "batch_tokens": 2048, "kv_tokens": 41_408}
PEER_LIKE: dict[str, Any] = {"async_scheduling": False}  # the plain loop does not schedule ahead
AZURE = "AzureLLMInferenceTrace_code.csv", ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
MOONCAKE = "synthetic_trace.jsonl", ("timestamp", "input_length", "output_length")
ROUTERS = "round-robin", "least-request", "least-kv", "prefix-affinity"


def located(name: str, columns: tuple[str, ...]) -> tuple[Path, dict[str, str]]:
    path = Path(os.environ["JAXSCHED_SHARED"]).resolve() / "data/traces" / name
    return path, dict(zip(("arrival", "input_tokens", "output_tokens"), columns, strict=True))


def mean_ttft(router: str, source: jaxsched.Workload | jaxsched.Trace, group: jaxsched.Group, streams: int) -> float:
    return jaxsched.compare(router, source, jaxsched.Fleet([group]), streams=streams).rows[0]["mean_ttft"]


def simulation() -> Rows:
    """Each case beside the plain loop on one stream of it. The first run, which compiles, is timed apart."""
    group = jaxsched.Group(**GROUP | PEER_LIKE, step=STEP)
    large = replace(group, kv_tokens=400_000)
    like_azure = jaxsched.Workload(rate=2.57, jobs=8819, deadline=None, input_tokens=2048, output_tokens=28)
    chat = jaxsched.Workload(rate=30, jobs=8000, deadline=None, input_tokens=1000, output_tokens=200)
    cases: dict[str, Any] = {
        "the Azure code trace": ("round-robin", jaxsched.read_trace(*located(*AZURE)), group, 1),
        "the Mooncake trace, cached": ("prefix-affinity", jaxsched.read_trace(*located(*MOONCAKE)), large, 1),
        "256 streams with Azure's means": ("round-robin", like_azure, group, 256),
        "256 streams of 30 chats a second": ("round-robin", chat, group, 256),
    }
    rows = []
    for case, (router, source, replicas, streams) in cases.items():
        trace = source if isinstance(source, jaxsched.Trace) else source.trace()
        works = {"ours": partial(mean_ttft, router, source, replicas, streams)}
        if router == "round-robin":
            works["plain"] = partial(mean_ttft_step_by_step, trace, replicas)
        first, best = seconds(works["ours"]), fastest(works, rounds=2)
        row = {"case": case, "first_run_s": first, "seconds": best["ours"]}
        row |= {"times_real_time": streams * trace.arrival[-1] / best["ours"]}
        if "plain" in works:
            row |= {"times_plain_loop": streams * best["plain"] / best["ours"]}
            row |= {"mean_ttft": mean_ttft(router, trace, replicas, 1), "plain_mean_ttft": works["plain"]()}
        rows.append(row)
    return rows


def commands() -> Rows:
    """Whole commands on the Azure code trace and the manual's first, with nothing compiled and then again."""
    path, columns = located(*AZURE)
    step = ", ".join(f"{name} = {value}" for name, value in STEP.items())
    flags = [f"--column={role}={name}" for role, name in columns.items()] + [f"--policy={name}" for name in ROUTERS]
    cases = {
        "compare, four routers": ("compare",),
        "size, two SLOs and four routers": ("size", "--slo=ttft.p99=2", "--slo=tpot.p99=0.25"),
    }
    deploy = "size --model llama-3.1-70b --gpu h100=2.5,h200=3.2 --rate 50 --input-tokens 1000 --output-tokens 200"
    rows = []
    for case, (name, *slos) in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            fleet = Path(folder) / "llm.toml"
            keys = "".join(f"{key} = {value!r}\n" for key, value in GROUP.items())
            fleet.write_text(f"[[group]]\n{keys}step = {{ {step} }}\n")
            run = partial(command, name, path, "--fleet", fleet, *flags, *slos, cache=Path(folder) / "cache")
            (cold, cold_memory), (warm, memory) = run(), run()
        rows.append({"case": case, "cold_s": cold, "warm_s": warm, "peak_gb": max(memory, cold_memory)})
    with tempfile.TemporaryDirectory() as folder:
        run = partial(command, *deploy.split(), "--slo=ttft.p99=2", "--slo=tpot.p99=50ms", cache=Path(folder))
        (cold, cold_memory), (warm, memory) = run(), run()
    return [*rows, {"case": "size --model", "cold_s": cold, "warm_s": warm, "peak_gb": max(memory, cold_memory)}]


if __name__ == "__main__":
    run_parts("llm", {part.__name__: part for part in (simulation, commands)}, __doc__)
