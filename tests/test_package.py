import inspect
import re
import subprocess
import sys
from pathlib import Path

import jaxsched

ROOT = Path(__file__).parents[1]


def listed():
    """The rows of docs/api.md, as names and members."""
    rows = re.findall(r"^\| (`.*?) \|(.*?)\|", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    return [[re.findall(r"`(\w+)`", cell) for cell in row] for row in rows]


def test_the_manual_lists_exactly_the_public_names():
    assert sorted(name for names, _ in listed() for name in names) == dir(jaxsched)


def test_every_member_that_the_manual_lists_exists():
    for names, members in listed():
        first = getattr(jaxsched, names[0])
        owner = first if inspect.isclass(first) or not members else inspect.signature(first).return_annotation
        for member in members:
            fields = {field for base in owner.__mro__ for field in inspect.get_annotations(base)}
            assert hasattr(owner, member) or member in fields, (names[0], member)


def test_importing_everything_makes_no_array_and_changes_no_setting():
    script = """
import jax, jaxsched
before = dict(jax.config.values)
[getattr(jaxsched, name) for name in dir(jaxsched)]
print(len(jax.live_arrays()), all(jax.config.values[name] == value for name, value in before.items()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "0 True\n"
