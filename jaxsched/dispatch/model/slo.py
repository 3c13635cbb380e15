"""Service-level objectives: a success rate, a quantile of one of a job's times, or a limit on energy."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from jaxsched.errors import InputError

FORMS = (
    "success=0.99 (or 99%), p99=SECONDS, wait.p99=SECONDS and, for an llm fleet, ttft.p99=SECONDS and "
    "tpot.p99=SECONDS (any quantile, such as p50 or p99.9; the time may end in s or ms), and energy=2kWh for a run or "
    "energy=50J for a job"
)
NUMBER = r"(\d+\.?\d*(?:e-?\d+)?|\.\d+)"
TOKEN_TIMES = ("ttft", "tpot")  # the time to the first token, and the time for each output token after it
ENERGY_UNITS = {"energy": "kWh", "job_energy": "J"}  # of a stream, and of the average job
SLACK = 1e-12  # so that 7 jobs of 100 are a share of 0.07, though 0.07 * 100 is just over 7


class Slo(NamedTuple):
    """At least `share` of the jobs meet their deadlines, or have a `measure` of at most `limit`."""

    measure: str  # success, response, wait, ttft, tpot, or one of ENERGY_UNITS
    share: float
    limit: float = 0.0  # in seconds, or in the unit of the energy; unused for success

    @classmethod
    def parse(cls, text: str) -> "Slo":
        compact = "".join(text.lower().split())
        if found := re.fullmatch(rf"success={NUMBER}(%?)", compact):
            share = float(found[1]) / (100 if found[2] else 1)
            if 0 < share <= 1:
                return cls("success", round(share, 12))
        elif found := re.fullmatch(rf"(?:(wait|ttft|tpot)\.)?p(\d\d?(?:\.\d+)?|100)={NUMBER}(s|ms|)", compact):
            share, seconds = float(found[2]) / 100, float(found[3]) / (1000 if found[4] == "ms" else 1)
            if share > 0 and seconds < 1e12 and (seconds > 0 or found[1] == "wait"):
                return cls(found[1] or "response", round(share, 12), seconds)
        elif found := re.fullmatch(rf"energy={NUMBER}(kwh|j|)", compact):
            return cls("job_energy" if found[2] == "j" else "energy", 0.0, float(found[1]))
        raise InputError(f"--slo {text!r} is not understood; the forms are {FORMS}")

    @property
    def is_of_time(self) -> bool:
        return self.measure not in ("success", *ENERGY_UNITS)

    @property
    def unit(self) -> str:
        return ENERGY_UNITS.get(self.measure, "s" * self.is_of_time)

    @property
    def name(self) -> str:
        """What stands before the equals sign, such as `wait.p99`."""
        if not self.is_of_time:
            return "success" if self.measure == "success" else "energy"
        return f"{self.measure}.p{100 * self.share:.12g}".removeprefix("response.")

    def __str__(self) -> str:
        value = self.share if self.measure == "success" else self.limit
        return f"{self.name}={value:.12g}{ENERGY_UNITS.get(self.measure, '')}"

    def is_met(self, within: float, measured: float, completed: float, jobs: float) -> bool:
        """Whether the SLO holds when, of `jobs` arrivals, `completed` complete and `within` do so in time.

        A lost job has no times, and a request for one token has no `tpot`. So a quantile is of the `measured` jobs,
        which have the time, and `share` of all must complete.
        """
        share = self.share - SLACK
        return bool(within >= share * (jobs if self.measure == "success" else measured) and completed >= share * jobs)


def parse_slos(texts: str | Sequence[str]) -> tuple[Slo, ...]:
    """The distinct SLOs in a list, or in one text with commas between them."""
    parts = (texts if isinstance(texts, str) else ",".join(texts)).split(",")
    return tuple(dict.fromkeys(map(Slo.parse, parts)))
