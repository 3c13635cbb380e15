"""The public names of batch scheduling."""

from jaxsched.batch.answer import solve_instance
from jaxsched.batch.cost import log_cost
from jaxsched.batch.generate import generate_instances
from jaxsched.batch.instance import Instance
from jaxsched.batch.pool import run_pool
from jaxsched.batch.registry import ALGORITHMS, Algorithm
from jaxsched.batch.training import train_drl
from jaxsched.formats.instances import read_instances

__all__ = [
    "ALGORITHMS",
    "Algorithm",
    "Instance",
    "generate_instances",
    "log_cost",
    "read_instances",
    "run_pool",
    "solve_instance",
    "train_drl",
]
