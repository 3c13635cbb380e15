"""What users stored opens in every later version. The samples in tests/data are never made again: add new ones."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxsched as js
from jaxsched.runtime.files import discard, results_folder
from jaxsched.runtime.migrations import upgrade_arrays
from jaxsched.runtime.runs import load_arrays

pytestmark = pytest.mark.filterwarnings("ignore:queues grow")

DATA = Path(__file__).with_name("data")


def table():
    features = np.arange(120).reshape(60, 2) ** 2 % 61 / 32 - 1
    return js.Examples.of(features, np.column_stack([features[:, 0], -features[:, 0]]) + 1, ["x", "y"], ["a", "b"])


def dispatch(agent, grid=None, **small):
    return lambda out, **more: js.train_dispatch(
        agent, hyperparameters=small | {"epochs": 2}, grid=grid, out=out, **more
    )


def online(out, **more):
    first = js.load_selector(DATA / "selector-format-1")
    return js.train_selector(table(), "model3", seeds=1, partitions=10, subsystems=6, pretrained=first, out=out, **more)


TRAININGS = {
    "airl": dispatch("airl", epoch_steps=40, hidden=4, replay=16, learning_starts=8, pretraining_steps=8),
    "scorer": dispatch("scorer", generations=1, episodes=1, episode_jobs=64),
    "ppo": dispatch("ppo", updates=2, streams=4, horizon=8, hidden=4, passes=2, price=0.3, demand_jobs=0),
    "grid": dispatch("dqn", {"hidden": [2, 3]}, epoch_steps=40, replay=16, learning_starts=8),
    "selector": lambda out, **more: js.train_selector(table(), "dn1", seeds=1, out=out, **more),
    "online": online,
}


@pytest.fixture
def sample(tmp_path):
    return lambda name: Path(shutil.copytree(DATA / name, tmp_path / name))


@pytest.mark.short
@pytest.mark.parametrize("name", ["run-format-1-airl", "run-format-1-scorer"])
def test_a_dispatch_run_acts_as_when_it_was_stored(name):
    stored = pd.read_csv(DATA / name / "comparison.csv").iloc[0]
    assert js.compare(DATA / name).rows[0]["success_rate"] == pytest.approx(stored["success_rate"], abs=0.003)


@pytest.mark.parametrize("name", ["run-format-1-ppo", "run-format-1-grid", "run-format-2-ppo"])
def test_each_policy_of_a_run_gives_its_stored_figures(name):
    stored = pd.read_csv(DATA / name / "expected.csv")
    found = js.compare(DATA / name, js.Workload(jobs=200), streams=4, breakdown=False).table()
    assert [Path(policy).name for policy in found["policy"]] == list(stored["policy"])
    np.testing.assert_allclose(found["success_rate"], stored["success_rate"], atol=0.003)
    np.testing.assert_allclose(found["mean_response"], stored["mean_response"], rtol=0.003)


def test_a_runs_log_opens_whole():
    stored, found = (
        pd.read_csv(DATA / "run-format-2-ppo/log.csv"),
        pd.DataFrame(js.load_run(DATA / "run-format-2-ppo").log),
    )
    pd.testing.assert_frame_equal(found.drop(columns="policy"), stored.drop(columns="policy"))


@pytest.mark.short
def test_a_selector_scores_as_when_it_was_stored():
    selector, stored = (
        js.load_selector(DATA / "selector-format-1"),
        pd.read_csv(DATA / "selector-format-1/expected.csv"),
    )
    assert (selector.algorithms, selector.feature_names) == (("a", "b"), ("x", "y"))
    np.testing.assert_allclose(selector.scores(table().features[:8])[0], stored, atol=1e-4)
    assert np.isfinite(selector.history["loss"]).all()


@pytest.mark.parametrize("name", ["labels-format-1", "labels-format-1-counting-2"])
def test_labels_are_read_and_not_made_again(sample, monkeypatch, name):
    monkeypatch.setattr("jaxsched.selection.labels.run_pools", None)
    labels = js.label_pool(5, sample(name), nodes=3, tasks=8)
    stored = pd.read_csv(DATA / name / "expected.csv")
    np.testing.assert_allclose(np.column_stack([labels.objective.ravel(), labels.work.ravel()]), stored)
    assert len(labels.examples(draws=1)) == 5


def test_labels_whose_work_was_counted_by_an_older_rule_are_not_mixed_with_new_ones(sample):
    folder = sample("labels-format-1")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(js.InputError, match="counted the metaheuristics' work differently"):
        js.label_pool(10, folder, nodes=3, tasks=8)
    assert before == {path: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["1-airl", "1-scorer", "1-ppo", "1-selector", "1-online", "2-scorer", "2-selector"])
def test_an_unfinished_run_goes_on_from_its_checkpoint(sample, name):
    folder, steps = sample(f"unfinished-format-{name}"), []
    before = load_arrays(folder / "checkpoint.safetensors")
    result = TRAININGS[name.partition("-")[2]](folder, resume=True, progress=lambda done, total: steps.append(done))
    assert steps[0] == 2 and not (folder / "checkpoint.safetensors").exists()
    if "history/success_rate" in before:
        assert result.curves[0]["loss"] == before["history/loss"][0, 0] and len(result.policies) == 1
    else:
        assert result.history["train_regret"][0, 0] == before["history/train_regret"][0, 0]


def test_an_unfinished_grid_keeps_its_first_part_and_goes_on_with_the_second(sample):
    folder, steps = sample("unfinished-format-1-grid"), []
    first_part = (folder / "weights-0.safetensors").read_bytes()
    result = TRAININGS["grid"](folder, resume=True, progress=lambda done, total: steps.append((done, total)))
    assert steps == [(4, 4)] and (folder / "weights-0.safetensors").read_bytes() == first_part
    unbroken = pd.read_csv(DATA / "run-format-1-grid/curves.csv")
    np.testing.assert_allclose([row["loss"] for row in result.curves], unbroken["loss"], rtol=1e-3)


def test_a_stored_manifest_tells_results_from_the_users_files(sample):
    with results_folder(sample("run-format-1-grid"), overwrite=True) as folder:
        for path in list(folder.iterdir()):
            discard(path)
    assert sorted(path.name for path in folder.iterdir()) == [".jaxsched-files", "expected.csv"]


def test_the_seeds_of_an_old_checkpoint_keep_their_order():
    old = {f"states/{seed}/params/bias": np.full(2, seed) for seed in sorted(range(12), key=str)} | {"rounds": 3}
    new = upgrade_arrays(old, {})
    assert new["states/params/bias"][:, 0].tolist() == list(range(12)) and new["chunks"] == 3
    assert upgrade_arrays(old, {"format": "2"}) is old
