"""What becomes of a job."""

from typing import Any, NamedTuple

import numpy as np

from jaxsched.dispatch.policies.policy import ROUNDING
from jaxsched.dispatch.workloads.jobs import Job

COMPLETED, REJECTED, TIMED_OUT, FAILED = np.arange(4, dtype=np.int32)
STATUS = ("completed", "rejected", "timed out", "failed")


class Outcome(NamedTuple):
    """Times are in seconds."""

    machine: Any  # the last that the job was sent to, or -1
    wait: Any  # until it starts or is lost
    execution: Any  # 0 if it is lost
    status: Any  # an index into STATUS

    @property
    def response(self) -> Any:
        return self.wait + self.execution

    def succeeded(self, deadline: Any) -> Any:
        """Whether the job completed within `deadline` seconds of its arrival."""
        return (self.response <= deadline * ROUNDING) & (self.status == COMPLETED)


class Ended(NamedTuple):
    """A job whose fate has become known."""

    number: Any  # in its stream
    arrival: Any  # seconds after the first job's, in float32
    job: Job  # without its gap; unless the engine `keeps_jobs`, only its deadline and tokens are sure to be there
    outcome: Outcome
    attempts: Any
    ttft: Any = None  # on llm machines, seconds from arrival to the first token; 0 if it is lost
    tpot: Any = None  # and seconds for each later token; 0 if it is lost or has none
    critical_path: Any = None  # of a job with tasks: the seconds that it would take alone on the fastest machines
