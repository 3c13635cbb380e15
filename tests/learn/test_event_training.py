"""Training on fleets that need the event engine, and policies that see only what a real balancer sees."""

import json
import shutil
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxsched as js
from jaxsched.learn import dqn, qlearning, replay
from jaxsched.learn.episodes import Setting
from jaxsched.learn.training import KIND, _described
from jaxsched.runtime import draws
from jaxsched.runtime.runs import load_arrays, run_folder
from tests.learn.test_event_environments import FLEET, REPLICAS, WORKLOAD
from tests.learn.test_training import DATA, TINY, same_weights

REQUESTS = js.Workload(rate=4, jobs=200, deadline=2, input_tokens=800, output_tokens=40, prefixes=3, prefix_tokens=600)
SMALL = TINY | {"balancer": TINY["scorer"]}


def test_the_balancer_learns_to_shun_a_dead_machine_that_looks_idle(tmp_path):
    """Jobs fail there at once and nobody notices, so counting jobs sends it nearly all of them."""
    workload = js.Workload(rate=8, jobs=256, mix={"": 1}, deadline=None)
    fleet = js.Fleet([js.Group(4)], outages=[js.Outage(start=2, machine=1)], detection_delay=1000)
    short = {"epochs": 1, "generations": 15, "episodes": 1, "episode_jobs": 256}
    js.train_dispatch("balancer", workload, fleet, hyperparameters=short, out=tmp_path)
    ours, rule = js.compare([tmp_path, "least-request"], workload, fleet, streams=1, breakdown=False).rows
    assert ours["failed"] < rule["failed"] / 4
    assert ours["real_balancer"] and ours["sees"].startswith("counts, weights, past responses")
    assert json.loads((tmp_path / "run.json").read_text())["settings"]["fleet"]["outages"][0]["machine"] == 1


def test_the_balancer_reads_no_length_deadline_type_or_backlog():
    model = js.dynamics(js.Workload(), js.Fleet.of(io=1, compute=2), tracks_jobs=True)
    seen = jax.eval_shape(lambda: model.observe(model.init(), jax.tree.map(lambda field: field[0], model.jobs())))
    seen = jax.tree.map(lambda leaf: jnp.ones(leaf.shape, leaf.dtype), seen)
    blind = seen._replace(**dict.fromkeys(["length", "deadline", "type", "backlog", "execution", "match"]))
    policy = js.load_run(DATA / "run-format-1-balancer").policies[0]
    assert jax.eval_shape(policy.act, policy.params, policy.init(None, 3), blind, None)[1].shape == ()


def test_q_learning_neither_explores_nor_bootstraps_from_an_unusable_machine():
    usable, values = jnp.array([False, True, False, True]), jnp.array([9.0, 1, 9, 2])
    die = draws.threefry((0, 0), np.arange(400), 0)[0]
    chosen = np.asarray(jax.vmap(dqn.epsilon_greedy, (None, None, 0, 0))(values, usable, np.arange(400) < 300, die))
    assert (chosen[300:] == 3).all() and np.bincount(chosen[:300]) == pytest.approx([0, 150, 0, 150], rel=0.2)

    network, inputs = qlearning.QNetwork(4, 3), jnp.ones((1, 2))
    state = qlearning.init(network, 2, 1, False, jax.random.key(0), masked=4)
    q = np.asarray(qlearning.values(network, state.target, inputs)[0])
    new = replay.Transitions(inputs, inputs, jnp.zeros(1, int), jnp.ones(1), (q < q.max())[None])
    batch = replay.sample(replay.add(state.replay, 0, new), jnp.arange(1), masked=4)
    loss = qlearning.learn(network, state, batch, 0.0, jnp.float32(0.5), None)[1]["loss"]
    assert float(loss) == pytest.approx((1 + 0.5 * np.sort(q)[-2] - q[0]) ** 2 / 2, rel=1e-5)


@pytest.mark.optimised
@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "short"),
    [
        ("dqn", {"epochs": 1, "epoch_steps": 3000, "discount": 0, "inputs": "balancer"}),
        ("ppo", {"epochs": 1, "streams": 16, "horizon": 32, "discount": 0}),
    ],
)
def test_a_reward_that_falls_many_decisions_later_reaches_its_own(agent, short):
    """With no discount an agent learns only from its step's reward, and a job ends some ten steps later."""
    workload = js.Workload(rate=10, jobs=300, mix={"": 1}, mean_length=1, deadline=1.5)
    fleet = js.Fleet([js.Group(1, speed=speed, slots=32, discipline="shared") for speed in (0.5, 1, 0.5)])
    training = js.train_dispatch(agent, workload, fleet, hyperparameters=short)
    (row,) = js.compare(training, workload, fleet, streams=1, breakdown=False).rows
    assert row["success_rate"] > 0.9 and row["real_balancer"] == (agent == "dqn")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "workload", "fleet"),
    [
        ("airl", WORKLOAD, FLEET),
        ("scorer", WORKLOAD, FLEET),
        ("ppo", REQUESTS, REPLICAS),
        ("balancer", REQUESTS, REPLICAS),
    ],
    ids=["airl", "scorer", "ppo on llm", "balancer on llm"],
)
def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path, agent, workload, fleet):
    def train(fleet=fleet, **options):
        return js.train_dispatch(agent, workload, fleet, hyperparameters=SMALL[agent], **options)

    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(out=tmp_path, progress=interrupt)
    with pytest.raises(js.InputError, match="detection_delay"):
        train(replace(fleet, detection_delay=9), out=tmp_path, resume=True)
    resumed, whole = train(out=tmp_path, resume=True), train()
    assert same_weights(resumed.policies[0], whole.policies[0])
    assert all(0 < row["success_rate"] <= 1 and row["mean_response"] > 0 for row in resumed.curves)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "short"),
    [
        ("balancer", {"epochs": 1, "generations": 1, "episodes": 1, "episode_jobs": 700}),
        ("dqn", {"epochs": 1, "epoch_steps": 700}),
    ],
)
def test_training_drops_no_job_however_many_the_fleet_holds(agent, short):
    """700 jobs of 1 s come at once to one shared core, so each ends after 700 s."""
    trace, fleet = js.Trace.of(np.arange(700) * 1e-6, np.ones(700)), js.Fleet([js.Group(1, discipline="shared")])
    last = js.train_dispatch(agent, trace, fleet, hyperparameters=short, held_out=trace).log[-1]
    assert last["held_out_mean_response"] == pytest.approx(700, rel=1e-3)
    # The Q-network's epoch is over before any job is.
    assert last["mean_response"] == pytest.approx(700 if agent == "balancer" else np.nan, rel=1e-3, nan_ok=True)


def stored_figures(run):
    return pd.DataFrame(js.compare(run, WORKLOAD, FLEET, streams=1, breakdown=False).rows[0]["per_seed"])


@pytest.mark.slow
def test_a_stored_balancer_acts_as_when_it_was_stored():
    run = DATA / "run-format-1-balancer"
    expected = pd.read_csv(run / "expected.csv")
    np.testing.assert_allclose(stored_figures(run)[expected.columns], expected, rtol=0.003)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "workload", "fleet"),
    [("airl", WORKLOAD, FLEET), ("ppo", REQUESTS, REPLICAS), ("balancer", REQUESTS, REPLICAS)],
    ids=["airl", "ppo on llm", "balancer on llm"],
)
def test_a_stored_unfinished_run_goes_on(tmp_path, agent, workload, fleet):
    folder, epochs = shutil.copytree(DATA / f"unfinished-format-1-{agent}-events", tmp_path / "run"), []
    first_loss = load_arrays(folder / "checkpoint.safetensors")["history/loss"][0, 0]
    options = {"hyperparameters": SMALL[agent], "progress": lambda done, _: epochs.append(done)}
    training = js.train_dispatch(agent, workload, fleet, out=folder, resume=True, **options)
    assert epochs == [2] and training.curves[0]["loss"] == first_loss and len(training.policies) == 1


def test_a_stored_run_on_a_trace_with_shared_prefixes_resumes(tmp_path):
    def record(requests=3, answer=5, **hashes):
        trace = js.Trace.of_tokens(range(requests), [1100] * requests, [answer] * requests, **hashes)
        return {"workload": _described(Setting(trace, REPLICAS))["workload"]}

    def resume(stored, version, given):
        (tmp_path / "run.json").write_text(json.dumps({"format": version, "kind": KIND, "settings": stored}))
        with run_folder(tmp_path, KIND, given, resume=True) as folder:
            assert folder == tmp_path

    # The digests are those that format 1 stored for these traces.
    shared, plain = (
        {"workload": {"jobs": 3, "sha256": digest}}
        for digest in (
            "692b2fc642904eb1043bd481e676bf3ab9bf2e946196253f7ab189122694674b",
            "7f4aa7092c5aaf3de9aeda54748a23ed0ffa35e10e3744154ad4efe5c4cd65ad",
        )
    )
    hashes = [[0, 1], [0, 1], [0, 2]]
    resume(plain, 1, record())
    resume({"settings": [plain, plain]}, 1, {"settings": [record(), record()]})
    with pytest.warns(js.InputWarning, match="not its contents"):
        resume(shared, 1, record(hash_ids=hashes))
    with pytest.warns(js.InputWarning), pytest.raises(js.InputError, match="jobs = 3, not 2"):
        resume(shared, 1, record(2, hash_ids=hashes[:2]))
    for stored, version, given in (
        (plain, 1, record(answer=6)),
        (record(), 2, record(hash_ids=hashes)),
        (record(hash_ids=hashes), 2, record(hash_ids=hashes, block_tokens=500)),
    ):
        with pytest.raises(js.InputError, match="sha256"):
            resume(stored, version, given)
