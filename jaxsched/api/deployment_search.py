"""The fewest replicas of one kind, or of a prefill kind and a decode kind, that meet some SLOs.

Replicas of a kind are alike, so more of them are taken to do no worse. The search can then skip sizes.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jaxsched.api.judge import Judge
from jaxsched.dispatch.analysis.load import offered_load
from jaxsched.dispatch.analysis.size_bounds import size_bound
from jaxsched.dispatch.model.fleet import Fleet, Group

AMPLE = 4  # a pool with this many times the replicas that could just keep up hardly delays a request
FIRST_STRIDE = 0.1  # of the least size


def fewest(passes: Callable[[int], bool], first: int, most: int) -> int | None:
    """The least number from 1 to `most` that passes, by strides that double from a `first` guess and then halve."""
    failed, tried, stride = 0, min(first, most), max(round(FIRST_STRIDE * first), 1)
    while tried > failed and not passes(tried):
        failed, tried, stride = tried, min(tried + stride, most), 2 * stride
    if tried <= failed:
        return None
    if not failed and (tried == 1 or not passes(tried - 1)):
        return tried
    return failed + 1 + bisect_left(range(failed + 1, tried), True, key=passes)


def fleet_of(groups: Sequence[Group], counts: Sequence[int]) -> Fleet:
    return Fleet([replace(group, count=count) for group, count in zip(groups, counts, strict=True)])


def _key(groups: Sequence[Group]) -> tuple[Any, ...]:
    return tuple((group.gpu, group.tensor_parallel, group.role) for group in groups)


def holds_context(groups: Sequence[Group]) -> bool:
    """Whether each replica holds the model's whole context, so that no larger one would reject less."""
    return all(one.deployment and one.server.longest == one.deployment.model.context_tokens for one in groups)


@dataclass
class DeploymentSearch:
    judge: Judge
    most: int  # replicas in a pool
    too_small: set[tuple[Any, ...]] = field(default_factory=set)  # kinds that a request did not fit
    beyond_context: float = 0.0  # the share of the requests that are longer than the model allows

    def passes(self, fleet: Fleet) -> bool:
        """An SLO of 99% would let a small cache turn the longest requests away, which no one would want."""
        if _key(fleet.groups) in self.too_small or not self.judge.passes(fleet):
            return False
        if rejects := bool((self.judge.run(fleet) or {}).get("too_large")) and not holds_context(fleet.groups):
            self.too_small.add(_key(fleet.groups))
        return not rejects

    def _needed(self, groups: Sequence[Group], pool: int) -> int:
        """About how many replicas of one pool the work keeps fully busy, if no prefix is cached."""
        counts = [1 if number == pool else self.most for number in range(len(groups))]
        load = offered_load(self.judge.source, fleet_of(groups, counts))  # NaN in a closed loop
        return math.ceil(min(load, self.most)) if load > 0 else 1

    def least_price(self, groups: Sequence[Group]) -> float:
        """A guess, which only sets the order of the search."""
        return sum(group.price * self._needed(groups, pool) for pool, group in enumerate(groups))

    def is_hopeless(self, groups: Sequence[Group]) -> bool:
        """Whether a request would not fit, or too many would miss an SLO even on idle replicas."""
        judge, fleet = self.judge, fleet_of(groups, [1] * len(groups))
        config = replace(judge.config, streams=1)
        bounds = [size_bound(judge.source, fleet, slo, config, self.most) for slo in judge.slos]
        if holds_context(groups):
            self.beyond_context = max(self.beyond_context, 1 - bounds[0].fitting_share)
        elif bounds[0].fitting_share < 1:
            self.too_small.add(_key(groups))
        return _key(groups) in self.too_small or any(bound.hopeless for bound in bounds)

    def resized(self, fleet: Fleet, pool: int, budget: float = math.inf, first: int | None = None) -> Fleet | None:
        """With the fewest replicas in one pool, whose price may be at most `budget`."""
        groups, counts = fleet.groups, [group.count for group in fleet.groups]

        def with_count(count: int) -> Fleet:
            return fleet_of(groups, [*counts[:pool], count, *counts[pool + 1 :]])

        most = int(min(budget / groups[pool].price + 1e-9, self.most))
        count = fewest(lambda count: self.passes(with_count(count)), first or self._needed(groups, pool), most)
        return with_count(count) if count else None

    def colocated(self, group: Group, budget: float) -> Fleet | None:
        return None if self.is_hopeless([group]) else self.resized(Fleet([group]), 0, budget)

    def _cheapest_pool(self, fleets: Sequence[Fleet], pool: int, budget: float) -> Fleet | None:
        best = None
        for fleet in sorted(fleets, key=lambda fleet: self._needed(fleet.groups, pool) * fleet.groups[pool].price):
            if not self.is_hopeless(fleet.groups) and (found := self.resized(fleet, pool, budget)):
                best, budget = found, found.groups[pool].count * found.groups[pool].price * (1 - 1e-6)
        return best

    def split(self, kinds: Sequence[Group], budget: float) -> Fleet | None:
        """The cheapest decode pool behind ample prefill, and then the cheapest prefill pool before that."""
        prefills, decodes = ([replace(kind, role=role) for kind in kinds] for role in ("prefill", "decode"))
        quickest = max(prefills, key=lambda group: group.tensor_parallel)
        ample = min(AMPLE * self._needed([quickest, decodes[0]], 0), self.most)
        least = min(group.price for group in prefills)
        found = self._cheapest_pool([fleet_of([quickest, one], [ample, 1]) for one in decodes], 1, budget - least)
        if not found:
            return None
        # Where both pools take from one SLO, a decode pool that only just passes leaves the prefill no time.
        decode, best = found.groups[1], None
        for count in decode.count, decode.count + max(round(FIRST_STRIDE * decode.count), 1):
            fleets = [fleet_of([one, decode], [1, count]) for one in prefills]
            if found := self._cheapest_pool(fleets, 0, budget - count * decode.price):
                best, budget = found, found.price * (1 - 1e-6)
        return best

    def at_speed(self, fleet: Fleet, speed: float) -> Fleet | None:
        """The fewest replicas of the same kinds, in the same proportions, if their steps were that much faster."""
        like = Fleet([replace(group, speed=speed) for group in fleet.groups])
        if self.is_hopeless(like.groups):
            return None
        pools, most = len(like.groups), min(AMPLE * fleet.machines, self.most)
        count = fewest(lambda n: n >= pools and self.passes(like.resized(n)), round(fleet.machines / speed), most)
        return like.resized(count) if count else None
