"""Every experiment at a tiny size, with the manual's own methods added."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxsched
from eval import reproduce
from eval.papers import airl, hccms, selectors, subsystems, summary
from eval.papers.methods import Method
from eval.papers.run import Run
from eval.papers.sizes import TINY
from figures import draw_papers
from figures.draw_papers import TABLES
from figures.drawing.results import read_csv, read_results, where
from figures.drawing.style import looks_of

ROOT = Path(__file__).parents[2]


def run(out, *arguments):
    reproduce.main(["--tiny", "--out", str(out), *map(str, arguments)])


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    path = tmp_path_factory.mktemp("user") / "mine.py"
    pages = "".join((ROOT / f"docs/{paper}.md").read_text(encoding="utf-8") for paper in reproduce.PAPERS)
    path.write_text("\n".join(re.findall(r"```python mine.py\n(.*?)```", pages, re.DOTALL)))
    return path


@pytest.fixture(scope="module")
def whole(tmp_path_factory, mine):
    """Each network costs a compile, so one of each kind stands for the rest."""
    out = tmp_path_factory.mktemp("whole")
    added = "--policy", f"{mine}:best_fit", "--algorithm", f"{mine}:quickest", "--selector", f"{mine}:linear"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hccms, "NETWORKS", ("dn3",))
        patch.setattr(hccms, "MODELS", ("model1",))
        run(out, *added, "--learner", f"{ROOT}/train/tuned_triage.py:tuned_triage")
    return out


@pytest.fixture(scope="module")
def results(whole):
    return read_results(whole / "summary")


@pytest.fixture
def refusal(capsys):
    def refused(*arguments):
        with pytest.raises(SystemExit) as stop:
            run(*arguments)
        assert stop.value.code == 2
        return capsys.readouterr().err.splitlines()[-1]

    return refused


@pytest.mark.slow
def test_every_experiment_is_measured_and_drawn(whole, results):
    assert {name.removesuffix("-paired") for name in results} == set(reproduce.EXPERIMENTS)
    assert {experiment for experiment, _ in (draw_papers.PICTURES | TABLES).values()} == set(reproduce.EXPERIMENTS)
    for name in reproduce.EXPERIMENTS:
        assert np.isfinite(results[name]["mean"]).all(), name
        assert (read_csv(whole / "samples" / f"{name}.csv")["size"] == "tiny").all()
    for name in draw_papers.PICTURES:
        assert (whole / "figures" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (whole / "figures" / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    for name in TABLES:
        markdown, latex = ((whole / "figures" / f"{name}.{kind}").read_text() for kind in ("md", "tex"))
        assert len({line.count("|") for line in markdown.splitlines()}) == 1 and "nan" not in markdown
        assert not re.search(r"(?<!\\)[%_]", latex)
    assert (read_csv(whole / "usage.csv")["peak_gb"] > 0).all()


@pytest.mark.slow
def test_a_users_methods_are_in_every_picture_that_they_belong_in(whole, results):
    looks = looks_of(["best_fit", "linear", "quickest", "tuned_triage"])
    added = {"airl-rate": "best_fit", "airl-tradeoff": "tuned_triage"}
    added |= {name: "linear" for name in draw_papers.PICTURES if name.startswith("hccms")} | {"hccms-ex0": "quickest"}
    for name, method in added.items():
        (legend,) = draw_papers.PICTURES[name][1](results, looks).legends
        assert method in [text.get_text() for text in legend.get_texts()], name
        if name in TABLES:
            assert method.replace("_", r"\_") in (whole / "figures" / f"{name}.tex").read_text()
    assert where(results["hccms-pool"], method="oracle", algorithm="quickest")["mean"].item() > 0


@pytest.mark.filterwarnings("ignore:queues grow")
@pytest.mark.slow
def test_dispatch_figures_are_those_of_compare(whole, results):
    workload = jaxsched.Workload(25, mix={"io": 0.9, "compute": 0.1}, jobs=100)
    folder = whole / "models" / airl.SKEWED_JOBS.name / "airl-default"
    found = jaxsched.compare([folder, "suitable"], workload, streams=4, seed=airl.EVALUATION_SEED, breakdown=False)
    rows = where(results["airl-jobs"], io_jobs=0.9, metric="mean_response").set_index("method")
    assert rows["mean"][["airl", "suitable"]].tolist() == pytest.approx([row["mean_response"] for row in found.rows])
    assert rows["ci"]["suitable"] == pytest.approx(found["suitable"]["mean_response_ci"])
    assert rows["seeds"][["airl", "suitable"]].tolist() == [2, 1]
    below = where(results["airl-jobs-paired"], against="bound")
    assert len(below) == 5 * 6 and (below["difference"] <= 1e-6).all()


def test_a_users_learner_is_trained_for_each_seed_and_setting_and_forms_one_row(tmp_path):
    calls = []

    def learner(workload, fleet, seed):
        calls.append((workload.mix["io"], seed))
        return ("triage", "earliest-finish")[seed]

    small = Run(tmp_path, TINY, learners=[Method("own", learner)])
    samples = pd.concat(airl.references(small, airl.SKEWED_JOBS, ["triage", "earliest-finish"]))
    rows = where(summary.means(samples), metric="success_rate").set_index("method")
    assert calls == [(0.9, 0), (0.9, 1)]
    assert rows["mean"]["own"] == pytest.approx(rows["mean"][["triage", "earliest-finish"]].mean())
    assert rows["seeds"]["own"] == 2 and rows["ci"]["own"] > 3 * rows["ci"]["triage"]


def test_a_larger_budget_reaches_every_stage_and_leaves_the_other_algorithms():
    pool = {name: selectors.with_more_generations(each, 10) for name, each in jaxsched.ALGORITHMS.items()}
    assert [each.settings["generations"] for each in (pool["aco-ga"], pool["aco-ga"].start)] == [500, 120]
    assert pool["aco-ga"].start is pool["aco"] and pool["mlpts"] is jaxsched.ALGORITHMS["mlpts"]


@pytest.mark.slow
def test_looking_costs_a_unit_of_work_for_each_size():
    batches = [jaxsched.generate_instances(name, 1, nodes=3, tasks=7) for name in ("makespan", "unrelated-balance")]
    examples = jaxsched.label_pool(2, generate=lambda _: batches, algorithms=["random"]).examples(0.5, 1)
    np.testing.assert_allclose(
        selectors.price_of_looking(examples, 0.5), examples.weights[:, 1] * 0.5 * [7, 21], rtol=1e-5
    )


@pytest.mark.slow
def test_selectors_meet_unseen_instances_and_their_totals_add_up(whole, results, mine):
    pool = ["random", "rr", reproduce.methods.algorithm(f"{mine}:quickest").value]
    labels = {
        name: jaxsched.label_pool(110 if name == "training" else 20, whole / "labels" / name, algorithms=pool, **given)
        for name, given in selectors.SCENARIOS.items()
    }
    trained_on = set(labels.pop("training").instances)
    assert not any(trained_on & set(each.instances) for each in labels.values())
    rows = where(results["hccms-ex3"], scenario="larger")
    totals = where(rows, metric="total_cost").set_index("method")["mean"]
    assert totals["oracle"] == pytest.approx(np.nanmin(labels["larger"].examples(1.0, 1).costs, axis=1).sum())
    by_partition = where(rows, metric="cost").groupby("method")["mean"].sum()
    np.testing.assert_allclose(by_partition[totals.index], totals, rtol=1e-6)
    np.testing.assert_allclose(where(rows, metric="regret")["mean"], totals - totals["oracle"], atol=1e-3)
    charged = where(rows, metric="charged_cost").set_index("method")["mean"] - totals
    assert set(charged.index[charged > 1e-3]) == {"dn3", "model1", "linear", "oracle"}


@pytest.mark.slow
def test_a_stopped_run_goes_on_to_the_same_results(whole, mine, tmp_path, monkeypatch):
    flags, measure = ("hccms-ex0", "--algorithm", f"{mine}:quickest"), subsystems.measure
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(subsystems, "measure", lambda *given: measure(*given) if given[2] == 1 else 1 / 0)
        run(tmp_path, *flags)
    kept = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.csv")}
    assert kept and not (tmp_path / "summary").exists()
    run(tmp_path, *flags)
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    for name in ("samples/hccms-ex0.csv", "summary/hccms-ex0.csv", "summary/hccms-ex0-paired.csv"):
        assert (tmp_path / name).read_bytes() == (whole / name).read_bytes()


@pytest.mark.slow
def test_summaries_are_made_again_from_the_samples_alone(whole, tmp_path, refusal):
    assert "no samples" in refusal(tmp_path, "--summarize")
    shutil.copytree(whole / "samples", tmp_path / "samples")
    run(tmp_path, "--summarize", "airl-gap")
    for name in ("summary/airl-gap.csv", "summary/airl-gap-paired.csv", "figures/airl-gap.md"):
        assert (tmp_path / name).read_bytes() == (whole / name).read_bytes()


@pytest.mark.slow
def test_only_a_new_or_edited_method_runs(whole, mine, tmp_path, capsys):
    out, edited = tmp_path / "out", tmp_path / "edited.py"
    shutil.copytree(whole, out, ignore=shutil.ignore_patterns("summary", "figures"))
    edited.write_text("def best_fit(seen):\n    return seen.lowest(seen.backlog + 1e3 * ~seen.match)\n")
    capsys.readouterr()
    folder = out / "models" / airl.BALANCED.name / "airl-default"
    run(out, "airl-rate", "--algorithm", f"{mine}:quickest", "--policy", f"{edited}:best_fit", "--policy", folder)
    ran = [line.split("/")[1].split("@")[0] for line in capsys.readouterr().err.splitlines()]
    assert ran == ["best_fit", "airl-default"] * 5
    rows = where(read_csv(out / "summary/airl-rate.csv"), rate=25).set_index("method")[["mean", "ci", "seeds"]]
    for added, same in (("best_fit", "suitable"), ("airl-default", "airl")):
        np.testing.assert_allclose(rows.loc[added], rows.loc[same], rtol=1e-5)


@pytest.mark.slow
def test_other_settings_are_refused(whole, mine, tmp_path, refusal):
    assert "added_algorithms = ['quickest" in refusal(whole)
    settings = json.loads((whole / "settings.json").read_text())
    for name in ("size", "dispatch_seeds", "jax", "jaxsched_code", "experiment_code"):
        (tmp_path / "settings.json").write_text(json.dumps(settings | {name: "other"}))
        assert f"made with {name} = other, not" in refusal(tmp_path, "--algorithm", f"{mine}:quickest")
    (tmp_path / "settings.json").write_text("{")
    assert "damaged" in refusal(tmp_path)
    (tmp_path / "settings.json").rename(tmp_path / "notes.txt")
    assert "holds other files" in refusal(tmp_path)


@pytest.mark.slow
def test_results_of_different_runs_are_not_drawn_together(results, tmp_path):
    with pytest.raises(jaxsched.InputError, match="no summary CSV"):
        draw_papers.draw(tmp_path, tmp_path)
    results["airl-rate"].to_csv(tmp_path / "airl-rate.csv", index=False)
    pd.read_csv(ROOT / "eval/results/papers/airl/airl-jobs.csv").to_csv(tmp_path / "airl-jobs.csv", index=False)
    with pytest.raises(jaxsched.InputError, match="different settings"):
        draw_papers.draw(tmp_path, tmp_path)


def test_an_unknown_experiment_lists_the_known_ones(tmp_path, refusal):
    message = refusal(tmp_path / "out", "airl", "ex9")
    assert "'ex9'" in message and all(name in message for name in reproduce.EXPERIMENTS)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flag", "name", "cause"),
    [
        ("--policy", "absent", "no policy called 'absent'"),
        ("--selector", "absent", "defines nothing called 'absent'"),
        ("--learner", "number", "is no learner"),
        ("--selector", "number", "is no selector"),
        ("--algorithm", "dn3", "is not a jaxsched.Algorithm"),
        ("--selector", "dn3", "already a method called 'dn3'"),
        ("--algorithm", "formula", "rename '=SUM(A1)'"),
    ],
)
def test_a_bad_method_is_refused_before_any_work(flag, name, cause, tmp_path, refusal):
    source = "import jaxsched\nnumber, dn3, formula = 3, print, jaxsched.Algorithm('=SUM(A1)', 'makespan', print)\n"
    (tmp_path / "bad.py").write_text(source)
    assert cause in refusal(tmp_path / "out", flag, f"{tmp_path / 'bad.py'}:{name}")
    assert "no FILE.py:NAME" in refusal(tmp_path / "out", flag, f"{tmp_path / 'gone.py'}:{name}")
    assert not (tmp_path / "out").exists()
