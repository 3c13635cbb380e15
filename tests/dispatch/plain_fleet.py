"""The parts of the plain event loop in plain_events.py: attempts, machines and the autoscaler."""

import math
from dataclasses import dataclass, field
from functools import partial

import jaxsched as js

NEVER = math.inf
# The order of events at the same moment.
COMPLETION, SCHEDULED, RANDOM, NOTICE, STARTUP, STEP, PERIOD, RESIZE, DRAINED, SWEEP = range(10)
FAILURE, RELEASE, TIMER, ARRIVAL = range(10, 14)


@dataclass(eq=False)
class Attempt:
    job: int
    began: float  # when it reached the balancer
    entered: tuple = ()  # its place in its queue: minus its priority, and then a ticket
    machine: "Machine | None" = None
    sent: float = NEVER
    started: float = NEVER
    remaining: float = NEVER  # seconds at the full rate
    orphan: bool = False
    doomed: bool = False


@dataclass(eq=False)
class Machine:
    number: int
    group: js.Group
    outages: list  # (start, end)
    flips: list  # the moments at which it goes down and comes up at random
    forecast: list  # when each slot falls free
    attempts: list = field(default_factory=list)
    responses: list = field(default_factory=list)  # since the policy was last asked
    scheduled_down: bool = False
    random_down: bool = False
    known_down: bool = False
    changed: float = 0.0  # when it last went down or came up
    wanted: bool = True
    starts_serving: float = NEVER  # while it is starting
    stops: float = NEVER  # while it drains
    failures: int = 0  # in a row
    ejections: int = 0
    ejected_until: float | None = None

    @property
    def down(self):
        return self.scheduled_down or self.random_down

    @property
    def started(self):
        return self.wanted and self.starts_serving == NEVER

    @property
    def in_service(self):
        return self.started and not self.known_down

    @property
    def has_room(self):
        return len(self.attempts) < (self.group.max_jobs or NEVER)

    @property
    def running(self):
        return [] if self.down else [one for one in self.attempts if one.started < NEVER and not one.doomed]

    @property
    def rate(self):
        return min(1, self.group.slots / max(len(self.running), 1))

    @property
    def utilization(self):
        return min(len(self.running) / self.group.slots, 1)


class Autoscaler:
    def __init__(self, rules, machines):
        self.rules, self.most, self.periods, self.steps = rules, machines, 1, 1
        self.least = self.at_least(rules.schedule[0][1]) if rules.schedule else rules.min_machines
        self.may_idle = 0 in ([self.at_least(machines) for _, machines in rules.schedule] or [self.least])
        self.wanted = max(rules.initial or machines, self.least) if rules.target else self.least
        self.recommendations = [(0.0, self.wanted)]
        self.busy = self.serving = 0.0  # machine-seconds in this period

    def at_least(self, machines):
        return machines if self.rules.min_machines == 1 else max(machines, self.rules.min_machines)

    @property
    def steps_on(self):
        return bool(self.rules.schedule and (self.rules.repeat or self.steps < len(self.rules.schedule)))

    def events(self, ready):
        rules = self.rules
        if rules.target:
            yield self.periods * rules.period, (PERIOD,), partial(self.end_period, ready)
        if self.steps_on:
            rounds, index = divmod(self.steps, len(rules.schedule))
            moment, machines = rules.schedule[index]
            yield rounds * (rules.repeat or 0) + moment, (STEP,), partial(self.take_step, machines)

    def take_step(self, machines):
        self.steps += 1
        self.least = self.at_least(machines)
        self.wanted = max(self.wanted, self.least) if self.rules.target else self.least

    def recommend(self, ready):
        if not ready or not self.serving:
            return self.wanted
        percent, tolerance = math.floor(100 * self.busy / self.serving + 0.001), self.rules.tolerance
        ratio = percent / 100 / self.rules.target
        if abs(ratio - 1) <= tolerance or (ratio > 1 and ratio * ready / self.wanted <= 1 + tolerance):
            return self.wanted
        return max(math.ceil(ready * ratio - 0.001), self.busy > 0)

    def end_period(self, ready):
        rules, now, current, advice = self.rules, self.periods * self.rules.period, self.wanted, self.recommend(ready)
        if advice >= current:
            wanted = min(advice, current + max(rules.up_machines, math.ceil(current * rules.up_percent / 100)))
        else:
            highest = max([advice] + [n for moment, n in self.recommendations if now - moment < rules.stabilization])
            wanted = max(min(highest, current), current - (rules.down_machines or NEVER))
        self.wanted = min(max(wanted, self.least), self.most)
        self.recommendations.append((now, advice))
        self.periods, self.busy, self.serving = self.periods + 1, 0.0, 0.0
