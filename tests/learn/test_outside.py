"""Policies and environments that leave the simulator: ONNX and Gymnasium."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import jaxsched as js

DATA = Path(__file__).parents[1] / "data"
FLEET = js.Fleet([js.Group(2, "io", slots=2), js.Group(3, "compute", speed=1.5)], queue_limit=2, timeout=0.3)

REPLAY = """
import sys, numpy as np, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
model, seen = onnxruntime.InferenceSession(sys.argv[1], options), dict(np.load(sys.argv[2]))
names, chosen, margins = [one.name for one in model.get_inputs()], seen.pop("machine"), []
sizes = lambda shape: [seen["backlog"].shape[1] if size == "machines" else size for size in shape]
memory = [np.zeros(sizes(one.shape), np.float32) for one in model.get_inputs()[7:]]
for job, theirs in enumerate(chosen):
    machine, cost, *memory = model.run(None, dict(zip(names, [seen[name][job, ...] for name in names[:7]] + memory)))
    margins.append(-1 if machine == theirs else cost[theirs] - cost[machine])
assert "jax" not in sys.modules
np.save(sys.argv[3], margins)
"""


@pytest.mark.parametrize(
    ("policy", "fleet", "jobs"),
    [
        (DATA / "run-format-1-airl", None, 100_000),
        ("scorer", None, 100_000),
        (DATA / "run-format-1-scorer", FLEET, 3000),
    ],
)
@pytest.mark.short
def test_onnx_runtime_makes_the_simulators_choices(cli, tmp_path, policy, fleet, jobs):
    assert cli("export", policy, "--onnx", tmp_path / "policy.onnx").code == 0
    assert "--overwrite" in cli("export", policy, "--onnx", tmp_path / "policy.onnx").refusal
    workload = js.Workload(jobs=jobs, mix={"io": 0.7, "compute": 0.3})
    chosen = js.compare(policy, workload, fleet, streams=1, records=True).table("jobs")["machine"].to_numpy()
    model = js.dynamics(workload, fleet)

    def place(state, inputs):
        return model.step(state, *inputs)[0], model.observe(state, inputs[0])

    _, seen = jax.lax.scan(place, model.init(), (model.jobs(), chosen))
    np.savez(tmp_path / "seen.npz", machine=chosen, **{name: x for name, x in seen._asdict().items() if x is not None})
    subprocess.run(
        [sys.executable, "-c", REPLAY, *(tmp_path / n for n in ("policy.onnx", "seen.npz", "margins.npy"))], check=True
    )
    margins = np.load(tmp_path / "margins.npy")
    assert len(margins) == jobs and (margins >= 0).mean() < 0.001 and margins.max() < 1e-4


def test_only_networks_export(cli, tmp_path):
    assert "not a trained network" in cli("export", "random", "--onnx", tmp_path / "x.onnx").refusal
    assert "--index" in cli("export", "scorer", "--index", 1, "--onnx", tmp_path / "x.onnx").refusal


@pytest.mark.parametrize("source", [js.Workload(jobs=200), js.Workload(jobs=200, deadline=None).trace()])
@pytest.mark.short
def test_gymnasiums_checker(source):
    env = js.DispatchEnv(source, FLEET)
    check_env(env, skip_render_check=True)
    with pytest.raises(js.InputError, match="from 0 to 4"):
        env.step(5)


def test_environments_step_exactly_as_the_compiled_rollout():
    workload, options = js.Workload(rate=35, jobs=150), {"estimate_error": 0.3}
    jobs = js.compare("earliest-finish", workload, FLEET, streams=4, seed=5, records=True, **options).table("jobs")
    machine, response, success = (jobs[name].to_numpy().reshape(4, -1) for name in ("machine", "response", "success"))
    assert np.isnan(response).any()
    single, vector = js.DispatchEnv(workload, FLEET, **options), js.DispatchVectorEnv(2, workload, FLEET, **options)
    np.testing.assert_allclose(single.reset(seed=5)[0], vector.reset(seed=5)[0][0], atol=1e-6)
    for streams in ([0, 1], [2, 3]):
        for job in range(150):
            seen, gain, ended, cut, info = vector.step(machine[streams, job])
            np.testing.assert_array_equal(np.where(info["completed"], info["response"], np.nan), response[streams, job])
            assert (info["success"] == success[streams, job]).all() and seen in vector.observation_space
            assert not ended.any() and cut.all() == (job == 149)
            if streams[0] == 0:
                own_seen, own_gain, _, own_cut, _ = single.step(machine[0, job])
                assert np.allclose(own_seen, seen[0], atol=1e-6) and (own_gain, own_cut) == (gain[0], cut[0])
        assert not vector.step([0, 0])[1].any()
