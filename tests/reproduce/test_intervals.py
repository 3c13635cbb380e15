import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from eval.papers import summary
from eval.papers.run import margin
from eval.papers.selectors import totals

draws = st.builds(
    lambda seed, count, spread: np.random.default_rng(seed).normal(5, spread, count),
    st.integers(0, 2**32),
    st.integers(2, 30),
    st.floats(0.01, 1),
)


def half(result):
    low, high = result.confidence_interval()
    return (high - low) / 2


def margins(table):
    """Of [seeds, workloads]."""
    return {"seed": pd.Series(table.mean(axis=1)), "workload": pd.Series(table.mean(axis=0))}


@given(draws, draws)
def test_intervals_are_students_and_welchs(a, b):
    assert summary.half_width([a]) == pytest.approx(half(stats.ttest_1samp(a, 0)))
    assert summary.half_width([a, b]) == pytest.approx(half(stats.ttest_ind(a, b, equal_var=False)))
    assert np.isnan(summary.half_width([a[:1]])) and summary.half_width([a * 0]) == 0


@given(draws)
def test_a_difference_is_paired_by_workload_within_each_setting(a):
    b = a + np.cos(np.arange(len(a)))
    samples = pd.concat(
        margin(method, "workload", range(len(a)), {"cost": scale * values}).assign(scale=scale)
        for scale in (1, 3)
        for method, values in (("a", a), ("b", b))
    )
    rows = summary.pairs(samples, "method", ["b"])
    assert rows[["method", "against", "scale"]].to_numpy().tolist() == [["a", "b", 1], ["a", "b", 3]]
    np.testing.assert_allclose(rows["difference"], (a - b).mean() * rows["scale"], atol=1e-12)
    np.testing.assert_allclose(rows["difference_ci"], half(stats.ttest_rel(a, b)) * rows["scale"])
    np.testing.assert_allclose(rows["ratio"], a.mean() / b.mean())


def test_runs_with_other_seeds_are_not_paired_by_seed():
    a, b = np.random.default_rng(0).normal(size=(2, 6))
    found = summary.paired_half_width({"seed": pd.Series(a)}, {"seed": pd.Series(b[:4])})
    assert found == pytest.approx(half(stats.ttest_ind(a, b[:4], equal_var=False)))


@pytest.mark.parametrize(("by_seed", "by_workload"), [(1, 0.1), (0.1, 1), (0.5, 1)])
def test_intervals_cover_the_truth_95_times_in_100_when_seeds_and_workloads_both_vary(by_seed, by_workload):
    random, covered = np.random.default_rng(0), []
    for _ in range(400):
        shared = random.normal(0, 2, 20)
        a, b = (
            margins(level + shared + random.normal(0, by_seed, (5, 1)) + random.normal(0, by_workload, 20))
            for level in (30, 20)
        )
        ratio = summary.mean(a) / summary.mean(b)
        covered.append(
            [
                abs(summary.mean(a) - 30) < summary.half_width(a.values()),
                abs(summary.mean(a) - summary.mean(b) - 10) < summary.paired_half_width(a, b),
                abs(ratio - 1.5) < summary.paired_half_width(a, b, ratio) / summary.mean(b),
            ]
        )
    np.testing.assert_allclose(np.mean(covered, axis=0), 0.95, atol=0.03)


def test_slices_share_out_each_problem_and_keep_an_instance_together():
    instances = np.tile(np.arange(200), 3)
    paid = np.array([instances % 5, instances == 7], float)
    for row, spread in ((0, False), (1, True)):
        samples = pd.concat(totals("a", paid[[row]], 0 * paid[:1], instances)).query("metric == 'total_cost'")
        slices = samples.query("margin == 'workload'")["value"]
        assert slices.mean() == pytest.approx(paid[row].sum())
        assert (slices > 0).sum() == 1 if spread else slices.std() == 0
