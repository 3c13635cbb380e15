from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxsched
from jaxsched import InputError

APPLIES = np.array([[True, True, True, False], [False, True, True, True]])


def system(rows, seed):
    random = np.random.default_rng(seed)
    problems, weights = random.integers(2, size=rows), random.random((rows, 2))
    objective, work = np.where(APPLIES[problems], random.uniform(1, 9, (2, rows, 4)), np.nan)
    examples = jaxsched.Examples.of(weights, np.log1p(weights[:, :1] * objective + weights[:, 1:] * work))
    return replace(
        examples, problems=problems, problem_names=("p", "q"), objective=objective, work=work, weights=weights
    )


@given(st.integers(0, 10**6))
def test_baselines_agree_with_their_definitions(seed):
    whole = system(50, seed)
    past, examples = whole[:30], whole[30:]
    report = jaxsched.compare_selectors(examples, past=past, subsystems=7, seeds=2)
    turns = [cycle(np.flatnonzero(row)) for row in APPLIES]
    for row, problem in enumerate(examples.problems):
        earlier = [i for i in range(30 + row // 7 * 7) if whole.problems[i] == problem]
        later = [30 + i for i in range(20) if examples.problems[i] == problem]

        def lowest(table, rows, problem=problem):
            return min(np.flatnonzero(APPLIES[problem]), key=lambda algorithm: sum(table[i, algorithm] for i in rows))

        expected = {
            "sbs": lowest(whole.objective, earlier),
            "sfs": lowest(whole.work, earlier),
            "vbs": lowest(whole.costs, earlier),
            "rrs": next(turns[problem]),
            "single-best": lowest(whole.costs, later),
            "oracle": lowest(whole.costs, [30 + row]),
        }
        expected["gs"] = expected["sbs" if examples.weights[row, 0] >= examples.weights[row, 1] else "sfs"]
        assert {name: report.records[name].choices[0, row] for name in expected} == expected


def test_the_random_selector_is_uniform_over_applicable_algorithms():
    examples = system(3000, 0)
    choices = jaxsched.compare_selectors(examples, subsystems=500, seeds=2).records["rs"].choices
    counts = np.bincount(choices[0, examples.problems == 1], minlength=4)
    assert counts[0] == 0 and stats.chisquare(counts[1:]).pvalue > 0.01
    assert (choices[0] != choices[1]).any()


def test_a_report_worked_by_hand():
    examples = jaxsched.Examples.of([[0], [1], [2], [3]], [[1, 5], [1, 1], [4, 2], [9, 3]], algorithms=["x", "y"])
    report = jaxsched.compare_selectors(examples, {"mine": lambda asked: np.array([0, 0, 0, 1])}, subsystems=4)
    rows = {row["selector"]: row for row in report.rows()}
    assert [rows[name]["total_cost"] for name in ("oracle", "mine", "single-best")] == [7, 9, 11]
    assert [rows["mine"][key] for key in ("mean_cost", "regret", "gap_closed", "accuracy")] == [2.25, 0.5, 0.5, 0.75]
    assert rows["mine"]["chosen"] == {"x": 0.75, "y": 0.25}
    assert rows["oracle"]["chosen"] == {"x": 0.375, "y": 0.625}


def test_partitions_sum_their_subsystems():
    examples = jaxsched.Examples.of(np.zeros((5, 1)), np.arange(10).reshape(5, 2))
    costs = jaxsched.compare_selectors(examples, subsystems=2).by_partition().query("selector == 'oracle'")
    assert costs[["partition", "cost"]].to_numpy().tolist() == [[1, 2], [2, 10], [3, 8]]


def test_single_best_gains_nothing_from_the_rows_it_skips():
    examples = jaxsched.Examples.of(np.zeros((3, 1)), [[2, 1, 9], [np.nan, 50, 60], [2, 1, 9]])
    assert jaxsched.compare_selectors(examples).records["single-best"].choices.tolist() == [[1, 1, 1]]


@pytest.mark.parametrize(
    ("selectors", "cause"),
    [
        ({"mine": lambda asked: np.zeros(len(asked.features), int)}, "does not apply"),
        ({"mine": lambda asked: np.full(len(asked.features), -1)}, "does not apply"),
        ({"mine": lambda asked: 1}, "must return 20 integers"),
        ({"oracle": "model1"}, "name of a baseline"),
        ({"mine": "model5"}, "pass one as `pretrained`"),
        ({"mine": "model9"}, "choose from model1"),
    ],
)
def test_a_bad_selector_is_refused(selectors, cause):
    with pytest.raises(InputError, match=cause):
        jaxsched.compare_selectors(system(20, 0), selectors)
