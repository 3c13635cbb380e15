"""The objectives, rules and search routes in plain Python, written from their definitions."""

import itertools
import math
import statistics


def table(instance):
    """sizes[task][node] of one instance."""
    tasks, nodes = int(instance.tasks), int(instance.nodes)
    if instance.unrelated:
        return instance.sizes[:tasks, :nodes].tolist()
    return [[size] * nodes for size in instance.sizes[:tasks].tolist()]


def loads_of(sizes, assignment):
    loads = [0] * len(sizes[0])
    for row, node in zip(sizes, assignment, strict=True):
        loads[node] += row[node]
    return loads


def objective(problem, sizes, assignment):
    loads = loads_of(sizes, assignment)
    if problem == "bin-packing":
        return len(set(assignment))
    if problem.endswith("makespan"):
        return max(loads)
    mean = statistics.fmean(loads)
    deviation = math.sqrt(statistics.fmean((load - mean) ** 2 for load in loads))
    return deviation + (sum(loads) if problem == "unrelated-balance" else 0)


def optimum(instance):
    """By brute force; None if nothing keeps the capacity."""
    sizes = table(instance)
    everything = itertools.product(range(len(sizes[0])), repeat=len(sizes))
    kept = (each for each in everything if max(loads_of(sizes, each)) <= instance.capacity)
    return min((objective(instance.problem, sizes, each) for each in kept), default=None)


def longest_first(sizes):
    return sorted(range(len(sizes)), key=lambda task: -sum(sizes[task]))


def shortest_first(sizes):
    return sorted(range(len(sizes)), key=lambda task: sum(sizes[task]))


def place(sizes, order, rank):
    """Each task in order to the first node with the least `rank(loads, node, size)`."""
    loads, assignment = [0] * len(sizes[0]), [None] * len(sizes)
    for task in order:
        node = min(range(len(loads)), key=lambda node: rank(loads, node, sizes[task][node]))
        loads[node] += sizes[task][node]
        assignment[task] = node
    return assignment


def earliest_finish(loads, node, size):
    return loads[node] + size


def least_added_cost(loads, node, size):
    after = [load + size * (other == node) for other, load in enumerate(loads)]
    return round(statistics.pstdev(after) + size, 9)


def first_fit(capacity):
    return lambda loads, node, size: loads[node] + size > capacity


def best_fit(capacity):
    return lambda loads, node, size: (1, loads[node]) if loads[node] + size > capacity else (0, -loads[node])


def min_min(sizes):
    loads, assignment = [0] * len(sizes[0]), {}
    while len(assignment) < len(sizes):
        waiting = (task for task in range(len(sizes)) if task not in assignment)
        finish, task, node = min((load + sizes[t][n], t, n) for t in waiting for n, load in enumerate(loads))
        loads[node], assignment[task] = finish, node
    return [assignment[task] for task in range(len(sizes))]


# A route takes the pooled (size on the first node, size on the second), longest first, and yields pairs of loads.


def lpt_route(pool, own, capacity):
    first = second = 0
    for here, there in pool:
        first, second = (first + here, second) if first + here <= second + there else (first, second + there)
    yield first, second


def mlpt_route(pool, own, capacity):
    marks, left = [0, 0], list(pool)
    while left:
        lighter = int(marks[0] > marks[1])
        task = min(left, key=lambda task: (task[lighter] - task[1 - lighter], -task[lighter]))
        marks[lighter] += task[lighter]
        left.remove(task)
    yield tuple(marks)


def _schemes(pool, target):
    """Algorithm 4: the fill up to the target, then every way to end just over it."""
    taken, over = [], []
    for index, (here, _) in enumerate(pool):
        if sum(pool[i][0] for i in taken) + here <= target:
            taken.append(index)
        else:
            over.append([*taken, index])
    for chosen in (taken, *over):
        yield sum(pool[i][0] for i in chosen), sum(there for i, (_, there) in enumerate(pool) if i not in chosen)


def bfd_route(pool, own, capacity):
    yield next(_schemes(pool, capacity or sum(here for here, _ in pool) / 2))


def best_bfd_route(pool, own, capacity):
    total = sum(here for here, _ in pool)
    target = max(total - capacity, 0) if capacity else total / 2
    schemes = [loads for loads in _schemes(pool, target) if not capacity or loads[0] >= target]
    yield min(schemes, key=lambda loads: abs(loads[0] - target))


def move_or_swap_route(pool, own, capacity):
    mine = [task for task, held in zip(pool, own, strict=True) if held]
    theirs = [task for task, held in zip(pool, own, strict=True) if not held]
    first, second = sum(task[0] for task in mine), sum(task[1] for task in theirs)
    for out, back in itertools.product([*mine, (0, 0)], [*theirs, (0, 0)]):
        yield first - out[0] + back[0], second + out[1] - back[1]


def neighbours(sizes, assignment, routes, capacity=None):
    """The loads of every neighbour along the routes."""
    loads, order = loads_of(sizes, assignment), longest_first(sizes)
    for first, second in itertools.combinations(range(len(loads)), 2):
        tasks = [task for task in order if assignment[task] in (first, second)]
        pool = [(sizes[task][first], sizes[task][second]) for task in tasks]
        for route in routes:
            for pair in route(pool, [assignment[task] == first for task in tasks], capacity):
                after = list(loads)
                after[first], after[second] = pair
                yield after
