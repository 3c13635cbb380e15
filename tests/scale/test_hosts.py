"""Real processes on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import pandas as pd
import pytest

import jaxsched as js
from jaxsched.runtime.runs import load_arrays
from jaxsched.selection import labels

pytestmark = pytest.mark.filterwarnings("ignore:queues grow")

PATIENCE = 300
TRAIN = ["train", "dispatch", "--agent=dueling", "--jobs=200", "--set=learning_starts=9", "--json"]
# Each process compiles for itself, and a narrow network compiles in a third of the time.
WITH_NARROW_NETWORKS = """
from jaxsched.cli.main import program
from jaxsched.selection.networks import WIDTHS
WIDTHS["dn3"] = WIDTHS["dn1"]
program()
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def start(tmp_path):
    """Start a command in several processes, each in a folder of its own as on hosts that share no disk."""
    started = []

    def launch(*command, processes=2, each=lambda index: [], slurm=False, program=("-m", "jaxsched")):
        address, group = f"127.0.0.1:{free_port()}", []
        for index in range(processes):
            (home := tmp_path / f"host-{index}").mkdir(exist_ok=True)
            (scratch := tmp_path / "scratch").mkdir(exist_ok=True)
            flags, environment = [address, "--processes", processes, "--process-id", index], {"TMPDIR": scratch}
            if slurm:
                flags = ["slurm"]
                environment |= {"SLURM_JOB_ID": 1, "SLURM_NTASKS": processes, "SLURM_PROCID": index, "SLURM_LOCALID": 0}
                environment |= {"SLURM_STEP_NODELIST": "127.0.0.1", "JAX_COORDINATOR_PORT": address.split(":")[1]}
                environment |= {"JAX_COORDINATOR_BIND_ADDRESS": address}
            line = map(str, [sys.executable, *program, *command, *each(index), "--coordinator", *flags])
            environment = os.environ | {name: str(value) for name, value in environment.items()}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            group.append(subprocess.Popen(list(line), cwd=home, env=environment, text=True, **pipes))
        started.extend(group)
        return group

    yield launch
    for process in started:
        process.kill()
        process.communicate()


def results(group):
    outputs = [process.communicate(timeout=PATIENCE) for process in group]
    assert [process.returncode for process in group] == [0] * len(group), outputs
    assert all(out == "" for out, _ in outputs[1:])
    return json.loads(outputs[0][0])["results"]


def last_words(process):
    return process.communicate(timeout=PATIENCE)[1].strip().splitlines()[-1]


def same_arrays(one, other):
    return jax.tree.all(jax.tree.map(np.array_equal, load_arrays(one), load_arrays(other)))


@pytest.mark.slow
@pytest.mark.short
def test_two_processes_divide_uneven_streams_and_only_the_first_writes(cli, start, tmp_path):
    command = "compare", "--policy=two-choices", "--streams=601", "--jobs=30", "--timeout=0.1", "--records", "--json"
    group = start(*command, "--out=out")
    assert cli(*command, "--out", tmp_path / "alone").results == results(group)
    for table in ("streams.csv", "jobs.csv"):
        assert (tmp_path / "host-0/out" / table).read_bytes() == (tmp_path / "alone" / table).read_bytes()
    assert not list((tmp_path / "host-1").iterdir()) and not list((tmp_path / "scratch").iterdir())


@pytest.mark.slow
def test_slurm_tasks_divide_the_policies_of_a_trace_that_each_keeps_in_its_own_place(cli, start, tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"arrival": random.exponential(1, 300).cumsum(), "length": random.exponential(2, 300)})
    for index in range(2):
        table.to_csv(tmp_path / f"trace-{index}.csv", index=False)
    command = "compare", "--policy=random", "--policy=earliest", "--policy=round-robin", "--resamples=5", "--json"
    group = start(*command, each=lambda index: [tmp_path / f"trace-{index}.csv"], slurm=True)
    assert cli(*command, tmp_path / "trace-0.csv").results == results(group)


@pytest.mark.slow
def test_a_dead_process_stops_the_other_and_the_run_resumes_to_the_same_weights(cli, start, tmp_path):
    command, run = [*TRAIN, "--seeds=3", "--epochs=25", "--out=run"], tmp_path / "host-0/run"
    first, second = start(*command)
    while not (run / "checkpoint.safetensors").exists():
        assert first.poll() is None, first.communicate()
        time.sleep(0.01)
    second.kill()
    assert "a process of this run died" in last_words(first)
    assert first.returncode != 0 and not list((tmp_path / "scratch").iterdir())
    assert 0 < load_arrays(run / "checkpoint.safetensors")["chunks"] < 25

    shutil.copytree(run, tmp_path / "continued-alone")
    resumed = results(start(*command, "--resume"))
    whole = cli(*command[:-1], "--out", tmp_path / "whole").results
    assert cli(*command[:-1], "--out", tmp_path / "continued-alone", "--resume").code == 0
    assert resumed[0]["per_seed"] == whole[0]["per_seed"]
    for folder in (run, tmp_path / "continued-alone"):
        assert same_arrays(folder / "weights.safetensors", tmp_path / "whole/weights.safetensors")


@pytest.mark.slow
def test_a_process_with_no_seed_to_train_changes_nothing(cli, start, tmp_path):
    command = [*TRAIN, "--seeds=1", "--epochs=2"]
    (tmp_path / "host-0/dueling").mkdir(parents=True)  # a flag's word is not a path, though a folder has that name
    group = start(*command, "--out=dueling")
    assert cli(*command, "--out", tmp_path / "alone").results[0]["per_seed"] == results(group)[0]["per_seed"]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["dn1", "model4"])
def test_two_processes_train_the_selector_that_one_does(cli, start, tmp_path, small_dn3, model):
    random = np.random.default_rng(0)
    names, (x, a, b) = [f"i{row}" for row in range(40)], random.random((3, 40))
    pd.DataFrame({"id": names, "x": x, "fold": np.arange(40) % 2}).to_csv(tmp_path / "features", index=False)
    pd.DataFrame({"id": names, "a": a, "b": b}).to_csv(tmp_path / "costs", index=False)
    command = "train", "selector", "--features", tmp_path / "features", "--costs", tmp_path / "costs", "--json"
    command += "--model", model, "--seeds=3", "--partitions=12", "--subsystems=5"
    group = start(*command, "--out=run", program=("-c", WITH_NARROW_NETWORKS))
    assert cli(*command, "--out", tmp_path / "alone").results == results(group)
    assert same_arrays(tmp_path / "host-0/run/selector.safetensors", tmp_path / "alone/selector.safetensors")


@pytest.mark.slow
def test_two_processes_label_as_one_does_and_reuse_the_first_one_s_chunks(tmp_path, monkeypatch):
    script = """
import sys, numpy as np, jaxsched as js
from pathlib import Path
from jaxsched.cli.hosts import on_hosts
from jaxsched.selection import labels
labels.CHUNK = 35
@on_hosts
def label(labels):
    np.save(sys.argv[3] + ".npy", js.label_pool(70, labels, algorithms=["random"], tasks=30).objective)
label(labels=Path(sys.argv[3]), coordinator=sys.argv[1], processes=2, process_id=int(sys.argv[2]))
"""
    monkeypatch.setattr(labels, "CHUNK", 35)
    alone = js.label_pool(70, algorithms=["random"], tasks=30)
    js.label_pool(35, tmp_path / "first", algorithms=["random"], tasks=30)
    stored, names = (tmp_path / "first/chunk-0000-35.safetensors").stat(), ("first", "second")
    command = sys.executable, "-c", script, f"127.0.0.1:{free_port()}"
    group = [subprocess.Popen([*command, str(index), tmp_path / name]) for index, name in enumerate(names)]
    assert [one.wait(PATIENCE) for one in group] == [0, 0]
    for name in names:
        np.testing.assert_array_equal(np.load(tmp_path / f"{name}.npy"), alone.objective)
    assert (tmp_path / "first/chunk-0000-35.safetensors").stat().st_ino == stored.st_ino
    assert not (tmp_path / "second").exists()


@pytest.mark.slow
def test_the_death_of_the_coordinator_stops_the_other(start, tmp_path):
    first, second = start("compare", "--policy=random", "--jobs=100000000", "--out=out")
    while not (tmp_path / "host-0/out").exists():
        assert first.poll() is None, first.communicate()
        time.sleep(0.01)
    first.kill()
    assert "died" in last_words(second) and second.returncode != 0


@pytest.mark.slow
@pytest.mark.parametrize("difference", ["--seed", "the trace"])
def test_processes_that_were_given_different_work_refuse_it(start, tmp_path, difference):
    for index in range(2):
        (tmp_path / f"{index}.csv").write_text(f"arrival,length\n0,1\n1,{index}\n")
    group = start("compare", each=lambda i: ["--seed", i] if difference == "--seed" else [tmp_path / f"{i}.csv"])
    assert all(f"processes 0 and 1 differ in {difference}" in last_words(process) for process in group)
    assert [process.returncode for process in group] == [2, 2]


@pytest.mark.slow
def test_a_mistake_that_only_one_process_meets_stops_the_other(start, tmp_path):
    (tmp_path / "host-0/out").mkdir(parents=True)
    (tmp_path / "host-0/out/notes.txt").write_text("mine")
    first, second = start("compare", "--policy=random", "--jobs=10", "--out=out")
    assert "out already holds files" in last_words(first)
    assert last_words(second).startswith("error:")
    assert first.returncode == 2 and second.returncode != 0
    assert [file.name for file in (tmp_path / "host-0/out").iterdir()] == ["notes.txt"]


@pytest.mark.slow
@pytest.mark.short
def test_three_processes_fill_in_each_other_s_rows_and_hear_why_one_failed():
    script = """
import sys, flax.serialization, numpy as np
from jaxsched.runtime import hosts
hosts.PIECE = 100
try:
    with hosts.joined(sys.argv[1], 3, index := int(sys.argv[2])):
        for count in (0, 2, 7, 500):
            rows, own = np.zeros((count, 2)), hosts.share(count)
            rows[own] = np.arange(2 * count).reshape(count, 2)[own] + 1
            hosts.fill_in({"rows": rows}, own)
            assert rows.ravel().tolist() == list(range(1, 2 * count + 1))
        if index == 1:
            raise OSError("the disk is full")
except Exception as error:
    print(error)
"""
    address = f"127.0.0.1:{free_port()}"
    options = {"env": os.environ | {"JAX_COORDINATOR_BIND_ADDRESS": address}, "stdout": subprocess.PIPE, "text": True}
    group = [subprocess.Popen([sys.executable, "-c", script, address, str(i)], **options) for i in range(3)]
    heard = "process 1 stopped: the disk is full\n"
    assert [one.communicate(timeout=PATIENCE)[0] for one in group] == [heard, "the disk is full\n", heard]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--processes 2", "need --coordinator"),
        ("--coordinator 127.0.0.1 --processes 2 --process-id 0", "HOST:PORT"),
        ("--coordinator 127.0.0.1:70000 --processes 2 --process-id 0", "HOST:PORT"),
        ("--coordinator 127.0.0.1:7000 --processes 2", "--process-id"),
        ("--coordinator 127.0.0.1:7000 --processes 2 --process-id 2", "below --processes"),
        ("--coordinator slurm", "outside srun"),
    ],
)
def test_bad_flags_are_refused_before_anything_listens(cli, flags, message):
    assert message in cli("compare", *flags.split()).refusal
    assert not jax.distributed.is_initialized()


def test_nothing_listens_under_slurm_unless_asked(cli, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NODELIST", "127.0.0.1")
    monkeypatch.setenv("SLURM_NTASKS", "2")
    ran = cli("compare", "--policy=random", "--jobs=10")
    assert (ran.code, "--coordinator slurm" in ran.err, jax.distributed.is_initialized()) == (0, True, False)


def test_a_port_in_use_is_named(cli, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", address)
        ran = cli("compare", "--coordinator", address, "--processes=2", "--process-id=0")
    assert f"cannot listen on {address}" in ran.refusal
