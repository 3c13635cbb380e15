"""The six baselines of HCCMS, Table 6, and two references that choose in hindsight."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxsched.selection.examples import Examples, regrets
from jaxsched.selection.framework import Feedback, Requests, Strategy, recorded
from jaxsched.selection.networks import best_allowed

COST, OBJECTIVE, WORK = range(3)


class PastRegrets(NamedTuple):
    """Each algorithm's summed regret on each problem so far. Regret is the excess over the best on one instance."""

    sums: np.ndarray  # [3, problems, algorithms]: cost, objective and work
    counts: np.ndarray  # [problems, algorithms]


def _add_outcomes(past: PastRegrets, requests: Requests, feedback: Feedback, *_: object) -> PastRegrets:
    in_problem = (np.arange(len(past.counts))[:, None] == requests.problems).astype(np.float64)
    parts = [np.zeros_like(feedback.costs) if x is None else np.nan_to_num(regrets(x)) for x in feedback]
    return PastRegrets(past.sums + in_problem @ np.array(parts), past.counts + in_problem @ ~np.isnan(feedback.costs))


def _lowest(past: PastRegrets, requests: Requests, first: int, second: int) -> np.ndarray:
    """The applicable algorithm with the lowest past mean of `first`; `second` breaks ties."""
    means = np.where(past.counts > 0, past.sums / np.maximum(past.counts, 1), np.inf)
    places = np.lexsort((means[second], means[first])).argsort(axis=-1)
    return best_allowed(-places[requests.problems], requests.applicable)


def _best_cost(past: PastRegrets, requests: Requests) -> np.ndarray:
    return _lowest(past, requests, COST, WORK)


def _best_quality(past: PastRegrets, requests: Requests) -> np.ndarray:
    return _lowest(past, requests, OBJECTIVE, WORK)


def _fastest(past: PastRegrets, requests: Requests) -> np.ndarray:
    return _lowest(past, requests, WORK, OBJECTIVE)


def _greedy(past: PastRegrets, requests: Requests) -> np.ndarray:
    assert requests.weights is not None
    quality, work = requests.weights.T
    return np.where(quality >= work, _best_quality(past, requests), _fastest(past, requests))


def _by_past_outcomes(rule: Callable[[PastRegrets, Requests], np.ndarray], start: PastRegrets) -> Strategy:
    # Every applicable algorithm is a trial, so these baselines know more of the past than any learner does.
    return Strategy(
        lambda *_: start, lambda past, requests, _: (rule(past, requests), requests.applicable), _add_outcomes
    )


def _at_random(state: None, requests: Requests, random: np.random.Generator) -> tuple[np.ndarray, None]:
    return best_allowed(random.random(requests.applicable.shape), requests.applicable), None


def _round_robin(problems: int) -> Strategy:
    """Round robin over the applicable algorithms, with a counter for each problem."""

    def select(turns: np.ndarray, requests: Requests, _: object) -> tuple[np.ndarray, None]:
        in_problem = requests.problems[:, None] == np.arange(problems)
        turn = (turns + in_problem.cumsum(axis=0) - 1)[in_problem] % requests.applicable.sum(axis=1)
        return (requests.applicable.cumsum(axis=1) > turn[:, None]).argmax(axis=1), None

    def update(turns: np.ndarray, requests: Requests, *_: object) -> np.ndarray:
        return turns + np.bincount(requests.problems, minlength=problems)

    return Strategy(lambda *_: np.zeros(problems, int), select, update)


def baselines(examples: Examples, past: Examples | None = None) -> dict[str, Strategy]:
    """The baselines for data like `examples`. GS, SBS and SFS need objective and work apart, which a table lacks."""
    shape = len(examples.problem_names), len(examples.algorithms)
    start = PastRegrets(np.zeros((3, *shape)), np.zeros(shape))
    if past is not None:
        start = _add_outcomes(start, recorded(past).requests, recorded(past).run(past.applicable))
    strategies = {
        "rs": Strategy(lambda *_: None, _at_random, lambda *_: None),
        "gs": _by_past_outcomes(_greedy, start),
        "rrs": _round_robin(shape[0]),
        "sbs": _by_past_outcomes(_best_quality, start),
        "vbs": _by_past_outcomes(_best_cost, start),
        "sfs": _by_past_outcomes(_fastest, start),
    }
    return {name: x for name, x in strategies.items() if examples.work is not None or name in ("rs", "rrs", "vbs")}


def oracle(examples: Examples) -> np.ndarray:
    """The cheapest algorithm for each row."""
    return best_allowed(-examples.costs, examples.applicable)


def single_best(examples: Examples) -> np.ndarray:
    """For each problem, the one algorithm that is cheapest in hindsight on these very rows.

    A row where it does not apply takes the applicable algorithm with the least mean regret.
    """
    choices = np.zeros(len(examples), int)
    for problem in np.unique(examples.problems):
        rows = examples.problems == problem
        regret = regrets(examples.costs[rows])
        applies = ~np.isnan(regret)
        fallback = best_allowed(-np.nansum(regret, axis=0) / np.maximum(applies.sum(axis=0), 1), applies)
        totals = np.where(applies, regret, np.take_along_axis(regret, fallback[:, None], axis=1)).sum(axis=0)
        best = best_allowed(-totals, applies.any(axis=0))
        choices[rows] = np.where(applies[:, best], best, fallback)
    return choices
