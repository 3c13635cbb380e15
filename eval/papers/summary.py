"""From samples to means, 95% intervals and paired differences.

Seeds and workloads are crossed: every seed meets every workload. The variance of their grand mean is taken as that of
the seeds' means over their number, plus that of the workloads' means over theirs. This counts the interaction twice,
so an interval is, if anything, a little wide.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

Margins = dict[str, pd.Series]  # "seed" and "workload", each by its index
SAMPLE = ["margin", "index", "value"]
CURVES = ["partition", "epoch"]  # rows that have one are points of a curve, and are not paired
# By experiment: a column, and those of its values with which each of the others is paired.
PAIRED: dict[str, tuple[str, Sequence[object]]] = {
    **dict.fromkeys(("airl-rate", "airl-jobs", "airl-machines"), ("method", ("airl", "dqn", "triage", "bound"))),
    "airl-tradeoff": ("method", ("airl", "triage", "bound")),
    "airl-imitation": ("method", ("weight-0",)),
    "airl-gap": ("method", ("airl",)),
    "airl-authors": ("method", ("airl",)),
    "airl-ablation": ("method", ("dqn", "dueling")),
    "airl-tuning": ("method", ("dqn",)),
    "hccms-training": ("method", ("dn3",)),
    "hccms-ex0": ("subsystems", (1,)),
    "hccms-ex1": ("method", ("dn3", "dn3-plain", "vbs")),
    "hccms-ex2": ("method", ("model1", "vbs")),
    "hccms-ex3": ("method", ("dn3", "dn3-plain", "model1", "model2", "model3", "vbs")),
    "hccms-capacities": ("method", ("dn3", "model1", "vbs")),
    "hccms-budget": ("method", ("dn3", "vbs")),
}


def half_width(sources: Iterable[Any]) -> float:
    """Of the 95% interval for a sum of independent means, by Welch and Satterthwaite; for one mean it is Student's."""
    samples = [np.asarray(source, float) for source in sources if len(source) > 1]
    if not samples:
        return np.nan
    variances, counts = np.array([(sample.var(ddof=1) / len(sample), len(sample)) for sample in samples]).T
    if not (total := variances.sum()):
        return 0.0
    return float(stdtrit(1 / ((variances / total) ** 2 / (counts - 1)).sum(), 0.975) * np.sqrt(total))


def mean(margins: Margins) -> float:
    return float(margins["workload" if "workload" in margins else "seed"].mean())


def paired_half_width(own: Margins, other: Margins, factor: float = 1.0) -> float:
    """Of own - factor x other. A margin is paired where both have the same indices, and is else independent."""
    sources = []
    for name in own.keys() | other.keys():
        a, b = own.get(name, pd.Series()), factor * other.get(name, pd.Series())
        sources += [a - b] if a.index.equals(b.index) else [a, b]
    return half_width(sources)


def _groups(samples: pd.DataFrame) -> Iterator[tuple[dict[str, Any], Margins]]:
    keys = [column for column in samples if column not in SAMPLE]
    for values, rows in samples.set_index("index").groupby(keys, dropna=False, sort=False):
        margins = {name: rows["value"][rows["margin"] == name] for name in rows["margin"].unique()}
        yield dict(zip(keys, values, strict=True)), margins


def means(samples: pd.DataFrame) -> pd.DataFrame:
    """A row for each setting, method and metric."""
    return pd.DataFrame(
        keys
        | {"mean": mean(margins), "ci": half_width(margins.values())}
        | {"seeds": len(margins.get("seed", [0])), "workloads": len(margins.get("workload", [0]))}
        for keys, margins in _groups(samples)
    )


def pairs(samples: pd.DataFrame, column: str, against: Sequence[object]) -> pd.DataFrame:
    """Each value of `column` less, and over, each of `against`. A ratio's interval is by the delta method."""
    curves = [name for name in CURVES if name in samples]
    groups = list(_groups(samples[samples[curves].isna().all(axis=1)].drop(columns=curves)))
    found = {tuple(keys.values()): margins for keys, margins in groups}
    rows = []
    for keys, own in groups:
        for reference in against:
            other = found.get(tuple((keys | {column: reference}).values()))
            if other is None or other is own or "workload" not in own | other:
                continue
            a, b = mean(own), mean(other)
            row = {"against": reference, "difference": a - b, "difference_ci": paired_half_width(own, other)}
            ratio = {"ratio": a / b, "ratio_ci": paired_half_width(own, other, a / b) / abs(b)} if b else {}
            rows.append(keys | row | ratio)
    return pd.DataFrame(rows)


def summarize(name: str, samples: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """An experiment's summary tables, by file name."""
    paired = {f"{name}-paired": pairs(samples, *PAIRED[name])} if name in PAIRED else {}
    return paired | {name: means(samples)}
