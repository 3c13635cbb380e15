"""Fit the roofline's constants to public measurements, and write jaxsched/dispatch/model/llm/roofline.json.

Run it as `python -m train.llm_roofline`. To be quick, the fit uses formulas for a server's mean times in place of the
simulator. The errors in the manual are the simulator's, from eval/llm/accuracy.py.
"""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from eval.llm.measurements import REQUESTS_PER_CLIENT, SERVER, SHORTEST, colocated, deployment
from jaxsched.dispatch.model.llm.step import Step

SHIPPED = Path(__file__).resolve().parents[1] / "jaxsched/dispatch/model/llm/roofline.json"
# Where the search starts. It leans weakly towards these, for the constants about which the data say little.
GUESS = {
    "memory_efficiency": 0.8,
    "compute_efficiency": 0.7,
    "expert_compute_efficiency": 0.4,
    "narrow_gain": 0.8,  # the power of its peak rate's gain that a narrower format really gains
    "decode_compute": 0.8,  # the share of a token's compute that reading the weights does not hide
    "activation_passes": 20,  # over a token's activations in each layer,
    "expert_passes": 4,  # and for each expert that it is sent to
    "layer": 3e-5,  # seconds, like the next six
    "layer_exchange": 1e-5,  # for each doubling of the GPUs
    "expert_layer": 4e-5,
    "latent_layer": 2e-5,
    "prefill_layer": 1e-4,
    "prefill_expert_layer": 1e-4,
    "sequence": 1e-5,
    **dict.fromkeys(("trtllm_launch", "sglang_launch", "trtllm_prefill", "sglang_prefill"), 1),  # times vLLM's
    **dict.fromkeys(("amd_launch", "amd_memory", "amd_compute"), 1),  # times NVIDIA's
    **dict.fromkeys(("vllm_overhead", "trtllm_overhead", "sglang_overhead"), 0.02),
    "overhead_token": 5e-6,
}
LEANING, ROBUST, TTFT_WEIGHT = 0.15, 0.1, 0.4


class Formulas:
    """Each row's mean time for a token and to the first, in seconds, as functions of the constants."""

    def __init__(self, rows: pd.DataFrame) -> None:
        self.server = rows.groupby(SERVER, sort=False).ngroup().to_numpy()
        self.deployments = [deployment(row) for row in rows.drop_duplicates(SERVER).itertuples()]
        scale = np.where(rows["origin"] == "inferencex", (1 + SHORTEST) / 2, 1)
        self.inputs, self.outputs = (scale * rows[name].to_numpy() for name in ("input_tokens", "output_tokens"))
        self.light, self.peak = ((rows["table"] == name).to_numpy() for name in ("light-load", "peak-throughput"))
        self.context = self.inputs + self.outputs / 2
        kv_tokens, extra = np.array([(d.kv_tokens(), d.request_tokens()) for d in self.deployments])[self.server].T
        # By Little's law for an open loop, and with no end of clients for a run at peak throughput.
        self.clients = rows["concurrency"].fillna(rows["rate"] * rows["e2e_ms"] / 1000).fillna(2048).to_numpy()
        self.batch = np.minimum(self.clients, kv_tokens / (self.context + extra))
        self.computed = np.where(self.light, 1, self.inputs)  # the light loads repeat a few prompts
        self.tpot = (rows["tpot_ms"] / 1000).fillna(self.batch / rows["output_tok_s"]).to_numpy()
        # Runs of fixed lengths send their requests in waves, and do not say how many.
        self.ttft = (rows["ttft_ms"] / 1000).where((rows["origin"] != "nvidia") & (self.batch == self.clients))

    def __call__(self, constants: Mapping[str, float]) -> tuple[np.ndarray, np.ndarray]:
        step = Step(*np.array([one.step(constants) for one in self.deployments])[self.server].T)
        decode = step.seconds(0, self.batch, self.batch * self.context)
        prefill = step.seconds(self.computed, self.batch, self.batch * self.context, self.computed**2 / 2) - decode
        first_wave = np.where(self.light | self.peak, 0, 1 / REQUESTS_PER_CLIENT)
        others = np.maximum(self.batch - 1, 0)
        tpot = decode + (1 - first_wave / 2) * others * prefill / self.outputs
        busy = 1 - decode / tpot
        waits = 1.5 * decode + prefill * busy
        burst = others / 2 * (step.prefill_token * self.inputs + step.attention * self.inputs**2 / 2)
        overhead = step.overhead + step.overhead_token * self.inputs
        return tpot, overhead + decode + prefill + (1 - first_wave) * waits + first_wave * burst


def fit(rows: pd.DataFrame) -> dict[str, float]:
    """The constants with the least robust loss of the log errors. A model counts by the root of its number of rows."""
    rows = rows[rows["fits"]]
    formulas, guess = Formulas(rows), np.log(list(GUESS.values()))
    weight = rows.groupby(["model", "vendor"])["model"].transform("size").to_numpy() ** -0.25
    weight, timed = weight / np.sqrt(np.mean(weight**2)), formulas.ttft.notna().to_numpy()

    def robust(ratio: np.ndarray, scale: float) -> np.ndarray:
        """Its square is Cauchy's loss, since some rows are mislabelled."""
        return np.sign(ratio - 1) * scale * np.sqrt(np.log1p((np.log(ratio) / scale) ** 2))

    def residuals(logs: np.ndarray) -> np.ndarray:
        tpot, ttft = formulas(dict(zip(GUESS, np.exp(logs), strict=True)))
        first = TTFT_WEIGHT * (weight * robust(ttft / formulas.ttft.to_numpy(), 3 * ROBUST))[timed]
        return np.r_[weight * robust(tpot / formulas.tpot, ROBUST), first, LEANING * (logs - guess)]

    most = [0 if name.endswith("_efficiency") else np.inf for name in GUESS]
    found = np.exp(least_squares(residuals, guess, ftol=1e-5, bounds=(-np.inf, most)).x)
    return {name: float(f"{value:.4g}") for name, value in zip(GUESS, found, strict=True)}


if __name__ == "__main__":
    SHIPPED.write_text(json.dumps(fit(colocated()), indent=2) + "\n")
    print(SHIPPED.read_text())
