"""The llm discipline, against formulas and against a plain loop that takes a step and a token at a time."""

import json
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest

import jaxsched as js
from jaxsched.api.policies import load_policies
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.engines.engine import REJECTED
from jaxsched.dispatch.model.llm_step import Step
from jaxsched.dispatch.simulate import simulate
from jaxsched.dispatch.workloads.prefixes import NO_PATH, Prefixes, Sharing
from tests.dispatch import plain_llm

# Sums of these are exact in float32, so that many events tie, and a tie falls the same way in both simulators.
EXACT = {"base": 1 / 4, "prefill_token": 1 / 32, "sequence": 1 / 16, "kv_token": 1 / 512}
INEXACT = {"base": 0.21, "prefill_token": 0.033, "sequence": 0.07, "kv_token": 0.0017}
SLOTS, BLOCK, LEVELS = 8, 4, 6


def replicas(count=1, slots=SLOTS, step=EXACT, **keys):
    return js.Group(count, slots=slots, discipline="llm", step=step, **keys)


def run(trace, groups, router="least-request", **keys):
    """All runs are padded to the same sizes, so that they share compiled code."""
    if trace.prefixes is not None:
        more = (0, 0), (0, LEVELS - trace.sharing.levels)
        paths, ends = np.pad(trace.prefixes.paths, more, constant_values=NO_PATH), np.pad(trace.prefixes.ends, more)
        trace = replace(trace, prefixes=Prefixes(paths, ends, trace.sharing._replace(levels=LEVELS)))
    fleet = js.Fleet([*groups, replicas(0)], **keys)
    return simulate(load_policies(router), trace, fleet, RunConfig(recorded=1, width=3))[0]


def times(totals):
    """Each request's wait, time to first token and response."""
    return np.stack([totals.outcomes.wait, totals.details["ttft"], totals.outcomes.response], axis=-1)[:, 0]


def plain_router(name):
    def route(index, request, servers):
        unfinished = [len(server.waiting) + len(server.running) for server in servers]
        slots = sum(server.slots for server in servers)

        def cost(number):
            server, busy = servers[number], unfinished[number] / servers[number].slots
            if name == "least-kv":
                return len(server.holders) / server.kv_tokens, busy
            if name == "least-prefill":
                return server.to_prefill() - server.has(request), busy
            if name == "prefix-affinity":
                overloaded = unfinished[number] > 1.25 * sum(unfinished) * server.slots / slots + 4
                return overloaded, -server.has(request), busy
            return busy

        return min(range(len(servers)), key=cost)

    return route


def assert_equal_to_the_plain_loop(seed, router, caching, step=EXACT):
    """Returns the run's sums."""
    rng, count = np.random.default_rng(seed), 90
    gaps = rng.integers(rng.choice([4, 20, 100]), size=count) * (rng.random(count) > 0.2) / 8
    arrival = np.cumsum(gaps * (1 if step is EXACT else rng.random(count)))
    hashes = [rng.choice(3, rng.integers(8) * caching, p=[0.6, 0.3, 0.1]).tolist() for _ in range(count)]
    inputs = [BLOCK * len(some) + int(rng.integers(1, 20 if caching else 50)) for some in hashes]
    outputs = rng.integers(1, 40, count).tolist()
    groups = [
        replicas(
            slots=int(rng.choice([1, 2, 4, 8, 8])),
            step=step,
            batch_tokens=int(rng.choice([3, 8, 16, 64])),
            kv_tokens=int(rng.choice([64, 90, 120, 200, 240])),
            speed=float(rng.choice([1, 2])),
        )
        for _ in range(rng.integers(1, 4))
    ]
    trace = js.Trace.of_tokens(arrival, inputs, outputs, hash_ids=hashes, block_tokens=BLOCK)
    if caching:  # a bound on the segments that gives every case one size of cache
        trace = replace(trace, prefixes=replace(trace.prefixes, sharing=Sharing(trace.sharing.levels, 1, 64)))
    ours = run(trace, groups, router)

    shared = plain_llm.shared_names(hashes, inputs, BLOCK)
    requests = list(map(plain_llm.Request, trace.arrival.tolist(), inputs, outputs, shared))
    servers = [plain_llm.Replica(g.slots, g.batch_tokens, g.kv_tokens, g.step, g.speed) for g in groups]
    plain_llm.serve(requests, servers, plain_router(router))
    served = np.array([not request.rejected for request in requests])
    expected = np.array([(r.admitted, r.first_token, r.end) for r in requests]) - trace.arrival[:, None]
    tpot = [(r.end - r.first_token) / (r.output_tokens - 1) if r.output_tokens > 1 else np.nan for r in requests]
    tpot, tolerance = np.array(tpot), 0 if step is EXACT else 1e-4

    assert ours.outcomes.machine[:, 0].tolist() == [request.machine for request in requests]
    np.testing.assert_array_equal(ours.outcomes.status[:, 0] == REJECTED, ~served)
    np.testing.assert_allclose(times(ours)[served], expected[served], rtol=tolerance, atol=tolerance)
    np.testing.assert_allclose(ours.details["tpot"][tpot > 0, 0], tpot[tpot > 0], rtol=1e-5)
    assert ours.sums["tpot"] / ours.sums["tpot_jobs"] == pytest.approx(np.nanmean(tpot), rel=1e-5)
    assert ours.sums["too_large"] == (~served).sum()
    assert ours.sums["preemptions"] == sum(request.preemptions for request in requests)
    assert ours.sums["cached_tokens"] == sum(request.cached for request in requests)
    return ours.sums


@pytest.mark.parametrize(
    ("router", "caching"),
    [
        ("least-request", False),
        pytest.param("prefix-affinity", True, marks=pytest.mark.short),
        pytest.param("least-prefill", True, marks=pytest.mark.slow),
        pytest.param("least-kv", True, marks=pytest.mark.slow),
    ],
)
def test_each_request_fares_as_in_the_plain_loop(router, caching):
    runs = [assert_equal_to_the_plain_loop(seed, router, caching) for seed in range(16)]
    runs += [assert_equal_to_the_plain_loop(seed, router, caching, INEXACT) for seed in range(16, 20)]
    preemptions, rejected, cached = (
        sum(s[name] for s in runs) for name in ("preemptions", "too_large", "cached_tokens")
    )
    assert preemptions > 50
    assert rejected > 5
    assert (cached > 1000) == caching


@pytest.mark.slow
def test_so_it_does_in_the_accelerators_form(as_on_a_gpu):
    with as_on_a_gpu():
        for seed in range(3):
            assert_equal_to_the_plain_loop(seed, "prefix-affinity", True)


@pytest.mark.slow
def test_so_it_does_in_64_bit_mode():
    with jax.enable_x64(True):
        assert_equal_to_the_plain_loop(0, "prefix-affinity", True)


@pytest.mark.slow
def test_so_it_does_on_mooncakes_conversations_with_their_blocks_shrunk(shared):
    rows = pd.DataFrame(map(json.loads, (shared / "data/traces/synthetic_trace.jsonl").read_text().splitlines()))
    inputs, outputs = (-(-rows.input_length * BLOCK // 512)).tolist(), (1 + rows.output_length // 16).tolist()
    hashes = rows.hash_ids.tolist()
    trace = js.Trace.of_tokens(rows.timestamp // 32, inputs, outputs, hash_ids=hashes, block_tokens=BLOCK)
    group = replicas(3, batch_tokens=64, kv_tokens=1600)
    ours = run(trace, [group], "prefix-affinity")

    names = plain_llm.shared_names(hashes, inputs, BLOCK)
    requests = list(map(plain_llm.Request, trace.arrival.tolist(), inputs, outputs, names))
    plain_llm.serve(
        requests, [plain_llm.Replica(SLOTS, 64, 1600, EXACT) for _ in range(3)], plain_router("prefix-affinity")
    )
    assert times(ours)[:, 2].tolist() == [request.end - request.arrival for request in requests]
    assert ours.sums["cached_tokens"] == sum(request.cached for request in requests) > 10_000


@pytest.mark.slow
def test_a_stream_in_a_wide_block_fares_as_it_does_alone():
    tokens = {"input_tokens": 30, "output_tokens": 12, "prefixes": 9, "prefix_tokens": 20}
    workload = js.Workload(rate=0.8, jobs=300, deadline=None, **tokens)
    fleet, router = js.Fleet([replicas(3, batch_tokens=16, kv_tokens=120)]), load_policies("least-prefill")
    (wide,) = simulate(router, workload, fleet, RunConfig(streams=64, recorded=64))
    for stream in 0, 37:
        (alone,) = simulate(router, workload.trace(0, stream), fleet, RunConfig(recorded=1))
        np.testing.assert_array_equal(wide.outcomes.machine[:, stream], alone.outcomes.machine[:, 0])
        np.testing.assert_allclose(wide.details["ttft"][:, stream], alone.details["ttft"][:, 0], rtol=1e-5)
        assert wide.sums["preemptions"][stream] == alone.sums["preemptions"][0] > 0


@pytest.mark.slow
def test_a_cache_has_entries_for_all_the_prefixes_that_fit_it():
    tokens = {"input_tokens": 101, "output_tokens": 2, "prefixes": 40, "prefix_tokens": 100}
    trace = js.Workload(rate=0.25, jobs=400, deadline=None, **tokens).trace()
    ours = run(trace, [replicas(kv_tokens=1399, batch_tokens=64)])
    names = [[(path, token) for token in range(100)] for path in trace.prefixes.paths[:, 0].tolist()]
    columns = trace.arrival, trace.input_tokens, trace.output_tokens
    requests = list(map(plain_llm.Request, *(column.tolist() for column in columns), names))
    plain_llm.serve(requests, [plain_llm.Replica(SLOTS, 64, 1399, EXACT)], lambda *_: 0)
    assert ours.sums["cached_tokens"] == sum(request.cached for request in requests) > 10_000


def test_a_lone_request_takes_its_chunks_and_then_a_step_for_each_token():
    prompt, output, step = 5000, 3000, Step(**INEXACT)
    totals = run(js.Trace.of_tokens([0], [prompt], [output]), [replicas(step=INEXACT)])
    first = 3 * step.base + prompt * step.prefill_token
    rest = sum(step.base + step.sequence + step.kv_token * (prompt + made) for made in range(1, output))
    assert times(totals)[0] == pytest.approx([0, first, first + rest], rel=1e-6)


def test_one_slot_and_one_token_make_an_md1_queue():
    workload = js.Workload(rate=1.2, jobs=20_000, deadline=None, input_tokens=8, output_tokens=1, tokens_cv=0)
    service = EXACT["base"] + 8 * EXACT["prefill_token"]
    load = workload.rate * service
    waits = times(run(workload.trace(), [replicas(slots=1)]))[:, 0]
    assert waits.mean() == pytest.approx(load * service / (2 * (1 - load)), rel=0.08)


@pytest.mark.parametrize("router", ["prefix-affinity", pytest.param("least-kv", marks=pytest.mark.slow)])
def test_a_router_passes_over_a_replica_that_is_too_small_for_the_prompt(router):
    trace = js.Trace.of_tokens([0, 100, 200, 300], [63, 64, 199, 200], [1] * 4)
    totals = run(trace, [replicas(kv_tokens=64), replicas(kv_tokens=200)], router)
    assert totals.outcomes.machine[:3, 0].tolist() == [0, 1, 1]
    assert (totals.outcomes.status[:, 0] == REJECTED).tolist() == [False, False, False, True]


def test_a_router_cannot_tell_how_long_a_running_request_will_answer():
    def everything(seen):
        known = seen.backlog, seen.execution, seen.kv_used, seen.prefill_tokens, seen.running, seen.length
        return (1024 * sum(field.sum() for field in known)).astype(np.int32) % 3

    policy, arrival = load_policies(everything)[0], np.arange(12) * 0.75
    short, long = (js.Trace.of_tokens(arrival, np.arange(5, 17), [output] * 12) for output in (50, 500))
    first, second = (run(trace, [replicas(3)], policy).outcomes.machine[:, 0].tolist() for trace in (short, long))
    assert first == second
    assert len(set(first)) > 1


@pytest.mark.slow
def test_an_outage_loses_the_cache_and_a_cancelled_request_frees_its_room():
    hashes = [[1, 2, 3]] * 3
    trace = js.Trace.of_tokens([0, 10, 30], [13] * 3, [2] * 3, hash_ids=hashes, block_tokens=BLOCK)
    totals = run(trace, [replicas()], outages=[js.Outage(start=20, duration=5)])
    assert times(totals)[:, 1].tolist() == [1 / 4 + 13 / 32, 1 / 4 + 1 / 32, 1 / 4 + 13 / 32]

    trace = js.Trace.of_tokens([0, 3], [8, 8], [1000, 1])
    totals = run(trace, [replicas(slots=1)], client=js.Client(timeout=4, cancels=True))
    ends = 1 / 2 + np.cumsum([1 / 4 + 1 / 16 + known / 512 for known in range(9, 40)])
    assert times(totals)[1, 0] == ends[ends >= 4][0] - 3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"step": "fast"}, "step must be a preset"),
        ({"step": {"base": 1}}, "step.prefill_token is missing"),
        ({"step": EXACT | {"decode": 1}}, "step.decode is unknown"),
        ({"step": EXACT | {"base": -1}}, "step.base"),
        ({"step": dict.fromkeys(EXACT, 0)}, "no time"),
        ({"batch_tokens": 0}, "batch_tokens"),
        ({"kv_tokens": 1.5}, "kv_tokens"),
    ],
)
def test_a_bad_key_is_named(keys, message):
    with pytest.raises(js.InputError, match=message):
        replicas(**keys)


def test_what_cannot_run_together_is_refused():
    requests = js.Trace.of_tokens([0], [5], [5])
    with pytest.raises(js.InputError, match="calibrate"):
        run(requests, [replicas(step=None)])
    with pytest.raises(js.InputError, match="input_tokens"):
        run(js.Trace.of([0], [1]), [replicas()])
    with pytest.raises(js.InputError, match="llm"):
        js.compare("round-robin", requests, js.Fleet.of(2))
    with pytest.raises(js.InputError, match="llm"):
        js.compare("least-kv", js.Workload(jobs=10), js.Fleet.of(2), streams=1)
