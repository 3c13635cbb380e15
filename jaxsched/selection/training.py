"""Training any of the eight models for many seeds, with checkpoints."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsched.errors import InputError
from jaxsched.learn import driver
from jaxsched.learn.checkpoints import CHECKPOINT
from jaxsched.learn.driver import Progress
from jaxsched.learn.learner import Cohort, take
from jaxsched.runtime import devices
from jaxsched.runtime.files import discard
from jaxsched.runtime.runs import run_folder
from jaxsched.selection.examples import Examples, regrets
from jaxsched.selection.networks import WIDTHS, Params, best_allowed, scores
from jaxsched.selection.online import MODELS, online_cohort
from jaxsched.selection.scaling import Scaler
from jaxsched.selection.selector import KIND, WEIGHTS, Selector, feature_ranges, read_selector, save_selector
from jaxsched.selection.supervised import EPOCHS, LOSSES, supervised_cohort

PRETRAINING = "pretraining.safetensors"
CURVE_ROWS = 2048  # how many training and test examples the learning curves are measured on
MAX_SEEDS = 100


@dataclass(frozen=True)
class SelectorConfig:
    """What to train. `epochs` and `loss` are for DN1 to DN3 and pre-training, and partitions for Model 1 to 5."""

    model: str = "dn3"
    seeds: int = 5
    seed: int = 0
    epochs: int = EPOCHS
    partitions: int = 100
    subsystems: int = 200
    loss: str = "regret"

    def __post_init__(self) -> None:
        if self.model not in (*WIDTHS, *MODELS):
            raise InputError(f"there is no model {self.model!r}; choose from {', '.join((*WIDTHS, *MODELS))}")
        for name in ("seeds", "epochs", "partitions", "subsystems"):
            if getattr(self, name) < 1:
                raise InputError(f"{name} must be at least 1, not {getattr(self, name)}")
        if self.loss not in LOSSES:
            raise InputError(f"the loss is {' or '.join(LOSSES)}, not {self.loss!r}")
        if self.loss != "regret" and self.model in MODELS and not self.pretrains:
            raise InputError(f"{self.model} has a loss of its own; --loss is for dn1 to dn3, and for pre-training")
        if self.seeds > MAX_SEEDS or self.seed < 0:
            raise InputError(f"train at most {MAX_SEEDS} seeds, from a seed that is not negative")

    @property
    def pretrains(self) -> bool:
        return self.model in MODELS and MODELS[self.model].pretrained


@jax.jit
@partial(jax.vmap, in_axes=(0, None, None))
def _accuracy_and_regret(params: Params, inputs: Array, regret: Array) -> tuple[Array, Array]:
    choices = best_allowed(scores(params, inputs), ~jnp.isnan(regret))
    paid = jnp.take_along_axis(regret, choices[:, None], axis=1)
    return (paid == 0).mean(), paid.mean()


def _with_curves(cohort: Cohort, scaler: Scaler, curve_sets: Mapping[str, Examples]) -> Cohort:
    """The cohort, logging also its accuracy and regret on the first rows of each of these examples."""
    samples = {name: examples[:CURVE_ROWS] for name, examples in curve_sets.items()}
    tables = {name: (scaler(rows.features), np.float32(regrets(rows.costs))) for name, rows in samples.items()}

    def evaluate(weights: Params, steps: range) -> dict[str, Any]:
        figures = cohort.evaluate(weights, steps) if cohort.evaluate else {}
        for name, table in tables.items():
            figures[f"{name}_accuracy"], figures[f"{name}_regret"] = _accuracy_and_regret(weights, *table)
        return figures

    return cohort._replace(evaluate=evaluate)


def fit(
    examples: Examples,
    config: SelectorConfig,
    *,
    pretrained: Selector | None = None,
    test: Examples | None = None,
    folder: Path | None = None,
    progress: Progress | None = None,
    curves: bool = True,
) -> Selector:
    """Train. With the `folder` of `training_folder`, go on from what it holds, and leave the selector there."""
    if folder and (folder / WEIGHTS).exists():
        return read_selector(folder)
    if test is not None and (test.algorithms, test.feature_names) != (examples.algorithms, examples.feature_names):
        raise InputError("the test examples have other algorithms or features than the training examples")
    curve_sets = {name: rows for name, rows in (("train", examples), ("test", test)) if curves and rows is not None}
    names = examples.algorithms, examples.feature_names, examples.problem_names
    check_pretrained(config, pretrained, *names[:2])
    # All seeds share one scaler, which is fitted to the features alone.
    scaler = pretrained.scaler if pretrained else Scaler.fit(examples.features)

    def train(model: str, file: str, start: Selector | None = None) -> Selector:
        if model in WIDTHS:
            cohort = supervised_cohort(examples, scaler, model, config.seed, config.seeds, config.epochs, config.loss)
        else:
            shape = config.seeds, config.partitions, config.subsystems
            cohort = online_cohort(examples, scaler, model, config.seed, shape, start)
        checkpoint = folder / file if folder else None
        weights, history = driver.train([_with_curves(cohort, scaler, curve_sets)], checkpoint, progress)
        networks = tuple(take(weights, index) for index in range(config.seeds))
        return Selector(model, *names, networks, scaler, feature_ranges(examples), history, devices.where())

    if config.pretrains and pretrained is None:
        pretrained = train("dn3", PRETRAINING)
    selector = train(config.model, CHECKPOINT, pretrained)
    if folder:
        save_selector(folder, selector)
        for name in (CHECKPOINT, PRETRAINING):
            discard(folder / name)
    return selector


def check_pretrained(
    config: SelectorConfig, pretrained: Selector | None, algorithms: tuple[str, ...], feature_names: tuple[str, ...]
) -> None:
    if pretrained is not None:
        if not config.pretrains:
            raise InputError(f"{config.model} does not start from a pre-trained selector; model3 and model5 do")
        pretrained.require(algorithms, feature_names, "the pre-trained selector")


def training_folder(
    out: str | Path,
    config: SelectorConfig,
    names: tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]],
    data: Mapping[str, Any],
    pretrained: Selector | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
) -> AbstractContextManager[Path]:
    """Open and lock a run folder. `names` are the algorithms, features and problems; `data` identifies the rest."""
    check_pretrained(config, pretrained, *names[:2])
    settings = asdict(config) | dict(zip(("algorithms", "features", "problems"), names, strict=True))
    settings |= {"data": dict(data), "pretrained": pretrained.digest() if pretrained else None}
    return run_folder(out, KIND, settings, resume=resume, overwrite=overwrite)
