"""The batch algorithms' speed, growth and memory. It needs the `bench` extra and an idle machine."""

import time
from functools import partial

import jax
import numpy as np
import prtpy

import jaxsched
from eval.measuring import Rows, fastest, peak_gigabytes, run_parts, seconds
from jaxsched.batch.pool import compile_pool
from jaxsched.batch.registry import RULES

PROBLEMS = jaxsched.ALGORITHMS["greedy"].problems


def lpt() -> Rows:
    """LPT on 100 tasks and 20 nodes, from the sizes to the loads or the makespan."""
    batch = jaxsched.generate_instances("makespan", 50_000, nodes=20, tasks=100)
    lists = batch.sizes[:1000].astype(int).tolist()

    def peer() -> list[float]:
        return [max(prtpy.partition(prtpy.partitioning.greedy, 20, each, outputtype=prtpy.out.Sums)) for each in lists]

    assert jaxsched.run_pool(batch, "lpt").objective[: len(lists), 0].tolist() == peer()
    times = fastest({"jaxsched": partial(jaxsched.run_pool, batch, "lpt"), "prtpy": peer})
    rates = {"jaxsched": len(batch) / times["jaxsched"], "prtpy": len(lists) / times["prtpy"]}
    return [
        {"tool": tool, "instances_per_second": rate, "ratio": rate / rates["prtpy"]} for tool, rate in rates.items()
    ]


def rates() -> Rows:
    """Each algorithm alone on the paper's sizes, over the problems that it applies to."""
    batches = {problem: jaxsched.generate_instances(problem, 4096) for problem in PROBLEMS}
    rows = []
    for name, algorithm in jaxsched.ALGORITHMS.items():
        chosen = [batches[problem][: 4096 if name in RULES else 256] for problem in algorithm.problems]
        compile_pool(chosen, [algorithm])
        start = time.perf_counter()
        work = jaxsched.run_pool(chosen, name).work
        rate = len(work) / (time.perf_counter() - start)
        rows.append({"algorithm": name, "instances_per_second": rate, "mean_work": work.mean()})
    return rows


def pool() -> Rows:
    """All 25 algorithms on 22,000 instances of the paper's sizes, or on a GPU on 110,000."""
    on_cpu = jax.default_backend() == "cpu"
    batches = [jaxsched.generate_instances(problem, 4400 if on_cpu else 22_000) for problem in PROBLEMS]
    first = seconds(partial(compile_pool, batches, [*jaxsched.ALGORITHMS.values()]))
    whole = seconds(partial(jaxsched.run_pool, batches))
    count = sum(map(len, batches))
    return [{"instances": count, "compile_seconds": first, "seconds": whole, "gigabytes": peak_gigabytes()}]


def growth() -> Rows:
    """Time and work with 1,000 tasks over those with 100, on 10 nodes or in the paper's bins."""
    rows = []
    for name, algorithm in jaxsched.ALGORITHMS.items():
        problem = next(p for p in ("unrelated-makespan", "makespan", "bin-packing") if p in algorithm.problems)
        costs = []
        for tasks, count in ((100, 2048 if name in RULES else 64), (1000, 256 if name in RULES else 8)):
            batch = jaxsched.generate_instances(problem, count, nodes=10, tasks=tasks)
            compile_pool(batch, [algorithm])
            start = time.process_time()
            work = jaxsched.run_pool(batch, name).work.mean()
            costs.append(np.array([(time.process_time() - start) / count, work]))
        ratios = costs[1] / costs[0]
        rows.append({"algorithm": name, "problem": problem, "time_ratio": ratios[0], "work_ratio": ratios[1]})
    return rows


def large() -> Rows:
    """MLPTS on the 10,000 tasks of the paper's EX0."""
    rows = []
    for nodes in (100, 200):
        instance = jaxsched.generate_instances("unrelated-makespan", 1, nodes=nodes, tasks=10_000)[0]
        answer = jaxsched.solve_instance(instance, "mlpts")
        figures = {key: getattr(answer, key) for key in ("objective", "lower_bound", "gap", "work")}
        rows.append({"nodes": nodes, **figures, "gigabytes": peak_gigabytes()})
    return rows


if __name__ == "__main__":
    run_parts("batch", {"lpt": lpt, "large": large, "pool": pool, "rates": rates, "growth": growth}, __doc__)
