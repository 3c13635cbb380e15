"""Fitting an LLM server's step times to its own request log."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np

from jaxsched.api.calibrate_summary import scaled_speed
from jaxsched.api.cautions import warn
from jaxsched.dispatch.analysis.step_fit import ROUNDS, TERMS, StepFit, fit_step, relative_errors
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.engine.outcome import COMPLETED
from jaxsched.dispatch.model.fleet import Fleet, Group
from jaxsched.dispatch.policies.registry import FIXED
from jaxsched.dispatch.simulate import Progress, simulate
from jaxsched.dispatch.workloads.trace import Trace
from jaxsched.errors import InputError
from jaxsched.formats.fleets import write_fleet
from jaxsched.formats.llm_summary import Summary
from jaxsched.report.calibration import (
    CalibrationData,
    Check,
    calibration_picture,
    calibration_text,
    error_grid,
    error_rows,
)
from jaxsched.report.results import Row
from jaxsched.report.words import duration, listed
from jaxsched.runtime import devices
from jaxsched.runtime.files import refuse_inputs, replacing

FEWEST_TIMED = 4
MOST_FITTED = 2000  # rows, from the first that has a time
MARGIN = 500  # rows on either side of those, which are simulated as their load
POOR_ERROR = 0.1
LONGEST_BASE = 2.0  # seconds; a longer step suggests that the log's times are in another unit
LONGEST_FIRST_ANSWER = 86400

Times = Mapping[str, np.ndarray]  # "ttft", "response" or both: [requests] seconds


def picture_path(out: Path) -> Path:
    return out.with_name(f"{out.stem}.calibration.png")


def check_outputs(out: Path, overwrite: bool) -> None:
    """Refuse to write the fleet file `out` and its picture over an input or, without `overwrite`, over any file."""
    if out.is_dir():
        raise InputError(f"{out} is a folder; name the fleet file to write, such as {out / 'fitted.toml'}")
    refuse_inputs(paths := (out, picture_path(out)))
    for path in paths:
        if path.exists() and not overwrite:
            raise InputError(f"{path} exists; name another file, or pass --overwrite")


class Calibration(CalibrationData):
    """What `calibrate` found.

    `fleet` has the fitted `step`, and `undetermined` names the coefficients that the log does not tell from the others.
    `rows` has a dict for each figure that was checked, with the keys of `jaxsched calibrate --json`.
    """

    def __repr__(self) -> str:
        return calibration_text(self)

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the fleet file NAME.toml, and for a log the picture NAME.calibration.png."""
        check_outputs(out := Path(path), overwrite)
        out.parent.mkdir(parents=True, exist_ok=True)
        about = ["Written by jaxsched calibrate.", *self.notes, *self.warnings, "", str(error_grid(self))]
        write_fleet(self.fleet, out, comment="\n".join(about))
        if self._check:
            with replacing(picture_path(out)) as scratch:
                calibration_picture(self._check).savefig(scratch)


def _group_to_fit(fleet: Fleet) -> Group:
    if not fleet.is_llm:
        raise InputError('calibrate needs a fleet file whose [[group]] has discipline = "llm" and the server\'s slots')
    if fleet.is_split:
        raise InputError("calibrate fits a replica that both prefills and decodes; remove role from the fleet file")
    groups = [group for group in fleet.groups if group.step is None] or fleet.groups
    if len(groups) > 1:
        raise InputError("a log is of one kind of server; give every group a step, except the one that is to be fitted")
    return groups[0]


def _measured_times(log: Trace, group: Group) -> Times:
    """The kinds of time that the log has. Whatever shows that it cannot be this server's is refused."""
    if not isinstance(log, Trace) or log.input_tokens is None or log.output_tokens is None:
        raise InputError("the log has no token counts; pass --column input_tokens=NAME --column output_tokens=NAME")
    columns = {"ttft": log.measured_ttft, "response": log.measured_response}
    times = {name: seconds for name, seconds in columns.items() if seconds is not None and (seconds > 0).any()}
    if not times:
        raise InputError("the log has no measured times; pass --column first_token=NAME --column end=NAME")
    if (soonest := max(np.nanmin(seconds) for seconds in times.values())) > LONGEST_FIRST_ANSWER:
        raise InputError(
            f"no request took less than {duration(soonest)}; arrival, first_token and end must be on one clock, "
            "and in seconds unless you pass --time-unit"
        )
    tokens = (log.input_tokens + log.output_tokens)[_timed(times)].max()
    if tokens > (room := group.server.kv_tokens if group.model else group.kv_tokens or tokens):
        raise InputError(f"the server answered a request of {tokens:,} tokens, so kv_tokens cannot be {room}")
    return times


def _timed(times: Times) -> np.ndarray:
    """The indices of the requests that have a measured time."""
    return np.flatnonzero(np.isfinite(list(times.values())).any(axis=0))


def _whole_step(replica: Group, fitted: Mapping[str, float]) -> dict[str, float]:
    """A model's further terms, such as its experts', are not fitted."""
    known = replica.deployment.step()._asdict() if replica.deployment else {}
    return {name: float(f"{seconds:.4g}") for name, seconds in known.items() if seconds} | dict(fitted)


def _predict(log: Trace, replica: Group, fitted: Mapping[str, float]) -> Times:
    fleet = Fleet([replace(replica, step=_whole_step(replica, fitted))])
    (totals,) = simulate([FIXED["round-robin"]], log, fleet, RunConfig(recorded=1))
    assert totals.outcomes is not None and totals.details is not None
    completed = np.asarray(totals.outcomes.status) == COMPLETED
    times = {"ttft": totals.details["ttft"], "response": np.asarray(totals.outcomes.response)}
    return {name: np.where(completed, seconds, np.nan)[:, 0].astype(float) for name, seconds in times.items()}


def _with_decoding(times: Times) -> Times:
    """The time from first to last token shows the steps of decoding, however long the request queued."""
    return {**times, "decoding": times["response"] - times["ttft"]} if len(times) == 2 else times


def _decode_seconds(times: Times, output_tokens: np.ndarray) -> float:
    """A rough guess at a step of decoding, from the quicker requests."""
    steps = {"decoding": np.maximum(output_tokens - 1, 1), "response": output_tokens, "ttft": np.full(1, 3)}
    each = next(times[name] / steps[name] for name in steps if name in times and (times[name] > 0).any())
    return float(np.quantile(each[each > 0], 0.25))


def _fit(log: Trace, replica: Group, times: Times, stop: int, after_round: Callable[[], None]) -> StepFit:
    """Fit the times of the requests before `stop`. The others, and those without times, are still load."""
    start, stop_load = max(int(_timed(times)[0]) - MARGIN, 0), stop + MARGIN
    part, fitted = log.part(start, stop_load), np.arange(log.jobs) < stop
    wanted = {name: np.where(fitted, x, np.nan)[start:stop_load] for name, x in _with_decoding(times).items()}
    known = {name: np.isfinite(seconds) for name, seconds in wanted.items() if (seconds > 0).any()}
    if not known:
        raise InputError("the log's first requests all took no time; skip them with --window or --where")

    def errors_of(values: np.ndarray) -> np.ndarray:
        predicted = _with_decoding(_predict(part, replica, dict(zip(TERMS, values.tolist(), strict=False))))
        return np.concatenate([relative_errors(predicted[name][at], wanted[name][at]) for name, at in known.items()])

    assert part.output_tokens is not None
    return fit_step(errors_of, _decode_seconds(wanted, part.output_tokens), after_round)


def _notes(log: Trace, timed: np.ndarray, fitted: np.ndarray) -> list[str]:
    notes = [
        f"The step is fitted to {len(fitted):,} requests of {log.origin.get('trace', 'the log')}. The errors are those "
        f"of a fit to the first {len(fitted) // 2:,} alone, on the requests after them."
    ]
    if len(fitted) < len(timed):
        notes.append(f"Only {MOST_FITTED:,} rows of a log are fitted; --window chooses others.")
    if untimed := log.jobs - len(timed):
        notes.append(f"Requests without measured times ({untimed:,}) count as load.")
    if log.skipped:
        notes.append(f"Rows that were skipped ({log.skipped:,}) are no part of the load.")
    return notes


def _several_replicas(group: Group) -> list[str]:
    mend = "if it has the requests of several, keep one's with --where"
    return [f"the fleet has {group.count} replicas, and the log is taken to be that of one; {mend}"] * (group.count > 1)


def _cautions(fit: StepFit, rows: list[Row], times: Times, group: Group) -> list[str]:
    found = _several_replicas(group)
    for name, role in ("ttft", "first_token"), ("response", "end"):
        if name not in times:
            found.append(f"the log has no {role} times, so {name} is neither fitted nor checked; see --column {role}=")
    if names := fit.undetermined:
        found.append(
            f"the log cannot tell {listed(names)} apart from the other coefficients: quite different values fit it "
            "as well, so predictions for another load or other lengths may be far off; "
            "use a log with both idle and busy spells, and both short and long prompts"
        )
    worst = max(rows, key=lambda row: np.nan_to_num(abs(row["error"])))
    if abs(worst["error"]) > POOR_ERROR:
        found.append(
            f"the {worst['figure'].replace('_', ' ')} is {abs(worst['error']):.0%} off on requests that were not "
            "fitted; check that slots, batch_tokens and kv_tokens are the server's, and that the log has all its load"
        )
    if fit.step["base"] / group.speed > LONGEST_BASE:
        found.append(f"a step takes {duration(fit.step['base'])}; if the log's times are not seconds, pass --time-unit")
    return found


def _scale(summary: Summary, fleet: Fleet, group: Group, replica: Group) -> Calibration:
    if group.model is None and group.step is None:
        raise InputError(
            "a summary can only scale a prediction; give the group a model and a gpu, or save each request"
        )
    speed, rows = scaled_speed(summary, replica)
    fleet = replace(fleet, groups=[replace(one, speed=speed) if one is group else one for one in fleet.groups])
    note = f"The speed is set so that the time per token is that of {summary.name}. The first token is a check."
    warned = warn(_several_replicas(group))
    return Calibration(fleet, {"speed": speed}, (), rows, [note], warned, None)


def calibrate(
    log: Trace | Summary, fleet: Fleet, *, device: str = "auto", progress: Progress | None = None
) -> Calibration:
    """Fit `step` to one server's requests, or `speed` to a benchmark's summary. docs/llm.md gives the method.

    `log` is from `read_trace`, with token counts and the roles `first_token` and `end`. `fleet` gives the server's
    `slots`, `batch_tokens` and `kv_tokens`; of several groups, the one without a `step` is fitted. `device` is `auto`,
    `cpu` or `gpu`, and `progress(done, total)` is called as the work goes on.
    """
    group = _group_to_fit(fleet)
    # The log begins at the server, so whatever the fleet puts before it is left out.
    replica = replace(group, count=1, max_jobs=None, mtbf=None, mttr=None)
    if isinstance(log, Summary):
        with devices.use(device):
            return _scale(log, fleet, group, replica)
    times = _measured_times(log, group)
    timed = _timed(times)
    if len(fitted := timed[timed < timed[0] + MOST_FITTED]) < FEWEST_TIMED:
        raise InputError(
            f"calibrate needs measured times for at least {FEWEST_TIMED} requests within {MOST_FITTED:,} rows, "
            f"and the log has {len(fitted)}"
        )
    rounds, half = count(1), int(fitted[len(fitted) // 2])

    def after_round() -> None:
        if progress:
            progress(next(rounds), 2 * ROUNDS)

    with devices.use(device):
        check = Check(
            log.arrival, times, _predict(log, replica, _fit(log, replica, times, half, after_round).step), half
        )
        fit = _fit(log, replica, times, int(fitted[-1]) + 1, after_round)
    rows, step = error_rows(check), _whole_step(replica, fit.step)
    fleet = replace(fleet, groups=[replace(one, step=step) if one is group else one for one in fleet.groups])
    warned = warn(_cautions(fit, rows, times, group))
    return Calibration(fleet, step, fit.undetermined, rows, _notes(log, timed, fitted), warned, check)
