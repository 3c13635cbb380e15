"""The event engine's model once more, as a float64 loop that was written from docs/fleets.md alone.

It shares only the fleet's description and the documented random numbers with the package. Times are absolute, and each
turn lists every event that could come next and takes the first.
"""

from fractions import Fraction
from functools import partial
from itertools import count
from types import SimpleNamespace

import numpy as np

import jaxsched as js
from jaxsched.runtime import draws
from tests.dispatch.plain_fleet import (
    ARRIVAL,
    COMPLETION,
    DRAINED,
    FAILURE,
    NEVER,
    NOTICE,
    RANDOM,
    RELEASE,
    RESIZE,
    SCHEDULED,
    STARTUP,
    SWEEP,
    TIMER,
    Attempt,
    Autoscaler,
    Machine,
)


def random_words(seed, stream, purpose, rows, columns):
    key = draws.threefry(draws.purpose_key(np.uint32(seed), purpose), stream, 0)
    return draws.threefry(key, np.arange(rows)[:, None], np.arange(columns)[None])


class Run:
    """One stream of `trace` on `fleet`. `choose(seen)` gets some of an observation's fields, and returns a machine.

    Afterwards `fates` has each job's (machine, status, wait, execution), `asked` each (job, seen, choice) and `settled`
    the jobs in the order that their fates fell, each with the number of decisions before.
    """

    def __init__(self, trace, fleet, choose, seed=0, stream=0, panic_threshold=0, draws_full=False):
        self.panic_threshold, self.draws_full, self.passed_over, self.sweeps = panic_threshold, draws_full, [], 0
        self.trace, self.fleet, self.choose, self.client = trace, fleet, choose, fleet.client or js.Client()
        groups = [group for group in fleet.groups for _ in range(group.count)]
        first, second = random_words(seed, stream, "outage", len(groups), 1024)
        spans, chances = np.asarray(draws.exponential(first), float), np.asarray(draws.uniform(second[:, 0]))
        self.jitters = np.asarray(draws.uniform(random_words(seed, stream, "jitter", trace.jobs, 21)[0]), float)
        self.machines = []
        for number, group in enumerate(groups):
            own = [one for one in fleet.outages if one.machine <= number < one.machine + one.count]
            outages = [(one.start, one.start + (one.duration or NEVER)) for one in own]
            flips, down = [NEVER], bool(group.mtbf and chances[number] < group.mttr / (group.mtbf + group.mttr))
            if group.mtbf:
                means = [group.mttr, group.mtbf] if down else [group.mtbf, group.mttr]
                lengths = [spans[number, 0], *spans[number, 2:], 1] if down else spans[number]
                flips = list(np.cumsum(np.multiply(lengths, means * 512)))
            machine = Machine(number, group, outages, flips, [0.0] * group.slots, random_down=down, known_down=down)
            self.machines.append(machine)
        self.edges = sorted({moment for machine in self.machines for span in machine.outages for moment in span})
        self.scaler = fleet.autoscale and Autoscaler(fleet.autoscale, len(groups))
        for machine in self.machines[self.scaler.wanted :] if self.scaler else ():
            machine.wanted = False

        self.now, self.last_asked, self.arrived, self.tickets = 0.0, 0.0, 0, count()
        self.queue, self.backing_off, self.budget = [], {}, Fraction(self.client.budget_burst)
        self.retries, self.last_machine = [0] * trace.jobs, [-1] * trace.jobs
        self.fates, self.asked, self.settled = [None] * trace.jobs, [], []
        self.machine_seconds = self.price_seconds = self.joules = self.busy_slot_seconds = self.slot_seconds = 0.0
        while self.arrived < trace.jobs or self.backing_off or self.attempts():
            moment, _, happen = min(self.events(), key=lambda event: (max(event[0], self.now), event[1]))
            self.pass_time(max(moment, self.now))
            were_open = self.open()
            happen()
            if self.open() != were_open:
                self.passed_over = []
            if self.queue and self.scaler and self.scaler.rules.target:
                self.scaler.wanted = max(self.scaler.wanted, 1)

    def attempts(self):
        return self.queue + [attempt for machine in self.machines for attempt in machine.attempts]

    def open(self):
        started = [machine for machine in self.machines if machine.started]
        healthy = [machine for machine in started if machine.in_service and machine.ejected_until is None]
        return started if len(healthy) < self.panic_threshold * len(started) else healthy

    def with_room(self):
        return [machine for machine in self.open() if machine.has_room]

    def hopeless(self):
        """Whether no machine is open, and none is on its way in a fleet that has scaled to zero."""
        scaler = self.scaler
        if not scaler or not scaler.may_idle or any(machine.started for machine in self.machines):
            return not self.open()
        return not (scaler.wanted or scaler.rules.target or scaler.steps_on)

    def events(self):
        """Each event's moment, its rank among those at that moment, and what happens."""
        fleet, now = self.fleet, self.now
        if self.edges:
            yield self.edges[0], (SCHEDULED,), self.follow_outage_schedule
        for machine in self.machines:
            for one in machine.running:
                yield now + one.remaining / machine.rate, (COMPLETION, machine.number), partial(self.complete, one)
            yield machine.flips[0], (RANDOM,), partial(self.flip, machine)
            if machine.down != machine.known_down:
                yield machine.changed + fleet.detection_delay, (NOTICE,), partial(self.notice, machine)
            yield machine.starts_serving, (STARTUP,), partial(setattr, machine, "starts_serving", NEVER)
            yield machine.stops, (DRAINED,), partial(self.stop, machine)
            for one in machine.attempts:
                if one.doomed:
                    yield now, (FAILURE, machine.number, one.job), partial(self.drop, one, "failed")
        ready = sum(machine.in_service for machine in self.machines)
        if self.scaler:
            yield from self.scaler.events(ready)
            if (surplus := sum(machine.wanted for machine in self.machines) - self.scaler.wanted) != 0:
                yield now, (RESIZE,), self.remove_machine if surplus > 0 else self.add_machine
        if self.client.eject_after:
            yield (self.sweeps + 1) * self.client.eject_interval, (SWEEP,), self.sweep
        if self.queue and (self.hopeless() or set(self.with_room()) - set(self.passed_over)):
            yield now, (RELEASE,), self.release
        for one in self.attempts():
            rank = TIMER, one.job, not one.orphan
            if fleet.timeout is not None and one.started == NEVER:
                yield one.began + fleet.timeout, rank, partial(self.drop, one, "timed out")
            if self.client.timeout and not one.orphan:
                yield one.began + self.client.timeout, rank, partial(self.give_up, one)
        for job, moment in self.backing_off.items():
            yield moment, (TIMER, job, True), partial(self.retry, job)
        if self.arrived < self.trace.jobs:
            yield self.trace.arrival[self.arrived], (ARRIVAL,), self.arrive

    def pass_time(self, moment):
        seconds, self.now = moment - self.now, moment
        for machine in self.machines:
            group, utilization = machine.group, machine.utilization
            for attempt in machine.running:
                attempt.remaining -= seconds * machine.rate
            if machine.wanted or machine.attempts:
                self.machine_seconds += seconds
                self.price_seconds += seconds * group.price
                self.slot_seconds += seconds * group.slots
                self.busy_slot_seconds += seconds * group.slots * utilization
                if group.idle_watts is not None and not machine.down:
                    self.joules += seconds * (group.idle_watts + (group.busy_watts - group.idle_watts) * utilization)
            if self.scaler and machine.in_service:
                self.scaler.serving += seconds
                self.scaler.busy += seconds * utilization * group.slots / (self.scaler.rules.request or group.slots)

    # The way of a job.

    def arrive(self):
        self.arrived += 1
        self.budget = min(self.budget + Fraction(str(self.client.budget or 0)), self.client.budget_burst)
        self.reach_balancer(self.arrived - 1)

    def retry(self, job):
        del self.backing_off[job]
        self.reach_balancer(job)

    def type_of(self, job):
        return self.trace.types[self.trace.type[job]]

    def enter(self, attempt, queue):
        attempt.entered = -self.fleet.priority.get(self.type_of(attempt.job), 0), next(self.tickets)
        queue.append(attempt)

    def reach_balancer(self, job):
        attempt = Attempt(job, self.now)
        if self.hopeless():
            self.lose(job, "failed")
        elif usable := self.open() if self.draws_full else self.with_room():
            self.send(attempt, usable)
        else:
            self.hold(attempt)

    def hold(self, attempt):
        if self.draws_full and not self.queue:
            self.passed_over = self.with_room()
        if len(self.queue) >= (self.client.max_pending or NEVER):
            self.settle(attempt.job, "rejected", self.now)
        elif self.fleet.queue_limit is not None and len(self.queue) >= self.fleet.queue_limit:
            self.lose(attempt.job, "rejected")
        else:
            self.enter(attempt, self.queue)

    def release(self):
        attempt = min(self.queue, key=lambda one: one.entered)
        self.queue.remove(attempt)
        if self.hopeless():
            self.lose(attempt.job, "failed")
        else:
            self.send(attempt, [machine for machine in self.with_room() if machine not in self.passed_over])

    def execution(self, job, machine):
        own, other = self.type_of(job), machine.group.type
        slowdown = self.fleet.slowdown.get(own, {}).get(other, 2 if own and other and own != other else 1)
        return self.trace.length[job] * slowdown / machine.group.speed

    def ask(self, job, usable):
        """The machine that the job's attempt goes to."""
        machines, trace = self.machines, self.trace
        usable = [machine for machine in usable if machine.number != self.last_machine[job]] or usable
        for machine in machines:
            if not machine.attempts:
                machine.forecast = [min(moment, self.now) for moment in machine.forecast]
        seen = SimpleNamespace(
            gap=self.now - self.last_asked,
            deadline=trace.arrival[job] + (trace.deadline[job] if trace.has_deadline else NEVER) - self.now,
            length=trace.length[job],
            usable=np.array([machine in usable for machine in machines]),
            slots=np.array([machine.group.slots * (machine in usable) for machine in machines]),
            wait=np.array([max(min(machine.forecast) - self.now, 0) for machine in machines]),
            execution=np.array([self.execution(job, machine) for machine in machines]),
            unfinished=np.array([len(machine.attempts) for machine in machines]),
            finished=np.array([len(machine.responses) for machine in machines]),
            mean_response=np.array([np.mean(machine.responses or [0]) for machine in machines]),
            peak_response=np.array([max(machine.responses, default=0) for machine in machines]),
        )
        self.last_asked, choice = self.now, int(self.choose(seen))
        self.asked.append((job, seen, choice))
        for machine in machines:
            machine.responses = []
        if machines[choice] in usable:
            return machines[choice]
        return min(usable, key=lambda machine: len(machine.attempts) / machine.group.slots)

    def send(self, attempt, usable):
        on_machines = sum(not one.orphan for machine in self.machines for one in machine.attempts)
        if on_machines >= (self.client.max_requests or NEVER):
            self.settle(attempt.job, "rejected", self.now)
            return
        fleet, job, machine = self.fleet, attempt.job, self.ask(attempt.job, usable)
        if not machine.has_room:
            self.hold(attempt)
            return
        self.last_machine[job] = machine.number
        if machine.down and (machine.known_down or not fleet.silent_outages):
            self.lose(job, "failed", machine)
            return
        if fleet.queue_limit is not None and len(machine.attempts) >= machine.group.slots + fleet.queue_limit:
            self.lose(job, "rejected", machine)
            return
        attempt.machine, attempt.sent, attempt.remaining = machine, self.now, self.execution(job, machine)
        start = max(min(machine.forecast), self.now)
        if fleet.timeout is None or machine.group.discipline == "shared" or start <= attempt.began + fleet.timeout:
            machine.forecast[np.argmin(machine.forecast)] = start + attempt.remaining
        self.enter(attempt, machine.attempts)
        self.start_waiting(machine)

    def start_waiting(self, machine):
        for attempt in sorted(machine.attempts, key=lambda one: one.entered):
            room = machine.group.discipline == "shared" or len(machine.running) < machine.group.slots
            if room and attempt.started == NEVER and not machine.down and not attempt.doomed:
                attempt.started = self.now

    def take_out(self, attempt):
        if (machine := attempt.machine) is None:
            self.queue.remove(attempt)
            return
        machine.attempts.remove(attempt)
        self.passed_over = [other for other in self.passed_over if other is not machine]
        self.start_waiting(machine)

    def complete(self, attempt):
        self.take_out(attempt)
        attempt.machine.responses.append(self.now - attempt.sent)
        if not attempt.orphan:
            attempt.machine.failures = 0
            self.settle(attempt.job, "completed", attempt.started)

    def drop(self, attempt, cause):
        self.take_out(attempt)
        if not attempt.orphan:
            self.lose(attempt.job, cause, attempt.machine)

    def give_up(self, attempt):
        if attempt.machine is None or self.client.cancels:
            self.take_out(attempt)
        attempt.orphan = True
        self.lose(attempt.job, "timed out", attempt.machine)

    def lose(self, job, cause, machine=None):
        client = self.client
        if machine and client.eject_after:
            self.count_failure(machine)
        active = len(self.backing_off) + sum(self.retries[one.job] > 0 for one in self.attempts() if not one.orphan)
        affordable = (client.budget is None or self.budget >= 1) and active < (client.max_active_retries or NEVER)
        if cause.replace(" ", "_") not in client.retry_on or self.retries[job] >= client.retries or not affordable:
            self.settle(job, cause, self.now)
            return
        self.budget -= 1
        self.retries[job] += 1
        most = NEVER if client.max_backoff is None else client.max_backoff
        backoff = min(client.backoff * 2 ** (self.retries[job] - 1), most)
        self.backing_off[job] = self.now + backoff * (1 - client.jitter * self.jitters[job, self.retries[job]])

    def settle(self, job, status, started):
        self.fates[job] = self.last_machine[job], status, started - self.trace.arrival[job], self.now - started
        self.settled.append((job, len(self.asked)))

    # Changes of the fleet.

    def set_down(self, machine, scheduled, at_random):
        was_down = machine.down
        machine.scheduled_down, machine.random_down = scheduled, at_random
        if machine.down != was_down:
            machine.changed = self.now
            if was_down or not self.fleet.silent_outages:
                self.doom(machine)

    def doom(self, machine):
        for attempt in machine.attempts:
            attempt.doomed = True

    def follow_outage_schedule(self):
        moment = self.edges.pop(0)
        for machine in self.machines:
            self.set_down(machine, any(start <= moment < end for start, end in machine.outages), machine.random_down)

    def flip(self, machine):
        machine.flips.pop(0)
        self.set_down(machine, machine.scheduled_down, not machine.random_down)

    def notice(self, machine):
        machine.known_down = machine.down
        if machine.down:
            self.doom(machine)

    def count_failure(self, machine):
        client, started = self.client, [one for one in self.machines if one.started]
        machine.failures = (machine.failures + 1) % client.eject_after
        ejected = 1 + sum(one.ejected_until is not None for one in started)
        if machine.failures or machine.ejected_until or 100 * ejected > client.max_ejected_percent * len(started):
            return
        longest = max(client.max_eject_for, client.eject_for)
        machine.ejections += machine.ejections * client.eject_for < longest + client.eject_for
        machine.ejected_until = self.now + min(machine.ejections * client.eject_for, longest)

    def sweep(self):
        self.sweeps += 1
        for machine in self.machines:
            if machine.ejected_until is None:
                machine.ejections = max(machine.ejections - 1, 0)
            elif machine.ejected_until <= self.now:
                machine.ejected_until, machine.failures = None, 0

    def stop(self, machine):
        machine.stops = NEVER
        self.doom(machine)

    def add_machine(self):
        machine = min((one for one in self.machines if not one.wanted), key=lambda one: one.known_down)
        machine.wanted, machine.starts_serving, machine.stops = True, self.now + self.fleet.autoscale.startup, NEVER

    def remove_machine(self):
        machine = min((one for one in self.machines[::-1] if one.wanted), key=lambda one: one.in_service)
        machine.wanted, machine.starts_serving, limit = False, NEVER, self.fleet.autoscale.drain_limit
        machine.stops = NEVER if limit is None else self.now + limit
