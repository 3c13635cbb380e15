import gc
import json
import os
from dataclasses import dataclass
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from jaxsched.cli.main import main

# XLA's compiler for the CPU spends half as long with these. Later versions refuse the second.
XLA_FLAGS = "--xla_cpu_parallel_codegen_split_count=1"
XLA_FLAGS += " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))
OPTIMISE_ALL = bool(os.environ.get("OPTIMISE_ALL"))
if not OPTIMISE_ALL:
    os.environ.setdefault("XLA_FLAGS", XLA_FLAGS)
# On a GPU, each test process would otherwise take 75% of the memory, and multiply matrices in TF32.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if jax.default_backend() != "cpu":
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
    jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_numpy_rank_promotion", "raise")
# Both as in the `jaxsched` command, to make tracing and lowering quicker.
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(50_000)
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


def is_optimised(test):
    return OPTIMISE_ALL or jax.default_backend() != "cpu" or test.get_closest_marker("optimised") is not None


def pytest_collection_modifyitems(items):
    items.sort(key=is_optimised, reverse=True)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Optimising code takes longer than most tests run it. No test gets code that was compiled the other way."""
    plain = not is_optimised(item)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(plain)
    if jax.config.values["jax_disable_most_optimizations"] != plain:
        jax.config.update("jax_disable_most_optimizations", plain)
        jax.clear_caches()


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory):
    """All workers, and the commands that they start, share one new cache and leave the user's alone."""
    own = tmp_path_factory.getbasetemp()
    home = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache"
    os.environ["XDG_CACHE_HOME"] = str(home)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(home / "jaxsched"))
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)


@pytest.fixture(scope="session")
def shared():
    if "JAXSCHED_SHARED" not in os.environ:
        pytest.skip("JAXSCHED_SHARED does not name the folder of public data and reference values")
    return Path(os.environ["JAXSCHED_SHARED"])


@pytest.fixture
def small_dn3(monkeypatch):
    """The DRL selector's logic does not depend on its width, and a narrow one is quicker."""
    from jaxsched.selection import networks

    monkeypatch.setitem(networks.WIDTHS, "dn3", networks.WIDTHS["dn1"])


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
