"""Service-level objectives: a success rate, or a quantile of response time."""

import re
from typing import NamedTuple

from jaxsched.errors import InputError

FORMS = "success=0.99 (or 99%), p99=SECONDS (any quantile, such as p50 or p99.9; the time may end in s or ms)"


class Slo(NamedTuple):
    """At least `share` of the jobs end within `seconds` or, where that is None, within their deadlines."""

    share: float
    seconds: float | None

    @classmethod
    def parse(cls, text: str) -> "Slo":
        compact, number = "".join(text.lower().split()), r"(\d+\.?\d*(?:e-?\d+)?|\.\d+)"
        if found := re.fullmatch(rf"success={number}(%?)", compact):
            share = float(found[1]) / (100 if found[2] else 1)
            if 0 < share <= 1:
                return cls(share, None)
        elif found := re.fullmatch(rf"p(\d\d?(?:\.\d+)?|100)={number}(s|ms|)", compact):
            share, seconds = float(found[1]) / 100, float(found[2]) / (1000 if found[3] == "ms" else 1)
            if share > 0 and 0 < seconds < 1e12:
                return cls(round(share, 12), seconds)
        raise InputError(f"--slo {text!r} is not understood; the forms are {FORMS}")

    def __str__(self) -> str:
        return f"success={self.share:g}" if self.seconds is None else f"p{100 * self.share:g}={self.seconds:g}"
