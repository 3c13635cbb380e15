"""Public measurements of LLM servers, as one table. JAXSCHED_SHARED names the folder that has data/llm/measured."""

import os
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
REQUESTS_PER_CLIENT = 10
SHORTEST = 0.8  # InferenceX draws lengths uniformly from this share of the stated ones up to the whole


def shared(name: str) -> pd.DataFrame:
    return pd.read_csv(Path(os.environ["JAXSCHED_SHARED"]) / name)


def measured(name: str) -> pd.DataFrame:
    """The cache's precision is seldom stated. InferenceX runs quantized models with 8 bits, and so it is taken here."""
    table = shared(f"data/llm/measured/{name}.csv").assign(table=name)
    table["precision"] = table["precision"].fillna("bf16") if "precision" in table else "bf16"
    table["kv_precision"] = np.where(table["precision"] == "bf16", "bf16", "fp8")
    # gpt-oss is published in 4 bits, whatever its activations are.
    table.loc[table["model"] == "gpt-oss-120b", "precision"] = "fp4"
    return table


def deployment(row: Any) -> Deployment:
    model, gpu = architecture_of(row.model), gpu_of(row.gpu)
    return Deployment(model, gpu, row.precision, row.kv_precision, int(row.tp), int(row.dp), row.engine)


def _fits(row: Any) -> bool:
    try:
        return deployment(row).kv_tokens() > 0
    except InputError:
        return False


def colocated() -> pd.DataFrame:
    """Every run of one replica, with `fits` false where its description is refused.

    Rows that claim more than one node's GPUs are left out: they are split deployments, or count their GPUs twice.
    So are those whose clients outnumber the batch with no word of the other replicas, and overloaded open loops.
    """
    closed = measured("closed-loop").assign(dp=lambda table: table["attention_dp"].fillna(1))
    closed = closed[closed["batch_size"] * closed["dp"] == closed["concurrency"]]
    amd = measured("inferencemax").query("gpu.str.startswith('mi')").assign(origin="inferencex", dp=1)
    light = measured("light-load").query("ttft_ms < 1000").assign(dp=1)
    peak = measured("peak-throughput").assign(dp=1)
    table = pd.concat([closed, amd, light, peak], ignore_index=True).query(f"tp * dp <= {NODE_GPUS}")
    table["mixture"] = [architecture_of(model).expert_layers > 0 for model in table["model"]]
    table["vendor"] = [gpu_of(gpu).vendor for gpu in table["gpu"]]
    table["fits"] = [_fits(row) for row in table.itertuples()]
    return table.reset_index(drop=True)
