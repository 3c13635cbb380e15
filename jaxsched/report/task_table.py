"""What became of each task in the first stream."""

from dataclasses import replace

import numpy as np
import pandas as pd

from jaxsched.dispatch.analysis.totals import Totals
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.engine.outcome import COMPLETED, STATUS, Outcome
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.trace import Trace


def task_table(source: Workload | Trace, totals: Totals, config: RunConfig) -> pd.DataFrame:
    """The first `config.recorded_tasks` tasks, job by job. Times are seconds after the first job's arrival."""
    if isinstance(source, Workload) and source.graphs:
        jobs = min(source.jobs, config.recorded_tasks // int(source.graphs.sizes.min()) + 1)
        source = replace(source, jobs=jobs).trace(config.seed)
    assert isinstance(source, Trace) and source.graphs and source.graph is not None
    graphs, runs = source.graphs, source.graph[: config.recorded_tasks]
    task = graphs.tasks_of(runs)[: config.recorded_tasks]
    job = np.repeat(np.arange(len(runs)), graphs.sizes[runs])[: len(task)]
    outcome = Outcome(*(field[: len(task)] for field in totals.schedule or [jobs[:, 0] for jobs in totals.outcomes]))
    start = np.where(outcome.status == COMPLETED, source.arrival[job] + outcome.wait, np.nan)
    return pd.DataFrame(
        {
            "job": job,
            **({} if graphs.job_names is None else {"job_name": graphs.job_names[runs[job]]}),
            "task": task - graphs.first_task[runs[job]] if graphs.names is None else graphs.names[task],
            "arrival": source.arrival[job],
            "length": graphs.length[task],
            "width": graphs.width[task],
            "status": pd.Categorical.from_codes(outcome.status + 1, ["never ready", *STATUS]),
            "machine": outcome.machine,
            "start": start,
            "end": start + outcome.execution,
        }
    )
