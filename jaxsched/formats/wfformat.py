"""WfFormat, in which WfCommons describes one run of a workflow."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from jaxsched.errors import InputError


def is_workflow(document: Any) -> bool:
    workflow = document.get("workflow") if isinstance(document, dict) else None
    return isinstance(workflow, dict) and bool(workflow.keys() & {"specification", "tasks", "jobs"})


def _tasks(workflow: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """By the names that parents go by. From version 1.5 on, the graph and the times are in separate lists."""
    if "specification" in workflow:
        runs = {run["id"]: run for run in workflow.get("execution", {}).get("tasks", ())}
        listed, key = [runs.get(task["id"], {}) | task for task in workflow["specification"]["tasks"]], "id"
    else:
        listed, key = workflow.get("tasks") or workflow["jobs"], "name"
    tasks = {task[key]: task for task in listed}
    if len(tasks) < len(listed):
        raise ValueError(f"two tasks have the same {key}")
    return tasks


def workflow_rows(path: Path, document: dict[str, Any]) -> list[dict[str, Any]]:
    """A row for each task, of one job. Its files are not read."""
    try:
        tasks, parents, rows = _tasks(document["workflow"]), defaultdict(list), []
        for name, task in tasks.items():
            for child in task.get("children") or ():
                parents[child].append(name)
        if unknown := parents.keys() - tasks.keys():
            raise ValueError(f"the child {min(unknown)} is no task")
        for name, task in tasks.items():
            length, cores = task.get("runtimeInSeconds", task.get("runtime")), task.get("coreCount", task.get("cores"))
            if length is None:
                raise ValueError(f"task {name} has no runtimeInSeconds")
            row = {"task": name, "length": length, "width": max(math.ceil(float(cores or 1)), 1)}
            rows.append(row | {"parents": [*dict.fromkeys([*(task.get("parents") or ()), *parents[name]])]})
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is not a whole WfFormat file: {why}") from error
    return rows
