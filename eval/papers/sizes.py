"""How large each experiment is."""

from dataclasses import dataclass, field, replace

import jaxsched
from train.papers import RECIPES


@dataclass(frozen=True)
class Size:
    """The defaults are the papers' own, where they give one."""

    name: str = "full"
    dispatch_seeds: int = 10
    streams: int = 64
    jobs: int = 8000
    training: dict[str, int] = field(default_factory=dict)  # changes to the Q-learners' hyperparameters
    recipes: tuple[str, ...] = tuple(RECIPES)
    rules: tuple[str, ...] = jaxsched.POLICIES  # in the picture of success rate against response time
    ex0_instances: int = 3
    ex0_tasks: int = 10_000
    ex0_nodes: tuple[int, ...] = (100, 200)
    ex0_subsystems: tuple[int, ...] = (1, 5, 10, 25, 50)
    ex0_generations: int = 600
    pool: tuple[str, ...] = tuple(jaxsched.ALGORITHMS)
    work_units: tuple[float, ...] = (1.0, 0.001)
    selector_seeds: int = 5
    labelled: int = 22_000  # instances; with five draws of weights, the paper's 100,000 + 10,000 examples
    ex1: tuple[int, int] = (100, 25)  # time partitions, and subsystems in each
    ex2: tuple[int, int] = (100, 200)
    ex2_varied: tuple[int, int] = (10, 200)
    ex3: tuple[int, int] = (40, 200)


FULL = Size()
QUICK = replace(
    FULL,
    name="quick",
    dispatch_seeds=3,
    streams=16,
    training={"epochs": 2, "adversarial_epoch": 1},
    recipes=tuple(name for name in RECIPES if not name.startswith("printed")),
    ex0_instances=2,
    ex0_tasks=1000,
    ex0_nodes=(100,),
    selector_seeds=3,
    labelled=2200,
    ex1=(10, 25),
    ex2=(20, 100),
    ex2_varied=(5, 50),
    ex3=(10, 50),
)
# Compiling is nearly all of its time, so it keeps few shapes: one reward, few rules and a small pool.
TINY = replace(
    QUICK,
    name="tiny",
    dispatch_seeds=2,
    selector_seeds=2,
    streams=4,
    jobs=100,
    training={"epochs": 2, "adversarial_epoch": 1, "epoch_steps": 100, "learning_starts": 20, "pretraining_steps": 20},
    recipes=("default", "rate-0.005"),
    rules=("suitable", "scorer"),
    ex0_tasks=60,
    ex0_nodes=(10,),
    ex0_subsystems=(1, 5),
    ex0_generations=3,
    pool=("random", "rr"),
    work_units=(1.0,),
    labelled=110,
    ex1=(2, 10),
    ex2=(2, 10),
    ex2_varied=(2, 10),
    ex3=(2, 10),
)
