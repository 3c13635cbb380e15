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

from eval.llm.measurements import REQUESTS_PER_CLIENT, SERVER, SHORTEST, deployment, runs
from jaxsched.dispatch.model.llm.server import default_limits, predicted_step
from jaxsched.dispatch.model.llm.step import Step

SHIPPED = Path(__file__).resolve().parents[1] / "jaxsched/dispatch/model/llm/roofline.json"
# Where the search starts. It leans weakly towards these, for the constants about which the data say little.
GUESS = {
    "memory_efficiency": 0.8,
    "compute_efficiency": 0.7,
    "expert_compute_efficiency": 0.4,
    "narrow_gain": 0.8,  # the power of its peak rate's gain that a narrower format really gains
    "widened_memory": 1.3,  # how much longer experts take in 4 bits that the GPU has to unpack
    "widened_compute": 1.3,
    "activation_passes": 20,  # over a token's activations in each layer,
    "expert_passes": 4,  # and for each expert that it is sent to
    "layer": 4e-5,  # seconds, like all down to `handover`
    "wide_layer": 2e-5,  # for each 8,192 of its width
    "layer_exchange": 5e-6,  # for each doubling of the GPUs
    "network_layer": 6e-5,  # if they are in several nodes
    "data_parallel_layer": 3e-5,
    "latent_layer": 2e-5,
    "sparse_layer": 4e-5,
    "linear_layer": 2e-5,
    "expert_layer": 2e-5,
    "fused_expert_layer": 1e-5,
    "prefill_layer": 1e-4,
    "prefill_expert_layer": 1e-4,
    "sequence": 1e-5,
    **dict.fromkeys(("vllm_overhead", "trtllm_overhead", "sglang_overhead"), 0.02),
    "overhead_token": 5e-6,
    "handover": 0.05,
    **dict.fromkeys(("trtllm_launch", "sglang_launch", "trtllm_prefill", "sglang_prefill"), 1),  # times vLLM's
    **dict.fromkeys(("amd_launch", "amd_memory", "amd_compute"), 1),  # times NVIDIA's
}
LEANING, ROBUST, TTFT_WEIGHT = 0.4, 0.1, 0.4
FEW_CLIENTS = 32  # for each prefill replica; with more, a queue forms there that the formulas leave out


class Formulas:
    """Each row's mean time for a token and to the first, in seconds, as functions of the constants."""

    def __init__(self, rows: pd.DataFrame) -> None:
        keys = [*SERVER, "prefill_tp", "prefill_dp", "split"]
        self.server, servers = rows.groupby(keys, sort=False).ngroup().to_numpy(), rows.drop_duplicates(keys)
        self.pools = [(deployment(row), row.split and deployment(row, "prefill_")) for row in servers.itertuples()]
        scale = np.where(rows["origin"] == "inferencex", (1 + SHORTEST) / 2, 1)
        self.inputs, self.outputs = (scale * rows[name].to_numpy() for name in ("input_tokens", "output_tokens"))
        self.light, self.peak = ((rows["table"] == name).to_numpy() for name in ("light-load", "peak-throughput"))
        self.split, self.polling_steps = rows["split"].to_numpy(), rows["polling_steps"].to_numpy()
        self.context = self.inputs + self.outputs / 2
        limits = [(one.kv_tokens(), one.request_tokens(), default_limits(own or one)[1]) for one, own in self.pools]
        kv_tokens, extra, self.batch_tokens = np.array(limits)[self.server].T
        # By Little's law for an open loop and for a decode pool, and with no end of clients at peak throughput.
        clients = rows["concurrency"].fillna(rows["rate"] * rows["e2e_ms"] / 1000).fillna(2048)
        decoding = np.where(self.split, 1 / (1 + rows["ttft_ms"] / rows["tpot_ms"] / self.outputs), 1)
        wanted = np.maximum(clients * decoding / rows["replicas"], 1).to_numpy()
        self.batch = np.minimum(wanted, kv_tokens / (self.context + extra))
        self.rivals = np.maximum(clients / rows["prefill_replicas"] - 1, 0).to_numpy()  # in the first wave
        self.computed = np.where(self.light, 1, self.inputs)  # the light loads repeat a few prompts
        self.tpot = (rows["tpot_ms"] / 1000).fillna(self.batch / rows["output_tok_s"]).to_numpy()
        # Runs of fixed lengths send their requests in waves, and do not say how many.
        is_plain = (rows["origin"] != "nvidia") & (self.batch == wanted) & ~(self.split & (self.rivals > FEW_CLIENTS))
        self.ttft = (rows["ttft_ms"] / 1000).where(is_plain)

    def __call__(self, constants: Mapping[str, float]) -> tuple[np.ndarray, np.ndarray]:
        lasts = [predicted_step(one, "decode" if own else "both", constants) for one, own in self.pools]
        firsts = [own.step(constants) if own else last for (_, own), last in zip(self.pools, lasts, strict=True)]
        last, first = (Step(*np.array(steps)[self.server].T) for steps in (lasts, firsts))
        decode, beside = last.seconds(0, self.batch, self.batch * self.context), self.batch * ~self.split
        prefill = first.seconds(self.computed, beside, beside * self.context, self.computed**2 / 2)
        prefill -= decode * ~self.split
        first_wave = np.where(self.light | self.peak, 0, 1 / REQUESTS_PER_CLIENT)
        tpot = decode + (1 - first_wave / 2) * np.maximum(beside - 1, 0) * prefill / self.outputs
        waits = 1.5 * decode + prefill * (1 - decode / tpot)
        # In the first wave a request waits for those before it, and for the rest of its own step.
        before = (self.rivals + np.minimum(self.rivals, self.batch_tokens / self.inputs)) / 2
        burst = before * (first.prefill_token * self.inputs + first.attention * self.inputs**2 / 2)
        overhead, handover = (step.overhead + step.overhead_token * self.inputs for step in (first, last))
        overhead += handover * self.split + decode * self.polling_steps / 2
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
    found = np.exp(least_squares(residuals, guess, ftol=1e-4, bounds=(-np.inf, most)).x)
    return {name: float(f"{value:.4g}") for name, value in zip(GUESS, found, strict=True)}


if __name__ == "__main__":
    SHIPPED.write_text(json.dumps(fit(runs()), indent=2) + "\n")
    print(SHIPPED.read_text())
