"""Replay requests through real HAProxy and nginx, and keep the logs for `eval.proxies.predict`.

It takes under 8 minutes, and needs Linux, both proxies and two idle cores. Set-ups that have their logs are skipped.
"""

import argparse
import asyncio
import gc
import json
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from eval.proxies.client import Answer, replay
from eval.proxies.servers import Servers, program, version
from eval.proxies.setups import SETUPS, Setup, outages, requests

LOGS = Path("results/proxies")
STAGGER = 0.0371  # seconds between the starts of set-ups that run side by side, so that their requests do not coincide
SETTLE = 0.2  # seconds that the servers get before the first request, and after the last to write its line


async def _replay_all(running: Sequence[Servers], seconds: float, seed: int) -> list[list[Answer]]:
    loop, replays = asyncio.get_running_loop(), []
    for i, servers in enumerate(running):
        start, setup = loop.time() + SETTLE + i * STAGGER, servers.setup
        for down, up in outages(seconds) if setup.killed else ():
            loop.call_at(start + down, servers.kill)
            loop.call_at(start + up, servers.restart)
        replays.append(replay(servers.port, start, *requests(setup.service, seconds, seed)))
    answers = await asyncio.gather(*replays)
    await asyncio.sleep(SETTLE)
    return answers


def measure(setups: Sequence[Setup], seconds: float, seed: int, logs: Path) -> None:
    """Run these set-ups side by side. Each leaves a folder in `logs`, in which `run.json` is written last."""
    with ExitStack() as stack:
        folders = [Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in setups]
        running = [Servers(setup, folder, stack) for setup, folder in zip(setups, folders, strict=True)]
        gc.disable()  # a collection would stall the client for milliseconds
        stack.callback(gc.enable)
        for servers, answers in zip(running, asyncio.run(_replay_all(running, seconds, seed)), strict=True):
            kept = shutil.copytree(servers.folder, logs / servers.setup.name, dirs_exist_ok=True)
            np.savetxt(kept / "client.csv", answers, "%.6f,%.6f,%d", header=",".join(Answer._fields), comments="")
            run = {"seconds": seconds, "seed": seed, "version": version(servers.setup.proxy)}
            (kept / "run.json").write_text(json.dumps(run))
            late = np.percentile([answer.late for answer in answers], 99)
            print(f"{kept}: {len(answers):,} requests, 99% of them sent within {1000 * late:.1f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=Path, default=LOGS)
    parser.add_argument("--only", default="", metavar="TEXT", help="only the set-ups whose names contain this")
    parser.add_argument("--sleeping-seconds", type=float, default=130, help="for all sleeping set-ups together")
    parser.add_argument("--cpu-seconds", type=float, default=50, help="for each CPU-bound set-up")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    left = [
        one for one in SETUPS if arguments.only in one.name and not (arguments.logs / one.name / "run.json").exists()
    ]
    if missing := {setup.proxy for setup in left if not program(setup.proxy)}:
        parser.error(f"install {' and '.join(sorted(missing))} first")
    if sleeping := [setup for setup in left if not setup.service.cpu_bound]:
        measure(sleeping, arguments.sleeping_seconds, arguments.seed, arguments.logs)
    for setup in left:
        if setup.service.cpu_bound:
            measure([setup], arguments.cpu_seconds, arguments.seed, arguments.logs)


if __name__ == "__main__":
    main()
