"""The flags that spread a command over several processes, and what makes those processes act as one."""

import hashlib
import inspect
import io
import os
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from jaxsched import __version__
from jaxsched.cli.flags import (
    option,
    with_flags,
)
from jaxsched.cli.output import note
from jaxsched.errors import InputError

WRITTEN = ("out", "labels")  # flags whose folders only process 0 needs
NAME_OR_PATH = ("policy", "director", "fleet", "reward")
WATCHER = """
import shutil, sys
if not sys.stdin.read():
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    sys.exit("error: a process of this run died, or never joined; start all again, with --resume if they were training")
"""


@dataclass(frozen=True)
class HostFlags:
    coordinator: Annotated[
        str | None, option("Run on several processes: where process 0 listens, or ask Slurm.", "HOST:PORT|slurm")
    ] = None
    processes: Annotated[int | None, option("With --coordinator: how many processes there are.", "N")] = None
    process_id: Annotated[int | None, option("With --coordinator: which one this is, from 0.", "I")] = None

    def __post_init__(self) -> None:
        counts = self.processes, self.process_id
        under_slurm = "SLURM_STEP_NODELIST" in os.environ
        if self.coordinator is None:
            if counts != (None, None):
                raise InputError("--processes and --process-id need --coordinator HOST:PORT")
            if under_slurm and os.environ.get("SLURM_NTASKS", "1") != "1":
                note("Each Slurm task does all of this work; to share it among them, pass --coordinator slurm.")
            return
        port = re.fullmatch(r"\S+:(\d{1,5})", self.coordinator)
        if self.coordinator != "slurm" and not (port and 0 < int(port[1]) < 2**16):
            raise InputError(f"--coordinator takes HOST:PORT or slurm, not {self.coordinator!r}")
        if not under_slurm and (None in counts or not port):
            raise InputError("outside srun, pass --coordinator HOST:PORT with both --processes and --process-id")
        if self.processes is not None and not 0 <= (self.process_id or 0) < self.processes:
            raise InputError(f"--process-id counts from 0 and must be below --processes, which is {self.processes}")


def _require_free(address: str) -> None:
    """Refuse early, since JAX crashes on an address that it cannot listen on."""
    host, _, port = address.rpartition(":")
    try:
        family, *_, found = socket.getaddrinfo(host.strip("[]"), port)[0]
        socket.create_server(found, family=family).close()
    except OSError as error:
        raise InputError(f"process 0 cannot listen on {address} ({error}); change --coordinator") from error


def _fingerprint(value: Any) -> str:
    """A flag's value; for a file or folder, its content, since hosts may keep it in different places."""
    from jaxsched.api.policies import POLICIES

    if isinstance(value, list):
        return ", ".join(map(_fingerprint, value))
    text = str(value)
    file, _, name = text.rpartition(":")
    path, name = (Path(file), name) if file.endswith(".py") else (Path(text), "")
    if value is None or not text or text in POLICIES or not os.path.exists(path):
        return text
    digest = hashlib.sha256(name.encode())
    for each in sorted(path.iterdir()) if path.is_dir() else [path]:
        if each.is_file():
            with each.open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
    return f"content {digest.hexdigest()[:12]}"


def _require_agreement(command: str, values: dict[str, Any]) -> None:
    from jaxsched.runtime import hosts

    own = {"the command": command, "jaxsched": __version__, "jax": version("jax")}
    for name, value in values.items():
        flag = "the trace" if name == "trace" else "--" + name.replace("_", "-")
        if name in WRITTEN:
            own[flag] = "given" if value else "not given"
        else:
            own[flag] = _fingerprint(value) if isinstance(value, Path) or name in NAME_OR_PATH else str(value)
    first, *others = hosts.exchange(own)
    for index, other in enumerate(others, 1):
        for name in own:
            if first.get(name) != other.get(name):
                raise InputError(
                    f"processes 0 and {index} differ in {name} ({first.get(name)} and {other.get(name)}); "
                    "give every process the same flags, files and versions"
                )


def _mirror(folder: Path, scratch: Path) -> Path:
    """The folder to use: `folder` on process 0, and elsewhere a copy of its runs, so that all resume alike."""
    from jaxsched.runtime import hosts
    from jaxsched.runtime.runs import SETTINGS, state_files

    runs = [run for run in (folder, folder / "labels") if hosts.leads() and (run / SETTINGS).is_file()]
    files = [file for run in runs for file in (run / SETTINGS, *state_files(run))]
    for name in hosts.exchange([file.relative_to(folder).as_posix() for file in files])[0]:
        content = hosts.exchange((folder / name).read_bytes() if hosts.leads() else None)[0]
        if not hosts.leads():
            copy = scratch.joinpath(*Path(name).parts[-2:]).resolve()
            if not copy.is_relative_to(scratch.resolve()):
                raise InputError(f"the coordinator sent a file named {name}")
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
    return folder if hosts.leads() else scratch


@contextmanager
def _watched_scratch() -> Iterator[Path]:
    """JAX aborts a process whose peer is lost, and no handler runs. So a child process reports it and cleans up."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(
            [sys.executable, "-I", "-c", WATCHER, scratch], stdin=subprocess.PIPE, start_new_session=True
        ) as watcher,
    ):
        try:
            yield Path(scratch)
        finally:
            watcher.communicate(b"ended")


@contextmanager
def _acting_as_one(values: dict[str, Any], scratch: Path) -> Iterator[dict[str, Any]]:
    """The flags' values for this process. All but process 0 are silent, and write only to `scratch`."""
    from jaxsched.runtime import hosts

    with ExitStack() as stack:
        if not hosts.leads():
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(redirect_stderr(io.StringIO()))
        folders = {name: _mirror(values[name], scratch / name) for name in WRITTEN if values.get(name)}
        try:
            yield values | folders
        except InputError as error:
            for name, folder in folders.items():
                error.args = (str(error).replace(str(folder), str(values[name])),)
            raise


def on_hosts(command: Callable[..., None]) -> Callable[..., None]:
    """Offer the fields of `HostFlags` as flags. Without them the command runs alone, and nothing listens."""
    shared = inspect.signature(HostFlags).parameters

    def run(**values: Any) -> None:
        flags = HostFlags(**{name: values.pop(name) for name in shared})
        if flags.coordinator is None:
            return command(**values)
        from jaxsched.runtime import hosts

        address = None if flags.coordinator == "slurm" else flags.coordinator
        if address:  # JAX would listen on every interface
            own_address = os.environ.setdefault("JAX_COORDINATOR_BIND_ADDRESS", address)
            if flags.process_id == 0:
                _require_free(own_address)
        with _watched_scratch() as scratch, hosts.joined(address, flags.processes, flags.process_id):
            _require_agreement(command.__name__, values)
            with _acting_as_one(values, scratch) as own:
                command(**own)

    return with_flags(run, command, [*inspect.signature(command).parameters.values(), *shared.values()])
