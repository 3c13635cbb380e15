import os
import subprocess
import sys

import pandas as pd
import pytest

import jaxsched as js

QUICK = ["--policy", "earliest", "--jobs", 500, "--streams", 4]


@pytest.fixture
def trace(tmp_path):
    rows = pd.DataFrame({"arrival": range(300), "length": [1, 2, 4] * 100})
    rows.to_csv(tmp_path / "trace.csv", index=False)
    return tmp_path / "trace.csv"


@pytest.mark.slow
def test_with_no_arguments_every_policy_is_in_the_table(cli):
    ran = cli("compare")
    assert ran.code == 0 and "warning" not in ran.err
    assert "64 streams of 8,000 jobs on 10 machines, offered load 50%; 95% intervals" in ran.out
    assert {line.split()[0] for line in ran.out.splitlines()[3:] if line} >= set(js.POLICIES)


def test_flags_give_what_python_gives(cli):
    flags = (
        "--rate 10 --load-scale 2 --io-share 0.8 --deadline 0.3 --speed 2 --fleet io=1,compute=2 --machines 6 --seed 9"
    )
    (row,) = cli("compare", *QUICK, *flags.split(), "--slots", 2, "--timeout", 0.01, "--json").results
    workload = js.Workload(20, 500, {"io": 0.8, "compute": 0.2}, 0.3, mean_length=0.1)
    fleet = js.Fleet([js.Group(2, "io", slots=2), js.Group(4, "compute", slots=2)], timeout=0.01)
    assert row == js.compare("earliest", workload, fleet, streams=4, seed=9).rows[0]


def test_a_policy_from_a_file(cli, tmp_path):
    (tmp_path / "mine.py").write_text("def idle(seen):\n    return seen.backlog.argmin()\n")
    built_in, own = cli("compare", *QUICK, "--policy", f"{tmp_path}/mine.py:idle", "--json").results
    assert (own["policy"], own["success_rate"]) == ("idle", built_in["success_rate"])
    assert "no policy called 'other'" in cli("compare", "--policy", f"{tmp_path}/mine.py:other").refusal


def test_size_takes_several_slos_and_spares(cli, trace):
    flags = "--slo", "p99=4", "--slo", "wait.p50=0", "--spare", 2, "--policy", "earliest"
    (row,) = cli("size", trace, *flags, "--json").results
    assert (row["machines"], row["price"], row["one_below"]["passes"]) == (5, 5, False)
    assert row["slo_values"] == {"p99=4": 4, "wait.p50=0": 0}
    assert cli("size", trace, *flags).out.startswith("5 machines under earliest is the smallest fleet that meets p99=4")


def test_names_from_a_file_print_no_terminal_escapes(cli, tmp_path):
    (tmp_path / "log.csv").write_text("arrival,length,type\n0,1,\x1b[2Ja\n1,1,b\x9b\n")
    ran = cli("compare", tmp_path / "log.csv", "--fleet", "x=1", "--policy", "earliest", "--by-type")
    assert r"\x1b[2Ja" in ran.out and (ran.out + ran.err).replace("\n", "").isprintable()


def test_a_type_that_no_machine_has_is_slow_everywhere(cli):
    ran = cli("compare", *QUICK, "--fleet", "gpu=10", "--rate", 0.1, "--json")
    assert ran.results[0]["mean_response"] == pytest.approx(0.4, rel=0.01)
    assert "warning: no machine has the job type 'io', 'compute'" in ran.err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compare --rate 0", "rate must be"),
        ("compare --rate nan", "rate must be"),
        ("compare --io-share 2", "--io-share"),
        ("compare --policy fastest", "choose from random, round-robin"),
        ("compare --fleet 0", "number of machines"),
        ("compare --fleet io:5", "io=5,compute=5"),
        ("compare --fleet 1000000", "10,000"),
        ("compare --jobs 1000000000000", "100,000,000"),
        ("compare --streams 99999999", "1,048,576"),
        ("compare --streams 0", "streams must be"),
        ("compare --mix a=0.5,b=0.2", "add up to 1"),
        ("compare --window 1:2", "needs a trace"),
        ("compare --records", "--out"),
        ("compare missing.csv", "missing.csv cannot be read"),
        ("compare TRACE --rate 3", "--load-scale"),
        ("compare TRACE --column size=length", "the roles are"),
        ("compare TRACE --window 900:", "no job arrives"),
        ("size --slo p99", "the forms are success=0.99"),
        ("size --slo success=99", "the forms are"),
        ("size --slo p99=1 --slo wait.success=0.9", "wait.p99=SECONDS"),
        ("size --slo p99=1 --spare -1", "spare must be"),
        ("size --slo p99=1 --spare 100", "1,000 different states"),
        ("size TRACE --slo success=0.9", "--deadline"),
    ],
)
def test_a_mistake_gets_one_line(cli, trace, command, message):
    ran = cli(*(trace if word == "TRACE" else word for word in command.split()))
    assert message in ran.refusal
    assert ran.out == "" and ran.refusal.startswith("error: ") and "Traceback" not in ran.err


def test_help_does_not_import_jax():
    for command in ([], ["compare"], ["train", "dispatch"]):
        ran = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "jaxsched", *command, "--help"], capture_output=True, text=True
        )
        assert ran.returncode == 0 and "Usage" in ran.stdout
        assert not {"jax", "numpy", "pandas"} & {line.split("|")[-1].strip() for line in ran.stderr.splitlines()}


@pytest.mark.slow
def test_a_repeated_command_reuses_compiled_code(tmp_path):
    environment = {key: value for key, value in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
    runs = []
    for _ in range(2):
        command = [sys.executable, "-m", "jaxsched", "compare", *map(str, QUICK), "--json"]
        out = subprocess.check_output(command, env=environment | {"XDG_CACHE_HOME": str(tmp_path)}, cwd=tmp_path)
        entries = [*tmp_path.glob("jaxsched/*-cache"), *tmp_path.glob("jaxsched/kernels/*")]
        runs.append((out, {path.name: path.stat().st_mtime_ns for path in entries}))
    assert runs[0] == runs[1] and any("advance" in name for name in runs[0][1])
    assert any(path.parent.name == "kernels" for path in entries)


@pytest.mark.slow
def test_a_comparison_of_generated_jobs_does_not_import_pandas():
    command = [sys.executable, "-X", "importtime", "-m", "jaxsched", "compare", "--policy=earliest", "--streams=1"]
    ran = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "earliest" in ran.stdout and "pandas" not in ran.stderr
