"""Training a dispatch agent, with a run folder to resume from and to load."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np

from jaxsched.dispatch.model.checks import check_number
from jaxsched.dispatch.policies.policy import Policy
from jaxsched.dispatch.workloads.trace import Trace, digest
from jaxsched.errors import InputError, InputWarning
from jaxsched.learn import driver
from jaxsched.learn.agent import Agent, Member
from jaxsched.learn.checkpoints import History, load_members
from jaxsched.learn.custom import DispatchLearner, learner_fingerprint
from jaxsched.learn.driver import Learned, Progress
from jaxsched.learn.episodes import Setting
from jaxsched.learn.fingerprint import is_same_code
from jaxsched.learn.learner import Cohort, take
from jaxsched.learn.networks import check_network, hashable, network_fingerprint
from jaxsched.learn.registry import agent_name, configure, find_agent
from jaxsched.learn.rewards import REWARDS, check_reward
from jaxsched.learn.trainer import CURVES, LOG, Epochs, HeldOut
from jaxsched.runtime import devices
from jaxsched.runtime.files import discard
from jaxsched.runtime.runs import SETTINGS, read_settings, save_tree

KIND = "dispatch policy"
MAX_MEMBERS = 4096
# What a run stores of a trace's origin. A resumed run must give the same, so this list is part of the format.
ORIGIN = ("trace", "columns", "time_unit", "date_format", "speed", "deadline", "load_scale", "window")

Row = dict[str, Any]
OnEpoch = Callable[[list[Row], list[Row]], None]  # is given the whole log so far, and the last epoch's part of it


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

    agent: str | DispatchLearner
    hyperparameters: Mapping[str, Any]
    grid: Mapping[str, Sequence[Any]]
    seed: int
    seeds: int
    machines: int
    network: nn.Module | None = None  # the user's

    def __post_init__(self) -> None:
        check_number("seeds", self.seeds, 1, MAX_MEMBERS, whole=True)
        check_number("seed", self.seed, 0, 2**32 - self.seeds, whole=True)
        points = np.prod([float(len(values)) for values in self.grid.values()])
        check_number("seeds x grid points", int(self.seeds * points), 1, MAX_MEMBERS, whole=True)

    @cached_property
    def definition(self) -> Agent:
        return find_agent(self.agent, None if self.network is None else hashable(self.network))

    def record(self) -> dict[str, Any]:
        """As plain data. Code of the user's is stored by its name alone."""
        record = {field.name: getattr(self, field.name) for field in fields(self)} | {"agent": agent_name(self.agent)}
        code = record.pop("network") or self.agent
        return record if isinstance(code, str) else record | {"own_code": type(code).__name__}

    def fingerprint(self) -> list[float] | None:
        """Of the user's network or learner, if there is one."""
        config = self.parts()[0].config
        if isinstance(self.agent, DispatchLearner):
            return learner_fingerprint(config, self.machines)
        if self.network is None:
            return None
        return network_fingerprint(self.network, self.machines, self.definition.features(config))

    def parts(self) -> list[Part]:
        """The members, in groups that train together. Only a grid over sizes or names makes several."""
        groups: dict[Any, list[tuple[int, Member]]] = {}
        for number, values in enumerate(product(*self.grid.values())):
            point = dict(zip(self.grid, values, strict=True))
            config = configure(self.agent, "default", {**self.hyperparameters, **point})
            fixed = tuple(value for name, value in point.items() if name not in self.definition.varying)
            members = (Member(self.seed + offset, config, point) for offset in range(self.seeds))
            groups.setdefault(fixed, []).extend(enumerate(members, number * self.seeds))
        suffixes = [f"-{index}" for index in range(len(groups))] if len(groups) > 1 else [""]
        return [Part(suffix, dict(members)) for suffix, members in zip(suffixes, groups.values(), strict=True)]


@dataclass(frozen=True)
class Training:
    """A finished run. Pass it to `compare`, which gives each point of its grid a row, averaged over the seeds."""

    policies: list[Policy]  # for each grid point and seed, but for those that diverged
    curves: list[Row]  # while training, for each of those and each epoch
    log: list[Row]  # more figures, several times in each epoch
    tokens: bool  # whether it was trained on requests to a language model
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
        workload |= {"shares_prefixes": True} if source.sharing else {}
    else:
        workload = source.settings()
    return {"workload": workload, "fleet": setting.fleet.settings(), "estimate_error": setting.estimate_error}


def _label(name: str, member: Member) -> str:
    return " ".join([name, *(f"{key}={value}" for key, value in member.point.items())])


def _log_rows(name: str, part: Part, history: History, epochs: range) -> list[Row]:
    """A row for each point at which a member logged in these epochs."""
    columns = {key.removeprefix(LOG): values for key, values in history.items() if key.startswith(LOG)}
    if not columns:
        return []
    steps, rows = columns.pop("step"), []
    for epoch, (index, member) in product(epochs, enumerate(part.members.values())):
        grid = {f"grid_{key}": value for key, value in member.point.items()}  # `reward` may also name a figure
        for point in np.flatnonzero(~np.isnan(steps[index, epoch])):
            row = {"policy": _label(name, member), "seed": member.seed, "epoch": epoch + 1}
            figures = {key: columns[key][index, epoch, point].item() for key in sorted(columns)}
            rows.append(row | {"step": int(steps[index, epoch, point])} | figures | grid)
    return rows


def _result(config: TrainingConfig, stored: Sequence[Learned], name: str, tokens: bool) -> Training:
    found: dict[int, tuple[Member, Learned]] = {}
    policies, curves, log = [], [], []
    for part, learned in zip(config.parts(), stored, strict=True):
        found |= {place: (member, take(learned, row)) for row, (place, member) in enumerate(part.members.items())}
        log += _log_rows(name, part, learned.history, range(part.config.epochs))
    for member, (weights, history) in map(found.__getitem__, sorted(found)):
        label = _label(name, member)
        for epoch in range(member.config.epochs):
            figures = {key: history[key][epoch].item() if key in history else np.nan for key in CURVES}
            curves.append({"policy": label, "seed": member.seed, "epoch": epoch + 1} | figures | dict(member.point))
        if all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((weights, history.get("loss", [0])[-1]))):
            policy = config.definition.policy(member.config, config.machines, weights)
            policies.append(replace(policy, name=label, seed=member.seed, grid_point=member.point))
        else:
            message = f"seed {member.seed} of {label} is left out: its reward or its loss turned NaN or infinite"
            warnings.warn(message, InputWarning, stacklevel=2)
    return Training(policies, curves, log, tokens)


def _load(folder: Path, config: TrainingConfig, part: Part) -> Learned:
    if not (path := part.file(folder, "weights")).exists():
        raise InputError(f"{folder} has no {path.name}; if its training was stopped, run that command with --resume")
    weights = config.definition.weight_shapes(part.config, config.machines)
    return Learned(*load_members(path, "weights", weights, len(part.members))[:2])


def _as_tuples(value: Any) -> Any:
    """JSON has made lists of a hyperparameter's tuples."""
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def check_same_code(folder: str | Path, stored: Mapping[str, Any], fingerprint: list[float] | None) -> None:
    """Refuse a network or learner that fits a run's weights, but would make other choices with them."""
    if fingerprint and "fingerprint" in stored and not is_same_code(stored["fingerprint"], fingerprint):
        raise InputError(
            f"this {stored['own_code']} gives other scores than the one that {folder} was trained with; restore its "
            "code and its arguments, or train again"
        )


def load_run(folder: str | Path, code: nn.Module | DispatchLearner | None = None) -> Training:
    """The finished run in a folder. Its policies take the folder's name.

    A folder holds no code, so one that was trained with a network or a learner of your own needs that as `code`.
    """
    settings, path = read_settings(folder, KIND), Path(folder)
    wanted, given = settings.get("own_code"), None if code is None else type(code).__name__
    if wanted and not given:
        raise InputError(
            f"{folder} was trained with your {wanted}, whose code it does not hold; name it as "
            f"{folder}@FILE.py:{wanted}, or call jaxsched.load_run({str(folder)!r}, {wanted}(...))"
        )
    if wanted != given:
        raise InputError(f"{folder} was trained with {wanted or 'a built-in agent and network'}, not with {given}")
    try:
        stored = {name: settings[name] for name in ("agent", "seed", "seeds", "machines")}
        stored |= {
            name: {key: _as_tuples(x) for key, x in settings[name].items()} for name in ("hyperparameters", "grid")
        }
        stored["agent" if isinstance(code, DispatchLearner) else "network"] = code
        config = TrainingConfig(**stored)
        parts, fleet = config.parts(), settings.get("settings", [settings])[0]["fleet"]
        tokens = any(group.get("discipline") == "llm" for group in fleet["groups"])
    except (KeyError, TypeError, AttributeError, InputError) as error:
        raise InputError(f"{path / SETTINGS} is damaged ({error}); restore it, or train again") from error
    learned = [_load(path, config, part) for part in parts]
    check_same_code(folder, settings, config.fingerprint())
    return _result(config, learned, str(folder), tokens)


def run_record(config: TrainingConfig, settings: Sequence[Setting], director: Policy) -> dict[str, Any]:
    """The settings that a run folder stores. Code of the user's is known by what it makes of fixed inputs."""
    described, own = [_described(setting) for setting in settings], settings[0].reward
    record = config.record() | (described[0] if len(settings) == 1 else {"settings": described})
    record |= {"own_reward": check_reward(own, settings[0].fleet.is_llm)} if own else {}
    record |= {"fingerprint": found} if (found := config.fingerprint()) else {}
    return record | ({"director": director.name} if config.definition.directed else {})


def cohorts_of(
    config: TrainingConfig, part: Part, settings: Sequence[Setting], director: Policy, held_out: Setting | None
) -> list[Cohort]:
    """How a part trains. With `held_out`, the weights are scored on that at each point of the log."""
    agent, scoring = config.definition, None
    if config.network is not None:
        check_network(config.network, config.machines, agent.features(part.config), agent.needs_value)
    cohorts = agent.cohorts([*part.members.values()], settings, director)
    if held_out:
        name = getattr(part.config, "reward", "")
        reward = held_out.reward or REWARDS.get(name)
        scoring = HeldOut(held_out, agent.policy(part.config, config.machines, None), reward)
    return [
        cohort._replace(run=Epochs(scoring, all(one.source.has_deadline for one in settings))) for cohort in cohorts
    ]


def fit(
    config: TrainingConfig,
    cohorts: Sequence[Sequence[Cohort]],
    tokens: bool,
    out: str | Path | None,
    progress: Progress | None,
    on_epoch: OnEpoch | None,
) -> Training:
    """Train each part's cohorts. With an open run folder `out`, go on from what it holds, and store the weights."""
    folder, parts = None if out is None else Path(out), config.parts()
    name, total = agent_name(config.agent) if out is None else str(out), sum(part.config.epochs for part in parts)
    stored: list[Learned] = []
    log: list[Row] = []
    listed = 0  # epochs of the current part that are in `log`

    def list_epochs(part: Part, history: History, done: int) -> list[Row]:
        nonlocal listed
        rows, listed = _log_rows(name, part, history, range(listed, done)) if on_epoch else [], done
        log.extend(rows)
        return rows

    def report(part: Part, history: History, done: int) -> None:
        list_epochs(part, history, done - 1)  # those before a resume
        if on_epoch:
            on_epoch(log, list_epochs(part, history, done))
        if progress:
            progress(sum(earlier.config.epochs for earlier in parts[: len(stored)]) + done, total)

    for part, its_cohorts in zip(parts, cohorts, strict=True):
        checkpoint, listed = folder and part.file(folder, "checkpoint"), 0
        if folder and part.file(folder, "weights").exists():
            learned = _load(folder, config, part)
        else:
            learned = driver.train(its_cohorts, checkpoint, on_chunk=partial(report, part))
            if folder:
                save_tree(part.file(folder, "weights"), learned)
        if checkpoint:
            discard(checkpoint)
        list_epochs(part, learned.history, part.config.epochs)
        stored.append(learned)
    return replace(_result(config, stored, name, tokens), device=devices.where())
