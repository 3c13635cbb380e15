"""One policy's search for the cheapest target utilization of an autoscaler.

A higher target does not always fail sooner or cost less, because the autoscaler's steps meet the bursts differently.
So the search does not bisect: it runs the targets from the highest down.

A real autoscaler measures utilization a little wrongly, so a target passes only if it also does when read too low.
"""

import math
from dataclasses import dataclass, field, replace

from jaxsched.api.judge import Judge
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.report.results import Row, expense

STEPS, MOST = 20, 90  # of the targets: they go up to the utilization of a full machine, or to that many requests
DEARER = 1.25  # the search ends at a target that costs this many times the cheapest one that passed
MISREADING = 1.02  # reading utilization 2% too low has the effect of a target this many times as high
SHOWN_ABOVE = 3  # targets above the answer that are run to the end for the report


def with_target(fleet: Fleet, target: float) -> Fleet:
    assert fleet.autoscale
    return replace(fleet, autoscale=replace(fleet.autoscale, target=target))


@dataclass
class TargetSearch:
    """Judges `fleet` at each target. All its other settings stay."""

    judge: Judge
    fleet: Fleet
    tried: dict[float, bool] = field(default_factory=dict)  # whether each target passed, from the highest down

    def passes(self, target: float) -> bool:
        """Whether the SLOs hold even on low readings, and full machines are then still enough to add another."""
        assert self.fleet.autoscale
        if target * MISREADING * (1 + self.fleet.autoscale.tolerance) >= self.fleet.full_utilization:
            return False
        return all(self.judge.passes(with_target(self.fleet, one)) for one in (target, target * MISREADING))

    def cheapest(self, every_target: bool) -> float | None:
        """The target that passes at the least cost, and of several such the lowest."""
        assert self.fleet.autoscale and self.fleet.autoscale.target
        best: tuple[tuple[float, float], float] | None = None
        percents = (100 * min(self.fleet.full_utilization, MOST) * step / STEPS for step in range(1, STEPS + 1))
        targets = {max(math.floor(percent + 1e-9), 1) / 100 for percent in percents}
        for target in sorted({*targets, self.fleet.autoscale.target}, reverse=True):
            self.tried[target] = self.passes(target)
            if self.tried[target]:
                spent = expense(self.figures(target))
                best = min(best or (spent, target), (spent, target))
                if not every_target and spent > tuple(DEARER * amount for amount in best[0]):
                    break
        return best and best[1]

    def figures(self, target: float) -> Row:
        found = self.judge.run(with_target(self.fleet, target), to_the_end=True)
        return {"target": target, **(found or {}), "passes": self.passes(target)}

    def above(self, target: float) -> list[float]:
        """The higher targets that were tried, nearest first."""
        return sorted(other for other in self.tried if other > target)

    def targets_tried(self, answer: float | None) -> list[Row]:
        """A row for each target tried. Those that passed, and those just above `answer`, have their figures."""
        near = self.above(answer)[:SHOWN_ABOVE] if answer else []
        return [
            self.figures(target) if passed or target in near else {"target": target, "passes": False}
            for target, passed in sorted(self.tried.items())
        ]
