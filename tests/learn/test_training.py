import dataclasses
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import jaxsched as js
from jaxsched.learn import scorer
from jaxsched.learn.dqn_settings import QLearning
from jaxsched.learn.features import encode
from jaxsched.learn.registry import configure
from jaxsched.learn.training import load_run
from jaxsched.runtime import devices
from jaxsched.runtime.runs import load_arrays

pytestmark = pytest.mark.filterwarnings("ignore:queues grow")

SHORT = {"epochs": 3, "epoch_steps": 300, "learning_starts": 50, "adversarial_epoch": 1, "pretraining_steps": 200}
SHORT_FLAGS = [f"--set={name}={value}" for name, value in SHORT.items()]
SKEWED = js.Workload(mix={"io": 0.9, "compute": 0.1})
THREE = js.Fleet([js.Group(2, "io"), js.Group(1)], timeout=0.5)
DATA = Path(__file__).parents[1] / "data"


def same_weights(one, other):
    return jax.tree.all(jax.tree.map(np.array_equal, one.params, other.params))


@pytest.mark.optimised
@pytest.mark.parametrize(
    "agent", [pytest.param("dqn", marks=pytest.mark.short), pytest.param("airl", marks=pytest.mark.slow)]
)
def test_a_q_network_learns_to_beat_earliest_finish_on_a_skewed_load(agent):
    result = js.compare([js.train_dispatch(agent, SKEWED), "earliest-finish"], SKEWED, streams=8)
    assert result[agent]["success_rate"] > result["earliest-finish"]["success_rate"] + 0.2
    assert result[agent]["mean_response"] < 1.05 * result["earliest-finish"]["mean_response"]


@pytest.mark.optimised
@pytest.mark.slow
def test_ppo_learns_to_beat_the_best_rule_and_serves_another_fleet_size(tmp_path):
    js.train_dispatch("ppo", SKEWED, hyperparameters={"epochs": 3}, out=tmp_path)
    ours, rule = js.compare([tmp_path, "triage"], SKEWED, streams=8).rows
    assert ours["success_rate"] > rule["success_rate"] + 0.005 and ours["mean_response"] < 1.05 * rule["mean_response"]
    twice = SKEWED.scaled(2), js.Fleet.of(io=10, compute=10)
    ours, rule = js.compare([tmp_path, "earliest-finish"], *twice, streams=8).rows
    assert ours["success_rate"] > rule["success_rate"] + 0.1


def mismatched(job):
    return job.execution / job.length


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize(
    ("agent", "short"),
    [
        ("dqn", {"epochs": 1, "epoch_steps": 3000, "discount": 0}),
        ("ppo", {"epochs": 1, "streams": 16}),
        ("scorer", {"epochs": 1, "episodes": 1, "episode_jobs": 256}),
    ],
)
def test_an_agent_follows_a_reward_of_ones_own(tmp_path, agent, short):
    """The reward is for taking a slow machine, which no built-in reward would teach. Every job can be on time."""
    workload = js.Workload(rate=2, jobs=500, deadline=5)
    short = short | ({"learning_rate": 0.3} if agent == "scorer" else {})
    training = js.train_dispatch(agent, workload, hyperparameters=short, reward=mismatched, out=tmp_path)
    assert js.compare(training, workload, streams=8).rows[0]["mean_response"] > 0.33  # 0.3 at random
    with pytest.raises(js.InputError, match="own_reward"):
        js.train_dispatch(agent, workload, hyperparameters=short, reward=lambda j: j.wait, out=tmp_path, resume=True)


@pytest.mark.optimised
@pytest.mark.slow
def test_the_command_reads_a_reward_from_a_file(cli, tmp_path):
    (tmp_path / "mine.py").write_text("def slow(job):\n    return job.execution / job.length\n")
    flags = "--agent=dqn", "--rate=2", "--jobs=3000", "--deadline=5", "--streams=8", "--epochs=1", "--set=discount=0"
    command = "train", "dispatch", *flags, "--json", "--out", tmp_path / "run", "--reward"
    assert "no function called 'fast'" in cli(*command, f"{tmp_path}/mine.py:fast").refusal
    [trained] = [row for row in cli(*command, f"{tmp_path}/mine.py:slow").results if "per_seed" in row]
    assert trained["mean_response"] > 0.33  # 0.3 at random


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        (lambda job: 1 if job.success else 0, "Python's `if`.*jnp.where"),
        (lambda job: -job.latency, "reads job.latency, and a job has only length"),
        (lambda job: job.wait + None, "it gave TypeError"),
        (lambda job: job.wait[None], "one number"),
        ("x", "function"),
    ],
)
def test_a_bad_reward_is_refused(reward, cause):
    with pytest.raises(js.InputError, match=cause):
        js.train_dispatch("dqn", reward=reward)


@pytest.mark.slow
def test_a_grid_over_sizes_resumes_and_loads_in_its_order(tmp_path):
    def interrupt(done, total):
        if (done, total) == (4, 6):
            raise KeyboardInterrupt

    run = {"hyperparameters": SHORT, "grid": {"discount": [0.5, 0.9], "hidden": [3, 5]}}
    with pytest.raises(KeyboardInterrupt):
        js.train_dispatch("dqn", out=tmp_path, progress=interrupt, **run)
    js.train_dispatch("dqn", out=tmp_path, resume=True, **run)
    loaded = load_run(tmp_path).policies
    assert [tuple(policy.grid_point.values()) for policy in loaded] == [(0.5, 3), (0.5, 5), (0.9, 3), (0.9, 5)]
    assert same_weights(loaded[1], js.train_dispatch("dqn", hyperparameters=SHORT | loaded[1].grid_point).policies[0])


@pytest.mark.optimised
@pytest.mark.slow
def test_the_scorer_learns_from_nothing_and_obeys_its_price():
    short = {
        "from_shipped": False,
        "epochs": 1,
        "generations": 40,
        "episodes": 1,
        "episode_jobs": 1024,
        "learning_rate": 0.06,
    }
    training = js.train_dispatch("scorer", SKEWED, hyperparameters=short, grid={"price": [0.1, 30]})
    cheap, dear, rule = js.compare([training, "earliest-finish"], SKEWED, streams=8).rows
    assert cheap["success_rate"] > max(dear["success_rate"], rule["success_rate"] + 0.15)
    assert dear["mean_response"] < cheap["mean_response"]


@pytest.mark.optimised
@pytest.mark.slow
def test_the_shipped_scorer_serves_any_size_and_time_scale():
    results = []
    for machines, scale in ((4, 1), (10, 1), (10, 1024), (40, 1)):
        workload = js.Workload(2.5 * machines / scale, 2000, SKEWED.mix, 0.25 * scale, mean_length=0.2 * scale)
        fleet = js.Fleet.of(io=machines // 2, compute=machines // 2)
        ours, rule = js.compare(["scorer", "earliest-finish"], workload, fleet, streams=8).rows
        assert ours["success_rate"] > rule["success_rate"] and ours["mean_response"] < 1.05 * rule["mean_response"]
        results.append(ours["success_rate"])
    assert results[1] == results[2]


@pytest.mark.slow
@pytest.mark.optimised
def test_the_guard_holds_bad_weights_near_earliest_finish():
    shipped = scorer.shipped()
    perverse = shipped.params | {"output": -10 * shipped.params["output"]}
    policies = [
        dataclasses.replace(scorer.scorer(scorer.ScoreNetwork(), perverse), name="bare"),
        dataclasses.replace(shipped, params=perverse),
        "earliest-finish",
    ]
    bare, guarded, rule = (row["mean_response"] for row in js.compare(policies, SKEWED, streams=8).rows)
    assert bare > 1.5 * rule and guarded < 1.05 * rule


@pytest.mark.slow
def test_a_seed_depends_on_no_other_and_a_diverging_one_spoils_none():
    alone = js.train_dispatch("airl", hyperparameters=SHORT, seed=1).policies[0]
    with pytest.warns(js.InputWarning, match="seed . of airl learning_rate=1e.30 is left out"):
        together = js.train_dispatch(
            "airl", hyperparameters=SHORT, seeds=2, grid={"learning_rate": [1e30, QLearning.learning_rate]}
        )
    assert repr(together).startswith("<Training of 2 grid points: 2 policies after 3 epochs; trained on")
    assert [same_weights(alone, policy) for policy in together.policies] == [False, True]


TINY = {
    "airl": SHORT | {"epochs": 2, "epoch_steps": 60, "hidden": 4, "batch": 4, "pretraining_steps": 9, "streams": 2},
    "ppo": {"epochs": 2, "updates": 2, "streams": 4, "horizon": 8, "hidden": 4},
    "scorer": {"epochs": 2, "generations": 1, "episodes": 2, "episode_jobs": 64},
}


@pytest.mark.slow
@pytest.mark.parametrize("agent", TINY)
def test_seeds_in_one_block_and_in_64_bit_mode_train_as_they_do_alone(monkeypatch, agent):
    def curves():
        training = js.train_dispatch(agent, js.Workload(8), THREE, seeds=2, hyperparameters=TINY[agent])
        return [[row["loss"], row["mean_response"]] for row in training.curves]

    expected = curves()
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    with jax.enable_x64(True):
        np.testing.assert_allclose(curves(), expected, rtol=2e-3, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("agent", TINY)
def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path, agent):
    def train(rate=8.0, **options):
        return js.train_dispatch(agent, js.Workload(rate), THREE, seeds=2, hyperparameters=TINY[agent], **options)

    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(out=tmp_path, progress=interrupt)
    with pytest.raises(js.InputError, match="--resume"):
        js.compare(tmp_path)
    with pytest.raises(js.InputError, match="rate = 8.0, not 20"):
        train(20, out=tmp_path, resume=True)
    epochs = []
    resumed = train(out=tmp_path, resume=True, progress=lambda done, _: epochs.append(done))
    assert epochs == [2] and same_weights(train().policies[0], resumed.policies[0])


@pytest.mark.slow
def test_a_killed_command_resumes_and_its_run_loads_elsewhere(cli, tmp_path):
    command = ["train", "dispatch", "--agent=airl", "--seeds=2", *SHORT_FLAGS, "--epochs=40", "--json"]
    unbroken = cli(*command, "--out", tmp_path / "whole").results
    child = subprocess.Popen([sys.executable, "-m", "jaxsched", *command, "--out", tmp_path / "killed"])
    while child.poll() is None and not (tmp_path / "killed/checkpoint.safetensors").exists():
        time.sleep(0.01)
    child.kill()
    assert child.wait() == -9
    assert "--resume" in cli(*command, "--out", tmp_path / "killed").refusal
    assert cli(*command, "--out", tmp_path / "killed", "--resume").code == 0
    np.testing.assert_equal(*(load_arrays(tmp_path / name / "weights.safetensors") for name in ("whole", "killed")))
    assert pd.read_csv(tmp_path / "killed/curves.csv").groupby("seed").size().tolist() == [40, 40]

    scoring = [sys.executable, "-m", "jaxsched", "compare", "--policy", tmp_path / "killed", "--json"]
    (row,) = json.loads(subprocess.check_output(scoring))["results"]
    assert row["per_seed"] == unbroken[0]["per_seed"] and len(unbroken) >= 4
    assert row["success_rate"] == pytest.approx(np.mean([seed["success_rate"] for seed in row["per_seed"]]))


def flip_last_byte(content):
    return content[:-1] + bytes([content[-1] ^ 1])


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("weights.safetensors", lambda content: content[:200], "weights.safetensors is damaged"),
        ("weights.safetensors", flip_last_byte, "checksum"),
        ("run.json", lambda content: content[:50], "run.json is damaged"),
        (
            "run.json",
            lambda content: content.replace(b'"format": 1', b'"format": 7'),
            "format 7 and this version reads 2",
        ),
        ("run.json", lambda content: content.replace(b'"agent"', b'"x"'), "run.json is damaged"),
        ("run.json", lambda content: content.replace(b'"hidden": 20', b'"hidden": 21'), "does not belong"),
    ],
)
def test_a_damaged_run_says_which_file(cli, tmp_path, file, damage, message):
    run = shutil.copytree(DATA / "run-format-1-airl", tmp_path / "run")
    (run / file).write_bytes(damage((run / file).read_bytes()))
    assert message in cli("compare", "--policy", run).refusal


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--agent sac", "choose from dqn"),
        ("--agent dqn --set lr=1", "no hyperparameter 'lr'"),
        ("--agent dqn --set discount=2", "discount must be"),
        ("--agent dqn --grid hidden=8,0", "hidden must be"),
        ("--agent ppo --set streams=6", "a multiple of 4"),
        ("--agent dqn --reward smooth", "--set reward=smooth"),
        ("--agent dqn --seeds 100000", "4,096"),
        ("--agent scorer --preset paper", "no preset"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(cli, tmp_path, flags, message):
    assert message in cli("train", "dispatch", *flags.split(), "--out", tmp_path / "run").refusal
    assert not (tmp_path / "run").exists()


def test_a_fixed_size_network_refuses_another_fleet(cli):
    assert (
        "exactly 10 machines and this fleet has 8"
        in cli("compare", "--policy", DATA / "run-format-1-airl", "--fleet", 8).refusal
    )


def test_the_paper_preset_is_as_printed():
    config = configure("airl", "paper", {})
    assert (config.hidden, config.learning_rate, config.greedy, config.learning_starts) == (20, 0.005, 0.8, 500)
    assert (config.target_interval, config.replay, config.batch, config.imitation) == (1200, 500, 32, 0.01)
    assert (config.inputs, config.reward, configure("dqn", "paper", {}).discount) == ("raw", "deadline", 0.9)


def test_the_raw_inputs_are_the_papers_state():
    model = js.dynamics(js.Workload(), js.Fleet.of(io=1, compute=1))
    job = jax.tree.map(lambda field: field[0], model.jobs())._replace(gap=0.05, length=0.2, type=0)
    observation = model.observe(model.step(model.init(), job, 1)[0], job)
    np.testing.assert_allclose(encode("raw", observation, 0.2), [0, 0.35, 1, -1, 0.2, 0.25], rtol=1e-6)


def test_a_trained_policy_acts_inside_another_policy():
    trained = load_run(DATA / "run-format-1-airl").policies[0]
    outer = js.Policy(lambda params, memory, seen, key: trained.act(params, memory, seen, key), params=trained.params)
    rows = js.compare([trained, outer], js.Workload(jobs=200), streams=4, breakdown=False).rows
    assert rows[0]["mean_response"] == rows[1]["mean_response"]
