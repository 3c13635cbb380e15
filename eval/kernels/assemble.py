"""Compiles every kernel for Arm, and for an H100 with NVIDIA's assembler. It needs neither machine."""

import warnings
from collections.abc import Callable

import jaxsched
from eval.kernels.catalogue import WORK
from eval.kernels.targets import assemble, for_arm
from eval.measuring import Rows, run_parts
from jaxsched.runtime.kernels.call import NoKernelWarning, trying


def kernels_of(work: Callable[[], object]) -> Rows:
    """A row for each kernel that the work builds. `largest_copy` counts the elements of an array that a loop copies."""
    with trying() as trial, warnings.catch_warnings():
        warnings.simplefilter("ignore", jaxsched.InputWarning)
        warnings.simplefilter("error", NoKernelWarning)
        work()
    assert trial.built, "the work built no kernel"
    return [
        {"kernel": function.name.strip("_"), **assemble(function.program, mapped)._asdict()}
        | {"arm_bytes": len(for_arm(function.program, mapped, min(module.lanes, 8)))}
        | {"largest_copy": max((array.size for array, _ in module.copies), default=0)}
        for function, mapped, module in {built[2].text: built for built in trial.built}.values()
    ]


def assembled() -> Rows:
    return [{"work": name} | row for name, work in WORK.items() for row in kernels_of(work)]


if __name__ == "__main__":
    run_parts("kernels", {"assembled": assembled}, __doc__)
