"""Answers to batch instances as rows, tables of text and files."""

import math
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxsched.batch.evaluate import sizes_taken
from jaxsched.batch.problems.registry import find_problem
from jaxsched.batch.solve import Answer
from jaxsched.errors import InputWarning, counted, printable
from jaxsched.formats.instances import NamedInstance
from jaxsched.formats.tables import write_csv
from jaxsched.report.grids import Column, Grid
from jaxsched.runtime.files import write_text

SUMMARY = "summary"
MOST_LISTS = 10_000  # nodes that get a file each


def answer_row(named: NamedInstance, answer: Answer) -> dict[str, Any]:
    row = {
        "instance": named.name,
        "problem": named.instance.problem,
        "algorithm": answer.algorithm,
        "tasks": len(answer.assignment),
        "nodes": len(answer.loads),
        "objective": _whole_if_whole(answer.objective),
        "lower_bound": _whole_if_whole(answer.lower_bound),
        "gap": answer.gap,
        "feasible": answer.feasible,
        "total_load": _whole_if_whole(math.fsum(answer.loads.ravel())),
        "work": int(answer.work),
        "seconds": answer.seconds,
        "assignment": answer.assignment,
    }
    if answer.stranded is None or answer.stranded_share is None or answer.binding is None:
        return row
    names = [resource.name for resource in named.resources]

    def by_name(amounts: Iterable[float]) -> dict[str, float]:
        return {name: _whole_if_whole(float(amount)) for name, amount in zip(names, amounts, strict=True)}

    return row | {
        "total_load": by_name(map(math.fsum, answer.loads.T)),
        "capacity": by_name(resource.capacity for resource in named.resources),
        "binding_resource": names[answer.binding],
        "stranded": by_name(answer.stranded),
        "stranded_share": by_name(answer.stranded_share),
    }


def _whole_if_whole(value: float) -> float:
    return int(value) if value.is_integer() and value < 2**53 else value


def _gap(row: Mapping[str, Any]) -> str:
    if not row["feasible"]:
        return "infeasible"
    if math.isnan(row["gap"]):
        return "-"
    return "optimal" if row["gap"] == 0 else "<0.001%" if row["gap"] < 1e-5 else f"{row['gap']:,.3%}"


def _number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:,.10g}"


def one_line(text: str) -> str:
    return " ".join(printable(text).split())


def verdict(row: Mapping[str, Any]) -> str:
    """An answer in a few words."""
    if not row["feasible"]:
        return f"infeasible, as {row['algorithm']} overfills some of its {counted(row['nodes'], 'node')}"
    reached = f"{find_problem(row['problem']).minimizes} is {_number(row['objective'])} with {row['algorithm']}"
    if row["gap"] == 0:
        return f"{reached}, which is optimal"
    return f"{reached}, and cannot be below {_number(row['lower_bound'])}"


def answer_grid(rows: Sequence[Mapping[str, Any]]) -> Grid:
    columns = {
        "instance": lambda row: one_line(row["instance"]),
        "algorithm": lambda row: row["algorithm"] + (" (auto)" if "selected_by" in row else ""),
        "objective": lambda row: _number(row["objective"]),
        "bound": lambda row: _number(row["lower_bound"]),
        "gap": _gap,
        "work": lambda row: _number(row["work"]),
        "time (s)": lambda row: f"{row['seconds']:.3f}",
    }
    if find_problem(rows[0]["problem"]).total_breaks_ties:
        columns["total load"] = lambda row: _number(row["total_load"])
    if "cost" in rows[0]:
        columns["cost"] = lambda row: _number(row["cost"])
    texts = ("instance", "algorithm")
    return Grid("Answers", [Column(name, [*map(cell, rows)], name in texts) for name, cell in columns.items()])


def resource_grid(named: NamedInstance, row: Mapping[str, Any]) -> Grid:
    """For a row of vector packing: which resource binds, and how much of each is stranded."""
    resources, binding = named.resources, row["binding_resource"]
    amounts = {"on a node": "capacity", "requested": "total_load", "stranded": "stranded"}
    columns = [
        Column("resource", [each.name for each in resources], is_text=True),
        *(Column(name, [each.in_words(row[key][each.name], 9) for each in resources]) for name, key in amounts.items()),
        Column("stranded share", [f"{row['stranded_share'][each.name]:.1%}" for each in resources]),
    ]
    used, full = counted(row["nodes"], "node"), 1 - row["stranded_share"][binding]
    title = f"{named.name} takes {used} with {row['algorithm']}, and {binding} binds: it is {full:.1%} full."
    return Grid(one_line(title if row["feasible"] else f"{named.name} is {verdict(row)}."), columns)


def file_stems(names: Sequence[str]) -> list[str]:
    """A file name for each instance that stays inside the folder, and differs from the others in any file system."""
    stems, taken = [], {SUMMARY}
    for name in names:
        stem = base = (
            re.sub(r"[^\w.-]", "_", re.sub(r"(?i)(\.(csv|tsv|txt|vbp|gz))+$", "", name)).strip(".")[:60] or "_"
        )
        copy = 1
        while stem.casefold() in taken:
            copy += 1
            stem = f"{base}-{copy}"
        taken.add(stem.casefold())
        stems.append(stem)
    return stems


def answer_files(folder: Path, stem: str) -> list[Path]:
    """The assignment and the chart of an instance, and then the lists of names that it has there now."""
    lists = sorted((folder / f"{stem}.nodes").glob("node-*.txt"))
    return [folder / f"{stem}.assignment.csv", folder / f"{stem}.assignment.png", *lists]


def _write_lists(folder: Path, named: NamedInstance, answer: Answer) -> None:
    """For each node, a file with its tasks' names, one on a line and in the input's order."""
    if len(answer.loads) > MOST_LISTS:
        message = f"{named.name} has more than {MOST_LISTS:,} nodes, so they get no lists; the CSV file has it all"
        warnings.warn(message, InputWarning, stacklevel=2)
        return
    lists: list[list[str]] = [[] for _ in answer.loads]
    for name, node in zip(named.task_names, answer.assignment.tolist(), strict=True):
        lists[node].append("\\n".join(name.splitlines()) + "\n")
    folder.mkdir(exist_ok=True)
    for node, names in enumerate(lists):
        write_text(folder / f"node-{node}.txt", "".join(names))


def write_answer(folder: Path, stem: str, named: NamedInstance, answer: Answer) -> None:
    """Write the assignment in the input's order of tasks, and a list of names for each node."""
    sizes = sizes_taken(named.instance, named.instance.sizes, answer.assignment)
    frame = pd.DataFrame({"task": named.task_names, "node": answer.assignment})
    if named.node_names:
        frame["node_name"] = np.array(named.node_names, object)[answer.assignment]
    headings = [resource.name for resource in named.resources] or ["size"]
    for heading, column in zip(headings, sizes.reshape(len(sizes), -1).T, strict=True):
        frame[f"{heading} size" if heading in frame else heading] = column if (column % 1).any() else column.astype(int)
    write_csv(folder / f"{stem}.assignment.csv", frame)
    _write_lists(folder / f"{stem}.nodes", named, answer)


def write_summary(folder: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    flat = pd.json_normalize([{key: row[key] for key in row if key not in ("assignment", "outside")} for row in rows])
    write_csv(folder / f"{SUMMARY}.csv", flat)
