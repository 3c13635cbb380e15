"""No command removes or replaces a file that it did not write, and none loses its results."""

import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from jaxsched import InputError, InputWarning
from jaxsched.runtime import files
from jaxsched.runtime.runs import run_folder, save_tree, state_files

LOG = "arrival,length\n0,1\n1,2\n5,1\n"
SMALL = "--fleet=1", "--policy=earliest"
COMMAND = [sys.executable, "-m", "jaxsched"]


def test_an_input_in_the_output_folder_survives(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("jobs.csv").write_text(LOG)
    for _ in range(2):
        assert cli("compare", "jobs.csv", *SMALL, "--out=.", "--overwrite").code == 0
    assert "jobs.csv is an input" in cli("compare", "jobs.csv", *SMALL, "--out=.", "--overwrite", "--records").refusal
    assert Path("jobs.csv").read_text() == LOG


def test_an_input_that_an_earlier_run_wrote_survives(cli, tmp_path):
    assert cli("compare", *SMALL, "--jobs=5", "--streams=1", "--records", "--out", tmp_path).code == 0
    written = (tmp_path / "jobs.csv").read_bytes()
    assert cli("compare", tmp_path / "jobs.csv", *SMALL, "--out", tmp_path, "--overwrite").code == 0
    assert (tmp_path / "jobs.csv").read_bytes() == written
    assert cli("compare", *SMALL, "--jobs=5", "--out", tmp_path, "--overwrite").code == 0
    assert not (tmp_path / "jobs.csv").exists()


def test_solve_never_writes_over_its_tasks(cli, tmp_path):
    (tasks := tmp_path / "tasks.csv").write_text(text := "name,size\na,1\nb,2\n")
    flags = "--problem=makespan", "--nodes=2", "--algorithm=lpt", "--out", tmp_path, "--overwrite"
    assert cli("solve", tasks, *flags).code == 0
    assert "summary.csv is an input" in cli("solve", shutil.copy(tasks, tmp_path / "summary.csv"), *flags).refusal
    assert tasks.read_text() == (tmp_path / "summary.csv").read_text() == text


def test_only_recorded_and_unchanged_files_are_removed_or_replaced(tmp_path):
    with files.results_folder(tmp_path) as folder:
        for name in ("stale", "edited", "again", "edited and again"):
            files.write_text(folder / name, "ours")
    for name in ("edited", "edited and again", "foreign", "foreign and again"):
        (tmp_path / name).write_text(name)
    with files.results_folder(tmp_path, overwrite=True), pytest.warns(InputWarning, match="kept as") as warned:
        for name in ("stale", "edited", "foreign", "absent"):
            files.discard(tmp_path / name)
        for name in ("again", "edited and again", "foreign and again"):
            files.write_text(tmp_path / name, "new")
    assert len(warned) == 2
    assert {path.name: path.read_text() for path in tmp_path.glob("[!.]*")} == {
        **{name: name for name in ("edited", "foreign")},
        **{name: "new" for name in ("again", "edited and again", "foreign and again")},
        **{f"{name}.kept-1": name for name in ("edited and again", "foreign and again")},
    }


def test_a_failed_write_leaves_the_earlier_file(tmp_path):
    files.write_text(tmp_path / "table.csv", "whole")
    with pytest.raises(OSError, match="full"), files.replacing(tmp_path / "table.csv") as scratch:
        scratch.write_text("ha")
        raise OSError("the disk is full")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("table.csv", "whole")]


def test_a_result_replaces_an_earlier_one_whole_or_not_at_all(tmp_path):
    def save(text, *names):
        with files.one_result(tmp_path, overwrite=True) as folder:
            for name in names:
                files.write_text(folder / name, text)

    def content():
        return {path.name: path.read_text() for path in tmp_path.glob("*.*v")}

    (tmp_path / "mine.csv").write_text("mine")
    (tmp_path / "report.html").mkdir()
    with pytest.raises(OSError, match="could not write .*report.html"):
        save("first", "a.csv", "b.csv", "report.html")
    assert content() == {"a.csv": "first", "b.csv": "first", "mine.csv": "mine"}
    with pytest.raises(OSError, match="could not write .*report.html"):
        save("second", "a.csv", "c.csv", "report.html")
    assert content() == {"a.csv": "first", "b.csv": "first", "mine.csv": "mine"}
    save("third", "a.csv", "c.csv")
    assert content() == {"a.csv": "third", "c.csv": "third", "mine.csv": "mine"}


@pytest.mark.parametrize("released", [False, True])
def test_overwriting_a_run_removes_its_own_state_and_no_other_weights(tmp_path, released):
    if released:
        shutil.copytree(Path(__file__).parent / "data/run-format-1-airl", tmp_path, dirs_exist_ok=True)
    else:
        with run_folder(tmp_path, "dispatch policy", {}):
            save_tree(tmp_path / "weights.safetensors", np.ones(2))
    shutil.copy(tmp_path / "weights.safetensors", tmp_path / "best.safetensors")
    (tmp_path / "checkpoint.safetensors").write_text("another tool's")
    with pytest.warns(InputWarning, match="kept as"), run_folder(tmp_path, "dispatch policy", {"a": 1}, overwrite=True):
        assert state_files(tmp_path) == []
    kept = sorted(path.name for path in tmp_path.glob("*.safetensors*"))
    assert kept == ["best.safetensors", "checkpoint.safetensors.kept-1"]


def test_a_second_run_on_a_live_folder_is_refused_and_changes_nothing(tmp_path):
    def second(**mode):
        with run_folder(tmp_path, "dispatch policy", {}, **mode):
            return state_files(tmp_path)

    with run_folder(tmp_path, "dispatch policy", {}), ThreadPoolExecutor() as pool:
        save_tree(tmp_path / "checkpoint.safetensors", np.ones(2))
        for mode in ("resume", "overwrite"):
            with pytest.raises(InputError, match="another run is writing"):
                pool.submit(second, **{mode: True}).result()
        command = [*COMMAND, "train", "dispatch", "--agent=dqn", "--out", tmp_path, "--overwrite"]
        other = subprocess.run(command, capture_output=True, text=True)
        assert other.returncode == 2 and "another run is writing" in other.stderr
    assert second(resume=True) == [tmp_path / "checkpoint.safetensors"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "file"),
    [
        (["compare", "log.csv", *SMALL], "report.html"),
        (["size", "log.csv", "--policy=earliest", "--slo=p99=9"], "report.html"),
        (["solve", "log.csv", "--column=length", "--problem=makespan", "--nodes=2", "--algorithm=lpt"], "summary.csv"),
    ],
)
def test_files_are_saved_though_nobody_reads_the_output(tmp_path, command, file):
    (tmp_path / "log.csv").write_text(LOG)
    reader, writer = os.pipe()
    os.close(reader)
    subprocess.run([*COMMAND, *command, "--out=out"], cwd=tmp_path, stdout=writer, stderr=writer)
    os.close(writer)
    assert (tmp_path / "out" / file).stat().st_size > 0


@pytest.mark.slow
def test_an_interrupt_stops_size(tmp_path):
    """Left alone, this command would run for hours."""
    command = [*COMMAND, "size", "--slo=p99=1", "--jobs=10000000", "--streams=4096", "--out", tmp_path / "out"]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        try:
            while process.poll() is None and not (tmp_path / "out").exists():
                time.sleep(0.05)
            time.sleep(4)
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == 130
        finally:
            process.kill()


@pytest.mark.slow
def test_a_truncated_compile_cache_heals_in_the_folder_that_jax_uses(tmp_path):
    folders = {"XDG_CACHE_HOME": tmp_path / "home", "JAX_COMPILATION_CACHE_DIR": tmp_path / "jaxsched"}
    environment = os.environ | {name: str(folder) for name, folder in folders.items()}

    def run():
        command = [*COMMAND, "compare", *SMALL, "--jobs=3", "--rate=1", "--json"]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)

    first, entries = run(), list(tmp_path.glob("jaxsched/*-cache"))
    unused = shutil.copytree(tmp_path / "jaxsched", tmp_path / "home/jaxsched")
    other = shutil.copy(entries[0], entries[0].with_name(entries[0].name.replace("-cache", "0-cache")))
    for entry in entries:
        os.truncate(entry, 10)
    second = run()
    assert entries and all(entry.stat().st_size > 10 for entry in tmp_path.glob("jaxsched/*-cache"))
    assert other.exists() and all((unused / entry.name).exists() for entry in entries)
    assert second.stdout == first.stdout and "cache" not in second.stderr


def test_a_flag_given_twice_names_the_value_that_is_used(cli):
    ran = cli("compare", *SMALL, "--jobs=9", "--jobs", 3, "--seed=1", "--seed=1", "--policy=random", "--json")
    assert [line for line in ran.err.splitlines() if "is given" in line] == [
        "warning: --jobs is given as 9 and 3; only 3 is used"
    ]
    assert [row["jobs"] for row in ran.results] == [3, 3]


def test_messages_print_no_terminal_escapes(cli):
    message = cli("compare", "--policy", "\x1b[2J\x9bevil").refusal
    assert r"\x1b[2J\x9bevil" in message and message.isprintable()
