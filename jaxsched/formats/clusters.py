"""A cluster from the user's files: its pods, the node types that can be had, and the nodes that it has today."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

from jaxsched.cluster.matching import selects_node
from jaxsched.cluster.model import INSTANCE_TYPE, MAX_PODS, ZONE, Cluster, Labels, NodeType, Pods, quantity_words
from jaxsched.errors import InputError, counted, printable
from jaxsched.formats.kubernetes.documents import is_kubernetes
from jaxsched.formats.kubernetes.inventory import Inventory, read_inventory
from jaxsched.formats.node_types import TypeTable, read_pod_table, single_type
from jaxsched.formats.tables import TableOptions, comma_list

KUBELET_MAX_PODS = 110
DISK = "ephemeral-storage"


@dataclass(frozen=True)
class ClusterFiles:
    """The flags that say what to read."""

    pods: Sequence[Path]
    node_types: Path | None = None
    capacity: object = None
    max_nodes: int | None = None
    zones: Sequence[str] = ()  # each may list several, between commas
    node_where: Sequence[str] = ()
    columns: Sequence[str] = ()
    table: TableOptions = TableOptions()


@dataclass(frozen=True)
class NamedCluster:
    name: str
    cluster: Cluster
    priced: bool  # if not, a node costs 1
    nodes_today: Counter[str]  # by type
    cost_today: Fraction | None
    whole: bool  # whether --where left every pod in, so that the mix can replace today's nodes
    description: str  # sentences on what was read
    notes: list[str]  # what a reader of the answer should know


def _check_flags(files: ClusterFiles) -> None:
    if (files.node_types is None) == (files.capacity is None):
        raise InputError("say what the nodes are with one of --node-types FILE and --capacity cpu=16,memory=64Gi")
    if files.node_types and files.max_nodes:
        raise InputError("--nodes is for --capacity; to limit a type, give the table a column max_nodes")
    if files.node_where and not files.node_types:
        raise InputError("--node-where chooses among the rows of --node-types; pass that too")
    if files.node_types and is_kubernetes(files.node_types):
        raise InputError(f"{files.node_types} has no prices; pass it beside the pods, and a table to --node-types")


def _check_units(source: object, types: Sequence[NodeType], pods: Sequence[Pods]) -> None:
    """Refuse types whose CPU or memory is missing, or can hardly be in the unit of the requests."""
    for resource in ("cpu", "memory"):
        if not (request := max(each.requests.get(resource, 0) for each in pods)):
            continue
        if not (amounts := [kind.allocatable[resource] for kind in types if resource in kind.allocatable]):
            raise InputError(f"{source} does not say how much {resource} a node has; add that")
        if resource == "memory" and max(amounts) < 2**24 <= request:
            raise InputError(f"{source}: a memory of {max(amounts)} is in bytes; write a unit, as in 64Gi")
        if resource == "cpu" and min(amounts) >= 900 and request < 200:
            raise InputError(f"{source}: a cpu of {min(amounts)} is in cores; write millicores as in 3920m")


def _cost_today(nodes: Sequence[Labels], types: Sequence[NodeType], notes: list[str]) -> Fraction | None:
    """The cost of today's nodes. Each gets the lowest price among its type's rows that best fit its labels."""
    rows: dict[str | None, list[NodeType]] = {}
    for kind in types:
        rows.setdefault(kind.labels[INSTANCE_TYPE], []).append(kind)
    if unknown := sorted({node.get(INSTANCE_TYPE, "a node with no type") for node in nodes} - {*rows}):
        notes.append(f"Today's cost is not known, since the table has no price for {comma_list(unknown)}.")
        return None
    prices = (
        min((len(kind.labels.items() - node.items()), kind.price) for kind in rows[node[INSTANCE_TYPE]])[1]
        for node in nodes
    )
    return sum(prices, Fraction(0))


def _daemon_as_today(daemon: Pods, found: Inventory, keys: set[str]) -> Pods:
    """If most of today's nodes run a DaemonSet, drop its conditions on labels other than the table's `keys`.

    Clouds put such labels on all their nodes, so it would run on new nodes too.
    """
    selected = sum(selects_node(daemon, node) for node in found.nodes)
    if daemon.full_name not in found.widespread and 2 * selected <= len(found.nodes):
        return daemon
    terms = (tuple(need for need in term if need.key in keys) for term in daemon.node_terms)
    return replace(daemon, node_terms=tuple(terms))


def _cautions(cluster: Cluster) -> Iterator[str]:
    if bare := sum(each.count for each in cluster.pods if not any(each.requests.values())):
        yield f"No resources are requested by {counted(bare, 'pod')}; each takes only a place among a node's pods."
    places = [{ZONE: zone, **kind.labels} for kind in cluster.types for zone in cluster.zones or [""]]
    if idle := [each.full_name for each in cluster.daemons if not any(selects_node(each, at) for at in places)]:
        yield f"No type has the labels that these DaemonSets select, so they take no share: {comma_list(idle)}."


def _describe(found: Inventory, name: str) -> str:
    totals = defaultdict[str, Fraction](Fraction)
    for each in found.pods:
        for resource, amount in each.requests.items():
            totals[resource] += each.count * amount
    amounts = [
        f"{quantity_words(resource, total)} of {resource}" for resource, total in sorted(totals.items()) if total
    ]
    what = counted(sum(each.count for each in found.pods), "pod")
    what += f", {counted(len(found.daemons), 'DaemonSet')}" * bool(found.daemons)
    what += f", {counted(len(found.nodes), 'node')}" * bool(found.nodes)
    left_out = ", ".join(f"{counted(count, noun)} {why}".strip() for (noun, why), count in (+found.left_out).items())
    requested = f" The pods request {comma_list(amounts) or 'nothing'}." * bool(found.pods)
    return f"Read {what} from {name}.{requested}" + f" Left out: {left_out}." * bool(left_out)


def read_cluster(files: ClusterFiles) -> NamedCluster:
    _check_flags(files)
    table = TypeTable(files.node_types, files.node_where) if files.node_types else None
    objects = [path for path in files.pods if is_kubernetes(path) or not path.is_file()]
    tables = [path for path in files.pods if path not in objects]
    if not tables and (files.columns or replace(files.table, where=()) != TableOptions()):
        raise InputError("--column, --format, --pattern and --no-header are for tables, not Kubernetes' objects")
    found, descriptions = read_inventory(objects, () if tables else files.table.where), []
    for path in tables:
        if table is None:
            raise InputError(f"{path} is a table; with --capacity, pass it alone, with --problem vector-packing")
        pods, description = read_pod_table(path, table, files.columns, files.table)
        found.pods += pods
        descriptions.append(description)
    name = comma_list(path.name or str(path) for path in files.pods)
    if not 0 < (count := sum(each.count for each in found.pods)) <= MAX_PODS:
        mend = (
            f"The limit is {MAX_PODS:,} pods; use a part" if count else "Pass the output of kubectl get pods -A -o json"
        )
        raise InputError(f"{_describe(found, name)} {mend}")

    everyone, notes = [*found.pods, *found.daemons], found.notes
    resources = sorted({resource for each in everyone for resource in each.requests})
    types, description = (
        table.types(resources) if table else ([single_type(files.capacity, resources, files.max_nodes)], "")
    )
    descriptions = [_describe(found, name), *descriptions]
    if table:
        descriptions.append(
            f"Read {counted(len(types), 'node type')} from {table.table.path.name}. {description}".strip()
        )
    _check_units(files.node_types or "--capacity", types, everyone)
    if DISK in resources and not any(DISK in kind.allocatable for kind in types):
        notes.append(f"Requests for {DISK} are ignored, since the nodes' disks are not given.")
        everyone = [replace(each, requests={**each.requests, DISK: Fraction(0)}) for each in everyone]
    if objects and not all("pods" in kind.allocatable for kind in types):
        notes.append(f"A node with no stated limit takes {KUBELET_MAX_PODS} pods, which is the kubelet's default.")
    most_pods = Fraction(KUBELET_MAX_PODS if objects else MAX_PODS)
    types = [replace(kind, allocatable={"pods": most_pods, **kind.allocatable}) for kind in types]
    given = {zone.strip() for zones in files.zones for zone in zones.split(",")} - {""}
    zones = sorted(given or {node[ZONE] for node in found.nodes if ZONE in node})
    if given and not (types := [kind for kind in types if kind.labels.get(ZONE, zones[0]) in zones]):
        raise InputError(f"no type of {files.node_types} is in the zones {comma_list(zones)}; mend --zones")
    if found.with_unknown_volumes and len(zones) != 1:
        raise InputError(
            f"{found.with_unknown_volumes[0]} has a volume that may tie it to a zone; also pass the output of "
            "kubectl get pv -o json or, if all nodes are to be in one zone, name it with --zones"
        )
    keys = {ZONE, *(key for kind in types for key in kind.labels)}
    daemons = [_daemon_as_today(daemon, found, keys) for daemon in everyone[len(found.pods) :]]
    cluster = Cluster(everyone[: len(found.pods)], types, daemons, zones)
    today = None
    if found.nodes and files.node_types:
        today = _cost_today(found.nodes, TypeTable(files.node_types).types(())[0] if files.node_where else types, notes)
    by_type = Counter(node.get(INSTANCE_TYPE, "unknown") for node in found.nodes)
    notes = [printable(note) for note in (*notes, *_cautions(cluster))]
    whole = not (found.left_out["object", "by --where"] or tables and files.table.where)
    return NamedCluster(
        name, cluster, table is not None, by_type, today, whole, printable(" ".join(descriptions)), notes
    )
