"""Seeded random fleets and jobs for the event engine. Cases with the same features share their compiled code."""

import numpy as np

import jaxsched as js

JOBS, MACHINES, TYPES = 100, 5, ["io", "compute", "batch"]
TINY = 1e-30  # acts as 0, but compiles what any other number does
FEATURES = (
    *("shared", "max_jobs", "priority", "queue_limit", "timeout", "outages", "random_outages"),
    *("client_timeout", "retries", "budget", "schedule", "target"),
    *("ejection", "breaker", "drain_limit", "zero"),
)


def random_case(seed, features, on_grid=False):
    """A trace and a fleet with these features. With `on_grid` all times are eighths, so that many events coincide."""
    rng = np.random.default_rng([seed, on_grid])

    def one_of(*values):
        return values[rng.integers(len(values))]

    def rounded(seconds):
        return np.ceil(8 * seconds) / 8 if on_grid else seconds

    def seconds(low, high):
        return float(rounded(rng.uniform(low, high)))

    def given(feature, **settings):
        return settings if feature in features else {}

    groups = []
    for count, machine_type, slots in zip((2, 2, 1), ("io", "compute", None), rng.permutation([1, 2, 4]), strict=True):
        watts = rng.uniform(50, 100)
        group = {"price": rng.uniform(1, 3), "idle_watts": watts, "busy_watts": watts + rng.uniform(0, 200)}
        group |= given(
            "shared", discipline="fifo" if machine_type == "compute" and "priority" in features else "shared"
        )
        group |= given("max_jobs", max_jobs=int(rng.integers(1, 5)))
        group |= given("random_outages", mtbf=rng.uniform(3, 20), mttr=rng.uniform(0.3, 4))
        speed = one_of(0.5, 1, 2) if on_grid else rng.uniform(0.5, 2)
        groups.append(js.Group(count, machine_type, speed, int(slots), **group))

    fleet = given("priority", priority=dict(zip(TYPES, one_of((2, 1, 0), (0, -1, 3), (0, 1, 1)), strict=True)))
    fleet |= given("queue_limit", queue_limit=one_of(0, 1, 3, 8)) | given("timeout", timeout=seconds(0.1, 3))
    if {"outages", "random_outages"} & set(features):
        fleet |= {"detection_delay": one_of(0, seconds(0, 1), seconds(1, 3)), "silent_outages": one_of(False, True)}
    outages = [
        js.Outage(
            start=one_of(0, *[seconds(0, 25)] * 7),
            duration=one_of(None, *[seconds(0.1, 5)] * 11),
            machine=int(rng.integers(MACHINES - count + 1)),
            count=count,
        )
        for count in (1, 1, one_of(2, MACHINES))
    ]
    fleet |= given("outages", outages=outages)

    client = given("client_timeout", timeout=seconds(0.5, 4), cancels=one_of(False, True))
    client |= given("retries", retries=one_of(1, 2, 4), backoff=(backoff := one_of(0, seconds(0, 0.5), seconds(0, 2))))
    client |= given("retries", max_backoff=one_of(None, 1.5 * backoff), jitter=0 if on_grid else one_of(TINY, 0.5, 1))
    causes = ["rejected", "timed_out", "failed"]
    client |= given("retries", retry_on=one_of(causes, causes, causes[1:], causes[::2]))
    client |= given("budget", budget=one_of(0, 0.1, 0.2, 0.25, 2), budget_burst=one_of(1, 3, 20))
    client |= given("ejection", eject_after=one_of(1, 2, 4), eject_for=one_of(0.5, 2), max_eject_for=one_of(1, 5))
    client |= given("ejection", eject_interval=one_of(0.25, 1), max_ejected_percent=one_of(34, 50, 100))
    if "breaker" in features:
        client |= {"max_requests": one_of(4, 10, 99), "max_pending": one_of(1, 5, 99)}
        client |= given("retries", max_active_retries=one_of(1, 3, 99))
    fleet |= {"client": js.Client(**client)} if client else {}

    # Like Kubernetes' own defaults, these times are often multiples of the period.
    period = one_of(0.5, 1, 2)
    steps = [(moment, int(rng.integers(1, MACHINES + 1))) for moment in (0, one_of(2, seconds(1, 4)), 6, 9)]
    steps = [(moment, 0 if "zero" in features and moment == 6 else machines) for moment, machines in steps]
    scaling = given("schedule", schedule=steps, repeat=one_of(None, 12, seconds(9.5, 12)))
    scaling |= given("target", target=rng.uniform(0.3, 0.9), initial=one_of(None, 2, 3), period=period)
    scaling |= given("target", tolerance=one_of(0.03, 0.11), stabilization=one_of(0, 2 * period, seconds(0, 8)))
    scaling |= given("target", up_machines=one_of(1, 4), up_percent=one_of(0, 50, 100), down_machines=one_of(None, 1))
    scaling |= given("target", request=one_of(None, 0.75)) | given(
        "drain_limit", drain_limit=one_of(0, seconds(0, 2), 99)
    )
    if scaling:
        startup = one_of(0, period, seconds(0, 3))
        fleet |= {
            "autoscale": js.Autoscale(
                startup=startup, min_machines=0 if "zero" in features else one_of(1, 2), **scaling
            )
        }

    gaps = rng.exponential(0.25, JOBS) * np.repeat(rng.choice([0.2, 1, 2.5], JOBS // 10), 10)
    gaps = np.floor(8 * gaps) / 8 if on_grid else gaps
    lengths = rounded(rng.exponential(rng.uniform(0.5, 2), JOBS))
    # The engine gets its jobs in float32, so these are numbers that float32 holds.
    gaps, lengths = (times.astype(np.float32).astype(float) for times in (gaps, lengths))
    trace = js.Trace.of(gaps.cumsum(), lengths, rng.integers(3, size=JOBS), deadline=3, types=TYPES)
    return trace, js.Fleet(groups, **fleet)
