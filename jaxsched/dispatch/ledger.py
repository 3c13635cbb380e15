"""Which jobs are unfinished on each machine: needed for queue limits and for policies that count.

Under FIFO a job's whole fate is known when it is placed, and a machine's waiting jobs leave its queue in order. So
each queue is a linked list of leaving times, with a row for each job of the stream: it cannot overflow, and a step
costs the same however long the queues are. A waiting job starts when the last job of its slot ends, so its entry also
reports that job's response.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsched.dispatch.policy import machine_index, one_hot, pick
from jaxsched.dispatch.precision import add_exactly
from jaxsched.runtime.devices import on_cpu

NONE = -1.0


class Entry(NamedTuple):
    """A waiting job."""

    row: Array
    leaves: Array  # on the stream's clock
    leaves_residue: Array
    ended: Array  # the response of the job that finishes as this one leaves the queue, or NONE


class Finished(NamedTuple):
    """The jobs that finished since the last arrival; [machines, streams]."""

    count: Array
    total: Array
    peak: Array

    def add(self, response: Array) -> "Finished":
        """Add `response` [any, machines, streams], skipping NONE."""
        real = response >= 0
        return Finished(
            self.count + real.sum(axis=0, dtype=jnp.int32),
            self.total + jnp.where(real, response, 0).sum(axis=0),
            jnp.maximum(self.peak, response.max(axis=0)),
        )


class Ledger(NamedTuple):
    clock: Array  # [streams]
    clock_residue: Array
    row: Array  # the arriving job's
    response: Array  # [slots, machines, streams]: of each slot's last job, or NONE once that has finished
    waiting: Array  # [machines, streams]
    head: Entry  # [machines, streams]
    tail: Array  # [machines, streams]: the row of the last waiting job
    follower: Array  # [jobs, streams, 4]: the entry that comes after each row's, as raw bits


def empty_ledger(slots: int, machines: int, streams: int, jobs: int) -> Ledger:
    def zeros(dtype: type, shape: tuple[int, ...] = (machines, streams)) -> Array:
        return jnp.zeros(shape, dtype)

    return Ledger(
        clock=zeros(jnp.float32, (streams,)),
        clock_residue=zeros(jnp.float32, (streams,)),
        row=zeros(jnp.int32, ()),
        response=jnp.full((slots, machines, streams), NONE, jnp.float32),
        waiting=zeros(jnp.int32),
        head=Entry(zeros(jnp.int32), zeros(jnp.float32), zeros(jnp.float32), zeros(jnp.float32)),
        tail=zeros(jnp.int32),
        follower=zeros(jnp.int32, (jobs, streams, 4)),
    )


def unfinished(ledger: Ledger) -> Array:
    return ledger.waiting + (ledger.response >= 0).sum(axis=0, dtype=jnp.int32)


def advance(ledger: Ledger, gap: Array, backlog: Array) -> tuple[Ledger, Finished]:
    """Move on by `gap`, after which the slots have `backlog`, and strike off the jobs that have left."""
    clock, residue = add_exactly(ledger.clock, ledger.clock_residue, gap)
    idle = backlog.min(axis=0) <= 0
    stream, index = jnp.arange(len(gap)), machine_index(ledger.waiting)

    def due(waiting: Array, head: Entry) -> Array:
        """Each stream's first machine whose longest-waiting job has left, or one past the last machine."""
        left = idle | ((head.leaves - clock[None]) + (head.leaves_residue - residue[None]) <= 0)
        return jnp.where((waiting > 0) & left, index, len(index)).min(axis=0)

    # Each pass takes one job off a queue of every stream that has one due, so the queues' lengths bound the loop.
    def pop(carry: tuple[Array, Array, Entry, Finished]) -> tuple[Array, Array, Entry, Finished]:
        machine, waiting, head, finished = carry
        leaving = one_hot(machine, waiting)
        finished = finished.add(jnp.where(leaving, head.ended, NONE)[None])
        bits = ledger.follower.at[pick(head.row, leaving), stream].get(mode="promise_in_bounds")
        follower = Entry(bits[..., 0], *(jax.lax.bitcast_convert_type(bits[..., i], jnp.float32) for i in (1, 2, 3)))
        head = jax.tree.map(lambda new, old: jnp.where(leaving, new[None], old), follower, head)
        waiting = waiting - leaving.astype(jnp.int32)
        return due(waiting, head), waiting, head, finished

    nothing = Finished(jnp.zeros_like(ledger.waiting), jnp.zeros_like(backlog[0]), jnp.zeros_like(backlog[0]))
    start = due(ledger.waiting, ledger.head), ledger.waiting, ledger.head, nothing
    _, waiting, head, finished = jax.lax.while_loop(lambda carry: (carry[0] < len(index)).any(), pop, start)
    finished = finished.add(jnp.where(backlog <= 0, ledger.response, NONE))
    response = jnp.where(backlog <= 0, NONE, ledger.response)
    return ledger._replace(clock=clock, clock_residue=residue, response=response, waiting=waiting, head=head), finished


def enter(ledger: Ledger, machine: Array, slot: Array, wait: Array, response: Array) -> Ledger:
    """Record a job that stays `wait` in the queue of `machine` and then runs in `slot`, if any; both are one-hot."""
    ended = jnp.where(slot, ledger.response, NONE).max(axis=(0, 1))
    entry = Entry(jnp.full(wait.shape, ledger.row), *add_exactly(ledger.clock, ledger.clock_residue, wait), ended)
    joins = machine & (wait > 0)[None]
    first = joins & (ledger.waiting == 0)
    # A job with no one before it writes to its own row, which nothing has linked from yet.
    before = pick(ledger.tail - ledger.row, joins & ~first) + ledger.row
    bits = jnp.stack([jax.lax.bitcast_convert_type(field, jnp.int32) for field in entry], axis=-1)
    return ledger._replace(
        row=ledger.row + 1,
        response=jnp.where(slot, response[None, None], ledger.response),
        waiting=ledger.waiting + joins.astype(jnp.int32),
        head=jax.tree.map(lambda new, old: jnp.where(first, new[None], old), entry, ledger.head),
        tail=jnp.where(joins, ledger.row, ledger.tail),
        follower=_write_rows(ledger.follower, before, bits),
    )


def _write_rows(table: Array, rows: Array, values: Array) -> Array:
    """Set each stream's row of `table` [rows, streams, fields]."""
    if not on_cpu():
        return table.at[rows, jnp.arange(len(rows))].set(values, mode="promise_in_bounds")

    # A scatter could not be part of a native loop.
    def write(stream: Array, table: Array) -> Array:
        corner = rows[stream], stream, 0
        return jax.lax.dynamic_update_slice(table, values[stream][None, None], corner, allow_negative_indices=False)

    return jax.lax.fori_loop(0, len(rows), write, table)
