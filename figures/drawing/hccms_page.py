"""The short tables of docs/hccms.md."""

from typing import Any

import pandas as pd

from figures.drawing.hccms import scenario_name
from figures.drawing.hccms_tables import PRINTED, typical_percent
from figures.drawing.results import Results, where
from figures.drawing.style import LOOKS
from figures.drawing.tables import PageTables, as_text, plus_minus

UNITS = (1.0, 0.001)


def _one(table: pd.DataFrame, **wanted: Any) -> pd.Series:
    ((_, row),) = where(table, **wanted).iterrows()
    return row


def _percent_over(paired: pd.DataFrame, digits: int, metric: str = "total_cost", **wanted: Any) -> str:
    row = _one(paired, metric=metric, **wanted)
    return plus_minus(100 * (row["ratio"] - 1), 100 * row["ratio_ci"], digits, signed=True)


def subsystems(results: Results) -> pd.DataFrame:
    table, paired, rows = results["hccms-ex0"], results["hccms-ex0-paired"], []
    for nodes in table["nodes"].unique():
        for method, metric in (("mlpts", "work"), ("mlpts", "makespan"), ("ga-random", "makespan")):
            wanted = {"nodes": nodes, "method": method, "metric": metric}
            whole = _one(table, subsystems=1, **wanted)["mean"]
            row = {"nodes": nodes, "algorithm": f"{LOOKS[method].label}, {metric}"}
            row["undivided"] = f"{whole / 1e6:,.0f} million" if metric == "work" else f"{whole:,.0f} min"
            for count in paired["subsystems"].unique():
                row[f"in {count} (%)"] = _percent_over(paired, 2, subsystems=count, **wanted)
            rows.append(row)
    return as_text(pd.DataFrame(rows))


def baselines(results: Results) -> pd.DataFrame:
    """How much more each baseline costs than the selector of Table 8 and of Table 9."""
    rows = []
    for number, experiment, selector in ((8, "hccms-ex1", "dn3"), (9, "hccms-ex2", "model1")):
        printed = {LOOKS[name].label: f"{value:+}" for name, value in PRINTED[experiment].items()}
        rows.append({"selector": f"{LOOKS[selector].label}, in Table {number}", "work unit": ""} | printed)
        for suffix, paired in (
            ("", where(results[f"{experiment}-paired"], scenario="usual")),
            (", capacities", where(results["hccms-capacities-paired"], table=number)),
        ):
            for unit in UNITS:
                row = {"selector": LOOKS[selector].label + suffix, "work unit": f"{unit:g}"}
                for name in (*PRINTED[experiment], *["lookup"] * (number == 8)):
                    row[LOOKS[name].label] = _percent_over(paired, 1, method=name, against=selector, work_unit=unit)
                rows.append(row)
    return as_text(pd.DataFrame(rows).fillna(""))


def measures(results: Results) -> pd.DataFrame:
    """How much more VBS costs than DN3 in EX1, by each way of adding costs up."""
    columns = {}
    for unit in UNITS:
        paired = where(results["hccms-ex1-paired"], scenario="usual", method="vbs", against="dn3", work_unit=unit)
        typical, typical_ci = typical_percent(_one(paired, metric="mean_cost"))
        columns[f"work unit {unit:g}"] = {
            "Sum of ln(1 + U)": _percent_over(paired, 1),
            "Geometric mean of 1 + U": plus_minus(typical, typical_ci, 1, signed=True),
            "Sum of U": _percent_over(paired, 1, "plain_cost"),
            "Sum of ln(1 + U), with reading charged": _percent_over(paired, 1, "charged_cost"),
        }
    return as_text(pd.DataFrame(columns).rename_axis("measure").reset_index())


def shifted(results: Results) -> pd.DataFrame:
    """The networks against VBS on each range of nodes."""
    paired = where(results["hccms-ex1-paired"], against="vbs")
    return as_text(
        pd.DataFrame(
            {"selector": LOOKS[method].label, "work unit": unit}
            | {
                scenario_name(scenario): _percent_over(paired, 2, method=method, work_unit=unit, scenario=scenario)
                for scenario in ("usual", "nodes-30-50", "nodes-50-70")
            }
            for unit in UNITS
            for method in ("dn3", "dn1", "dn3-plain", "dn1-plain")
        )
    )


def models(results: Results) -> pd.DataFrame:
    """Each DRL selector against the frozen DN3, in EX3's four cases."""
    paired = where(results["hccms-ex3-paired"], against="dn3")
    return as_text(
        pd.DataFrame(
            {"selector": LOOKS[method].label}
            | {
                f"{place}, unit {unit:g}": _percent_over(paired, 2, method=method, scenario=scenario, work_unit=unit)
                for scenario, place in (("larger", "larger"), ("usual", "as trained"))
                for unit in UNITS
            }
            for method in (*(f"model{number}" for number in range(1, 6)), "vbs", "dn3-plain", "model5-plain")
        )
    )


PAGE_TABLES: PageTables = {
    "hccms-subsystems": subsystems,
    "hccms-baselines": baselines,
    "hccms-measures": measures,
    "hccms-shifted": shifted,
    "hccms-models": models,
}
