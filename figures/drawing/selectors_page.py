"""The tables of docs/selectors.md, from the CSV files that eval/quality/selection.py writes."""

from pathlib import Path

import pandas as pd

from figures.drawing.results import read_csv, where
from figures.drawing.tables import as_text, plus_minus

RESULTS = Path(__file__).parents[2] / "eval/results"
RIVALS = {"dn3-seeds": "DN3", "forest": "Random forest", "lookup": "Lookup table", "vbs": "VBS"}
SETS = {"makespan": "Identical machines", "unrelated-makespan": "Braun", "bin-packing": "Falkenauer"}


def supervised() -> pd.DataFrame:
    rows: dict[str, dict[str, str]] = {name: {"selector": label} for name, label in RIVALS.items()}
    for _, row in read_csv(RESULTS / "selector-supervised.csv").iterrows():
        behind = plus_minus(100 * row["behind_dn3"], 100 * row["behind_dn3_ci"], 1, signed=True).removeprefix("+")
        cell = f"{row['gap_closed']:.1%}" + ("" if row["selector"] == "dn3-seeds" else f" ({behind} behind)")
        rows[row["selector"]][f"gap closed, work unit {row['work_unit']:g}"] = cell.replace("-0.0%", "0.0%")
    return as_text(pd.DataFrame(rows.values()))


def aslib() -> pd.DataFrame:
    rows = []
    for scenario, own in read_csv(RESULTS / "selector-aslib.csv").groupby("scenario", sort=False):
        cost, gap = (own.set_index("selector")[name] for name in ("mean_cost", "gap_closed"))
        row = {"scenario": scenario, "single best": f"{cost['single-best']:,.1f}", "oracle": f"{cost['oracle']:,.1f}"}
        row |= {"DN3": f"{cost['dn3']:,.1f}", "gap closed": f"{gap['dn3']:.1%}"}
        rows.append(row | {"by the published forest": f"{gap['published-forest']:.1%}"})
    return as_text(pd.DataFrame(rows))


def auto() -> pd.DataFrame:
    rows: dict[str, dict[str, str]] = {name: {"instances": label} for name, label in SETS.items()}
    table = where(read_csv(RESULTS / "selector-auto.csv"), measure="ln(1 + U)")
    for _, row in table[table["set"].isin(list(SETS))].iterrows():
        own, fixed = (100 * (row[name] / row["oracle"] - 1) for name in ("auto", "best_fixed"))
        rows[row["set"]][f"work unit {row['work_unit']:f}".rstrip("0").rstrip(".")] = (
            f"{own:.2f} (`{row['best_fixed_name']}` {fixed:.2f})"
        )
    return as_text(pd.DataFrame(rows.values()))


TABLES = {"selectors-supervised": supervised, "selectors-aslib": aslib, "selectors-auto": auto}
