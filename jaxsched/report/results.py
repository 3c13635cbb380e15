"""The results that the tables, the pictures and the page are made from."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.model.slo import Slo, parse_slos
from jaxsched.errors import InputError
from jaxsched.report.summary import COUNTS, RESOURCES, TASK_METRICS, Metrics

if TYPE_CHECKING:
    import pandas as pd

Row = dict[str, Any]


def expense(row: Row) -> tuple[float, float]:
    """A sort key for runs: the cost, and then the machine-hours, since machines may have no price."""
    return row["cost"], row["machine_hours"]


def has_intervals(rows: Sequence[Row]) -> bool:
    return any(math.isfinite(row["utilization_ci"]) for row in rows)


@dataclass(frozen=True, repr=False)
class Result:
    """Rows of figures, the run's settings, and what a reader of the rows should know."""

    rows: list[Row]
    settings: dict[str, Any]
    notes: list[str]
    _warnings: list[str]  # those that the run raised, for the page to repeat

    def all_notes(self) -> list[str]:
        """For files, which are read without the terminal: the log's warnings, the run's, and then the notes."""
        return [*self.settings["workload"].get("warnings", ()), *self._warnings, *self.notes]


@dataclass(frozen=True, repr=False)
class _ByPolicy(Result):
    def __getitem__(self, policy: str) -> Row:
        return {row["policy"]: row for row in self.rows}[policy]


@dataclass(frozen=True, repr=False)
class ComparisonData(_ByPolicy):
    _samples: dict[str, Metrics]
    _histograms: dict[str, np.ndarray]
    _frames: dict[str, list["pd.DataFrame"]]

    def table(self, name: str = "summary") -> "pd.DataFrame":
        """A tidy table: `summary`, `streams`, `jobs`, or the first stream's `by_type` and `over_time`.

        A fleet with outages or an autoscaler also has that stream's `fleet_over_time`, and jobs with tasks its `tasks`.
        """
        import pandas as pd

        if name == "summary":
            return pd.DataFrame(self.rows).drop(columns="per_seed", errors="ignore")
        if name == "streams":
            means = ("success_rate", "mean_response", "utilization", *COUNTS, *RESOURCES, "mean_ttft", "mean_tpot")
            columns = [column for column in (*means, *TASK_METRICS, "success_bound") if column in self.rows[0]]
            return pd.concat(
                pd.DataFrame({"policy": policy} | {column: found.samples[column] for column in columns})
                for policy, found in self._samples.items()
            ).reset_index(names="stream")
        if name not in self._frames:
            raise InputError(f"there is no table {name!r}; this comparison has {', '.join(self.tables)}")
        return pd.concat(self._frames[name], ignore_index=True)

    @property
    def tables(self) -> list[str]:
        return ["summary", "streams", *self._frames]


@dataclass(frozen=True, repr=False)
class SizingData(_ByPolicy):
    _fleet_of: Callable[[Row], Fleet]  # the fleet that a sized row, or its `autoscaled` part, names
    # Only saving needs these two, so they simulate when they are called.
    _tried: Callable[[list[str]], dict[str, list[Row]]]  # tables, with full figures near the named policies' answers
    _comparison_on: Callable[[Row], ComparisonData]  # of the policies on a row's fleet, or else on a likely one

    @property
    def slos(self) -> tuple[Slo, ...]:
        return parse_slos(self.settings["slo"])

    def smallest_first(self) -> list[Row]:
        """The rows by machines, then by jobs lost, and then by headroom."""

        def order(row: Row) -> tuple[float, ...]:
            return (row["machines"], -row["completed"], -row["headroom"]) if row["machines"] else (math.inf,)

        return sorted(self.rows, key=order)

    def recommended(self) -> Row:
        """The row of the smallest fleet under a policy that a real balancer can run, or failing that under any."""
        rows = self.smallest_first()
        return next((row for row in rows if row["machines"] and row["real_balancer"]), rows[0])

    def cheapest_first(self) -> list[Row]:
        """A row for each policy's autoscaled answer, from the cheapest. Empty for a fleet with no autoscaler."""
        names = ("policy", "sees", "real_balancer")
        rows = [{name: row[name] for name in names} | row["autoscaled"] for row in self.rows if "autoscaled" in row]
        return sorted(rows, key=lambda row: expense(row) if row["machines"] else (math.inf,))

    def recommended_autoscaled(self) -> Row | None:
        """The cheapest of those that pass, under a policy that a real balancer can run if there is one."""
        rows = [row for row in self.cheapest_first() if row["machines"]]
        return next((row for row in rows if row["real_balancer"]), rows[0] if rows else None)

    def chosen(self) -> Row:
        """The answer: `recommended_autoscaled` or `recommended`. A real balancer comes first, and then the cost."""
        fixed, scaled = self.recommended(), self.recommended_autoscaled()
        answers = [row for row in (fixed, scaled) if row and row["machines"]]
        return min(answers, key=lambda row: (not row["real_balancer"], expense(row)), default=fixed)


@dataclass(frozen=True, repr=False)
class SweepData(Result):
    _rows_without_deadline: list[Row]  # to be shown, if the deadline is only the default

    def table(self) -> "pd.DataFrame":
        """The rows as one tidy table."""
        import pandas as pd

        return pd.DataFrame(self.rows).drop(columns="per_seed", errors="ignore")

    @property
    def axes(self) -> list[str]:
        """The names that have several values, or the first name if none has."""
        varied = self.settings["vary"]
        return [name for name, values in varied.items() if len(values) > 1] or list(varied)[:1]
