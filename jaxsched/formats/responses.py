"""From a log's response times to each job's work and the fleet that served it."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxsched.dispatch.analysis.servers import (
    Visits,
    infer_balancer,
    infer_services,
    may_hide_queueing,
    piled_at_the_top,
    slowdown_in_crowds,
)
from jaxsched.dispatch.analysis.work import Service, in_flight, recover, with_remainders
from jaxsched.dispatch.model.checks import MAX_MACHINES, MAX_SLOTS
from jaxsched.dispatch.model.fleet import Fleet, Group
from jaxsched.errors import InputError, counted
from jaxsched.formats import arrivals
from jaxsched.formats.cells import Column
from jaxsched.formats.job_rows import Jobs, Reading, jobs_in
from jaxsched.formats.layouts import POOL_COLUMNS
from jaxsched.formats.tables import Table, comma_list
from jaxsched.formats.times import in_words

ENOUGH = 100  # requests, for a log with no queueing to tell what its servers can take
# The greatest `slowdown_in_crowds` that is accepted: in times that are taken as work, and in recovered work.
TOLERATED, TOLERATED_AFTER = 1.05, 1.25
MOST_CUT_SHORT = 0.1  # the share of requests whose work may be estimated, because they timed out in a queue
STATE_THEM = (
    "state the servers with --served-by FILE.toml, in which a [[group]] has their count and their workers as slots, or "
    'discipline = "shared" and their cores as slots;'
)
IF_PURE = "or, if the times hold no waiting, pass --served-by none"


class Timeouts(NamedTuple):
    """Requests that ran until the proxy gave up on them, so that only a lower bound on their work is known."""

    jobs: int
    seconds: float  # that a typical one ran


class Served(NamedTuple):
    work: np.ndarray
    note: str
    fleet: Fleet | None = None
    balancer: str | None = None
    timeouts: Timeouts | None = None


def _as_work(path: Path, visits: Visits, obstacle: str) -> Served:
    """Take the responses as work, unless they show queueing. `obstacle` says why the work cannot be recovered."""
    response = visits.end - visits.start
    if (slowdown := slowdown_in_crowds(visits, response)) > TOLERATED:
        raise InputError(
            f"{path} shows queueing: responses take {slowdown - 1:.0%} longer than at quiet moments. Their work cannot "
            f"be recovered, because {obstacle}; {IF_PURE}"
        )
    if may_hide_queueing(visits):
        raise InputError(
            f"{path} may hide queueing: its requests overlap, and it does not show that responses are as quick among "
            f"many as among few. Their work cannot be recovered, because {obstacle}; {IF_PURE}"
        )
    return Served(response, "Responses do not grow with the number of requests in flight, so they are taken as work.")


def _machine(service: Service, present: np.ndarray, held: np.ndarray) -> Group:
    """`present` counts the requests at the server as each one reached it. `held` marks those that the proxy queued."""
    limit = int(np.median(present[held])) if held.mean() > 0.01 else None  # the proxy's, on requests at a server
    if service.cores:
        return Group(1, slots=min(service.cores, MAX_SLOTS), discipline="shared", max_jobs=limit or service.workers)
    if slots := service.workers or limit:
        return Group(1, slots=min(slots, MAX_SLOTS), max_jobs=limit)
    usual = min(int(np.quantile(present, 0.95)), MAX_SLOTS)  # Rarer crowds may have slowed it unnoticed.
    return Group(1, slots=usual, discipline="shared" if usual < present.max() else "fifo")


def _service(machine: Group) -> Service:
    return Service(machine.max_jobs, machine.slots) if machine.discipline == "shared" else Service(machine.slots)


def _stated(path: Path, fleet: Fleet, servers: int) -> list[Group]:
    """The group of each server, where the servers are in the order of their names."""
    machines = [group for group in fleet.groups for _ in range(group.count)]
    if fleet.is_llm:
        raise InputError("--served-by takes fifo or shared machines; to fit a language model's server, run calibrate")
    if len({(group.speed, _service(group)) for group in machines}) == 1:
        return machines[:1] * servers
    if len(machines) != servers:
        raise InputError(f"{path} names {counted(servers, 'server')}, and --served-by has {len(machines)} unlike ones")
    return machines


def _recovered(path: Path, visits: Visits, fleet: Fleet | None, held: np.ndarray) -> Served:
    """Recover the work under the `fleet` that the user stated, or else under the one that the log suggests."""
    each, present = visits.by_server(), visits.others_present() + 1
    if fleet:
        machines = _stated(path, fleet, len(each))
        services = [*map(_service, machines)]
    else:
        if not (services := infer_services(visits) or []):
            why = "it is short or its servers are always crowded, so it cannot tell how many cores or workers they have"
            raise InputError(f"{path}: {why}; {STATE_THEM} {IF_PURE}")
        alike = {kind: np.array([one == kind for one in services])[visits.server] for kind in set(services)}
        kinds = {kind: _machine(kind, present[rows], held[rows]) for kind, rows in alike.items()}
        machines = [kinds[service] for service in services]
        for server, rows in enumerate(each):  # A small server among large ones must not get their slots.
            if not any(services[server]) and len(rows) >= ENOUGH and present[rows].max() < machines[server].slots:
                machines[server] = _machine(services[server], present[rows], held[rows])
    work, misfit = np.empty(len(present)), np.empty(len(present))
    for rows, service, machine in zip(each, services, machines, strict=True):
        seconds, _, misfit[rows] = recover(visits.start[rows], visits.end[rows], service, visits.tick)
        work[rows] = seconds.round(9) * machine.speed
    if fleet and (overtaking := np.mean(misfit > 3 * visits.tick)) > 0.02:
        why = f"{overtaking:.0%} of its requests ended before a worker would have been free for them"
        raise InputError(f"{path} does not fit --served-by: {why}; {STATE_THEM} {IF_PURE}")
    if not fleet and (slowdown := slowdown_in_crowds(visits, work)) > TOLERATED_AFTER:
        raise InputError(
            f"{path} shows queueing that neither FIFO workers nor shared cores explain: work still takes "
            f"{slowdown - 1:.0%} longer than at quiet moments; {STATE_THEM} {IF_PURE}"
        )
    servers = " and ".join(f"{counted(n, 'server')} with {service}" for service, n in Counter(services).items())
    if any(map(any, services)):
        share, source = work.sum() / max((visits.end - visits.start).sum(), 1e-9), "stated" if fleet else "inferred"
        note = f"The work, {share:.0%} of the logged time, is recovered for {servers}, as {source}."
    else:
        note = f"No queueing shows at the log's {counted(len(each), 'server')}, so their times are taken as work."
        if len(work) < ENOUGH:
            return Served(work, note)
        fewest, most = min(one.slots for one in machines), max(one.slots for one in machines)
        slots = f"{fewest} to " * (fewest < most) + counted(most, "slot")
        note += f" A machine gets {slots}, which it was seen to use; it may have more."
    if not fleet:
        # Servers that come and go count only while they are in the log.
        lives = np.array([(visits.start[rows].min(), visits.end[rows].max()) for rows in each]).T
        groups = [replace(one, count=count) for one, count in Counter(machines).items()]
        fleet = Fleet(groups).resized(int(in_flight(*lives).max()) + 1)
    return Served(work, note, fleet, infer_balancer(visits, np.array([one.slots for one in machines])))


def _check_one_pool(table: Table, server: str) -> None:
    """One proxy may stand before several services, whose servers cannot take each other's requests."""
    for pools in (table.column(index) for index in map(table.find, POOL_COLUMNS) if index in table.cells):
        shares = pools.text()[~table.column(server).missing()].value_counts(normalize=True)
        if len(table) >= ENOUGH and shares.iloc[0] < 0.99:
            raise InputError(
                f"{table.path} has requests for several services ({comma_list(shares.index)}); choose one with "
                f"--where {pools.name}=NAME or, if any server may take any request, pass --column server={server}"
            )


def _with_timeouts(table: Table, served: Served, response: np.ndarray, status: Column | None, speed: float) -> Served:
    """Complete the work of requests that were given up on after waiting. `speed` is that of the slowest server."""
    if status:  # 499 is nginx's for a client that left
        timed_out, given_up = (status.text().isin(codes).to_numpy(bool) for codes in (["504"], ["504", "499"]))
    else:
        timed_out, given_up = np.zeros(len(response), bool), piled_at_the_top(response)
    waited = served.work < 0.9 * speed * response
    if (ran := timed_out & ~waited).any():
        served = served._replace(timeouts=Timeouts(int(ran.sum()), float(np.median(served.work[ran]))))
    if (cut_short := given_up & waited).sum() <= (0 if status else max(5, 0.005 * len(response))):
        return served
    if cut_short.sum() > max(5, MOST_CUT_SHORT * len(response)):
        raise InputError(
            f"{table.path}: {cut_short.mean():.0%} of the requests timed out on crowded servers, so their work is "
            "unknown; use a log of a calmer period"
        )
    note = f" That of {counted(int(cut_short.sum()), 'request')} cut short by a timeout is estimated from the others."
    return served._replace(work=with_remainders(served.work, cut_short), note=served.note + note)


def served_work(table: Table, jobs: Jobs, how: Reading) -> Served:
    """The work in the jobs' response times."""
    fleet, rows = how.served_by if isinstance(how.served_by, Fleet) else None, jobs.columns[jobs.timing].rows
    if (named := jobs.columns.get("server")) and "server" not in how.columns:
        _check_one_pool(table, named.name)
    if named and (whole := table.unfiltered):
        # Requests that --where left out still occupied these servers.
        elsewhere = ~whole.column(named.name).text().isin(named.text().unique()).to_numpy(bool)
        jobs = jobs_in(whole.without(elsewhere, "at other servers"), how, as_load=False)
    server, names = pd.factorize(jobs.columns["server"].text()) if named else (np.zeros(len(rows), int), [""])
    # Servers are numbered in the order of their names, with s2 before s10.
    order = np.argsort([re.sub(r"\d+", lambda digits: digits[0].zfill(20), name) for name in names])
    start, tick = jobs.arrival + jobs.delay, max(jobs.step, arrivals.step_of(jobs.seconds))
    visits, obstacle = Visits(start, start + jobs.seconds, np.argsort(order)[server], tick), None
    if jobs.step > max(np.median(jobs.seconds) / 20, 0.001) and jobs.step > 10 * arrivals.step_of(jobs.seconds):
        visits = visits._replace(tick=0.001)
        obstacle = (
            f"its times come in steps of {in_words(jobs.step)}: log finer ones, such as nginx's $msec or Traefik's JSON"
        )
    # Addresses that seldom repeat are clients', not servers'.
    if len(names) > np.clip(len(server) / 5, 20, MAX_MACHINES) or not (named or (fleet and fleet.machines == 1)):
        mend = "log it, as nginx's $upstream_addr beside $msec, or pass --column server=NAME"
        mend += "; if there was only one, state it with --served-by" * (not fleet)
        visits, obstacle = visits._replace(server=server * 0), f"it names no server for each request: {mend}"
    if obstacle and fleet:
        raise InputError(f"--served-by cannot recover the work in {table.path}, because {obstacle}")
    if obstacle:
        served = _as_work(table.path, visits, obstacle)._replace(work=jobs.seconds)
    else:
        served = _recovered(table.path, visits, fleet, held=jobs.queued)
    kept = np.isin(jobs.columns[jobs.timing].rows, rows)
    served, status = served._replace(work=served.work[kept]), jobs.status and jobs.status.where(kept)
    return _with_timeouts(table, served, jobs.seconds[kept], status, min(g.speed for g in fleet.groups) if fleet else 1)
