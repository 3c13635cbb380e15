"""Fitting the coefficients of an LLM server's step to the times that its requests took.

The simulated times are nearly linear in the coefficients, but jagged: a small change moves a request to another step.
Each round therefore fits a plane through simulations some way apart, and moves to that plane's best point. The probes
follow the axes of the last plane, so they reach far in a direction about which the log says little. The last rounds
pool their probes and trust the plane over any one of them, since the lowest of many jagged points is mostly luck.
"""

from collections.abc import Callable
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

TERMS = "base", "prefill_token", "sequence", "kv_token", "overhead"
# Each coefficient over `base`, about as in the presets fitted to Splitwise's measurements. The search works in these
# units, and leans towards these proportions where the log does not decide.
USUAL = np.array([1, 1 / 300, 1 / 250, 1 / 150_000, 1 / 4])
USUAL_DEVIATION = 0.5  # of the log of a proportion, between servers
LIFT = 0.2  # is added to a proportion before its log is taken, so that a coefficient can be 0
LEAST_BASE = 1e-3
LONGEST_AXIS = 20  # times the reach of one coefficient alone
NARROWEST, WIDEST = 0.03, 0.15  # a probe adds errors about as large as those that remain, within these bounds
ROUNDS, SEARCHING = 12, 8  # the rounds after those that search are pooled
FREE_ROUNDS = 5  # the first do not lean, so that they can reach a server that is far from the usual
# Neighbouring requests share their steps and so their errors. However long, a log counts as this many measurements.
INDEPENDENT = 10
LEAST_NOISE = 0.01  # assumed in judging what a log can tell, however closely it is fitted


ErrorsOf = Callable[[np.ndarray], np.ndarray]  # from the values of the first TERMS


class StepFit(NamedTuple):
    step: dict[str, float]  # to four digits
    undetermined: tuple[str, ...]  # the coefficients that the log does not tell from the others


class _Point(NamedTuple):
    place: np.ndarray  # the coefficients, in the search's units
    errors: np.ndarray


def relative_errors(predicted: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """Log ratios, with a little added to both sides so that times near 0 do not outweigh the rest."""
    little = measured.mean() / 20
    return np.log((predicted + little) / (measured + little))


def _noise(errors: np.ndarray) -> float:
    """The deviation of the errors, by their median size so that outliers do not count."""
    return max(1.4826 * float(np.median(np.abs(errors))), 1e-5)


def _departures(place: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How far `base` is from its first guess and the proportions from the usual ones [terms], and their slopes.

    A proportion's departure grows ever more slowly with its log, so that a clearly unusual server is left alone.
    """
    base, lifted = place[0], place[1:] + LIFT * place[0]
    deviations = np.log(lifted / ((1 + LIFT) * base)) / USUAL_DEVIATION
    slopes = np.c_[LIFT / lifted - 1 / base, np.diag(1 / lifted)] / np.hypot(1, deviations)[:, None]
    departures = np.r_[np.log(base) / USUAL_DEVIATION, np.arcsinh(deviations)]
    return departures, np.vstack([np.eye(len(place))[0] / base, slopes]) / USUAL_DEVIATION


def _loss(point: _Point, noise: float, pull: float) -> float:
    """The pseudo-Huber loss, which is square for errors up to `noise` and linear beyond, and the departures'."""
    departures = pull * _departures(point.place)[0]
    return float(2 * noise * (np.hypot(noise, point.errors) - noise).mean() + departures @ departures)


def _plane(centre: np.ndarray, probes: list[_Point]) -> tuple[np.ndarray, np.ndarray]:
    """The errors [n] at the centre and their slopes [n, terms], by least squares."""
    places, errors = map(np.array, zip(*probes, strict=True))
    plane = np.linalg.lstsq(np.c_[np.ones(len(places)), places - centre], errors)[0]
    return plane[0], plane[1:].T


def _best_on_plane(place: np.ndarray, errors: np.ndarray, slopes: np.ndarray, noise: float, pull: float) -> np.ndarray:
    """The place without a negative coefficient that has the least loss, by reweighted least squares."""
    best, (departures, their_slopes) = place, _departures(place)
    rows, offsets = np.vstack([slopes, their_slopes]), np.r_[errors, departures]
    for _ in range(10):
        robust = np.sqrt(noise / np.hypot(noise, errors + slopes @ (best - place)) / len(errors))
        weights = np.r_[robust, np.full(len(place), pull)]
        best = nnls(weights[:, None] * rows, weights * (rows @ place - offsets))[0]
    return best


def _axes(slopes: np.ndarray, longest: float) -> np.ndarray:
    """[terms, terms] Unrelated moves that each change the errors by a root mean square of 1, or are `longest`."""
    squares, directions = np.linalg.eigh(slopes.T @ slopes / len(slopes))
    return (directions / np.sqrt(np.abs(squares) + longest**-2)).T


def _undetermined(best: _Point, slopes: np.ndarray) -> tuple[str, ...]:
    """The coefficients that the others can make up for: two standard errors are over half of their size.

    The size of one that is near 0 is what the usual proportions would give it.
    """
    noise = max(_noise(best.errors), LEAST_NOISE) / np.sqrt(INDEPENDENT)
    standard_errors = noise * np.linalg.norm(_axes(slopes, 1e6), axis=0)
    return tuple(compress(TERMS, 2 * standard_errors > np.maximum(best.place, best.place[0]) / 2))


def _reach(start: _Point, direction: np.ndarray, point: Callable[[np.ndarray], _Point]) -> float:
    """About how far in this direction changes the errors by a root mean square of 1."""
    distance = 0.3
    for _ in range(3):
        change = np.sqrt(np.mean((point(start.place + distance * direction).errors - start.errors) ** 2))
        distance *= WIDEST / max(change, WIDEST / 10)
    return distance / WIDEST


def _search(errors_of: ErrorsOf, unit: np.ndarray, after_round: Callable[[], None]) -> StepFit:
    """Over the first TERMS, one for each `unit`."""
    each_alone = np.eye(len(unit))

    def point(place: np.ndarray) -> _Point:
        place = np.maximum(place, LEAST_BASE * each_alone[0])
        return _Point(place, errors_of(place * unit))

    best = point(np.ones(len(unit)))
    reach = np.array([_reach(best, direction, point) for direction in each_alone])
    axes, probes, least_noise = np.diag(reach), [best], np.inf
    for number in range(ROUNDS):
        spread = np.clip(np.quantile(np.abs(best.errors), 0.8), NARROWEST, WIDEST)
        kept = probes if number > SEARCHING else []
        probes = [*kept, best, *(point(best.place + spread * axis) for axis in (*axes, *-axes))]
        (errors, slopes), noise = _plane(best.place, probes), _noise(best.errors)
        least_noise = min(least_noise, noise)  # or leaning would worsen the fit, and a worse fit would lean harder
        pull = least_noise / np.sqrt(INDEPENDENT) if number >= FREE_ROUNDS else 0
        move = _best_on_plane(best.place, errors, slopes, noise, pull) - best.place
        if number < SEARCHING:
            tried = [*probes, point(best.place + move), point(best.place + 0.4 * move)]
            best = tried[np.argmin([_loss(one, noise, pull) for one in tried])]
        else:
            best = point(best.place + move)
        axes = _axes(slopes * reach, LONGEST_AXIS) * reach
        after_round()
    step = {name: float(f"{seconds:.4g}") for name, seconds in zip(TERMS, best.place * unit, strict=False)}
    return StepFit(step, _undetermined(best, slopes))


def fit_step(errors_of: ErrorsOf, decode_seconds: float, after_round: Callable[[], None]) -> StepFit:
    """The coefficients with the least errors, from a rough guess at the seconds of a step of decoding.

    Many logs begin after the overhead, so it is fitted only where the log can tell it from the other terms.
    """
    unit = USUAL * decode_seconds / 2
    fit = _search(errors_of, unit, after_round)
    return _search(errors_of, unit[:-1], lambda: None) if TERMS[-1] in fit.undetermined else fit
