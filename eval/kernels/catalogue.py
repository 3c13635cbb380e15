"""Small pieces of work that between them build every kernel of the package."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

import jaxsched as js

STREAMS = 4
REQUESTS = js.Workload(rate=20, jobs=200, lengths="exponential")
PROMPTS = js.Workload(rate=5, jobs=100, deadline=5, input_tokens=500, output_tokens=20, prefixes=3, prefix_tokens=200)
GRAPHS = js.Workload(rate=2, jobs=50, graphs=js.read_graphs("fork-join:4"))
WIDE = js.trace_of_tasks([0, 1], [2, 3], width=[2, 3])
STEP = {"base": 0.01, "prefill_token": 1e-4, "sequence": 1e-5, "kv_token": 2e-7}

SHARED = js.Fleet([js.Group(10, discipline="shared")])
TROUBLED = js.Fleet(
    [js.Group(10, discipline="shared", max_jobs=16, mtbf=600, mttr=10)], client=js.Client(timeout=5, retries=2)
)
AUTOSCALED = js.Fleet([js.Group(10, slots=2)], queue_limit=8, autoscale=js.Autoscale(min_machines=2, target=0.6))
UNLIKE = js.Fleet([js.Group(2, speed=2), js.Group(4, mtbf=600, mttr=10)])
REPLICAS = js.Fleet([js.Group(4, discipline="llm", slots=32, batch_tokens=2048, kv_tokens=20_000, step=STEP)])

FEW_STEPS = {"epochs": 1, "epoch_steps": 40, "learning_starts": 20}
FEW_GENERATIONS = {"epochs": 1, "generations": 1, "episodes": 1, "episode_jobs": 64}
TRAININGS: dict[str, dict[str, Any]] = {
    "dqn": FEW_STEPS,
    "dueling": FEW_STEPS,
    "airl": FEW_STEPS | {"adversarial_epoch": 0, "pretraining_steps": 20},
    "ppo": {"epochs": 1, "updates": 1},
    "scorer": FEW_GENERATIONS,
    "balancer": FEW_GENERATIONS,
    "queue": FEW_GENERATIONS,
}
PROBLEMS = js.ALGORITHMS["greedy"].problems


def _compare(policy: str, workload: js.Workload | js.Trace, fleet: js.Fleet | None, streams: int = STREAMS) -> None:
    js.compare(policy, workload, fleet, streams=streams, breakdown=streams == 1)


def _dispatch(policy: str) -> None:
    try:
        _compare(policy, REQUESTS, None)
    except js.InputError:  # it is a router of LLM requests
        _compare(policy, PROMPTS, REPLICAS)


def _pool(problem: str) -> None:
    js.run_pool(js.generate_instances(problem, STREAMS, nodes=4, tasks=24))


def _best(problem: str) -> None:
    sizes = 20 + 30 * jax.random.uniform(jax.random.key(0), (60, 3))  # no rule reaches the bound, so `best` searches
    given = (
        {"nodes": 3} if "packing" not in problem else {"capacity": [100] * 3 if problem == "vector-packing" else 100}
    )
    table = problem == "vector-packing" or problem.startswith("unrelated")
    js.solve_instance(js.Instance.of(problem, sizes if table else sizes[:, 0], **given))


def _environment(kind: Any, *arguments: Any) -> None:
    environment, key = kind(*arguments), jax.random.key(0)
    jax.jit(environment.step)(key, jax.jit(environment.reset)(key)[1], 0)


WORK: dict[str, Callable[[], object]] = {
    **{name: partial(_dispatch, name) for name in js.POLICIES},
    "shared cores": partial(_compare, "least-request", REQUESTS, SHARED),
    "a trace, with records": lambda: _compare("least-request", REQUESTS.trace(), SHARED, 1),
    "outages and retries": partial(_compare, "least-request", REQUESTS, TROUBLED),
    "autoscaling": partial(_compare, "least-request", REQUESTS, AUTOSCALED),
    "LLM replicas": partial(_compare, "round-robin", PROMPTS, REPLICAS),
    "a central queue": partial(_compare, "critical-path", GRAPHS, UNLIKE),
    "dispatched tasks": partial(_compare, "least-request", GRAPHS, UNLIKE),
    "backfilling": partial(_compare, "easy", WIDE, UNLIKE),
    "backfilling by a changing score": partial(_compare, "fair-share", WIDE, js.Fleet.of(4)),
    "an environment": partial(_environment, js.PureDispatchEnv, REQUESTS, SHARED),
    "a queue's environment": partial(_environment, js.PureQueueEnv, WIDE, js.Fleet.of(4)),
    **{
        f"training {name}": partial(js.train_dispatch, name, REQUESTS, hyperparameters=few)
        for name, few in TRAININGS.items()
    },
    **{f"the pool, {problem}": partial(_pool, problem) for problem in PROBLEMS},
    **{f"best, {problem}": partial(_best, problem) for problem in (*PROBLEMS, "vector-packing")},
}
