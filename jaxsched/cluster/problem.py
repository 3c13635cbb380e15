"""A cluster as arrays. Pods that no constraint tells apart are one *shape*, and a type in a zone is an *offer*."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np


class Spreads(NamedTuple):
    """The spread constraints. Anti-affinity by zone is one too: a skew of 1 from a minimum that is always 0."""

    members: np.ndarray  # [shapes, spreads]: whether it counts the shape's pods
    counted: np.ndarray  # [offers, spreads]: whether it counts the pods on such a node
    zones: np.ndarray  # [zones, spreads]: the zones that it compares; none for a spread over hosts
    by_zone: np.ndarray
    max_skew: np.ndarray
    min_domains: np.ndarray
    of_shape: np.ndarray  # [shapes + 1, some]: the indices of the spreads that count a shape, padded with their number


@dataclass(frozen=True)
class MixProblem:
    """Sizes are whole numbers, held exactly in floats."""

    counts: np.ndarray  # [shapes]
    sizes: np.ndarray  # [shapes, resources]
    clash: np.ndarray  # [shapes, shapes]: whether two such pods may not share a node
    most: np.ndarray  # [offers, shapes]: the most such pods on a node of their own; 0 where they are not allowed
    free: np.ndarray  # [offers, resources]: what the DaemonSets leave
    price: np.ndarray  # [offers]
    type: np.ndarray  # [offers]
    zone: np.ndarray  # [offers]
    max_nodes: np.ndarray  # [types]: infinite if there is no limit
    spreads: Spreads

    @cached_property
    def kind(self) -> np.ndarray:
        """[offers]: a number that is the same for those in one zone that every spread counts alike."""
        traits = np.column_stack([self.zone, self.spreads.counted])
        return np.unique(traits, axis=0, return_inverse=True)[1].ravel()

    @cached_property
    def has_clash(self) -> np.ndarray:
        return self.clash.sum(0) > 0

    @cached_property
    def padded_clash(self) -> np.ndarray:
        """With a last shape that clashes with none."""
        return np.pad(self.clash, (0, 1)).astype(np.int8)

    @cached_property
    def _barred(self) -> np.ndarray:
        return (self.most == 0).T.astype(np.float32)

    def with_offers(self, kept: np.ndarray) -> "MixProblem":
        taken = {name: getattr(self, name)[kept] for name in ("most", "free", "price", "type", "zone")}
        return replace(self, spreads=self.spreads._replace(counted=self.spreads.counted[kept]), **taken)

    def undominated(self, kinds: np.ndarray) -> np.ndarray:
        """The offers for which no other of the same kind, and in unlimited supply, is as cheap and holds as much."""
        kept: list[int] = []
        rivals: dict[int, list[int]] = defaultdict(list)
        holds = np.packbits(self.most > 0, axis=1)
        for offer in np.lexsort((-self.most.sum(1), -self.free.sum(1), self.price)).tolist():
            others = np.array(rivals[kinds[offer]], np.int64)
            others = others[np.isinf(self.max_nodes[self.type[others]]) | (self.type[others] == self.type[offer])]
            others = others[(self.free[others] >= self.free[offer]).all(1)]
            others = others[~(holds[offer] & ~holds[others]).any(1)]
            if holds[offer].any() and not (self.most[others] >= self.most[offer]).all(1).any():
                kept.append(offer)
                rivals[kinds[offer]].append(offer)
        return np.array(kept, int)

    def holding(self, patterns: np.ndarray) -> np.ndarray:
        """[patterns, offers]: whether a node holds the pods that a row counts by shape, clashes aside."""
        fits = (patterns > 0).astype(np.float32) @ self._barred == 0
        for load, free in zip((patterns @ self.sizes).T, self.free.T, strict=True):
            fits &= load[:, None] <= free
        return fits

    def clashing(self, patterns: np.ndarray) -> np.ndarray:
        """[patterns]: whether a row has two pods that may not share a node."""
        shapes = np.flatnonzero(self.has_clash)
        clash, patterns = self.clash[np.ix_(shapes, shapes)], patterns[:, shapes].astype(np.float32)
        return ((patterns @ clash.astype(np.float32) > clash.diagonal()) & (patterns > 0)).any(1)


class Placement(NamedTuple):
    offers: np.ndarray  # [nodes]
    patterns: np.ndarray  # [nodes, shapes]: how many pods of each shape a node has
