"""Training a dispatch agent from Python, and its learning curves."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jaxsched.api.policies import PolicyLike, load_policies
from jaxsched.dispatch.analysis.load import with_defaults
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.trace import Trace
from jaxsched.errors import InputError
from jaxsched.learn.driver import Progress
from jaxsched.learn.episodes import Setting
from jaxsched.learn.registry import AGENTS, configure
from jaxsched.learn.rewards import Reward
from jaxsched.learn.training import KIND, Training, TrainingConfig, fit, run_record
from jaxsched.runtime import devices, hosts
from jaxsched.runtime.files import refuse_inputs
from jaxsched.runtime.runs import run_folder


def configure_run(
    agent: str,
    settings: Sequence[Setting],
    seeds: int,
    seed: int,
    preset: str,
    hyperparameters: Mapping[str, Any],
    grid: Mapping[str, Sequence[Any]],
) -> TrainingConfig:
    for setting in settings:
        setting.check()
    if (own := settings[0].reward) is not None:
        if not callable(own):
            raise InputError(f"`reward` takes a function; a built-in one is the hyperparameter reward={own}")
        if "reward" in {**hyperparameters, **grid}:
            raise InputError("a reward of your own replaces the hyperparameter `reward`; pass only one of them")
    chosen, points = asdict(configure(agent, preset, hyperparameters)), {name: list(x) for name, x in grid.items()}
    return TrainingConfig(agent, chosen, points, seed, seeds, settings[0].fleet.machines)


@contextmanager
def trained(
    config: TrainingConfig,
    settings: Sequence[Setting],
    director: PolicyLike,
    out: str | Path | None,
    progress: Progress | None,
    **opening: bool,
) -> Iterator[Training]:
    """Train, and keep the run folder locked while the caller adds to it. A mistake is refused before it is opened."""
    policy = load_policies(director)[0]
    record = run_record(config, settings, policy)
    cohorts = [AGENTS[config.agent].cohorts([*part.members.values()], settings, policy) for part in config.parts()]
    if out is not None:
        refuse_inputs(Path(out) / name for name in ("curves.csv", "curves.png"))
    with nullcontext() if out is None else run_folder(out, KIND, record, **opening):
        training = fit(config, cohorts, all(setting.source.has_deadline for setting in settings), out, progress)
        if out is not None and hosts.leads():
            from jaxsched.report.output import save_curves

            save_curves(training.curves, Path(out))
        yield training


def train_dispatch(
    agent: str,
    workload: Workload | Trace | Sequence[tuple[Workload | Trace, Fleet]] | None = None,
    fleet: Fleet | None = None,
    *,
    seeds: int = 1,
    seed: int = 0,
    preset: str = "default",
    hyperparameters: Mapping[str, Any] | None = None,
    grid: Mapping[str, Sequence[Any]] | None = None,
    director: PolicyLike = "suitable",
    estimate_error: float = 0.0,
    reward: Reward | None = None,
    room: int | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
    device: str = "auto",
) -> Training:
    """Train `seeds` seeds of an agent, from `seed` on, at each point of `grid`.

    The agents are `dqn`, `dueling`, `airl`, `ppo`, `scorer` and `balancer`, which sees only what a real one does.
    `hyperparameters` change the `preset`, `default` or `paper`. `director` is the policy that AIRL's expert imitates.
    The last two also take a list of (workload, fleet) pairs. A trace is used whole, so hold its later part back with
    `Trace.part`. `estimate_error` is the log deviation of the lengths that the agent is told.
    `reward(job)` replaces the agent's reward: JAX code from one placed job to a number. On a fleet that needs the
    event engine, `room` is the most jobs that a training stream can hold at once; a warning says if it was too little.

    `out` is a run folder, which also gets the learning curves; `resume` goes on with the run in it, and `overwrite`
    replaces that. `progress(done, total)` counts epochs. `device` is auto, cpu or gpu.
    """
    if isinstance(workload, Sequence) and (fleet or not workload):
        raise InputError("pass either a workload and a fleet, or a list of such pairs that is not empty")
    pairs = workload if isinstance(workload, Sequence) else [with_defaults(workload, fleet)]
    settings = [Setting(*pair, estimate_error, reward, room) for pair in pairs]
    config = configure_run(agent, settings, seeds, seed, preset, hyperparameters or {}, grid or {})
    with (
        devices.use(device),
        trained(config, settings, director, out, progress, resume=resume, overwrite=overwrite) as run,
    ):
        return run
