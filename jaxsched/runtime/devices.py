"""Running independent blocks of work on every core or accelerator of a machine."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from queue import SimpleQueue
from threading import Event
from typing import Any, TypeVar

import jax
import numpy as np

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
        return jax.local_devices(backend="cpu" if chosen == "cpu" else None)
    return [chosen]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def workers() -> int:
    """How many blocks run at once: one for each core that this process may use, or for each accelerator."""
    return cores() if on_cpu() else len(_devices())


def use_cpu() -> AbstractContextManager[Any]:
    return jax.default_device(jax.local_devices(backend="cpu")[0])


def cpu_if_narrow(width: int, per_core: int) -> AbstractContextManager[Any]:
    """Keep a loop off the accelerator unless it is over `per_core` wide for each core, or the caller chose a device.

    An accelerator pays for each step's kernel launches however little they do.
    """
    narrow = jax.default_device.value is None and not on_cpu() and width <= per_core * cores()
    return use_cpu() if narrow else nullcontext()


def most_that_fit(item_bytes: int) -> int:
    """How many items an accelerator's block has room for."""
    memory = min((device.memory_stats() or {}).get("bytes_limit", 2**33) for device in _devices())
    return max(int(MEMORY_SHARE * memory) // item_bytes, 1)


def cut(rows: range, size: int) -> list[range]:
    return [rows[first : first + size] for first in range(0, len(rows), size)]


def in_halves(work: Callable[[range], Result], rows: range) -> list[Result]:
    """`work` on all the rows or, if the device runs out of memory, on halves of them, and so on."""
    try:
        return [jax.block_until_ready(work(rows))]
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error) or len(rows) == 1:
            raise
    return [part for half in cut(rows, -(-len(rows) // 2)) for part in in_halves(work, half)]


def map_blocks(work: Callable[[Block], Result], blocks: Iterable[Block], stop: Event | None = None) -> Iterator[Result]:
    """Yield `work(block)` for each block in order, with one block running on each worker.

    Compiled code releases the GIL, so threads fill the cores without a change to JAX's configuration. Only a few
    results wait at any time, and an interrupt stops after the blocks that are running; it sets `stop`, so that long
    blocks can return early.
    """
    # Once glibc has freed a piece this large it keeps smaller ones for reuse, instead of faulting in their pages anew.
    np.empty(31 * 2**20, np.uint8)
    count, devices = workers(), _devices()
    free: SimpleQueue[int] = SimpleQueue()
    for index in range(count):
        free.put(index % len(devices))

    def run(block: Block) -> Result:
        index = free.get()
        try:
            with jax.default_device(devices[index]):
                return jax.block_until_ready(work(block))
        finally:
            free.put(index)

    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(count)
    try:
        for block in blocks:
            pending.append(pool.submit(run, block))
            if len(pending) > 4 * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        if stop:
            stop.set()
        pool.shutdown(cancel_futures=True)
