"""Small HTTP backends: `GET /0.05` works for 0.05 s.

Run as `backend.py sleep|compute PORT:SLOTS...`. It listens on loopback once it reads a line, and ends with its input.
"""

import asyncio
import gc
import hashlib
import os
import sys
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

BLOCK = bytes(65536)  # hashing this much releases Python's lock, so that the kernel alone shares out the core
MOST_THREADS = 256

Work = Callable[[float], Awaitable[None]]


def sleeping(slots: int) -> Work:
    """Requests take the slots in order of arrival."""
    free = asyncio.Semaphore(slots)

    async def work(seconds: float) -> None:
        async with free:
            await asyncio.sleep(seconds)

    return work


def _compute(seconds: float) -> None:
    start = time.thread_time()
    while time.thread_time() - start < seconds:
        hashlib.sha256(BLOCK)


def computing(slots: int) -> Work:
    """Every request computes at once, in its own thread, on the cores of this process.

    The threads give way to the proxy and the client, which would have machines of their own.
    """
    give_way = partial(os.sched_setscheduler, 0, os.SCHED_IDLE, os.sched_param(0))
    threads = ThreadPoolExecutor(MOST_THREADS, initializer=give_way)
    return lambda seconds: asyncio.wrap_future(threads.submit(_compute, seconds))


async def _answer(work: Work, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
        while True:
            path = (await reader.readuntil(b"\r\n\r\n")).split(b" ", 2)[1]
            await work(float(path[1:]))
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
    writer.close()


async def serve(kind: str, *machines: str) -> None:
    await asyncio.to_thread(sys.stdin.readline)
    for machine in machines:
        port, slots = map(int, machine.split(":"))
        work = {"sleep": sleeping, "compute": computing}[kind](slots)
        await asyncio.start_server(partial(_answer, work), "127.0.0.1", port, reuse_address=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    gc.freeze()
    asyncio.run(serve(*sys.argv[1:]))
