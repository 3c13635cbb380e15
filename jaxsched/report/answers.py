"""What a comparison or a sizing found, in sentences."""

import math
from collections import Counter
from collections.abc import Sequence

from jaxsched.dispatch.model.operations import CAUSES
from jaxsched.errors import counted
from jaxsched.report.results import ComparisonData, Result, Row, SizingData, SweepData, expense, has_intervals
from jaxsched.report.summary import best_first
from jaxsched.report.words import (
    amount,
    duration,
    listed,
    machines_words,
    percent,
    period_words,
    round_percent,
    slo_words,
    spare_words,
    values_words,
)

MOST_NAMED = 3


def lost_share(row: Row) -> float:
    lost = sum(row[cause] for cause in CAUSES)
    return lost / (lost + row["completed"])


def _names(rows: Sequence[Row]) -> str:
    names = [row["policy"] for row in rows]
    return listed(names if len(names) <= MOST_NAMED + 1 else [*names[:MOST_NAMED], f"{len(names) - MOST_NAMED} others"])


def _outcome(row: Row) -> str:
    """A clause on a policy's success rate or, with no deadline, its mean response."""
    if not row["completed"]:
        return "every job is lost"
    if row["queues_grow"]:
        return "the fleet cannot keep up, so jobs wait ever longer"
    if row["success_rate"] >= 0:
        outcome = f"{percent(row['success_rate'])} of jobs meet their deadline"
    else:
        outcome = f"the average response takes {duration(row['mean_response'])}"
    return outcome + (f", and {percent(lost_share(row))} of jobs are lost" if lost_share(row) else "")


def _spending(row: Row, result: Result) -> str:
    """A run's machine-hours and, where the fleet has prices or watts, its cost and energy."""
    text = f"{amount(row['machine_hours'])} machine-hours"
    text += f" and {amount(row['energy_kwh'])} kWh" if "energy_kwh" in row else ""
    text += " in an average hour" * bool(result.settings["workload"].get("long_run"))
    priced = any(group["price"] != 1 for group in result.settings["fleet"]["groups"])
    return text + (f", at a cost of {amount(row['cost'])}" if priced else "")


def comparison_answer(comparison: ComparisonData) -> list[str]:
    """A headline, and the sentences that go with it."""
    rows = best_first(comparison.rows)
    leader, machines = rows[0], machines_words(comparison.settings["fleet"])
    if len(rows) == 1 or leader["tied"]:
        sentences = [f"On {machines} under {leader['policy']}, {_outcome(leader)}."]
    else:
        verdict = "does best" if has_intervals(rows) else "leads in this one run"
        sentences = [f"{leader['policy']} {verdict} on {machines}: {_outcome(leader)}."]
    if leader["completed"] and not leader["queues_grow"]:
        half, nearly_all = duration(leader["p50_response"]), duration(leader["p99_response"])
        sentences.append(f"Half of the responses come within {half}, and 99% within {nearly_all}.")
    if leader.get("mean_ttft", math.nan) >= 0 and not leader["queues_grow"]:
        mean, nearly_all = duration(leader["mean_ttft"]), duration(leader["p99_ttft"])
        sentences.append(f"The first token comes after {mean} on average, and within {nearly_all} for 99% of jobs.")
    if "autoscale" in comparison.settings["fleet"]:
        sentences.append(f"The fleet uses {_spending(leader, comparison)}.")
    if "success_bound" in leader:
        sentences.append(
            f"Even knowing the future, no policy could meet over {percent(leader['success_bound'])} of the deadlines."
        )
    if leader["tied"]:
        alike = _names([row for row in rows if row["tied"]])
        sentences.append(f"No policy is clearly best: these data cannot tell {alike} apart.")
    if not leader["queues_grow"] and (growing := [row for row in rows if row["queues_grow"]]):
        sentences.append(f"The fleet cannot keep up under {_names(growing)}.")
    real = next((row for row in rows if row["real_balancer"]), leader)
    if real is not leader:  # it has the highest figure among those, but was not tested against them
        sentences.append(f"Under {real['policy']}, which a real balancer can run, {_outcome(real)}.")
    return sentences


def sweep_answer(sweep: SweepData) -> list[str]:
    """A headline, and the sentences that go with it: which policies lead, and how far the settings move the result."""
    leaders = [row for row in sweep.rows if row["best"]]
    settings = f"{counted(len(leaders), 'setting')} of {listed(sweep.axes)}"
    wins = Counter(row["policy"] for row in leaders if not row["tied"]).most_common(MOST_NAMED)
    if len(sweep.settings["policies"]) == 1:
        sentences = [f"{leaders[0]['policy']} was run at {settings}."]
    elif wins:
        shares = listed([f"{name} leads at {count:,}" for name, count in wins])
        sentences = [f"Of {settings}, {shares}."]
    else:
        sentences = [f"No policy is clearly best at any of {settings}."]
    for row in leaders[:1] + leaders[1:][-1:]:
        point = values_words({name: row[name] for name in sweep.axes if name in row})
        sentences.append(f"At {point}, under {row['policy']}, {_outcome(row)}.")
    return sentences


def _slos(sizing: SizingData, row: Row, for_page: bool) -> str:
    """What the fleet of this row was asked to do. A page spells out the SLOs, and a terminal gives them as typed."""
    jobs, spare = "completed jobs" if row["machines"] and lost_share(row) else "jobs", sizing.settings["spare"]
    slos = listed([slo_words(slo, jobs) if for_page else str(slo) for slo in sizing.slos])
    slos += f" with {spare_words(spare)} down" if spare else ""
    fleet = sizing.settings["fleet"]
    return slos + ", outages included" * ("outages" in fleet or any("mtbf" in group for group in fleet["groups"]))


def _loss_clause(row: Row) -> str:
    return f", but {percent(lost_share(row))} of jobs are lost" if lost_share(row) else ""


def _scaled_words(row: Row) -> str:
    if row["target"]:
        return f"Autoscaling to {round_percent(row['target'])} utilization under {row['policy']}"
    return f"The schedule with up to {counted(row['machines'], 'machine')} under {row['policy']}"


def _autoscaled_answer(sizing: SizingData, row: Row, for_page: bool) -> list[str]:
    """The headline and sentences of a sizing whose answer is this autoscaled row."""
    fixed, slos = sizing.recommended(), _slos(sizing, row, for_page)
    verdict = f"can {slos}" if for_page else f"is the cheapest way found to meet {slos}"
    sentences = [f"{_scaled_words(row)} {verdict}{_loss_clause(row)}.", f"It uses {_spending(row, sizing)}."]
    if fixed["machines"] is None:
        return [*sentences, "No fixed fleet that was tried passes."]
    own, other = next(((a, b) for a, b in zip(expense(row), expense(fixed), strict=True) if b), (1, 1))
    sentences.append(
        f"The smallest fixed fleet, {counted(fixed['machines'], 'machine')} under {fixed['policy']}, uses "
        f"{_spending(fixed, sizing)}" + (f", so autoscaling saves {percent(1 - own / other)}." if own < other else ".")
    )
    if (above := row.get("one_above")) and not above["passes"]:
        sentences.append(f"A target of {round_percent(above['target'])} fails, or is not safe from low readings.")
    if row["sees"] and not row["real_balancer"]:
        sentences.append("This policy must know each job's length in advance, which a real balancer does not.")
    return sentences


def sizing_answer(sizing: SizingData, *, for_page: bool = False) -> list[str]:
    """A headline, and the sentences that go with it."""
    if "target" in (chosen := sizing.chosen()):
        return _autoscaled_answer(sizing, chosen, for_page)
    sentences = _fixed_answer(sizing, for_page)
    if chosen["machines"] and "autoscale" in sizing.settings["fleet"]:
        if scaled := sizing.recommended_autoscaled():
            sentences.append(
                f"{_scaled_words(scaled)} also passes, and uses {_spending(scaled, sizing)}; "
                f"the fixed fleet uses {_spending(chosen, sizing)}."
            )
        else:
            sentences.append(f"With autoscaling, {sizing.cheapest_first()[0]['note']}.")
    return sentences


def _fixed_answer(sizing: SizingData, for_page: bool) -> list[str]:
    row, smallest = sizing.recommended(), sizing.smallest_first()[0]
    slos = _slos(sizing, row, for_page)
    if row["machines"] is None:
        reason = row["note"].removeprefix("no size can pass: ")
        if for_page:
            return [f"No fleet was found that can {slos}.", f"{reason[0].upper()}{reason[1:]}."]
        return [f"No policy meets {slos}: {reason}."]

    fleet = f"{counted(row['machines'], 'machine')} under {row['policy']}"
    headline = f"{fleet} can {slos}" if for_page else f"{fleet} is the smallest fleet that meets {slos}"
    sentences = [f"{headline}{_loss_clause(row)}."]
    if smallest["machines"] < row["machines"]:
        how = "Knowing each job's length in advance" if smallest["sees"] else "A policy of your own"
        sentences.append(
            f"No policy here that a real balancer can run needs fewer. {how} would save "
            f"{counted(row['machines'] - smallest['machines'], 'machine')}: {smallest['policy']} needs "
            f"{smallest['machines']:,}."
        )
    elif row["real_balancer"]:
        sentences.append("A real balancer can run this policy, and no policy here needs fewer machines.")
    elif row["sees"]:
        others = any(other["real_balancer"] for other in sizing.rows)
        sentences.append(
            "This policy must know each job's length in advance, which a real balancer does not"
            + (", and none that a real balancer can run passes." if others else ".")
        )
    return sentences


def worst_period(comparison: ComparisonData, policy: str) -> tuple[float, float, str] | None:
    """The start, end and description of the period with the most jobs late, or else lost, or else kept waiting."""
    if "over_time" not in comparison.tables:
        return None
    table = comparison.table("over_time")
    periods = table[table["policy"] == policy].groupby("start", as_index=False).mean(numeric_only=True)
    periods["late"] = (periods["jobs"] * (1 - periods["success_rate"])).round()
    signs = ("late", "lost", "p99_ttft" if "p99_ttft" in periods else "backlog", "p99_response")
    worst_by = next((name for name in signs if periods[name].max() > 1e-6), "jobs")
    worst = periods.loc[periods[worst_by].idxmax()]
    parts = [f"{counted(round(worst['jobs']), 'job')} arrived"]
    if worst["late"] > 0:
        lost = f" ({worst['lost']:,.0f} of those were lost)" if worst["lost"] > 0 else ""
        parts.append(f"{worst['late']:,.0f} missed their deadline{lost}")
    elif worst["lost"] > 0:
        parts.append(f"{worst['lost']:,.0f} were lost")
    parts += [f"99% of responses came within {duration(worst['p99_response'])}"] if worst["p99_response"] >= 0 else []
    if worst.get("p99_ttft", math.nan) >= 0:
        parts.append(f"99% of first tokens within {duration(worst['p99_ttft'])}")
    when = period_words(comparison.settings["workload"], worst["start"], worst["end"])
    run = " in the first run" if comparison.settings["streams"] > 1 else ""
    return worst["start"], worst["end"], f"Under {policy}{run}, {when}: {listed(parts)}."
