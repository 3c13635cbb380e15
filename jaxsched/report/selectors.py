"""Scores of selectors that met the same examples."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from jaxsched.report.grids import Column, Grid, text_column
from jaxsched.report.intervals import half_width
from jaxsched.runtime import devices
from jaxsched.selection.examples import Examples
from jaxsched.selection.trials import Chosen


@dataclass(frozen=True, eq=False)
class SelectorReport:
    """What selectors and baselines chose for the same examples. `summary()` is the table."""

    examples: Examples
    records: Mapping[str, Chosen]
    subsystems: int  # rows in a time partition
    device: str = field(default_factory=devices.where)

    def __repr__(self) -> str:
        return f"<SelectorReport: {', '.join(self.records)} on {len(self.examples):,} examples; ran on {self.device}>"

    def paid(self, name: str) -> np.ndarray:
        """[seeds, rows]: the cost of each of a selector's choices."""
        return self.examples.costs[np.arange(len(self.examples)), self.records[name].choices]

    def rows(self) -> list[dict[str, Any]]:
        """A row for each selector: means over its seeds, and the half-widths of their 95% intervals as `_ci`.

        `regret` is the mean cost above the oracle's. `gap_closed` is 0 for `single-best` and 1 for `oracle`, and NaN
        if those two tie. `accuracy` is the share of choices that cost no more than the oracle's. `chosen` is each
        algorithm's share of the choices; algorithms that tie share the oracle's.
        """
        least = self.paid("oracle")
        gap = (self.paid("single-best") - least).mean()
        rows = []
        for name, record in self.records.items():
            paid = self.paid(name)
            regret = (paid - least).mean(axis=1)
            metrics = {
                "mean_cost": paid.mean(axis=1),
                "total_cost": paid.sum(axis=1),
                "regret": regret,
                "gap_closed": 1 - regret / gap if gap > 0 else regret * np.nan,
                "accuracy": (paid == least).mean(axis=1),
            }
            counts = np.bincount(record.choices.ravel(), minlength=len(self.examples.algorithms))
            if name == "oracle":
                tied = self.examples.costs == least.T
                counts = (tied / tied.sum(axis=1, keepdims=True)).sum(axis=0)
            rows.append(
                {"selector": name, "measure": self.examples.measure, "examples": len(self.examples), "seeds": len(paid)}
                | {key: float(values.mean()) for key, values in metrics.items()}
                | {f"{key}_ci": half_width(values) for key, values in metrics.items()}
                | {
                    "runs_per_decision": record.runs,
                    "chosen": dict(zip(self.examples.algorithms, (counts / counts.sum()).tolist(), strict=True)),
                    "per_seed": [{key: float(values[i]) for key, values in metrics.items()} for i in range(len(paid))],
                }
            )
        return rows

    def summary(self) -> pd.DataFrame:
        """The numbers of `rows`, indexed by selector."""
        return pd.DataFrame(self.rows()).drop(columns=["chosen", "per_seed"]).set_index("selector")

    def chosen(self) -> pd.DataFrame:
        """Algorithms by selectors: each one's share of the choices."""
        return pd.DataFrame({row["selector"]: row["chosen"] for row in self.rows()}).rename_axis("algorithm")

    def by_partition(self) -> pd.DataFrame:
        """The whole system's cost in each time partition, from 1: columns selector, seed, partition and cost."""
        frames = []
        for name in self.records:
            costs = np.add.reduceat(self.paid(name), np.arange(0, len(self.examples), self.subsystems), axis=1)
            seeds, partitions = np.indices(costs.shape).reshape(2, -1)
            columns = {"selector": name, "seed": seeds, "partition": partitions + 1, "cost": costs.ravel()}
            frames.append(pd.DataFrame(columns))
        return pd.concat(frames, ignore_index=True)


def selector_grid(report: SelectorReport, title: str) -> Grid:
    rows = report.rows()
    typical = abs(rows[-1]["mean_cost"])
    exact = ",.1f" if typical >= 100 else ".4g" if typical < 0.1 else ".4f"

    def with_interval(row: dict[str, Any], key: str, style: str) -> str:
        interval = "" if np.isnan(row[f"{key}_ci"]) else f" ±{row[f'{key}_ci']:{style}}"
        return "-" if np.isnan(row[key]) else format(row[key], style) + interval

    def favourites(row: dict[str, Any]) -> str:
        return ", ".join(f"{name} {share:.0%}" for name, share in Counter(row["chosen"]).most_common(2) if share)

    totals = [format(row["total_cost"], ",.0f" if abs(row["total_cost"]) >= 1000 else ".4g") for row in rows]
    columns = [
        text_column("selector", rows, "selector"),
        Column(f"mean {report.examples.measure}", [with_interval(row, "mean_cost", exact) for row in rows]),
        Column("total", totals),
        Column("regret", [format(row["regret"], exact) for row in rows]),
        Column("gap closed", [with_interval(row, "gap_closed", ".1%") for row in rows]),
        Column("accuracy", [f"{row['accuracy']:.1%}" for row in rows]),
        Column("most chosen", [*map(favourites, rows)], is_text=True),
    ]
    return Grid(title, columns)
