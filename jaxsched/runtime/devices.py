"""Running independent blocks of work on every core or accelerator of a machine."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from queue import SimpleQueue
from threading import Event
from typing import Any, TypeVar

import jax
import numpy as np

from jaxsched.errors import InputError

Block = TypeVar("Block")
Result = TypeVar("Result")

MEMORY_SHARE = 0.25  # of an accelerator's, for one block: its size is only estimated


def _platform() -> Any:
    chosen = jax.default_device.value
    return jax.default_backend() if chosen is None else getattr(chosen, "platform", chosen)


def on_cpu() -> bool:
    """Whether work goes to the CPU: for lack of an accelerator, or inside a `jax.default_device` that says so."""
    return _platform() == "cpu"


def _devices() -> list[Any]:
    """A `jax.default_device` that names an accelerator keeps work on that one."""
    chosen = jax.default_device.value
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)
    return [chosen]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def workers() -> int:
    """How many blocks run at once: one for each core that this process may use, or for each accelerator."""
    return cores() if on_cpu() else len(_devices())


def _local(backend: str) -> list[Any]:
    """The devices of a backend: none if it is not installed, or `JAX_PLATFORMS` leaves it out."""
    try:
        return jax.local_devices(backend=backend)
    except RuntimeError:
        return []


@dataclass
class DeviceUse:
    """Where the work inside one `use` ran. Its text is a phrase such as "the CPU (16 cores)"."""

    default: str
    used: set[str] = field(default_factory=set)
    kept_on_cpu: bool = False  # whether there was a GPU, but some work was too small for it

    def __str__(self) -> str:
        return " and ".join(sorted(self.used)) or self.default


_uses: ContextVar[tuple[DeviceUse, ...]] = ContextVar("uses", default=())


def _description() -> str:
    if on_cpu():
        return f"the CPU ({cores()} core{'s' * (cores() > 1)})"
    return f"{len(_devices())} x {_devices()[0].device_kind}"


@contextmanager
def use(device: str = "auto") -> Iterator[DeviceUse]:
    """Run the block's work on the `cpu`, on every `gpu`, or (`auto`) on the GPUs when it is large enough for them.

    `auto` leaves in force an enclosing `use` or `jax.default_device`.
    """
    if device not in ("auto", "cpu", "gpu"):
        raise InputError(f"--device is auto, cpu or gpu, not {device!r}")
    if device == "cpu" and not _local("cpu"):
        raise InputError("--device cpu needs cpu among JAX_PLATFORMS; unset that variable")
    if device == "gpu" and not _local("gpu"):
        raise InputError("--device gpu, but JAX finds no GPU; pip install '.[cuda]', and check JAX_PLATFORMS")
    with nullcontext() if device == "auto" else jax.default_device(device):
        placement = DeviceUse(_description())
        token = _uses.set((*_uses.get(), placement))
        try:
            yield placement
        finally:
            _uses.reset(token)


def mark_used() -> None:
    """Record that work runs on the current device. `map_blocks` does so by itself."""
    for placement in _uses.get():
        placement.used.add(_description())


def may_choose_device() -> bool:
    """Whether there are both GPUs and a CPU, and the caller has chosen neither."""
    return jax.default_device.value is None and not on_cpu() and bool(_local("cpu"))


def where() -> str:
    """Where the work of the innermost `use` has run so far."""
    return str(_uses.get()[-1]) if _uses.get() else _description()


def use_cpu() -> AbstractContextManager[Any]:
    """Move work to the CPU, unless `JAX_PLATFORMS` leaves that out."""
    return jax.default_device("cpu") if _local("cpu") else nullcontext()


def cpu_if_narrow(width: int, per_core: float) -> AbstractContextManager[Any]:
    """Run a batch of `width` items on the CPU if that is at most `per_core` a core, and the caller chose no device.

    An accelerator pays for each step's kernel launches however little they do.
    """
    if not may_choose_device() or width > per_core * cores():
        return nullcontext()
    for placement in _uses.get():
        placement.kept_on_cpu = True
    return use_cpu()


def most_that_fit(item_bytes: int) -> int:
    """How many items of this size fit in one block on an accelerator."""
    memory = min((device.memory_stats() or {}).get("bytes_limit", 2**33) for device in _devices())
    return max(int(MEMORY_SHARE * memory) // item_bytes, 1)


def cut(rows: range, size: int) -> list[range]:
    return [rows[first : first + size] for first in range(0, len(rows), size)]


def halving_if_out_of_memory(work: Callable[[range], Result], rows: range) -> list[Result]:
    """`work` on all the rows or, if the device runs out of memory, on halves of them, and so on."""
    try:
        return [jax.block_until_ready(work(rows))]
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # a call that is already compiled raises the latter
        if "RESOURCE_EXHAUSTED" not in str(error) or len(rows) == 1:
            raise
    return [part for half in cut(rows, -(-len(rows) // 2)) for part in halving_if_out_of_memory(work, half)]


# In a worker's thread: set once nobody waits for its block any more.
_cancelled: ContextVar[Event | None] = ContextVar("cancelled", default=None)


def raise_if_cancelled() -> None:
    """A long block calls this between its parts. It raises `CancelledError` if the block's `map_blocks` has ended."""
    if (cancelled := _cancelled.get()) and cancelled.is_set():
        raise CancelledError


def _awaited(future: Future[Result]) -> Result:
    """The result. It polls, because a wait with no timeout can sleep through Ctrl-C."""
    while not future.done():
        raise_if_cancelled()
        wait([future], timeout=0.2)
    return future.result()


def map_blocks(
    work: Callable[[Block], Result], blocks: Iterable[Block], stop: Event | None = None, *, abandon: bool = False
) -> Iterator[Result]:
    """Yield `work(block)` for each block in order, with one block running on each worker.

    Compiled code releases the GIL, so threads fill the cores without a change to JAX's configuration. Only a few
    results wait at any time. An interrupt or an error sets `stop`, and ends the running blocks at their next
    `raise_if_cancelled`. With `abandon`, for blocks that may take long to get there, it does not wait for them.
    """
    # Once glibc has freed a piece this large it keeps smaller ones for reuse, instead of faulting in their pages anew.
    np.empty(31 * 2**20, np.uint8)
    mark_used()
    count, devices, x64, ended = workers(), _devices(), jax.enable_x64.value, stop or Event()
    free: SimpleQueue[int] = SimpleQueue()
    for index in range(count):
        free.put(index % len(devices))

    def run(block: Block) -> Result:
        _cancelled.set(ended)
        index = free.get()
        try:
            with jax.default_device(devices[index]), jax.enable_x64(x64):  # both settings belong to a thread
                return jax.block_until_ready(work(block))
        finally:
            free.put(index)

    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(count)
    try:
        for block in blocks:
            pending.append(pool.submit(run, block))
            if len(pending) > 4 * count:
                yield _awaited(pending.popleft())
        while pending:
            yield _awaited(pending.popleft())
    finally:
        ended.set()
        pool.shutdown(wait=not abandon, cancel_futures=True)
