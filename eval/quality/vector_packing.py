"""Vector packing: the rules, OR-Tools CP-SAT and `best` at the same time limit.

It needs the `bench` extra, and JAXSCHED_SHARED must name the folder with data/ and reference/.
"""

import math
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from ortools.sat.python import cp_model

import jaxsched
from eval.measuring import Rows, command, run_parts
from eval.quality.best import NODE
from eval.quality.time_limits import CLOCK, run_best, run_cp_sat


def cp_sat(instance: jaxsched.Instance, start: np.ndarray, seconds: float) -> np.ndarray:
    """CP-SAT on all cores, with `start` as its hint and its fallback. Building the model is not counted in its time.

    A variable counts the tasks of one size on one node, which spares it the symmetry among equal tasks.
    """
    shapes, shape_of, counts = np.unique(instance.sizes.astype(int), axis=0, return_inverse=True, return_counts=True)
    capacity, nodes = instance.capacity.astype(int), int(start.max()) + 1
    hints = np.zeros((len(shapes), nodes), int)
    np.add.at(hints, (shape_of, start), 1)
    model = cp_model.CpModel()
    on = [[model.new_int_var(0, int(count), "") for _ in range(nodes)] for count in counts]
    used = [model.new_bool_var("") for _ in range(nodes)]
    for variables, count, hinted in zip(on, counts, hints, strict=True):
        model.add(cp_model.LinearExpr.sum(variables) == int(count))
        for variable, hint in zip(variables, hinted.tolist(), strict=True):
            model.add_hint(variable, hint)
    for node in range(nodes):
        for needs, most in zip(shapes.T.tolist(), capacity.tolist(), strict=True):
            model.add(cp_model.LinearExpr.weighted_sum([row[node] for row in on], needs) <= most * used[node])
        model.add(used[node] <= used[max(node - 1, 0)])
        model.add_hint(used[node], True)
    model.add(sum(used) >= math.ceil((instance.sizes.sum(0) / capacity).max()))
    model.minimize(sum(used))
    if not (solver := run_cp_sat(model, seconds)):
        return start
    placed = np.concatenate([np.repeat(range(nodes), [solver.value(each) for each in row]) for row in on])
    return placed[np.argsort(np.argsort(shape_of, kind="stable"))]


def nodes_used(instance: jaxsched.Instance, assignment: np.ndarray) -> int:
    """Checked and counted here, for every solver alike."""
    loads = pd.DataFrame(instance.sizes).groupby(assignment).sum().to_numpy()
    assert (loads <= instance.capacity).all()
    return len(loads)


def compare(instance: jaxsched.Instance, seconds: float) -> dict[str, Any]:
    rules = [name for name, rule in jaxsched.VECTOR_RULES.items() if instance.tasks <= rule.limits[0]]
    found = {name: jaxsched.solve_instance(instance, name).assignment for name in rules}
    if found:
        found["cp_sat"] = cp_sat(instance, min(found.values(), key=np.max), seconds)
    answer = run_best(instance, seconds)
    counts = {name: nodes_used(instance, each) for name, each in (found | {"best": answer.assignment}).items()}
    return counts | {"bound": int(answer.lower_bound), "best_seconds": answer.seconds}


def public(prefix: str) -> Rows:
    """The instances of about 120 tasks whose optima are known, 2 s each, and a last row with the totals."""
    shared, rows = Path(os.environ["JAXSCHED_SHARED"]), []
    for known in pd.read_csv(shared / "reference/vector-packing.csv").to_dict("records"):
        if known["instance"].startswith(prefix):
            path = shared / f"data/vector-packing/{known['instance']}.vbp"
            rows.append(known | compare(jaxsched.read_instances(path, "vector-packing")[path.name], 2))
    total = {key: "total" if key == "instance" else sum(row[key] for row in rows) for key in rows[0]}
    return [row | {"clock": CLOCK} for row in (*rows, total)]


def pods() -> Rows:
    """Alibaba's pods, once and ten times over, for 10 s; and the whole command's memory, with nothing compiled."""
    table = pd.read_csv(Path(os.environ["JAXSCHED_SHARED"]) / "data/vector-packing/openb_pod_list_default.csv")
    flags = "--problem=vector-packing", "--capacity=" + ",".join(f"{name}={most}" for name, most in NODE.items())
    rows = []
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            pd.concat([table] * copies).to_csv(path := Path(folder, "pods.csv"), index=False)
            instance = jaxsched.read_instances(path, "vector-packing", capacity=NODE)[path.name]
            _, gigabytes = command("solve", path, *flags, "--time-limit=10", cache=Path(folder, "cache"))
        rows.append({"pods": int(instance.tasks), **compare(instance, 10), "command_gb": gigabytes, "clock": CLOCK})
    return rows


PARTS: dict[str, Callable[[], Rows]] = {
    "panigrahy": partial(public, "Panigrahy"),
    "new": partial(public, "New"),
    "pods": pods,
}

if __name__ == "__main__":
    run_parts("vector", PARTS, __doc__)
