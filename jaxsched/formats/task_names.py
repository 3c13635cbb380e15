"""A list of the tasks to place, such as a test suite's, whose sizes come from a record of an earlier run."""

import re
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import pandas as pd

from jaxsched.errors import InputError, counted
from jaxsched.formats.instances import NamedInstance
from jaxsched.formats.opening import read_text

# The last line of `pytest --collect-only`, as in "12/15 tests collected (3 deselected) in 0.04s".
PYTEST_SUMMARY = re.compile(r"(=+ )?(no|\d+(/\d+)?) tests? collected\b.*")


def read_names(path: Path) -> list[str]:
    """The names in a file that has one on each line, or that holds the output of `pytest --collect-only -q`."""
    lines = [line.strip() for line in read_text(path).strip().split("\n")]
    if PYTEST_SUMMARY.fullmatch(summary := lines[-1]):
        if "error" in summary:
            raise InputError(f"{path} lacks some tests, since pytest says {summary!r}; mend that and collect again")
        lines = list(takewhile(bool, lines[:-1]))  # warnings follow a blank line
        if not all("::" in line for line in lines):
            raise InputError(f"{path} does not list tests by their ids; collect them with exactly one -q")
    if not (names := list(dict.fromkeys(filter(None, lines)))):
        raise InputError(f"{path} names no task")
    return names


def with_names(named: NamedInstance, path: Path, nodes: int | None) -> NamedInstance:
    """The instance for the tasks that a file lists, in its order. A task that has no record gets the mean size."""
    names, old = read_names(path), named.instance
    recorded = pd.DataFrame(old.sizes).groupby(pd.Index(named.task_names)).sum().reindex(names)
    if (missing := int(recorded[0].isna().sum())) == len(names):
        raise InputError(f"no name in {path} is in {named.file}: compare {names[0]!r} with {named.task_names[0]!r}")
    mean = recorded.mean().map(lambda size: float(f"{size:.4g}"))  # a short decimal keeps the sums exact
    sizes = recorded.fillna(mean).to_numpy().reshape(len(names), *old.sizes.shape[1:])
    gone = len({*named.task_names} - {*names})
    description = (
        f"{path.name} lists {counted(len(names), 'task')}, with the mean size for the {missing:,} that "
        f"{named.file} lacks, and leaves out {gone:,} of that file's."
    )
    return replace(
        named, instance=old.with_sizes(sizes, nodes), task_names=names, written=None, description=description
    )
