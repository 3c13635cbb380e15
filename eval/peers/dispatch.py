"""The peers of the dispatch benchmark: the same models in SimPy and Numba. Each returns a mean response."""

from collections.abc import Generator
from typing import Any

import numba
import numpy as np
import simpy


def with_simpy(gap: np.ndarray, execution: np.ndarray, slots: int = 1, least_request: bool = False) -> float:
    """One stream under earliest-finish or least-request. `execution` is [jobs, machines]."""
    env = simpy.Environment()
    machines = range(execution.shape[1])
    servers = [simpy.Resource(env, slots) for _ in machines]
    free_at, unfinished, responses = [0.0 for _ in machines], [0 for _ in machines], []

    def job(machine: int, seconds: float) -> Generator[Any, Any, None]:
        start = env.now
        with servers[machine].request() as turn:
            yield turn
            yield env.timeout(seconds)
        unfinished[machine] -= 1
        responses.append(env.now - start)

    def source() -> Generator[Any, Any, None]:
        machine = -1
        for wait, seconds in zip(gap.tolist(), execution.tolist(), strict=True):
            yield env.timeout(wait)
            if least_request:
                turns = [*machines[machine + 1 :], *machines[: machine + 1]]
                machine = min(turns, key=unfinished.__getitem__)
            else:
                now = env.now
                finish = [max(free, now) + own for free, own in zip(free_at, seconds, strict=True)]
                machine = finish.index(min(finish))
                free_at[machine] = finish[machine]
            unfinished[machine] += 1
            env.process(job(machine, seconds[machine]))

    env.process(source())
    env.run()
    return float(np.mean(responses))


def _earliest_finish(gap: np.ndarray, length: np.ndarray, kind: np.ndarray, slowdown: np.ndarray) -> float:
    """Arrays are [streams, jobs], and `slowdown` is [types, machines]."""
    streams, jobs = gap.shape
    total = 0.0
    for stream in numba.prange(streams):
        free_at, now, responses = np.zeros(slowdown.shape[1]), 0.0, 0.0
        for job in range(jobs):
            now += gap[stream, job]
            own, row = length[stream, job], kind[stream, job]
            best, soonest = 0, np.inf
            for machine in range(len(free_at)):
                finish = max(free_at[machine], now) + own * slowdown[row, machine]
                if finish < soonest:
                    best, soonest = machine, finish
            free_at[best] = soonest
            responses += soonest - now
        total += responses
    return total / (streams * jobs)


numba_one_thread = numba.njit(fastmath={"nnan"})(_earliest_finish)
numba_all_cores = numba.njit(fastmath={"nnan"}, parallel=True)(_earliest_finish)
