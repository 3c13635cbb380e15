"""Selectors and baselines on the same unseen examples."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxsched.errors import InputError
from jaxsched.learn.driver import Progress
from jaxsched.runtime.runs import load_arrays, save_tree
from jaxsched.selection.baselines import baselines, oracle, single_best
from jaxsched.selection.examples import Examples
from jaxsched.selection.framework import Strategy, partitions_of, run_partitions, stateless
from jaxsched.selection.networks import best_allowed
from jaxsched.selection.online import MODELS, decide_in_order, drl_strategy
from jaxsched.selection.selector import Selector
from jaxsched.selection.training import SelectorConfig, fit

FOLDS = 10
RESERVED = ("rs", "gs", "rrs", "sbs", "vbs", "sfs", "single-best", "oracle")


class Chosen(NamedTuple):
    """What one selector chose."""

    choices: np.ndarray  # [seeds, rows]
    runs: float = 1.0  # algorithms run for each decision, trials included


def _check_model(model: str, pretrained: Selector | None) -> str:
    if model not in MODELS:
        raise InputError(f"there is no DRL selector {model!r}; choose from {', '.join(MODELS)}")
    if MODELS[model].pretrained and pretrained is None:
        raise InputError(f"{model} starts from a trained selector; pass one as `pretrained`")
    return model


def as_strategy(entry: Any, algorithms: tuple[str, ...], pretrained: Selector | None) -> Strategy:
    """A trained selector, a DRL model's name, a function of the requests, or an object with a strategy's methods."""
    if isinstance(entry, Selector):
        return stateless(lambda requests: entry.choose(requests.features, requests.applicable))
    if isinstance(entry, str):
        return drl_strategy(_check_model(entry, pretrained), algorithms, pretrained)
    if all(hasattr(entry, name) for name in Strategy._fields):
        return Strategy(entry.init, entry.select, entry.update)
    if callable(entry):
        return stateless(entry)
    raise InputError(f"{entry!r} is no selector: give a trained one, a DRL model's name, a function or a strategy")


def _votes(name: str, selector: Selector, examples: Examples) -> dict[str, Chosen]:
    """A trained selector's choices by its seeds' mean score and, as `NAME-seeds`, those of each seed alone."""
    scores = selector.scores_for(examples, name)
    vote = {name: Chosen(best_allowed(scores.mean(axis=0, keepdims=True), examples.applicable))}
    return vote | ({f"{name}-seeds": Chosen(best_allowed(scores, examples.applicable))} if len(selector) > 1 else {})


def _hindsight_references(examples: Examples) -> dict[str, Chosen]:
    return {"single-best": Chosen(single_best(examples)[None]), "oracle": Chosen(oracle(examples)[None])}


def try_selectors(
    examples: Examples,
    selectors: Mapping[str, Any],
    *,
    past: Examples | None,
    pretrained: Selector | None,
    subsystems: int,
    seeds: int,
    seed: int,
) -> dict[str, Chosen]:
    """Put each selector and baseline through the examples in order, `subsystems` rows to a time partition."""
    if min(subsystems, seeds, len(examples)) < 1:
        raise InputError("a comparison needs at least one example, one subsystem and one seed")
    if taken := [name for name in selectors if name in RESERVED]:
        raise InputError(f"{taken[0]!r} is the name of a baseline; give your selector another")
    if past is not None and (past.algorithms, past.problem_names) != (examples.algorithms, examples.problem_names):
        raise InputError("the past examples have other algorithms or problems than those to compare on")
    if pretrained:
        pretrained.require(examples.algorithms, examples.feature_names, "the pre-trained selector")

    records: dict[str, Chosen] = {}
    for name, entry in {**selectors, **baselines(examples, past)}.items():
        if isinstance(entry, Selector):
            records |= _votes(name, entry, examples)
        elif isinstance(entry, str):
            model = _check_model(entry, pretrained)
            records[name] = Chosen(*decide_in_order(examples, model, pretrained, seed, seeds, subsystems))
        else:
            strategy = as_strategy(entry, examples.algorithms, pretrained)
            indices = range(1 if name in RESERVED[1:] else seeds)  # of the baselines, only RS draws anything
            made = [run_partitions(strategy, partitions_of(examples, subsystems), (seed, i, 3))[1] for i in indices]
            runs = np.mean([decisions.runs.sum(axis=1) for decisions in made])
            records[name] = Chosen(np.array([decisions.choices for decisions in made]), float(runs))
    return records | _hindsight_references(examples)


def fold_of_each_row(examples: Examples) -> np.ndarray:
    """The examples' own folds or, failing those, ten fixed random ones that keep an instance's rows together."""
    if examples.folds is None:
        names, instance = np.unique(examples.instances, return_inverse=True)
        folds = (np.random.default_rng(0).permutation(len(names)) % FOLDS)[instance]
    else:
        folds = np.unique(examples.folds, return_inverse=True)[1]
    if not folds.any():
        raise InputError("cross-validation needs at least two folds, and so two instances; this table has one")
    return folds


def cross_validate(
    examples: Examples, config: SelectorConfig, folder: Path | None = None, progress: Progress | None = None
) -> dict[str, Chosen]:
    """The choices for each row, made by selectors, scalers and baselines that saw only the other folds."""
    folds = fold_of_each_row(examples)
    records: dict[str, Chosen] = {}
    for fold in range(count := folds.max() + 1):
        train, test = examples[folds != fold], examples[folds == fold]
        stored = folder / f"fold-{fold}.safetensors" if folder else None
        if stored and stored.exists():
            choices = dict(sorted(load_arrays(stored).items()))
        else:
            votes = _votes(config.model, fit(train, config, curves=False), test)
            choices = {name: each.choices for name, each in votes.items()}
            if stored:
                save_tree(stored, choices)
        others = try_selectors(
            test, {}, past=train, pretrained=None, subsystems=len(test), seeds=config.seeds, seed=config.seed + fold
        )
        for name, record in ({name: Chosen(each) for name, each in choices.items()} | others).items():
            whole = Chosen(np.zeros((len(record.choices), len(examples)), int), record.runs)
            records.setdefault(name, whole).choices[:, folds == fold] = record.choices
        if progress:
            progress(fold + 1, count)
    return records | _hindsight_references(examples)
