"""What an `llm` group's keys come to: one replica's limits and step times."""

import json
from collections.abc import Mapping
from importlib.resources import files
from typing import Any, Literal, NamedTuple

from jaxsched.dispatch.model.checks import check_number
from jaxsched.dispatch.model.llm.architecture import architecture_of
from jaxsched.dispatch.model.llm.gpus import GPUS
from jaxsched.dispatch.model.llm.roofline import CONSTANTS, Deployment
from jaxsched.dispatch.model.llm.step import Step
from jaxsched.errors import InputError

Precision = Literal["bf16", "fp16", "fp8", "int8", "fp4", "int4"]
KvPrecision = Literal["bf16", "fp16", "fp8"]
Engine = Literal["vllm", "trtllm", "sglang"]
Role = Literal["both", "prefill", "decode"]

BATCH_TOKENS = 2048  # where a group gives none, and no GPU
MAX_SEQUENCES = 2**18  # slots
MAX_KV_TOKENS = 2**30  # also the size of the cache where a group gives none, and no model
REQUIRED_TERMS = Step._fields[:4]
# Step times fitted to public measurements by train/presets.py, each with its source and error.
PRESETS: dict[str, Any] = json.loads(files(__package__).joinpath("presets.json").read_text("utf-8"))
# The roofline is closer to today's vLLM on these than the measurements of 2023 are.
DESCRIBED_PRESETS = {f"llama-2-70b-{count}xh100": ("llama-2-70b", "h100", count) for count in (4, 8)}


class Server(NamedTuple):
    """Fields are numbers for one group, or arrays with an entry for each replica."""

    slots: Any
    batch_tokens: Any
    kv_tokens: Any
    request_tokens: Any  # the cache that a running request takes beyond that of its tokens
    step: Step  # at the group's speed
    schedules_ahead: Any
    prefills_only: Any
    decodes_only: Any
    block_size: Any  # a power of two: a hit in the cache is a multiple of it
    longest: Any  # request, in input and output tokens

    def holds(self, input_tokens: Any, output_tokens: Any) -> Any:
        """Whether a request is within the model's context, and could finish if it had the cache to itself."""
        outputs = output_tokens - self.prefills_only * (output_tokens - 1)
        return input_tokens + outputs <= self.longest


def step_of(step: Mapping[str, float] | str) -> Step:
    """From a group's `step`: a table of coefficients, or the name of a preset."""
    if isinstance(step, str):
        if step in DESCRIBED_PRESETS:
            model, gpu, count = DESCRIBED_PRESETS[step]
            return Deployment(architecture_of(model), GPUS[gpu], "bf16", tensor_parallel=count).step()
        if step not in PRESETS:
            raise InputError(
                f"step must be a preset ({', '.join([*PRESETS, *DESCRIBED_PRESETS])}) or a table of "
                f"{', '.join(REQUIRED_TERMS)}, not {step!r}"
            )
        return Step(**PRESETS[step]["step"])
    for name in step.keys() - Step._fields:
        raise InputError(f"step.{name} is unknown; the keys are {', '.join(Step._fields)}")
    for name in REQUIRED_TERMS:
        if name not in step:
            raise InputError(f"step.{name} is missing; write 0 if it costs no time")
    for name, value in step.items():
        check_number(f"step.{name}", value, 0, 1 if name == "expert_share" else 1e4)
    if step["base"] + min(step["prefill_token"], step["sequence"] + step["kv_token"]) < 1e-9:
        raise InputError("step.base must be over 0, or some steps would take no time")
    return Step(**{name: float(value) for name, value in step.items()})


def default_limits(deployment: Deployment) -> tuple[int, int]:
    """The slots and the tokens in a step that the engine's server takes on this GPU, unless it is told otherwise."""
    gpu = deployment.gpu
    gib = gpu.memory_gb * 1e9 / 2**30
    if deployment.engine == "trtllm":
        limits = 2048, 8192
    elif deployment.engine == "sglang":
        limits = 2048, 2048 if gib < 35 else 4096 if gib < 60 else 8192 if gib < 160 else 16384
    elif gib < 70 or gpu == GPUS["a100"]:
        limits = 256, 2048
    else:
        limits = 1024, 8192 if gib < 160 else 16384
    return limits[0] * deployment.data_parallel, limits[1] * deployment.data_parallel


def predicted_step(deployment: Deployment, role: Role, constants: Mapping[str, float] = CONSTANTS) -> Step:
    """The overhead of a replica that only decodes is the time to hand a request over, and to fetch its cache.

    It computes a prompt's last token like any other, in a step that a CUDA graph covers.
    """
    step, fetching = deployment.step(constants), deployment.transfer_seconds()
    if role != "decode":
        return step
    return step._replace(prefill_step=0.0, overhead=constants["handover"], overhead_token=fetching)
