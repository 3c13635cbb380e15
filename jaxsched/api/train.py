"""Training a dispatch agent from Python, and its learning curves."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import flax.linen as nn

from jaxsched.api.policies import PolicyLike, load_policies
from jaxsched.dispatch.analysis.load import with_defaults
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.trace import Trace
from jaxsched.errors import InputError
from jaxsched.learn.custom import DispatchLearner
from jaxsched.learn.driver import Progress
from jaxsched.learn.episodes import Setting
from jaxsched.learn.registry import configure
from jaxsched.learn.rewards import Reward, check_reward
from jaxsched.learn.training import KIND, Row, Training, TrainingConfig, check_same_code, cohorts_of, fit, run_record
from jaxsched.runtime import devices, hosts, migrations
from jaxsched.runtime.files import refuse_inputs
from jaxsched.runtime.runs import run_folder

Callback = Callable[[dict[str, Any]], None]


def configure_run(
    agent: str | DispatchLearner,
    settings: Sequence[Setting],
    seeds: int,
    seed: int,
    preset: str,
    hyperparameters: Mapping[str, Any],
    grid: Mapping[str, Sequence[Any]],
    network: nn.Module | None,
) -> TrainingConfig:
    for setting in settings if agent != "queue" else ():  # which checks its own
        setting.check()
    if (own := settings[0].reward) is not None:
        if not callable(own):
            raise InputError(f"`reward` takes a function; a built-in one is the hyperparameter reward={own}")
        if "reward" in {**hyperparameters, **grid}:
            raise InputError("a reward of your own replaces the hyperparameter `reward`; pass only one of them")
        for kind in {(one.fleet.is_llm, one.source.has_deadline, one.fleet.has_watts) for one in settings}:
            check_reward(own, *kind)
    if network is not None and (unused := {"hidden", "layers", "from_shipped"} & {*hyperparameters, *grid}):
        raise InputError(f"the hyperparameter {min(unused)} is about the built-in network, which yours replaces")
    chosen, points = asdict(configure(agent, preset, hyperparameters)), {name: list(x) for name, x in grid.items()}
    return TrainingConfig(agent, chosen, points, seed, seeds, settings[0].fleet.machines, network)


def _held_out_setting(setting: Setting, jobs: Workload | Trace | None) -> Setting | None:
    """A workload has streams to spare, but all of a trace is trained on."""
    if jobs is None:
        return setting if isinstance(setting.source, Workload) else None
    return setting._replace(source=jobs)


def _comparable(out: str | Path, record: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """A run's `stored` settings, in a form that equals `record` if the run can go on with that."""
    if "fingerprint" in record and stored.get("own_code") == record["own_code"]:
        check_same_code(out, stored, record["fingerprint"])
        stored["fingerprint"] = record["fingerprint"]  # they may differ by rounding
    migrations.complete_fleets(stored, lambda fleet: Fleet.from_settings(fleet).settings())
    return stored


@contextmanager
def trained(
    config: TrainingConfig,
    settings: Sequence[Setting],
    director: PolicyLike,
    out: str | Path | None,
    progress: Progress | None,
    *,
    held_out: Workload | Trace | None = None,
    callback: Callback | None = None,
    tensorboard: bool = False,
    resume: bool = False,
    overwrite: bool = False,
) -> Iterator[Training]:
    """Train, and keep the run folder locked while the caller adds to it. A mistake is refused before it is opened."""
    policy = load_policies(director)[0]
    watched = out is not None or callback or held_out is not None or isinstance(config.agent, DispatchLearner)
    scored = _held_out_setting(settings[0], held_out) if watched else None
    cohorts = [cohorts_of(config, part, settings, policy, scored) for part in config.parts()]
    writer = None
    folder: AbstractContextManager[Any] = nullcontext()
    if out is not None:
        from jaxsched.report.output import save_curves
        from jaxsched.report.training_log import LOG, LogWriter

        refuse_inputs(Path(out) / name for name in ("curves.csv", "curves.png", LOG))
        writer = LogWriter(Path(out), tensorboard) if hosts.leads() else None
        record = run_record(config, settings, policy)
        comparable = partial(_comparable, out, record)
        folder = run_folder(out, KIND, record, resume=resume, overwrite=overwrite, comparable=comparable)
    elif tensorboard:
        raise InputError("TensorBoard's files go into the run folder, so `tensorboard` needs `out`")

    def on_epoch(log: list[Row], new: list[Row]) -> None:
        if writer:
            writer.write_if_due(log)
        if callback:
            for row in new:
                callback(row)

    with folder:
        if writer and not resume:
            writer.remove_earlier()
        training = fit(config, cohorts, settings[0].fleet.is_llm, out, progress, on_epoch if watched else None)
        if writer:
            writer.write(training.log)
            save_curves(training.curves, writer.folder)
        yield training


def train_dispatch(
    agent: str | DispatchLearner,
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
    network: nn.Module | None = None,
    held_out: Workload | Trace | None = None,
    callback: Callback | None = None,
    tensorboard: bool = False,
    out: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
    device: str = "auto",
) -> Training:
    """Train `seeds` seeds of an agent, from `seed` on, at each point of `grid`.

    The agents are `dqn`, `dueling`, `airl`, `ppo`, `scorer`, `balancer`, `queue`, or a `DispatchLearner` of your own.
    The last three by name also take a list of (workload, fleet) pairs. A trace is used whole, so hold its later part
    back with `Trace.part`. `hyperparameters` change the `preset`: `default`, `paper` or `authors`. `director` is the
    policy that AIRL's expert imitates. `estimate_error` is the log deviation of the lengths that the agent is told.

    `reward(job)` replaces the agent's reward: JAX code from one placed job to a number. `network` replaces its network:
    a Flax module from a table [machines, features] to a score for each machine or, for `dueling`, `airl` and `ppo`, to
    a pair of those and the state's value.

    After each epoch `callback(row)` is given each new row of the log. The log scores the weights on `held_out` jobs, by
    default on spare streams of the workload. `tensorboard` also writes it to `out` for TensorBoard.

    `out` is a run folder, which also gets the learning curves; `resume` goes on with the run in it, and `overwrite`
    replaces that. `progress(done, total)` counts epochs. `device` is auto, cpu or gpu.
    """
    if isinstance(workload, Sequence) and (fleet or not workload):
        raise InputError("pass either a workload and a fleet, or a list of such pairs that is not empty")
    pairs = workload if isinstance(workload, Sequence) else [with_defaults(workload, fleet)]
    settings = [Setting(*pair, estimate_error, reward) for pair in pairs]
    config = configure_run(agent, settings, seeds, seed, preset, hyperparameters or {}, grid or {}, network)
    logging: dict[str, Any] = {"held_out": held_out, "callback": callback, "tensorboard": tensorboard}
    with (
        devices.use(device),
        trained(config, settings, director, out, progress, resume=resume, overwrite=overwrite, **logging) as run,
    ):
        return run
