"""llm-d's benchmark of routers: four replicas of Llama-3.1-70B, 83 long shared prefixes, and nine rising rates."""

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
BLOCK = 8  # tokens; it divides the prompt's parts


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


def requests(stages: pd.DataFrame) -> js.Trace:
    rng, setting = np.random.default_rng(0), stages.iloc[0]
    loads = [WARM_UP, *zip(stages["rate"], stages["duration_s"], strict=True)]
    arrival = [STAGE_SECONDS * i + np.sort(rng.uniform(0, span, rate * span)) for i, (rate, span) in enumerate(loads)]
    order = rng.permutation(setting["prefixes"] * setting["prompts_per_prefix"])
    prompts = np.concatenate([np.resize(order, len(stage)) for stage in arrival]).tolist()
    shared_blocks, own_blocks = (setting[f"{part}_tokens"] // BLOCK for part in ("prefix", "question"))
    hashes = [[prompt % setting["prefixes"]] * shared_blocks + [prompt] * own_blocks for prompt in prompts]
    sizes = np.full((len(prompts), 2), [BLOCK * (shared_blocks + own_blocks), setting["output_tokens"]])
    return js.Trace.of_tokens(np.concatenate(arrival), *sizes.T, hash_ids=hashes, block_tokens=BLOCK)


def replayed(constants: Mapping[str, float]) -> pd.DataFrame:
    """Each stage's output tokens a second and mean time to the first token, beside the measured ones."""
    table = shared("data/llm/measured/routers.csv")
    stages, setting = table[table["router"] == "precise"], table.iloc[0]
    keys = {"model": setting["model"], "gpu": setting["gpu"], "tensor_parallel": setting["tp"]}
    # Its vLLM, of 2025, did not yet schedule ahead.
    group = js.Group(
        setting["replicas"], discipline="llm", kv_tokens=setting["kv_tokens"], async_scheduling=False, **keys
    )
    assert group.deployment
    fleet = js.Fleet([replace(group, step=group.deployment.step(constants)._asdict())])
    jobs = js.compare(list(ROUTERS.values()), requests(stages), fleet, records=True, random_ties=True).table("jobs")
    jobs = jobs.assign(stage=(jobs["arrival"] + 1) // STAGE_SECONDS, end=jobs["arrival"] + jobs["response"])
    rows, by_router = [], table.set_index(["router", "rate"])
    for (router, stage), some in jobs[jobs["stage"] > 0].groupby(["policy", "stage"]):
        rate = stages["rate"].iloc[int(stage) - 1]
        real = by_router.loc["precise" if router == "prefix-affinity" else router, rate]
        throughput = some["output_tokens"].sum() / (some["end"].max() - some["arrival"].min())
        row = {"router": router, "rate": rate, "output_tok_s": real["output_tok_s"], "our_output_tok_s": throughput}
        row |= {"error": throughput / real["output_tok_s"] - 1}
        rows.append(row | {"ttft_s": real["ttft_mean_s"], "our_ttft_s": some["ttft"].mean()})
    return pd.DataFrame(rows).round(3)
