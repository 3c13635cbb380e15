"""The HTML reports of dispatch results, written for a reader who has not seen the manual."""

import math
from collections.abc import Mapping, Sequence

import pandas as pd

from jaxsched.report import fleet_plots, plots, tables
from jaxsched.report.answers import comparison_answer, sizing_answer, sweep_answer, worst_period
from jaxsched.report.fleet_words import fleet_facts
from jaxsched.report.frame import Page, Picture
from jaxsched.report.gantt import gantt
from jaxsched.report.grids import Grid
from jaxsched.report.results import ComparisonData, Result, Row, SizingData, SweepData, has_intervals
from jaxsched.report.sizing_tables import sizing_grids
from jaxsched.report.summary import best_first
from jaxsched.report.unset_deadline import shown_comparison, shown_sweep
from jaxsched.report.words import listed, spare_words, workload_words

MOST_LINES = 5  # in a picture
GUIDE = (
    "These figures come from a simulation. A policy is the rule by which a load balancer picks a machine for each job. "
    "A response is the time from a job's arrival to its end, waiting included. A lost job was rejected, gave up "
    "waiting or failed with its machine, and has no response time. A real balancer knows how many jobs each machine "
    "has, but not how long they will take; policies that need to know that show what good estimates would be worth."
)
OF_TOKENS = (
    " A language model answers in tokens, which are pieces of words: a reader waits for the first, and then sees the "
    "later ones appear."
)
OF_TASKS = (
    " These jobs have tasks, which may need several slots at once or wait for each other. A queue policy picks the "
    "task that starts next. A job's critical path is the time that it would take alone, and its bounded slowdown is "
    "its response over that time or over 10 s, whichever is longer."
)
OF_INTERVALS = " The number after ± is the margin of a 95% confidence interval, in the same unit."


def _framed(result: Result, answer: list[str], facts: dict[str, str], sections: list[Grid | Picture]) -> Page:
    guide = (
        GUIDE
        + OF_TASKS * ("bounded_slowdown" in result.rows[0])
        + OF_TOKENS * ("mean_ttft" in result.rows[0])
        + OF_INTERVALS * has_intervals(result.rows)
    )
    settings = {name: value for name, value in result.settings.items() if name != "picks"}
    return Page(answer, facts, result.all_notes(), sections, guide, result.settings["picks"], settings)


def featured(ranked: Sequence[Row], first: Row) -> list[str]:
    """The few policies that get a line in the pictures: `first`, the top real balancer, the leaders and the last."""
    real = [row for row in ranked if row["real_balancer"]]
    names = dict.fromkeys(row["policy"] for row in (first, ranked[0], *real[:1], ranked[-1], *ranked))
    return list(names)[:MOST_LINES]


def _page(comparison: ComparisonData, policies: Sequence[str], answer: list[str], grids: list[Grid]) -> Page:
    """A page about a comparison. Its worst period and its fleet over time are those of the first of `policies`."""
    settings, sections = comparison.settings, list[Grid | Picture]()
    facts = {"Jobs": workload_words(settings), **fleet_facts(settings)}
    if "fleet_over_time" in comparison.tables:
        caption = f"Under {policies[0]}{' in the first run' * (settings['streams'] > 1)}. "
        caption += "All are paid for. A machine that is not serving is starting, finishing its last jobs, or down."
        sections.append(Picture("fleet", "The fleet over time", caption, fleet_plots.machines(comparison, policies[0])))
    if worst := worst_period(comparison, policies[0]):
        facts["Worst period"] = worst[2]
        caption = "The shaded period is the worst. A job counts in the period in which it arrives."
        sections.append(Picture("over_time", "Over time", caption, plots.over_time(comparison, policies, worst[:2])))
    sections += grids
    if "tasks" in comparison.tables:
        sections.append(gantt(comparison, policies))
    caption = "The leader is at the top." + " Bars are 95% confidence intervals." * has_intervals(comparison.rows)
    caption += " No policy can pass the dashed line." if "success_bound" in comparison.rows[0] else ""
    sections.append(Picture("summary", "Policies side by side", caption, plots.summary(comparison, policies)))
    caption = "For each time, the share of responses that take at least that long. Lower and further left is better."
    sections.append(Picture("responses", "How slow the slowest are", caption, plots.responses(comparison, policies)))
    if "by_type" in comparison.tables and comparison.table("by_type")["type"].nunique() > 1:
        sections.append(tables.type_grid(comparison, policies, for_page=True))
    return _framed(comparison, answer, facts, sections)


def of_comparison(comparison: ComparisonData) -> Page:
    comparison = shown_comparison(comparison)
    rows = best_first(comparison.rows)
    grids = tables.comparison_grids(comparison, for_page=True)
    return _page(comparison, featured(rows, rows[0]), comparison_answer(comparison), grids)


def sizing_policies(sizing: SizingData) -> list[str]:
    """The policies that get a line in a sizing's pictures."""
    chosen = sizing.chosen()
    return featured(sizing.cheapest_first() if "target" in chosen else sizing.smallest_first(), chosen)


def of_sizing(sizing: SizingData, tried: Mapping[str, pd.DataFrame], comparison: ComparisonData) -> Page:
    """`tried` has the tables of the sizes and targets tried, and `comparison` every policy on the chosen fleet."""
    row, policies = sizing.chosen(), sizing_policies(sizing)
    comparison = shown_comparison(comparison, part_of=sizing)
    grids = tables.metric_grids(comparison, for_page=True)
    compared = [name for name in policies if name in comparison.settings["policies"]]
    page = _page(comparison, compared, sizing_answer(sizing, for_page=True), grids)
    facts, first = dict(page.facts), list[Grid | Picture](sizing_grids(sizing, for_page=True))
    if row["machines"] is None:
        facts = {"Fleet shown below" if name == "Fleet" else name: text for name, text in facts.items()}
    elif row.get("target"):
        caption = "A higher target keeps fewer machines, and leaves less room for bursts."
        caption += " A dashed line is a limit to meet."
        caption += " The dotted one is the smallest fixed fleet." if sizing.recommended()["machines"] else ""
        figure = fleet_plots.targets(tried["targets_tried"], sizing, policies)
        first.append(Picture("targets", "What a higher or lower target buys", caption, figure))
    elif "target" not in row:
        room = math.floor(100 * row["headroom"])
        facts["Room to grow"] = (
            f"The target still holds if jobs arrive {room:,}% faster."
            if room
            else "None. This fleet only just meets the target."
        )
        caption = "The dashed line is the target."
        figure = plots.sizes(tried["sizes_tried"], sizing.slos, policies)
        first.append(Picture("sizes", "What a machine more or fewer buys", caption, figure))
    notes = [*page.notes, *sizing.all_notes()]
    if spare := sizing.settings["spare"]:
        notes.append(
            f"The first table and picture are for the worst way to lose {spare_words(spare)}. "
            "The rest of this page shows the whole fleet."
        )
    return page._replace(facts=facts, notes=notes, sections=[*first, *page.sections], settings=sizing.settings)


def of_sweep(sweep: SweepData) -> Page:
    sweep = shown_sweep(sweep)
    settings, axes = sweep.settings, listed(sweep.axes)
    facts = {"Varied": "; ".join(f"{name}: {listed([*map(str, x)])}" for name, x in settings["vary"].items()) + "."}
    facts |= {"Jobs": workload_words(settings), **fleet_facts(settings)}
    facts = {name + ", unless varied" * (name != "Varied"): text for name, text in facts.items()}
    caption = "Each colour is a policy." + " Bars are 95% confidence intervals." * has_intervals(sweep.rows)
    picture = Picture("sweep", f"What changes with {axes}", caption, plots.sweep(sweep))
    return _framed(sweep, sweep_answer(sweep), facts, [picture, tables.sweep_grid(sweep, for_page=True)])
