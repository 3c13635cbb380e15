"""The settings of one run of the simulator."""

import math
from dataclasses import dataclass
from typing import Annotated

from jaxsched.dispatch.model.checks import MAX_CHUNK, MAX_STREAMS
from jaxsched.dispatch.model.schema import Table, between


@dataclass(frozen=True)
class RunConfig(Table):
    """How to run, and what to count. `chunk` and `width` change only speed and memory."""

    streams: Annotated[int, between(1, MAX_STREAMS)] = 1
    seed: Annotated[int, between(0, 2**32 - 1)] = 0
    random_ties: bool = False
    estimate_error: Annotated[float, between(0, 3)] = 0.0
    chunk: Annotated[int | None, between(1, MAX_CHUNK)] = None  # the most streams in a block
    width: int | None = None  # machines to pad the fleet to
    recorded: int = 0  # streams whose outcomes are kept job by job
    sections: int = 16  # groups of streams that get a histogram each
    warm_up: int = 0  # jobs at the start of each stream that run, but are in no count, sum or histogram
    window: tuple[float, float] = (0, math.inf)  # a job counts only if it arrives in these seconds
    record_every: int = 1  # of a recorded stream, only the jobs whose number is a multiple of this are kept
    recorded_tasks: int = 0  # of the first stream, where jobs have several; the outcomes of so many are kept
    sample_every: float = 0  # seconds between two entries of `Totals.timeline`, on the event engine; 0 for none
    response_targets: tuple[float, ...] = ()  # seconds; the completed jobs within each are counted
    wait_targets: tuple[float, ...] = ()
    wait_histogram: bool = False  # whether waits get a histogram, as responses do
    ttft_targets: tuple[float, ...] = ()  # on llm machines, for the time to the first token
    tpot_targets: tuple[float, ...] = ()  # and for the time per output token

    @property
    def histograms(self) -> int:
        """How many sections hold a stream."""
        return min(self.sections, self.streams)
