"""Fit the named step times of LLM servers to public measurements, and write dispatch/model/llm/presets.json."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import nnls

import jaxsched as js

COEFFICIENTS = ("base", "prefill_token", "sequence", "kv_token")
SHIPPED = Path(__file__).resolve().parents[1] / "jaxsched/dispatch/model/llm/presets.json"

SPLITWISE = "Mutinifni/splitwise-sim at 8f99e7d (MIT); Patel et al., Splitwise, ISCA 2024"
SPLITWISE_SERVERS = {  # the table's model, hardware and tensor_parallel
    "llama-2-70b-4xa100": ("llama2-70b", "a100-80gb", 4),
    "llama-2-70b-8xa100": ("llama2-70b", "a100-80gb", 8),
    "bloom-176b-8xa100": ("bloom-176b", "a100-80gb", 8),
    "bloom-176b-8xh100": ("bloom-176b", "h100-80gb", 8),
}
MOST_PREFILL = 4096  # tokens; longer prefills take more than linear time, and chunking keeps steps below this

VLLM = "casys-kaist/LLMServingSim at 5daddb2, bench/examples (MIT)"
VLLM_SERVERS = {  # the log, and the limits that the server ran with
    "llama-3.1-8b-rtx4090": ("vllm-rtx4090-llama-8b.jsonl", {"slots": 256, "kv_tokens": 41408}),
    "llama-3.1-8b-rtxpro6000": ("vllm-rtxpro6000-llama-8b.jsonl", {"slots": 128}),
}
VLLM_COLUMNS = {
    "arrival": "queued_ts",
    "input_tokens": "input_toks",
    "output_tokens": "output_toks",
    "first_token": "first_token_ts",
    "end": "last_token_ts",
}


def _preset(step: dict[str, float], errors: dict[str, float], source: str) -> dict[str, Any]:
    rounded = {name: float(f"{seconds:.4g}") for name, seconds in step.items()}
    return {"step": rounded, "error": {name: round(error, 3) for name, error in errors.items()}, "source": source}


def from_splitwise(table: pd.DataFrame) -> dict[str, Any]:
    """One server's coefficients, by least squares on the relative error of its prefill steps and its decode steps.

    The errors are means of absolute relative errors, each from a fit that left out that size of batch and prompt.
    """
    # Some runs ended long before `token_size` tokens, so that the size of their KV cache is unknown.
    expected = table["prompt_time"] + (table["token_size"] - 1) * table["token_time"]
    whole = table[(table["e2e_time"] / expected - 1).abs() < 0.1]
    sizes = whole.groupby(["prompt_size", "batch_size", "token_size"], as_index=False).median(numeric_only=True)
    prefills = sizes.assign(prefill_token=sizes["prompt_size"] * sizes["batch_size"])
    prefills = prefills[prefills["prefill_token"] <= MOST_PREFILL].groupby(["prompt_size", "batch_size"]).median()
    context = sizes["prompt_size"] + sizes["token_size"] / 2
    kinds = {
        "prefill_step": {"prefill_token": prefills["prefill_token"], "ms": prefills["prompt_time"]},
        "decode_step": {
            "sequence": sizes["batch_size"],
            "kv_token": sizes["batch_size"] * context,
            "ms": sizes["token_time"],
        },
    }
    steps = pd.concat([pd.DataFrame(columns).assign(kind=kind, base=1) for kind, columns in kinds.items()]).fillna(0)
    relative = steps[list(COEFFICIENTS)].div(steps["ms"].to_numpy() / 1000, axis=0).to_numpy()

    def fit(rows: np.ndarray) -> np.ndarray:
        return nnls(rows, np.ones(len(rows)))[0]

    steps["error"] = [abs(row @ fit(np.delete(relative, i, axis=0)) - 1) for i, row in enumerate(relative)]
    errors = steps.groupby("kind")["error"].mean().to_dict()
    return _preset(dict(zip(COEFFICIENTS, fit(relative), strict=True)), errors, SPLITWISE)


def from_vllm(log: Path, limits: dict[str, Any]) -> dict[str, Any]:
    """What `calibrate` gives. The errors are on the log's second half, from a fit to its first."""
    fleet = js.Fleet([js.Group(1, discipline="llm", batch_tokens=2048, **limits)])
    fitted = js.calibrate(js.read_trace(log, VLLM_COLUMNS), fleet)
    errors = {row["figure"]: row["error"] for row in fitted.rows}
    return _preset(fitted.step, errors, VLLM) | {"undetermined": fitted.undetermined}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the measurements that docs/llm-accuracy.md lists")
    parser.add_argument("--out", type=Path, default=SHIPPED)
    arguments = parser.parse_args()
    presets = {name: from_vllm(arguments.folder / log, limits) for name, (log, limits) in VLLM_SERVERS.items()}
    servers = pd.read_csv(arguments.folder / "splitwise-perf_model.csv").groupby(
        ["model", "hardware", "tensor_parallel"]
    )
    presets |= {name: from_splitwise(servers.get_group(key)) for name, key in SPLITWISE_SERVERS.items()}
    arguments.out.write_text(json.dumps(presets, indent=2) + "\n")
    for name, preset in presets.items():
        print(name, preset["step"], preset["error"])


if __name__ == "__main__":
    main()
