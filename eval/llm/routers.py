"""llm-d's benchmark of routers: four replicas of Llama-3.1-70B, 83 long shared prefixes, and nine rising rates."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array

import jaxsched as js
from eval.llm.measurements import shared
from jaxsched.dispatch.policies.policy import Observation

WARM_UP = 9, 30  # requests a second, and seconds
STAGE_SECONDS = 2000  # a stage begins when the last has drained
BLOCK = 16  # tokens that one hash stands for
# The load generator, inference-perf, sends random tokens as text. Llama 3's tokenizer reads this many more from it.
LONGER = 1.043
SEEDS = 8  # the order and the times of the requests were random, and are not published


def _scores(prefix_weight: float, memory: None, seen: Any, key: Array) -> tuple[None, Array]:
    """llm-d's scorers, each from 0 to 1: the prompt's share that is cached, the free cache, and the shortest queue."""
    waiting = seen.unfinished - seen.running
    queue = (waiting.max() - waiting) / jnp.maximum(waiting.max() - waiting.min(), 1)
    score = prefix_weight * seen.cached_tokens / seen.input_tokens + 1 - seen.kv_used / seen.kv_tokens + queue
    return None, Observation.lowest(seen, -score)


# Its fourth router, `default`, guesses what is cached from its own past choices, which no policy here is shown.
ROUTERS: dict[str, Any] = {
    "precise": js.Policy(_scores, params=2.0, name="precise", tracks_jobs=True),
    "load": js.Policy(_scores, params=0.0, name="load", tracks_jobs=True),
    "random": "random",
    "prefix-affinity": "prefix-affinity",  # ours, beside the measurements of `precise`
}


def requests(stages: pd.DataFrame, seed: int) -> js.Trace:
    rng, setting = np.random.default_rng(seed), stages.iloc[0]
    loads = [WARM_UP, *zip(stages["rate"], stages["duration_s"], strict=True)]
    arrival = [STAGE_SECONDS * i + np.sort(rng.uniform(0, span, rate * span)) for i, (rate, span) in enumerate(loads)]
    order = rng.permutation(setting["prefixes"] * setting["prompts_per_prefix"])
    prompts = np.concatenate([np.resize(order, len(stage)) for stage in arrival]).tolist()
    shared_blocks, own_blocks = (round(LONGER * setting[f"{part}_tokens"] / BLOCK) for part in ("prefix", "question"))
    hashes = [[prompt % setting["prefixes"]] * shared_blocks + [prompt] * own_blocks for prompt in prompts]
    sizes = np.full((len(prompts), 2), [BLOCK * (shared_blocks + own_blocks), setting["output_tokens"]])
    return js.Trace.of_tokens(np.concatenate(arrival), *sizes.T, hash_ids=hashes, block_tokens=BLOCK)


def _stages(trace: js.Trace, fleet: js.Fleet, seed: int) -> pd.DataFrame:
    """As inference-perf counts it, a stage lasts from its first request's start to its last one's end."""
    with warnings.catch_warnings(action="ignore", category=js.InputWarning):  # the last stages overload the fleet
        jobs = js.compare(list(ROUTERS.values()), trace, fleet, records=True, random_ties=True, seed=seed).table("jobs")
    jobs = jobs.assign(stage=(jobs["arrival"] + 1) // STAGE_SECONDS, end=jobs["arrival"] + jobs["response"])
    stages = jobs[jobs["stage"] > 0].rename(columns={"policy": "router"}).groupby(["router", "stage"])
    throughput = stages["output_tokens"].sum() / (stages["end"].max() - stages["arrival"].min())
    return pd.DataFrame({"our_output_tok_s": throughput, "our_ttft_s": stages["ttft"].mean()}).reset_index()


def replayed(constants: Mapping[str, float]) -> pd.DataFrame:
    """Each stage's output tokens a second and mean time to the first token, as means over the seeds."""
    table = shared("data/llm/measured/routers.csv")
    stages, setting = table[table["router"] == "precise"], table.iloc[0]
    keys = {"model": setting["model"], "gpu": setting["gpu"], "tensor_parallel": setting["tp"]}
    # Its vLLM, of 2025, did not yet schedule ahead.
    group = js.Group(
        setting["replicas"], discipline="llm", kv_tokens=setting["kv_tokens"], async_scheduling=False, **keys
    )
    assert group.deployment
    fleet = js.Fleet([replace(group, step=group.deployment.step(constants)._asdict())])
    runs = pd.concat(_stages(requests(stages, seed), fleet, seed) for seed in range(SEEDS)).groupby(["router", "stage"])
    ours = runs.mean().assign(spread=runs["our_output_tok_s"].std() / runs["our_output_tok_s"].mean()).reset_index()
    ours["rate"] = stages["rate"].to_numpy()[ours.pop("stage").astype(int) - 1]
    labels = zip(ours["router"].replace("prefix-affinity", "precise"), ours["rate"], strict=True)
    real = table.set_index(["router", "rate"]).loc[list(labels)].reset_index()
    ours = ours.assign(output_tok_s=real["output_tok_s"], ttft_s=real["ttft_mean_s"])
    return ours.assign(error=ours["our_output_tok_s"] / ours["output_tok_s"] - 1).round(3)
