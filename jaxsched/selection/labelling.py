"""Labelled examples, from runs of every applicable algorithm of the pool."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from jaxsched.batch.cost import draw_weights, log_cost
from jaxsched.batch.instance import Instance
from jaxsched.batch.pool import Outcomes, past_limits
from jaxsched.batch.problems.registry import PAPER_PROBLEMS
from jaxsched.batch.registry import ALGORITHMS, Algorithm, find_algorithm
from jaxsched.errors import InputError
from jaxsched.selection.examples import Examples
from jaxsched.selection.features import FEATURES, OwnFeatures, describe, describe_own, problems_of, with_weights

DRAWS = 5
TEST_SHARE = 1 / 11  # the paper's 10,000 of 110,000
_BY_ROW = ("instances", "described", "own", "objective", "work")


def as_batches(instances: Instance | Iterable[Instance]) -> list[Instance]:
    given = [instances] if isinstance(instances, Instance) else list(instances)
    if not given or not all(isinstance(each, Instance) for each in given):
        raise InputError("give an Instance, a batch, or a list of them with at least one")
    if others := [each.problem for each in given if each.problem not in PAPER_PROBLEMS]:
        raise InputError(f"selectors serve {', '.join(PAPER_PROBLEMS)}, and not {others[0]}; solve that with best")
    return [each if each.batched else each[None] for each in given]


def pool_of(names: Iterable[str], own: Iterable[str | Algorithm] | None) -> list[Algorithm]:
    """The algorithms that a selector names, from the user's `own` and the built-in ones."""
    known = {**ALGORITHMS, **{each.name: each for each in map(find_algorithm, own or ())}}
    if absent := [name for name in names if name not in known]:
        raise InputError(
            f"the selector was trained for another pool of algorithms: {absent[0]!r} is not built in; "
            "pass it as --add-algorithm FILE.py:NAME, or in Python in `algorithms`"
        )
    return [known[name] for name in names]


def problem_numbers(batches: Sequence[Instance]) -> np.ndarray:
    """[instances] indices into `PAPER_PROBLEMS`."""
    return np.repeat([PAPER_PROBLEMS.index(batch.problem) for batch in batches], [len(batch) for batch in batches])


def usable(batch: Instance, pool: Sequence[Algorithm]) -> np.ndarray:
    """[instances, algorithms]: those that apply to the problem and take an instance of that size."""
    allowed = np.tile([batch.problem in algorithm.problems for algorithm in pool], (len(batch), 1))
    for column, algorithm in enumerate(pool):
        if past_limits(algorithm, int(batch.tasks.max()), int(batch.nodes.max())):
            counts = zip(batch.tasks.tolist(), batch.nodes.tolist(), strict=True)
            allowed[:, column] &= [not past_limits(algorithm, *each) for each in counts]
    if not allowed.any(axis=1).all():
        raise InputError(f"no algorithm of the pool applies to {batch.problem} at this size; add one, such as greedy")
    return allowed


def real_entries(batch: Instance) -> np.ndarray:
    """A mask of the sizes that are not padding."""
    real = np.arange(batch.max_tasks) < batch.tasks[:, None]
    if batch.unrelated:
        return real[:, :, None] & (np.arange(batch.sizes.shape[2]) < batch.nodes[:, None])[:, None, :]
    return real


def fingerprints(batch: Instance) -> np.ndarray:
    """A 64-bit hash of each instance's content."""
    prints = []
    for sizes, real, nodes, capacity in zip(batch.sizes, real_entries(batch), batch.nodes, batch.capacity, strict=True):
        content = f"{batch.problem} {int(nodes)} {float(capacity)}".encode() + sizes[real].astype("<f8").tobytes()
        prints.append(int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()))
    return np.array(prints, np.uint64)


def check_weights(weights: Any, rows: int) -> np.ndarray:
    """[rows, 2] from one pair (quality, work), or from a pair for each row."""
    try:
        pairs = np.asarray(weights, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"the weights must be numbers, not {weights!r}") from error
    if pairs.shape not in ((2,), (rows, 2)):
        raise InputError(f"the weights are a pair (quality, work) or {rows} such pairs, not of shape {pairs.shape}")
    if (bad := ~(np.isfinite(pairs) & (pairs >= 0))).any():
        which = ("quality", "work")[np.argwhere(bad)[0][-1]]
        raise InputError(f"the weight of {which} is {pairs[bad][0]:g}; a weight is a finite number, not negative")
    return np.broadcast_to(pairs, (rows, 2))


def check_work_unit(work_unit: Any) -> None:
    if not (np.isfinite(work_unit) & np.greater(work_unit, 0)).all():
        raise InputError(f"the work unit weighs work, so it must be a positive number, not {work_unit}")


def check_feasible(outcomes: Outcomes) -> None:
    if (broken := outcomes.applicable & ~outcomes.feasible).any():
        row, column = np.argwhere(broken)[0]
        raise InputError(
            f"{outcomes.algorithms[column]} breaks the capacity of instance {row}, and the cost model has no price "
            "for that; give selectors instances whose capacity binds only in bin packing, with items that fit"
        )


@dataclass(frozen=True, eq=False)
class Labels:
    """Every algorithm's objective and work on each instance, which no weight affects. `labels[rows]` takes rows."""

    algorithms: tuple[str, ...]
    instances: np.ndarray  # fingerprints
    described: np.ndarray  # the features that need no weights, from `features.describe`
    own_names: tuple[str, ...]  # the names of the user's own features
    own: np.ndarray  # [instances, own_names]
    objective: np.ndarray  # [instances, algorithms]; NaN where an algorithm does not apply
    work: np.ndarray
    device: str | None = None  # where the pool ran, unless every label was read from a folder

    def __repr__(self) -> str:
        where = f"; labelled on {self.device}" if self.device else ""
        return f"<Labels: {len(self):,} instances, {len(self.algorithms)} algorithms{where}>"

    @classmethod
    def of(
        cls,
        algorithms: Sequence[str],
        batches: Sequence[Instance],
        objective: np.ndarray,
        work: np.ndarray,
        own: OwnFeatures | None,
    ) -> Self:
        instances = np.concatenate([fingerprints(batch) for batch in batches])
        return cls(tuple(algorithms), instances, describe(batches), *describe_own(own, batches), objective, work)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """The rows of all the parts, interleaved by problem so that any stretch of them has the same mix."""
        if len({part.own_names for part in parts}) > 1:
            raise InputError("`features` must return the same names, in the same order, for every instance")
        columns: dict[str, Any] = {name: np.concatenate([vars(part)[name] for part in parts]) for name in _BY_ROW}
        whole = replace(parts[0], **columns)
        problems = problems_of(whole.described)
        in_problem = problems[:, None] == np.arange(len(PAPER_PROBLEMS))
        progress = (in_problem.cumsum(axis=0)[in_problem] - 0.5) / in_problem.sum(axis=0)[problems]
        return whole[np.lexsort((problems, progress))]

    def __len__(self) -> int:
        return len(self.instances)

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        return replace(self, **{name: vars(self)[name][rows] for name in _BY_ROW})

    def examples(self, work_unit: float | tuple[float, float] = 1.0, draws: int = DRAWS, seed: int = 0) -> Examples:
        """All instances with weights drawn as in the paper, `draws` times over. The cost is ln(1 + U).

        If `work_unit` is a pair, each example draws its unit log-uniformly between the two.
        """
        check_work_unit(work_unit)
        if draws < 1 or not len(self):
            raise InputError(f"examples need at least one instance and one draw, not {len(self)} and {draws}")
        rows = self[np.tile(np.arange(len(self)), draws)]
        random = np.random.default_rng((seed, int(self.instances[0])))
        weights = draw_weights(random, len(rows))
        low, high = np.broadcast_to(work_unit, 2)
        units = low * (high / low) ** random.random(len(rows))
        prices = np.column_stack([weights[:, 0], weights[:, 1] * units])
        return Examples(
            features=np.column_stack([with_weights(rows.described, prices), rows.own]),
            costs=log_cost(rows.objective, rows.work, prices),
            feature_names=(*FEATURES, *self.own_names),
            algorithms=self.algorithms,
            instances=rows.instances,
            problems=problems_of(rows.described),
            problem_names=PAPER_PROBLEMS,
            measure="log cost",
            objective=rows.objective,
            work=rows.work,
            weights=weights,
        )

    def split(
        self, work_unit: float | tuple[float, float] = 1.0, draws: int = DRAWS, seed: int = 0
    ) -> tuple[Examples, Examples]:
        """Training and test examples, ten to one, with no instance in both."""
        cut = len(self) - max(1, round(len(self) * TEST_SHARE))
        train, test = self[:cut], self[cut:]
        train = train[~np.isin(train.instances, test.instances)]
        return train.examples(work_unit, draws, seed), test.examples(work_unit, draws, seed)
