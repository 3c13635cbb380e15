"""What `--out` writes: CSV tables, settings and versions, pictures, and the page."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from jaxsched.formats.fleets import write_fleet
from jaxsched.formats.tables import write_csv
from jaxsched.report import page, plots
from jaxsched.report.answers import sizing_answer
from jaxsched.report.frame import save_figure, save_page
from jaxsched.report.results import ComparisonData, Result, Row, SizingData, SweepData
from jaxsched.runtime.files import one_result, versions, write_json

SIZED_FLEET = "sized-fleet.toml"


def _save_tables(folder: Path, result: Result, tables: dict[str, pd.DataFrame]) -> None:
    for name, table in tables.items():
        write_csv(folder / f"{name}.csv", table)
    write_json(folder / "settings.json", result.settings | {"versions": versions(), "notes": result.all_notes()})


def save_comparison(comparison: ComparisonData, folder: str | Path, overwrite: bool) -> None:
    """Write a comparison's files. The tables come first, so that a failure in drawing loses no result."""
    with one_result(folder, overwrite) as path:
        _save_tables(path, comparison, {name: comparison.table(name) for name in comparison.tables})
        save_page(path, page.of_comparison(comparison))


def _sizing_table(rows: Sequence[Row]) -> pd.DataFrame:
    """Rows of a sizing, with a column for each SLO in place of the nested figures."""
    flat = [row | (row.get("slo_values") or {}) for row in rows]
    flat = [row | {key: row[key]["slo_value"] for key in ("one_below", "one_above") if row.get(key)} for row in flat]
    return pd.DataFrame(flat, columns=None if flat else ["policy", "machines"]).drop(
        columns=["slo_values", "autoscaled"], errors="ignore"
    )


def save_sizing(sizing: SizingData, folder: str | Path, overwrite: bool) -> None:
    """Write a sizing's files. The answer comes first, because the rest takes more simulation."""
    with one_result(folder, overwrite) as path:
        answers = {"sizing": sizing.rows, "autoscaling": sizing.cheapest_first()}
        answer_tables = {name: _sizing_table(rows) for name, rows in answers.items() if rows}
        _save_tables(path, sizing, answer_tables)
        if (chosen := sizing.chosen())["machines"]:
            write_fleet(sizing._fleet_of(chosen), path / SIZED_FLEET, comment=sizing_answer(sizing)[0])
        tried = {name: _sizing_table(rows) for name, rows in sizing._tried(page.sizing_policies(sizing)).items()}
        comparison = sizing._comparison_on(chosen)
        tables = tried | {name: comparison.table(name) for name in comparison.tables}
        _save_tables(path, sizing, tables)
        save_page(path, page.of_sizing(sizing, tried, comparison))


def save_sweep(sweep: SweepData, folder: str | Path, overwrite: bool) -> None:
    with one_result(folder, overwrite) as path:
        _save_tables(path, sweep, {"sweep": sweep.table()})
        save_page(path, page.of_sweep(sweep))


def save_curves(curves: list[dict[str, Any]], folder: Path) -> None:
    write_csv(folder / "curves.csv", pd.DataFrame(curves))
    save_figure(folder / "curves.png", plots.learning_curves(pd.DataFrame(curves)))
