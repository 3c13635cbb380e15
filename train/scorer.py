"""The recipe of the shipped scorer: `python -m train.scorer`. It resumes if it is stopped.

It sees only generated settings, drawn at random. No trace, and none of the AIRL paper's exact settings.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

import numpy as np

import jaxsched
from train.settings import draw_setting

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
