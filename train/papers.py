"""The recipes of the two papers' models, which `eval/reproduce.py` trains."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jaxsched
from jaxsched.learn.dqn_settings import AUTHORS, PAPER

# Each adds one thing to the one before: the agent, and what changes in its hyperparameters.
LEARNERS: dict[str, tuple[str, dict[str, Any]]] = {
    "dqn": ("dqn", {}),
    "dueling": ("dueling", {}),
    "imitation": ("airl", {"adversarial_rate": 0.0}),
    "airl": ("airl", {}),
}
# A preset and changes to it. Every learner gets the same, so that none has had more tuning than another.
RECIPES: dict[str, tuple[str, dict[str, Any]]] = {
    "default": ("default", {}),
    "deadline": ("default", {"reward": "deadline"}),
    "smooth": ("default", {"reward": "smooth"}),
    "printed-deadline": ("paper", {}),
    "printed-smooth": ("paper", {"reward": "smooth"}),
    "raw-inputs": ("default", {"inputs": "raw"}),
    "printed-tuning": ("paper", {"inputs": "bounded", "reward": "both"}),
    "authors": ("default", asdict(AUTHORS)),  # spelled out, so that plain DQN can have it too
    "rate-0.001": ("default", {"learning_rate": 0.001}),
    "rate-0.005": ("default", {"learning_rate": 0.005}),
    "discount-0.5": ("default", {"discount": 0.5}),
    "discount-0.9": ("default", {"discount": 0.9}),
    "exploring": ("default", {"greedy": 0.9, "final_greedy": 0.9}),  # as the DQN of the authors' code
}
# The hyperparameters in each difference between the printed AIRL, with the smooth reward, and its authors' code.
DIFFERENCES = {
    "learning-rate": ("learning_rate",),
    "loss": ("td_loss",),
    "exploration": ("exploration", "greedy", "final_greedy"),
    "epochs": ("epochs",),
    "inputs": ("inputs",),
    "layers": ("layers",),
    "replay": ("replay",),
    "imitation": ("imitation",),
}


def _single_changes(preset: str, other: Any) -> dict[str, tuple[str, dict[str, Any]]]:
    """A preset with the smooth reward, and that with one thing changed: to what `other` has, or to Equation 5."""
    swaps = {change: {name: getattr(other, name) for name in names} for change, names in DIFFERENCES.items()}
    changes: dict[str, dict[str, Any]] = {"nothing": {}} | swaps | {"reward": {"reward": "deadline"}}
    return {f"{preset}-but-{change}": (preset, {"reward": "smooth"} | values) for change, values in changes.items()}


SINGLE_CHANGES = _single_changes("paper", AUTHORS) | _single_changes("authors", PAPER)
RECIPES |= SINGLE_CHANGES
IMITATION_WEIGHTS = (0.0, 0.01, 0.1, 1.0)  # with 0, AIRL is Dueling-DQN; the paper's is 0.01


def train_learner(
    learner: str,
    recipe: str,
    workload: jaxsched.Workload,
    fleet: jaxsched.Fleet,
    seeds: int,
    length: Mapping[str, int],
    out: Path,
) -> Any:
    """Train seeds 0 and up, or go on from `out`. `length` holds the hyperparameters that shorten a small run."""
    (agent, own), (preset, shared) = LEARNERS[learner], RECIPES[recipe]
    changes = {**shared, **own, **length}
    return jaxsched.train_dispatch(
        agent, workload, fleet, seeds=seeds, preset=preset, hyperparameters=changes, out=out, resume=True
    )


def train_imitators(
    workload: jaxsched.Workload, fleet: jaxsched.Fleet, seeds: int, length: Mapping[str, int], out: Path
) -> Any:
    """AIRL with our defaults at each imitation weight."""
    grid = {"imitation": IMITATION_WEIGHTS}
    return jaxsched.train_dispatch(
        "airl", workload, fleet, seeds=seeds, hyperparameters=length, grid=grid, out=out, resume=True
    )


def train_network(
    model: str, loss: str, train: jaxsched.Examples, test: jaxsched.Examples, seeds: int, out: Path
) -> Any:
    """DN1, DN2 or DN3 with the default settings. `test` only adds learning curves."""
    return jaxsched.train_selector(train, model, loss=loss, seeds=seeds, test=test, out=out, resume=True)
