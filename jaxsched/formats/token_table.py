"""A table of requests' token counts, with no use made of any times in it."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxsched.dispatch.workloads.tokens import TokenTable
from jaxsched.errors import InputError
from jaxsched.formats.registry import read_table
from jaxsched.formats.tables import TableOptions
from jaxsched.formats.token_columns import COUNT_ROLES, token_counts

USUAL_NAMES = (
    COUNT_ROLES,
    ("prompt_tokens", "completion_tokens"),
    ("input_length", "output_length"),
    ("ContextTokens", "GeneratedTokens"),
    ("prompt", "answer"),
)


def read_token_table(path: Path, columns: Mapping[str, str], options: TableOptions) -> tuple[TokenTable, int]:
    """The rows that have both counts, and how many others there were."""
    known = [*columns.values(), *(name for pair in USUAL_NAMES for name in pair)]
    table = read_table(path, known, options, only_known=True)
    usual = next((pair for pair in USUAL_NAMES if all(table.find(name) is not None for name in pair)), COUNT_ROLES)
    mend = ". With a rate or clients a file gives only token counts: --column {}=NAME. For a log, see --load-scale"
    names = {role: columns.get(role, name) for role, name in zip(COUNT_ROLES, usual, strict=True)}
    counts = np.array(
        [token_counts(table.column(table.index(name, mend.format(role)))) for role, name in names.items()]
    )
    if not (whole := (counts >= 0).all(axis=0)).any():
        raise InputError(f"{path} has no row with both token counts")
    inputs, outputs = np.maximum(counts[:, whole], 1)
    return TokenTable(inputs, outputs), int((~whole).sum()) + table.skipped.total()
