"""What a log tells of the servers that made it: their workers or cores, their balancer, and whether requests queued."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from jaxsched.dispatch.analysis.work import Service, in_flight, recover

SAMPLE = 30_000  # requests from which a service is inferred
OWN_SERVICE = 100  # A server with this many requests may be found to differ from the others.
FEW = 30  # requests are too few to show whether responses grow with the number in flight
WINDOWS = (20, 100)  # numbers of requests over which a drifting scale of the work is averaged
# These four are in units of log likelihood.
EVIDENCE = 5.0  # needed to believe in a limit
EVIDENCE_PER_CHANGE = 0.003  # needed besides, for each request whose work the limit changes
RULED_OUT = 6.0  # by which a service must trail the likeliest, as the estimates err by several units
OVERTAKING = 6.0  # the penalty for a request that jumped a FIFO queue
SIGNIFICANT = 3.0  # standard errors
UNDECIDED = 1.1  # Two services that are about as likely may differ in their work by at most this factor.
# Shares of a response that is taken as work: a log must rule out the first, and must not point to the second.
MOST_WAITING, SOME_WAITING = 0.2, 0.05
STRETCH = 20  # mean responses: longer than queues remember, and shorter than a fleet keeps its size


class Visits(NamedTuple):
    """Requests at their servers. Times are in seconds."""

    start: np.ndarray
    end: np.ndarray
    server: np.ndarray  # an index from 0
    tick: float  # the resolution of the times

    def take(self, rows: np.ndarray) -> "Visits":
        return Visits(self.start[rows], self.end[rows], self.server[rows], self.tick)

    def by_server(self) -> list[np.ndarray]:
        """The rows of each server."""
        return np.split(np.argsort(self.server, kind="stable"), np.cumsum(np.bincount(self.server))[:-1])

    def busiest(self) -> "Visits":
        """At most `SAMPLE` consecutive requests: those with the longest responses in all."""
        order = np.argsort(self.start, kind="stable")
        total = np.concatenate([[0], np.cumsum((self.end - self.start)[order])])
        first = int(np.argmax(total[SAMPLE:] - total[:-SAMPLE])) if len(order) > SAMPLE else 0
        return self.take(order[first : first + SAMPLE])

    def end_to_end(self) -> tuple[np.ndarray, np.ndarray]:
        """Starts and ends with each server's moved after the previous server's, so that one call treats them all."""
        shift = self.server * (self.end.max() - self.start.min() + 1) - self.start.min()
        return self.start + shift, self.end + shift

    def others_present(self) -> np.ndarray:
        """How many requests each one found at its server. One that ends within a tick counts as gone."""
        start, end = self.end_to_end()
        return in_flight(start, np.maximum(end - self.tick / 2, start + self.tick / 1000))

    def hardly_overlap(self) -> bool:
        """Whether nearly all of the responses would be work even on servers of one core."""
        start, end = self.end_to_end()
        return bool((end - start).sum() <= UNDECIDED * recover(start, end, Service(cores=1)).work.sum() + 1e-6)


def _entropy(values: np.ndarray) -> float:
    """The differential entropy, by Vasicek's estimator."""
    values, count = np.sort(values), len(values)
    reach, index = max(round(count**0.5), 1), np.arange(count)
    low, high = np.maximum(index - reach, 0), np.minimum(index + reach, count - 1)
    return float(np.mean(np.log((values[high] - values[low] + 1e-12) * count / (high - low))))


def _log_density(work: np.ndarray) -> float:
    """The log likelihood of amounts of work, in order of arrival, under the distribution that suits them best.

    Their scale may be fixed or may drift. Without the drift, a slow hour at a database would pass for queueing.
    """
    logs = np.log(work)
    entropies = [_entropy(logs)]
    for window in WINDOWS:
        sums = np.cumsum(np.concatenate([np.zeros(window + 1), logs - logs.mean()]))
        entropies.append(_entropy(logs - (sums[window:-1] - sums[: len(logs)]) / window))
    return float(-len(logs) * min(entropies) - logs.sum())


class _Fit(NamedTuple):
    likelihood: float  # the log likelihood of the logged ends
    score: float  # that, less the evidence that the service's limits need
    work: float  # in all
    at_full_speed: float  # the share of the requests that ended so


def piled_at_the_top(response: np.ndarray) -> np.ndarray:
    """Which responses share the longest time, as when a timeout ended them. If very many do, it is their work."""
    longest = response >= 0.99 * np.quantile(response, 0.999)
    return longest & (longest.mean() < 0.3)


def _fitter(visits: Visits) -> Callable[[Service], _Fit]:
    """A function that tells how well a service explains these visits.

    A service maps the ends one to one to amounts of work, so the likelihood is that of the work times the map's
    Jacobian, which is the product of the requests' last speeds.
    """
    tick, dither = visits.tick, np.random.default_rng(0).uniform(0.5, 1.5, len(visits.end)) * visits.tick
    start, end = (times + dither[::-1] / 100 for times in visits.end_to_end())  # breaks ties at random
    response = end - start
    whole = ~piled_at_the_top(response)  # a timeout says nothing of the service

    @cache
    def fit(service: Service) -> _Fit:
        work, last_speed, misfit = recover(start, end, service, tick)
        # Rounding may explain a misfit of a tick or two, or a wait with no work after it, so those cost less.
        only_waited = (work < tick * last_speed) & (response > 3 * tick) & bool(service.workers)
        overtaking = np.clip(misfit / (3 * tick), 0.25 * only_waited, 1)
        # The rounding shrinks with the speed. The tick that keeps amounts positive must not, or it favours more cores.
        amounts = np.where(overtaking < 1, work, response) + (dither - tick) * last_speed + tick
        likelihood = _log_density(amounts[whole]) + np.log(last_speed[whole]).sum() - OVERTAKING * overtaking.sum()
        needed = EVIDENCE * sum(map(bool, service)) + EVIDENCE_PER_CHANGE * (work < response - tick).sum()
        return _Fit(likelihood, likelihood - needed, work.sum(), float(np.mean(last_speed == 1)))

    return fit


def _grid(low: int, high: int) -> list[int]:
    return np.unique(np.geomspace(low, high, 14).round().astype(int)).tolist()


def _best_count(score: Callable[[int], float], most: int) -> int:
    """The count from 1 to `most` with the highest score, on a grid that closes in on it."""
    low, high = 1, most
    while True:
        grid = _grid(low, high)
        at = int(np.argmax([score(count) for count in grid]))
        if len(grid) > high - low or high - low < 14:
            return max(range(low, high + 1), key=score)
        low, high = grid[max(at - 1, 0)], grid[min(at + 1, len(grid) - 1)]


def _likeliest(visits: Visits, fit: Callable[[Service], _Fit]) -> Service:
    def score(service: Service) -> float:
        return fit(service).score

    if not (most := int(visits.others_present().max())):
        return Service()

    def with_best_workers(cores: int | None) -> Service:
        return Service(_best_count(lambda count: score(Service(count, cores)), most), cores)

    def with_best_cores(workers: int | None) -> Service:
        return Service(workers, _best_count(lambda count: score(Service(workers, count)), workers or most))

    queued, shared = with_best_workers(None), with_best_cores(None)
    if (best := max(Service(), queued, shared, key=score)) == Service():
        return best
    # A limit on workers makes the cores seem more than they are.
    both = max((with_best_workers(-(-(shared.cores or 1) * thirds // 3)) for thirds in (1, 2, 3)), key=score)
    return max(best, with_best_cores(both.workers), with_best_cores(queued.workers), key=score)


def _is_undecided(best: Service, fit: Callable[[Service], _Fit], visits: Visits) -> bool:
    """Whether another service may explain the log as well, with clearly more or less work.

    While no core is idle, twice the work on twice the cores gives the same times. And at its ends the log lacks
    requests that held workers or cores, so the responses there must be a small part of its span.
    """
    if visits.hardly_overlap():
        return False
    responses = (visits.end - visits.start)[np.argsort(visits.start)]
    unseen = np.median(responses[:5]) * any(best) + np.median(responses[-5:]) * bool(best.cores)
    if unseen > 0.05 * np.ptp(visits.start) or fit(best).at_full_speed < 0.02:
        return True
    most = best.workers or max(int(visits.others_present().max()), 1)

    def around(count: int | None) -> set[int | None]:
        return {None, *_grid(1, most), *(range(max(count - 2, 1), count + 3) if count else ())}

    rivals = {Service(workers, cores) for workers in (None, best.workers) for cores in around(best.cores)}
    rivals |= {best._replace(workers=workers) for workers in around(best.workers)}
    likely = (fit(rival).work for rival in rivals if fit(rival).likelihood > fit(best).likelihood - RULED_OUT)
    return any(max(work, fit(best).work) > UNDECIDED * min(work, fit(best).work) for work in likely)


def infer_services(visits: Visits) -> list[Service] | None:
    """Each server's likeliest service, or None if the log cannot tell.

    It is the one that suits all servers best, unless a server's own requests clearly differ.
    """
    sample = visits.busiest()
    common = _likeliest(sample, common_fit := _fitter(sample))
    services = [common] * (visits.server.max() + 1)
    for server, rows in enumerate(sample.by_server()):
        if OWN_SERVICE <= len(rows) < len(sample.start):
            fit = _fitter(own := sample.take(rows))
            if fit(best := _likeliest(own, fit)).score > fit(common).score + 3 * EVIDENCE:
                if _is_undecided(best, fit, own):
                    return None
                services[server] = best
    return None if common in services and _is_undecided(common, common_fit, sample) else services


def _centred(values: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Each value less the mean of its group."""
    means = np.bincount(group, values) / np.maximum(np.bincount(group), 1)
    return values - means[group]


def slowdown_in_crowds(visits: Visits, times: np.ndarray) -> float:
    """How many times longer `times` are on the whole than in the quietest quarter of arrivals; 1 if chance explains it.

    Work does not depend on the requests that came before, and a response time that includes queueing does.
    """
    centred = partial(_centred, group=visits.server)
    present, logs = visits.others_present(), centred(np.log(times + visits.tick))
    _, value, ties = np.unique(times.round(6), return_inverse=True, return_counts=True)
    crowd, ranks = centred(np.log1p(present)), centred((ties.cumsum() - ties / 2)[value])
    if crowd @ ranks <= SIGNIFICANT * np.sqrt(crowd**2 @ ranks**2) + 1e-6:
        return 1.0
    return float(np.exp(-logs[crowd <= np.quantile(crowd, 0.25)].mean()))


def may_hide_queueing(visits: Visits) -> bool:
    """For a log that does not tell its servers apart: whether much of its responses may be waiting.

    In a fleet of queues of any size, a response grows with the requests in flight by about the share of it that is
    waiting: 0.7% for each 1% more, at 70% load. A short log, or one with always as many in flight, cannot measure that.
    Two kinds of change in their number say nothing of queues, and are left out: those at the log's ends, where it
    lacks requests, and slow ones, with which the fleet may have been resized.
    """
    present, response = visits.others_present(), visits.end - visits.start
    if visits.hardly_overlap() or np.ptp(response) < visits.tick:
        return False
    margin, since_first = np.quantile(response, 0.99), visits.start - visits.start.min()
    inner = (since_first > margin) & (since_first < since_first.max() - margin)
    _, stretch = np.unique(since_first[inner] // (STRETCH * response.mean()), return_inverse=True)
    crowd, logs = (_centred(values[inner], stretch) for values in (np.log1p(present), np.log(response + visits.tick)))
    # A stretch in which the number jumped, by more than it does by chance, counts for no more than any other.
    jump = np.sqrt(np.bincount(stretch, crowd**2 * (1 + present[inner])) / np.bincount(stretch)).clip(1)[stretch]
    crowd, logs = crowd / jump, logs / jump
    if inner.sum() < FEW or (variation := crowd @ crowd) < 1e-9:
        return True
    slope = crowd @ logs / variation
    error = np.sqrt(crowd**2 @ (logs - slope * crowd) ** 2) / variation
    return bool(abs(slope) + SIGNIFICANT * error > MOST_WAITING or slope > max(2 * error, SOME_WAITING))


def infer_balancer(visits: Visits, slots: np.ndarray) -> str:
    """Which of least connections, round robin, two choices and random the servers seem to have been chosen by."""
    sample = visits.busiest()
    each, at = sample.by_server(), slice(None, None, max(len(slots) // 30, 1))
    now = sample.start[at]
    held = [np.searchsorted(sample.start[rows], now) - np.searchsorted(np.sort(sample.end[rows]), now) for rows in each]
    weights = slots[: len(each)]
    # Some balancers count the new request before they divide by the weight.
    loads = [(np.array(held) + new) / weights[:, None] for new in (0, 1)]
    excess = np.minimum(*(load - load.min(axis=0) for load in loads))
    chosen = excess[sample.server[at], np.arange(len(now))].mean()
    blind = np.average(excess.mean(axis=1), weights=weights)
    if chosen < 0.12 * blind:
        return "least connections"
    turns = [gaps / gaps.mean() for rows in each if len(gaps := np.diff(rows))]
    if not turns or np.median(np.abs(np.concatenate(turns) - 1)) < 0.2:
        return "round robin"
    return "two choices" if chosen < 0.8 * blind else "random"
