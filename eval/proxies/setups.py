"""The set-ups that are measured, and the requests that each is sent."""

from dataclasses import dataclass

import numpy as np

LENGTH_SIGMA, LONGEST = 0.8, 10  # lengths are lognormal, and at most this many times their mean
OUTAGES = 5  # in a run with a killed backend; together they last a third of it
CHECK_SECONDS, FAILED_CHECKS = 0.5, 2  # HAProxy checks a backend this often, and drops it after this many failures
FAIL_TIMEOUT = 1  # seconds for which nginx leaves a backend alone after a failed request
# The policy that stands for each proxy's `balance`. nginx has no word for round robin.
POLICIES = {
    "haproxy": {"roundrobin": "weighted-round-robin", "leastconn": "haproxy-leastconn", "random(2)": "haproxy-random"},
    "nginx": {"": "weighted-round-robin", "least_conn": "nginx-least-conn", "random two": "nginx-random-two"},
}


@dataclass(frozen=True)
class Service:
    """A kind of backend and its traffic. All set-ups of one service are sent the same requests."""

    name: str
    slots: tuple[int, ...]  # of each machine; a larger fleet repeats them
    mean_length: float
    rate: float = 40  # requests a second
    cpu_bound: bool = False  # a request then computes in a thread of its own; otherwise it takes a slot and sleeps
    maxconn: bool = False  # HAProxy sends a machine no more requests than it has slots, and queues the rest


@dataclass(frozen=True)
class Setup:
    service: Service
    machines: int
    proxy: str
    balance: str
    source: bool = False  # whether the service's other set-ups are predicted from its log
    killed: bool = False  # the first machine is killed and restarted, `OUTAGES` times
    retries: int = 0

    @property
    def slots(self) -> list[int]:
        return sorted(np.resize(self.service.slots, self.machines).tolist(), reverse=True)

    @property
    def policy(self) -> str:
        return POLICIES[self.proxy][self.balance]

    @property
    def label(self) -> str:
        outages = f", killed, {self.retries} retries" * self.killed
        return f"{self.machines} behind {self.proxy} {self.balance or 'round robin'}{outages}"

    @property
    def name(self) -> str:
        """The name of its folder of logs."""
        words = f"{self.service.name} {self.label}"
        return "-".join("".join(letter if letter.isalnum() else " " for letter in words).split())


ONE_WORKER = Service("one worker", (1,), 0.08)
UNLIKE = Service("one or three workers", (3, 1), 0.16)
MAXCONN = Service("maxconn", (2,), 0.17, maxconn=True)
TWO_WORKERS = Service("two workers", (2,), 0.13)
LIGHT_CPU = Service("cpu-bound, light", (1,), 0.03, rate=23, cpu_bound=True)
HEAVY_CPU = Service("cpu-bound, heavy", (1,), 0.03, rate=44, cpu_bound=True)

SETUPS = [
    Setup(ONE_WORKER, 4, "haproxy", "roundrobin", source=True),
    Setup(ONE_WORKER, 5, "nginx", "least_conn", source=True),
    Setup(ONE_WORKER, 4, "haproxy", "leastconn"),
    Setup(ONE_WORKER, 4, "nginx", "random two"),
    Setup(ONE_WORKER, 5, "haproxy", "random(2)"),
    Setup(ONE_WORKER, 6, "nginx", ""),
    Setup(UNLIKE, 4, "nginx", "", source=True),
    Setup(UNLIKE, 4, "haproxy", "leastconn"),
    Setup(UNLIKE, 6, "haproxy", "roundrobin"),
    Setup(UNLIKE, 6, "nginx", "least_conn"),
    Setup(MAXCONN, 4, "haproxy", "roundrobin", source=True),
    Setup(MAXCONN, 5, "haproxy", "leastconn"),
    Setup(TWO_WORKERS, 4, "haproxy", "roundrobin", source=True),
    Setup(TWO_WORKERS, 3, "nginx", "least_conn"),
    Setup(TWO_WORKERS, 4, "haproxy", "leastconn", killed=True, retries=2),
    Setup(TWO_WORKERS, 4, "nginx", "least_conn", killed=True, retries=2),
    Setup(TWO_WORKERS, 4, "haproxy", "leastconn", killed=True),
    Setup(LIGHT_CPU, 2, "haproxy", "roundrobin", source=True),
    Setup(LIGHT_CPU, 1, "nginx", "", source=True),
    Setup(LIGHT_CPU, 2, "nginx", "least_conn"),
    Setup(HEAVY_CPU, 2, "haproxy", "roundrobin", source=True),
    Setup(HEAVY_CPU, 2, "nginx", "least_conn", source=True),
    Setup(HEAVY_CPU, 2, "haproxy", "leastconn"),
]


def requests(service: Service, seconds: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Poisson arrivals and their lengths."""
    rng, count = np.random.default_rng(seed), round(service.rate * seconds)
    relative = np.minimum(rng.lognormal(-(LENGTH_SIGMA**2) / 2, LENGTH_SIGMA, count), LONGEST)
    return np.sort(rng.uniform(0, seconds, count)), relative * service.mean_length


def outages(seconds: float) -> list[tuple[float, float]]:
    """When the first machine is killed and when it is restarted, in a run of this length."""
    period = seconds / OUTAGES
    return [((i + 1 / 3) * period, (i + 2 / 3) * period) for i in range(OUTAGES)]
