"""Draw figures/overview.png for the README: the tutorial's sized fleet, and policies beside their bound."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

import jaxsched as js

BLUE, PALE, GREY = "#0072B2", "#B5D6EA", "#808080"
POLICIES = ["round-robin", "nginx-least-conn", "earliest-finish", "triage", "scorer", "shadow-price"]


def tutorial_day() -> js.Trace:
    rng = np.random.default_rng(0)
    hours = np.where(rng.random(40_000) < 0.75, rng.normal(14, 2.5, 40_000), rng.uniform(0, 24, 40_000)) % 24
    order = np.argsort(hours)
    return js.Trace.of(3600 * hours[order], rng.gamma(4, 3, hours.size)[order], deadline=60)


def draw_sized_fleet(axes: Axes) -> None:
    day, autoscale = tutorial_day(), js.Autoscale(target=0.6, min_machines=2, initial=2, startup=90)
    fleet = js.Fleet(
        [js.Group(12, slots=4, discipline="shared")],
        outages=[js.Outage(start=50_400, duration=900)],
        detection_delay=10,
        client=js.Client(retries=1),
        autoscale=autoscale,
    )
    (fixed,) = js.size("success=0.999", "nginx-least-conn", day, fleet).rows
    scaled = fixed["autoscaled"]
    sized = replace(fleet, autoscale=replace(autoscale, target=scaled["target"]))
    table = js.compare("nginx-least-conn", day, sized).table("fleet_over_time")
    hours = np.r_[0, table["end"]] / 3600
    saving = 1 - scaled["machine_hours"] / fixed["machine_hours"]
    axes.axhline(fixed["machines"], color=GREY, linestyle="--", label="smallest fixed fleet")
    axes.stairs(table["paid_for"], hours, fill=True, color=PALE, label=f"autoscaled: {saving:.0%} cheaper")
    axes.stairs(table["busy"], hours, fill=True, color=BLUE, label="busy")
    axes.set(xlim=(0, 24), xticks=range(0, 25, 6), xlabel="Hour of the day", ylabel="Machines", ylim=(0, 9.5))
    axes.set_title("Engineers: the cheapest fleet for a log and an SLO", loc="left", fontsize=11)
    axes.legend(loc="upper left", frameon=False, fontsize=9)


def draw_policies(axes: Axes) -> None:
    result = js.compare(POLICIES, js.Workload(mix={"io": 0.9, "compute": 0.1}), bound=True)
    table = result.table().sort_values("success_rate")
    bars = axes.barh(table["policy"], table["success_rate"], xerr=table["success_rate_ci"], color=BLUE)
    axes.bar_label(bars, fmt="{:.1%}", label_type="center", color="white")
    axes.axvline(table["success_bound"].iloc[0], color=GREY, linestyle="--")
    axes.set(xlim=(0, 1), xlabel="Deadlines met, with 95% intervals")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_title("Researchers: baselines on the same jobs", loc="left", fontsize=11)
    axes.text(table["success_bound"].iloc[0] - 0.02, 0, "no policy can\npass this line", ha="right", va="center")


def main() -> None:
    figure = Figure((10, 3), dpi=110, layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(6, 5))
    draw_sized_fleet(left)
    draw_policies(right)
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(Path(__file__).with_name("overview.png"))


if __name__ == "__main__":
    main()
