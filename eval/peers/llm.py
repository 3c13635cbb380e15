"""Replicas of a language model behind a round robin, one step at a time in plain Python, with no shared prefixes."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter

import jaxsched


@dataclass(eq=False, slots=True)
class Request:
    arrival: float
    input_tokens: int
    final: int  # the input and all the output
    known: int  # the input and the output so far
    computed: int = 0
    decoding: bool = False
    cached: int = 0  # tokens that it has released, and that have not been evicted


class Released:
    """Requests whose tokens are still cached, the oldest first."""

    def __init__(self) -> None:
        self.requests: deque[Request] = deque()
        self.tokens = 0

    def add(self, request: Request) -> None:
        self.requests.append(request)
        self.tokens, request.cached = self.tokens + request.computed, request.computed
        request.computed, request.decoding = 0, False

    def evict_to(self, room: int) -> None:
        while self.tokens > room:
            evicted = min(self.requests[0].cached, self.tokens - room)
            self.tokens, self.requests[0].cached = self.tokens - evicted, self.requests[0].cached - evicted
            if not self.requests[0].cached:
                self.requests.popleft()

    def take(self, request: Request) -> None:
        if request.cached:
            self.requests.remove(request)
            self.tokens, request.computed, request.cached = self.tokens - request.cached, request.cached, 0


def _first_token_times(coming: deque[Request], group: jaxsched.Group) -> Iterator[float]:
    assert isinstance(group.step, dict) and group.batch_tokens and group.kv_tokens
    base, prefill_token, sequence, kv_token = itemgetter("base", "prefill_token", "sequence", "kv_token")(group.step)
    running: list[Request] = []
    waiting: deque[Request] = deque()
    now, free, released = 0.0, group.kv_tokens, Released()
    while coming or waiting or running:
        if not running and not waiting:
            now = max(now, coming[0].arrival)
        while coming and coming[0].arrival <= now:
            waiting.append(coming.popleft())
        budget, seconds, index = group.batch_tokens, base, 0
        while budget:
            if index == len(running):
                if not waiting or index == group.slots or waiting[0].known > free:
                    break
                released.evict_to(free)
                released.take(waiting[0])
                free -= waiting[0].computed
                running.append(waiting.popleft())
            request = running[index]
            tokens = min(request.known - request.computed, budget)
            if tokens > free:
                waiting.appendleft(last := running.pop())
                free += last.computed
                released.add(last)
                continue
            request.computed += tokens
            free, budget, index = free - tokens, budget - tokens, index + 1
            seconds += sequence + kv_token * request.known if request.decoding else prefill_token * tokens
        now += seconds
        released.evict_to(free)
        for request in [request for request in running if request.computed == request.known]:
            request.known, request.decoding = request.known + 1, True
            if request.known == request.input_tokens + 1:
                yield now - request.arrival
            if request.known == request.final:
                running.remove(request)
                free += request.computed
                released.add(request)


def mean_ttft_step_by_step(trace: jaxsched.Trace, group: jaxsched.Group) -> float:
    """The mean time to first token on the replicas of `group`, whose cache must have room for each request."""
    assert trace.input_tokens is not None and trace.output_tokens is not None
    rows = zip(trace.arrival.tolist(), trace.input_tokens.tolist(), trace.output_tokens.tolist(), strict=True)
    requests = [Request(arrival, prompt, prompt + output, prompt) for arrival, prompt, output in rows]
    queues = (deque(requests[first :: group.count]) for first in range(group.count))
    return sum(sum(_first_token_times(queue, group)) for queue in queues) / trace.jobs
