"""`calibrate`, on logs that a plain loop wrote with known coefficients, and on two measured runs of vLLM."""

import json
import warnings
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsched as js
from jaxsched.dispatch.analysis.step_fit import USUAL, fit_step, relative_errors
from tests.dispatch.plain_llm import Replica, Request, serve

# Tokens are few and dear, so that the plain loop is quick.
STEP = {"base": 0.02, "prefill_token": 1e-3, "sequence": 1.5e-3, "kv_token": 4e-5, "overhead": 0.015}
SERVER = '[[group]]\ncount = 1\ndiscipline = "llm"\nslots = 16\nbatch_tokens = 64\n'
FLEET = js.Fleet([js.Group(1, discipline="llm", slots=16, batch_tokens=64)])
VLLM_NAMES = {
    "arrival": "queued_ts",
    "input_tokens": "input_toks",
    "output_tokens": "output_toks",
    "first_token": "first_token_ts",
    "end": "last_token_ts",
}


def served(arrival, inputs, outputs, replica=(16, 64, None, STEP)):
    requests = [Request(*one) for one in zip(arrival.tolist(), inputs.tolist(), outputs.tolist(), strict=True)]
    serve(requests, [Replica(*replica)], lambda *_: 0)
    return pd.DataFrame({role: [getattr(request, role) for request in requests] for role in VLLM_NAMES})


@cache
def varied_log():
    """Spells of few and of many requests, with short prompts and with long ones."""
    rng, number = np.random.default_rng(0), np.arange(120)
    gaps = rng.exponential(np.where(number // 10 % 2, 0.1, 1.2))
    inputs = rng.integers(1, np.where(number // 20 % 2, 200, 20))
    return served(gaps.cumsum(), inputs, rng.integers(1, 40, 120))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("server.toml").write_text(SERVER)
    varied_log().to_csv("log.csv", index=False)
    return tmp_path


def fitted(log, fleet=FLEET):
    log.to_csv("other.csv", index=False)
    return js.calibrate(js.read_trace("other.csv"), fleet)


@given(seed=st.integers(0, 10**6), guess=st.sampled_from([0.2, 1, 5]))
def test_the_search_finds_the_coefficients_of_linear_times_despite_outliers(seed, guess):
    rng = np.random.default_rng(seed)
    truth = USUAL * 10 ** rng.uniform(-3, 0) * rng.uniform(0.3, 3, 5)
    counts = rng.exponential(1 / USUAL, (200, 5))
    measured = counts @ truth * np.where(np.arange(200) < 10, 5, 1)
    fit = fit_step(lambda step: relative_errors(counts @ step, measured), 2 * truth[0] * guess, lambda: None)
    np.testing.assert_allclose([*fit.step.values()], truth, rtol=0.01)
    assert fit.undetermined == ()


def test_the_command_finds_the_coefficients_and_writes_a_fleet_that_replays_the_log(folder, cli):
    ran = cli("calibrate", "log.csv", "--fleet", "server.toml", "--out", "new/fitted.toml", "--json")
    assert [row["figure"] for row in ran.results] == ["mean_ttft", "p99_ttft", "mean_response", "p99_response"]
    later = varied_log()[60:]
    assert ran.results[2]["measured"] == pytest.approx((later["end"] - later["arrival"]).mean())
    assert all(row["requests"] == 60 and abs(row["error"]) < 0.03 for row in ran.results)
    assert "warning" not in ran.err
    fleet = js.read_fleet("new/fitted.toml")
    assert fleet.groups[0].step == json.loads(ran.out)["step"] == pytest.approx(STEP, rel=0.05)
    assert replace(fleet.groups[0], step=None) == FLEET.groups[0]
    (row,) = js.compare("round-robin", js.read_trace("log.csv"), fleet).rows
    assert row["mean_response"] == pytest.approx((varied_log()["end"] - varied_log()["arrival"]).mean(), rel=0.01)
    assert Path("new/fitted.calibration.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_rows_without_times_are_load_and_the_rest_of_the_fleet_is_kept(folder):
    log = varied_log().copy()
    log.loc[1::2, ["first_token", "end"]] = np.nan
    other = js.Group(2, "old", discipline="llm", step="llama-2-70b-8xa100")
    fleet = js.Fleet([other, replace(FLEET.groups[0], count=3, speed=2, max_jobs=1)], queue_limit=0)
    with pytest.warns(js.InputWarning, match="has 3 replicas, and the log is taken to be that of one"):
        result = fitted(log, fleet)
    assert result.step == pytest.approx({name: 2 * seconds for name, seconds in STEP.items()}, rel=0.1)
    assert result.fleet == replace(fleet, groups=[other, replace(fleet.groups[1], step=result.step)])
    assert "Requests without measured times (60) count as load." in result.notes


@pytest.mark.slow
def test_the_error_is_of_requests_that_the_fit_did_not_see(folder):
    """The second half's times are doubled. A fit that had seen them would not miss them by half."""
    log = varied_log().copy()
    for role in ("first_token", "end"):
        log.loc[60:, role] += (log[role] - log["arrival"])[60:]
    with pytest.warns(js.InputWarning) as warned:
        result = fitted(log)
    assert [row["error"] for row in result.rows] == pytest.approx([-0.5] * 4, abs=0.02)
    assert any("off on requests that were not fitted" in str(one.message) for one in warned)


@pytest.mark.slow
def test_equal_requests_that_never_overlap_cannot_tell_the_coefficients_apart(folder):
    with pytest.warns(js.InputWarning, match="cannot tell .*sequence"):
        result = fitted(served(np.arange(120) * 10.0, np.full(120, 50), np.full(120, 20)))
    assert {"base", "sequence"} <= set(result.undetermined)
    assert all(abs(row["error"]) < 0.01 for row in result.rows)


@pytest.mark.slow
def test_an_overhead_that_the_log_cannot_show_is_not_made_up(folder):
    step = {"base": 0.01, "prefill_token": 1e-4, "sequence": 0, "kv_token": 0}
    log = served(np.arange(120) * 10.0, 5 + np.arange(120) % 7 * 8, 3 + np.arange(120) % 5, (16, 64, None, step))
    with warnings.catch_warnings(action="ignore", category=js.InputWarning):
        assert fitted(log).step == pytest.approx(step, rel=0.02, abs=1e-6)


@pytest.mark.slow
def test_a_log_with_only_ends_is_fitted_to_those(folder):
    with pytest.warns(js.InputWarning) as warned:
        result = fitted(varied_log().drop(columns="first_token"))
    assert "the log has no first_token times" in str(warned[0].message)
    assert {row["figure"]: abs(row["error"]) < 0.03 for row in result.rows} == dict.fromkeys(
        ["mean_response", "p99_response"], True
    )


@pytest.mark.parametrize(
    ("change", "server", "message"),
    [
        (lambda log: log, "[[group]]\ncount = 1", 'discipline = "llm"'),
        (lambda log: log, SERVER * 2, "give every group a step, except"),
        (lambda log: log, SERVER + "kv_tokens = 100", "so kv_tokens cannot be 100"),
        (lambda log: log[:3], SERVER, "at least 4 requests"),
        (lambda log: log.drop(columns=["first_token", "end"]), SERVER, "no measured times; pass --column first_token"),
        (lambda log: log[["arrival"]].assign(length=1), SERVER, "no token counts; pass --column input_tokens"),
        (lambda log: log.assign(first_token=log["first_token"] + 1e9, end=log["end"] + 1e9), SERVER, "on one clock"),
    ],
)
def test_what_cannot_be_fitted_is_refused_with_its_cause(change, server, message, folder, cli):
    change(varied_log()).to_csv("log.csv", index=False)
    Path("server.toml").write_text(server)
    assert message in cli("calibrate", "log.csv", "--fleet", "server.toml", "--out", "fitted.toml").refusal
    assert not Path("fitted.toml").exists()


def test_no_input_and_no_other_file_is_written_over(folder, cli):
    Path("link.toml").symlink_to("server.toml")
    Path("mine.toml").write_text("mine")
    Path("fitted.calibration.png").write_text("mine")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    command = "calibrate", "log.csv", "--fleet", "server.toml", "--out"
    for out in ("server.toml", "link.toml", "log.csv"):
        assert "is an input" in cli(*command, out, "--overwrite").refusal
    for out in ("mine.toml", "fitted.toml"):
        assert "exists; name another file, or pass --overwrite" in cli(*command, out).refusal
    assert "is a folder" in cli(*command, ".").refusal
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "limits"), [("rtx4090", {"slots": 256, "kv_tokens": 41408}), ("rtxpro6000", {"slots": 128})]
)
def test_the_first_half_of_a_real_run_predicts_the_second(gpu, limits, shared):
    log = js.read_trace(shared / f"data/llm/vllm-{gpu}-llama-8b.jsonl", VLLM_NAMES)
    blind = {
        name: np.where(np.arange(300) < 150, getattr(log, name), np.nan)
        for name in ("measured_ttft", "measured_response")
    }
    with warnings.catch_warnings(action="ignore", category=js.InputWarning):
        fleet = js.calibrate(replace(log, **blind), js.Fleet([js.Group(1, discipline="llm", **limits)])).fleet
        preset = js.Fleet([replace(fleet.groups[0], step=f"llama-3.1-8b-{gpu}")])
        for one in fleet, preset:
            later = js.compare("round-robin", log, one, records=True).table("jobs")[150:]
            for name in ("ttft", "response"):
                predicted, measured = later[name], getattr(log, f"measured_{name}")[150:]
                assert predicted.mean() == pytest.approx(measured.mean(), rel=0.05)
                assert predicted.quantile(0.99) == pytest.approx(np.quantile(measured, 0.99), rel=0.05)
