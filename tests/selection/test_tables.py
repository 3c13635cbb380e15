import csv
import shutil

import numpy as np
import pandas as pd
import pytest

import jaxsched
from jaxsched import InputError, InputWarning
from jaxsched.formats.outcomes import describe_examples, read_outcomes

FEATURES = "instance,density,size\n007,0.5,10\nb,,2000\n=c,0.25,30\n"
COSTS = "instance,exact,quick\nb,9.5,2\n=c,1,3\n007,4,4\n"
SCENARIO = {
    "description.txt": """performance_measures: [seconds]
performance_type: [runtime]
maximize: [false]
algorithm_cutoff_time: 100
default_steps: [cheap]
feature_steps:
  cheap: {provides: [size, kind]}
  dear: {provides: [probe]}
""",
    "algorithm_runs.arff": """@relation runs
@attribute instance_id string
@attribute repetition numeric
@attribute algorithm string
@attribute seconds numeric
@attribute runstatus {ok, timeout, crash}
@data
b,1,x,100,timeout
b,1,y,?,crash
'a, one',1,y,7,ok
'a, one',1,x,2,ok
'a, one',2,x,4,ok
""",
    "feature_values.arff": """@relation features
@attribute instance_id string
@attribute repetition numeric
@attribute probe numeric
@attribute kind {easy, hard}
@attribute size numeric
@data
'a, one',1,1,easy,5
b,1,1,hard,?
""",
    "cv.arff": "@relation cv\n@attribute instance_id string\n@attribute repetition numeric\n@attribute fold numeric\n"
    "@data\nb,1,1\n'a, one',1,2\nb,2,2\n'a, one',2,1\n",
}


def tables(folder, features=FEATURES, costs=COSTS):
    (folder / "features.csv").write_bytes(features.encode())
    (folder / "costs.csv").write_bytes(costs.encode())
    return folder / "features.csv", folder / "costs.csv"


def scenario(folder, *edits):
    files = dict(SCENARIO)
    for name, old, new in edits:
        assert old in files[name]
        files[name] = files[name].replace(old, new)
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())
    return folder


@pytest.mark.parametrize(
    "costs",
    [
        COSTS,
        "\ufeffMy runs;;\r\nInstance;quick;exact\r\nb;2;9,5\r\n;;\r\n=c;3;1\r\n007;4;4\r\n",
        ",instance,exact,quick\n0,b,9.5,2\n1,=c,1,3\n2,007,4,4\n",
        "Unnamed: 0,instance,exact,quick\n0,b,9.5s,2s\n1,=c,1000ms,3s\n2,007,4s,4s\n",
        "file,exact,quick\nb,9.5,2\n=c,1,3\n007,4,4\n",
        "instance,algorithm,s\nb,exact,9\nb,exact,10\nb,quick,2\n=c,exact,1\n=c,quick,3\n007,quick,4\n007,exact,4\n",
    ],
)
def test_tables_are_joined_on_their_instances_however_they_were_saved(tmp_path, costs):
    examples = jaxsched.read_examples(*tables(tmp_path, costs=costs))
    assert examples.instances.tolist() == ["007", "=c", "b"] and examples.algorithms == ("exact", "quick")
    np.testing.assert_array_equal(examples.features, [[0.5, 10], [0.25, 30], [np.nan, 2000]])
    np.testing.assert_array_equal(examples.costs, [[4, 4], [1, 3], [9.5, 2]])


def test_the_header_may_have_the_empty_corner_that_pandas_writes(tmp_path):
    examples = jaxsched.read_examples(*tables(tmp_path, ",size\n007,10\nb,20\n=c,30\n"))
    assert examples.features.tolist() == [[10], [30], [20]]


def test_text_becomes_a_feature_for_each_word(tmp_path):
    features = "instance,family,path\n007,SAT,/a\nb,,/b\n=c,graph,/c\n"
    costs = "instance,exact,quick,remark\nb,9.5,2,slow\n=c,1,3,\n007,4,4,tie\n"
    with pytest.warns(InputWarning, match="path is left out"), pytest.warns(InputWarning, match="left out: remark"):
        examples = jaxsched.read_examples(*tables(tmp_path, features, costs))
    assert (examples.feature_names, examples.algorithms) == (("family=graph", "family=sat"), ("exact", "quick"))
    np.testing.assert_array_equal(examples.features, [[0, 1], [1, 0], [np.nan, np.nan]])


def test_scores_can_be_maximized(tmp_path):
    paths = tables(tmp_path, "id,size\na,1\n", "id,algorithm,accuracy\na,forest,0.9\na,tree,0.7\n")
    examples = read_outcomes(*paths, maximize=True)
    assert (examples.costs.tolist(), examples.measure) == ([[-0.9, -0.7]], "minus score")
    assert describe_examples(examples, *paths) == (
        "Read 1 instance from features.csv and costs.csv, with 1 feature (size) and 2 algorithms (forest, tree). "
        "The mean minus score is -0.8, and lower is better."
    )
    with pytest.raises(InputError, match="--maximize"):
        jaxsched.read_examples(*paths)


def test_an_algorithm_that_does_not_apply_must_be_marked_so(tmp_path):
    with pytest.raises(InputError, match="penalty for a timeout"):
        jaxsched.read_examples(*tables(tmp_path, costs=COSTS.replace("9.5", "")))
    with pytest.raises(InputError, match="no run of y on b"):
        jaxsched.read_examples(*tables(tmp_path, "id,n\na,1\nb,2\n", "id,algorithm,time\na,x,1\na,y,2\nb,x,3\n"))
    examples = jaxsched.read_examples(*tables(tmp_path, costs=COSTS.replace("9.5", "N/A")))
    assert examples.applicable.tolist() == [[True, True], [True, True], [False, True]]


@pytest.mark.parametrize(
    ("features", "costs", "cause"),
    [
        (FEATURES + "d,1,1\n", COSTS, "features.csv has instance 'd', which .*costs.csv lacks"),
        (FEATURES, COSTS + "d,1,1\ne,1,1\n", "costs.csv has instance 'd' and 1 more"),
        (FEATURES + "b,1,1\n", COSTS, "row 5: instance 'b' is on an earlier row"),
        (FEATURES, COSTS.replace("9.5", "timeout"), "row 2: exact 'timeout' is not a number"),
        (FEATURES, COSTS.replace("9.5,2", "-,-"), "'b' has no cost at all"),
        (FEATURES, COSTS.replace("quick", "exact"), "two columns are called 'exact'"),
        (FEATURES, "instance,exact\nb,1\n=c,1\n007,4\n", "at least two algorithms"),
        (COSTS, COSTS, "a cost cannot be a feature"),
        ("instance,size\n", COSTS, "no rows"),
    ],
)
def test_bad_tables_name_the_cause(tmp_path, features, costs, cause):
    with pytest.raises(InputError, match=cause):
        jaxsched.read_examples(*tables(tmp_path, features, costs))


@pytest.mark.parametrize(
    "edits",
    [
        [],
        [("description.txt", "[cheap]", "[cheap, code]\nalgorithm_feature_steps: {code: {provides: [lines]}}")],
        [("cv.arff", "\n", "\r\n"), ("cv.arff", "@relation", "\ufeff% note\n@RELATION"), ("cv.arff", " n", "\tn")],
    ],
)
def test_a_scenario_worked_by_hand(tmp_path, edits):
    examples = jaxsched.read_examples(scenario(tmp_path, *edits))
    assert (examples.measure, examples.feature_names) == ("PAR10", ("size", "kind=easy", "kind=hard"))
    np.testing.assert_array_equal(examples.costs, [[3, 7], [1000, 1000]])
    np.testing.assert_array_equal(examples.features, [[5, 1, 0], [np.nan, 0, 1]])
    assert examples.folds.tolist() == [2, 1]


def test_a_quality_to_maximize_becomes_a_cost(tmp_path):
    edits = ("description.txt", "[runtime]", "[solution_quality]"), ("description.txt", "false", "true")
    with pytest.warns(InputWarning, match="1 failed runs"):
        examples = jaxsched.read_examples(scenario(tmp_path, *edits))
    assert examples.measure == "minus seconds" and examples.costs.tolist() == [[-3, -7], [-100, -2]]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (("algorithm_runs.arff", "b,1,y,?,crash\n", ""), "no run of y on b"),
        (("algorithm_runs.arff", "y,7,ok", "y,?,ok"), "is ok with seconds nan"),
        (("algorithm_runs.arff", "y,7,ok", "y,seven,ok"), "algorithm_runs.arff is not valid ARFF.* line 10"),
        (("algorithm_runs.arff", "',2,x", "',1,x"), "two rows for a, one"),
        (("feature_values.arff", "b,1", "c,1"), "feature_values.arff has instance 'c'"),
        (("feature_values.arff", "size", "bulk"), "no attribute 'size'"),
        (("cv.arff", "b,1,1\n", ""), "has instance 'b', which .*cv.arff lacks"),
        (("description.txt", "100", "'?'"), "algorithm_cutoff_time"),
        (("description.txt", "[cheap]", "[cheap"), "not YAML"),
    ],
)
def test_a_bad_scenario_names_the_cause(tmp_path, edit, cause):
    with pytest.raises(InputError, match=cause):
        jaxsched.read_examples(scenario(tmp_path, edit))


def test_single_best_and_oracle_are_the_published_ones(shared):
    reference = pd.read_csv(shared / "reference/aslib.csv")
    for row in reference.itertuples():
        examples = jaxsched.read_examples(shared / "data/aslib" / row.scenario)
        costs = jaxsched.compare_selectors(examples, subsystems=len(examples)).summary()["mean_cost"]
        assert costs["oracle"] == pytest.approx(row.virtual_best_par10, abs=1e-3)
        assert costs["single-best"] == pytest.approx(row.single_best_par10, abs=1e-3)
    assert len(reference) == 3


@pytest.mark.slow
def test_the_command_on_a_public_scenario(shared, cli, tmp_path):
    source = shared / "data/aslib/MAXSAT12-PMS"
    ran = cli("train", "selector", "--model", "dn1", "--seeds", 1, "--aslib", source, "--out", tmp_path / "a", "--json")
    rows = {row["selector"]: row for row in ran.results}
    assert rows["dn1"]["gap_closed"] > 0.75 and rows["oracle"]["mean_cost"] == pytest.approx(3127.236, abs=1e-3)
    shutil.copytree(source, tmp_path / "b", ignore=shutil.ignore_patterns("feature_values.arff"))
    assert (
        "no feature_values.arff" in cli("train", "selector", "--aslib", tmp_path / "b", "--out", tmp_path / "c").refusal
    )


def test_the_command_on_two_tables(quadrants, cli, tmp_path):
    examples, out = quadrants(300), tmp_path / "run"
    index = pd.Index([f"=row{i}" for i in range(300)], name="instance")
    features = pd.DataFrame(examples.features, index, examples.feature_names).assign(fold=np.arange(300) % 3)
    costs = pd.DataFrame(examples.costs, index, ["a", "$b^$", "[c]", "=d", "e"]).fillna(9)
    paths = tables(tmp_path, features.to_csv(), costs.to_csv())
    command = (
        "train",
        "selector",
        "--model",
        "dn1",
        "--seeds",
        2,
        "--features",
        paths[0],
        "--costs",
        paths[1],
        "--out",
        out,
    )
    first = cli(*command, "--json").results
    rows = {row["selector"]: row for row in first}
    assert rows["oracle"]["mean_cost"] == pytest.approx(costs.min(axis=1).mean())
    assert rows["single-best"]["mean_cost"] == pytest.approx(costs.mean().min())
    assert rows["dn1"]["gap_closed"] > 0.7 and len(rows["dn1-seeds"]["per_seed"]) == 2
    with (out / "decisions.csv").open() as file:
        decisions = list(csv.DictReader(file))
    assert np.mean([float(row["dn1_cost"]) for row in decisions]) == pytest.approx(rows["dn1"]["mean_cost"])
    assert not any(cell.startswith("=") for row in decisions for cell in row.values())
    assert jaxsched.load_selector(out).feature_names == ("huge", "plain", "tiny")

    assert "--resume" in cli(*command).refusal
    (out / "fold-1.safetensors").unlink()
    assert cli(*command, "--resume", "--json").results == first
    assert "cross-validated on 3 folds" in cli(*command, "--resume").out
    assert "seed = 0, not 1" in cli(*command, "--resume", "--seed", 1).refusal


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "dn4"], "choose from dn1"),
        (["--features", "f.csv"], "go together"),
        (["--features", "f.csv", "--costs", "c.csv"], "f.csv cannot be read"),
        (["--aslib", "nowhere"], "nowhere is not a folder"),
        (["--aslib", "nowhere", "--work-unit", 2], "--work-unit is for the batch pool"),
        (["--work-unit", -1], "positive number, not -1"),
        (["--nodes", "many"], "--nodes takes a range"),
        (["--nodes", "9-2"], "cannot range from 9 to 2"),
        (["--nodes", "2-101"], "tasks cannot range"),
        (["--tasks", "2-50000"], "at most"),
        (["--instances", 10**9], "label from 1 to"),
    ],
)
def test_a_bad_flag_is_refused_before_anything_is_written(cli, tmp_path, flags, cause):
    assert cause in cli("train", "selector", "--out", tmp_path / "run", *flags).refusal
    assert not (tmp_path / "run").exists()


def from_text(folder, features, costs):
    for name, text in (("features.csv", features), ("costs.csv", costs)):
        (folder / name).write_text(text)
    return read_outcomes(folder / "features.csv", folder / "costs.csv")


@pytest.mark.parametrize("numbering", ["", "id"])
def test_tables_join_on_names_and_not_on_row_numbers(tmp_path, numbering):
    features, costs = f"{numbering},dataset,rows\n0,a,10\n1,b,20\n", f"{numbering},dataset,x,y\n0,b,3,4\n1,a,1,2\n"
    examples = from_text(tmp_path, features, costs)
    assert (examples.features.tolist(), examples.costs.tolist()) == ([[10], [20]], [[1, 2], [3, 4]])


@pytest.mark.parametrize(("header", "mend"), [("a,1,2", "add a header"), ("instance,acc_x,acc_y", "--maximize")])
def test_a_header_that_may_mislead_is_refused(tmp_path, header, mend):
    with pytest.raises(InputError, match=mend):
        from_text(tmp_path, "instance,rows\nb,10\nc,20\n", f"{header}\nb,3,4\nc,1,2\n")
