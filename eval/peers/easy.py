"""EASY backfilling as a plain Python loop, with a heap of running jobs."""

import heapq
import math


def easy_starts(
    arrival: list[float], length: list[float], width: list[int], estimate: list[float], free: int
) -> list[float]:
    """When each job starts, on `free` slots."""
    starts, arrived = [0.0] * len(arrival), 0
    queue: list[int] = []
    running: list[tuple[float, float, int]] = []  # each one's end, expected end and width
    while arrived < len(arrival) or queue:
        now = min(running[0][0] if running else math.inf, arrival[arrived] if arrived < len(arrival) else math.inf)
        while running and running[0][0] <= now:
            free += heapq.heappop(running)[2]
        while arrived < len(arrival) and arrival[arrived] <= now:
            queue.append(arrived)
            arrived += 1
        waiting: list[int] = []
        shadow, spare = math.inf, free
        for job in queue:
            if width[job] <= free and (width[job] <= spare or now + estimate[job] <= shadow):
                starts[job], free = now, free - width[job]
                spare -= width[job] * (now + estimate[job] > shadow)
                heapq.heappush(running, (now + length[job], now + estimate[job], width[job]))
                continue
            if not waiting:
                shadow, spare = now, free - width[job]
                for end, slots in sorted(one[1:] for one in running):
                    if spare >= 0 and end > shadow:
                        break
                    shadow, spare = end, spare + slots
            waiting.append(job)
        queue = waiting
    return starts
