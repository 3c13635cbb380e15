"""`jaxsched sweep`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from jaxsched.cli.compare import Bound, Chunk, Resamples
from jaxsched.cli.flags import (
    Json,
    Overwrite,
    Policies,
    RandomTies,
    Seed,
    Streams,
    option,
    pairs,
    parse_numbers,
    parse_value,
)
from jaxsched.cli.output import note, output_folder, progress, show
from jaxsched.cli.workload import WorkloadFlags, with_workload_flags
from jaxsched.errors import InputError

# These flags change what others give, so a sweep must apply them after the varied values and not before.
MODIFIERS = ("speed", "load_scale", "machines", "slots", "queue_limit", "timeout")


def _value(name: str, text: str) -> Any:
    """One value of a setting. A mix becomes a dict."""
    return parse_numbers("mix", text, "TYPE=SHARE") if name == "mix" else parse_value(text)


def _name(text: str) -> str:
    """Hyphens stand for underscores, except in the name of a job type."""
    return text if text.startswith("priority.") else text.replace("-", "_")


def _varied(items: list[str]) -> dict[str, list[Any]]:
    """Each `--vary`'s values. They are split at commas or, where values hold commas themselves, at semicolons."""
    texts = {_name(name): text for name, text in pairs("--vary", items, "NAME=A,B,C").items()}
    if len(texts) < len(items):
        raise InputError("--vary names one setting twice; give all of its values at once")
    return {
        name: [_value(name, part.strip()) for part in text.split(";" if ";" in text or "=" in text else ",")]
        for name, text in texts.items()
    }


@with_workload_flags
def sweep(
    flags: WorkloadFlags,
    vary: Annotated[
        list[str], option("Values of a flag, fleet key or hyperparameter; repeat it for a grid.", "NAME=A,B,C")
    ],
    policy: Policies = None,
    agent: Annotated[str | None, option("Also train this agent at each combination.", "NAME")] = None,
    seeds: Annotated[int, option("With --agent: train this many seeds.", "N")] = 1,
    set: Annotated[list[str] | None, option("With --agent: fix a hyperparameter; repeat it.", "NAME=VALUE")] = None,
    streams: Streams = None,
    seed: Seed = 0,
    random_ties: RandomTies = False,
    resamples: Resamples = 0,
    bound: Bound = False,
    chunk: Chunk = None,
    out: Annotated[Path | None, option("Write the table as CSV, the settings and an HTML report here.", "DIR")] = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Compare dispatch policies at every combination of some settings."""
    from jaxsched.api import sweep as sweeping

    varied, defaults = _varied(vary), WorkloadFlags()
    # A trace's speed stays a flag, because its lengths are checked against their limit as they are read.
    moved = [name for name in MODIFIERS if name in varied or not (name == "speed" and flags.trace)]
    given = {name: [getattr(flags, name)] for name in moved if getattr(flags, name) != getattr(defaults, name)}
    plain = replace(flags, **{name: getattr(defaults, name) for name in moved})
    with output_folder(out, overwrite, ["sweep"]):
        fleet, source = plain.given_fleet() if flags.fleet else None, plain.source()
        with progress("Sweeping") as report:
            result = sweeping.sweep(
                varied | {name: values for name, values in given.items() if name not in varied},
                policy or None,
                source,
                fleet,
                agent=agent,
                seeds=seeds,
                hyperparameters={n: _value(n, text) for n, text in pairs("--set", set or [], "NAME=VALUE").items()},
                streams=streams,
                seed=seed,
                random_ties=random_ties,
                estimate_error=flags.estimate_error,
                resamples=resamples,
                bound=bound,
                chunk=chunk,
                progress=report,
            )
        if out:
            result.save(out)
    show(result, json)
    if out:
        note(f"Wrote {out / 'report.html'} and the table beside it.")
