"""`best` on a fixed number of nodes: cycles of annealing, ever longer, each from the best solution so far."""

import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxsched.batch.best.anneal import Turn, anneal_chains
from jaxsched.batch.best.budget import Budget
from jaxsched.batch.best.proposals import guide_of, task_order
from jaxsched.batch.best.record import Record
from jaxsched.batch.best.starts import prices_of
from jaxsched.batch.blocks import padded_shape
from jaxsched.batch.problems.problem import Standing
from jaxsched.runtime import devices

FIRST_CYCLE = 2**19  # steps
LONGEST_TURN = 2**20  # steps, after which the chains share their records
CACHED_SIZES, DEAREST_STEP = 30_000, 4  # each doubling past so many sizes makes a proposal cost a step more, up to this


class Cycles:
    """The search of one kind of device."""

    def __init__(self, record: Record, budget: Budget) -> None:
        instance, self.record, self.budget = record.instance, record, budget
        prices, shape = prices_of(instance, record.bound), tuple(map(int, padded_shape(instance.tasks, instance.nodes)))
        least = (instance.sizes * prices).min(1) if instance.unrelated else instance.sizes
        typical, spacing = float(least.mean()) or 1.0, float(np.ptp(least)) / len(np.unique(least))
        unit = 1.0 if record.whole else typical * 1e-9
        self.scales = Standing(None, None, float(record.bound.value), unit, typical, spacing)
        self.step_cost = min((1 + instance.sizes.size // CACHED_SIZES).bit_length(), DEAREST_STEP)
        self.order = task_order(instance, record.bound.prices)
        ordered = replace(instance, sizes=instance.sizes[self.order])
        self.instance, self.guide = jax.device_put((ordered.padded(*shape), guide_of(ordered, prices, *shape)))

    def compile(self) -> None:
        self._turn(self._chains_at_record(), np.zeros((self.budget.groups, self.budget.chains)), 0, 0, 0, 0)

    def run(self, random: np.random.Generator) -> int:
        """Search until the budget ends or the record meets the bound. Returns the number of proposals."""
        budget, work, length = self.budget, 0, FIRST_CYCLE // self.budget.slowdown
        longest = max(LONGEST_TURN // budget.slowdown, 16 * len(self.order))
        while left := budget.left() // self.step_cost:
            chains, styles = self._chains_at_record(), random.random((budget.groups, budget.chains))
            done, planned = 0, length if left >= 3 * length else math.inf  # the last cycle takes all that is left
            while remaining := min(planned - done, budget.left() // self.step_cost):
                steps, whole, rank = int(min(remaining, longest)), done + remaining, self.record.rank
                seed = int(random.integers(2**32))
                chains, taken = self._turn(chains, styles, seed, steps, done / whole, (done + steps) / whole)
                done, work, budget.spent = done + steps, work + taken, budget.spent + steps * self.step_cost
                if budget.chains > 1 and self.record.rank < rank:  # short chains gain by joining the winner
                    chains = self._chains_at_record()
            length *= 2
        return work

    def _chains_at_record(self) -> list[Any]:
        start = np.zeros(self.instance.max_tasks, np.int32)
        start[: len(self.order)] = self.record.assignment[self.order]
        return [jax.device_put(np.tile(start, (self.budget.chains, 1)))] * self.budget.groups

    def _turn(
        self, chains: list[Any], styles: np.ndarray, seed: int, steps: int, begins: float, ends: float
    ) -> tuple[list[Any], int]:
        """Advance all groups, and offer their records in a fixed order. Returns the chains, and the steps of all."""
        record, seeds = self.record, np.random.default_rng(seed).integers(2**32, size=styles.shape, dtype=np.uint32)
        rank: Any = tuple(map(np.float64, record.rank))
        turn = Turn(steps, float(begins), float(ends), rank, record.goal, self.scales)

        def advance(group: int) -> Any:
            return anneal_chains(self.instance, self.guide, turn, chains[group], styles[group], seeds[group])

        ended, bests, taken = zip(*devices.map_blocks(advance, range(len(chains))), strict=True)
        for best in jax.device_get(bests):
            if best.rank < rank:
                assignment = np.empty_like(self.order)
                assignment[self.order] = best.assignment[: len(self.order)]
                record.offer(assignment)
        return list(ended), sum(map(int, taken))
