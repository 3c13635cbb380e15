"""All that the package knows of older run folders. Opening one gives today's layout, and changes none of its files.

A folder's settings and each of its array files carry their own format, since a resumed run holds files of both formats.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from jaxsched.errors import InputError, InputWarning
from jaxsched.runtime.files import MANIFEST, adopt

FORMAT = 2
OLD_DIGEST = "digest_of_format_1"  # marks a trace's record until `adopt_prefix_digests` has seen it
EVOLVED_WEIGHTS = re.compile(r"(members/)?(weights|optimizer/[mn]u)/(bias|direct|fleet|machine|output)")
EARLIER_Q_LEARNING = {"layers": "shared", "td_loss": "squared", "exploration": "random"}

Arrays = dict[str, np.ndarray]


def upgrade_settings(settings: dict[str, Any], kind: str, version: int) -> dict[str, Any]:
    """Format 1 gained some keys over time, and a missing key means the behaviour from before it was added."""
    if settings.get("agent") in ("dqn", "dueling", "airl"):  # some folders of format 2 lack these as well
        settings["hyperparameters"] = EARLIER_Q_LEARNING | settings["hyperparameters"]
    if version > 1:
        return settings
    if kind == "selector":
        return {"loss": "regret"} | settings
    if kind == "set of labels":
        return {"counting": 1} | settings
    for setting in settings.get("settings", [settings]):
        setting.pop("room", None)  # a job buffer's fixed size
        if "sha256" in setting.get("workload", ()):
            setting["workload"][OLD_DIGEST] = True
    if settings.get("agent") == "ppo":
        return settings | {"hyperparameters": {"demand_jobs": 0} | settings["hyperparameters"]}
    return settings


def complete_fleets(stored: dict[str, Any], completed: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """A stored fleet lacks the keys that were added after it was written. `completed` gives them their defaults."""
    for setting in stored.get("settings", [stored]):
        with suppress(KeyError, TypeError, InputError):  # then it differs from the new one, and is refused as that
            setting["fleet"] = completed(setting["fleet"])


def adopt_prefix_digests(folder: Path, stored: dict[str, Any], settings: dict[str, Any]) -> None:
    """Format 1 hashed a trace's shared prefixes in a layout that is gone, so that digest cannot be computed again."""
    for before, now in zip(stored.get("settings", [stored]), settings.get("settings", [settings]), strict=False):
        old, new = before.get("workload", {}), now.get("workload", {})
        if old.pop(OLD_DIGEST, False) and new.get("shares_prefixes"):
            old |= {name: new[name] for name in ("sha256", "shares_prefixes")}
            message = (
                f"{folder} was begun by a version that stored shared prefixes differently, so the trace's name, "
                "columns and number of requests are checked, and not its contents"
            )
            warnings.warn(message, InputWarning, stacklevel=3)


def _dispatch_arrays(arrays: Arrays) -> Arrays:
    """Format 1 kept a dispatch run's curves as one table, and had names of its own in the checkpoint.

    The weights of a scorer or a balancer had a last axis of length 1, and those of PPO one more level of names.
    """
    arrays = {
        name.replace("/params/", "/"): x[..., 0] if EVOLVED_WEIGHTS.fullmatch(name) else x for name, x in arrays.items()
    }
    curves = zip(("success_rate", "mean_response", "loss"), np.moveaxis(arrays.pop("curves"), -1, 0), strict=True)
    renamed = {re.sub("^epochs$", "chunks", re.sub("^members/", "states/", name)): x for name, x in arrays.items()}
    return renamed | {f"history/{name}": values for name, values in curves}


def _selector_checkpoint(arrays: Arrays) -> Arrays:
    """Format 1 kept each seed's state apart, as `states/SEED/NAME`."""
    by_seed: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
    for name in [name for name in arrays if name.startswith("states/")]:
        _, seed, leaf = name.split("/", 2)
        by_seed[f"states/{leaf}"][int(seed)] = arrays.pop(name)
    arrays["chunks"] = arrays.pop("rounds")
    return arrays | {name: np.stack([seeds[seed] for seed in sorted(seeds)]) for name, seeds in by_seed.items()}


def upgrade_arrays(arrays: Arrays, metadata: dict[str, str]) -> Arrays:
    """The arrays of one file. Those of format 1 name no format, and are told apart by their contents."""
    if "format" in metadata:
        return arrays
    if "curves" in arrays:
        return _dispatch_arrays(arrays)
    return _selector_checkpoint(dict(arrays)) if "rounds" in arrays else arrays


def adopt_unlisted_run(settings: Path, states: Iterable[Path], is_intact: Callable[[Path], bool]) -> None:
    """The first run folders had no manifest. There, a valid checksum inside a file shows that a run wrote it."""
    if not settings.with_name(MANIFEST).stat().st_size:
        for path in filter(is_intact, states):
            adopt(path)
            adopt(settings)


def refuse_mixed_counts(folder: str | Path, stored: int, current: int) -> None:
    """Counted work cannot be converted, so labels of an older counting rule can be read but not added to."""
    if stored != current:
        raise InputError(
            f"{folder} was begun by a version that counted the metaheuristics' work differently, so new labels would "
            "disagree with those in it; ask only for the instances that it has, or label into a new folder"
        )
