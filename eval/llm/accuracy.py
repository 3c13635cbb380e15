"""Simulate every public measurement with constants that were fitted without its model, and report the errors.

Run `python -m eval.llm.accuracy`. It writes its tables to eval/results, the picture for the manual, and the range of
speeds that `size --model` reports. No figure depends on the clock.
"""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jaxsched as js
from eval.llm import picture, routers
from eval.llm.measurements import REQUESTS_PER_CLIENT, SERVER, SHORTEST, runs, shared
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.model.llm.server import predicted_step
from jaxsched.dispatch.policies.registry import FIXED
from jaxsched.dispatch.simulate import simulate
from jaxsched.report.summary import metrics_of
from train.llm_roofline import fit

ROOT = Path(__file__).resolve().parents[2]
LENGTHS, BLOCK = 256, 16


@cache
def constants_without(model: str) -> dict[str, float]:
    return fit(runs().query("model != @model"))


def replicas(row: Any, pool: str = "", **keys: Any) -> js.Group:
    """With the engine's default limits, since few rows state theirs."""
    count, ways, copies = (int(getattr(row, pool + name)) for name in ("replicas", "tp", "dp"))
    keys |= {name: getattr(row, name) for name in ("model", "gpu", "precision", "kv_precision", "engine")}
    group = js.Group(count, discipline="llm", tensor_parallel=ways, data_parallel=copies, **keys)
    assert group.deployment
    step = predicted_step(group.deployment, group.role, constants_without(row.model))
    if row.polling_steps:
        decoding = step.seconds(0, row.concurrency, row.concurrency * row.input_tokens)
        step = step._replace(overhead=step.overhead + decoding * row.polling_steps / 2)
    return replace(group, step=step._asdict())


def clients(row: Any) -> js.Workload:
    """A closed loop. At peak throughput, every request has a client of its own.

    Clients whose requests are all alike would stay in step for ever, which the measured ones did not.
    """
    least, most = {"inferencex": (SHORTEST, 1.0), "nvidia": (0.9, 1.1)}.get(row.origin, (1.0, 1.0))
    shares = np.random.default_rng(0).uniform(least, most, (2, LENGTHS))
    inputs, outputs = np.round(shares * [[row.input_tokens], [row.output_tokens]])
    concurrency = int(row.requests if row.table == "peak-throughput" else row.concurrency)
    jobs = concurrency * (1 if row.table == "peak-throughput" else REQUESTS_PER_CLIENT)
    return js.Workload.of_tokens(inputs, outputs, concurrency=concurrency, jobs=jobs)


def light_load(row: Any) -> js.Trace:
    """A few prompts, repeated at random at a steady rate."""
    rng, count, tokens = np.random.default_rng(0), int(row.succeeded), round(row.input_tokens)
    hashes = [[prompt] * (tokens // BLOCK) for prompt in rng.integers(row.distinct_prompts, size=count).tolist()]
    arrival, sizes = np.sort(rng.uniform(0, count / row.rate, count)), np.full((count, 2), [tokens, row.output_tokens])
    return js.Trace.of_tokens(arrival, *sizes.T, hash_ids=hashes, block_tokens=BLOCK)


def predicted(row: Any) -> dict[str, float]:
    """Empty if the product refuses the row's description, or cannot fit its requests."""
    try:
        if row.split:
            groups = [replicas(row, "prefill_", role="prefill"), replicas(row, role="decode")]
        elif row.table == "light-load":
            groups = [replicas(row, slots=int(row.max_num_seqs), batch_tokens=int(row.max_num_batched_tokens))]
        else:
            groups = [replicas(row)]
    except js.InputError:
        return {}
    source, fleet = light_load(row) if row.table == "light-load" else clients(row), js.Fleet(groups)
    config = RunConfig(width=32 if fleet.is_split else 1)
    values = metrics_of(simulate([FIXED["least-request"]], source, fleet, config)[0], source, fleet).values
    times = {f"our_{name}_ms": 1000 * values[f"mean_{name}"] for name in ("tpot", "ttft")}
    return {} if values["too_large"] else times | {"our_output_tok_s": values["output_tokens_per_second"]}


def predictions() -> pd.DataFrame:
    table = runs().join(pd.DataFrame(map(predicted, runs().itertuples())))
    theirs = shared("reference/aiconfigurator.csv").set_index("row").add_prefix("aiconfigurator_")
    return table.join(theirs, on="row")


def kinds(table: pd.DataFrame) -> np.ndarray:
    return np.select([table["split"], table["mixture"]], ["split", "mixture"], "dense")


def errors(table: pd.DataFrame) -> pd.DataFrame:
    """Absolute relative errors, on all rows that we take and on those that AIConfigurator takes too."""
    table, rows = table.assign(kind=kinds(table)), []
    for figure in "tpot_ms", "ttft_ms", "output_tok_s":
        for (kind, vendor), given in table.dropna(subset=figure).groupby(["kind", "vendor"]):
            both = given.reindex(columns=[f"our_{figure}", f"aiconfigurator_{figure}"])
            ours, theirs = (both[name].div(given[figure]).sub(1).abs() for name in both)
            row = {"figure": figure, "kind": kind, "vendor": vendor, "rows": len(given), "refused": ours.isna().sum()}
            common = ours.notna() & theirs.notna()
            named = {"": ours, "common_": ours[common], "aiconfigurator_": theirs[common]}
            row |= {"common_rows": common.sum()}
            rows.append(row | {f"{name}p{p}": x.quantile(p / 100) for name, x in named.items() for p in (50, 90)})
    return pd.DataFrame(rows).round(3)


def errors_by_model(table: pd.DataFrame) -> pd.DataFrame:
    """Medians for each model: of our times over the measured ones, and of both tools' errors on the common runs."""
    table = table.dropna(subset=["our_tpot_ms", "tpot_ms"])
    tpot, theirs = (table[f"{tool}_tpot_ms"] / table["tpot_ms"] for tool in ("our", "aiconfigurator"))
    ratios = {"tpot_ratio": tpot, "ttft_ratio": table["our_ttft_ms"] / table["ttft_ms"]}
    common = {"common_p50": (tpot - 1).abs().where(theirs.notna()), "aiconfigurator_p50": (theirs - 1).abs()}
    models = pd.DataFrame(ratios | common).groupby([table["model"], table["split"]])
    return models.median().round(3).assign(rows=models.size(), common_rows=models["common_p50"].count()).reset_index()


def errors_after_scaling(table: pd.DataFrame) -> pd.DataFrame:
    """Of the time per token in closed loops, when each run in turn has scaled the other runs of its server.

    In a closed loop, all times are inversely proportional to a replica's `speed`.
    """
    closed = table.query("table in ('closed-loop', 'inferencemax')").dropna(subset="our_tpot_ms")
    closed = closed.assign(ratio=closed["our_tpot_ms"] / closed["tpot_ms"])[[*SERVER, "mixture", "ratio"]].reset_index()
    pairs = closed.merge(closed, on=[*SERVER, "mixture"]).query("index_x != index_y")
    weights = 1 / pairs.groupby("index_x")["index_x"].transform("size")  # so that each run counts once
    rows = []
    for mixture, some in pairs.groupby("mixture"):
        error = (some["ratio_x"] / some["ratio_y"] - 1).abs()
        p50, p90 = np.quantile(error, [0.5, 0.9], weights=weights[some.index], method="inverted_cdf")
        rows.append({"kind": "mixture" if mixture else "dense", "p50": p50, "p90": p90})
    return pd.DataFrame(rows).round(3)


def speed_ranges(table: pd.DataFrame) -> dict[str, list[float]]:
    speeds = (table["our_tpot_ms"] / table["tpot_ms"]).groupby(kinds(table))
    return {kind: speed.quantile([0.1, 0.9]).round(2).tolist() for kind, speed in speeds}


def main() -> None:
    table = predictions()
    results = {"llm-accuracy": errors(table), "llm-routers": routers.replayed(constants_without("llama-3-70b"))}
    results |= {"llm-scaled": errors_after_scaling(table), "llm-models": errors_by_model(table)}
    for name, result in results.items():
        result.to_csv(ROOT / f"eval/results/{name}.csv", index=False)
        print(result.to_string(index=False))
    (ROOT / "jaxsched/dispatch/model/llm/speed_range.json").write_text(json.dumps(speed_ranges(table)) + "\n")
    picture.predicted_against_measured(table).savefig(ROOT / "figures/llm-accuracy.png")


if __name__ == "__main__":
    main()
