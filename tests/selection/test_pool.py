"""Labels and live selection. A small pool stands in for the whole one, which is slow to compile."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxsched
from jaxsched import InputError, Instance
from jaxsched.batch.problems.registry import PAPER_PROBLEMS
from jaxsched.runtime import devices
from jaxsched.selection import labels as stored
from jaxsched.selection import live

NAMES = list(jaxsched.ALGORITHMS)
POOL = ["random", "greedy", "rr", "ff"]
SIZES = {"nodes": (2, 4), "tasks": 12}
PILE = jaxsched.Algorithm("pile", "makespan", lambda instance, key: (np.zeros(instance.max_tasks, int), 1))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The package has more algorithms than these labels, which the tests read without naming their pool."""
    place = tmp_path_factory.mktemp("labels")
    jaxsched.label_pool(110, place, algorithms=POOL, **SIZES)
    return place


def makespans(chunk):
    return jaxsched.generate_instances("makespan", 4, chunk, **SIZES)


def test_labels_are_the_pool_s_outcomes_and_cost_is_equation_12():
    instance = Instance.of("makespan", [3, 3, 2, 2, 2], 2)
    labels = jaxsched.label_pool(1, generate=lambda _: instance, algorithms=["rr", PILE, "ff"])
    examples = labels.examples(work_unit=0.5, draws=20)
    np.testing.assert_equal(examples.objective[0], [7, 12, np.nan])
    quality, work = examples.weights.T
    np.testing.assert_allclose(examples.costs[:, 0], np.log(1 + quality * 7 + work * 0.5 * 5))
    assert repr(labels).startswith("<Labels: 1 instances, 3 algorithms; labelled on")


def test_the_split_is_ten_to_one_with_no_instance_in_both(folder):
    labels = jaxsched.label_pool(110, folder, **SIZES)
    train, test = labels.split()
    assert (len(train), len(test)) == (500, 50) and not set(train.instances) & set(test.instances)
    assert train.problems.tolist() == [0, 1, 2, 3, 4] * 100
    assert (train.applicable[:, POOL.index("ff")] == (train.problems == PAPER_PROBLEMS.index("bin-packing"))).all()
    train, test = labels[np.r_[109, 1:110]].split()
    assert len(train) == 495 and not set(train.instances) & set(test.instances)


def test_killed_labelling_resumes_to_the_same_labels(tmp_path, monkeypatch):
    def kill(done, _):
        if done > 8:
            raise KeyboardInterrupt

    own = {"generate": makespans, "algorithms": ["random", "rr"]}
    whole = jaxsched.label_pool(12, **own)
    with pytest.raises(KeyboardInterrupt):
        jaxsched.label_pool(12, tmp_path, progress=kill, **own)
    calls, run_pools = [], stored.run_pools
    monkeypatch.setattr(stored, "run_pools", lambda groups, *a, **k: calls.append(len(groups)) or run_pools(groups, *a))
    np.testing.assert_equal(vars(jaxsched.label_pool(12, tmp_path, **own)), vars(whole))
    assert calls == [1]
    with pytest.raises(InputError, match="other instances"):
        jaxsched.label_pool(12, tmp_path, generate=lambda chunk: makespans(chunk + 1))

    # An accelerator labels all the chunks in one run.
    monkeypatch.setattr(stored, "devices", type("Gpu", (), {"on_cpu": lambda: False, "use": devices.use}))
    np.testing.assert_equal(vars(jaxsched.label_pool(12, **own)), vars(whole))
    assert calls == [1, 3]


def test_labels_of_other_settings_pools_or_formats_are_refused(folder, tmp_path):
    with pytest.raises(InputError, match=r"nodes = \[\[2, 4\]\], not \[\[2, 9\]\]"):
        jaxsched.label_pool(110, folder, nodes=(2, 9), tasks=12)
    with pytest.raises(InputError, match="another pool"):
        jaxsched.label_pool(110, folder, algorithms=NAMES, **SIZES)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    settings = json.loads((folder / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(settings | {"format": 99}))
    with pytest.raises(InputError, match="format 99"):
        jaxsched.label_pool(110, tmp_path, **SIZES)
    settings["settings"]["algorithms"].pop()
    (tmp_path / "run.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match="does not belong"):
        jaxsched.label_pool(110, tmp_path, **SIZES)


def test_the_shipped_selector_outlives_a_new_algorithm(tmp_path):
    shipped = jaxsched.load_selector()
    folder = shutil.copytree(Path(__file__).parents[1] / "data/labels-format-1", tmp_path / "labels")
    files = set(folder.iterdir())
    examples = jaxsched.label_pool(5, folder, nodes=3, tasks=8).examples()
    assert set(folder.iterdir()) == files  # reading takes no lock
    costs = np.column_stack([np.zeros(len(examples)), examples.costs])
    wider = jaxsched.Examples.of(examples.features, costs, examples.feature_names, ("pile", *examples.algorithms))
    paid = [jaxsched.compare_selectors(each, {"auto": shipped}).paid("auto") for each in (examples, wider)]
    np.testing.assert_equal(*paid)


def test_labels_of_the_first_counting_rule_grow_if_the_pool_has_no_metaheuristic(tmp_path):
    own = {"generate": makespans, "algorithms": ["rr"]}
    jaxsched.label_pool(4, tmp_path, **own)
    record = json.loads((tmp_path / "run.json").read_text())
    del record["settings"]["counting"]
    (tmp_path / "run.json").write_text(json.dumps(record | {"format": 1}))
    assert len(jaxsched.label_pool(12, tmp_path, **own)) == 12


def test_an_infeasible_outcome_is_never_a_label():
    with pytest.raises(InputError, match="breaks the capacity"):
        instance = Instance.of("makespan", [5, 5, 5], 2, capacity=6)
        jaxsched.label_pool(1, generate=lambda _: instance, algorithms=["rr"])


@pytest.mark.slow
def test_the_command_trains_on_the_pool_and_its_folder_serves_auto(folder, cli, tmp_path):
    command = "train", "selector", "--instances=110", "--nodes=2-4", "--tasks=12-12", "--labels", folder, "--seeds=1"
    rows = {row["selector"]: row for row in cli(*command, "--model=dn1", "--json", "--out", tmp_path / "dn").results}
    assert list(rows) == ["dn1", "rs", "gs", "rrs", "sbs", "vbs", "sfs", "single-best", "oracle"]
    assert 0 <= rows["dn1"]["regret"] < rows["single-best"]["regret"]
    tuning = "--model=model3", "--pretrained", tmp_path / "dn", "--partitions=2", "--out", tmp_path / "drl"
    assert cli(*command, *tuning, "--json").results[0]["regret"] < rows["single-best"]["regret"]

    large = Instance.of("makespan", np.arange(1, 121), 4)
    (pick,) = jaxsched.select_algorithms(large, selector=jaxsched.load_selector(tmp_path / "drl"))
    assert pick.outside[0].startswith("the number of tasks is 120, outside")
    (tmp_path / "tasks.csv").write_text("task,size\n" + "".join(f"t{i},{i}\n" for i in range(1, 121)))
    flags = "--problem", "makespan", "--nodes", 4, "--algorithm", "auto", "--selector", tmp_path / "drl", "--json"
    assert cli("solve", tmp_path / "tasks.csv", *flags).results[0]["algorithm"] == pick.algorithm


def test_live_partitions_run_only_what_is_chosen_and_pay_for_it(monkeypatch):
    ran, run_pool = [], live.run_pool
    monkeypatch.setattr(
        live,
        "run_pool",
        lambda parts, one, **k: ran.append((one.name, sum(map(len, parts)))) or run_pool(parts, one, **k),
    )
    system = [Instance.of("makespan", [4, 1, 4], 2), Instance.of("bin-packing", [6, 5, 4, 5], capacity=10)]
    system.append(Instance.of("makespan", [1, 2], 2))

    def rule(requests):
        return np.where(requests.problems == PAPER_PROBLEMS.index("makespan"), NAMES.index("rr"), NAMES.index("ff"))

    (done,) = jaxsched.run_selector(rule, [(system, [(1, 1), (1, 0), (0, 1)])], work_unit=2)
    assert ran == [("rr", 2), ("ff", 1)] and done.algorithms == ["rr", "ff", "rr"]
    assert [nodes.tolist() for nodes in done.assignments] == [[0, 1, 0], [0, 1, 0, 1], [0, 1]]
    np.testing.assert_allclose(done.costs, np.log1p([8 + 2 * 3, 2, 2 * 2]))


@pytest.mark.slow
def test_a_drl_selector_learns_live(small_dn3):
    partitions = ((jaxsched.generate_instances("makespan", 40, time, **SIZES), (1, 0)) for time in range(4))
    first, *_, last = jaxsched.run_selector("model2", partitions, algorithms=["random", "greedy", PILE])
    assert set(first.algorithms) == {"random", "greedy", "pile"} and set(last.algorithms) == {"greedy"}


def test_a_selector_of_ones_own_pool_and_features(tmp_path):
    """Each algorithm puts one task of four alone, which is right if that task is the large one."""

    def alone(task):
        return jaxsched.Algorithm(f"alone-{task}", "makespan", lambda x, key: (1 * (np.arange(x.max_tasks) == task), 1))

    def instance(large):
        return Instance.of("makespan", 1 + 8 * (np.arange(4) == large), 2)

    own = {"algorithms": [alone(1), alone(2)], "features": lambda one: {"second": one.sizes[1]}}
    for _ in ("labelled", "read"):
        examples = jaxsched.label_pool(2, tmp_path, generate=lambda _: [instance(1), instance(2)], **own).examples()
    assert examples.feature_names[-1] == "second" and examples.objective[:2].tolist() == [[9, 11], [11, 9]]
    table = jaxsched.Examples.of(examples.features[:, -1:], examples.costs, ["second"], examples.algorithms)
    selector, both = jaxsched.train_selector(table, "dn1", seeds=1), [instance(2), instance(1)]
    assert [pick.algorithm for pick in jaxsched.select_algorithms(both, (1, 0), selector, **own)] == [
        "alone-2",
        "alone-1",
    ]
    (done,) = jaxsched.run_selector(selector, [(both, (1, 0))], **own)
    np.testing.assert_allclose(done.costs, np.log1p([9, 9]))
    assert jaxsched.compare_selectors(examples, {"mine": selector}).summary().loc["mine", "regret"] == 0
    (odd,) = jaxsched.select_algorithms(Instance.of("makespan", [1, 50], 2), (1, 0), selector, **own)
    assert odd.outside == ("second is 50, outside the selector's training range, 1 to 9",)
    with pytest.raises(InputError, match="needs the feature 'second'"):
        jaxsched.select_algorithms(both, selector=selector, algorithms=own["algorithms"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"algorithms": ["greedy", "greedy"]}, "two algorithms of the pool are called 'greedy'"),
        ({"algorithms": ["lpt", PILE]}, "no algorithm of the pool applies to unrelated-makespan"),
        ({"algorithms": ["ff"], "generate": makespans}, "no algorithm of the pool applies to makespan"),
        ({"algorithms": ["rr"], "generate": makespans, "features": lambda one: [1]}, "must return a dict"),
        ({"algorithms": ["rr"], "generate": makespans, "features": lambda one: {"log_tasks": 1}}, "built-in feature"),
    ],
)
def test_a_bad_pool_or_feature_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        jaxsched.label_pool(1, **options)
