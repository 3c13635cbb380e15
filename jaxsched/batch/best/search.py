"""`best` from end to end: first solutions, the pool's rules, and a search on the cores, the accelerators or both."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from contextvars import copy_context
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsched.batch.best.budget import Budget
from jaxsched.batch.best.cycles import Cycles
from jaxsched.batch.best.descent import Descent
from jaxsched.batch.best.record import Record
from jaxsched.batch.best.starts import starts
from jaxsched.batch.instance import Instance
from jaxsched.batch.pool import compile_pool, past_limits, run_pool
from jaxsched.batch.problems.problem import Bound
from jaxsched.batch.registry import RULES, VECTOR_RULES, find_algorithm
from jaxsched.runtime import devices

# The pool's rules take tasks x nodes x resources steps. They are tried if that is at most RULE_STEPS, or if they would
# end in the time that is left at RULE_STEPS_PER_SECOND.
RULE_STEPS, RULE_STEPS_PER_SECOND = 40_000_000, 20_000_000


class Found(NamedTuple):
    assignment: np.ndarray
    work: int  # proposals weighed
    compile_seconds: float  # by which a deadline has moved


def _offer_rules(record: Record, seed: int) -> None:
    instance, seconds = record.instance, record.seconds_left()
    tasks, nodes = int(instance.tasks), int(instance.nodes)
    steps = instance.sizes.size * (1 if instance.unrelated else nodes)
    if steps > max(RULE_STEPS, RULE_STEPS_PER_SECOND * seconds if seconds < math.inf else 0):
        return
    rules = [rule for rule in map(find_algorithm, (*RULES, *VECTOR_RULES)) if instance.problem in rule.problems]
    rules = [rule for rule in rules if not past_limits(rule, tasks, nodes)]
    with record.clock_stopped():
        compile_pool(instance, rules)
    assignments = run_pool(instance, rules, seed=seed, assignments=True).assignment
    assert assignments is not None
    for assignment in assignments[0]:
        record.offer(assignment)


def _places(record: Record) -> list[Callable[[], AbstractContextManager[Any]]]:
    """Where to search. Long chains need the cores, and two devices that share a record make it depend on the clock."""
    if not devices.may_choose_device():
        return [nullcontext]
    return [devices.use_cpu] if record.deadline == math.inf else [nullcontext, devices.use_cpu]


def _search(record: Record, seed: int) -> int:
    places, searches = _places(record), []
    for place in places:
        with place(), jax.enable_x64(True):
            budget = Budget(record, accelerator=not devices.on_cpu())
            searches.append((Descent if record.instance.kind.packing else Cycles)(record, budget))
            with record.clock_stopped():
                searches[-1].compile()

    def run(index: int) -> int:
        with places[index](), jax.enable_x64(True):
            searches[index].budget.begin()
            return searches[index].run(np.random.default_rng([seed, index]))

    with ThreadPoolExecutor() as threads:
        others = [threads.submit(copy_context().run, run, index) for index in range(1, len(places))]
        try:
            work = run(0)
        finally:
            record.stop.set()
        return work + sum(other.result() for other in others)


def best(instance: Instance, whole: bool, bound: Bound, deadline: float, seed: int) -> Found:
    """The best assignment found for an instance from `in_units`.

    `deadline` is a time of `time.perf_counter`. If it is infinite, the search takes a fixed number of steps.
    """
    instance = instance.kind.searchable(instance)
    record, work = Record(instance, whole, bound, deadline), instance.sizes.size
    with devices.use_cpu():  # one thread of a GPU would take far longer
        devices.mark_used()
        half = record.seconds_left() / 2 if deadline < math.inf else 0
        for start in starts(instance, bound):
            record.offer(start)
            if record.seconds_left() <= half:
                break
        if not record.stop.is_set() and instance.nodes > 1:
            _offer_rules(record, seed)
    if record.seconds_left() and instance.nodes > 1:
        work += _search(record, seed)
    return Found(instance.kind.finished(instance, record.assignment), work, record.stopped_seconds)
