"""A user's own outcomes as two tables: features and costs, with a row for each instance."""

import re
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd

from jaxsched.dispatch.model.fleet import type_key
from jaxsched.errors import InputError, counted, printable
from jaxsched.formats.cells import Column, matches
from jaxsched.formats.opening import warn
from jaxsched.formats.registry import read_table
from jaxsched.formats.tables import LIKE_A_VALUE, Table, comma_list, name_key, skipped_in_words
from jaxsched.formats.times import durations, has_units
from jaxsched.selection.examples import Examples

INSTANCE_COLUMNS = ("instance", "instance_id", "instance_name", "id", "name")
MAX_COLUMNS = 5_000
MAX_CATEGORIES = 50  # of a feature that is text
FILL_IN = "fill in a penalty for a timeout or a crash, or n/a if the algorithm does not apply"
LIKE_A_SCORE = r"(?i)accuracy|score|reward|throughput|(?<![a-z])(acc|auc|f1|r2)(?![a-z])"


def require_same_instances(first: Path, mine: Collection[str], second: Path, theirs: Collection[str]) -> None:
    for here, there, extra in ((first, second, set(mine) - set(theirs)), (second, first, set(theirs) - set(mine))):
        if extra:
            more = f" and {len(extra) - 1:,} more" if len(extra) > 1 else ""
            raise InputError(f"{here} has instance {min(extra)!r}{more}, which {there} lacks; both need the same ones")


def _read(path: Path) -> Table:
    table = read_table(path, (*INSTANCE_COLUMNS, "algorithm", "fold"))
    if not len(table):
        raise InputError(f"{path} has a header and no rows")
    if len(table.names) > MAX_COLUMNS:
        raise InputError(f"{path} has {len(table.names):,} columns, and the limit is {MAX_COLUMNS:,}")
    if table.skipped:
        warn(path, skipped_in_words(table.skipped))
    if table.names[0].lower() not in ("", *INSTANCE_COLUMNS) and all(map(LIKE_A_VALUE.fullmatch, table.names[1:])):
        raise InputError(f"{path} starts with numbers; add a header, or call its first column instance")
    return table


def _usual_key(table: Table) -> int:
    return next((index for index in map(table.find, INSTANCE_COLUMNS) if index is not None), 0)


def _shared_names(features: Table, costs: Table) -> str | None:
    """A text column with the same instance names in both tables, for when the usual key is only a row number."""
    if any(_is_text(table.column(_usual_key(table))) for table in (features, costs)):
        return None
    for name in filter(None, features.names):
        if name in costs.names and _is_text(features.column(name)):
            mine, theirs = features.column(name).text(), costs.column(name).text()
            if mine.is_unique and set(mine) == set(theirs):
                return name
    return None


def _columns(table: Table, names: str | None) -> tuple[int, list[int]]:
    """The column of instance names, which is called `names` if that is given, and the other named columns."""
    path, usual = table.path, _usual_key(table)
    key = table.index(names) if names else usual
    if (blank := (table.column(key).text() == "").to_numpy(bool)).any():
        raise table.column(key).fault(blank, "is empty; every row needs the name of its instance")
    # An unnamed first column beside the names is the row index that pandas and R write.
    others = [i for i, name in enumerate(table.names) if i not in (key, usual) and (name or i) and name != "Unnamed: 0"]
    for i in others:
        if not table.names[i]:
            raise InputError(f"{path}: column {i + 1} has values and no name; name it or delete it")
        if table.names.count(table.names[i]) > 1:
            raise InputError(f"{path}: two columns are called {table.names[i]!r}; rename one")
    return key, others


def _is_text(column: Column) -> bool:
    """Whether most cells are text. A numeric column with a few words in it is refused later."""
    text = column.text()[~column.missing()]
    return bool(
        len(text)
        and not has_units(column)
        and matches(text, r"(?i)[-+\x{2212}]?([\d.,][^a-df-z]*|inf|infinity)").mean() < 0.5
    )


def _categories(column: Column) -> dict[str, np.ndarray]:
    """A feature of 0 or 1 for each word, in any case. Words that never repeat, such as paths, are left out."""
    missing = column.missing()
    codes, spellings = pd.factorize(column.text()[~missing])
    keys = np.array([type_key(word) for word in spellings])[codes]
    words = np.unique(keys)
    if len(words) > MAX_CATEGORIES or len(words) == len(keys) > 2:
        warn(column.path, f"{column.name} is left out: its {len(words):,} different words are too many to learn from")
        return {}
    values = np.full((len(words), len(missing)), np.nan)
    values[:, ~missing] = words[:, None] == keys
    return {printable(f"{column.name}={word}"): row for word, row in zip(words, values, strict=True)}


def _numbers(column: Column) -> np.ndarray:
    return durations(column) if has_units(column) else column.numbers()


def _costs(column: Column) -> np.ndarray:
    if (blank := column.missing() & ~column.among(["n/a", "-"])).any():
        raise column.fault(blank, f"is missing; {FILL_IN}")
    return _numbers(column)


def _without_text(table: Table, columns: list[int]) -> list[int]:
    """The columns that may hold costs. One with both words and numbers stays, to be refused."""
    words = [i for i in columns if i != table.find("fold") and _is_text(table.column(i))]
    words = [i for i in words if not matches(table.column(i).text(), r"[-+.,\d]*\d").any()]
    if words:
        warn(table.path, f"text is no cost, so these columns are left out: {comma_list(table.names[i] for i in words)}")
    return [i for i in columns if i not in words]


def _wide(table: Table, key: int, columns: list[int], *, categories: bool) -> tuple[pd.DataFrame, pd.Series | None]:
    """The numbers by instance, and the `fold` column if there is one. `categories` allows columns of text."""
    names = table.column(key).text()
    if (repeated := names.duplicated().to_numpy()).any():
        mend = "give each instance one row" + ", or have a column called algorithm" * (not categories)
        raise table.column(key).fault(repeated, f"is on an earlier row too; {mend}")
    index, fold = pd.Index(names.tolist()), table.find("fold")
    numbers: dict[str, np.ndarray] = {}
    for column in (table.column(i) for i in columns if i != fold):
        if categories and _is_text(column):
            numbers |= _categories(column)
        else:
            numbers[column.name] = _numbers(column) if categories else _costs(column)
    frame = pd.DataFrame(numbers, index=index)
    if fold is None:
        return frame, None
    if (missing := table.column(fold).missing()).any():
        raise table.column(fold).fault(missing, "is no fold; give every instance one, or delete the column")
    return frame, pd.Series(table.column(fold).text().tolist(), index)


def _long(table: Table, key: int, columns: list[int], algorithm: int) -> pd.DataFrame:
    """Costs from a row for each run. Repeated runs are averaged."""
    values = [i for i in columns if i != algorithm and name_key(table.names[i]) != "repetition"]
    values = _without_text(table, values)
    if len(values) != 1:
        found = ", ".join(table.names[i] for i in values) or "none"
        raise InputError(f"{table.path} has a row for each run, so it needs one column of costs; it has {found}")
    if (missing := table.column(algorithm).missing()).any():
        raise table.column(algorithm).fault(missing, "is missing; fill it in")
    keys = [table.column(i).text().to_numpy(object) for i in (key, algorithm)]
    grouped = pd.Series(_costs(table.column(values[0]))).groupby(keys)
    if len(absent := np.argwhere((runs := grouped.size().unstack()).isna())):
        row, column = absent[0]
        raise InputError(f"{table.path} has no run of {runs.columns[column]} on {runs.index[row]}; {FILL_IN}")
    runs = grouped.mean().unstack()
    return runs.rename(columns=printable).rename_axis(columns=table.names[values[0]])


def read_outcomes(features_path: str | Path, costs_path: str | Path, maximize: bool = False) -> Examples:
    """Join the two tables on their instance names. The order of rows and columns does not matter.

    With `maximize` the second table holds scores, and a cost is minus the score.
    """
    features_path, costs_path = Path(features_path), Path(costs_path)
    described, table = _read(features_path), _read(costs_path)
    names = _shared_names(described, table)
    features, folds = _wide(described, *_columns(described, names), categories=True)
    key, columns = _columns(table, names)
    if (algorithm := table.find("algorithm")) is not None:
        costs = _long(table, key, columns, algorithm)
    else:
        costs, more_folds = _wide(table, key, _without_text(table, columns), categories=False)
        if folds is not None and more_folds is not None and folds.to_dict() != more_folds.to_dict():
            raise InputError(f"{features_path} and {costs_path} have different folds; keep one `fold` column")
        folds = more_folds if folds is None else folds
    require_same_instances(features_path, features.index, costs_path, costs.index)
    if not features.shape[1]:
        raise InputError(f"{features_path} has no feature; it needs a column of instance names, then one for each")
    if costs.shape[1] < 2:
        raise InputError(f"{costs_path} needs a column of instance names, then costs for at least two algorithms")
    if both := sorted(set(features) & set(costs)):
        raise InputError(f"{both[0]!r} is a column of {features_path} and of {costs_path}; a cost cannot be a feature")
    features, costs = (frame.sort_index().sort_index(axis=1) for frame in (features, costs))
    if (empty := costs.isna().all(axis=1)).any():
        raise InputError(f"{costs_path}: instance {empty.idxmax()!r} has no cost at all; add one or drop the instance")
    if not maximize and re.search(LIKE_A_SCORE, f"{costs_path.name} {costs.columns.name} {list(costs)}"):
        mend = "pass --maximize if higher is better, or else give the file and its columns the names of costs"
        raise InputError(f"{costs_path} seems to hold scores; {mend}")
    costs, measure = (-costs, "minus score") if maximize else (costs, "cost")
    instances = np.array(costs.index, str)
    fold = None if folds is None else np.array(folds[costs.index], str)
    return Examples.of(features, costs, list(features), list(costs), instances, fold, measure)


def describe_examples(examples: Examples, source: str | Path, costs: str | Path | None = None) -> str:
    """What was read from an ASlib scenario or from two tables, in a few sentences."""
    files = " and ".join(Path(path).resolve().name for path in (source, costs) if path)
    features, algorithms = examples.feature_names, examples.algorithms
    shown = [comma_list([*names[:8], "..."] if len(names) > 8 else names) for names in (features, algorithms)]
    return printable(
        f"Read {counted(len(examples), 'instance')} from {files}, with {counted(len(features), 'feature')} "
        f"({shown[0]}) and {counted(len(algorithms), 'algorithm')} ({shown[1]}). "
        f"The mean {examples.measure} is {np.nanmean(examples.costs):,.6g}, and lower is better."
    )
