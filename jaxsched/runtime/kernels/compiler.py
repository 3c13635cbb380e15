"""From LLVM IR to an object file or to PTX. What is compiled is kept beside JAX's own cache, if that is on."""

import hashlib
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import jax
import llvmlite
import llvmlite.binding as llvm

LONG = 8000  # lines of IR, from which unrolling and the full pipeline cost more than they save

_compiling = threading.Lock()  # LLVM runs one call at a time anyway, and a second thread may find its kernel done


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str = ""
    optimised: bool = True  # if not, the code compiles up to ten times sooner and runs about half as fast

    @property
    def near(self) -> bool:
        """Whether LLVM's JITLink loads the code. It puts constants close by, where instructions can address them."""
        return "linux" in self.triple or "darwin" in self.triple

    def machine(self) -> llvm.TargetMachine:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        layout = {"reloc": "pic", "codemodel": "small"} if self.near else {}
        level = 2 if self.optimised else 0
        return llvm.Target.from_triple(self.triple).create_target_machine(self.cpu, self.features, opt=level, **layout)


def fingerprint(text: str, target: Target) -> str:
    return hashlib.sha256(f"{llvmlite.__version__} {target} {text}".encode()).hexdigest()[:32]


def _few_passes(*names: str) -> llvm.ModulePassManager:
    passes = llvm.create_new_module_pass_manager()
    for name in names:
        getattr(passes, f"add_{name}_pass")()
    return passes


def _quick_passes(lines: int) -> llvm.ModulePassManager:
    """LLVM's full pipeline takes three to ten times as long, and gains little unless it turns loops into vectors."""
    unrolling = ("loop_unroll", "instruction_combine", "simplify_cfg") if lines < LONG else ()
    return _few_passes("always_inliner", "sroa", "instruction_combine", "simplify_cfg", "loop_rotate", *unrolling)


def _compile(text: str, target: Target, in_full: bool) -> bytes:
    machine, module = target.machine(), llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = True
    builder = llvm.create_pass_builder(machine, tuning)
    if not target.optimised:
        passes = _few_passes("always_inliner", "sroa")
    else:
        passes = builder.getModulePassManager() if in_full else _quick_passes(text.count("\n"))
    passes.run(module, builder)
    return machine.emit_assembly(module).encode() if target.triple.startswith("nvptx") else machine.emit_object(module)


def _folder() -> Path | None:
    home = jax.config.values["jax_enable_compilation_cache"] and jax.config.values["jax_compilation_cache_dir"]
    return Path(home) / "kernels" if home and "://" not in str(home) else None


def compiled(text: str, target: Target, in_full: bool) -> bytes:
    """A file of the cache begins with the checksum of the rest, so that a damaged one is compiled and written again."""
    with _compiling:
        if not (folder := _folder()):
            return _compile(text, target, in_full)
        path = folder / fingerprint(text, target)
        with suppress(OSError):
            stored = path.read_bytes()
            if hashlib.sha256(stored[32:]).digest() == stored[:32]:
                return stored[32:]
        code = _compile(text, target, in_full)
        with suppress(OSError):  # a cache that cannot be written only costs time
            folder.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(f".{os.getpid()}")
            draft.write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(path)
        return code
