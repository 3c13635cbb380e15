"""A researcher's own network and own learner, and the log that every run keeps."""

import runpy
import struct

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from tensorboardX.proto.event_pb2 import Event

import jaxsched as js
from jaxsched.learn.fingerprint import is_same_code
from jaxsched.learn.networks import network_fingerprint
from tests.learn.test_training import SHORT, TINY, same_weights

pytestmark = pytest.mark.filterwarnings("ignore:queues grow")

CODE = """
import flax.linen as nn, jax, jax.numpy as jnp, jaxsched

class Net(nn.Module):
    widths: list = (8,)

    @nn.compact
    def __call__(self, table):
        for width in self.widths:
            table = nn.gelu(nn.Dense(width)(table))
        return nn.Dense(1)(table)[:, 0], nn.Dense(1)(table.mean(axis=0))[0]

class Bandit(jaxsched.DispatchLearner):
    "Learns each machine's mean reward from first jobs that it sends at random."

    epochs: int = 2
    updates: int = 64
    rate: float = 0.2

    def init(self, env, key):
        return jnp.zeros(env.num_actions)

    def update(self, env, means, step, key):
        machine = jax.random.randint(key, (), 0, env.num_actions)
        reward = env.step(key, env.reset(key)[1], machine)[2]
        error = reward - means[machine]
        return means.at[machine].add(self.rate * error), {"loss": error**2, "reward": reward}

    def weights(self, means):
        return means

    def scores(self, means, observation):
        return means
"""
LIGHT = js.Workload(rate=0.2, jobs=200, mix={"": 1}, mean_length=1, deadline=0.7)
ONE_FAST = js.Fleet([js.Group(1, speed=speed) for speed in (0.5, 2, 1)])


@pytest.fixture
def own(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    return runpy.run_path(tmp_path / "mine.py")


def quickly(job):
    return -job.execution


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "short"),
    [
        ("airl", SHORT | {"discount": 0, "learning_rate": 0.02}),
        ("ppo", {"epochs": 1, "updates": 20, "streams": 16, "horizon": 16, "discount": 0}),
        ("balancer", TINY["scorer"]),
    ],
)
def test_an_own_network_trains_loads_and_exports(cli, own, tmp_path, agent, short):
    network, run = own["Net"]([8]), tmp_path / "run"
    training = js.train_dispatch(
        agent, LIGHT, ONE_FAST, network=network, hyperparameters=short, reward=quickly, out=run
    )
    assert training.log[-1]["held_out_reward"] > -0.7  # -0.5 on the fast machine, and -1 on the next
    assert same_weights(js.load_run(run, network).policies[0], training.policies[0])
    assert training.policies[0].machines == (3 if agent == "airl" else None)
    assert "@FILE.py:Net" in cli("export", run, "--onnx", tmp_path / "own.onnx").refusal
    assert cli("export", f"{run}@{tmp_path}/mine.py:Net", "--onnx", tmp_path / "own.onnx").code == 0
    with pytest.raises(js.InputError, match="does not belong"):
        js.load_run(run, own["Net"]([9]))


def events_in(path):
    """TensorBoard's format: each record has a length and a checksum before it, and a checksum after it."""
    content = path.read_bytes()
    while content:
        (length,) = struct.unpack("<Q", content[:8])
        yield Event.FromString(content[12 : 12 + length])
        content = content[16 + length :]


def test_an_own_learner_gets_seeds_checkpoints_and_logs(own, tmp_path):
    def train(**options):
        return js.train_dispatch(own["Bandit"](), LIGHT, ONE_FAST, seeds=2, reward=quickly, **options)

    def interrupt(done, total):
        raise KeyboardInterrupt

    run, heard = tmp_path / "run", []
    with pytest.raises(KeyboardInterrupt):
        train(out=run, progress=interrupt)
    resumed, whole = train(out=run, resume=True, callback=heard.append, tensorboard=True), train()
    assert same_weights(resumed.policies[1], whole.policies[1]) and not same_weights(*whole.policies)
    assert heard == resumed.log[16:] and [row["step"] for row in heard[:8]] == list(range(72, 129, 8))
    pd.testing.assert_frame_equal(pd.read_csv(run / "log.csv"), pd.DataFrame(resumed.log), rtol=1e-5)
    assert resumed.log[-1]["held_out_reward"] == pytest.approx(-0.5, abs=0.01)
    assert resumed.curves[-1]["success_rate"] == resumed.log[-1]["held_out_success_rate"]

    events = events_in(run / "tensorboard/seed=1/events.out.tfevents.jaxsched")
    losses = {
        event.step: event.summary.value[0].simple_value for event in events if event.summary.value[0].tag == "loss"
    }
    assert losses == pytest.approx({row["step"]: row["loss"] for row in resumed.log if row["seed"] == 1})
    train(out=run, overwrite=True)
    assert not list(run.glob("tensorboard/*/*"))


@pytest.mark.slow
def test_the_command_trains_a_grid_of_an_own_learner(cli, own, tmp_path):
    code, flags = f"{tmp_path}/mine.py:Bandit", ("--fleet=3", "--rate=1", "--jobs=100", "--streams=4", "--json")
    trained = cli(
        "train", "dispatch", "--agent", code, "--grid=rate=0,0.3", "--tensorboard", *flags, "--out", tmp_path / "run"
    ).results
    loaded = cli("compare", "--policy", f"{tmp_path}/run@{code}", *flags).results
    assert sorted(path.name for path in (tmp_path / "run/tensorboard").iterdir()) == [
        "rate=0 seed=0",
        "rate=0.3 seed=0",
    ]
    assert len(loaded) == 2 and [row["success_rate"] for row in loaded] == [row["success_rate"] for row in trained[:2]]


def test_code_that_fits_a_runs_weights_but_scores_otherwise_is_refused(own, tmp_path):
    class Bandit(own["Bandit"]):
        epochs = 1  # with no annotation

    options = {"workload": LIGHT, "fleet": ONE_FAST, "reward": quickly, "out": tmp_path / "run"}
    assert len(js.train_dispatch(Bandit(), **options).curves) == 1
    assert len(js.load_run(tmp_path / "run", Bandit()).policies) == 1
    with pytest.raises(js.InputError, match=r"mine\.py:NAME"):
        js.compare(f"{tmp_path}/run@{tmp_path}/mine.py")
    Bandit = type("Bandit", (Bandit,), {"scores": lambda self, means, observation: -means})  # noqa: N806
    with pytest.raises(js.InputError, match="gives other scores"):
        js.load_run(tmp_path / "run", Bandit())
    with pytest.raises(js.InputError, match="gives other scores"):
        js.train_dispatch(Bandit(), **options, resume=True)


def test_a_networks_fingerprint_tells_its_activation():
    relu, gelu, again = (
        network_fingerprint(nn.Sequential([nn.Dense(8), activation, nn.Dense(1), jnp.squeeze]), 10, 12)
        for activation in (nn.relu, nn.gelu, lambda x: jnp.maximum(x, 0))
    )
    assert is_same_code(relu, again) and not is_same_code(relu, gelu)


def test_rounding_does_not_change_a_deep_networks_fingerprint():
    def deep(activation):
        layers = [layer for _ in range(8) for layer in (nn.Dense(256), activation)]
        return network_fingerprint(nn.Sequential([*layers, nn.Dense(1), jnp.squeeze]), 10, 12)

    assert is_same_code(deep(jnp.tanh), deep(lambda x: jax.lax.reduce_precision(jnp.tanh(x), 8, 7)))


def test_mistakes_in_own_code_are_named(own):
    class Growing(own["Bandit"]):
        def update(self, env, means, step, key):
            return jnp.append(means, 0), {}

    class Keyed(own["Bandit"]):
        def init(self, env, key):
            return jax.random.key(0)

        def update(self, env, state, step, key):
            return state, {}

    for agent, options, message in [
        ("dqn", {"network": nn.Dense(1)}, r"a score for each machine, of shape \[10\]; it gave \[10, 1\]"),
        ("ppo", {"network": nn.Sequential([nn.Dense(1), np.squeeze])}, "and the state's value"),
        ("scorer", {"network": nn.BatchNorm(True)}, "'params' and no other"),
        ("dqn", {"network": own["Net"]}, "an instance"),
        ("dqn", {"network": own["Net"](), "grid": {"hidden": [2, 3]}}, "built-in network"),
        ("dqn", {"tensorboard": True}, "needs `out`"),
        ("dqn", {"reward": lambda job: job.success - job.energy}, "busy_watts"),
        ("dqn", {"reward": lambda job: job.deadline - job.wait, "workload": js.Workload(deadline=None)}, "not finite"),
        (Growing(), {}, "keep its state's shapes"),
        (Keyed(), {}, "typed key"),
        (js.DispatchLearner(), {}, "no method init"),
    ]:
        with pytest.raises(js.InputError, match=message):
            js.train_dispatch(agent, **options)
