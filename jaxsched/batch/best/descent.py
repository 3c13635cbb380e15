"""`best` on the packing problems: close some nodes, overfill the others with their tasks, and remove the overload.

The search sees a window of nodes at a time. A small instance is one window. A large one is cut into new windows in
every round, around the nodes that are still overloaded.
"""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxsched.batch.best.budget import Budget
from jaxsched.batch.best.overload import PLACES, Style, Window, relieve_windows
from jaxsched.batch.best.record import Record, host_loads
from jaxsched.batch.best.starts import bulk, packed
from jaxsched.batch.problems.bin_packing import by_resource
from jaxsched.runtime import devices

MOST_TASKS_OF_A_NODE = 31  # in one window of several, so that it has room for 8 nodes; the node's other tasks stay put
FEWEST_STEPS, MOST_STEPS, MOST_STEPS_OF_SEVERAL = 256, 65_536, 4_096  # of a window in one round
WINDOWS_PER_GROUP = 64  # in one round, at most, unless a group has more chains
# What things cost, in the budget's steps: a step of the search, and as much again for each resource; cutting a window
# and calling the search on it; and the host's work in a round for each task.
STEP_COST, WINDOW_COST, TASK_COST = 4, 4_000, 2


def _rows(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)


class Descent:
    """The search of one kind of device."""

    def __init__(self, record: Record, budget: Budget) -> None:
        self.record, self.budget = record, budget
        self.sizes, self.capacity = by_resource(record.instance)
        self.step_cost = STEP_COST * (1 + len(self.capacity))
        # float32 is twice as fast, and exact for whole numbers up to eight times such a capacity.
        short = record.whole and self.capacity.max() <= 2**21 and not (self.capacity % 1).any()
        self.dtype = np.float32 if short else np.float64
        self.steps_taken = 0

    def compile(self) -> None:
        start, random = self.record.assignment, np.random.default_rng(0)
        windows, _, _ = self._windows(start, self._over(start, start.max() + 1), random)
        self._relieved(_rows(windows, slice(1)), 0, 0, random)

    def run(self, random: np.random.Generator) -> int:
        """Search until the budget ends or the record meets the bound. Returns the number of moves and swaps weighed."""
        record, stride = self.record, max(int(self.record.objective) // 16, 1)
        while left := self.budget.left():
            used = int(record.objective)
            closed = max(min(stride, int(used - record.bound.value) // 2), 1)
            nodes = int(record.instance.nodes) if record.excess else used - closed
            # Closing several nodes may be asking too much, so such an attempt gets only a share of the budget.
            end = np.inf if closed == 1 or record.excess else self.budget.spent + left / 4
            if not self._attempt(nodes, end, random):
                stride = max(closed // 4, 1)
        return self.steps_taken * PLACES

    def _over(self, assignment: np.ndarray, nodes: int) -> np.ndarray:
        """Each node's load less the capacity, as [nodes, resources]."""
        loads = host_loads(replace(self.record.instance, nodes=nodes), assignment)
        return loads.reshape(len(loads), -1) - self.capacity[None]

    def _attempt(self, nodes: int, end: float, random: np.random.Generator) -> bool:
        """Try to fit all tasks on so many nodes before the budget has spent `end`, and say whether that is done."""
        record, budget, start = self.record, self.budget, self.record.assignment
        fullest_first = np.argsort(-np.bincount(start, bulk(self.sizes, self.capacity), nodes), kind="stable")
        assignment = np.argsort(fullest_first)[start]
        assignment = np.where(assignment < nodes, assignment, random.integers(nodes, size=len(start)))
        budget.spent += TASK_COST * len(start)
        steps, overloaded_before = FEWEST_STEPS, np.inf
        while (overloaded := ((over := self._over(assignment, nodes)) > 0).any(1)).any():
            if record.excess:
                record.offer(assignment)
            elif record.objective <= nodes:  # by another kind of device
                return True
            if (left := min(budget.left(), end - budget.spent)) <= 0:
                self._salvage(assignment, over)
                return False
            windows, tasks, numbers = self._windows(assignment, over, random)
            alone, calls = len(assignment) + nodes <= PLACES, -(-len(tasks) // (budget.groups * budget.chains))
            # A round is never so long that the end of the budget would pass unnoticed.
            most = min(left / 4 / calls / self.step_cost, MOST_STEPS if alone else MOST_STEPS_OF_SEVERAL)
            steps = int(max(min(steps, most), FEWEST_STEPS))
            found = np.take_along_axis(numbers, self._relieved(windows, steps, alone * steps // 4, random), 1)
            assignment[tasks[windows.is_task]] = found[windows.is_task]
            steps *= 2 if overloaded.sum() > 0.8 * overloaded_before else 1  # rounds grow while they gain little
            overloaded_before = overloaded.sum()
        record.offer(assignment)
        return True

    def _salvage(self, assignment: np.ndarray, over: np.ndarray) -> None:
        """Offer what a failed attempt has reached, with the tasks of its overloaded nodes packed anew."""
        loose = (over[assignment] > 0).any(1)
        assignment[loose] = len(over) + packed(self.sizes[loose], self.capacity)
        used, assignment = np.unique(assignment, return_inverse=True)
        if len(used) <= self.record.instance.nodes:
            self.record.offer(assignment)

    def _choose_nodes(self, over: np.ndarray, places: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
        """The nodes of each window: its share of the overloaded ones, among others that are likely to have room."""
        if places.sum() <= PLACES:
            return [np.arange(len(places))]
        shares = over / self.capacity[None]
        overloaded, most = (over > 0).any(1), max(self.budget.chains, WINDOWS_PER_GROUP) * self.budget.groups
        count = max(min(overloaded.sum(), most, places.sum() // PLACES), 1)
        # Half the chance is even, and half follows the room in the resources that are short.
        room = (np.maximum(-shares, 0) * np.maximum(shares, 0).sum(0)).sum(1)
        priority = random.exponential(size=len(places)) / (room + room.mean() + 1e-300)
        ranked = np.argsort(np.where(overloaded, -random.random(len(places)), priority), kind="stable")
        hands = [ranked[first::count][:PLACES] for first in range(count)]
        return [hand[np.cumsum(places[hand]) <= PLACES] for hand in hands]

    def _windows(
        self, assignment: np.ndarray, over: np.ndarray, random: np.random.Generator
    ) -> tuple[Window, np.ndarray, np.ndarray]:
        """A batch of windows; the task at each of their places; and the node that each of their node numbers means."""
        counts = np.bincount(assignment, minlength=len(over))
        taken = counts if len(assignment) + len(over) <= PLACES else np.minimum(counts, MOST_TASKS_OF_A_NODE)
        hands = self._choose_nodes(over, taken + 1, random)
        members = random.permutation(np.flatnonzero(np.isin(assignment, np.concatenate(hands))))
        members = members[np.argsort(assignment[members], kind="stable")]
        firsts = np.searchsorted(assignment[members], np.arange(len(over)))
        tasks, node, numbers = np.full((3, len(hands), PLACES), -1)
        for window, hand in enumerate(hands):
            # Each node's own place comes first, and then its tasks. The places are shuffled to make ties fair.
            local = np.repeat(np.arange(len(hand)), taken[hand] + 1)
            rank, places = (
                np.arange(len(local)) - np.searchsorted(local, local),
                random.permutation(PLACES)[: len(local)],
            )
            tasks[window, places[rank > 0]] = members[(firsts[hand[local]] + rank - 1)[rank > 0]]
            node[window, places], numbers[window, : len(hand)] = local, hand
        sizes = np.where(tasks[..., None] >= 0, self.sizes[tasks], 0)
        overs = np.where(node[..., None] >= 0, over[np.take_along_axis(numbers, node, 1)], 0)
        sizes, overs = (np.ascontiguousarray(each.mT, self.dtype) for each in (sizes, overs))
        capacity = np.tile(self.capacity.astype(self.dtype), (len(hands), 1))
        return Window(sizes, overs, node.astype(np.int32), tasks >= 0, capacity), tasks, numbers

    def _relieved(self, windows: Window, steps: int, settling: int, random: np.random.Generator) -> np.ndarray:
        """The best nodes found for each window's places. Chains to spare search the same windows in other styles."""
        count, budget = len(windows.node), self.budget
        at_once = budget.groups * budget.chains
        searched = np.arange(-(-count // at_once) * at_once) % count

        def between(low: float, high: float) -> np.ndarray:
            return (low * (high / low) ** random.random(len(searched))).astype(np.float32)

        seeds = random.integers(2**32, size=len(searched), dtype=np.uint32)
        settlings = np.full(len(searched), settling, np.int32)
        styles = Style(seeds, between(0.01, 0.1), between(0.03, 0.2), between(0.0002, 0.001), settlings)

        def search(calls: np.ndarray) -> list[Any]:
            return [relieve_windows(_rows(windows, searched[own]), _rows(styles, own), steps) for own in calls]

        groups = devices.map_blocks(search, np.arange(len(searched)).reshape(budget.groups, -1, budget.chains))
        least, best, taken = map(np.concatenate, zip(*(call for group in groups for call in group), strict=True))
        self.steps_taken += int(taken.sum())
        longest = taken.reshape(budget.groups, -1, budget.chains).max(2).sum(1).max()
        host = WINDOW_COST * (count + budget.groups) + TASK_COST * self.sizes.size
        budget.spent += int(longest) * self.step_cost + host // budget.slowdown
        order = np.lexsort((least, searched))
        return best[order[np.searchsorted(searched[order], np.arange(count))]]
