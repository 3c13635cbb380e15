"""An `llm` fleet replica by replica, as the arrays that compiled code reads."""

from typing import Any, NamedTuple

import numpy as np

from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.model.llm_step import BATCH_TOKENS, MAX_KV_TOKENS, Step
from jaxsched.errors import InputError


class Server(NamedTuple):
    """A replica's limits, and the coefficients of its step at its speed."""

    slots: Any
    batch_tokens: Any
    kv_tokens: Any
    base: Any
    prefill_token: Any
    sequence: Any
    kv_token: Any


def llm_arrays(fleet: Fleet, width: int | None = None) -> Server:
    """[machines, 1] The servers of an `llm` fleet, padded to `width` machines with some that have no slots."""
    if fleet.slowdown:
        raise InputError('slowdown does not apply to discipline = "llm"; give each group its own step or speed')
    limits = [(g.slots, g.batch_tokens or BATCH_TOKENS, g.kv_tokens or MAX_KV_TOKENS) for g in fleet.groups]
    seconds = [np.array(Step.of(group.step)) / group.speed for group in fleet.groups]
    counts = [*(group.count for group in fleet.groups), (width or fleet.machines) - fleet.machines]
    whole = np.repeat([*limits, (0, 1, 1)], counts, axis=0).astype(np.int32)
    real = np.repeat([*seconds, seconds[0]], counts, axis=0).astype(np.float32)
    return Server(*(column[:, None].copy() for column in (*whole.T, *real.T)))
