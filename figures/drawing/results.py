"""Reading the summary CSV."""

from pathlib import Path
from typing import Any

import pandas as pd

from jaxsched import InputError

Results = dict[str, pd.DataFrame]  # by file name: an experiment's, or that with `-paired`


def read_csv(path: Path) -> pd.DataFrame:
    """Only an empty cell is missing, so a method may be called `null`."""
    return pd.read_csv(path, keep_default_na=False, na_values=[""])


def read_results(folder: Path) -> Results:
    results = {
        path.stem: read_csv(path) for pattern in ("airl-*", "hccms-*") for path in sorted(folder.glob(f"{pattern}.csv"))
    }
    if not results:
        raise InputError(f"{folder} has no summary CSV; name the summary folder that eval/reproduce.py wrote")
    runs = {run: name for name, table in results.items() for run in table["run"].unique()}
    if len(runs) > 1:
        first, second = list(runs.values())[:2]
        raise InputError(f"{first}.csv and {second}.csv in {folder} were made with different settings; keep them apart")
    return results


def where(table: pd.DataFrame, /, **wanted: Any) -> pd.DataFrame:
    return table[table[list(wanted)].eq(pd.Series(wanted)).all(axis=1)]
