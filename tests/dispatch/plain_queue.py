"""A central queue as docs/workflows.md states it, in plain Python and float64, with a list of slots and no heaps."""

import math
from dataclasses import dataclass, field


@dataclass(eq=False)
class PlainTask:
    job: int
    arrival: float
    length: float
    width: int
    estimate: float
    user: int | None
    parents: list = field(default_factory=list)
    status: str | None = None
    ready: float | None = None
    number: int | None = None  # in the order of coming to the queue
    start: float | None = None
    end: float | None = None
    expected: float | None = None
    slots: list = field(default_factory=list)
    retried: int = 0
    loses_job: bool = False


def replay(tasks, policy, speeds, downtimes=(), retries=0, backoff=0.0):
    """Sets each task's status, start and end. Jobs are in order of arrival, and their tasks have parents first.

    `speeds` has one for each slot, and `downtimes` a slot, a start and an end for each outage.
    """
    mean_pace, rank = sum(1 / speed for speed in speeds) / len(speeds), {}
    of_job = {job: [task for task in tasks if task.job == job] for job in {task.job for task in tasks}}
    for task in reversed(tasks):
        later = [rank[other] for other in of_job[task.job] if task in other.parents]
        rank[task] = task.estimate * mean_pace + max(later, default=0)
    coming = [(task.arrival, task) for task in tasks if not task.parents]
    place = {task: index for index, task in enumerate(tasks)}
    queue, running, backing_off, lost, entered, now = [], [], [], set(), 0, 0.0

    def owner(task):
        return ("job", task.job) if task.user is None else task.user

    def score(task):
        if policy == "least-work":
            return -sum(other.estimate * other.width for other in of_job[task.job] if other.status is None)
        if policy == "fair-share":
            return -sum(other.width for other in running if owner(other) == owner(task))
        return {"shortest-first": -task.estimate, "critical-path": rank[task]}.get(policy, 0)

    def down(slot):
        return any(slot == own and start <= now < end for own, start, end in downtimes)

    def widest():
        return len(speeds) - len({slot for slot, start, end in downtimes if start <= now and end == math.inf})

    def free():
        held = {slot for task in running for slot in task.slots}
        return sorted((s for s in range(len(speeds)) if s not in held and not down(s)), key=lambda s: -speeds[s])

    def seconds(task, length):
        return length / speeds[free()[task.width - 1]]

    def start(task):
        task.start, task.end, task.expected = now, now + seconds(task, task.length), now + seconds(task, task.estimate)
        task.slots = free()[: task.width]
        queue.remove(task)
        running.append(task)

    def end(task, status):
        task.status, task.end = status, now
        if status != "completed":
            task.loses_job = task.job not in lost
            lost.add(task.job)
        for child in of_job[task.job] if task.job not in lost else ():
            if task in child.parents and all(parent.status for parent in child.parents):
                coming.append((max(now, child.arrival), child))

    def books_faster(task, booked):
        """Only for tasks of one slot."""
        options = [
            (booked.get(other, other.expected) + task.estimate / speeds[other.slots[0]], other) for other in running
        ]
        finish, other = min(options, key=lambda option: option[0], default=(math.inf, None))
        if sooner := finish < now + seconds(task, task.estimate):
            booked[other] = finish
        return sooner

    def schedule():
        """Returns the tasks that it rejects."""
        booked, passed, rejected = {}, [], []
        while (waiting := [task for task in queue if task not in passed]) and (free() or widest() <= 0):
            head = max(waiting, key=lambda task: (score(task), -task.number))
            if head.width > widest():
                queue.remove(head)
                rejected.append(head)
            elif head.width > len(free()):
                backfill(head) if policy != "fcfs" else None
                break
            elif policy == "critical-path" and books_faster(head, booked):
                passed.append(head)
            else:
                start(head)
        return rejected

    def backfill(head):
        def free_by(moment):
            return len(free()) + sum(task.width for task in running if task.expected <= moment)

        shadow = min((task.expected for task in running if free_by(task.expected) >= head.width), default=math.inf)
        spare = max(free_by(shadow) - head.width, 0)
        while True:
            fitting = [task for task in queue if task.width <= len(free())]
            allowed = [task for task in fitting if task.width <= spare or now + seconds(task, task.estimate) <= shadow]
            if not allowed:
                return
            start(task := max(allowed, key=lambda task: (score(task), -task.number)))
            spare -= task.width * (task.expected > shadow)

    while coming or queue or running or backing_off:
        changes = [moment for _, *span in downtimes for moment in span if moment > now]
        now = min([task.end for task in running + backing_off] + [moment for moment, _ in coming] + changes)
        for task in sorted((task for task in running if task.end <= now), key=lambda task: task.number):
            running.remove(task)
            end(task, "completed")
        for task in sorted((task for task in running if any(map(down, task.slots))), key=lambda task: task.number):
            running.remove(task)
            if task.retried < retries:
                task.end, task.retried = now + backoff * 2**task.retried, task.retried + 1
                backing_off.append(task)
            else:
                end(task, "failed")
        queue += [task for task in backing_off if task.end <= now]
        backing_off = [task for task in backing_off if task.end > now]
        for due in sorted((due for due in coming if due[0] <= now), key=lambda due: place[due[1]]):
            coming.remove(due)
            task = due[1]
            task.ready, task.number, entered = now, entered, entered + 1
            end(task, "rejected") if task.width > widest() else queue.append(task)
        while rejected := schedule():
            for task in rejected:
                end(task, "rejected")


def job_results(tasks):
    """Each job's status, and the seconds from its arrival to its last task's end or its first loss."""
    results = []
    for job in sorted({task.job for task in tasks}):
        own = [task for task in tasks if task.job == job]
        last = max(own, key=lambda task: (task.loses_job, task.end or 0))
        results.append((last.status, last.end - min(task.arrival for task in own if not task.parents)))
    return results
