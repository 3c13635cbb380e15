"""The recipe of the constants of `shadow-price`: `python -m train.shadow_price` prints them.

Evolution strategies search their logarithms, with whole episodes in the kernel, as for the scorer. They see only random
generated settings: no trace, and none of the AIRL paper's.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsched import Observation
from jaxsched.dispatch.policies.shadow_price import Averages, Constants, Horizon, no_arrivals, shadow_price
from jaxsched.learn import driver
from jaxsched.learn.episodes import Setting
from jaxsched.learn.evolution import Evolver, ScorerEvolution, evolving
from jaxsched.learn.trainer import Epochs
from train.settings import crowded_settings

SEED, SETTINGS = 0, 1000
WIDTHS = (10, 24, 56, 128)  # fleets are padded to these sizes, so that they share compiled code
SEARCH = ScorerEvolution(
    price=0.04,
    allowance=1.15,
    excess_price=0.5,
    epochs=4,
    generations=20,
    episodes=6,
    episode_jobs=4096,
    learning_rate=0.03,
    noise=0.15,
)
# Rounded from earlier searches. The horizons are about a job's slack, its deadline, and two executions.
START = Constants(
    0.002,
    0.0001,
    (
        Horizon(1.3, 0.1, 0.1, 2, 0.1, 20, 0.4, 9),
        Horizon(1.3, 1, 0.3, 0.3, 1, 3.5, 0.5, 3.5),
        Horizon(0.1, 2, 0.3, 0.3, 0.8, 0.5, 0.6, 1),
    ),
)


def act(logarithms: Constants, averages: Averages, seen: Observation, key: Any) -> tuple[Averages, Any]:
    """The search measures responses against the policy whose weights are all zero, which here is `earliest-finish`."""
    averages, machine = shadow_price.act(jax.tree.map(jnp.exp, logarithms), averages, seen, key)
    return averages, jnp.where(logarithms.response_price == 0, seen.lowest(seen.response), machine)


def main() -> None:
    settings = [Setting(*pair) for pair in crowded_settings(SEED, SETTINGS)]
    widths = [next(width for width in WIDTHS if width >= one.fleet.machines) for one in settings]
    simulators = tuple(one.simulator(None, width=width) for one, width in zip(settings, widths, strict=True))
    start = jax.tree.map(lambda value: np.log(np.float32(value)), START)
    cohort = evolving(Evolver(SEARCH, act, no_arrivals, simulators), settings, [SEED], lambda seed: start)
    learned = driver.train(
        [cohort._replace(run=Epochs(None, deadlines=True))],
        progress=lambda done, total: print(f"epoch {done} of {total}", flush=True),
    )
    print(jax.tree.map(lambda logarithm: float(f"{np.exp(logarithm[0]):.3g}"), learned.weights))


if __name__ == "__main__":
    main()
