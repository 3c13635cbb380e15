"""The output folder: its settings, and the finished parts that let a killed run go on."""

import hashlib
import json
import os
import platform
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

import jaxsched
from eval.measuring import peak_gigabytes
from eval.papers.methods import Method, digest_of
from eval.papers.sizes import Size
from figures.drawing.results import read_csv

SETTINGS = "settings.json"
PARTIAL = ".partial"
USAGE = ["cpu_seconds", "peak_gb"]


def write(path: Path, text: str) -> None:
    """The file appears only once it is whole, even if two processes write it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{path.name}.{os.getpid()}{PARTIAL}")
    scratch.write_text(text, encoding="utf-8", newline="")
    scratch.replace(path)


@dataclass(frozen=True, eq=False)
class Run:
    folder: Path
    size: Size
    policies: Sequence[Method] = ()
    learners: Sequence[Method] = ()
    algorithms: Sequence[Method] = ()
    selectors: Sequence[Method] = ()

    @cached_property
    def settings(self) -> dict[str, Any]:
        """All that a part depends on besides its name. Added algorithms join the pool, and so change every selector."""
        package, root = Path(jaxsched.__file__).parent, Path(__file__).parents[2]
        measuring = set(root.glob("eval/papers/*.py")) - {root / "eval/papers/summary.py"}
        sizes = asdict(self.size)
        settings = {"size": sizes.pop("name"), **sizes}
        settings["added_algorithms"] = [f"{each.name} {each.digest}" for each in self.algorithms]
        settings["python"] = platform.python_version()
        settings["jaxsched"] = jaxsched.__version__
        settings |= {name: version(name) for name in ("jax", "jaxlib", "flax", "optax", "numpy")}
        settings["jaxsched_code"] = digest_of([*package.rglob("*.py"), *package.rglob("*.safetensors")])
        recipes = root / "train/papers.py", root / "train/lookup_selector.py"
        settings["experiment_code"] = digest_of([*measuring, *recipes])
        return dict(json.loads(json.dumps(settings)))

    @property
    def stamp(self) -> dict[str, str]:
        """Columns for every row that is written. `run` stands for all the settings."""
        digest = hashlib.sha256(json.dumps(self.settings).encode()).hexdigest()[:6]
        return {name: self.settings[name] for name in ("size", "jaxsched", "jax")} | {"run": f"r{digest}"}

    def open(self) -> None:
        """Start the folder, or check that it was started with the same settings."""
        path = self.folder / SETTINGS
        if not path.exists():
            if any(each.suffix != PARTIAL for each in self.folder.glob("*")) and not path.exists():
                raise jaxsched.InputError(f"{self.folder} holds other files and no {SETTINGS}; name another --out")
            return write(path, json.dumps(self.settings, indent=2) + "\n")
        try:
            stored = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise jaxsched.InputError(f"{path} is damaged ({error}); name another --out") from error
        for name, value in self.settings.items():
            if stored.get(name) != value:
                raise jaxsched.InputError(
                    f"{self.folder} holds results made with {name} = {stored.get(name)}, not {value}; "
                    "name another --out"
                )

    def part(self, name: str, method: Method, measure: Callable[[], pd.DataFrame]) -> pd.DataFrame:
        """One method's samples in one setting: measured once, and from then on read."""
        name = "/".join([name, "@".join(filter(None, (method.name, method.digest)))])
        path = self.folder / "parts" / f"{name}.csv"
        if not path.exists():
            print(name, file=sys.stderr, flush=True)
            began, samples = time.process_time(), measure()
            usage = {"cpu_seconds": time.process_time() - began, "peak_gb": peak_gigabytes()}
            write(path, samples.assign(**usage).to_csv(index=False))
        return read_csv(path).drop(columns=USAGE)

    def usage(self) -> pd.DataFrame:
        """What each finished part took, with any compiling, labelling or training that it was the first to need."""
        paths = sorted((self.folder / "parts").rglob("*.csv"))
        names = [path.relative_to(self.folder / "parts").as_posix().removesuffix(".csv") for path in paths]
        return pd.DataFrame([read_csv(path).loc[0, USAGE] for path in paths], pd.Index(names, name="part"), dtype=float)


# An experiment yields rows of settings, `method`, `metric`, `margin`, `index` and `value`.
Experiment = Callable[[Run], Iterator[pd.DataFrame]]


def margin(method: str, name: str, index: Any, metrics: dict[str, Any]) -> pd.DataFrame:
    """Samples: for each `seed` its mean over the workloads, or for each `workload` its mean over the seeds."""
    table = pd.DataFrame({"method": method, "margin": name, "index": index, **metrics})
    return table.melt(["method", "margin", "index"], var_name="metric")
