"""The trained queue policy."""

import numpy as np
import pytest

import jaxsched as js


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.filterwarnings("ignore:queues grow")
def test_it_learns_what_its_starting_rule_misses_and_its_run_folder_loads(tmp_path):
    """Here a job asks for the longer the shorter it is, so the order of `least-work` is the worst."""
    rng = np.random.default_rng(0)
    length = rng.choice([1.0, 20.0], 1500, p=[0.8, 0.2])
    trace = js.trace_of_tasks(rng.exponential(2.7, 1500).cumsum(), length, estimate=20 + 200 / length)
    seen, unseen, fleet = trace.part(0, 1000), trace.part(1000, 1500), js.Fleet.of(2)
    small = {"epochs": 2, "generations": 8, "episodes": 2, "episode_jobs": 200, "learning_rate": 0.3}
    run = js.train_dispatch("queue", seen, fleet, hyperparameters=small, held_out=unseen, out=tmp_path / "run")
    rows = js.compare([run, js.load_run(tmp_path / "run"), "least-work"], unseen, fleet, breakdown=False).rows
    trained, loaded, rule = (row["mean_response"] for row in rows)
    assert trained == loaded < 0.7 * rule
    assert run.log[-1]["held_out_mean_response"] > 0
    with pytest.raises(js.InputError, match="is a queue policy"):
        js.export_onnx(run, tmp_path / "policy.onnx")
    with pytest.raises(js.InputError, match="the agent `queue`"):
        js.train_dispatch("balancer", seen, fleet)
