from jaxsched.dispatch.fleet import Fleet, Group
from jaxsched.dispatch.policy import Observation, Policy
from jaxsched.dispatch.single import dynamics
from jaxsched.dispatch.trace import Trace
from jaxsched.dispatch.workload import Workload
from jaxsched.formats.exported import export_onnx
from jaxsched.formats.fleets import read_fleet
from jaxsched.formats.policies import POLICIES
from jaxsched.formats.traces import read_trace
from jaxsched.learn.environment import DispatchEnv, DispatchVectorEnv
from jaxsched.report.comparison import compare
from jaxsched.report.learning import train_dispatch
from jaxsched.report.sizing import size

__all__ = [
    "POLICIES",
    "Fleet",
    "Group",
    "Observation",
    "Policy",
    "Trace",
    "Workload",
    "compare",
    "read_fleet",
    "read_trace",
    "size",
    "dynamics",
    "export_onnx",
    "DispatchEnv",
    "DispatchVectorEnv",
    "train_dispatch",
]
