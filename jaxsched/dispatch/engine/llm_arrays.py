"""An llm fleet, and the prefixes that its prompts share, as the arrays that compiled code reads."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.model.llm.server import Server
from jaxsched.dispatch.workloads.prefixes import PrefixTree
from jaxsched.errors import InputError

MAX_CACHE_ENTRIES = 2**24  # of all the replicas of a stream


class LlmArrays(NamedTuple):
    servers: Server  # [machines]
    tree: PrefixTree
    is_split: Any  # True, or None if no replica hands requests over, which is then not compiled


def relative_speeds(fleet: Fleet) -> list[float]:
    """Each group's `speed`, times its step's beside the quickest, for a lone request of 1,000 tokens in and 100 out."""
    steps = [group.server.step for group in fleet.groups]
    seconds = np.array([step.seconds(1000, 0) + 100 * step.seconds(0, 1, 1000) for step in steps])
    return list(min(seconds * [group.speed for group in fleet.groups]) / seconds)


def llm_arrays(fleet: Fleet, sharing: PrefixTree | None, width: int) -> LlmArrays:
    """Padded to `width` machines with some that have no slots."""
    if fleet.slowdown:
        raise InputError('slowdown does not apply to discipline = "llm"; give each group its own step or speed')
    tree = sharing or PrefixTree.of()
    if width * len(tree.end) > MAX_CACHE_ENTRIES:
        raise InputError(
            f"{fleet.machines:,} replicas times {np.count_nonzero(tree.end):,} shared prefixes is too many to keep "
            f"track of (about {MAX_CACHE_ENTRIES // 2:,} at most); use fewer, or take a --window of the trace"
        )
    servers = [group.server for group in fleet.groups]
    counts = [*(group.count for group in fleet.groups), width - fleet.machines]

    def column(*values: Any) -> np.ndarray:
        array = np.repeat(values, counts)
        return array if array.dtype == bool else array.astype(f"{array.dtype.kind}4")

    return LlmArrays(jax.tree.map(column, *servers, servers[0]._replace(slots=0)), tree, fleet.is_split or None)
