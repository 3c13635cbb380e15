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
    """The assignment and the work, which weighs a task's nodes again only after its best node has been given work."""
    loads, assignment, work = [0] * len(sizes[0]), {}, len(sizes) * len(sizes[0])
    while len(assignment) < len(sizes):
        waiting = [task for task in range(len(sizes)) if task not in assignment]
        bests = [min((load + sizes[task][node], task, node) for node, load in enumerate(loads)) for task in waiting]
        finish, task, node = min(bests)
        loads[node], assignment[task] = finish, node
        work += len(waiting) + len(loads) * (sum(best[2] == node for best in bests) - 1)
    return [assignment[task] for task in range(len(sizes))], work


def sorting_work(count):
    return count * math.ceil(math.log2(max(count, 1)))


# A route takes the pooled (size on the first node, size on the second), longest first, and the indices of those on
# the first node. It returns its splits in order of preference, each as the indices for the first node, and its work.


def loads_after(pool, firsts):
    return sum(pool[i][0] for i in firsts), sum(there for i, (_, there) in enumerate(pool) if i not in firsts)


def lpt_route(pool, own, capacity):
    firsts = set()
    for index, (here, there) in enumerate(pool):
        first, second = loads_after(pool[:index], firsts)
        firsts |= {index} if first + here <= second + there else set()
    return [firsts], 2 * len(pool)


def mlpt_route(pool, own, capacity):
    loads, taken, left = [0, 0], (set(), set()), list(range(len(pool)))
    while left:
        lighter = int(loads[0] > loads[1])
        index = min(left, key=lambda i: (pool[i][lighter] - pool[i][1 - lighter], -pool[i][lighter]))
        loads[lighter] += pool[index][lighter]
        taken[lighter].add(index)
        left.remove(index)
    return [taken[0]], 2 * len(pool) + sorting_work(len(pool))


def _schemes(pool, target):
    """Algorithm 4: the fill up to the target, then every way to end just over it."""
    taken, over = set(), []
    for index, (here, _) in enumerate(pool):
        if loads_after(pool, taken)[0] + here <= target:
            taken.add(index)
        else:
            over.append({*taken, index})
    return [taken, *over]


def bfd_route(pool, own, capacity):
    return _schemes(pool, capacity or sum(here for here, _ in pool) / 2)[:1], len(pool)


def best_bfd_route(pool, own, capacity):
    total = sum(here for here, _ in pool)
    target = max(total - capacity, 0) if capacity else total / 2
    schemes = [each for each in _schemes(pool, target) if not capacity or loads_after(pool, each)[0] >= target]
    return [min(schemes, key=lambda each: abs(loads_after(pool, each)[0] - target))], 2 * len(pool)


def move_or_swap_route(pool, own, capacity):
    mine, theirs = [{i} for i in sorted(own)], [{i} for i in reversed(range(len(pool))) if i not in own]
    splits = [own - out | back for out, back in itertools.product([*mine, set()], [*theirs, set()])]
    return splits, 2 * len(mine) * len(theirs) + len(pool)


def pairs(sizes, assignment, nodes):
    """For each pair of nodes: the two, their tasks longest first, and a route's first two arguments."""
    order = longest_first(sizes)
    for first, second in itertools.combinations(range(nodes), 2):
        tasks = [task for task in order if assignment[task] in (first, second)]
        pool = [(sizes[task][first], sizes[task][second]) for task in tasks]
        yield first, second, tasks, pool, {i for i, task in enumerate(tasks) if assignment[task] == first}


def neighbours(sizes, assignment, routes, capacity=None):
    """The loads of every neighbour along the routes."""
    loads = loads_of(sizes, assignment)
    for first, second, _, pool, own in pairs(sizes, assignment, len(loads)):
        for route in routes:
            for firsts in route(pool, own, capacity)[0]:
                after = list(loads)
                after[first], after[second] = loads_after(pool, firsts)
                yield after


def gain(problem, old, new, capacity):
    """A move's rank among others, or None if it is no improvement."""
    squares = sum(load**2 for load in new) - sum(load**2 for load in old)
    if problem == "bin-packing":
        return (0 not in new, -squares) if max(old) < max(new) <= capacity else None
    if problem == "load-balance":
        return squares if squares < 0 else None
    return (-max(old), max(new), sum(new) - sum(old)) if (max(new), sum(new)) < (max(old), sum(old)) else None


def search(problem, sizes, start, routes, capacity):
    """Algorithm 2 from a feasible start. Returns the assignment and the work, which counts only the changed pairs."""
    assignment, nodes = list(start), max(start) + 1 if capacity else len(sizes[0])
    work, changed = sorting_work(len(sizes)) + problem.startswith("unrelated") * len(sizes) * nodes, range(nodes)
    while True:
        moves, work = [], work + nodes * (nodes - 1) // 2
        for first, second, tasks, pool, own in pairs(sizes, assignment, nodes):
            old, stale = loads_after(pool, own), first in changed or second in changed
            work += stale * len(pool)
            for route in routes if not capacity or all(old) else ():
                splits, cost = route(pool, own, capacity)
                work += stale * cost
                for firsts in splits:
                    if (rank := gain(problem, old, loads_after(pool, firsts), capacity)) is not None:
                        moves.append((rank, (first, second), tasks, firsts, cost))
        if not moves:
            return assignment, work
        _, changed, tasks, firsts, cost = min(moves, key=lambda move: move[0])
        work += cost
        for index, task in enumerate(tasks):
            assignment[task] = changed[index not in firsts]
