"""How a run is cut into blocks of streams and chunks of jobs. That changes speed and memory, and never a result."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.engines.choice import fifo_for
from jaxsched.dispatch.model.checks import MAX_CHUNK
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.policies.policy import Policy
from jaxsched.dispatch.workloads.jobs import STEPS, Source, power_of_two
from jaxsched.runtime import devices

POLICIES_AT_ONCE = 16
NARROW, WIDE = 16, 256  # streams in a CPU's block: fewer take a core nearly as long, and more leave its cache
EVENT_STREAMS = 64  # in a CPU's block of the event engine, or twice as many if every core gets several blocks
MANY_STREAMS = 4096  # for which a chunk of just the right length is worth compiling
CPU_BLOCK_BYTES = 2**28
CPU_CHUNK_WORK, ACCELERATOR_CHUNK_WORK = 2**26, 2**34  # slots x streams x jobs: under a second, so that Ctrl-C is quick
SHORT_CHUNK, LONG_CHUNK = 8, 16 * STEPS


class BlockLayout(NamedTuple):
    streams: int  # in a block
    steps: int  # jobs of each stream in a chunk
    teams: list[list[int]]  # policies that share a block, and so its draws


def _most_countable(source: Source, config: RunConfig) -> int:
    """Streams in a block, given that each histogram counts in int32."""
    return config.histograms * (2**31 // power_of_two(source.jobs + 1))


def _event_layout(policies: int, source: Source, fleet: Fleet, config: RunConfig, streams: int) -> BlockLayout:
    """A CPU works across the streams of a block only if they are many, and else across the cells of a single one."""
    machine_words = 32 * fleet.most_slots
    stream_bytes = 4 * (64 * STEPS + (config.width or fleet.machines) * machine_words)
    if devices.on_cpu():
        fits = power_of_two(CPU_BLOCK_BYTES // stream_bytes + 1) // 2
        wide = EVENT_STREAMS * (2 if streams >= 8 * EVENT_STREAMS * devices.workers() else 1)
        size = wide if streams >= NARROW and fits >= EVENT_STREAMS else 1
    else:
        fits = devices.most_that_fit(stream_bytes)
        rounds = -(-streams // (fits * devices.workers()))
        size = -(-streams // (rounds * devices.workers()))
    size = min(config.chunk, streams) if config.chunk else size
    size = max(min(size, fits, MAX_CHUNK, _most_countable(source, config)), 1)
    steps = LONG_CHUNK if size == 1 and source.jobs >= 16 * LONG_CHUNK else STEPS
    if streams >= MANY_STREAMS:
        steps = min(steps, max(power_of_two(source.jobs), SHORT_CHUNK))
    return BlockLayout(size, steps, [[i] for i in range(policies)])


def layout_for(
    policies: Sequence[Policy], source: Source, fleet: Fleet, config: RunConfig, streams: int
) -> BlockLayout:
    """Blocks that stay in a core's cache or fit an accelerator, and leave none of them idle."""
    if fleet.needs_events:
        return _event_layout(len(policies), source, fleet, config, streams)
    queued = [i for i, policy in enumerate(policies) if fifo_for(source, fleet, policy=policy).has_queues]
    slots = (config.width or fleet.machines) * min(fleet.most_slots, power_of_two(source.jobs + 1))
    on_cpu, workers = devices.on_cpu(), devices.workers()

    # Words for a chunk's jobs, keys and outcomes; each policy's state and what a step makes of it; and the queues.
    state_words = slots * (8 if on_cpu else 32) * min(len(policies), POLICIES_AT_ONCE)
    stream_bytes = 4 * (16 * STEPS + state_words + 4 * power_of_two(source.jobs) * bool(queued))
    fits = power_of_two(CPU_BLOCK_BYTES // stream_bytes + 1) // 2 if on_cpu else devices.most_that_fit(stream_bytes)
    fits = max(min(fits, MAX_CHUNK, _most_countable(source, config)), 1)
    if config.chunk:
        size = min(config.chunk, streams, fits)
    elif on_cpu:
        cached = min(max(power_of_two(4096 / slots), 64), WIDE)
        busy = max(power_of_two(streams * len(policies) // workers + 1) // 2, NARROW)
        size = min(cached, busy, power_of_two(streams), fits)
    else:
        rounds = -(-streams // (fits * workers))
        size = -(-streams // (rounds * workers))

    # Most runs get STEPS and so share compiled code. A call's overhead matters only to a few long streams, and the
    # padding of the last chunk only to many short ones.
    work = CPU_CHUNK_WORK if on_cpu else ACCELERATOR_CHUNK_WORK
    steps = LONG_CHUNK if size <= NARROW and source.jobs >= 16 * LONG_CHUNK else STEPS
    if streams * slots * STEPS > work:
        steps = min(steps, power_of_two(source.jobs))
    steps = max(min(steps, power_of_two(work / (size * slots))), SHORT_CHUNK)

    # Policies share a block, unless that would leave cores idle or hold several policies' queues at once.
    together = 1 if on_cpu and -(-streams // size) < 2 * workers else POLICIES_AT_ONCE
    plain = [i for i in range(len(policies)) if i not in queued]
    teams = [plain[i : i + together] for i in range(0, len(plain), together)]
    return BlockLayout(size, steps, teams + [[i] for i in queued])
