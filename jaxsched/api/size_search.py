"""One policy's search for its smallest fleet.

More machines are not always better: the next one may be slow or of another type, and a random policy draws anew. So
this search runs every size in turn, as far as its caller finds that worth the time.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import combinations_with_replacement
from typing import Final, Literal

import numpy as np

from jaxsched.api.deployment_search import fewest
from jaxsched.api.judge import Judge
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.model.operations import Outage
from jaxsched.report.results import Row

LOAD_STEP, MOST_LOAD = 1.01, 16  # factors on the arrival rate, in the search for a fleet's headroom
ZONE: Final = "zone"
Spare = int | Literal["zone"]  # how many machines may be down, or that any one zone may be


def _without_zone(fleet: Fleet, zone: int) -> Fleet:
    """The machines of the other zones. They keep the fleet's scheduled outages, except those of the missing zone."""
    group_of = np.repeat(range(len(fleet.groups)), [group.count for group in fleet.groups])
    left = np.bincount(group_of[np.arange(fleet.machines) % fleet.zones != zone], minlength=len(fleet.groups))
    others = replace(fleet, outages=[one for one in fleet.outages if one.zone != zone]).with_counts(left.tolist())

    def renumbered(outage: Outage) -> Outage:
        if outage.zone is None:
            return outage
        if fleet.zones == 2:
            return replace(outage, zone=None, count=others.machines)
        return replace(outage, zone=outage.zone - (outage.zone > zone))

    return replace(others, zones=fleet.zones - 1, outages=[*map(renumbered, others.outages)])


def remnants(fleet: Fleet, spare: Spare) -> Iterator[Fleet]:
    """What is left of `fleet` after each way to lose a zone or up to `spare` machines, largest losses first."""
    if spare == ZONE:
        yield from (_without_zone(fleet, zone) for zone in range(min(fleet.zones, fleet.machines)))
    for down in range(0 if spare == ZONE else spare, -1, -1):
        for lost in combinations_with_replacement(range(len(fleet.groups)), down):
            left = [group.count - lost.count(index) for index, group in enumerate(fleet.groups)]
            if min(left) >= 0:
                yield fleet.with_counts(left)


def with_spares(working: int, like: Fleet, spare: Spare) -> int:
    """The fewest machines of which this many are left after any loss."""
    return math.ceil(working * like.zones / (like.zones - 1)) if spare == ZONE else working + spare


@dataclass
class Search:
    """Judges fleets in the proportions of `like`."""

    judge: Judge
    like: Fleet
    spare: Spare
    tried: dict[int, bool] = field(default_factory=dict)  # whether each size passed

    @property
    def least(self) -> int:
        """The smallest size that leaves a machine after every loss."""
        return with_spares(1, self.like, self.spare)

    def _first_failure(self, machines: int, load: float = 1.0) -> Fleet | None:
        fleets = remnants(self.like.resized(machines), self.spare)
        return next((fleet for fleet in fleets if not self.judge.passes(fleet, load)), None)

    def passes(self, machines: int) -> bool:
        """Whether this size meets every SLO, whichever machines are down."""
        self.tried[machines] = self._first_failure(machines) is None
        return self.tried[machines]

    def headroom(self, machines: int) -> float:
        """How much faster jobs could arrive at the smallest fleet, as a share, to within 1% of the rate."""

        def fails(steps: int) -> bool:
            return self._first_failure(machines, LOAD_STEP**steps) is not None

        # One machine fewer failed, so about half a machine is likely to be spare.
        guess, most = (math.ceil(math.log(load, LOAD_STEP)) for load in (1 + 0.5 / machines, MOST_LOAD))
        failing = fewest(fails, guess, most)
        return (MOST_LOAD if failing is None else LOAD_STEP ** (failing - 1)) - 1

    def figures(self, machines: int) -> Row:
        """The figures at this size, after a loss of machines that fails an SLO or, if none does, the worst loss."""
        if self.passes(machines):
            fleets = [*remnants(self.like.resized(machines), self.spare)]
            most_left = machines - (1 if self.spare == ZONE else self.spare)
            fleets = [fleet for fleet in fleets if fleet.machines <= most_left]
        else:
            fleets = [self._first_failure(machines) or self.like]
        sign = -1 if self.judge.slos[0].measure == "success" else 1
        results = [found for fleet in fleets if (found := self.judge.run(fleet, to_the_end=True))]
        worst = max(results, key=lambda row: (sign * row["slo_value"], row["mean_response"]), default={"passes": False})
        return {"machines": machines, **worst}

    def smallest(self, first: int, last: int, most: int) -> int | None:
        """The smallest size from `first` to `most` that passes.

        Past `last`, the sizes go on only as far as the first that passes of `probes(last, most)`.
        """
        if found := next(filter(self.passes, range(first, last + 1)), None):
            return found
        if ceiling := next(filter(self.passes, probes(last, most)), None):
            return next(filter(self.passes, range(last + 1, ceiling + 1)))
        return None

    def bisected(self, first: int, last: int, most: int) -> int | None:
        """The smallest size from `first` to `most` that passes, if past `last` more machines do no worse."""
        if found := next(filter(self.passes, range(first, min(last, most) + 1)), None):
            return found
        first = max(first, last + 1)
        return fewest(lambda size: size >= first and self.passes(size), first, most)

    def sizes_tried(self, answer: int | None, most: int) -> list[Row]:
        """A row for each size that was tried. Those around `answer` are run to the end, and have their figures."""
        if answer:
            step = math.ceil(answer / 25)
            near = range(answer - 4 * step, min(answer + 2 * step, most) + 1, step)
            whole = {size: self.figures(size) for size in {*near, answer - 1} if size >= self.least}
        else:
            whole = {}
        return [whole.get(size, {"machines": size, "passes": passed}) for size, passed in sorted(self.tried.items())]


def probes(last: int, most: int) -> list[int]:
    """The sizes that double from `last`, and `most`."""
    return [min(last << doubling, most) for doubling in range(1, math.ceil(math.log2(most / last)) + 1)]
