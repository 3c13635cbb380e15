"""ASlib scenarios (Bischl et al., 2016): a folder with a YAML description and ARFF tables."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from jaxsched.errors import InputError, needs_extra, printable
from jaxsched.formats.opening import read_text, reading, warn
from jaxsched.formats.outcomes import require_same_instances
from jaxsched.selection.examples import Examples

PENALTY = 10  # times the cutoff: the 10 of PAR10
MAX_DESCRIPTION = 5_000_000  # characters
NUMERIC = ("NUMERIC", "REAL", "INTEGER")
KEYS = ("instance_id", "repetition")
# By the name of the ARFF library's exception, whose own message fails on a row that holds a percent sign.
FAULTS = {
    "BadDataFormat": "a row does not have one value for each attribute",
    "BadNumericalValue": "a value is not a number",
    "BadNominalValue": "a value is not among those that its attribute declares",
    "BadAttributeName": "two attributes have one name",
    "BadLayout": "expected @RELATION, then @ATTRIBUTE lines, then @DATA and rows with commas",
}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _description(path: Path) -> dict[str, Any]:
    with reading(path):
        try:
            description = yaml.safe_load(read_text(path, MAX_DESCRIPTION))
        except yaml.YAMLError as error:
            raise InputError(f"{path} is not YAML: {' '.join(str(error).split())}") from error
    for key in ("performance_measures", "performance_type", "maximize"):
        if not isinstance(description, dict) or not _as_list(description.get(key)):
            raise InputError(f"{path} does not give {key}; add it")
    return dict(description)


def _table(path: Path, needed: tuple[str, ...]) -> pd.DataFrame:
    """An ARFF file. The columns that the specification names may have any case."""
    import arff

    lines = read_text(path).split("\n")
    try:
        content = arff.load(printable(line.strip().replace("\t", " ")) for line in lines)
    except arff.ArffException as error:
        cause = FAULTS.get(type(error).__name__, "a declaration or a quoted value is malformed")
        raise InputError(f"{path} is not valid ARFF at line {max(error.line, 1)}: {cause}") from error
    except (ValueError, IndexError) as error:
        raise InputError(f"{path} is not valid ARFF: {error}") from error
    spelling = {name.lower(): name for name in (*KEYS, *needed)}
    names = [spelling.get(name.lower(), name) for name, _ in content["attributes"]]
    if absent := [name for name in (*KEYS, *needed) if name not in names]:
        raise InputError(f"{path} has no attribute {absent[0]!r}; add it")
    if not content["data"]:
        raise InputError(f"{path} has no rows under @DATA")
    frame = pd.DataFrame(content["data"], columns=names)
    numeric = [name for name, (_, kind) in zip(names, content["attributes"], strict=True) if kind in NUMERIC]
    frame = frame.astype(dict.fromkeys(numeric, float))
    identity = [*KEYS, *(name for name in needed if name == "algorithm")]
    if (unnamed := frame[identity].isna().any(axis=1)).any():
        raise InputError(f"{path}: data row {unnamed.argmax() + 1} lacks its {' or '.join(identity)}; fill it in")
    frame["instance_id"] = [f"{name:.0f}" if isinstance(name, float) else name.strip() for name in frame["instance_id"]]
    if (repeated := frame.duplicated(identity)).any():
        row = ", ".join(map(str, frame[identity][repeated].iloc[0]))
        raise InputError(f"{path} has two rows for {row}; delete one, or number the repetitions")
    return frame


def _costs(folder: Path, description: dict[str, Any]) -> tuple[pd.DataFrame, str]:
    """Instances by algorithms for the first performance measure, averaged over repetitions, and its name."""
    path, measure = folder / "algorithm_runs.arff", str(_as_list(description["performance_measures"])[0])
    runs = _table(path, ("algorithm", measure, "runstatus"))
    if not pd.api.types.is_numeric_dtype(runs[measure]):
        raise InputError(f"{path}: the attribute {measure} must be NUMERIC")
    values, solved = runs[measure], runs["runstatus"].astype(str).str.strip().str.lower() == "ok"
    timed = _as_list(description["performance_type"])[0] == "runtime"
    if (bad := solved & (~np.isfinite(values) | (timed & (values < 0)))).any():
        run = runs[bad].iloc[0]
        raise InputError(f"{path}: {run['algorithm']} on {run['instance_id']} is ok with {measure} {run[measure]}")
    if timed:
        cutoff = pd.to_numeric(str(description.get("algorithm_cutoff_time")), errors="coerce")
        if not 0 < cutoff < np.inf:
            raise InputError(f"{folder / 'description.txt'} needs a positive algorithm_cutoff_time for PAR10")
        values, measure = values.where(solved, PENALTY * cutoff), "PAR10"
    else:
        if str(_as_list(description["maximize"])[0]).lower() == "true":
            values, measure = -values, f"minus {measure}"
        if (failed := ~np.isfinite(values)).any():
            warn(path, f"{failed.sum():,} failed runs have no value, and count as the worst value in the file")
            values = values.mask(failed, values[~failed].max())
    costs = values.groupby([runs["instance_id"], runs["algorithm"].astype(str).str.strip()]).mean().unstack()
    if costs.isna().any(axis=None):
        row, column = np.argwhere(costs.isna())[0]
        raise InputError(f"{path} has no run of {costs.columns[column]} on {costs.index[row]}; add it")
    return costs, measure


def _default_features(path: Path, description: dict[str, Any]) -> list[str] | None:
    """Those of the default steps, which are what published results use; None if the scenario names no default."""
    steps, provided = description.get("feature_steps"), []
    steps = {str(name): step for name, step in steps.items()} if isinstance(steps, dict) else {}
    of_algorithms = description.get("algorithm_feature_steps")
    for step in map(str, _as_list(description.get("default_steps"))):
        if isinstance(of_algorithms, dict) and step in of_algorithms and step not in steps:
            continue  # It describes the algorithms, so it is the same for every instance.
        if not isinstance(steps.get(step), dict):
            raise InputError(f"{path}: the default step {step!r} is not among feature_steps")
        provided += [str(name) for name in _as_list(steps[step].get("provides"))]
    return list(dict.fromkeys(provided)) or None


def _features(folder: Path, description: dict[str, Any]) -> pd.DataFrame:
    path = folder / "feature_values.arff"
    wanted = _default_features(folder / "description.txt", description)
    frame = _table(path, ()).drop(columns="repetition").set_index("instance_id")
    if absent := [name for name in wanted or () if name not in frame]:
        raise InputError(f"{path} has no attribute {absent[0]!r}, which description.txt promises")
    frame = frame[wanted or frame.columns].replace([np.inf, -np.inf], np.nan)
    return pd.get_dummies(frame, prefix_sep="=", dtype=float).groupby(level=0).mean()


def read_aslib(folder: str | Path) -> Examples:
    """A scenario's default features, its costs without feature costs, and the first repetition of its folds."""
    folder = Path(folder)
    with needs_extra("aslib"):
        import arff  # noqa: F401
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder; name the scenario's folder, which holds description.txt")
    for name in ("description.txt", "algorithm_runs.arff", "feature_values.arff"):
        if not (folder / name).is_file():
            raise InputError(f"{folder} has no {name}, which every ASlib scenario needs")
    description = _description(folder / "description.txt")
    (costs, measure), features = _costs(folder, description), _features(folder, description)
    require_same_instances(folder / "feature_values.arff", features.index, folder / "algorithm_runs.arff", costs.index)
    folds = None
    if (path := folder / "cv.arff").exists():
        splits = _table(path, ("fold",))
        fold = splits[splits["repetition"] == splits["repetition"].min()].set_index("instance_id")["fold"]
        require_same_instances(path, fold.index, folder / "algorithm_runs.arff", costs.index)
        if fold.isna().any():
            raise InputError(f"{path} gives {fold.isna().idxmax()} no fold; fill it in")
        folds = fold[costs.index].to_numpy()
    else:
        warn(folder, "there is no cv.arff, so the folds are ten random ones")
    instances = np.array(costs.index, str)
    return Examples.of(features.loc[costs.index], costs, list(features), list(costs), instances, folds, measure)
