"""The public names of batch scheduling."""

from jaxsched.batch.cost import log_cost
from jaxsched.batch.generate import generate_instances
from jaxsched.batch.instance import Instance
from jaxsched.batch.pool import run_pool
from jaxsched.batch.registry import ALGORITHMS, Algorithm
from jaxsched.batch.training import train_drl

__all__ = ["ALGORITHMS", "Algorithm", "Instance", "generate_instances", "log_cost", "run_pool", "train_drl"]
