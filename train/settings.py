"""Random fleets and workloads with deadlines, for the recipes of `scorer` and `shadow-price`."""

import numpy as np

import jaxsched

TYPES = ("a", "b", "c")


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def draw_fleet(rng: np.random.Generator, types: int, mixed_speeds: bool, machines: int | None) -> jaxsched.Fleet:
    machines = machines or (
        200 if rng.random() < 0.015 else round(log_uniform(rng, max(2.5, types), 64 if rng.random() < 0.25 else 16))
    )
    counts = 1 + rng.multinomial(machines - types, rng.dirichlet(np.full(types, 2.0)))
    slots = 3 if 6 < machines <= 10 and mixed_speeds and rng.random() < 0.3 else 1
    groups = []
    for name, count in zip(TYPES, counts, strict=False):
        fast = int(rng.integers(count + 1)) if mixed_speeds else 0
        groups += [
            jaxsched.Group(int(count) - fast, name, 1, slots),
            jaxsched.Group(fast, name, rng.uniform(1, 3), slots),
        ]
    return jaxsched.Fleet(groups)


def draw_setting(
    rng: np.random.Generator,
    provisioned: bool = False,
    machines: int | None = None,
    load: float | None = None,
    tight_share: float = 0.45,
) -> tuple[jaxsched.Workload, jaxsched.Fleet]:
    """Jobs of about one length under a tight deadline; or a log's, of any length, in bursts; or anything between.

    The types of a `provisioned` fleet have about the shares that its jobs need. What is not given is drawn.
    """
    family = rng.choice(["tight", "log", "any"], p=[tight_share, *(1 - tight_share) * np.array([7, 4]) / 11])
    types = {"tight": rng.choice([1, 2, 3], p=[0.1, 0.75, 0.15]), "log": 1, "any": rng.integers(1, 4)}[family]
    fleet = draw_fleet(rng, int(types), mixed_speeds=family == "any", machines=machines)
    shares = rng.dirichlet(np.full(types, 2.0))
    capacity = np.array([sum(g.count * g.speed * g.slots for g in fleet.groups if g.type == t) for t in TYPES[:types]])
    if provisioned:
        shares = rng.dirichlet(60 * capacity / capacity.sum())

    # Work that overflows its own type's machines takes twice as long, so find the rate that fills the fleet with it.
    rates = np.linspace(0, capacity.sum(), 500)[:, None] * shares
    needed = (rates + np.maximum(rates - capacity, 0)).sum(axis=1) / capacity.sum()
    load = load or rng.uniform(0.35, 0.8 if family == "tight" else 0.85)
    rate = float(np.interp(load, needed, rates.sum(axis=1)))
    mix = dict(zip(TYPES, [*shares.tolist(), 0.0, 0.0], strict=False))
    if family == "tight":
        cv, deadline = rng.uniform(0.05, 0.2), 1 + log_uniform(rng, 0.15, 0.8)
        return jaxsched.Workload(rate, mix=mix, deadline=deadline, mean_length=1, length_cv=cv), fleet
    workload = jaxsched.Workload(
        rate,
        mix=mix,
        deadline=log_uniform(rng, 0.7, 20),
        lengths=str(rng.choice(["lognormal", "pareto"], p=[0.8, 0.2])),
        mean_length=1,
        length_cv=log_uniform(rng, 0.3, 5),
        burstiness=1 if rng.random() < 0.3 else log_uniform(rng, 1.5, 50),
    )
    return workload, fleet


def crowded_settings(seed: int, count: int) -> list[tuple[jaxsched.Workload, jaxsched.Fleet]]:
    """Of 4 to 128 machines, half of them under 16, and mostly with tight deadlines.

    The larger a fleet, the fuller it must be before its jobs get in each other's way.
    """
    rng, settings = np.random.default_rng(seed), []
    for _ in range(count):
        machines = round(4 * 32 ** (rng.random() ** 1.3))
        load = 1 - 0.45 / machines**0.5 - rng.uniform(0, 0.75) / machines**0.3
        settings.append(draw_setting(rng, rng.random() < 0.4, machines, load, tight_share=0.7))
    return settings
