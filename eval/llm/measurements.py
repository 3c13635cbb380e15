"""Public measurements of LLM servers, as one table. JAXSCHED_SHARED names the folder that has data/llm/measured."""

import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxsched.dispatch.model.llm.architecture import architecture_of
from jaxsched.dispatch.model.llm.gpus import gpu_of
from jaxsched.dispatch.model.llm.roofline import Deployment
from jaxsched.errors import InputError

NODE_GPUS = 8
SERVER = ["model", "gpu", "precision", "kv_precision", "tp", "dp", "engine"]
POOLS = "", "prefill_"  # what the columns of a run's replicas begin with
BLACKWELL = "b200|b300"
REQUESTS_PER_CLIENT = 10
SHORTEST = 0.8  # InferenceX draws lengths uniformly from this share of the stated ones up to the whole


def shared(name: str) -> pd.DataFrame:
    return pd.read_csv(Path(os.environ["JAXSCHED_SHARED"]) / name)


def _has_wide_cache(table: pd.DataFrame) -> pd.Series:
    """The cache's precision is seldom stated. Quantized models are taken to have 8 bits, with these exceptions.

    vLLM and SGLang keep 16 unless they are told otherwise. NVIDIA's own runs are taken to leave that default, and
    InferenceX's scripts leave it for two models on GPUs other than Blackwell.
    """
    untold = table["model"].isin(["gpt-oss-120b", "deepseek-v3"]) & ~table["gpu"].str.contains(BLACKWELL)
    return (table["precision"] == "bf16") | (table["engine"] != "trtllm") & (untold | (table["origin"] == "nvidia"))


def _polling_steps(table: pd.DataFrame) -> np.ndarray:
    """For two models on Blackwell, InferenceX's scripts let SGLang look for new requests only every so many steps."""
    polls = table["model"].isin(["deepseek-v3", "qwen3.5-397b-a17b"]) & (table["engine"] == "sglang")
    polls &= table["gpu"].str.contains(BLACKWELL) & (table["table"] == "closed-loop")
    return polls * np.where(table["concurrency"] < 16, 10, 30)


def deployment(row: Any, pool: str = "") -> Deployment:
    """The replica that decodes or, for the `pool` "prefill_", the one that prefills."""
    model, gpu = architecture_of(row.model), gpu_of(row.gpu)
    ways, copies = (int(getattr(row, pool + name)) for name in ("tp", "dp"))
    return Deployment(model, gpu, row.precision, row.kv_precision, ways, copies, row.engine)


def _fits(row: Any) -> bool:
    try:
        return all(deployment(row, pool).kv_tokens() for pool in POOLS)
    except InputError:
        return False


def _published() -> pd.DataFrame:
    """Colocated rows that claim more than one node's GPUs are left out: they are split, or count their GPUs twice.

    So are those whose clients outnumber the batch with no word of the other replicas, and overloaded open loops.
    """

    def measured(name: str) -> pd.DataFrame:
        return shared(f"data/llm/measured/{name}.csv").assign(table=name, dp=1, replicas=1)

    closed = measured("closed-loop").assign(dp=lambda table: table["attention_dp"].fillna(1))
    closed = closed[closed["batch_size"] * closed["dp"] == closed["concurrency"]]
    amd = measured("inferencemax").query("gpu.str.startswith('mi')").assign(origin="inferencex")
    tables = closed, amd, measured("light-load").query("ttft_ms < 1000"), measured("peak-throughput")
    colocated, split = pd.concat(tables).query(f"tp * dp <= {NODE_GPUS}"), measured("disaggregated")
    for ours, theirs in {"tp": "tp_size", "dp": "attention_dp_size", "replicas": "num_workers"}.items():
        split[ours], split[f"prefill_{ours}"] = split[f"decode_{theirs}"], split[f"prefill_{theirs}"]
        colocated[f"prefill_{ours}"] = colocated[ours]
    return pd.concat([colocated, split.dropna(subset="concurrency")], ignore_index=True)


@cache
def runs() -> pd.DataFrame:
    """Every run, with `fits` false where its description is refused.

    Some are published twice, such as under both DeepSeek-V3 and R1, with the same times to the last digit.
    """
    table = _published()
    copies = table.duplicated(["model", "gpu", "tp", "dp", "concurrency", "tpot_ms", "ttft_ms"])
    table = table[~copies | table["tpot_ms"].isna()].reset_index(drop=True)
    table["precision"] = table["precision"].fillna("bf16")
    table["kv_precision"] = np.where(_has_wide_cache(table), "bf16", "fp8")
    table.loc[table["model"] == "gpt-oss-120b", "precision"] = "fp4"  # as published, whatever its activations are
    return table.assign(
        polling_steps=_polling_steps(table),
        split=table["table"] == "disaggregated",
        mixture=[architecture_of(model).expert_layers > 0 for model in table["model"]],
        vendor=[gpu_of(gpu).vendor for gpu in table["gpu"]],
        fits=[_fits(row) for row in table.itertuples()],
    )
