"""A trained selector, and how a run folder stores it."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from jaxsched.errors import InputError
from jaxsched.learn.learner import stack
from jaxsched.runtime import devices
from jaxsched.runtime.runs import load_arrays, read_settings, save_tree
from jaxsched.selection.examples import Examples
from jaxsched.selection.networks import EXCLUDED, Params, best_allowed, scores
from jaxsched.selection.scaling import Scaler

KIND = "selector"
WEIGHTS = "selector.safetensors"
BLOCK = 512  # rows in a call, so that any number of rows needs one of two compiled shapes
ROWS_PER_CORE = 2**14  # with fewer, the CPU finishes before an accelerator would have compiled


def _block_scores(params: Params, inputs: np.ndarray) -> np.ndarray:
    """One network's scores for any number of rows."""
    size = 1 if len(inputs) == 1 else BLOCK
    padded = np.pad(inputs, ((0, -len(inputs) % size), (0, 0)))
    params = jax.device_put(params)
    return np.concatenate([scores(params, block) for block in padded.reshape(-1, size, inputs.shape[1])])[: len(inputs)]


def feature_ranges(examples: Examples) -> np.ndarray:
    """[problems, 2, features]: each feature's lowest and highest value, NaN for a problem with no example."""
    ranges = np.full((len(examples.problem_names), 2, len(examples.feature_names)), np.nan)
    for problem in np.unique(examples.problems):
        features = examples.features[examples.problems == problem]
        ranges[problem] = np.fmin.reduce(features), np.fmax.reduce(features)
    return ranges


@dataclass(frozen=True, eq=False)
class Selector:
    """One network for each training seed. They vote by their mean score; `selector[i]` is seed i alone."""

    model: str
    algorithms: tuple[str, ...]
    feature_names: tuple[str, ...]
    problem_names: tuple[str, ...]
    networks: tuple[Params, ...]
    scaler: Scaler
    ranges: np.ndarray  # of the training features, from `feature_ranges`
    history: dict[str, np.ndarray]  # learning curves, each [seeds, points]
    device: str | None = None  # where it was trained, if that was in this process

    def __repr__(self) -> str:
        sizes = f"{len(self)} seeds, {len(self.feature_names)} features, {len(self.algorithms)} algorithms"
        return f"<Selector {self.model}: {sizes}{f'; trained on {self.device}' if self.device else ''}>"

    def __len__(self) -> int:
        return len(self.networks)

    def __getitem__(self, seed: int) -> Self:
        history = {name: curves[[seed]] for name, curves in self.history.items()}
        return replace(self, networks=(self.networks[seed],), history=history)

    def scores(self, features: Any, *, device: str = "auto") -> np.ndarray:
        """[seeds, rows, algorithms], higher is better, for [rows, features] or a data frame with their names."""
        if hasattr(features, "columns"):
            if absent := [name for name in self.feature_names if name not in features.columns]:
                raise InputError(f"the selector needs the feature {absent[0]!r}; add it, with NaN where it is unknown")
            features = features[list(self.feature_names)]
        features = np.asarray(features, np.float64)
        if features.shape[1:] != (len(self.feature_names),) or not len(features):
            raise InputError(f"the selector takes rows of {len(self.feature_names)} features, not {features.shape}")
        inputs = self.scaler(features)
        with devices.use(device), devices.cpu_if_narrow(len(inputs), ROWS_PER_CORE):
            devices.mark_used()
            return np.array([_block_scores(params, inputs) for params in self.networks])

    def choose(self, features: Any, applicable: np.ndarray | None = None, *, device: str = "auto") -> np.ndarray:
        """For each row, the index in `algorithms` of the best-scored one that `applicable` [rows, algorithms] marks."""
        votes = self.scores(features, device=device).mean(axis=0)
        allowed = np.broadcast_to(True if applicable is None else applicable, votes.shape)
        if not allowed.any(axis=1).all():
            raise InputError(f"no algorithm applies to row {np.argmin(allowed.any(axis=1))}")
        return best_allowed(votes, allowed)

    def digest(self) -> str:
        leaves = jax.tree.leaves((self.networks, self.scaler))
        return hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in leaves)).hexdigest()[:16]

    def scores_for(self, examples: Examples, name: str) -> np.ndarray:
        """`scores` in the order of the examples' algorithms. Those that the selector does not know rank last."""
        features = [each for each in self.feature_names if each in examples.feature_names]
        self.require(tuple(each for each in self.algorithms if each in examples.algorithms), tuple(features), name)
        scores = np.full((len(self), *examples.costs.shape), EXCLUDED, np.float32)
        table = examples.features[:, [examples.feature_names.index(each) for each in features]]
        scores[..., [examples.algorithms.index(each) for each in self.algorithms]] = self.scores(table)
        return scores

    def require(self, algorithms: tuple[str, ...], feature_names: tuple[str, ...], name: str = "the selector") -> None:
        """Refuse data whose columns are not those that the selector was trained on."""
        for what, mine, theirs in (
            ("another pool of algorithms", self.algorithms, algorithms),
            ("other features", self.feature_names, feature_names),
        ):
            if mine != theirs:
                odd = [f"it has {x!r}" for x in mine if x not in theirs][:1]
                odd += [f"it lacks {x!r}" for x in theirs if x not in mine][:1]
                cause = " and ".join(odd) or "their order differs"
                raise InputError(f"{name} was trained for {what} ({cause}); train one on these")


def save_selector(folder: Path, selector: Selector) -> None:
    """Store the arrays. The names are in the folder's settings."""
    networks = stack(selector.networks)
    stored = {"networks": networks, "scaler": selector.scaler, "ranges": selector.ranges, "history": selector.history}
    save_tree(folder / WEIGHTS, stored)


def read_selector(folder: str | Path) -> Selector:
    settings, path = read_settings(folder, KIND), Path(folder) / WEIGHTS
    if not path.exists():
        raise InputError(f"{folder} has no {WEIGHTS}, so its training did not finish; run it again with --resume")
    arrays = load_arrays(path)
    try:
        layers = [f"Dense_{i}" for i in range(sum(name.endswith("/kernel") for name in arrays))]
        networks = tuple(
            {layer: {part: arrays[f"networks/{layer}/{part}"][seed] for part in ("bias", "kernel")} for layer in layers}
            for seed in range(len(arrays["networks/Dense_0/bias"]))
        )
        selector = Selector(
            settings["model"],
            tuple(settings["algorithms"]),
            tuple(settings["features"]),
            tuple(settings["problems"]),
            networks,
            Scaler(*(arrays[f"scaler/{name}"] for name in Scaler._fields)),
            arrays["ranges"],
            {name.removeprefix("history/"): x for name, x in arrays.items() if name.startswith("history/")},
        )
    except KeyError as error:
        raise InputError(f"{folder} is damaged: it lacks {error}; restore it, or train again") from error
    shapes = selector.ranges.shape, networks[0][layers[-1]]["bias"].shape
    if shapes != ((len(selector.problem_names), 2, len(selector.feature_names)), (len(selector.algorithms),)):
        raise InputError(f"{path} does not belong with the settings beside it; restore both, or train again")
    return selector
