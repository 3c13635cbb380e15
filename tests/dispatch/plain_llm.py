"""The `llm` discipline of docs/llm.md, a step and a token at a time, in float64. It shares no code with the product."""

import heapq
import math
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass, field
from itertools import pairwise


@dataclass(eq=False)
class Request:
    arrival: float
    input_tokens: int
    output_tokens: int
    shared: list = field(default_factory=list)  # a name for each of the first tokens, the same in prompts that agree
    repeated: list = field(default_factory=list)  # those, and names for the output that a next turn repeats
    machine: int = -1
    ready: float = math.nan  # when its replica's scheduler can first see it
    first_start: bool = True  # whether it has yet to run on its replica
    cancelled: bool = False
    rejected: bool = False
    admitted: float = math.nan
    first_token: float = math.nan
    end: float = math.nan
    preemptions: int = 0
    cached: int = 0  # tokens found in the cache when it was first admitted
    generated: int = 0
    computed: int = 0
    decoding: bool = False

    @property
    def known(self):
        return self.input_tokens + self.generated


def repeated_output(number, others, requests, hash_ids, block_tokens):
    """The hashes of the request's prompt and output, if a next turn tells them, and else those of its prompt."""
    request, own = requests[number], hash_ids[number]
    blocks = (request.input_tokens - 1) // block_tokens
    alike = [
        other
        for other in others
        if 0 < blocks <= min(len(hash_ids[other]), (requests[other].input_tokens - 1) // block_tokens)
        and hash_ids[other][:blocks] == own[:blocks]
    ]
    if number not in alike[:-1]:
        return own[:blocks]
    turns = [requests[other] for other in alike[: alike.index(number) + 2]]
    later, whole = hash_ids[alike[len(turns) - 1]], own[: request.input_tokens // block_tokens]
    grows = all(
        b.arrival > a.arrival and b.input_tokens >= a.input_tokens + a.output_tokens for a, b in pairwise(turns)
    )
    if grows and later[: len(whole)] == whole:
        return later[: (request.input_tokens + request.output_tokens - 1) // block_tokens]
    return own[:blocks]


def name_shared_tokens(requests, hash_ids, block_tokens):
    """Set `shared` and `repeated` of the requests, which are in order of arrival, from their prompts' hashes."""
    by_first = {}
    others = [by_first.setdefault(tuple(hashes[:1]), []) for hashes in hash_ids]
    for number, some in enumerate(others):
        some.append(number)
    paths = [repeated_output(number, some, requests, hash_ids, block_tokens) for number, some in enumerate(others)]
    names = {}  # numbers, which are quicker to look up than whole paths
    blocks = [[names.setdefault(tuple(path[: i + 1]), len(names)) for i in range(len(path))] for path in paths]
    users = Counter(block for some in blocks for block in some)
    for request, some in zip(requests, blocks, strict=True):
        request.repeated = [(block, i) for block in some if users[block] > 1 for i in range(block_tokens)]
        request.shared = request.repeated[: (request.input_tokens - 1) // block_tokens * block_tokens]
    return requests


class Replica:
    def __init__(
        self, slots, batch_tokens, kv_tokens, step, speed=1.0, ahead=True, role="both", request_tokens=0, block_size=16
    ):
        self.slots, self.batch_tokens, self.kv_tokens = slots, batch_tokens, kv_tokens or math.inf
        self.step, self.speed, self.ahead, self.role = Counter(step), speed, ahead, role
        self.request_tokens, self.block_size = request_tokens, block_size
        self.waiting, self.running, self.names = deque(), [], {}
        self.holders = Counter()  # for each token in use, how many running requests hold it
        self.free = OrderedDict()  # cached tokens that no one holds, the least recently used first
        self.now, self.step_starts, self.step_ends, self.batch, self.budget = 0.0, None, None, [], 0
        self.scheduled = 0.0  # when the step under way was put together

    @property
    def used(self):
        return len(self.holders) + self.request_tokens * len(self.running)

    def whole_blocks(self, tokens):
        return tokens - tokens % self.block_size

    def name(self, request, token, names=None):
        """Two requests share a token only if they share all of its block."""
        names, last = names or request.shared, self.whole_blocks(token) + self.block_size - 1
        return (names[last], token) if last < len(names) else (request, token)

    def shared(self, request):
        if request not in self.names:
            tokens = range(self.whole_blocks(len(request.shared)))
            self.names[request] = [self.name(request, token) for token in tokens]
        return self.names[request]

    def hold(self, request, tokens):
        for token in range(request.computed, request.computed + tokens):
            name = self.name(request, token)
            self.free.pop(name, None)
            self.holders[name] += 1
        request.computed += tokens

    def evict(self):
        while self.used + len(self.free) > self.kv_tokens:
            self.free.popitem(last=False)

    def cache_as(self, name):
        """A generated token takes the place of an earlier copy, which stays where it is until it is evicted."""
        if name in self.free:
            self.free = OrderedDict((object() if old == name else old, None) for old in self.free)
        self.free[name] = None

    def release(self, request, for_good=True):
        self.running.remove(request)
        has_all = for_good and request.computed >= self.whole_blocks(len(request.repeated))
        for token in reversed(range(request.computed)):
            name = self.name(request, token)
            self.holders[name] -= 1
            if not self.holders[name]:
                del self.holders[name]
                repeated = self.name(request, token, request.repeated)
                self.cache_as(repeated if has_all and repeated not in self.holders else name)
        request.computed, request.decoding = 0, False

    def cached(self, request):
        names = (self.name(request, token) for token in range(request.known - 1))
        return [*(name in self.holders or name in self.free for name in names), False].index(False)

    def has(self, request):
        """How much of its prompt is here, or is being computed."""
        coming = {name for other in self.running for name in self.shared(other)}
        return self.whole_blocks(sum(name in coming or name in self.free for name in self.shared(request)))

    def to_prefill(self):
        """With the tokens of the step under way."""
        running = sum(r.known - r.computed + tokens for r, tokens in self.batch if not r.decoding and r in self.running)
        return running + sum(request.known for request in self.waiting)

    def fits(self, request):
        outputs = 1 if self.role == "prefill" else request.output_tokens
        return request.input_tokens + outputs + self.request_tokens <= self.kv_tokens

    def start_step(self):
        """Fill `batch` with the requests of the next step, and the tokens that each computes in it."""
        self.scheduled = self.step_starts if self.ahead and self.running else self.now
        self.batch, self.budget, self.step_starts = [], self.batch_tokens, self.now
        while len(self.batch) < len(self.running):
            request = self.running[len(self.batch)]
            tokens = min(request.known - request.computed, self.budget)
            if self.used + tokens > self.kv_tokens:
                last = self.running[-1]
                self.release(last, for_good=False)
                last.preemptions += 1
                self.waiting.appendleft(last)
                continue
            self.hold(request, tokens)
            self.batch.append((request, tokens))
            self.budget -= tokens
        self.admit()

    def admit(self):
        self.evict()
        while self.waiting and self.budget and len(self.running) < self.slots:
            request = self.waiting[0]
            held = sum(name in self.holders for name in self.shared(request))
            if request.first_start and request.ready > self.scheduled:
                break
            if self.used + request.known - held + self.request_tokens > self.kv_tokens:
                break
            present, sent = self.cached(request), request.first_start and self.role == "decode"
            cached = self.whole_blocks(present)
            for token in range(cached, present):  # the rest of a block is of no use
                del self.free[self.name(request, token)]
            if request.first_start:
                request.admitted, request.first_start = self.now, False
                request.cached += 0 if sent else cached
            self.waiting.popleft()
            self.hold(request, cached)
            self.running.append(request)
            self.hold(request, request.known - 1 - cached if sent else 0)
            tokens = min(request.known - request.computed, self.budget)
            self.hold(request, tokens)
            self.batch.append((request, tokens))
            self.budget -= tokens
            self.evict()
        self.step_ends = self.now + self.seconds() / self.speed if self.batch else None

    def seconds(self):
        step = self.step
        prefills = [(r.computed - tokens, tokens) for r, tokens in self.batch if not r.decoding]
        decoding = [request.known for request, _ in self.batch if request.decoding]
        untouched = (1 - step["expert_share"]) ** sum(tokens for _, tokens in self.batch)
        seconds = step["base"] + step["experts"] * (1 - untouched) + step["prefill_step"] * bool(prefills)
        seconds += sum(step["prefill_token"] + step["attention"] * (a + i + 0.5) for a, n in prefills for i in range(n))
        return seconds + step["sequence"] * len(decoding) + step["kv_token"] * sum(decoding)

    @property
    def due(self):
        if self.step_ends is not None:
            return self.step_ends
        return self.waiting[0].ready if self.waiting else math.inf

    def next_event(self):
        """End the step under way, if there is one, and start the next. Returns the requests that have left."""
        self.now, left = self.due, []
        for request, _ in self.batch:
            if request.computed == request.known and self.role == "prefill":
                left.append(request)
            elif request.computed == request.known:
                request.generated, request.decoding = request.generated + 1, True
                if request.generated == 1:
                    request.first_token = self.now
                if request.generated == request.output_tokens and not request.cancelled:
                    request.end = self.now
                    left.append(request)
        for request in [*sorted((r for r in self.running if r.cancelled), key=lambda r: r.arrival), *left]:
            self.release(request)
        self.start_step()
        return left

    def add(self, request, now):
        self.now, request.rejected, request.first_start = now, not self.fits(request), True
        if request.rejected:
            return
        request.ready = now + (self.step["overhead"] + self.step["overhead_token"] * request.input_tokens) / self.speed
        self.waiting.append(request)
        if self.step_ends is None:
            self.start_step()
        elif self.step_starts == now:
            self.admit()

    def cancel(self, request, now):
        """A running request stays until the end of the step."""
        self.now, request.cancelled = now, True
        if request in self.waiting:
            self.waiting.remove(request)
            if self.step_ends is None:
                self.start_step()


def usable(request, replicas, numbers):
    """Those of the `numbers` whose replica can hold the request, or all of them if none can."""
    return [number for number in numbers if replicas[number].fits(request)] or numbers


def serve(requests, replicas, route, clients=None, patience=None):
    """Fill in the fate of each of the `requests`. `route(request, numbers)` picks one of the replicas' `numbers`.

    With a number of `clients`, a request arrives when an earlier one ends. It is cancelled after `patience` seconds.
    """
    first = [number for number, replica in enumerate(replicas) if replica.role != "decode"]
    second = [number for number, replica in enumerate(replicas) if replica.role == "decode"]
    coming, timeouts, idle, now = deque(requests), [], clients, 0.0

    def send(request, number):
        request.machine = number
        replicas[number].add(request, now)
        return request.rejected

    def load(number):
        return (len(replicas[number].waiting) + len(replicas[number].running)) / replicas[number].slots

    while True:
        replica = min(replicas, key=lambda replica: replica.due)
        arrival = math.inf if not coming or idle == 0 else now if clients else coming[0].arrival
        timeout = timeouts[0][0] if timeouts else math.inf
        if (now := min(replica.due, timeout, arrival)) == math.inf:
            return requests
        if now == replica.due:
            left = replica.next_event()
            if replica.role == "prefill":
                left = [one for one in left if send(one, min(usable(one, replicas, second), key=load))]
            ended = len(left)
        elif now == timeout:
            request = heapq.heappop(timeouts)[2]
            if ended := math.isnan(request.end) and not request.rejected:
                replicas[request.machine].cancel(request, now)
        else:
            request = coming.popleft()
            request.arrival = now
            ended = send(request, route(request, usable(request, replicas, first))) - 1
            if patience:
                heapq.heappush(timeouts, (now + patience, len(requests) - len(coming), request))
        idle = idle + ended if clients else None
