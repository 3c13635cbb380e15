"""Compiling a kernel for machines that are not at hand."""

import re
import subprocess
import tempfile
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from jaxsched.runtime.kernels import cpu, cuda
from jaxsched.runtime.kernels.compiler import Target, compiled
from jaxsched.runtime.kernels.module import build
from jaxsched.runtime.kernels.program import Program

ARM = Target("aarch64-unknown-linux-gnu", "neoverse-n1")


class Thread(NamedTuple):
    registers: int
    local_bytes: int
    spilled_bytes: int
    workspace_bytes: int


def assemble(program: Program, mapped: tuple[bool, ...], card: str = "sm_90") -> Thread:
    """What NVIDIA's assembler gives each thread, by default on an H100."""
    module = build(program, mapped, 1, on_gpu=True)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_bytes(cuda.ptx(module))
        command = [str(files("nvidia.cuda_nvcc") / "bin/ptxas"), "--verbose", f"--gpu-name={card}", "kernel.ptx"]
        ran = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if ran.returncode:
        raise RuntimeError(ran.stderr)
    counts = (
        re.findall(rf"(\d+) {what}", ran.stderr)[0] for what in ("registers", "bytes stack", "bytes spill stores")
    )
    registers, local, spilled = map(int, counts)
    return Thread(registers, local, spilled, module.workspace)


def for_arm(program: Program, mapped: tuple[bool, ...], lanes: int) -> bytes:
    return compiled(cpu.with_handler(build(program, mapped, lanes)), ARM, in_full=lanes == 1)
