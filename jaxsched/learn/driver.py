"""The one training loop. It scans a learner's updates a chunk at a time, logs, saves and resumes.

Members are divided among the processes of a run, and within a process into blocks, whose states stay on the device
from the first chunk to the last. An accelerator maps over a wide block, and a core takes one member at a time unless
the cohort says otherwise.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsched.learn.checkpoints import Checkpoint, History, load_checkpoint
from jaxsched.learn.learner import Cohort, Learner, map_members, take
from jaxsched.runtime import devices, hosts
from jaxsched.runtime.runs import save_tree

Progress = Callable[[int, int], None]

QUICK_SAVE = 0.1  # seconds, up to which a checkpoint is written after every chunk
SAVING_SHARE = 0.05  # of the run's time, which slower checkpoints are spaced to take


class Learned(NamedTuple):
    weights: Any  # [members, ...]
    history: dict[str, np.ndarray]  # [members, chunks, ...] for each metric and evaluation


class Block(NamedTuple):
    """Members of one cohort that are trained by the same calls."""

    cohort: Cohort
    first: int  # the index of the cohort's first member among all the run's
    rows: range
    states: Any = None
    logged: Any = None  # of the last chunk


@jax.jit
def _first_states(learner: Learner, starts: Any) -> Any:
    return map_members(learner.init, starts)


def _started(block: Block) -> Block:
    return block._replace(states=_first_states(block.cohort.learner, block.cohort.starts(block.rows)))


def _advanced(chunk: int, block: Block) -> Block:
    cohort, learner = block.cohort, block.cohort.learner
    steps = range(cohort.updates)[chunk * cohort.chunk : (chunk + 1) * cohort.chunk]
    states, logged = cohort.run(learner, block.states, np.array(steps, np.int32), cohort.batches(block.rows, steps))
    if cohort.evaluate:
        figures = cohort.evaluate(learner.all_weights(states), steps)
        logged |= {name: np.broadcast_to(value, len(block.rows)) for name, value in figures.items()}
    return block._replace(states=states, logged=logged)


def _own_blocks(cohorts: Sequence[Cohort], own: range) -> Iterator[Block]:
    first = 0
    for cohort in cohorts:
        rows = range(max(own.start - first, 0), min(own.stop - first, cohort.members))
        most = cohort.members_at_once if devices.on_cpu() else devices.most_that_fit(cohort.member_bytes)
        size = max(min(-(-len(rows) // devices.workers()), most), 1)
        on_device = cohort._replace(learner=jax.device_put(cohort.learner))
        yield from (Block(on_device, first, part) for part in devices.cut(rows, size))
        first += cohort.members


def _map(work: Callable[[Block], Block], blocks: Sequence[Block]) -> list[Block]:
    """`work` on every block. One that exhausts its device's memory is split for the rest of the run."""

    def on_rows(block: Block, rows: range) -> Block:
        within = slice(rows.start - block.rows.start, rows.stop - block.rows.start)
        return work(block if rows == block.rows else block._replace(rows=rows, states=take(block.states, within)))

    def in_parts(block: Block) -> list[Block]:
        return devices.halving_if_out_of_memory(partial(on_rows, block), block.rows)

    return list(chain(*devices.map_blocks(in_parts, blocks, abandon=True)))


def _gathered(parts: Sequence[Any], like: Callable[[], Any]) -> Any:
    """The parts of all the processes, joined on the host. A process with no part takes the structure from `like`."""
    leaves = chain(*hosts.exchange([jax.tree.leaves(jax.device_get(part)) for part in parts]))
    joined = [np.concatenate(column) for column in zip(*leaves, strict=True)]
    return jax.tree.unflatten(jax.tree.structure(parts[0] if parts else like()), joined)


def train(
    cohorts: Sequence[Cohort],
    checkpoint: Path | None = None,
    progress: Progress | None = None,
    on_chunk: Callable[[History, int], None] | None = None,
) -> Learned:
    """Train every member, going on from `checkpoint` if its file exists. `progress(done, total)` counts chunks.

    `on_chunk(history, done)` is given what has been logged so far. The cohorts have states of the same shapes and the
    same number of chunks. Their members are numbered in order.
    """
    model, members = cohorts[0], sum(cohort.members for cohort in cohorts)
    chunks, own = -(-model.updates // model.chunk), hosts.share(members)

    @cache
    def one_state() -> Any:
        return jax.eval_shape(type(model.learner).init, model.learner, take(model.starts(range(1)), 0))

    with devices.cpu_if_narrow(len(own), model.members_per_core):
        blocks = list(_own_blocks(cohorts, own))
        if checkpoint and checkpoint.exists():
            stored, history, done = load_checkpoint(checkpoint, one_state(), members)
            places = (slice(block.first + block.rows.start, block.first + block.rows.stop) for block in blocks)
            blocks = [block._replace(states=take(stored, at)) for block, at in zip(blocks, places, strict=True)]
        else:
            blocks, history, done = _map(_started, blocks), {}, 0

        next_save = 0.0
        for chunk in range(done, chunks):
            blocks = _map(partial(_advanced, chunk), blocks)
            news = hosts.exchange([time.monotonic() >= next_save, [jax.device_get(block.logged) for block in blocks]])
            saves, logged = news[0][0], [part for _, parts in news for part in parts]  # the first process decides
            for name in logged[0]:
                values = np.concatenate([part[name] for part in logged])
                if name not in history:
                    history[name] = np.full((members, chunks, *values.shape[1:]), np.nan)
                history[name][:, chunk] = values
            if checkpoint and saves:
                began = time.monotonic()
                states = _gathered([block.states for block in blocks], one_state)
                save_tree(checkpoint, Checkpoint(states, history, chunk + 1))
                seconds = time.monotonic() - began
                next_save = began + (seconds / SAVING_SHARE if seconds > QUICK_SAVE else 0)
            if on_chunk:
                on_chunk(history, chunk + 1)
            if progress:
                progress(chunk + 1, chunks)
        weights = [block.cohort.learner.all_weights(block.states) for block in blocks]
    return Learned(_gathered(weights, lambda: jax.eval_shape(model.learner.weights, one_state())), history)
