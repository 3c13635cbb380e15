"""Rows keep their success rate for the default deadline, and no table shows it unless it was asked for."""

import pytest

import jaxsched as js
from jaxsched.report.unset_deadline import HIDDEN, SHOWN, shown_comparison

pytestmark = pytest.mark.filterwarnings("ignore::jaxsched.InputWarning")


@pytest.mark.parametrize(
    ("vary", "is_shown"), [({"rate": [20, 30]}, True), ({"machines": [10, 12]}, False), ({"deadline": [1, 2]}, True)]
)
def test_a_sweep_that_leaves_the_papers_setting_shows_no_success(vary, is_shown):
    result = js.sweep(vary, "round-robin", js.Workload(jobs=200), streams=8)
    assert all(row["success_rate"] > 0 for row in result.rows)
    assert ("success" in str(result).replace(HIDDEN, "")) == is_shown == (HIDDEN not in result.notes)


@pytest.mark.parametrize(("slo", "note"), [("p99=1", HIDDEN), ("success=0.3", SHOWN)], ids=["hidden", "asked for"])
def test_a_sizing_says_which_deadline_its_success_is_for(slo, note):
    result = js.size(slo, "round-robin", js.Workload(rate=10), streams=8)
    assert result.rows[0]["success_rate"] > 0 and [one for one in result.notes if "--deadline" in one] == [note]
    on_page = shown_comparison(result._comparison_on(result.chosen()), part_of=result)
    assert (on_page.rows[0]["success_rate"] > 0) == (note == SHOWN) and HIDDEN not in on_page.notes
