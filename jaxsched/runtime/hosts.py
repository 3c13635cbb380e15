"""One run on several processes. Each runs the same program, does its `share` of a loop, and fetches the others' rows.

Blocks are independent and results are small, so they travel through the coordinator's key-value store: no other port
opens, and no device waits for another. Call these functions from the main thread, in the same order in every process.
Outside `joined` they describe a run of one process, even in a program that uses `jax.distributed` for its own ends.
"""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxsched.errors import InputError

JOIN_SECONDS = 300
HEARTBEAT_SECONDS = 20  # after which a process counts as dead
FAILURE_SECONDS = 5  # that a failed process waits for the others to hear why
PIECE = 2**24  # bytes in a message


class OtherProcessError(InputError):
    """Another process of the run stopped."""


@dataclass
class _Run:
    store: Any = None
    index: int = 0
    count: int = 1
    round: int = 0  # of `exchange`
    posted: list[list[str]] = field(default_factory=list)  # the keys of the last two rounds


_run = _Run()


def count() -> int:
    return _run.count


def leads() -> bool:
    """Whether this is the process that prints and writes."""
    return _run.index == 0


def share(total: int) -> range:
    """This process's part of `range(total)`. It may be empty."""
    return range(-(-total * _run.index // _run.count), -(-total * (_run.index + 1) // _run.count))


def _post(message: dict[str, Any]) -> None:
    from flax.serialization import msgpack_serialize

    data, name = msgpack_serialize(message), f"jaxsched/{_run.round}/{_run.index}"
    pieces = {f"{name}-{i}": data[at : at + PIECE] for i, at in enumerate(range(0, len(data), PIECE))}
    pieces[name] = str(len(pieces)).encode()
    for key, piece in pieces.items():
        _run.store.key_value_set_bytes(key, piece)
    _run.posted.append(list(pieces))


def _wait_for(key: str) -> bytes:
    while True:  # a second at a time, so that an interrupt gets through
        try:
            return _run.store.blocking_key_value_get_bytes(key, 1000)
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise OtherProcessError(
                    "process 0 died; start all again, with --resume if they were training"
                ) from error


def _fetch(index: int) -> Any:
    from flax.serialization import msgpack_restore

    name = f"jaxsched/{_run.round}/{index}"
    message = msgpack_restore(b"".join(_wait_for(f"{name}-{i}") for i in range(int(_wait_for(name)))))
    if "failed" in message:
        raise OtherProcessError(f"process {index} stopped: {message['failed']}")
    return message["value"]


def exchange(value: Any) -> list[Any]:
    """Every process's value: dicts and lists of NumPy arrays, numbers, text and bytes. Nothing is unpickled."""
    if _run.count == 1:
        return [value]
    _post({"value": value})
    try:
        values = [value if index == _run.index else _fetch(index) for index in range(_run.count)]
    finally:
        _run.round += 1
    if len(_run.posted) > 1:  # all have posted in this round, so all have read the last
        for key in _run.posted.pop(0):
            _run.store.key_value_delete(key)
    return values


def fill_in(tree: Any, rows: range | np.ndarray) -> None:
    """Send these rows of each NumPy array in `tree` to the other processes, and write their rows into it."""
    if _run.count > 1:
        leaves, own = jax.tree.leaves(tree), np.asarray(rows, int)
        for theirs, *values in exchange([own, *(leaf[own] for leaf in leaves)]):
            for leaf, value in zip(leaves, values, strict=True):
                leaf[theirs] = value


def _slurm_gpu() -> list[int] | None:
    """This task's GPU among those it can see. JAX's own choice, the task's number, fails with `--gpus-per-task`."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not visible or "SLURM_LOCALID" not in os.environ or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    return [int(os.environ["SLURM_LOCALID"]) % len(visible.split(","))]


@contextmanager
def joined(coordinator: str | None, processes: int | None, process_id: int | None) -> Iterator[None]:
    """Join a run of several processes. Slurm supplies any argument that is None. An error here stops the others too."""
    global _run
    from jax._src.distributed import global_state

    jax.config.update("jax_cpu_collectives_implementation", None)  # it would listen in every process
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    asks_slurm = None in (coordinator, processes, process_id)
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        local_device_ids=_slurm_gpu() if asks_slurm else None,
        cluster_detection_method="slurm" if asks_slurm else "deactivate",
        initialization_timeout=JOIN_SECONDS,
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        shutdown_timeout_seconds=HEARTBEAT_SECONDS,
    )
    _run = _Run(global_state.client, global_state.process_id, global_state.num_processes)
    try:
        jax.local_devices()  # every process must take part in this first call
        yield
        exchange(None)  # process 0 may still be writing, for longer than JAX waits at exit
    except BaseException as error:
        if not isinstance(error, OtherProcessError):
            _post({"failed": str(error) or type(error).__name__})
        try:
            _run.store.wait_at_barrier("jaxsched/stopping", 1000 * FAILURE_SECONDS)
        except jax.errors.JaxRuntimeError:  # some are still busy, and JAX's own shutdown would wait and then abort
            atexit.register(os._exit, 2)
        raise
    finally:
        _run = _Run()
