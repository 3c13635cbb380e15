"""`best` beside OR-Tools CP-SAT at the same time limit, on the public instances.

It needs the `bench` extra, and JAXSCHED_SHARED must name the folder with data/ and reference/.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from ortools.sat.python import cp_model

import jaxsched
from eval.measuring import Rows, run_parts
from eval.quality.best import SETS, public_instances
from eval.quality.time_limits import CLOCK, run_best, run_cp_sat


def cp_sat(instance: jaxsched.Instance, start: np.ndarray, seconds: float) -> np.ndarray:
    """CP-SAT on the assignment model, on all cores, with a rule's solution as its hint and its fallback.

    Building the model is not counted in its time.
    """
    packing, tasks = instance.problem == "bin-packing", len(start)
    nodes = int(start.max()) + 1 if packing else int(instance.nodes)
    # Sizes are whole, or have one decimal, or else are rounded to a thousandth.
    scale = next((s for s in (1, 10) if np.allclose(instance.sizes * s, np.rint(instance.sizes * s), 0, 1e-9)), 1000)
    sizes = np.broadcast_to(np.rint(instance.sizes * scale).astype(int).reshape(tasks, -1), (tasks, nodes))
    model = cp_model.CpModel()
    on = [[model.new_bool_var("") for _ in range(nodes)] for _ in range(tasks)]
    for choices, chosen in zip(on, start, strict=True):
        model.add_exactly_one(choices)
        for node, choice in enumerate(choices):
            model.add_hint(choice, bool(node == chosen))
    loads = [cp_model.LinearExpr.weighted_sum([row[n] for row in on], sizes[:, n].tolist()) for n in range(nodes)]
    if packing:
        used, capacity = [model.new_bool_var("") for _ in range(nodes)], round(instance.capacity * scale)
        for node in range(nodes):
            model.add(loads[node] <= capacity * used[node])
            model.add(used[node] <= used[max(node - 1, 0)])
            model.add_hint(used[node], True)
        model.add(sum(used) >= math.ceil(sizes[:, 0].sum() / capacity))
        model.minimize(sum(used))
    else:
        first = int(np.bincount(start, sizes[np.arange(tasks), start]).max())
        makespan = model.new_int_var(math.ceil(sizes.min(1).sum() / nodes), first, "")
        for load in loads:
            model.add(load <= makespan)
        model.add_hint(makespan, first)
        model.minimize(makespan)
    if not (solver := run_cp_sat(model, seconds)):
        return start
    return np.array([[solver.value(choice) for choice in choices] for choices in on]).argmax(1)


def objective(instance: jaxsched.Instance, assignment: np.ndarray) -> float:
    """Scored here, for every solver alike."""
    sizes = instance.sizes[np.arange(len(assignment)), assignment] if instance.unrelated else instance.sizes
    loads = np.bincount(assignment, sizes)
    assert loads.max() <= instance.capacity * (1 + 1e-12)
    return len(set(assignment)) if instance.problem == "bin-packing" else float(loads.max())


def compare(name_of_set: str, rule: str, seconds: float) -> Rows:
    rows = []
    for name, instance, reference in public_instances(*SETS[name_of_set]):
        start, answer = jaxsched.solve_instance(instance, rule).assignment, run_best(instance, seconds)
        found = {"rule": start, "cp_sat": cp_sat(instance, start, seconds), "best": answer.assignment}
        scores = {solver: objective(instance, assignment) for solver, assignment in found.items()}
        rows.append({"instance": name, "reference": reference, **scores, "best_seconds": answer.seconds})
    # Objectives are text, so that the table keeps all their digits.
    return [
        row
        | {key: f"{row[key]:.12g}" for key in ("reference", "rule", "cp_sat", "best")}
        | {f"{solver}_gap": row[solver] / row["reference"] - 1 for solver in ("rule", "cp_sat", "best")}
        | {"clock": CLOCK}
        for row in rows
    ]


PARTS: dict[str, Callable[[], Rows]] = {
    "braun": partial(compare, "braun", "min-min", 5),
    "identical": partial(compare, "identical", "lpt", 1),
    "uniform": partial(compare, "uniform", "bfd", 2),
    "triplets": partial(compare, "triplets", "bfd", 2),
}

if __name__ == "__main__":
    run_parts("batch", PARTS, __doc__)
