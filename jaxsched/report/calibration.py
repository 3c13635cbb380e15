"""What `calibrate` found, as a table and as a picture."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.errors import printable
from jaxsched.report.grids import Column, Grid, format_metric
from jaxsched.report.results import Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LABELS = {"ttft": "Time to first token", "response": "Whole response"}
MOST_POINTS = 2000


class Check(NamedTuple):
    """A fit to a log's first requests, beside the log. Arrays are [requests], in seconds."""

    arrival: np.ndarray
    measured: Mapping[str, np.ndarray]  # by the names of LABELS; NaN where the log has none
    predicted: Mapping[str, np.ndarray]
    first_held_out: int  # the fit saw no time from this request on

    def held_out(self, name: str) -> np.ndarray:
        """The indices of the requests that have this time, and were not fitted."""
        return self.first_held_out + np.flatnonzero(np.isfinite(self.measured[name][self.first_held_out :]))


def error_rows(check: Check) -> list[Row]:
    """The mean and the 99th percentile of each time, over the requests that were not fitted."""
    rows = []
    for name in check.measured:
        if len(requests := check.held_out(name)):
            both = np.array([check.measured[name][requests], check.predicted[name][requests]])
            for kind, values in ("mean", both.mean(axis=1)), ("p99", np.quantile(both, 0.99, axis=1)):
                measured, predicted = values.tolist()
                row = {"figure": f"{kind}_{name}", "requests": len(requests), "measured": measured}
                rows.append(row | {"predicted": predicted, "error": predicted / measured - 1 if measured else np.nan})
    return rows


@dataclass(frozen=True, eq=False, repr=False)
class CalibrationData:
    fleet: Fleet  # the one given, with the fitted `step`
    step: dict[str, float]  # seconds; after a summary, only the `speed`
    undetermined: tuple[str, ...]  # the coefficients that the log does not tell from the others
    rows: list[Row]
    notes: list[str]
    warnings: list[str]
    _check: Check | None


def error_grid(calibration: CalibrationData) -> Grid:
    rows = calibration.rows
    return Grid(
        "Error on requests that were not fitted" if calibration._check else "The scaled model beside the benchmark",
        [
            Column("figure", [row["figure"].replace("_", " ") for row in rows], is_text=True),
            Column("requests", [f"{row['requests']:,}" for row in rows]),
            *(
                Column(f"{key} (s)", [format_metric("time", row[key]) for row in rows])
                for key in ("measured", "predicted")
            ),
            Column("error", [f"{row['error']:+.1%}" for row in rows]),
        ],
    )


def calibration_text(calibration: CalibrationData) -> str:
    step = ", ".join(f"{name} = {seconds:.4g}" for name, seconds in calibration.step.items())
    keys = f"step = {{ {step} }}" if calibration._check else step
    return printable("\n\n".join([keys, str(error_grid(calibration)), "\n".join(calibration.notes)]))


def calibration_picture(check: Check) -> "Figure":
    """A row for each time: along the log on the left, and predicted against measured on the right."""
    from jaxsched.report.axes import COLOURS, GREY, new_figure, with_legend  # it imports matplotlib, which is slow

    picture, panels = new_figure(len(check.measured), 2, 0.4 + 2.6 * len(check.measured), width_ratios=(3, 2))
    for (name, measured), along, against in zip(check.measured.items(), panels[::2], panels[1::2], strict=True):
        predicted, timed = check.predicted[name], np.flatnonzero(np.isfinite(measured))
        shown, held_out = (rows[:: 1 + len(rows) // MOST_POINTS] for rows in (timed, check.held_out(name)))
        along.axvspan(0, check.arrival[check.first_held_out], color=GREY, alpha=0.15, linewidth=0, label="fitted")
        along.plot(check.arrival[shown], measured[shown], ".", markersize=3, color=COLOURS[0], label="measured")
        along.plot(check.arrival[shown], predicted[shown], "x", markersize=2, color=COLOURS[1], label="predicted")
        along.set(xlabel="Arrival (s)", ylabel=f"{LABELS[name]} (s)")
        against.plot(measured[held_out], predicted[held_out], ".", markersize=3, color="black")
        against.axline((measured[timed[-1]], measured[timed[-1]]), slope=1, color=GREY, linewidth=1)
        against.set(xlabel="Measured, not fitted (s)", ylabel="Predicted (s)")
    return with_legend(picture, panels[0])
