"""Outside the paper's setting, no table or page counts misses of a deadline that the user never set."""

import math
from dataclasses import replace
from typing import Any

from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.report.ranking import ranked_without_deadline
from jaxsched.report.results import ComparisonData, Result, SweepData

_UNSET = "No --deadline was given, so {} for the default, " + f"{Workload.deadline:g} s."
SHOWN = _UNSET.format("success is")
HIDDEN = _UNSET.format("no success rate is shown; in JSON and CSV, success_rate and any ranking by it are")


def _is_asked_for(settings: dict[str, Any]) -> bool:
    return "success" in settings.get("slo", "") or "bound_exact" in settings or bool(settings.get("bound"))


def _is_unset(result: Result) -> bool:
    """Whether the success rates are for a deadline that the user never set or asked about."""
    return "default_deadline" in result.settings["workload"] and not _is_asked_for(result.settings)


def deadline_notes(settings: dict[str, Any]) -> list[str]:
    """What a result with these settings says of a deadline that the user never set."""
    return [SHOWN if _is_asked_for(settings) else HIDDEN] if "default_deadline" in settings["workload"] else []


def _settings(result: Result) -> dict[str, Any]:
    return result.settings | {"workload": result.settings["workload"] | {"deadline": None}}


def shown_comparison(comparison: ComparisonData, part_of: Result | None = None) -> ComparisonData:
    """The comparison as a reader sees it, alone or as `part_of` a sizing."""
    if part_of:  # which has its own note on the deadline
        comparison = replace(comparison, notes=[note for note in comparison.notes if note != HIDDEN])
    if not _is_unset(part_of or comparison):
        return comparison
    rows = ranked_without_deadline(comparison.rows, comparison._samples)
    frames = {name: [one.assign(success_rate=math.nan) for one in some] for name, some in comparison._frames.items()}
    return replace(comparison, rows=rows, settings=_settings(comparison), _frames=frames)


def shown_sweep(sweep: SweepData) -> SweepData:
    return replace(sweep, rows=sweep._rows_without_deadline, settings=_settings(sweep)) if _is_unset(sweep) else sweep
