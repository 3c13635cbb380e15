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
from jaxsched.dispatch.engine.outcome import COMPLETED, FAILED, REJECTED
from jaxsched.dispatch.model.llm.step import Step
from jaxsched.dispatch.simulate import simulate
from jaxsched.dispatch.workloads.prefixes import Prefixes, PrefixTree
from tests.dispatch import plain_llm

# Sums of these are exact in float32, so that many events tie, and a tie falls the same way in both simulators.
EXACT = {"base": 1 / 4, "prefill_token": 1 / 32, "sequence": 1 / 16, "kv_token": 1 / 512}
MORE_EXACT = EXACT | {"prefill_step": 1 / 8, "attention": 1 / 256, "overhead": 1 / 4, "overhead_token": 1 / 64}
INEXACT = {"base": 0.21, "prefill_token": 0.033, "sequence": 0.07, "kv_token": 0.0017}
MORE_INEXACT = INEXACT | {"attention": 0.003, "experts": 0.4, "expert_share": 0.13, "overhead": 0.37}
SLOTS, BLOCK, NODES = 8, 4, 256


def replicas(count=1, slots=SLOTS, step=EXACT, block_size=BLOCK, **keys):
    return js.Group(count, slots=slots, discipline="llm", step=step, block_size=block_size, **keys)


def run(source, groups, router="prefix-affinity", **keys):
    """Traces and fleets are padded to the same sizes, so that runs share compiled code."""
    if isinstance(source, js.Trace):
        prefixes = source.prefixes or Prefixes(np.zeros(source.jobs, np.int32), PrefixTree.of())
        tree = PrefixTree(*(np.pad(column, (0, max(NODES - len(column), 0))) for column in prefixes.tree[:2]), np.True_)
        source = replace(source, prefixes=replace(prefixes, tree=tree))
    return simulate(load_policies(router), source, js.Fleet(groups, **keys), RunConfig(recorded=1, width=4))[0]


def times(totals):
    """Each request's wait, time to first token and response."""
    return np.stack([totals.outcomes.wait, totals.details["ttft"], totals.outcomes.response], axis=-1)[:, 0]


def plain_replicas(groups):
    keys = ((g.slots, g.server.batch_tokens, g.kv_tokens, g.step, g.speed, g.async_scheduling, g.role) for g in groups)
    extras = ((group.server.request_tokens, group.block_size) for group in groups)
    return [plain_llm.Replica(*some, *extra) for some, extra in zip(keys, extras, strict=True)]


def plain_router(name, servers):
    def route(request, numbers):
        def cost(number):
            server = servers[number]
            unfinished, uncached = len(server.waiting) + len(server.running), request.input_tokens - server.has(request)
            costs = {
                "least-kv": server.used / server.kv_tokens,
                "least-prefill": server.to_prefill() + uncached,
                "prefix-affinity": (server.to_prefill() + uncached + (uncached + 256) * unfinished) / server.speed,
            }
            return costs[name], unfinished / server.slots, -server.speed, -server.kv_tokens

        return min(numbers, key=cost)

    return route


def random_case(seed, step, roles=None):
    rng, count = np.random.default_rng(seed), 90
    gaps = rng.integers(rng.choice([4, 20, 100]), size=count) * (rng.random(count) > 0.2) / 8
    arrival = np.cumsum(gaps * (1 if step["base"] == EXACT["base"] else rng.random(count)))
    hashes = [rng.choice(3, rng.integers(8) * (seed % 4 > 0), p=[0.6, 0.3, 0.1]).tolist() for _ in range(count)]
    inputs = [BLOCK * len(some) + int(rng.integers(1, 20 if seed % 4 else 50)) for some in hashes]
    outputs = rng.integers(1, 40, count).tolist()
    for later in range(10, count if seed % 2 else 0):  # some continue a recent request, or repeat a next turn
        if inputs[turn := later - rng.integers(1, 10)] < 40 and rng.random() < 0.6:
            outputs[turn] = min(outputs[turn], 14)
            inputs[later] = inputs[turn] + outputs[turn] + int(rng.integers(6))
            hashes[turn] += [3 + turn] * (inputs[turn] // BLOCK - len(hashes[turn]))
            hashes[later] = hashes[turn] + [3 + turn] * (inputs[later] // BLOCK - len(hashes[turn]))
    groups = [
        replicas(
            slots=int(rng.choice([1, 2, 4, 8, 8])),
            step=step,
            batch_tokens=int(rng.choice([3, 8, 16, 64])),
            kv_tokens=int(rng.choice([50, 64, 90, 120, 200, 240])),
            speed=float(rng.choice([1, 2])),
            async_scheduling=bool(rng.integers(3)),
            role=role,
            block_size=int(rng.choice([1, 4, 4, 8, 16])),
        )
        for role in roles or ["both"] * rng.integers(1, 4)
    ]
    for group in groups:  # only a model sets this, and no model is as small as these
        extra = int(rng.choice([0, 0, 3]))
        vars(group)["server"] = group.server._replace(request_tokens=extra, longest=group.kv_tokens - extra)
    trace = js.Trace.of_tokens(arrival, inputs, outputs, hash_ids=hashes, block_tokens=BLOCK)
    requests = list(map(plain_llm.Request, trace.arrival.tolist(), inputs, outputs))
    return trace, groups, plain_llm.name_shared_tokens(requests, hashes, BLOCK)


def assert_equal(ours, requests, exact=True):
    """Returns the run's sums."""
    served, tolerance = np.array([np.isfinite(request.end) for request in requests]), 0 if exact else 1e-4
    expected = np.array([np.array([r.admitted, r.first_token, r.end]) - r.arrival for r in requests])
    tpot = np.array([(r.end - r.first_token) / (r.output_tokens - 1 or np.nan) for r in requests])

    assert ours.outcomes.machine[:, 0].tolist() == [request.machine for request in requests]
    assert (ours.outcomes.status[:, 0] == REJECTED).tolist() == [request.rejected for request in requests]
    np.testing.assert_array_equal(ours.outcomes.status[:, 0] == COMPLETED, served)
    np.testing.assert_allclose(times(ours)[served], expected[served], rtol=tolerance, atol=tolerance)
    np.testing.assert_allclose(ours.details["tpot"][tpot > 0, 0], tpot[tpot > 0], rtol=1e-5)
    assert ours.sums["tpot"] == pytest.approx(np.nansum(tpot), rel=1e-5)
    assert ours.sums["output_tokens"] == sum(request.output_tokens for request in np.array(requests)[served])
    assert ours.sums["too_large"] == sum(request.rejected for request in requests)
    assert ours.sums["preemptions"] == sum(request.preemptions for request in requests)
    assert ours.sums["cached_tokens"] == sum(request.cached for request in requests)
    return ours.sums


def assert_equal_to_the_plain_loop(seed, router="prefix-affinity", step=EXACT, roles=None, patience=None):
    trace, groups, requests = random_case(seed, step, roles)
    ours = run(trace, groups, router, client=patience and js.Client(timeout=patience, cancels=True))
    plain_llm.serve(requests, servers := plain_replicas(groups), plain_router(router, servers), patience=patience)
    return assert_equal(ours, requests, step["base"] == EXACT["base"])


def total(runs, name):
    return sum(sums[name].item() for sums in runs)


@pytest.mark.parametrize(
    "router",
    [
        pytest.param("prefix-affinity", marks=pytest.mark.short),
        pytest.param("least-prefill", marks=[pytest.mark.slow, pytest.mark.optimised]),
        pytest.param("least-kv", marks=pytest.mark.slow),
    ],
)
def test_each_request_fares_as_in_the_plain_loop(router):
    steps = [EXACT] * 16 + [MORE_EXACT] * 16 + [INEXACT, MORE_INEXACT] * 4
    runs = [assert_equal_to_the_plain_loop(seed, router, step) for seed, step in enumerate(steps)]
    assert total(runs, "preemptions") > 300
    assert total(runs, "too_large") > 50
    assert total(runs, "cached_tokens") > 10_000


@pytest.mark.slow
def test_so_it_does_when_prefill_and_decoding_have_replicas_of_their_own():
    pools = ["prefill", "decode"], ["decode", "prefill", "decode"], ["prefill", "prefill", "decode", "decode"]
    runs = [assert_equal_to_the_plain_loop(seed, step=MORE_EXACT, roles=pools[seed % 3]) for seed in range(24)]
    assert total(runs, "preemptions") > 100
    assert total(runs, "too_large") > 20


@pytest.mark.slow
def test_so_it_does_when_clients_cancel():
    """On one replica, because a router is shown the room of a cancelled request as free a step early."""
    case = {"step": MORE_EXACT, "roles": ["both"], "patience": 20 + 2**-12}
    runs = [assert_equal_to_the_plain_loop(seed, **case) for seed in range(32)]
    assert 500 < total(runs, "timed_out") < 2400
    assert total(runs, "preemptions") > 90


@pytest.mark.slow
@pytest.mark.parametrize("clients", [1, 5, 40])
def test_so_it_does_in_a_closed_loop(clients):
    workload = js.Workload(jobs=200, input_tokens=20, output_tokens=12, concurrency=clients)
    trace, groups = replace(workload, concurrency=None).trace(), [replicas(batch_tokens=16, kv_tokens=120)] * 2
    requests = list(map(plain_llm.Request, trace.arrival, trace.input_tokens.tolist(), trace.output_tokens.tolist()))
    plain_llm.serve(requests, servers := plain_replicas(groups), plain_router("least-kv", servers), clients)
    assert_equal(run(workload, groups, "least-kv"), requests)


@pytest.mark.slow
def test_so_it_does_in_64_bit_mode():
    with jax.enable_x64(True):
        assert_equal_to_the_plain_loop(1)


@pytest.mark.slow
def test_so_it_does_on_mooncakes_conversations_with_their_blocks_shrunk(shared):
    rows = pd.DataFrame(map(json.loads, (shared / "data/traces/synthetic_trace.jsonl").read_text().splitlines()))
    inputs, outputs = (-(-rows.input_length * BLOCK // 512)).tolist(), (1 + rows.output_length // 16).tolist()
    hashes = rows.hash_ids.tolist()
    trace = js.Trace.of_tokens(rows.timestamp // 32, inputs, outputs, hash_ids=hashes, block_tokens=BLOCK)
    group = replicas(3, batch_tokens=64, kv_tokens=1600)
    ours = run(trace, [group], "prefix-affinity")

    requests = list(map(plain_llm.Request, trace.arrival.tolist(), inputs, outputs))
    plain_llm.name_shared_tokens(requests, hashes, BLOCK)
    plain_llm.serve(requests, servers := plain_replicas([group] * 3), plain_router("prefix-affinity", servers))
    assert times(ours)[:, 2].tolist() == [request.end - request.arrival for request in requests]
    assert ours.sums["cached_tokens"] == sum(request.cached for request in requests) > 10_000


@pytest.mark.optimised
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
def test_generated_prompts_find_their_prefixes_cached():
    tokens = {"input_tokens": 101, "output_tokens": 2, "prefixes": 40, "prefix_tokens": 100}
    trace = js.Workload(rate=0.25, jobs=400, deadline=None, **tokens).trace()
    ours = run(trace, [replicas(kv_tokens=1399, batch_tokens=64, block_size=16)])
    names = [[(path, token) for token in range(100)] for path in trace.prefixes.nodes.tolist()]
    columns = trace.arrival, trace.input_tokens, trace.output_tokens
    requests = list(map(plain_llm.Request, *(column.tolist() for column in columns), names))
    plain_llm.serve(requests, [plain_llm.Replica(SLOTS, 64, 1399, EXACT)], lambda *_: 0)
    assert ours.sums["cached_tokens"] == sum(request.cached for request in requests) > 10_000


@pytest.mark.parametrize(
    ("arrival", "prompt", "block_size", "cached"),
    [
        (100, 40, 1, 28),  # the 13 and 17 tokens of the first turn, but for the last, in whole hashes
        (100, 40, 16, 16),
        (1, 40, 1, 12),  # the output is not there yet
        (100, 29, 1, 12),  # this prompt is too short to hold it
    ],
)
def test_a_next_turn_finds_the_earlier_output_in_whole_blocks(arrival, prompt, block_size, cached):
    hashes = [[0, 1, 2, 99], list(range(prompt // BLOCK))]
    trace = js.Trace.of_tokens([0, arrival], [13, prompt], [17, 1], hash_ids=hashes, block_tokens=BLOCK)
    assert run(trace, [replicas(block_size=block_size)]).sums["cached_tokens"] == cached


def test_a_request_that_is_longer_than_the_context_is_rejected():
    totals = run(js.Trace.of_tokens([0, 1], [60, 60], [4, 5]), [replicas(context_tokens=64)])
    assert totals.outcomes.status[:, 0].tolist() == [COMPLETED, REJECTED]


@pytest.mark.slow
def test_max_jobs_holds_prompts_at_the_balancer_before_a_prefill_pool():
    groups = [replicas(role="prefill", max_jobs=1), replicas(role="decode")]
    waits = times(run(js.Trace.of_tokens([0, 0, 0], [32] * 3, [1] * 3), groups))[:, 0]
    assert waits.tolist() == [1.25, 2.5, 3.75]  # one at a time, where a batch of all three would take 3.25 s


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


@pytest.mark.parametrize("router", ["prefix-affinity", pytest.param("least-request", marks=pytest.mark.slow)])
def test_no_request_goes_to_a_replica_that_cannot_hold_it_while_another_can(router):
    trace = js.Trace.of_tokens([0, 100, 200, 300], [63, 60, 199, 200], [1, 5, 1, 1])
    totals = run(trace, [replicas(kv_tokens=64, speed=2), replicas(kv_tokens=200)], router)
    assert totals.outcomes.machine[:3, 0].tolist() == [0, 1, 1]
    assert (totals.outcomes.status[:, 0] == REJECTED).tolist() == [False, False, False, True]


@pytest.mark.parametrize("faster", [{"speed": 4}, {"step": EXACT | {"base": 1 / 16}}])
def test_the_order_of_the_groups_does_not_matter(faster):
    trace, groups = js.Trace.of_tokens(np.arange(8) * 50, [20] * 8, [20] * 8), [replicas(2), replicas(2, **faster)]
    slow_first, fast_first = run(trace, groups), run(trace, groups[::-1])
    np.testing.assert_array_equal(times(slow_first), times(fast_first))
    assert set(fast_first.outcomes.machine[:, 0]) == {0}


def test_prefix_affinity_waits_for_a_cached_prefix_only_if_that_saves_time():
    """Requests come faster than one replica can prefill their own tokens."""

    def replicas_used(shared):
        hashes = [[0] * shared + [number + 1] * (10 - shared) for number in range(12)]
        trace = js.Trace.of_tokens(
            np.r_[0, 100 + np.arange(11)], [1001] * 12, [1] * 12, hash_ids=hashes, block_tokens=100
        )
        return len(set(run(trace, [replicas(4, step=EXACT | {"prefill_token": 0.01})]).outcomes.machine[:, 0]))

    assert (replicas_used(shared=1), replicas_used(shared=10)) == (4, 1)


def test_a_request_that_arrives_during_a_step_misses_the_next_one_too():
    trace, step = js.Trace.of_tokens([0, 10.5], [1, 1], [100, 1]), dict.fromkeys(EXACT, 0) | {"base": 1}
    waits = [times(run(trace, [replicas(step=step, async_scheduling=ahead)]))[1, 0] for ahead in (True, False)]
    assert waits == [1.5, 0.5]


@pytest.mark.slow
def test_a_split_fleet_with_an_empty_pool_serves_nothing():
    for counts in (1, 0), (0, 1):
        groups = [replicas(count, role=role) for count, role in zip(counts, ("prefill", "decode"), strict=True)]
        assert run(js.Trace.of_tokens([0, 1], [5, 5], [5, 5]), groups).outcomes.status[:, 0].tolist() == [FAILED] * 2


@pytest.mark.slow
def test_a_router_cannot_tell_how_long_a_running_request_will_answer():
    def everything(seen):
        known = seen.backlog, seen.execution, seen.kv_used, seen.prefill_tokens, seen.running, seen.length
        return (1024 * sum(field.sum() for field in known)).astype(np.int32) % 3

    policy, arrival = load_policies(everything)[0], np.arange(12) * 0.75
    short, long = (js.Trace.of_tokens(arrival, np.arange(5, 17), [output] * 12) for output in (50, 500))
    first, second = (run(trace, [replicas(4)], policy).outcomes.machine[:, 0].tolist() for trace in (short, long))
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
    assert times(totals)[1, 0] == ends[ends > 4][0] - 3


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
        ({"block_size": 24}, "a power of two"),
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
