"""Training a dispatch agent, with a run folder to resume from and to load."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsched.dispatch.model.checks import check_number
from jaxsched.dispatch.policies.policy import Policy
from jaxsched.dispatch.workloads.trace import Trace, digest
from jaxsched.errors import InputError, InputWarning
from jaxsched.learn import driver
from jaxsched.learn.agent import CURVES, Member
from jaxsched.learn.checkpoints import load_members
from jaxsched.learn.driver import Learned, Progress
from jaxsched.learn.episodes import Setting
from jaxsched.learn.learner import Cohort, take
from jaxsched.learn.registry import AGENTS, configure
from jaxsched.learn.rewards import check_reward
from jaxsched.runtime import devices
from jaxsched.runtime.files import discard
from jaxsched.runtime.runs import SETTINGS, read_settings, save_tree

KIND = "dispatch policy"
MAX_MEMBERS = 4096
# What a run stores of a trace's origin. A resumed run must give the same, so this list is part of format 1.
ORIGIN = ("trace", "columns", "time_unit", "date_format", "speed", "deadline", "load_scale", "window")
OVERFLOWED = (
    "in the last epoch a training stream held more jobs than its room, and rejected those, which `compare` does not; "
    "train again with a larger --room, such as 2048, or with less load"
)


class Part(NamedTuple):
    """Members whose arrays have the same shapes, and are stored in the same files."""

    suffix: str
    members: dict[int, Member]  # by their place in the run

    @property
    def config(self) -> Any:
        return next(iter(self.members.values())).config

    def file(self, folder: Path, kind: str) -> Path:
        return folder / f"{kind}{self.suffix}.safetensors"


@dataclass(frozen=True)
class TrainingConfig:
    """What a run trains. Stored in its folder, it is enough to load the result."""

    agent: str
    hyperparameters: Mapping[str, Any]
    grid: Mapping[str, Sequence[Any]]
    seed: int
    seeds: int
    machines: int

    def __post_init__(self) -> None:
        check_number("seeds", self.seeds, 1, MAX_MEMBERS, whole=True)
        check_number("seed", self.seed, 0, 2**32 - self.seeds, whole=True)
        points = np.prod([float(len(values)) for values in self.grid.values()])
        check_number("seeds x grid points", int(self.seeds * points), 1, MAX_MEMBERS, whole=True)

    def parts(self) -> list[Part]:
        """The members, in groups that train together. Only a grid over sizes or names makes several."""
        groups: dict[Any, list[tuple[int, Member]]] = {}
        for number, values in enumerate(product(*self.grid.values())):
            point = dict(zip(self.grid, values, strict=True))
            config = configure(self.agent, "default", {**self.hyperparameters, **point})
            fixed = tuple(value for name, value in point.items() if name not in AGENTS[self.agent].varying)
            members = (Member(self.seed + offset, config, point) for offset in range(self.seeds))
            groups.setdefault(fixed, []).extend(enumerate(members, number * self.seeds))
        suffixes = [f"-{index}" for index in range(len(groups))] if len(groups) > 1 else [""]
        return [Part(suffix, dict(members)) for suffix, members in zip(suffixes, groups.values(), strict=True)]


@dataclass(frozen=True)
class Training:
    """A finished run. Pass it to `compare`, which gives each point of its grid a row, averaged over the seeds."""

    policies: list[Policy]  # for each grid point and seed, but for those that diverged
    curves: list[dict[str, Any]]  # while training, for each of those and each epoch
    device: str | None = None  # where the training ran; None for a run that was only loaded

    def __repr__(self) -> str:
        names, epochs = dict.fromkeys(row["policy"] for row in self.curves), self.curves[-1]["epoch"]
        name = next(iter(names)) if len(names) == 1 else f"{len(names)} grid points"
        where = f"; trained on {self.device}" if self.device else ""
        return f"<Training of {name}: {len(self.policies):,} policies after {epochs:,} epochs{where}>"


def _described(setting: Setting) -> dict[str, Any]:
    source = setting.source
    if isinstance(source, Trace):
        workload = {key: value for key, value in source.origin.items() if key in ORIGIN}
        workload |= {"jobs": source.jobs, "sha256": digest(source)}
    else:
        workload = source.settings()
    described = {"workload": workload, "fleet": setting.fleet.settings(), "estimate_error": setting.estimate_error}
    return described | ({"room": setting.room} if setting.room else {})


def _result(config: TrainingConfig, stored: Sequence[Learned], name: str) -> Training:
    found: dict[int, tuple[Member, Learned]] = {}
    for part, arrays in zip(config.parts(), stored, strict=True):
        found |= {place: (member, take(arrays, row)) for row, (place, member) in enumerate(part.members.items())}
    policies, curves = [], []
    for member, arrays in map(found.__getitem__, sorted(found)):
        label = " ".join([name, *(f"{key}={value}" for key, value in member.point.items())])
        table = np.column_stack([arrays.history[name] for name in CURVES])
        for epoch, figures in enumerate(table.tolist(), 1):
            row = {"policy": label, "seed": member.seed, "epoch": epoch, **dict(zip(CURVES, figures, strict=True))}
            curves.append(row | dict(member.point))
        if all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((arrays.weights, arrays.history["loss"]))):
            policy = AGENTS[config.agent].policy(member.config, config.machines, arrays.weights)
            policies.append(replace(policy, name=label, seed=member.seed, grid_point=member.point))
        else:
            message = f"seed {member.seed} of {label} is left out: its loss turned NaN or infinite"
            warnings.warn(message, InputWarning, stacklevel=2)
    return Training(policies, curves)


def _load(folder: Path, config: TrainingConfig, part: Part) -> Learned:
    if not (path := part.file(folder, "weights")).exists():
        raise InputError(f"{folder} has no {path.name}; if its training was stopped, run that command with --resume")
    weights = AGENTS[config.agent].weight_shapes(part.config, config.machines)
    return Learned(*load_members(path, "weights", weights, len(part.members))[:2])


def load_run(folder: str | Path) -> Training:
    """The finished run in a folder. Its policies take the folder's name."""
    settings, path = read_settings(folder, KIND), Path(folder)
    try:
        config = TrainingConfig(**{name: settings[name] for name in TrainingConfig.__annotations__})
        parts = config.parts()
    except (KeyError, TypeError, AttributeError, InputError) as error:
        raise InputError(f"{path / SETTINGS} is damaged ({error}); restore it, or train again") from error
    return _result(config, [_load(path, config, part) for part in parts], str(folder))


def run_record(config: TrainingConfig, settings: Sequence[Setting], director: Policy) -> dict[str, Any]:
    """The settings that a run folder stores. A reward of the user's is known by what it gives a few fixed jobs."""
    described, own = [_described(setting) for setting in settings], settings[0].reward
    record = asdict(config) | (described[0] if len(settings) == 1 else {"settings": described})
    record |= {"own_reward": check_reward(own, settings[0].fleet.is_llm)} if own else {}
    return record | ({"director": director.name} if AGENTS[config.agent].directed else {})


def fit(
    config: TrainingConfig,
    cohorts: Sequence[Sequence[Cohort]],
    deadlines: bool,
    out: str | Path | None,
    progress: Progress | None,
) -> Training:
    """Train each part's cohorts. With an open run folder `out`, go on from what it holds, and store the weights."""
    folder, parts = None if out is None else Path(out), config.parts()
    total, before, stored = sum(part.config.epochs for part in parts), 0, []
    for part, its_cohorts in zip(parts, cohorts, strict=True):
        checkpoint = part.file(folder, "checkpoint") if folder else None
        if folder and part.file(folder, "weights").exists():
            stored.append(_load(folder, config, part))
        else:
            report = partial(lambda before, done, _: progress and progress(before + done, total), before)
            weights, history = driver.train(its_cohorts, checkpoint, report)
            if "overflowed" in history and history["overflowed"][:, -1].any():
                warnings.warn(OVERFLOWED, InputWarning, stacklevel=2)
            if not deadlines:
                history["success_rate"][:] = np.nan
            stored.append(Learned(weights, history))
            if folder:
                save_tree(part.file(folder, "weights"), stored[-1])
        if checkpoint:
            discard(checkpoint)
        before += part.config.epochs
    return replace(_result(config, stored, config.agent if out is None else str(out)), device=devices.where())
