"""A replica's step times and KV capacity, from its model's sizes and its GPU's data sheet.

Each cost is bytes over bandwidth or operations over peak rate, divided by an efficiency, or else a fixed time. Those
few constants are the same for all models, and train/llm_roofline.py fits them to public measurements.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files

from jaxsched.dispatch.model.llm.architecture import Architecture
from jaxsched.dispatch.model.llm.gpus import Gpu
from jaxsched.dispatch.model.llm.step import Step
from jaxsched.errors import InputError

CONSTANTS: dict[str, float] = json.loads(files(__package__).joinpath("roofline.json").read_text("utf-8"))
BYTES = {"bf16": 2.0, "fp16": 2.0, "fp8": 1.0, "int8": 1.0, "fp4": 0.5625, "int4": 0.5625}  # 4 bits need scales
# Public benchmarks have short prompts and fast links, and say little about these two, so they are not fitted.
ATTENTION_EFFICIENCY, LINK_EFFICIENCY = 0.7, 0.8
NETWORK_GB_S = 50  # of each GPU, between nodes: 400 Gbit/s
MEMORY_SHARE = 0.9  # vLLM's --gpu-memory-utilization
WORKSPACE_SHARE, LEAST_WORKSPACE = 0.05, 1.7e9  # of a GPU's memory, for activations and CUDA graphs
BLOCK_SIZE = 16  # vLLM's --block-size
LONGEST_WINDOW = 2048  # a longer window is counted as full attention, and a shorter one as always full
STATE_BYTES = 4  # linear attention keeps its state in float32


def speed_range(model: Architecture, is_split: bool) -> tuple[float, float]:
    """Real servers' speed over the predicted one, at the 10th and 90th percentile of models left out of the fit.

    Few models were measured split, so splitting only ever widens the range.
    """
    ranges = json.loads(files(__package__).joinpath("speed_range.json").read_text("utf-8"))
    speeds = ranges["mixture" if model.expert_layers else "dense"] + ranges["split"] * is_split
    return min(speeds), max(speeds)


@dataclass(frozen=True)
class Deployment:
    """One replica. It has `data_parallel` copies of all but the experts, each split `tensor_parallel` ways."""

    model: Architecture
    gpu: Gpu
    precision: str
    kv_precision: str = "bf16"
    tensor_parallel: int = 1
    data_parallel: int = 1
    engine: str = "vllm"

    def __post_init__(self) -> None:
        if self.precision not in BYTES:
            raise InputError(f"the model's quantization, {self.precision}, is not understood; give a precision")
        heads, kv_heads, ways = self.model.heads, self.model.kv_heads, self.tensor_parallel
        if heads % ways or (kv_heads % ways and ways % kv_heads):
            raise InputError(
                f"tensor_parallel = {ways} does not divide the model's {heads} heads and {kv_heads} KV heads evenly"
            )
        if self.data_parallel > 1 and not self.model.expert_layers:
            raise InputError("data_parallel shares experts, and this model has none; raise count instead")

    @property
    def gpus(self) -> int:
        return self.tensor_parallel * self.data_parallel

    @property
    def _dense_precision(self) -> str:
        """Checkpoints of mixtures keep only their experts in 4 bits."""
        return "bf16" if self.model.expert_layers and BYTES[self.precision] < 1 else self.precision

    @property
    def _dense_bytes(self) -> float:
        """That each GPU reads in every step. The output layer is not quantized."""
        dense = self.model.dense_parameters * BYTES[self._dense_precision]
        return (dense + 2 * self.model.head_parameters) / self.tensor_parallel

    @property
    def _expert_bytes(self) -> float:
        return self.model.expert_parameters * BYTES[self.precision] / self.gpus

    @property
    def _short_windows(self) -> int:
        """Where every layer has a window, as in Phi-3, the window is most of the context, and seldom full."""
        model = self.model
        return model.window_layers if model.window <= LONGEST_WINDOW and model.window_layers < model.layers else 0

    @property
    def _full_layers(self) -> int:
        """At least one, so that every token takes some room."""
        return max(self.model.layers - self.model.linear_layers - self._short_windows, 1)

    @property
    def _layer_bytes(self) -> float:
        """Of one token in one layer, on each GPU that holds it. A KV head is copied where GPUs outnumber them."""
        return self.model.kv_width * BYTES[self.kv_precision] / min(self.model.kv_heads, self.tensor_parallel)

    @property
    def _token_bytes(self) -> float:
        return self._full_layers * (self._layer_bytes + self.model.index_width)

    @property
    def _request_bytes(self) -> float:
        """Of a request's windows and states, on each GPU that holds them."""
        states = self.model.linear_layers * self.model.state_width * STATE_BYTES / self.tensor_parallel
        return self._short_windows * self.model.window * self._layer_bytes + states

    def request_tokens(self, block_size: int = BLOCK_SIZE) -> int:
        """The cache that a request takes beyond that of its tokens, in tokens. Its last block is half empty."""
        return block_size // 2 + round(self._request_bytes / self._token_bytes)

    def kv_tokens(self) -> int:
        """What fits beside the weights. A model that leaves no room for a short request is refused."""
        memory = self.gpu.memory_gb * 1e9
        usable = MEMORY_SHARE * memory - max(WORKSPACE_SHARE * memory, LEAST_WORKSPACE)
        weights = self._dense_bytes + self._expert_bytes + 2 * self.model.embedding_parameters / self.tensor_parallel
        tokens = int((usable - weights) / self._token_bytes)
        if tokens < self.request_tokens() + 2048:
            raise InputError(
                f"the model does not fit: in {self.precision} on {self.gpus} GPU{'s' * (self.gpus > 1)} its weights "
                f"take {weights / 1e9:.1f} GB of the {usable / 1e9:.1f} GB that each has for weights and cache; "
                "raise tensor_parallel, or choose a lower precision or a larger GPU"
            )
        return tokens * self.data_parallel

    def transfer_seconds(self) -> float:
        """To receive one token's cache from another replica."""
        return self._token_bytes / (NETWORK_GB_S * 1e9)

    @property
    def _widens_experts(self) -> bool:
        """Whether the experts are in 4 bits that the GPU cannot multiply, so that slower kernels unpack them."""
        return self.precision == "int4" or (self.precision == "fp4" and not self.gpu.fp4_tflops)

    def _multiply_seconds(self, parameters: float, precision: str, constants: Mapping[str, float]) -> float:
        """For one token. Weights in a format that the GPU cannot multiply are widened to 16 bits."""
        gpu = self.gpu
        peak = {"fp8": gpu.fp8_tflops, "fp4": gpu.fp4_tflops}.get(precision) or gpu.bf16_tflops
        reached = gpu.bf16_tflops * 1e12 * (peak / gpu.bf16_tflops) ** constants["narrow_gain"]
        return 2 * parameters / self.gpus / reached

    def _token_seconds(self, constants: Mapping[str, float]) -> float:
        """The matrix products, the activations and the exchanges between GPUs that any one token costs."""
        model, gpu = self.model, self.gpu
        dense = self._multiply_seconds(model.dense_parameters, self._dense_precision, constants)
        experts = self._multiply_seconds(model.expert_parameters * model.expert_share, self.precision, constants)
        experts *= constants["widened_compute"] if self._widens_experts else 1
        activations = 2 * model.hidden * model.layers / self.data_parallel  # bytes
        passes = constants["activation_passes"] + constants["expert_passes"] * model.experts_per_token
        link = gpu.link_gb_s if self.gpus <= gpu.node_gpus else min(gpu.link_gb_s, 4 * NETWORK_GB_S)
        exchanged = 4 * activations * (1 - 1 / self.gpus)  # two all-reduces a layer, each of which sends twice
        return (
            dense / constants["compute_efficiency"]
            + experts / constants["expert_compute_efficiency"]
            + passes * activations / (gpu.bandwidth_gb_s * 1e9)
            + exchanged / (link * 1e9 * LINK_EFFICIENCY)
        )

    def _launch_seconds(self, constants: Mapping[str, float]) -> tuple[float, float]:
        """The fixed time of every step's kernels, and what a step with prefill adds, which no CUDA graph covers."""
        model, gpu = self.model, self.gpu
        layers = {
            "layer": model.layers,
            "wide_layer": model.layers * model.hidden / 8192,
            "layer_exchange": model.layers * math.log2(self.gpus),
            "network_layer": model.layers * (self.gpus > gpu.node_gpus),
            "data_parallel_layer": model.layers * (self.data_parallel > 1),
            "latent_layer": model.layers * model.latent,
            "sparse_layer": model.layers * bool(model.sparse_tokens),
            "linear_layer": model.linear_layers,
            # GPUs that multiply in 4 bits are recent, and have kernels that fuse more of an expert layer.
            "fused_expert_layer" if gpu.fp4_tflops else "expert_layer": model.expert_layers,
        }
        every = sum(constants[name] * count for name, count in layers.items())
        prefill = model.layers * constants["prefill_layer"] + model.expert_layers * constants["prefill_expert_layer"]
        return (
            every * constants.get(f"{self.engine}_launch", 1) * constants.get(f"{self.gpu.vendor}_launch", 1),
            prefill * constants.get(f"{self.engine}_prefill", 1),
        )

    def step(self, constants: Mapping[str, float] = CONSTANTS) -> Step:
        model, gpu = self.model, self.gpu
        slower_memory, slower_compute = (constants.get(f"{gpu.vendor}_{name}", 1) for name in ("memory", "compute"))
        bandwidth = gpu.bandwidth_gb_s * 1e9 * constants["memory_efficiency"] / slower_memory
        kv_bandwidth = bandwidth * self.data_parallel
        token = self._token_seconds(constants) * slower_compute
        launch, prefill_launch = self._launch_seconds(constants)

        # Sparse attention reads a short key of every token, and the cache of only those that it picks.
        read = model.index_width if model.sparse_tokens else self._layer_bytes
        read_once = self._request_bytes + self._full_layers * model.sparse_tokens * self._layer_bytes
        flops = self.gpus * gpu.bf16_tflops * 1e12 * ATTENTION_EFFICIENCY / slower_compute
        pair = 2 * model.heads * model.head_width / flops
        # Decoding under latent attention multiplies every head with the whole cached vector, as key and as value.
        latent = pair * 2 * model.kv_width / model.head_width if model.latent and not model.sparse_tokens else 0
        return Step(
            base=launch + self._dense_bytes / bandwidth,
            prefill_token=token + self._short_windows * model.window * pair,
            sequence=token + constants["sequence"] / self.data_parallel + read_once / kv_bandwidth,
            kv_token=self._full_layers * max(read / kv_bandwidth, latent),
            prefill_step=prefill_launch,
            attention=self._full_layers * pair,
            experts=self._expert_bytes / bandwidth * (constants["widened_memory"] if self._widens_experts else 1),
            expert_share=model.expert_share,
            overhead=constants[f"{self.engine}_overhead"],
            overhead_token=constants["overhead_token"],
        )
