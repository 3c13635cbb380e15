"""Outside the paper's setting, no table or page counts misses of a deadline that the user never set."""

import math
from dataclasses import replace
from typing import Any

from jaxsched.report.ranking import ranked_without_deadline
from jaxsched.report.results import ComparisonData, Result, SweepData


def _is_unset(result: Result) -> bool:
    """Whether the success rates are for a deadline that the user never set or asked about."""
    settings = result.settings
    is_asked_for = "success" in settings.get("slo", "") or "success_bound" in result.rows[0]
    is_varied = "deadline" in settings.get("vary", ())
    return "default_deadline" in settings["workload"] and not is_asked_for and not is_varied


def _settings(result: Result) -> dict[str, Any]:
    return result.settings | {"workload": result.settings["workload"] | {"deadline": None}}


def shown_comparison(comparison: ComparisonData, part_of: Result | None = None) -> ComparisonData:
    """The comparison as a reader sees it, alone or as `part_of` a sizing."""
    if not _is_unset(part_of or comparison):
        return comparison
    rows = ranked_without_deadline(comparison.rows, comparison._samples)
    frames = {name: [one.assign(success_rate=math.nan) for one in some] for name, some in comparison._frames.items()}
    return replace(comparison, rows=rows, settings=_settings(comparison), _frames=frames)


def shown_sweep(sweep: SweepData) -> SweepData:
    return replace(sweep, rows=sweep._rows_without_deadline, settings=_settings(sweep)) if _is_unset(sweep) else sweep
