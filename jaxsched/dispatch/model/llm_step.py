"""How long a step of a language model's server takes."""

from collections.abc import Mapping
from typing import NamedTuple

from jaxsched.dispatch.model.checks import check_number
from jaxsched.dispatch.model.presets import PRESETS
from jaxsched.errors import InputError

BATCH_TOKENS = 2048  # where a group gives none
MAX_KV_TOKENS = 2**30  # also the size of the cache where a group gives none


class Step(NamedTuple):
    """The seconds that a step takes: once, and for each prefill token, decoding sequence and KV token of those."""

    base: float
    prefill_token: float = 0.0
    sequence: float = 0.0
    kv_token: float = 0.0

    @classmethod
    def of(cls, step: Mapping[str, float] | str | None) -> "Step":
        """From a group's `step`: a table of all four coefficients, or the name of a preset."""
        table = PRESETS.get(step) if isinstance(step, str) else step
        if not isinstance(table, Mapping):
            given = "which `jaxsched calibrate` writes" if step is None else f"not {step!r}"
            raise InputError(
                f"step must be a preset ({', '.join(PRESETS)}) or a table of {', '.join(cls._fields)}, {given}"
            )
        for name in table.keys() - cls._fields:
            raise InputError(f"step.{name} is unknown; the keys are {', '.join(cls._fields)}")
        for name in cls._fields:
            if name not in table:
                raise InputError(f"step.{name} is missing; write 0 if it costs no time")
            check_number(f"step.{name}, in seconds,", table[name], 0, 1e4)
        if table["base"] + min(table["prefill_token"], table["sequence"] + table["kv_token"]) < 1e-9:
            raise InputError("step.base must be over 0, or some steps would take no time")
        return cls(**{name: float(seconds) for name, seconds in table.items()})
