"""How long a search of `best` goes on, and with how many chains.

Effort is counted in steps of one chain, where a step is about what one proposal of annealing costs. Without a time
limit nothing here depends on the clock or on the number of cores, so an instance and a seed fix the answer.
"""

import math
import time

from jaxsched.batch.best.record import Record
from jaxsched.runtime import devices

STEPS = 50_000_000  # of each chain, without a time limit
STEPS_PER_SECOND = 20_000_000  # of a core, as a first guess under a time limit
GROUPS = 2  # of chains, without a time limit
ACCELERATOR_CHAINS = 2_048  # in a group
ACCELERATOR_SLOWDOWN = 32  # a guess at how much longer a step takes in a GPU's thread than on a core
CHAIN_ENTRIES = 2**27  # the most tasks or nodes that the chains of one group hold in all


class Budget:
    """The budget on the present device. Each of `groups` calls runs `chains` chains on a core or an accelerator."""

    def __init__(self, record: Record, accelerator: bool) -> None:
        tasks, nodes = int(record.instance.tasks), int(record.instance.nodes)
        self.record, self.timed = record, record.deadline < math.inf
        self.groups = devices.workers() if self.timed else GROUPS
        self.chains = min(ACCELERATOR_CHAINS, CHAIN_ENTRIES // max(tasks, nodes)) if accelerator else 1
        self.slowdown = ACCELERATOR_SLOWDOWN if accelerator else 1
        # A handful of tasks can be placed in few ways, so they need few steps.
        self._steps = min(STEPS // self.slowdown, 2**18 + 1_000 * nodes ** min(tasks, 30))
        self.begin()

    def begin(self) -> None:
        self.spent, self._began = 0, time.perf_counter()

    def left(self) -> int:
        """The steps that each chain has left. Under a time limit that is an estimate, from the pace so far."""
        if not (seconds := self.record.seconds_left()):
            return 0
        if not self.timed:
            return max(self._steps - self.spent, 0)
        prior = 0.01  # seconds for which the guessed pace counts as measured
        pace = (self.spent + prior * STEPS_PER_SECOND / self.slowdown) / (time.perf_counter() - self._began + prior)
        return math.ceil(seconds * pace)
