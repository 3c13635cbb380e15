"""`jaxsched train dispatch`."""

import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxsched.cli.device import on_device
from jaxsched.cli.flags import (
    Json,
    Overwrite,
    Resume,
    Seed,
    Streams,
    option,
    pairs,
    parse_value,
)
from jaxsched.cli.hosts import on_hosts
from jaxsched.cli.output import note, progress, show
from jaxsched.cli.workload import WorkloadFlags, with_workload_flags
from jaxsched.errors import InputError

BEST_RULES = 3


def _own_reward(text: str) -> Any:
    from jaxsched.api.policies import defined_in

    path, _, name = text.rpartition(":")
    if not path.endswith(".py"):
        raise InputError(f"--reward takes FILE.py:NAME; for a built-in one, pass --set reward={text}")
    if not callable(found := defined_in(path, name)):
        raise InputError(f"{path} has no function called {name!r}")
    return found


@on_hosts
@on_device
@with_workload_flags
def train_dispatch(
    flags: WorkloadFlags,
    agent: Annotated[
        str, option("dqn, dueling, airl, ppo, scorer, balancer, queue, or your own FILE.py:NAME.", "AGENT")
    ],
    out: Annotated[Path, option("The run folder.", "DIR")],
    seeds: Annotated[int, option("Train this many seeds, from --seed on.", "N")] = 1,
    seed: Seed = 0,
    preset: Annotated[str, option("Ours, the AIRL paper's, or its code's.", "default|paper|authors")] = "default",
    epochs: Annotated[int | None, option("Epochs to train. A stopped run resumes from the end of one.", "N")] = None,
    price: Annotated[float | None, option("Scorer, balancer, PPO: what response time costs in success.", "X")] = None,
    set: Annotated[list[str] | None, option("Change a hyperparameter; repeat it.", "NAME=VALUE")] = None,
    grid: Annotated[list[str] | None, option("Train every combination; repeat it.", "NAME=A,B")] = None,
    director: Annotated[str, option("AIRL: the policy that its expert imitates. Default: suitable.", "P")] = "suitable",
    reward: Annotated[str | None, option("Your own reward: a function of one job.", "FILE.py:NAME")] = None,
    train_share: Annotated[float, option("Trace: the earlier share to train on. Default: 0.7.", "X")] = 0.7,
    network: Annotated[str | None, option("Your own Flax network for the agent.", "FILE.py:NAME")] = None,
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Write the log for TensorBoard too.")] = False,
    streams: Streams = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Train a dispatch policy, then compare it with the best rules on unseen jobs."""
    changes = {name: parse_value(text) for name, text in pairs("--set", set or [], "NAME=VALUE").items()}
    changes |= {name: value for name, value in (("epochs", epochs), ("price", price)) if value is not None}
    points = {
        name: list(map(parse_value, text.split(","))) for name, text in pairs("--grid", grid or [], "NAME=A,B").items()
    }
    from jaxsched.api.compare import compare
    from jaxsched.api.policies import own_code
    from jaxsched.api.setting import run_config
    from jaxsched.api.train import configure_run, trained
    from jaxsched.dispatch.policies.queue import QUEUED
    from jaxsched.dispatch.policies.registry import FIXED, LLM_DEFAULTS
    from jaxsched.dispatch.workloads.trace import Trace
    from jaxsched.formats.tables import write_csv
    from jaxsched.learn.episodes import Setting
    from jaxsched.learn.registry import configure
    from jaxsched.report.summary import best_first
    from jaxsched.runtime.files import refuse_inputs

    learner = own_code(agent) if ".py:" in agent else agent
    source, fleet = flags.setting()
    unseen = source
    run_config(source, streams)  # a bad --streams is refused before the training, not after it
    refuse_inputs([out / "comparison.csv"])
    if isinstance(source, Trace):
        cut = int(train_share * source.jobs) if 0 < train_share < 1 else 0
        if not 0 < cut < source.jobs:
            raise InputError(f"--train-share {train_share:g} must leave some of the {source.jobs:,} jobs on each side")
        note(f"Training on the first {cut:,} jobs, and scoring on the last {source.jobs - cut:,}.")
        source, unseen = source.part(0, cut), source.part(cut, source.jobs)
    elif flags.jobs is not None and hasattr(configure(learner, preset, {}), "epoch_steps"):
        changes = {"epoch_steps": flags.jobs} | changes
    settings = [Setting(source, fleet, flags.estimate_error, _own_reward(reward) if reward else None)]
    config = configure_run(
        learner, settings, seeds, seed, preset, changes, points, own_code(network) if network else None
    )
    same: dict[str, Any] = {"streams": streams, "seed": seed, "estimate_error": flags.estimate_error}
    with ExitStack() as locks:
        with progress("Training") as report:
            options: dict[str, Any] = {"tensorboard": tensorboard, "resume": resume, "overwrite": overwrite}
            run = trained(config, settings, director, out, report, held_out=unseen, **options)
            training = locks.enter_context(run)
        with progress("Scoring") as report:
            same |= {"progress": report, "breakdown": False}
            # A policy that sees only what a real balancer sees meets the best of those.
            blind = all(policy.real_balancer for policy in training.policies)
            known = LLM_DEFAULTS if fleet.is_llm else [name for name in FIXED if FIXED[name].real_balancer or not blind]
            known, always = (list(QUEUED), "easy") if agent == "queue" else (known, "earliest-finish")
            with warnings.catch_warnings(action="ignore"):
                rules = best_first(compare(list(known), unseen, fleet, **same).rows)
            rivals = dict.fromkeys([*(row["policy"] for row in rules[:BEST_RULES]), always])
            result = compare([training, *rivals], unseen, fleet, **same)
        write_csv(out / "comparison.csv", result.table())
    show(result, json)
    code = network or (agent if learner is not agent else None)
    note(f"Wrote {out}; use it with: jaxsched compare --policy {out}{f'@{code}' if code else ''}")
