"""`best` with its default budget on the public instances. That budget is counted in work, so any machine will do.

JAXSCHED_SHARED must name the folder with data/ and reference/.
"""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import jaxsched
from eval.measuring import Rows, run_parts

NODE = {"cpu_milli": 128_000, "memory_mib": 786_432, "num_gpu": 8}
SETS = {  # the problem, the start of the instances' names, and the column of reference values
    "braun": ("unrelated-makespan", "", "lp_bound"),
    "identical": ("makespan", "", "optimum"),
    "uniform": ("bin-packing", "u", "optimum"),
    "triplets": ("bin-packing", "t", "optimum"),
    "vector": ("vector-packing", "", "optimum"),
}


def public_instances(problem: str, prefix: str, column: str) -> Iterator[tuple[str, jaxsched.Instance, float]]:
    """Names, instances and reference values.

    The triplet files list each optimal bin's items together, so that first fit would solve them unless shuffled.
    """
    shared = Path(os.environ["JAXSCHED_SHARED"])
    reference = pd.read_csv(shared / "reference" / f"{problem}.csv", index_col="instance")[column]
    for path in sorted((shared / "data" / problem).glob("*.vbp" if problem == "vector-packing" else "*")):
        for name, instance in jaxsched.read_instances(path, problem).items():
            if problem == "bin-packing":
                instance = replace(instance, sizes=np.random.default_rng(0).permutation(instance.sizes))
            if name.startswith(prefix):
                yield name, instance, reference[name.removesuffix(".vbp")]


def sets() -> Rows:
    rows = []
    for name, source in SETS.items():
        answers = [(jaxsched.solve_instance(one, device="cpu"), value) for _, one, value in public_instances(*source)]
        assert all(answer.feasible for answer, _ in answers)
        found, bounds, known = np.array([(each.objective, each.lower_bound, value) for each, value in answers]).T
        counts = {"instances": len(found), "at_reference": sum(found == known), "at_bound": sum(found == bounds)}
        gaps = {"mean_gap": np.mean(found / known - 1), "total_gap": found.sum() / known.sum() - 1}
        rows.append({"set": name, **counts, **gaps})
    return rows


def pods() -> Rows:
    """Alibaba's pods, once and ten times over."""
    path = Path(os.environ["JAXSCHED_SHARED"]) / "data/vector-packing/openb_pod_list_default.csv"
    once, rows = jaxsched.read_instances(path, "vector-packing", capacity=NODE)[path.name], []
    for copies in (1, 10):
        instance = jaxsched.Instance.of(once.problem, np.tile(once.sizes, (copies, 1)), capacity=once.capacity)
        answer = jaxsched.solve_instance(instance, device="cpu")
        rows.append({"pods": int(instance.tasks), "nodes": answer.objective, "bound": answer.lower_bound})
    return rows


if __name__ == "__main__":
    run_parts("best", {"sets": sets, "pods": pods}, __doc__)
