"""GPUs, by the figures on their data sheets."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxsched.dispatch.model.checks import check_number
from jaxsched.errors import InputError


class Gpu(NamedTuple):
    memory_gb: float
    bandwidth_gb_s: float
    bf16_tflops: float  # dense, like the next two
    fp8_tflops: float = 0  # 0 if it cannot multiply at that precision
    fp4_tflops: float = 0
    link_gb_s: float = 32  # one way, to the others of its node; PCIe 4 if it has no faster link
    node_gpus: int = 8  # how many those links join
    vendor: str = "nvidia"


GPUS = {
    "a10": Gpu(24.1, 600, 125),
    "a100-40gb": Gpu(42.9, 1555, 312, link_gb_s=300),
    "a100": Gpu(85.9, 2039, 312, link_gb_s=300),
    "l4": Gpu(24.1, 300, 121, 242),
    "l40s": Gpu(48.3, 864, 362, 733),
    "rtx4090": Gpu(25.8, 1008, 165, 330),
    "rtxpro6000": Gpu(102.6, 1792, 468, 936, 1871, 64),
    "h100": Gpu(85.9, 3350, 989, 1978, link_gb_s=450),
    "h200": Gpu(151.4, 4800, 989, 1978, link_gb_s=450),
    "b200": Gpu(193.3, 7700, 2250, 4500, 9000, 900),
    "b300": Gpu(288.4, 7750, 2250, 4500, 14000, 900),
    "gb200": Gpu(198.7, 8000, 2500, 5000, 10000, 900, node_gpus=72),
    "gb300": Gpu(298.0, 8000, 2500, 5000, 15000, 900, node_gpus=72),
    "mi300x": Gpu(206.2, 5300, 1307, 2615, link_gb_s=448, vendor="amd"),
    "mi325x": Gpu(274.9, 6000, 1307, 2615, link_gb_s=448, vendor="amd"),
    "mi355x": Gpu(309.2, 8000, 2516, 5033, 10066, 576, vendor="amd"),
}


def gpu_of(gpu: str | Mapping[str, Any]) -> Gpu:
    """From a known name, or a table of the fields of `Gpu`."""
    if isinstance(gpu, str):
        if gpu.lower() not in GPUS:
            raise InputError(
                f"gpu {gpu!r} is unknown; name one of {', '.join(GPUS)}, or in a fleet file give a table of "
                f"{', '.join(Gpu._fields)}"
            )
        return GPUS[gpu.lower()]
    for name in gpu.keys() - Gpu._fields:
        raise InputError(f"gpu.{name} is unknown; the keys are {', '.join(Gpu._fields)}")
    for name in Gpu._fields[:-1]:
        if name not in gpu and name not in Gpu._field_defaults:
            raise InputError(f"gpu.{name} is missing")
        if name in gpu:
            check_number(f"gpu.{name}", gpu[name], 0 if name in ("fp8_tflops", "fp4_tflops") else 1, 1e6)
    if gpu.get("vendor", "nvidia") not in ("nvidia", "amd"):
        raise InputError(f"gpu.vendor must be nvidia or amd, the two that were measured, not {gpu['vendor']!r}")
    return Gpu(**gpu)
