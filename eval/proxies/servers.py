"""Starting one set-up's proxy and backends on loopback, killing a backend, and stopping them all."""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from eval.proxies import configuration
from eval.proxies.setups import OUTAGES, Setup

BACKEND = Path(__file__).with_name("backend.py")
START_SECONDS = 30


def program(name: str) -> str | None:
    """Debian installs the proxies in a folder that is not on most users' PATH."""
    return shutil.which(name) or shutil.which(name, path="/usr/sbin")


def version(proxy: str) -> str:
    said = subprocess.check_output([str(program(proxy)), "-v"], stderr=subprocess.STDOUT, text=True)
    return said.splitlines()[0].split(" - ")[0]


class Servers:
    """A running set-up, which writes `proxy.log` in `folder`. Its processes end when `stack` closes."""

    def __init__(self, setup: Setup, folder: Path, stack: ExitStack) -> None:
        self.setup, self.folder, self.stack = setup, folder, stack
        self.port, *ports = [self._reserve_port() for _ in range(1 + len(setup.slots))]
        machines = [f"{port}:{slots}" for port, slots in zip(ports, setup.slots, strict=True)]
        if setup.service.cpu_bound:
            cores = sorted(os.sched_getaffinity(0))
            if len(cores) < sum(setup.slots):
                raise SystemExit(f"{setup.name} needs {sum(setup.slots)} cores")
            # The client and the proxy stay on the backends' cores, so that they cost each size of fleet the same.
            stack.callback(os.sched_setaffinity, 0, cores)
            os.sched_setaffinity(0, cores := cores[: sum(setup.slots)])
            running = [self._backend("compute", [machine]) for machine in machines]
            for process, slots in zip(running, setup.slots, strict=True):
                os.sched_setaffinity(process.pid, [cores.pop() for _ in range(slots)])
        elif setup.killed:
            # The first machine's later lives start now and wait, so that starting Python disturbs no measurement.
            self.lives = [self._backend("sleep", machines[:1]) for _ in range(OUTAGES + 1)]
            running = [self.lives[0], self._backend("sleep", machines[1:])]
        else:
            running = [self._backend("sleep", machines)]
        for process in running:
            _listen(process)
        for port in ports:
            self._await_port(port)
        self._proxy(ports)
        self._await_port(self.port)

    def _reserve_port(self) -> int:
        """A bound socket that never listens keeps a port ours, also while its backend is dead."""
        holder = self.stack.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]

    def _await_port(self, port: int) -> None:
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    return
            time.sleep(0.01)
        raise SystemExit(f"{self.setup.name} did not start:\n{(self.folder / 'errors.log').read_text()}")

    def _start(self, command: Sequence[Any], **streams: Any) -> subprocess.Popen:
        with (self.folder / "errors.log").open("a") as errors:
            process = self.stack.enter_context(subprocess.Popen(command, cwd=self.folder, stderr=errors, **streams))
        self.stack.callback(process.kill)
        return process

    def _backend(self, kind: str, machines: Sequence[str]) -> subprocess.Popen:
        return self._start([sys.executable, "-I", "-S", BACKEND, kind, *machines], stdin=subprocess.PIPE, bufsize=0)

    def _proxy(self, backend_ports: Sequence[int]) -> None:
        proxy, file = self.setup.proxy, self.folder / "proxy.conf"
        file.write_text(getattr(configuration, proxy)(self.setup, self.port, backend_ports))
        flags = ["-db", "-f", file] if proxy == "haproxy" else ["-e", "stderr", "-p", self.folder, "-c", file]
        with (self.folder / "proxy.log").open("a") as log:
            self._start([program(proxy), *flags], stdout=log)

    def kill(self) -> None:
        """Kill the first machine, whose connections the kernel then resets."""
        self.lives.pop(0).kill()

    def restart(self) -> None:
        _listen(self.lives[0])


def _listen(backend: subprocess.Popen) -> None:
    assert backend.stdin
    backend.stdin.write(b"\n")
