import subprocess
import sys

import jaxsched


def test_every_public_name_resolves():
    assert all(getattr(jaxsched, name) is not None for name in dir(jaxsched))


def test_importing_everything_makes_no_array_and_changes_no_setting():
    script = """
import jax, jaxsched
before = dict(jax.config.values)
[getattr(jaxsched, name) for name in dir(jaxsched)]
print(len(jax.live_arrays()), all(jax.config.values[name] == value for name, value in before.items()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "0 True\n"
