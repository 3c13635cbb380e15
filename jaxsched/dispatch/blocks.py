"""One block of the FIFO engine's streams on one device: policies place its jobs a chunk at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.engines.choice import fifo_for
from jaxsched.dispatch.engines.engine import Engine, Outcome
from jaxsched.dispatch.machines import Machines, fleet_arrays
from jaxsched.dispatch.metrics import BINS, Counts, Totals, with_usage
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.policies.policy import Batched, Policy, start_memory
from jaxsched.dispatch.rollout import Carry, ChunkInputs, rollout
from jaxsched.dispatch.tally import Counting, Tally
from jaxsched.dispatch.workloads.jobs import Job, Source, with_estimates
from jaxsched.runtime import draws
from jaxsched.runtime.native import COMPILER_OPTIONS, WIDE_VECTORS, WITHOUT_NAN


def _reads_key(policy: Policy) -> bool:
    return not isinstance(policy, Batched) or policy.random


def rollout_options(batched: bool, wide: bool) -> dict[str, Any]:
    """A user's policy gets XLA's defaults. So does the vector width for a few streams, where it could reorder sums."""
    return WITHOUT_NAN | (WIDE_VECTORS if wide else {}) if batched else {}


# Only the rollout is compiled for each policy; the drawing and the counting around it are compiled once for all.
@cache
def _compiled_rollout(batched: bool, wide: bool) -> Callable[..., tuple[Carry, Outcome]]:
    function, options = partial(rollout, batched=batched), rollout_options(batched, wide)
    return jax.jit(function, static_argnames=("engine", "act"), donate_argnames="carry", compiler_options=options)


_count = jax.jit(Tally.add, donate_argnums=0, compiler_options=COMPILER_OPTIONS | WIDE_VECTORS)


@partial(jax.jit, static_argnames=("engine", "histograms", "waits"))
def _start(engine: Engine, fleet: Machines, counting: Counting, histograms: int, waits: bool) -> tuple[Any, Tally]:
    return engine.init(fleet, len(counting.section)), Tally.empty(counting, histograms, waits)


@partial(jax.jit, static_argnames="steps")
def _words(key: draws.Key, streams: Array, start: Array, steps: int) -> draws.Words:
    return draws.threefry(key, streams[None], start + jnp.arange(steps, dtype=jnp.int32)[:, None])


def draw_chunk(source: Source, config: RunConfig, streams: np.ndarray, start: int, steps: int) -> Job:
    """Jobs `start` to `start + steps` of the `streams`, with their estimates."""
    jobs = source.draw(config.seed, streams, start, steps)
    if not config.estimate_error:
        return jobs
    return with_estimates(jobs, np.float32(config.estimate_error), np.uint32(config.seed), streams, np.int32(start))


def chunk_inputs(config: RunConfig, streams: np.ndarray, start: int, steps: int, keys: bool) -> ChunkInputs:
    """A chunk's random bits, among them those for policies if `keys`."""
    seed, first = np.uint32(config.seed), np.int32(start)

    def words(purpose: str) -> Any:
        return _words(draws.purpose_key(seed, purpose), streams, first, steps)

    return ChunkInputs(words("policy") if keys else None, words("ties")[0] if config.random_ties else None)


class Block:
    """Some policies on the same `streams`. Those from `end` on are padding."""

    def __init__(
        self, policies: Sequence[Policy], source: Source, fleet: Fleet, config: RunConfig, streams: range, end: int
    ) -> None:
        self.policies, self.source, self.config, self.streams = policies, source, config, np.asarray(streams, np.int32)
        self.fleet, self.real = fleet, len(range(streams.start, min(streams.stop, end)))
        self.recorded = min(max(config.recorded - streams.start, 0), self.real)
        self.machines, self.counting, self.params = jax.device_put(
            (
                fleet_arrays(fleet, source.types, config.width),
                Counting.of(config, source.jobs, fleet, self.streams, end),
                [policy.params for policy in policies],
            )
        )
        self.engines = [fifo_for(source, fleet, estimate_error=config.estimate_error, policy=one) for one in policies]
        self.running: Array | None = None
        self.carries: list[Carry] = []
        self.tallies: list[Tally] = []
        self.records: list[list[Outcome]] = [[] for _ in policies]
        for policy, engine in zip(policies, self.engines, strict=True):
            state, tally = _start(engine, self.machines, self.counting, config.histograms, config.wait_histogram)
            self.carries.append(Carry(state, start_memory(policy, config.width or fleet.machines, len(streams))))
            self.tallies.append(tally)

    def place(self, start: int, steps: int) -> Iterator[None]:
        """Have every policy place the chunk of `steps` jobs from `start` on. It yields where a run may be stopped."""
        keys = any(map(_reads_key, self.policies))
        jobs = draw_chunk(self.source, self.config, self.streams, start, steps)
        inputs = chunk_inputs(self.config, self.streams, start, steps, keys)
        for i, (policy, engine) in enumerate(zip(self.policies, self.engines, strict=True)):
            run = _compiled_rollout(isinstance(policy, Batched), wide=len(self.streams) >= 16)
            own = inputs if _reads_key(policy) else inputs._replace(keys=None)
            self.carries[i], outcomes = run(
                engine, policy.act, self.params[i], self.machines, self.carries[i], jobs, own
            )
            self.tallies[i] = _count(self.tallies[i], self.counting, jobs, outcomes, np.int32(start))
            # Staying one call ahead keeps the device busy; further ahead, waiting chunks only hold memory.
            jax.block_until_ready(self.running)
            self.running = outcomes.wait
            if self.recorded:
                rows = np.s_[: self.source.jobs - start, : self.recorded]
                self.records[i].append(jax.tree.map(lambda field, rows=rows: np.asarray(field)[rows].copy(), outcomes))
        yield

    def _without_padding(self, tree: Any) -> Any:
        return jax.tree.map(lambda array: np.asarray(array)[..., : self.real], tree)

    def counts(self, placed: int) -> Iterator[Counts]:
        """Each policy's counts once `placed` jobs of each stream have been."""
        for tally in self.tallies:
            sums = tally.sums
            each = sums.rejected, sums.timed_out, sums.successes, tally.responses_within, tally.waits_within
            rejected, timed_out, *rest = jax.tree.map(partial(np.sum, axis=-1), self._without_padding(each))
            yield Counts(min(placed, self.source.jobs) * self.real, rejected + timed_out, *rest)

    def totals(self) -> Iterator[Totals]:
        """Each policy's totals on the streams that are not padding."""
        for engine, carry, tally, records in zip(self.engines, self.carries, self.tallies, self.records, strict=True):
            sums = with_usage(tally.sums.on_host() | {"drain": engine.drain_time(carry.state)}, self.fleet)
            sums, *within = self._without_padding((sums, tally.responses_within, tally.waits_within))
            histograms = tally.histogram, tally.wait_histogram
            responses, waits = jax.tree.map(lambda cells: np.asarray(cells)[:-1].reshape(-1, BINS), histograms)
            outcomes = jax.tree.map(lambda *chunks: np.concatenate(chunks), *records) if records else None
            yield Totals(sums, responses, outcomes, waits, *within)
