"""The flags that describe the jobs and the fleet, for every command that simulates them."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxsched.cli.flags import (
    FormatName,
    NoHeader,
    Pattern,
    Where,
    number,
    option,
    pairs,
    parse_numbers,
    with_flags,
)
from jaxsched.cli.output import note
from jaxsched.errors import InputError

if TYPE_CHECKING:
    from jaxsched.dispatch.model.fleet import Fleet
    from jaxsched.dispatch.workloads.generated import Workload
    from jaxsched.dispatch.workloads.trace import Trace

GENERATED_ONLY = (
    "rate",
    "concurrency",
    "io_share",
    "mix",
    "jobs",
    "lengths",
    "mean_length",
    "length_cv",
    "burstiness",
    "burst_jobs",
    "cycle_amplitude",
    "cycle_seconds",
    "input_tokens",
    "output_tokens",
    "tokens_cv",
    "prefixes",
    "prefix_tokens",
    "graph",
)
TRACE_ONLY = (
    "column",
    "time_unit",
    "date_format",
    "time_zone",
    "window",
    "where",
    "no_header",
    "format",
    "pattern",
    "block_tokens",
    "no_widths",
)
ROLES = "arrival, length, response, server, type, deadline, width, parents, input_tokens, output_tokens and so on"


@dataclass(frozen=True)
class WorkloadFlags:
    trace: Annotated[
        Path | None, typer.Argument(help="A log: a table, spans, SWF, sacct or a proxy's. Else jobs are generated.")
    ] = None
    fleet: Annotated[
        str | None,
        option("8, io=5,compute=5 (the default) or FILE.toml. With a trace: its servers, or 70% load.", "SPEC"),
    ] = None
    machines: Annotated[int | None, option("Resize the fleet to this many machines, in proportion.", "N")] = None
    slots: Annotated[int | None, option("Jobs that each machine runs at once.", "N")] = None
    queue_limit: Annotated[int | None, option("Jobs that may wait at a machine; more are rejected.", "N")] = None
    timeout: Annotated[float | None, option("A job leaves when it has waited this long.", "SECONDS")] = None
    deadline: Annotated[float | None, option("A job succeeds within this. Default: 0.25 if generated.", "SECONDS")] = (
        None
    )
    speed: Annotated[float, option("Execution time is length / X, for tokens or instructions.", "X")] = 1.0
    load_scale: Annotated[float, option("Make jobs arrive X times as fast.", "X")] = 1.0
    estimate_error: Annotated[float, option("Log deviation of the lengths that policies are told.", "SIGMA")] = 0.0
    rate: Annotated[float | None, option("Generated: jobs a second. Default: 25.", "X")] = None
    concurrency: Annotated[
        int | None, option("Generated: N clients each send their next job when their last has ended.", "N")
    ] = None
    io_share: Annotated[float | None, option("Generated: the share of io jobs. Default: 0.5.", "X")] = None
    mix: Annotated[str | None, option("Generated: any job types and their shares.", "a=0.2,b=0.8")] = None
    jobs: Annotated[int | None, option("Generated: jobs in a stream. Default: enough for queues to settle.", "N")] = (
        None
    )
    lengths: Annotated[str | None, option("Generated: normal (default), exponential, lognormal, pareto.", "NAME")] = (
        None
    )
    mean_length: Annotated[float | None, option("Generated: the mean length. Default: 0.2.", "SECONDS")] = None
    length_cv: Annotated[float | None, option("Generated: the lengths' deviation over their mean.", "X")] = None
    burstiness: Annotated[float | None, option("Generated: the rate in bursts over that in lulls.", "X")] = None
    burst_jobs: Annotated[
        float | None, option("Generated: bursts and lulls end at random, after this many jobs on average.", "N")
    ] = None
    cycle_amplitude: Annotated[
        float | None, option("Generated: the share by which the rate swings about its mean.", "X")
    ] = None
    cycle_seconds: Annotated[
        float | None, option("Generated: the period of that swing. Default: a day.", "SECONDS")
    ] = None
    input_tokens: Annotated[float | None, option("Generated, for an llm fleet: a prompt's mean tokens.", "N")] = None
    output_tokens: Annotated[float | None, option("Generated, for an llm fleet: an output's mean tokens.", "N")] = None
    tokens_cv: Annotated[float | None, option("Generated: the tokens' deviation over their mean. Default: 1.", "X")] = (
        None
    )
    prefixes: Annotated[int | None, option("Generated: prompts begin with one of this many prefixes.", "N")] = None
    prefix_tokens: Annotated[int | None, option("Generated: the tokens in each of those prefixes.", "N")] = None
    graph: Annotated[
        list[str] | None, option("Generated: chain:N, fork-join:N, layered:LxW, or a workflow's file; may repeat.", "G")
    ] = None
    column: Annotated[list[str] | None, option(f"Trace: the column for {ROLES}.", "ROLE=NAME")] = None
    block_tokens: Annotated[int | None, option("Trace: tokens for each of the hash_ids. Default: 512.", "N")] = None
    time_unit: Annotated[str | None, option("Trace: of numeric arrivals.", "s|ms|us|ns|days")] = None
    date_format: Annotated[str | None, option("Trace: a strptime format, for ambiguous dates.", "FORMAT")] = None
    time_zone: Annotated[str | None, option("Trace: of dates without an offset, such as UTC.", "ZONE")] = None
    window: Annotated[str | None, option("Trace: only these seconds after the first arrival.", "START:END")] = None
    served_by: Annotated[
        str | None, option("Trace: the fleet that gave its response times, or none if they are pure work.", "SPEC")
    ] = None
    no_widths: Annotated[bool, typer.Option("--no-widths", help="Trace: leave out widths and estimates.")] = False
    where: Where = None
    no_header: NoHeader = False
    format: FormatName = None
    pattern: Pattern = None

    def refuse(self, names: tuple[str, ...], why: str) -> None:
        for name in names:
            if getattr(self, name) is not None and getattr(self, name) is not False:
                raise InputError(f"--{name.replace('_', '-')} {why}")

    def _generated(self) -> "Workload":
        from jaxsched.dispatch.model.checks import check_number
        from jaxsched.dispatch.workloads.generated import Workload

        if self.trace is None:
            self.refuse((*TRACE_ONLY, "served_by"), "needs a trace")
        if self.concurrency is not None:
            self.refuse(("rate",), "and --concurrency both set the load; pass one")
        check_number("--speed", self.speed, 1e-12, 1e18)
        check_number("--load-scale", self.load_scale, 1e-6, 1e6)
        given = {name: value for name in (*GENERATED_ONLY, "deadline") if (value := getattr(self, name)) is not None}
        if graphs := given.pop("graph", None):
            from jaxsched.formats.traces import read_graphs

            given["graphs"] = read_graphs(*graphs)
            if not given["graphs"].is_shape:
                self.refuse(("lengths", "mean_length", "length_cv"), "is for shapes; a file's tasks have lengths")
                if self.speed != 1:
                    raise InputError("--speed does not apply to the files of --graph; set speed in a fleet file")
        if self.mix is not None:
            self.refuse(("io_share",), "and --mix both give the job types; pass one")
            given["mix"] = parse_numbers("--mix", self.mix, "TYPE=SHARE")
        elif (share := given.pop("io_share", None)) is not None:
            check_number("--io-share", share, 0, 1)
            given["mix"] = {"io": share, "compute": 1 - share}
        if self.input_tokens is not None or self.trace:
            self.refuse(("lengths", "mean_length", "length_cv"), "is for jobs with a length, and not for tokens")
            if self.speed != 1:
                raise InputError("--speed divides lengths, and tokens have none; set speed in the fleet file")
            given = {"deadline": None, "mix": {"": 1.0}} | given
        given["mean_length"] = given.get("mean_length", Workload.mean_length) / self.speed
        workload = Workload.of_tokens(*self._token_counts(self.trace), **given) if self.trace else Workload(**given)
        return workload.scaled(self.load_scale)

    def _token_counts(self, path: Path) -> Any:
        """Beside a rate or a concurrency, the file gives only the sizes of requests."""
        from jaxsched.formats.tables import TableOptions
        from jaxsched.formats.token_table import read_token_table

        self.refuse(("input_tokens", "output_tokens", "tokens_cv"), "and the file both give token counts; pass one")
        of_replays = ("time_unit", "date_format", "time_zone", "window", "block_tokens", "served_by")
        self.refuse(of_replays, "is for replaying a log")
        options = TableOptions(self.format, self.pattern, not self.no_header, self.where or ())
        table, skipped = read_token_table(path, pairs("--column", self.column or [], "ROLE=NAME"), options)
        others = f", without {skipped:,} that lack a count or were left out" * bool(skipped)
        note(f"Requests are drawn from the token counts of {table.counts.shape[1]:,} rows of {path}{others}.")
        return table.counts

    @property
    def _replays(self) -> bool:
        return self.trace is not None and self.rate is None and self.concurrency is None

    @cached_property
    def _log(self) -> "Trace":
        """Read the trace and say what it holds, ahead of any warnings about it."""
        from jaxsched.api.replay import replay_log
        from jaxsched.formats.traces import describe_trace, read_trace
        from jaxsched.runtime import hosts

        assert self.trace is not None
        with warnings.catch_warnings(record=True) as cautions:
            trace = read_trace(
                self.trace,
                pairs("--column", self.column or [], "ROLE=NAME"),
                time_unit=self.time_unit,
                date_format=self.date_format,
                time_zone=self.time_zone,
                speed=self.speed,
                deadline=self.deadline,
                where=self.where or (),
                header=not self.no_header,
                format=self.format,
                pattern=self.pattern,
                block_tokens=self.block_tokens,
                served_by=self.served_by,
                widths=not self.no_widths,
            )
        if hosts.leads():
            note(describe_trace(trace))
        for caution in cautions:
            warnings.warn(caution.message, stacklevel=2)
        return replay_log(trace) if trace.served_by else trace

    def source(self) -> "Workload | Trace":
        if not self._replays:
            return self._generated()
        self.refuse(GENERATED_ONLY, "is for generated jobs; for a trace see --load-scale, --window and --speed")
        trace = self._log
        if self.window is not None:
            if self.window.count(":") != 1:
                raise InputError(f"--window {self.window!r} is not START:END in seconds, such as 3600:7200 or :600")
            start, end = self.window.split(":")
            trace = trace.window(number("--window", start or "0"), number("--window", end or "inf"))
            note(f"Jobs in the window: {trace.jobs:,}.")
        return trace.scaled(self.load_scale)

    def given_fleet(self) -> "Fleet":
        """The fleet that the flags describe. For a trace it defaults to the one that served it, or to one machine."""
        from jaxsched.dispatch.model.fleet import Fleet
        from jaxsched.formats.fleets import read_fleet

        if self.fleet is not None:
            fleet = read_fleet(self.fleet)
        else:
            fleet = self._log.served_by or Fleet.of(1) if self._replays else Fleet.of(io=5, compute=5)
        if self.slots is not None:
            fleet = replace(fleet, groups=[replace(group, slots=self.slots) for group in fleet.groups])
        limits = {name: value for name in ("queue_limit", "timeout") if (value := getattr(self, name)) is not None}
        fleet = replace(fleet, **limits)
        return fleet if self.machines is None else fleet.resized(self.machines)

    def setting(self) -> tuple["Workload | Trace", "Fleet"]:
        from jaxsched.dispatch.analysis.load import sized_for
        from jaxsched.dispatch.workloads.trace import Trace

        fleet, source = self.given_fleet(), self.source()
        if isinstance(source, Trace) and self.fleet is None and self.machines is None and not source.served_by:
            return sized_for(source, fleet)
        return source, fleet


def with_workload_flags(command: Callable[..., None], only: Sequence[str] = ()) -> Callable[..., None]:
    """Offer the fields of `WorkloadFlags`, or `only` some, as flags in place of the command's first parameter."""
    fields = inspect.signature(WorkloadFlags).parameters
    shared = {name: fields[name] for name in only or fields}
    own = list(inspect.signature(command).parameters.values())[1:]

    def run(**values: Any) -> None:
        command(WorkloadFlags(**{name: values.pop(name) for name in shared}), **values)

    return with_flags(run, command, [*own, *shared.values()])
