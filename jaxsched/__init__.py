"""A JAX simulator and learners for cloud scheduling.

The names here are the whole public API. Each is imported when first used, so that importing the package is instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxsched.api.batch import *  # noqa: F403
    from jaxsched.api.selection import *  # noqa: F403
    from jaxsched.dispatch.fleet import Fleet as Fleet
    from jaxsched.dispatch.fleet import Group as Group
    from jaxsched.dispatch.policy import Observation as Observation
    from jaxsched.dispatch.policy import Policy as Policy
    from jaxsched.dispatch.single import dynamics as dynamics
    from jaxsched.dispatch.trace import Trace as Trace
    from jaxsched.dispatch.workload import Workload as Workload
    from jaxsched.errors import InputError as InputError
    from jaxsched.errors import InputWarning as InputWarning
    from jaxsched.formats.exported import export_onnx as export_onnx
    from jaxsched.formats.fleets import read_fleet as read_fleet
    from jaxsched.formats.policies import POLICIES as POLICIES
    from jaxsched.formats.traces import read_trace as read_trace
    from jaxsched.learn.environment import DispatchEnv as DispatchEnv
    from jaxsched.learn.environment import DispatchVectorEnv as DispatchVectorEnv
    from jaxsched.report.comparison import compare as compare
    from jaxsched.report.learning import train_dispatch as train_dispatch
    from jaxsched.report.sizing import size as size

__version__ = "0.1.0"

_MODULES = {
    "api.batch": [
        "ALGORITHMS",
        "Algorithm",
        "Instance",
        "generate_instances",
        "log_cost",
        "read_instances",
        "run_pool",
        "solve_instance",
        "train_drl",
    ],
    "api.selection": [
        "Examples",
        "compare_selectors",
        "cross_validate_selector",
        "label_pool",
        "load_selector",
        "read_examples",
        "run_selector",
        "select_algorithms",
        "train_selector",
    ],
    "dispatch.fleet": ["Fleet", "Group"],
    "dispatch.policy": ["Observation", "Policy"],
    "dispatch.single": ["dynamics"],
    "dispatch.trace": ["Trace"],
    "dispatch.workload": ["Workload"],
    "errors": ["InputError", "InputWarning"],
    "formats.exported": ["export_onnx"],
    "formats.fleets": ["read_fleet"],
    "formats.policies": ["POLICIES"],
    "formats.traces": ["read_trace"],
    "learn.environment": ["DispatchEnv", "DispatchVectorEnv"],
    "report.comparison": ["compare"],
    "report.learning": ["train_dispatch"],
    "report.sizing": ["size"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxsched' has no attribute {name!r}")
    return getattr(import_module(f"jaxsched.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
