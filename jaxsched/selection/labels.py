"""A folder of labelled instances, filled chunk by chunk so that a killed run can resume."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxsched.batch.generate import Counts, generate_instances
from jaxsched.batch.instance import Instance
from jaxsched.batch.pool import past_limits, run_pools
from jaxsched.batch.problems.registry import PAPER_PROBLEMS, find_problem
from jaxsched.batch.registry import ALGORITHMS, Algorithm, find_algorithm
from jaxsched.errors import InputError
from jaxsched.runtime import devices, hosts, migrations
from jaxsched.runtime.runs import SETTINGS, load_arrays, read_settings, run_folder, save_tree
from jaxsched.selection.features import OwnFeatures
from jaxsched.selection.labelling import Labels, as_batches, check_feasible, fingerprints, real_entries, usable

KIND = "set of labels"
CHUNK = 1000  # instances in one file; a CPU labels one chunk at a time
ACCELERATOR_SIZES = 10**8  # task sizes that an accelerator labels at once: about 110 chunks of the paper's instances
COUNTING = 2  # the version of the rule by which work is counted
MAX_INSTANCES = 1_000_000

Generate = Callable[[int], Instance | Iterable[Instance]]


class Chunk(NamedTuple):
    batches: Sequence[Instance]
    path: Path | None


def _packed(batch: Instance) -> dict[str, Any]:
    columns = {"tasks": batch.tasks, "nodes": batch.nodes, "capacity": batch.capacity}
    return columns | {"problem": PAPER_PROBLEMS.index(batch.problem), "sizes": batch.sizes[real_entries(batch)]}


def _unpacked(arrays: Mapping[str, np.ndarray], index: int) -> Instance:
    problem, tasks, nodes, capacity, sizes = (
        arrays[f"batches/{index}/{name}"] for name in ("problem", "tasks", "nodes", "capacity", "sizes")
    )
    name = PAPER_PROBLEMS[int(problem)]
    shape = (len(tasks), tasks.max(), nodes.max())[: 2 + find_problem(name).unrelated]
    batch = Instance(np.zeros(shape), tasks, nodes, capacity, name, int(nodes.max()))
    batch.sizes[real_entries(batch)] = sizes
    return batch


def _stored_chunk(
    path: Path, algorithms: Sequence[str], expected: Sequence[Instance] | None, features: OwnFeatures | None
) -> Labels:
    arrays = load_arrays(path)
    if arrays["objective"].shape[1] != len(algorithms):
        raise InputError(f"{path} does not belong with the settings beside it; restore both, or label again")
    batches = [_unpacked(arrays, index) for index in range(sum(name.endswith("/problem") for name in arrays))]
    labels = Labels.of(algorithms, batches, arrays["objective"], arrays["work"], features)
    if expected and not np.array_equal(labels.instances, np.concatenate([*map(fingerprints, expected)])):
        raise InputError(f"{path} holds other instances than `generate` gives now; label into another folder")
    return labels


def _label(
    chunks: Mapping[int, Chunk],
    pool: Sequence[Algorithm],
    seed: int,
    features: OwnFeatures | None,
    progress: Callable[[int], None],
) -> Iterator[tuple[int, Labels]]:
    """Label and store these chunks, by their numbers, in one run of the pool."""
    seeds = [int(np.random.SeedSequence((seed, number)).generate_state(1)[0]) for number in chunks]
    for batch in (batch for chunk in chunks.values() for batch in chunk.batches):
        usable(batch, pool)  # raises an error if no algorithm applies to an instance
    results = run_pools([chunk.batches for chunk in chunks.values()], pool, seeds, progress=progress)
    for (number, (batches, path)), outcomes in zip(chunks.items(), results, strict=True):
        check_feasible(outcomes)
        if path:
            stored = {"batches": [*map(_packed, batches)], "objective": outcomes.objective, "work": outcomes.work}
            save_tree(path, stored)
        yield number, Labels.of(outcomes.algorithms, batches, outcomes.objective, outcomes.work, features)


def _has_metaheuristic(algorithm: Algorithm | None) -> bool:
    return algorithm is not None and ("population" in algorithm.settings or _has_metaheuristic(algorithm.start))


def _ranges(counts: Counts) -> list[list[int | None]]:
    """A count, a range or a mixture as a list of ranges, so that equal settings compare equal."""
    spans = counts if isinstance(counts, list) else [counts if isinstance(counts, tuple) else (counts, counts)]
    return [[None if end is None else int(end) for end in span] for span in spans]


def check_labelling(
    count: int,
    folder: str | Path | None,
    nodes: Counts,
    tasks: Counts,
    triangular: bool,
    seed: int = 0,
    own: bool = False,
    algorithms: Iterable[str | Algorithm] = ALGORITHMS,
) -> tuple[list[Algorithm], dict[str, Any]]:
    """Refuse what `label_pool` cannot finish, before anything is written. Returns the pool and the settings."""
    stored = read_settings(folder, KIND) if folder is not None and (Path(folder) / SETTINGS).exists() else {}
    if algorithms is ALGORITHMS and stored.get("algorithms") and set(stored["algorithms"]) <= set(ALGORITHMS):
        algorithms = stored["algorithms"]  # the folder keeps its pool when the package gains an algorithm
    pool = [find_algorithm(name) for name in algorithms]
    if not 1 <= count <= MAX_INSTANCES:
        raise InputError(f"label from 1 to {MAX_INSTANCES:,} instances, not {count:,}")
    names = [algorithm.name for algorithm in pool]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two algorithms of the pool are called {repeated[0]!r}; give each a name of its own")
    source = "own instances" if own else "Table 7"
    settings: dict[str, Any] = {"algorithms": names, "source": source, "seed": seed}
    settings |= {"counting": stored.get("counting", COUNTING)}
    if not own:
        if unserved := [name for name in PAPER_PROBLEMS if not any(name in each.problems for each in pool)]:
            raise InputError(f"no algorithm of the pool applies to {unserved[0]}; add one, such as greedy")
        generate_instances(PAPER_PROBLEMS[0], 1, nodes=nodes, tasks=tasks)
        settings |= {"nodes": _ranges(nodes), "tasks": _ranges(tasks), "triangular": triangular}
        most_nodes, most_tasks = (max(high or 0 for _, high in _ranges(each)) for each in (nodes, tasks))
        for low, high in _ranges(tasks):
            if low is None and (high or 0) < most_nodes:
                raise InputError(f"tasks cannot range from the number of nodes, up to {most_nodes}, to {high}")
        for algorithm in pool:
            if reason := past_limits(algorithm, most_tasks, most_nodes):
                raise InputError(f"labelling runs the whole pool, and {reason}")
    for name, value in settings.items():
        if stored and stored.get(name) != value:
            cause = "another pool" if name == "algorithms" else f"{name} = {stored.get(name)}, not {value}"
            raise InputError(f"{folder} was labelled with {cause}; name another folder for the labels")
    return pool, settings


def label_pool(
    count: int = 22_000,
    folder: str | Path | None = None,
    *,
    nodes: Counts = (2, 20),
    tasks: Counts = (None, 100),
    triangular: bool = False,
    generate: Generate | None = None,
    algorithms: Iterable[str | Algorithm] = ALGORITHMS,
    features: OwnFeatures | None = None,
    seed: int = 0,
    progress: Callable[[int, int], None] | None = None,
    device: str = "auto",
) -> Labels:
    """Run every applicable algorithm on `count` instances, a fifth from each problem.

    `nodes`, `tasks` and `triangular` are those of `generate_instances`. For instances of your own, pass
    `generate(chunk)`, which returns some for each chunk number from 0 on, always the same; whole chunks are kept.
    `algorithms` is the pool, and may hold your own. The default is the pool that `folder` began with, or else all.
    `features(instance)` returns a dict of numbers, which join the built-in features. They are not stored.
    Chunks already in `folder` are read and not run again, so a second call resumes, extends or just loads.
    `seed` fixes the instances and the algorithms' draws, `progress(done, total)` counts instances, and `device` is
    auto, cpu or gpu. The result's `objective` and `work` are [instances, algorithms].
    """
    pool, settings = check_labelling(count, folder, nodes, tasks, triangular, seed, generate is not None, algorithms)
    started = folder is not None and (Path(folder) / SETTINGS).exists()

    def drawn(chunk: int) -> list[Instance]:
        # A short last chunk is the start of the full one, so that a larger count keeps the same instances.
        wanted, share = min(CHUNK, count - chunk * CHUNK), CHUNK // len(PAPER_PROBLEMS)
        batches = [
            generate_instances(problem, share, (seed, chunk), nodes=nodes, tasks=tasks, triangular=triangular)
            for problem in PAPER_PROBLEMS[:wanted]
        ]
        return [batch[: len(range(i, wanted, len(PAPER_PROBLEMS)))] for i, batch in enumerate(batches)]

    parts: dict[int, Labels] = {}
    waiting: dict[int, Chunk] = {}
    listed = done = 0
    labelled = False

    def advance(finished: int) -> None:
        nonlocal done
        done += finished
        if progress:
            progress(min(done, count), count)

    with devices.use(device) as placement, ExitStack() as locks:
        at_once = min(hosts.exchange(0 if devices.on_cpu() else ACCELERATOR_SIZES))
        while listed < count:
            number = len(parts) + len(waiting)
            batches = as_batches(generate(number)) if generate else None
            size = sum(map(len, batches)) if batches else min(CHUNK, count - listed)
            path = None if folder is None else Path(folder) / f"chunk-{number:04d}-{size}.safetensors"
            listed += size
            if started and path and path.exists():
                parts[number] = _stored_chunk(path, settings["algorithms"], batches, features)
                advance(size)
            else:
                waiting[number] = Chunk(batches or drawn(number), path)
            sizes = sum(batch.sizes.size for chunk in waiting.values() for batch in chunk.batches)
            if waiting and (sizes >= at_once or listed >= count):
                if folder is not None and not labelled:  # a folder that is only read needs no lock
                    if any(map(_has_metaheuristic, pool)):
                        migrations.refuse_mixed_counts(folder, settings["counting"], COUNTING)
                    locks.enter_context(run_folder(folder, KIND, settings, resume=True))
                parts.update(_label(waiting, pool, seed, features, advance))
                waiting, labelled = {}, True
    labels = Labels.join([parts[number] for number in sorted(parts)])
    return replace(labels, device=str(placement) if labelled else None)
