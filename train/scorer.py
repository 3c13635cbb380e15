"""The recipe of the shipped scorer: `python train/scorer.py`. It resumes if it is stopped.

It sees only generated settings, drawn at random below. No trace, and none of the AIRL paper's exact settings.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

import numpy as np

import jaxsched

TYPES = ("a", "b", "c")
SETTINGS = 1001
HYPERPARAMETERS = {
    "from_shipped": False,
    "price": 0.3,
    "allowance": 1.025,
    "excess_price": 4.0,
    "epochs": 30,
    "generations": 20,
    "episodes": 12,
    "episode_jobs": 1536,
    "learning_rate": 0.05,
    "noise": 0.15,
}
# Later stages go on from the one before with smaller steps.
STAGES: dict[str, dict[str, Any]] = {
    "first": {},
    "second": {"from_shipped": True, "learning_rate": 0.03, "episodes": 20, "epochs": 25},
    "third": {"from_shipped": True, "learning_rate": 0.03, "episodes": 16, "epochs": 14},
}


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def draw_fleet(rng: np.random.Generator, types: int, mixed_speeds: bool) -> jaxsched.Fleet:
    machines = (
        200 if rng.random() < 0.015 else round(log_uniform(rng, max(2.5, types), 64 if rng.random() < 0.25 else 16))
    )
    counts = 1 + rng.multinomial(machines - types, rng.dirichlet(np.full(types, 2.0)))
    slots = 3 if 6 < machines <= 10 and mixed_speeds and rng.random() < 0.3 else 1
    groups = []
    for name, count in zip(TYPES, counts, strict=False):
        fast = int(rng.integers(count + 1)) if mixed_speeds else 0
        groups += [
            jaxsched.Group(int(count) - fast, name, 1, slots),
            jaxsched.Group(fast, name, rng.uniform(1, 3), slots),
        ]
    return jaxsched.Fleet(groups)


def draw_setting(rng: np.random.Generator, provisioned: bool = False) -> tuple[jaxsched.Workload, jaxsched.Fleet]:
    """Jobs of about one length under a tight deadline; or a log's, of any length, in bursts; or anything between."""
    family = rng.choice(["tight", "log", "any"], p=[0.45, 0.35, 0.2])
    types = {"tight": rng.choice([1, 2, 3], p=[0.1, 0.75, 0.15]), "log": 1, "any": rng.integers(1, 4)}[family]
    fleet = draw_fleet(rng, int(types), mixed_speeds=family == "any")
    shares = rng.dirichlet(np.full(types, 2.0))
    capacity = np.array([sum(g.count * g.speed * g.slots for g in fleet.groups if g.type == t) for t in TYPES[:types]])
    if provisioned:
        shares = rng.dirichlet(60 * capacity / capacity.sum())

    # Work that overflows its own type's machines takes twice as long, so find the rate that fills the fleet with it.
    rates = np.linspace(0, capacity.sum(), 500)[:, None] * shares
    needed = (rates + np.maximum(rates - capacity, 0)).sum(axis=1) / capacity.sum()
    rate = float(np.interp(rng.uniform(0.35, 0.8 if family == "tight" else 0.85), needed, rates.sum(axis=1)))
    mix = dict(zip(TYPES, [*shares.tolist(), 0.0, 0.0], strict=False))
    if family == "tight":
        cv, deadline = rng.uniform(0.05, 0.2), 1 + log_uniform(rng, 0.15, 0.8)
        return jaxsched.Workload(rate, mix=mix, deadline=deadline, mean_length=1, length_cv=cv), fleet
    workload = jaxsched.Workload(
        rate,
        mix=mix,
        deadline=log_uniform(rng, 0.7, 20),
        lengths=str(rng.choice(["lognormal", "pareto"], p=[0.8, 0.2])),
        mean_length=1,
        length_cv=log_uniform(rng, 0.3, 5),
        burstiness=1 if rng.random() < 0.3 else log_uniform(rng, 1.5, 50),
    )
    return workload, fleet


def draw_settings(rng: np.random.Generator, stage: str) -> list[tuple[jaxsched.Workload, jaxsched.Fleet]]:
    """Later stages add small fleets, where a single choice matters most; the last, ones provisioned for their mix."""
    settings = [draw_setting(rng) for _ in range(SETTINGS)]
    if stage == "first":
        return settings
    if stage == "second":
        more = [pair for pair in (draw_setting(rng) for _ in range(SETTINGS)) if pair[1].machines <= 10]
    else:
        drawn = (draw_setting(rng, provisioned=True) for _ in range(3 * SETTINGS))
        more = [
            pair for pair in drawn if pair[1].machines <= 6 and sum(share > 0 for share in pair[0].mix.values()) > 1
        ]
    return [(settings + more)[index] for index in rng.permutation(len(settings) + len(more))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/shipped-scorer"), help="the folder for all stages")
    out = parser.parse_args().out
    rng = np.random.default_rng(0)
    for stage, changes in STAGES.items():
        jaxsched.train_dispatch(
            "scorer",
            draw_settings(rng, stage),
            hyperparameters=HYPERPARAMETERS | changes,
            out=out / stage,
            resume=True,
            progress=lambda done, total: print(f"epoch {done} of {total}", flush=True),
        )
        shutil.copyfile(
            out / stage / "weights.safetensors", Path(jaxsched.__file__).parent / "learn/scorer.safetensors"
        )


if __name__ == "__main__":
    main()
