"""Running independent blocks of work on every core or accelerator of a machine."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from threading import Event
from typing import TypeVar

import jax

Block = TypeVar("Block")
Result = TypeVar("Result")


def on_cpu() -> bool:
    """Whether work goes to the CPU: for lack of an accelerator, or inside a `jax.default_device` that says so."""
    chosen = jax.default_device.value
    return (jax.default_backend() if chosen is None else getattr(chosen, "platform", chosen)) == "cpu"


def workers() -> int:
    """How many blocks run at once: one for each core that this process may use, or for each accelerator."""
    if not on_cpu():
        return jax.local_device_count()
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_blocks(work: Callable[[Block], Result], blocks: Iterable[Block], stop: Event | None = None) -> Iterator[Result]:
    """Yield `work(block)` for each block in order, with one block running on each worker.

    Compiled code releases the GIL, so threads fill the cores without a change to JAX's configuration. Only a few
    results wait at any time, and an interrupt stops after the blocks that are running; it sets `stop`, so that long
    blocks can return early.
    """
    count, devices = workers(), jax.local_devices(backend="cpu" if on_cpu() else None)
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
            if len(pending) > 2 * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        if stop:
            stop.set()
        pool.shutdown(cancel_futures=True)
