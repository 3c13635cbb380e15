"""Reading the summary CSV."""

from pathlib import Path

import pandas as pd


def read_csv(path: Path) -> pd.DataFrame:
    """Only an empty cell is missing, so a method may be called `null`."""
    return pd.read_csv(path, keep_default_na=False, na_values=[""], float_precision="round_trip")
