"""Policies that leave the simulator as ONNX files."""

from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest

import jaxsched as js
from jaxsched.formats import onnx_graph
from tests.learn.test_event_environments import FLEET, WORKLOAD

DATA = Path(__file__).parents[1] / "data"
LIMITED = js.Fleet([js.Group(2, "io", slots=2), js.Group(3, "compute", speed=1.5)], queue_limit=2, timeout=0.3)
SKEWED = js.Workload(jobs=2000, mix={"io": 0.7, "compute": 0.3})


def replay(path, seen):
    """The file's choices on observations [decisions, ...], with its memory kept as its manual says."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model, machines, chosen = onnxruntime.InferenceSession(path, options), seen["backlog"].shape[1], []
    memory = {
        one.name: np.zeros([machines if n == "machines" else n for n in one.shape], "i" if "int" in one.type else "f")
        for one in model.get_inputs()
        if one.name.endswith("memory")
    }
    for row in range(len(seen["backlog"])):
        inputs = {one.name: seen[one.name][row, ...] for one in model.get_inputs() if one.name not in memory}
        machine, *later = model.run(["machine", *(f"next_{name}" for name in memory)], inputs | memory)
        memory = dict(zip(memory, later, strict=True))
        chosen.append(machine)
    return np.array(chosen)


def decisions(policy, workload, fleet, steps):
    """What the policy is shown in a stream of the simulator, and what it chooses."""
    env = js.PureDispatchEnv(workload, fleet, inputs="balancer" if policy.tracks_jobs else "bounded")

    def step(carry, _):
        seen = env.policy_observation(carry[0])
        memory, machine = policy.act(policy.params, carry[1], seen, None)
        return (env.step_env(None, carry[0], machine, env.default_params)[1], memory), (seen, machine)

    first = env.reset_stream(0, 0)[1], policy.init(policy.params, env.num_actions)
    seen, chosen = jax.device_get(jax.lax.scan(step, first, length=steps)[1])
    return seen._asdict(), chosen


@pytest.mark.parametrize(
    ("policy", "workload", "fleet", "steps"),
    [
        pytest.param(DATA / "run-format-1-airl", SKEWED, None, 2000, marks=pytest.mark.short),
        pytest.param("scorer", SKEWED, None, 2000, marks=pytest.mark.short),
        pytest.param("shadow-price", SKEWED, None, 2000, marks=pytest.mark.slow),
        pytest.param(DATA / "run-format-1-ppo", SKEWED, LIMITED, 2000, marks=pytest.mark.slow),
        pytest.param(DATA / "run-format-1-balancer", WORKLOAD, FLEET, 50, marks=pytest.mark.slow),
    ],
)
def test_onnx_runtime_makes_the_simulators_choices(tmp_path, policy, workload, fleet, steps):
    exported = js.export_onnx(policy, tmp_path / "policy.onnx")
    seen, chosen = decisions(exported, workload, fleet, steps)
    assert (replay(tmp_path / "policy.onnx", seen) != chosen).mean() < 0.001


def loaded_states(count, machines):
    random = np.random.default_rng(0)
    seen = {name: random.exponential(2, (count, machines)).astype("f") for name in ("backlog", "execution")}
    seen |= {name: random.random((count, machines)) < 0.5 for name in ("match", "usable")}
    seen |= {name: np.full(count, 0.2, "f") for name in ("length", "deadline", "gap")}
    return seen | {"slots": np.ones((count, machines), "i")}


@pytest.mark.parametrize("policy", [DATA / "run-format-1-airl", lambda seen: seen.execution.argmin()])
def test_a_file_never_chooses_an_unusable_machine(tmp_path, policy):
    js.export_onnx(policy, tmp_path / "policy.onnx")
    seen = loaded_states(500, 10)
    seen["usable"][0] = False
    chosen, any_usable = replay(tmp_path / "policy.onnx", seen), seen["usable"].any(axis=1)
    assert seen["usable"][np.arange(500), chosen][any_usable].all() and (chosen[~any_usable] == -1).all()


def test_a_policy_with_whole_numbers_in_a_memory_that_does_not_start_at_zero(tmp_path):
    def act(params, memory, seen, key):
        turn, taken = memory
        machine = jax.lax.cond(taken[turn % seen.machines] < 2, lambda: turn % seen.machines, lambda: 0)
        return (turn + 1, taken.at[machine].add(1)), machine

    policy = js.Policy(act, lambda _, machines: (2**24 + 1, jnp.zeros(machines, int)))
    js.export_onnx(policy, tmp_path / "policy.onnx")
    seen = loaded_states(10, 4) | {"usable": np.ones((10, 4), bool)}
    assert replay(tmp_path / "policy.onnx", seen).tolist() == [1, 2, 3, 0, 1, 2, 3, 0, 0, 0]


def test_a_memory_of_tables_and_a_rule_that_sorts_and_loops_serve_any_fleet(tmp_path):
    def act(params, memory, seen, key):
        waits, weights = memory  # the last three of each machine; and three numbers, as a checked fleet has machines
        waits = jnp.roll(waits, 1, axis=0).at[0].set(seen.wait)
        cost, _ = jax.lax.scan(lambda total, row: (total / 2 + row[0] * row[1], None), seen.execution, (waits, weights))
        return (waits, weights), jnp.round(cost, 1).argsort()[1]

    policy = js.Policy(act, lambda _, machines: (np.zeros((3, machines)), np.ones(3)))
    js.export_onnx(policy, tmp_path / "policy.onnx")
    seen = loaded_states(20, 6) | {"usable": np.ones((20, 6), bool)}
    waits = np.concatenate([np.zeros((2, 6)), seen["backlog"]])
    cost = seen["execution"] / 8 + waits[2:] / 4 + waits[1:-1] / 2 + waits[:-2]
    np.testing.assert_array_equal(replay(tmp_path / "policy.onnx", seen), cost.round(1).argsort(kind="stable")[:, 1])


def test_a_network_with_attention_and_a_rule_that_reads_tokens(tmp_path):
    network = nn.Sequential([nn.Dense(4), nn.LayerNorm(), nn.MultiHeadAttention(2), nn.elu, nn.Dense(1), nn.softplus])
    weights = network.init(jax.random.key(0), np.ones((3, 2)))

    def route(seen):
        table = jnp.stack([seen.wait, jnp.array([0.5, 2, 1])[seen.kv_used % 3]], axis=1)
        return seen.lowest(network.apply(weights, table)[:, 0])

    js.export_onnx(route, tmp_path / "policy.onnx")
    names = [one.name for one in onnxruntime.InferenceSession(tmp_path / "policy.onnx").get_inputs()]
    assert names == ["backlog", "execution", "match", "slots", "usable", "length", "deadline", "gap", "kv_used"]


def test_take_reads_along_any_axis_and_fills_what_is_out_of_range():
    def read(wait, table, index):
        return [
            jnp.take(wait, index),
            jnp.take(wait, index[0]),
            jnp.take(wait > 1, index[2]),
            jnp.take(table, index, axis=0, fill_value=-7),
            jnp.take(table, index.reshape(2, 2), axis=1),
            jnp.take(table, index[2], axis=1),
            table[:, index],
            table[index],
        ]

    inputs = {"wait": np.arange(5, dtype="f"), "table": np.arange(24, dtype="f").reshape(3, 4, 2)}
    inputs["index"] = np.int32([3, -1, 9, -8])
    any_fleet = jax.ShapeDtypeStruct(jax.export.symbolic_shape("machines"), "f")
    traced, expected = jax.make_jaxpr(read)(any_fleet, inputs["table"], inputs["index"]), jax.jit(read)(**inputs)
    model = onnx_graph.to_model(traced, list(inputs), [f"out{number}" for number in range(len(expected))], ())
    found = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, np.asarray(theirs), strict=True)


def test_a_file_that_differs_from_its_policy_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setitem(onnx_graph.PLAIN, "add", "Sub")
    with pytest.raises(js.InputError, match="differs from it"):
        js.export_onnx("earliest-finish", tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_exported_is_refused_with_the_cause(cli, tmp_path):
    path = tmp_path / "policy.onnx"
    for policy, message in [
        ("random", "draws random numbers"),
        (lambda seen: jax.lax.cummax(seen.wait).argmax(), "uses JAX's `cummax`"),
        (lambda seen: seen.lowest(seen.wait * np.arange(8)), "one size of fleet, pass --machines"),
        (lambda seen: jnp.stack([seen.wait[i] for i in range(len(seen.wait))]).argmin(), "pass --machines"),
        (js.load_run(DATA / "run-format-1-balancer").policies[0], "--tokens or --no-tokens"),
    ]:
        with pytest.raises(js.InputError, match=message):
            js.export_onnx(policy, path)
    assert "--index" in cli("export", "scorer", "--index", 1, "--onnx", path).refusal
    assert cli("export", "round-robin", "--onnx", path).code == 0
    assert "--overwrite" in cli("export", "round-robin", "--onnx", path).refusal
