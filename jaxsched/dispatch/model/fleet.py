"""Fleets as users describe them."""

import heapq
import math
import unicodedata
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field, fields, replace
from functools import cached_property
from itertools import accumulate
from typing import Annotated, Any, Literal, NamedTuple

from jaxsched.dispatch.model.checks import MAX_MACHINES, MAX_SLOT_TABLE, MAX_SLOTS, MAX_TOKENS, check_number
from jaxsched.dispatch.model.llm import server as llm
from jaxsched.dispatch.model.llm.architecture import architecture_of, known_name, read_config
from jaxsched.dispatch.model.llm.gpus import gpu_of
from jaxsched.dispatch.model.llm.roofline import BLOCK_SIZE, Deployment
from jaxsched.dispatch.model.operations import MAX_CHANGES, Autoscale, Client, Interval, Outage
from jaxsched.dispatch.model.schema import MachineCount, Needs, Says, Seconds, Table, between
from jaxsched.errors import InputError

Discipline = Literal["fifo", "shared", "llm"]
Watts = Annotated[float, between(0, 1e9)]
FOR_LLM, FOR_MODEL = Needs("discipline", "llm"), Needs("model", article="a ")
CLIENT_EVENTS = ("timeout", "retries", "eject_after", "max_requests")


def type_key(name: str | None) -> str:
    """Type names match whatever their case or Unicode form; the empty name is no type, which matches every type."""
    return unicodedata.normalize("NFKC", name or "").strip().casefold()


class _NotGiven(int):
    """A default that can be told from the same number when that is given."""


class Downtime(NamedTuple):
    """One machine's part in a scheduled outage."""

    machine: int
    start: float
    end: float  # infinite if the machine never comes back


@dataclass(frozen=True)
class Group(Table):
    """`count` machines alike. Each runs `slots` jobs at once at the full `speed`, and costs `price` an hour.

    Further jobs wait under the `discipline` "fifo", and under "shared" all jobs share the slots. "llm" batches requests
    as a language model's server does. The balancer gives a machine at most `max_jobs`. A machine fails at random after
    a mean of `mtbf` seconds, for a mean of `mttr`. Busy slots raise its power from `idle_watts` to `busy_watts`.
    The keys from `batch_tokens` on are for "llm", and docs/llm.md describes them.
    """

    count: Annotated[int, between(0, MAX_MACHINES)]
    type: str | None = None
    speed: Annotated[float, between(1e-6, 1e9)] = 1.0
    slots: Annotated[int, between(1, llm.MAX_SEQUENCES)] = _NotGiven(1)
    price: Annotated[float, between(0, 1e12)] = 1.0
    _: KW_ONLY
    discipline: Discipline = "fifo"
    max_jobs: Annotated[int, between(1, 10**9)] | None = None
    mtbf: Annotated[Interval | None, Needs("mttr")] = None
    mttr: Annotated[Interval | None, Needs("mtbf")] = None
    idle_watts: Annotated[Watts | None, Needs("busy_watts")] = None
    busy_watts: Annotated[Watts | None, Needs("idle_watts")] = None
    batch_tokens: Annotated[int | None, between(1, MAX_TOKENS), FOR_LLM] = None
    kv_tokens: Annotated[int | None, between(2, llm.MAX_KV_TOKENS), FOR_LLM] = None
    step: Annotated[Mapping[str, Any] | str | None, FOR_LLM] = field(default=None, hash=False)
    model: Annotated[Mapping[str, Any] | str | None, FOR_LLM, Needs("gpu", article="a ")] = field(
        default=None, hash=False
    )
    gpu: Annotated[Mapping[str, Any] | str | None, FOR_MODEL] = field(default=None, hash=False)
    tensor_parallel: Annotated[int, between(1, 128), FOR_MODEL] = 1
    data_parallel: Annotated[int, between(1, 128), FOR_MODEL] = 1
    precision: Annotated[llm.Precision | None, FOR_MODEL] = None
    kv_precision: Annotated[llm.KvPrecision, FOR_MODEL] = "bf16"
    engine: Annotated[llm.Engine, FOR_MODEL] = "vllm"
    role: Annotated[llm.Role, FOR_LLM] = "both"
    async_scheduling: Annotated[bool, FOR_LLM] = True
    block_size: Annotated[int, between(1, 2**12), FOR_LLM] = BLOCK_SIZE
    context_tokens: Annotated[int | None, between(2, llm.MAX_KV_TOKENS), FOR_LLM] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.busy_watts or 0) < (self.idle_watts or 0):
            raise InputError(f"busy_watts must be at least idle_watts, {self.idle_watts:g}")
        if self.discipline != "llm":
            check_number("slots", self.slots, 1, MAX_SLOTS, whole=True)
        if self.block_size.bit_count() > 1:
            raise InputError(f"block_size must be a power of two, not {self.block_size}")
        if isinstance(self.model, str) and not known_name(self.model):  # so that a stored fleet needs no other file
            object.__setattr__(self, "model", read_config(self.model))
        if isinstance(self.slots, _NotGiven):
            deployment = self.deployment
            object.__setattr__(self, "slots", llm.default_limits(deployment)[0] if deployment else 1)
        if self.step is not None or self.model is not None:  # `calibrate` takes a group that has neither yet
            _ = self.server

    def changes(self) -> dict[str, Any]:
        """With a model, one slot is not the default."""
        return super().changes() | ({"slots": self.slots} if self.model else {})

    @cached_property
    def deployment(self) -> Deployment | None:
        """The model on its GPUs, if the group names them."""
        if self.model is None or self.gpu is None:
            return None
        model, ways = architecture_of(self.model), (self.tensor_parallel, self.data_parallel)
        return Deployment(
            model, gpu_of(self.gpu), self.precision or model.precision, self.kv_precision, *ways, self.engine
        )

    @cached_property
    def server(self) -> llm.Server:
        """One replica of an llm group. A key that is given wins over what the model and the GPU imply."""
        deployment, step = self.deployment, None if self.step is None else llm.step_of(self.step)
        if deployment:
            step = step or llm.predicted_step(deployment, self.role)
        if step is None:
            raise InputError("an llm group needs a model and a gpu, or a step such as `jaxsched calibrate` writes")
        kv_tokens = self.kv_tokens or min(deployment.kv_tokens() if deployment else 2**31, llm.MAX_KV_TOKENS)
        request_tokens = deployment.request_tokens(self.block_size) if deployment else 0
        context = self.context_tokens or (deployment and deployment.model.context_tokens) or kv_tokens
        return llm.Server(
            slots=self.slots,
            batch_tokens=self.batch_tokens or (llm.default_limits(deployment)[1] if deployment else llm.BATCH_TOKENS),
            kv_tokens=kv_tokens,
            request_tokens=request_tokens,
            step=step.at_speed(self.speed),
            schedules_ahead=self.async_scheduling,
            prefills_only=self.role == "prefill",
            decodes_only=self.role == "decode",
            block_size=self.block_size,
            longest=min(context, kv_tokens // self.data_parallel - request_tokens),
        )

    @property
    def starts_at_once(self) -> bool:
        """Whether no job ever waits for one of these machines, however many it holds."""
        return self.discipline == "shared" and not self.max_jobs


@dataclass(frozen=True)
class Fleet(Table):
    """Machines, numbered in the order of their groups, behind one balancer.

    A job takes length x slowdown / speed seconds. The slowdown is `slowdown[job type][machine type]` where that is
    given, and otherwise 1 when the types match and 2 when they differ. A machine rejects a job that would wait
    behind `queue_limit` others, and a job leaves once it has waited `timeout` seconds. Job types of higher
    `priority` leave a queue first; the default is 0.

    The balancer notices after `detection_delay` seconds that a machine has gone down or come back. Jobs there fail at
    once or, with `silent_outages`, hang until then. `client` sets timeouts and retries. With `autoscale`, the groups
    are the most machines that can run. Machine i is in zone i % `zones`, which spreads every group evenly.
    """

    groups: Sequence[Group]
    _: KW_ONLY
    slowdown: Mapping[str, Mapping[str, Annotated[float, between(1e-6, 1e6)]]] = field(default_factory=dict)
    queue_limit: Annotated[int, between(0, 10**9)] | None = None
    timeout: Seconds | None = None
    priority: Mapping[str, Annotated[int, between(-1000, 1000)]] = field(default_factory=dict)
    outages: Sequence[Outage] = ()
    detection_delay: Seconds = 0.0
    silent_outages: bool = False
    zones: Annotated[MachineCount, Says("The machines are spread evenly over {value} zones.")] = 1
    client: Client | None = None
    autoscale: Autoscale | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "groups", tuple(self.groups))
        super().__post_init__()
        check_number("the number of machines", self.machines, 1, MAX_MACHINES, whole=True)
        if not self.is_llm:
            check_number("machines x slots", self.machines * self.most_slots, 1, MAX_SLOT_TABLE, whole=True)
        types = list(dict.fromkeys(group.type for group in self.groups if group.type))
        for job_type, row in self.slowdown.items():
            if {type_key(name) for name in row} != {type_key(name) for name in types}:
                names = ", ".join(types) or "the groups have none"
                raise InputError(f"slowdown.{job_type} must be a table with a number for each machine type ({names})")
        self._check_groups_agree()
        self._check_outages()
        if self.autoscale:
            self.autoscale.check_fits(self.machines)
            if self.autoscale.request and self.is_llm:
                raise InputError("autoscale.request is for cores; an llm fleet follows autoscale.metric")
            if (self.autoscale.target or 0) > self.full_utilization and self.autoscale.metric != "waiting":
                raise InputError(f"autoscale.target can never be met: full machines read {self.full_utilization:.3g}")

    def _check_groups_agree(self) -> None:
        if len({group.discipline == "llm" for group in self.groups}) > 1:
            raise InputError(
                'discipline must be "llm" in every group or in none, because jobs have either tokens or lengths; '
                "give each kind of machine a fleet of its own"
            )
        roles = {group.role for group in self.groups}
        if roles not in ({"both"}, {"prefill", "decode"}):
            raise InputError('a fleet with roles needs replicas with role = "prefill" and with "decode", and no others')
        if self.autoscale and self.autoscale.metric != "demand" and not self.is_llm:
            raise InputError('autoscale.metric needs discipline = "llm"; other machines are scaled by their busy slots')
        if self.is_split and self.autoscale:
            raise InputError("autoscale is for one pool of machines, and prefill and decode are two")
        if any(group.max_jobs and group.role == "decode" for group in self.groups):
            raise InputError("max_jobs limits what the balancer sends, which is nothing to a decode replica; use slots")
        if len({group.idle_watts is None for group in self.groups}) > 1:
            raise InputError("idle_watts and busy_watts must be in every group or in none")

    def _check_outages(self) -> None:
        for number, outage in enumerate(self.outages, 1):
            if (last := outage.machine + outage.count - 1) >= self.machines:
                raise InputError(f"outage {number}: machine {last} does not exist; they are 0 to {self.machines - 1}")
            if outage.zone is not None and self.zones == 1:
                raise InputError(f"outage {number}: zone needs a line such as zones = 3 above the first table")
            if (outage.zone or 0) >= self.zones:
                raise InputError(f"outage {number}: zone {outage.zone} does not exist; they are 0 to {self.zones - 1}")
        hit = sum(len(self.machines_in(outage)) for outage in self.outages)
        check_number("the sum of the outages' counts", hit, 0, MAX_CHANGES, whole=True)

    def machines_in(self, outage: Outage) -> range:
        if outage.zone is None:
            return range(outage.machine, outage.machine + outage.count)
        return range(outage.zone, self.machines, self.zones)

    def downtimes(self) -> list[Downtime]:
        """The scheduled outages machine by machine, in order of their start. Those of one machine may overlap."""
        outages = sorted(self.outages, key=lambda outage: outage.start)
        return [Downtime(machine, one.start, one.end) for one in outages for machine in self.machines_in(one)]

    @classmethod
    def of(cls, machines: int | None = None, /, **by_type: int) -> "Fleet":
        """`Fleet.of(8)` is eight identical machines; `Fleet.of(io=5, compute=5)` is the paper's fleet."""
        plain = [] if machines is None else [Group(machines)]
        return cls(plain + [Group(count, name) for name, count in by_type.items()])

    @property
    def machines(self) -> int:
        return sum(group.count for group in self.groups)

    @property
    def slots(self) -> int:
        return sum(group.count * group.slots for group in self.groups)

    @property
    def most_slots(self) -> int:
        return max(group.slots for group in self.groups)

    @property
    def price(self) -> float:
        return sum(group.count * group.price for group in self.groups)

    @property
    def is_llm(self) -> bool:
        return self.groups[0].discipline == "llm"

    @property
    def is_split(self) -> bool:
        """Whether some replicas only prefill, and hand their requests over to others that decode."""
        return any(group.role == "prefill" for group in self.groups)

    @property
    def full_utilization(self) -> float:
        """What the autoscaler reads of the smallest machine when all its slots are busy."""
        request = self.autoscale and self.autoscale.request
        return min(group.slots for group in self.groups) / request if request else 1.0

    @property
    def has_outages(self) -> bool:
        return bool(self.outages) or any(group.mtbf for group in self.groups)

    @property
    def has_watts(self) -> bool:
        return self.groups[0].idle_watts is not None

    @property
    def needs_events(self) -> bool:
        """Whether a job's fate can change after it is placed, so that a run needs the event engine."""
        waits_or_retries = self.client and any(getattr(self.client, key) for key in CLIENT_EVENTS)
        unplain = any(group.discipline != "fifo" or group.max_jobs for group in self.groups)
        return bool(unplain or any(self.priority.values()) or self.has_outages or waits_or_retries or self.autoscale)

    def settings(self) -> dict[str, Any]:
        """The fields as plain data, which `from_settings` reads. Features that the fleet does not use are left out."""

        def used(table: Any) -> dict[str, Any]:
            wanted = {field.name for field in fields(table) if not field.kw_only} | table.changes().keys()
            return {name: value for name, value in asdict(table).items() if name in wanted}

        limits = {"queue_limit": self.queue_limit, "timeout": self.timeout}
        return used(self) | limits | {"groups": tuple(map(used, self.groups))}

    def __str__(self) -> str:
        return ",".join(f"{group.type}={group.count}" if group.type else str(group.count) for group in self.groups)

    def resized(self, machines: int) -> "Fleet":
        """The same proportions at another size. Huntington-Hill rounding: growing never takes a machine away."""
        check_number("the number of machines", machines, 1, MAX_MACHINES, whole=True)
        counts = [0] * len(self.groups)
        claims = [(0.0, -group.count, i) for i, group in enumerate(self.groups) if group.count]
        heapq.heapify(claims)
        for _ in range(machines):
            _, share, i = heapq.heappop(claims)
            counts[i] += 1
            heapq.heappush(claims, (math.sqrt(counts[i] * (counts[i] + 1)) / -share, share, i))
        return self.with_counts(counts)

    def with_counts(self, counts: Sequence[int]) -> "Fleet":
        """With this many machines in each group.

        An outage of a zone, or of some of the groups in whole, still takes all their machines. Any other keeps its
        count, and its place in its group as far as it fits there.
        """
        groups = [replace(group, count=count) for group, count in zip(self.groups, counts, strict=True)]
        before, after = ([0, *accumulate(group.count for group in some)] for some in (self.groups, groups))
        check_number("the number of machines", after[-1], 1, MAX_MACHINES, whole=True)

        def moved(outage: Outage) -> Outage | None:
            if outage.zone is not None:
                return outage
            group, end = bisect_right(before, outage.machine) - 1, outage.machine + outage.count
            if outage.machine == before[group] and end in before and outage.count < before[-1]:
                count = after[before.index(end)] - after[group]
                return replace(outage, machine=after[group], count=count) if count else None
            count = min(outage.count, after[-1])
            place = max(min(outage.machine - before[group], counts[group] - count), 0)
            return replace(outage, machine=min(after[group] + place, after[-1] - count), count=count)

        outages = self.outages if before == after else [*filter(None, map(moved, self.outages))]
        autoscale = self.autoscale and self.autoscale.resized(before[-1], after[-1])
        return replace(self, groups=groups, outages=outages, autoscale=autoscale)
