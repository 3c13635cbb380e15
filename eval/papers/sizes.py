"""How large each experiment is."""

from dataclasses import dataclass, field, replace

import jaxsched
from train.papers import RECIPES

SWEPT_RULES = ("random", "round-robin", "earliest", "suitable", "sensible", "earliest-finish", "triage", "shadow-price")


@dataclass(frozen=True)
class Size:
    """The defaults are the papers' own, where they give one."""

    name: str = "full"
    dispatch_seeds: int = 8
    authors_seeds: int = 32  # with the settings of the AIRL authors' code, under which a few seeds fail
    ppo_seeds: int = 5
    streams: int = 64
    jobs: int = 8000
    training: dict[str, int] = field(default_factory=dict)  # changes to the Q-learners' hyperparameters
    recipes: tuple[str, ...] = tuple(RECIPES)
    epoch_steps: tuple[int, ...] = (200, 350, 750, 2000, 8000)  # the lengths of training on the learning curves
    swept_rules: tuple[str, ...] = SWEPT_RULES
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
    budget_instances: int = 500


FULL = Size()
QUICK = replace(
    FULL,
    name="quick",
    dispatch_seeds=3,
    authors_seeds=3,
    ppo_seeds=2,
    epoch_steps=(500, 2000, 8000),
    streams=16,
    training={"epochs": 2, "adversarial_epoch": 1},
    recipes=tuple(name for name in RECIPES if "-but-" not in name or name.endswith(("nothing", "learning-rate"))),
    ex0_instances=2,
    ex0_tasks=1000,
    selector_seeds=3,
    labelled=2200,
    ex1=(10, 25),
    ex2=(20, 100),
    ex2_varied=(5, 50),
    ex3=(10, 50),
    budget_instances=100,
)
# Compiling is nearly all of its time, so it keeps few shapes: one reward, few rules and a small pool.
TINY = replace(
    QUICK,
    name="tiny",
    dispatch_seeds=2,
    authors_seeds=2,
    ppo_seeds=0,
    epoch_steps=(100,),
    selector_seeds=2,
    streams=4,
    jobs=100,
    training={"epochs": 2, "adversarial_epoch": 1, "epoch_steps": 100, "learning_starts": 20, "pretraining_steps": 20},
    recipes=("default", "exploring", "authors", "authors-but-nothing"),
    swept_rules=("suitable", "triage"),
    rules=("suitable", "triage"),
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
    budget_instances=20,
)
