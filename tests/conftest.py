import json
import os
from dataclasses import dataclass
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from jaxsched.cli.main import main

jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory):
    """Commands, in this process and in those it starts, leave the user's cache alone."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared():
    if "JAXSCHED_SHARED" not in os.environ:
        pytest.skip("JAXSCHED_SHARED does not name the folder of public data and reference values")
    return Path(os.environ["JAXSCHED_SHARED"])


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def results(self):
        assert self.code == 0, self.err
        return json.loads(self.out)["results"]

    @property
    def refusal(self):
        assert self.code == 2, self.out + self.err
        return self.err.strip().splitlines()[-1]


@pytest.fixture
def cli(capsys):
    """Run a command in this process: `cli("compare", "--json").results`, `cli("compare", "nothing.csv").refusal`."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Ran(stop.value.code or 0, *capsys.readouterr())

    return run
