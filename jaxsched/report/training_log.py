"""The log of a dispatch run, as a table and for TensorBoard."""

import math
import re
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pandas as pd

from jaxsched.errors import needs_extra
from jaxsched.formats.tables import write_csv
from jaxsched.runtime.files import discard, replacing

LOG, TENSORBOARD, EVENTS = "log.csv", "tensorboard", "events.out.tfevents.jaxsched"
WRITING_SHARE = 0.02  # of a run's time, at most, goes to rewriting the log

Rows = list[dict[str, Any]]


def _tensorboard() -> SimpleNamespace:
    with needs_extra("tensorboard"):
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import RecordWriter
        from tensorboardX.summary import scalar
    return SimpleNamespace(Event=Event, RecordWriter=RecordWriter, scalar=scalar)


class LogWriter:
    """Rewrites a run's log as it grows. Each file is replaced whole, so a killed run leaves none cut short."""

    def __init__(self, folder: Path, tensorboard: bool) -> None:
        self.folder, self.next_write = folder, 0.0
        self.tensorboard = _tensorboard() if tensorboard else None

    def remove_earlier(self) -> None:
        """Remove the log of a run that this one replaces."""
        for path in (self.folder / LOG, *self.folder.glob(f"{TENSORBOARD}/*/{EVENTS}")):
            discard(path)

    def write_if_due(self, rows: Rows) -> None:
        if (began := time.monotonic()) >= self.next_write:
            self.write(rows)
            self.next_write = began + (time.monotonic() - began) / WRITING_SHARE

    def write(self, rows: Rows) -> None:
        write_csv(self.folder / LOG, pd.DataFrame(rows))
        if self.tensorboard:
            members = defaultdict(list)
            for row in rows:
                grid = [f"{key.removeprefix('grid_')}={value}" for key, value in row.items() if key.startswith("grid_")]
                name = " ".join([*grid, f"seed={row['seed']}"])
                members[re.sub(r"[^\w=.+ -]", "_", name)].append(row)
            for name, own in members.items():
                self._write_events(self.tensorboard, self.folder / TENSORBOARD / name / EVENTS, own)

    def _write_events(self, library: SimpleNamespace, path: Path, rows: Rows) -> None:
        """Events have no wall time, so a rewritten file starts with the bytes that TensorBoard has already read."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            records = library.RecordWriter(str(scratch))
            for row in rows:
                for name, value in row.items():
                    if name not in ("policy", "seed", "step") and not name.startswith("grid_") and math.isfinite(value):
                        event = library.Event(step=row["step"], summary=library.scalar(name, value))
                        records.write(event.SerializeToString())
            records.close()
