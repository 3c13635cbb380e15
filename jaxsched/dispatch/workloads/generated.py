"""Generated workloads: the paper's, bursty and cyclic arrivals, heavy-tailed lengths, and the user's own."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from operator import itemgetter
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxsched.dispatch.model.checks import MAX_JOBS, MAX_SECONDS, MAX_TOKENS, MAX_TRACE_JOBS, check_number
from jaxsched.dispatch.model.schema import Needs, Share, Table, Unchecked, between
from jaxsched.dispatch.workloads import arrivals
from jaxsched.dispatch.workloads.custom import JobFunction, UserJobs, call
from jaxsched.dispatch.workloads.graphs import Graphs, length_bits
from jaxsched.dispatch.workloads.jobs import STEPS, Job
from jaxsched.dispatch.workloads.prefixes import Prefixes, PrefixTree
from jaxsched.dispatch.workloads.tokens import TokenRates, TokenTable, lognormal, with_tokens
from jaxsched.dispatch.workloads.trace import Trace
from jaxsched.errors import InputError
from jaxsched.runtime import draws
from jaxsched.runtime.kernels.call import kernel

DAY = 86_400.0
MAX_PREFIXES = MAX_CLIENTS = 100_000
TOKEN_FIELDS = ("input_tokens", "output_tokens", "tokens_cv", "prefixes", "prefix_tokens")
Tokens = Annotated[float | None, between(1, MAX_TOKENS)]
FOR_TOKENS = Needs("input_tokens")


def _normal(bits: Array, cv: Array) -> Array:
    return jnp.maximum(1 + cv * draws.normal(bits), 0)


def _exponential(bits: Array, cv: Array) -> Array:
    return draws.exponential(bits)


def _pareto(bits: Array, cv: Array) -> Array:
    inverse_shape = cv / (cv + jnp.sqrt(1 + cv * cv))
    return (1 - inverse_shape) * jnp.exp(draws.exponential(bits) * inverse_shape)


class Lengths(NamedTuple):
    """A distribution with mean 1, and the default, least and greatest of its coefficient of variation."""

    draw: Callable[[Array, Array], Array]
    cv: float
    cv_range: tuple[float, float]


LENGTHS = {
    "normal": Lengths(_normal, 0.1, (0, 0.3)),  # wider, and cutting it off at zero would move its mean
    "exponential": Lengths(_exponential, 1.0, (1, 1)),
    "lognormal": Lengths(lognormal, 2.0, (0, 10)),
    "pareto": Lengths(_pareto, 2.0, (0, 10)),
}


class Rates(NamedTuple):
    """A workload's numbers. They are traced, so a sweep compiles once."""

    mean_gap: ArrayLike
    mean_length: ArrayLike
    cv: ArrayLike
    deadline: ArrayLike
    thresholds: ArrayLike  # [types - 1]: cumulative shares
    burstiness: ArrayLike | None
    bridge_chances: ArrayLike | None = None  # for Markov-modulated bursts
    cycle: tuple[ArrayLike, ArrayLike] | None = None  # its `cycle_factors` and its jobs
    tokens: TokenRates | None = None
    critical_paths: Any = None  # [graphs] to draw from; empty for a shape


Law = str | UserJobs  # a key of LENGTHS, or the user's generator


def draw_job(rates: Rates, law: Law, seed: ArrayLike, stream: Array, index: Array) -> Job:
    """The job at `index` of a stream that never ends. The seed is a uint32. A generator ignores `rates.thresholds`."""

    def bits(purpose: str, counter: Array = index) -> Array:
        return draws.threefry(draws.purpose_key(seed, purpose), stream, counter)[0]

    gap: Any
    length: Any
    if isinstance(law, UserJobs):
        gap, length, job_type = call(law.function, seed, stream, index)
        gap, length = gap * (rates.mean_gap * law.rate), length * (rates.mean_length / law.mean_length)
        job_type = jnp.clip(job_type, 0, len(law.job_shares) - 1)
    else:
        gap = rates.mean_gap * draws.exponential(bits("gap"))
        length = rates.mean_length * LENGTHS[law].draw(bits("length"), jnp.asarray(rates.cv))
        job_type = jnp.int32(0)
        if np.size(rates.thresholds):
            job_type = jnp.sum(draws.uniform(bits("type")) >= rates.thresholds, dtype=jnp.int32)
    if rates.burstiness is not None:
        if rates.bridge_chances is None:
            calm = arrivals.calm_in_runs(partial(bits, "burst"), index)
        else:
            calm = arrivals.calm_in_chain(partial(bits, "chain"), index, jnp.asarray(rates.bridge_chances))
        gap = gap * jnp.where(calm, rates.burstiness, 1) * (2 / (1 + rates.burstiness))
    if rates.cycle is not None:
        gap = gap * arrivals.cycle_factor(index, *rates.cycle)
    job = Job(gap, length, job_type, jnp.asarray(rates.deadline))
    if (paths := rates.critical_paths) is not None:
        graph = (bits("graph") % np.uint32(max(len(paths), 1))).astype(jnp.int32)
        job = job._replace(graph=graph, length=jnp.asarray(paths)[graph] if len(paths) else length)
    return job if rates.tokens is None else with_tokens(job, rates.tokens, bits)


@partial(jax.jit, static_argnames=("law", "steps"))
def _draw_table(rates: Rates, law: Law, seed: Array, streams: Array, start: Array, steps: int, jobs: Array) -> Job:
    """Jobs [steps, streams] from `start` on. The first has no gap, nor has any past the last of the `jobs`."""
    index = start + jnp.arange(steps, dtype=jnp.int32)
    pairs = (both.ravel() for both in jnp.meshgrid(jnp.asarray(streams, jnp.int32), index))
    job = kernel(partial(draw_job, rates, law, seed))(*pairs)  # in a kernel, like a run's, so that no bit differs
    job = jax.tree.map(lambda field: field.reshape(steps, -1), job)
    real = (index < jobs)[:, None]
    return job._replace(gap=jnp.where(real & (index > 0)[:, None], job.gap, 0), length=jnp.where(real, job.length, 0))


class DefaultJobs(int):
    """The `jobs` of a workload that was given none."""


class DefaultDeadline(float):
    """The `deadline` of a workload that was given none."""


@dataclass(frozen=True)
class Workload(Table):
    """Poisson streams of `jobs` jobs at `rate` a second; the defaults are the AIRL paper's.

    `mix` gives each job type's share. `lengths` is normal, exponential, lognormal or pareto, with mean `mean_length`
    and coefficient of variation `length_cv`. With a `burstiness` over 1, each run of 100 jobs is a burst or a lull with
    equal chance; bursts arrive that many times faster than lulls, and the mean rate stays. With `burst_jobs` the
    arrivals are Markov-modulated instead: bursts and lulls alternate at random, with that many jobs in each on average.
    With a `cycle_amplitude` the rate is also times 1 + amplitude x sin(2 pi t / `cycle_seconds`).
    `Workload.of` takes jobs from a function of your own.

    With `input_tokens` and `output_tokens` the jobs are requests to a language model, and have no length. Their counts
    are log-normal, with those means and the coefficient of variation `tokens_cv`. With `prefixes`, the first
    `prefix_tokens` of each prompt are one of that many shared prefixes, drawn with equal chance.

    With a `concurrency` the loop is closed: that many clients each send their next job when their last has ended.

    With `graphs` from `read_graphs`, each job is one of those task graphs, drawn with equal chance. A shape such as
    "fork-join:8" may be given as text, and its tasks' lengths are drawn like those of jobs.
    """

    rate: Annotated[float, between(1e-7, 1e9)] = 25.0
    jobs: Annotated[int, between(1, MAX_JOBS)] = DefaultJobs(8000)
    mix: Mapping[str, Share] = field(default_factory=lambda: {"io": 0.5, "compute": 0.5})
    deadline: Annotated[float, between(1e-9, MAX_SECONDS)] | None = DefaultDeadline(0.25)
    lengths: str = "normal"
    mean_length: Annotated[float, between(1e-9, 1e6)] = 0.2
    length_cv: float | None = None
    burstiness: Annotated[float, between(1, 1e4)] = 1.0
    _: KW_ONLY
    burst_jobs: Annotated[float | None, between(2, 1e6)] = None
    cycle_amplitude: Annotated[float, between(0, 0.95)] = 0.0
    cycle_seconds: Annotated[float, between(1e-9, 1e15)] = DAY
    generator: Annotated[UserJobs | None, Unchecked()] = field(default=None, repr=False)  # set by `of`
    input_tokens: Annotated[Tokens, Needs("output_tokens")] = None
    output_tokens: Annotated[Tokens, FOR_TOKENS] = None
    tokens_cv: Annotated[float, between(0, 10), FOR_TOKENS] = 1.0
    prefixes: Annotated[int, between(0, MAX_PREFIXES), FOR_TOKENS, Needs("prefix_tokens")] = 0
    prefix_tokens: Annotated[int, between(0, MAX_TOKENS), FOR_TOKENS, Needs("prefixes")] = 0
    token_table: Annotated[TokenTable | None, Unchecked()] = None  # set by `of_tokens`
    concurrency: Annotated[int | None, between(1, MAX_CLIENTS)] = None
    graphs: Annotated[Graphs | None, Unchecked()] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.burst_jobs is not None and self.burstiness == 1:
            raise InputError("burst_jobs needs a burstiness over 1, the rate in bursts over that in lulls")
        if self.cycle_amplitude:
            check_number("the jobs in a cycle, rate x cycle_seconds,", round(self.rate * self.cycle_seconds), 100, 2e9)
        elif self.cycle_seconds != DAY:
            raise InputError("cycle_seconds needs a cycle_amplitude over 0, such as 0.5")
        if self.lengths not in LENGTHS:
            raise InputError(f"lengths must be one of {', '.join(LENGTHS)}, not {self.lengths!r}")
        if self.length_cv is not None:
            check_number(f"length_cv of {self.lengths} lengths", self.length_cv, *LENGTHS[self.lengths].cv_range)
        check_number("the number of job types", len(self.mix), 1, 64, whole=True)
        if not math.isclose(sum(self.mix.values()), 1, abs_tol=0.011):
            raise InputError(f"the shares of the job types must add up to 1, not {sum(self.mix.values()):g}")
        if self.input_tokens is not None and self.prefix_tokens > self.input_tokens - 1:
            raise InputError(f"prefix_tokens are a part of input_tokens, so they must be under {self.input_tokens:g}")
        if self.prefixes and self.token_table:
            raise InputError("prefixes are for log-normal counts; to replay shared prefixes, use a log with hash_ids")
        if self.concurrency and (self.rate, self.burstiness, self.cycle_amplitude) != (Workload.rate, 1, 0):
            raise InputError("with a concurrency, jobs are sent as others end; give no rate, bursts or cycle")
        if isinstance(self.deadline, DefaultDeadline) and (self.has_tokens or self.graphs is not None):
            object.__setattr__(self, "deadline", None)  # it suits only the paper's jobs
        self._check_graphs()

    def _check_graphs(self) -> None:
        if isinstance(self.graphs, str):
            object.__setattr__(self, "graphs", Graphs.shaped(self.graphs))
        if self.graphs is None:
            return
        if self.has_tokens or self.generator:
            raise InputError("task graphs go with built-in lengths, and not with tokens or a generator")
        if not self.graphs.is_shape:
            object.__setattr__(self, "mean_length", max(float(self.graphs.critical_path.mean()), 1e-9))

    @classmethod
    def of(
        cls, generator: JobFunction, *, types: Sequence[str] = ("",), jobs: int = 8000, deadline: float | None = None
    ) -> "Workload":
        """Independent streams of `jobs` jobs from `generator(key, index, stream_key) -> (gap, length, type)`, in JAX.

        It makes the job at `index` of a stream: the seconds since the last arrival, its length in seconds, and an index
        into `types`. Each job has its own `key`, and a stream's jobs share `stream_key`. The workload's `rate`,
        `mean_length` and `mix` are estimated from a sample, for the offered load and for the learners' inputs.
        """
        check_number("jobs", jobs, 1, MAX_JOBS, whole=True)
        if isinstance(types, str) or len(set(types)) != len(types) or not types:
            raise InputError(f"types must be a list of different names, not {types!r}")
        own = UserJobs.of(generator, jobs, len(types))
        mix = dict(zip(types, own.job_shares, strict=True))
        return cls(own.rate, jobs, mix, deadline, mean_length=own.mean_length, generator=own)

    @classmethod
    def of_tokens(cls, input_tokens: ArrayLike, output_tokens: ArrayLike, **others: Any) -> "Workload":
        """Requests drawn from the rows of these two lists, with equal chance. `others` are a workload's arguments."""
        table = TokenTable(input_tokens, output_tokens)
        inputs, outputs = table.counts.mean(axis=1).tolist()
        return cls(input_tokens=inputs, output_tokens=outputs, token_table=table, **others)

    @property
    def types(self) -> list[str]:
        """The names of the job types. A job's `type` is an index into them."""
        return list(self.mix)

    @property
    def has_deadline(self) -> bool:
        return self.deadline is not None

    @property
    def has_tokens(self) -> bool:
        return self.input_tokens is not None

    @property
    def sharing(self) -> PrefixTree | None:
        return (
            PrefixTree.of(np.zeros(self.prefixes), np.full(self.prefixes, self.prefix_tokens))
            if self.prefixes
            else None
        )

    def settings(self) -> dict[str, Any]:
        """The fields as plain data, for a run's record. Unused features are left out."""
        settings = {name: value for name, value in vars(self).items() if name != "generator"} | {"mix": dict(self.mix)}
        del settings["token_table"], settings["rate" if self.concurrency else "concurrency"]
        del settings["graphs"]
        if self.graphs:
            settings |= {"graphs": self.graphs.label, "tasks": float(self.graphs.sizes.mean())}
        if self.token_table:
            settings |= {"token_table": repr(self.token_table), "tokens_cv": None}
        if self.burst_jobs is None:
            del settings["burst_jobs"]
        if not self.cycle_amplitude:
            del settings["cycle_amplitude"], settings["cycle_seconds"]
        for name in ("lengths", "mean_length", "length_cv") if self.has_tokens else TOKEN_FIELDS:
            del settings[name]
        if self.generator:
            settings |= {"lengths": "custom", "generator": getattr(self.generator.function, "__name__", "generator")}
        return settings

    def _shares(self) -> np.ndarray:
        return np.array(list(self.mix.values())) / sum(self.mix.values())

    def demand(self) -> np.ndarray:
        """Seconds of length that arrive in a second, for each type."""
        shares = np.array(self.generator.work_shares) if self.generator else self._shares()
        return self.rate * self._job_mean("work") * shares

    def _job_mean(self, name: str) -> float:
        """Of the `work` or the `critical_path`. A shape's path is that of tasks of the mean length."""
        if not self.graphs:
            return self.mean_length
        return float(getattr(self.graphs, name).mean()) * (self.mean_length if self.graphs.is_shape else 1)

    @property
    def usual_length(self) -> float:
        """About what a job takes alone on matching machines of speed 1."""
        return self._job_mean("critical_path")

    def scaled(self, load: float) -> "Workload":
        """The same jobs, arriving `load` times as fast, or from that many times the clients."""
        if self.concurrency:
            return replace(self, concurrency=max(round(self.concurrency * load), 1))
        return replace(
            self, rate=self.rate * load, cycle_seconds=self.cycle_seconds / load if self.cycle_amplitude else DAY
        )

    def trace(self, seed: int = 0, stream: int = 0, *, every: int = 1) -> Trace:
        """The jobs of the `stream`, counted from 0, that `compare` runs with this `seed`; or only `every` so many."""
        check_number("the number of jobs in a trace", -(-self.jobs // every), 1, MAX_TRACE_JOBS, whole=True)
        steps, clock, chunks = STEPS * (1 if self.jobs <= 64 * STEPS else 64), 0.0, []
        for start in range(0, self.jobs, steps):
            job = jax.device_get(self.draw(seed, np.array([stream], np.int32), start, steps))
            arrival = clock + job.gap.cumsum(axis=0, dtype=np.float64)
            kept = itemgetter((slice(-start % every, self.jobs - start, every), 0))
            clock = arrival[-1, 0]
            chunks.append(jax.tree.map(np.copy, jax.tree.map(kept, (arrival, job))))
        arrival, job = jax.tree.map(lambda *parts: np.concatenate(parts), *chunks)
        trace = Trace.of(arrival, job.length, job.type, self.deadline, types=self.types)
        if self.graphs:
            return self._with_graphs(trace, job.graph, seed, stream, every)
        sharing = self.sharing
        prefixes = sharing and Prefixes(job.prefix, sharing)
        return replace(trace, input_tokens=job.input_tokens, output_tokens=job.output_tokens, prefixes=prefixes)

    def _with_graphs(self, trace: Trace, graph: np.ndarray, seed: int, stream: int, every: int) -> Trace:
        graphs, rates = self.graphs, self.rates()
        assert graphs
        if graphs.is_shape:
            check_number("the number of tasks in a trace", trace.jobs * len(graphs.length), 1, MAX_TRACE_JOBS)
            job, place = np.indices((trace.jobs, len(graphs.length)), np.int32)
            bits = length_bits(np.uint32(seed), np.int32(stream), job * every, place)
            drawn = rates.mean_length * LENGTHS[self.lengths].draw(bits, jnp.asarray(rates.cv))
            graphs, graph = graphs.repeated(np.where(place == 0, trace.length[:, None], drawn)), job[:, 0]
        return replace(trace, length=graphs.critical_path[graph], graphs=graphs, graph=graph)

    def _token_rates(self) -> TokenRates | None:
        if self.input_tokens is None or self.output_tokens is None:
            return None
        return TokenRates(
            mean_input=np.float32(self.input_tokens - self.prefix_tokens),
            mean_output=np.float32(self.output_tokens),
            cv=np.float32(self.tokens_cv),
            prefixes=np.int32(self.prefixes) if self.prefixes else None,
            prefix_tokens=np.int32(self.prefix_tokens),
            table=self.token_table.arrays() if self.token_table else None,
        )

    @property
    def law(self) -> Law:
        return self.generator or self.lengths

    def rates(self) -> Rates:
        cycle = None
        if self.cycle_amplitude:
            cycle = arrivals.cycle_factors(self.cycle_amplitude), np.int32(round(self.rate * self.cycle_seconds))
        return Rates(
            mean_gap=np.float32(1 / self.rate),
            mean_length=np.float32(self.mean_length),
            cv=np.float32(LENGTHS[self.lengths].cv if self.length_cv is None else self.length_cv),
            deadline=np.float32(np.inf if self.deadline is None else self.deadline),
            thresholds=np.cumsum(self._shares())[:-1].astype(np.float32),
            burstiness=None if self.burstiness == 1 else np.float32(self.burstiness),
            bridge_chances=None if self.burst_jobs is None else arrivals.bridge_chances(self.burst_jobs),
            cycle=cycle,
            tokens=self._token_rates(),
            critical_paths=self.graphs and self.graphs.critical_path[self.graphs.is_shape :].astype(np.float32),
        )

    def draw(self, seed: int, streams: np.ndarray, start: int, steps: int) -> Job:
        """Jobs `start` to `start + steps` of the `streams`, an array of their numbers, under this `seed`.

        Their `gap` since the last arrival and their `length`, in seconds, and their `type` are [steps, streams].
        """
        word = seed if isinstance(seed, jax.Array) else np.uint32(seed)
        return _draw_table(self.rates(), self.law, word, streams, np.int32(start), steps, np.int32(self.jobs))  # type: ignore[no-any-return]
