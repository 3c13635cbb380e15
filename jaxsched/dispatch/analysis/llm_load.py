"""What requests ask of a language model's replicas, by formula. Each figure errs on the side of the replicas."""

from typing import Any

import numpy as np

from jaxsched.dispatch.model.fleet import Fleet, Group


def _replica_seconds(group: Group, inputs: Any, decodes: Any, decodes_squared: Any) -> Any:
    """The time of one replica that a request takes, if batches are full."""
    server, step = group.server, group.server.step
    kv_reads = decodes * inputs + (decodes_squared + decodes) / 2
    if server.prefills_only:
        decodes = kv_reads = 0 * decodes
    if server.decodes_only:
        inputs = 0 * inputs + 1
    # The share of a step that a request fills, by each limit on a batch. The tightest limit sets the steps.
    fills = (
        (inputs + decodes) / server.batch_tokens,
        (decodes + 1) / min(group.slots, group.max_jobs or group.slots),
        (kv_reads + decodes * server.request_tokens) / server.kv_tokens,
    )
    steps = max(fills, key=np.sum)
    batch = np.sum(inputs if server.prefills_only else decodes) / np.sum(steps)
    weights = step.base + step.expert_seconds(batch)
    prefill = inputs * (step.prefill_token + step.attention * inputs / 2 + step.prefill_step / server.batch_tokens)
    return weights * steps + prefill + step.sequence * decodes + step.kv_token * kv_reads


def fleet_seconds(fleet: Fleet, inputs: Any, decodes: Any, decodes_squared: Any) -> np.ndarray:
    """The time of the whole fleet that each request takes if no prefix is cached; of a split one, of its tighter pool.

    `decodes` is a request's output tokens after the first.
    """
    requests_a_second: dict[str, Any] = {}
    for group in fleet.groups:
        served = group.count / _replica_seconds(group, inputs, decodes, decodes_squared)
        requests_a_second[group.role] = requests_a_second.get(group.role, 0) + served
    with np.errstate(divide="ignore"):  # a pool may be empty
        return max((1 / np.asarray(served) for served in requests_a_second.values()), key=np.sum)


def _alone(group: Group, inputs: np.ndarray, outputs: np.ndarray, shared: Any) -> tuple[np.ndarray, np.ndarray]:
    """Floors under the time to the first token and for each later one; infinite if the request cannot fit."""
    server, step = group.server, group.server.step
    own = np.ones_like(inputs) if server.decodes_only else np.maximum(inputs - shared, 1)
    least_step, overhead = step.base + step.expert_seconds(1), step.overhead + step.overhead_token * inputs
    first = overhead + least_step * np.maximum(np.ceil(own / server.batch_tokens), 1) + step.prefill_token * own
    # A later token comes from a step that decodes it or, after a preemption, from one that ends a new prefill.
    later = least_step + np.minimum(step.sequence + step.kv_token * inputs, step.prefill_token)
    never = np.where(server.holds(inputs, outputs), 0, np.inf)
    return first + never, later + never


def time_alone(measure: str, fleet: Fleet, inputs: np.ndarray, outputs: np.ndarray, shared: Any) -> np.ndarray:
    """A floor under each request's time, if `shared` tokens of it were cached; infinite if it fits no replica."""

    def least(role: str, measure: str) -> np.ndarray:
        groups = (group for group in fleet.groups if group.role == role and (group.count or fleet.is_split))
        times = []
        for first, later in (_alone(group, inputs, outputs, shared) for group in groups):
            never = np.where(np.isfinite(first), 0, np.inf)
            whole = first + np.where(outputs > 1, later, 0) * (outputs - 1)
            times.append({"wait": never, "ttft": first, "tpot": later}.get(measure, whole))
        return np.asarray(np.min(times, axis=0))

    if not fleet.is_split:
        return least("both", measure)
    return least("prefill", "wait" if measure == "tpot" else "ttft") + least("decode", measure)
