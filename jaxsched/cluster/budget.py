"""How long a search may go on: a count of work, so that its answer can be repeated, or else the clock."""

import time
from dataclasses import dataclass


@dataclass
class Budget:
    """Work is counted in nominal seconds: each step charges about what it takes on one core."""

    seconds: float
    by_clock: bool = False
    work: float = 0.0

    def __post_init__(self) -> None:
        self.began = time.perf_counter()

    def charge(self, calls: float, elements: float) -> None:
        """Count a step of so many NumPy calls, which pass over so many array elements in all."""
        self.work += 3e-6 * calls + 1.5e-9 * elements

    @property
    def used(self) -> float:
        """The share of the budget that is gone."""
        return (time.perf_counter() - self.began if self.by_clock else self.work) / self.seconds

    def highs_options(self, share: float) -> dict[str, float]:
        """A limit that ends a call of HiGHS when this share is gone, if the clock counts."""
        return {"time_limit": max(share - self.used, 0.01) * self.seconds} if self.by_clock else {}
