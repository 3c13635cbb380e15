"""The one training loop. It scans a learner's updates a chunk at a time, logs, saves and resumes.

Members are divided among the processes of a run, and within a process into blocks, whose states stay on the device
from the first chunk to the last. An accelerator maps over a wide block. A core is fastest on one member at a time,
which also makes a member's result independent of the others.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsched.learn.checkpoints import Checkpoint, load_checkpoint
from jaxsched.learn.learner import Cohort, Learner, Metrics, stack, take
from jaxsched.runtime import devices, hosts
from jaxsched.runtime.control import compiled
from jaxsched.runtime.native import in_cpu_form
from jaxsched.runtime.runs import save_tree

Progress = Callable[[int, int], None]

QUICK_SAVE = 0.1  # seconds. A checkpoint that takes longer is not written after every chunk,
SAVING_SHARE = 0.05  # but only often enough to take this share of the time.


class Learned(NamedTuple):
    weights: Any  # [members, ...]
    history: dict[str, np.ndarray]  # [members, chunks, ...] for each metric and evaluation


class Block(NamedTuple):
    """Members of one cohort that are trained by the same calls."""

    cohort: Cohort
    first: int  # the number in the run of the cohort's first member
    rows: range
    states: Any = None
    logged: Any = None  # of the last chunk


def _each_member(function: Callable[..., Any], *arguments: Any) -> Any:
    if len(jax.tree.leaves(arguments)[0]) > 1:
        return jax.vmap(function)(*arguments)
    return jax.tree.map(lambda leaf: leaf[None], function(*take(arguments, 0)))


def start(learner: Learner, starts: Any) -> Any:
    """The first state of each member."""
    return _each_member(learner.init, starts)


def _python_scan(function: Callable[[Any, Any], Any], state: Any, inputs: Any) -> Any:
    outputs = []
    for index in range(len(inputs[0])):
        state, output = function(state, take(inputs, index))
        outputs.append(output)
    return state, stack(outputs)


def run_chunk(learner: Learner, states: Any, steps: Any, batches: Any, scan: Any = jax.lax.scan) -> Any:
    """The updates `steps` of each member, and what they log. `steps` stays outside the members' axis."""

    def run(state: Any, batches: Any) -> tuple[Any, Metrics]:
        state = learner.with_scratch(state, take(batches, 0))
        state, metrics = scan(lambda state, inputs: learner.update(state, *inputs), state, (steps, batches))
        logged = {name: values.mean() if values.ndim == 1 else values for name, values in metrics.items()}
        return learner.without_scratch(state), logged

    return _each_member(run, states, batches)


def _started(block: Block) -> Block:
    learner = block.cohort.learner
    return block._replace(states=compiled(start, **learner.compiler_options)(learner, block.cohort.starts(block.rows)))


def _advanced(chunk: int, block: Block) -> Block:
    cohort, learner = block.cohort, block.cohort.learner
    steps = range(cohort.updates)[chunk * cohort.chunk : (chunk + 1) * cohort.chunk]
    threaded = learner.uses_threads and in_cpu_form()
    run = partial(run_chunk, scan=_python_scan) if threaded else compiled(run_chunk, **learner.compiler_options)
    states, logged = run(learner, block.states, np.array(steps, np.int32), cohort.batches(block.rows, steps))
    if cohort.evaluate:
        figures = cohort.evaluate(jax.vmap(learner.weights)(states), steps)
        logged |= {name: np.broadcast_to(value, len(block.rows)) for name, value in figures.items()}
    return block._replace(states=states, logged=logged)


def _own_blocks(cohorts: Sequence[Cohort], own: range) -> Iterator[Block]:
    first = 0
    for cohort in cohorts:
        rows = range(max(own.start - first, 0), min(own.stop - first, cohort.members))
        size = 1
        if not in_cpu_form():
            size = max(min(-(-len(rows) // devices.workers()), devices.most_that_fit(cohort.member_bytes)), 1)
        on_device = cohort._replace(learner=jax.device_put(cohort.learner))
        yield from (Block(on_device, first, part) for part in devices.cut(rows, size))
        first += cohort.members


def _map(work: Callable[[Block], Block], blocks: Sequence[Block]) -> list[Block]:
    """`work` on every block. One that exhausts its device's memory is split, and stays so."""

    def on_rows(block: Block, rows: range) -> Block:
        within = slice(rows.start - block.rows.start, rows.stop - block.rows.start)
        return work(block if rows == block.rows else block._replace(rows=rows, states=take(block.states, within)))

    return list(chain(*devices.map_blocks(lambda one: devices.in_halves(partial(on_rows, one), one.rows), blocks)))


def _gathered(parts: Sequence[Any], like: Callable[[], Any]) -> Any:
    """The parts of all the processes, joined on the host. A process with no part takes the structure from `like`."""
    leaves = chain(*hosts.exchange([jax.tree.leaves(jax.device_get(part)) for part in parts]))
    joined = [np.concatenate(column) for column in zip(*leaves, strict=True)]
    return jax.tree.unflatten(jax.tree.structure(parts[0] if parts else like()), joined)


def train(cohorts: Sequence[Cohort], checkpoint: Path | None = None, progress: Progress | None = None) -> Learned:
    """Train every member, going on from `checkpoint` if its file exists. `progress(done, total)` counts chunks.

    The cohorts have states of the same shapes and the same number of chunks. Their members are numbered in order.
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
            if progress:
                progress(chunk + 1, chunks)
        weights = [jax.vmap(block.cohort.learner.weights)(block.states) for block in blocks]
    return Learned(_gathered(weights, lambda: jax.eval_shape(model.learner.weights, one_state())), history)
