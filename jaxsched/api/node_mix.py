"""The cheapest nodes for the pods in a user's files."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxsched.cluster.solve import cheapest_mix
from jaxsched.errors import InputError
from jaxsched.formats.clusters import ClusterFiles, NamedCluster, read_cluster
from jaxsched.formats.tables import TableOptions
from jaxsched.report.node_mix import MixReport
from jaxsched.runtime.files import one_result


@dataclass(frozen=True, repr=False)
class NodeMix:
    """A mix of nodes and its bound. Printing it gives what the command prints."""

    row: dict[str, Any]  # as in --json
    notes: list[str]
    settings: dict[str, Any]
    _report: MixReport

    def __repr__(self) -> str:
        return str(self._report)

    def save(self, folder: str | Path, overwrite: bool = False) -> None:
        """Write the tables, the picture and report.html."""
        from jaxsched.report.node_mix_files import save_mix

        with one_result(folder, overwrite) as path:
            save_mix(path, self._report, self.settings)


def solve_cluster(files: ClusterFiles, named: NamedCluster, time_limit: float | None, seed: int) -> NodeMix:
    if time_limit is not None and not 0 < time_limit < math.inf:
        raise InputError(f"--time-limit must be a positive number of seconds, not {time_limit}")
    report = MixReport(named, cheapest_mix(named.cluster, time_limit, seed))
    settings = {
        "files": list(map(str, files.pods)),
        "node_types": files.node_types and str(files.node_types),
        "capacity": files.capacity and str(files.capacity),
        "nodes": files.max_nodes,
        "zones": list(named.cluster.zones) or None,
        "where": list(files.table.where) or None,
        "node_where": list(files.node_where) or None,
        "time_limit": time_limit,
        "seed": seed,
    }
    return NodeMix(report.row, list(report.cautions()), settings, report)


def _several(values: Any) -> list[Any]:
    return [values] if isinstance(values, str | Path) else list(values)


def cheapest_nodes(
    pods: str | Path | Sequence[str | Path],
    node_types: str | Path | None = None,
    *,
    capacity: str | Mapping[str, float | str] | None = None,
    zones: Sequence[str] = (),
    where: Sequence[str] = (),
    node_where: Sequence[str] = (),
    time_limit: float | None = None,
    seed: int = 0,
) -> NodeMix:
    """The cheapest mix of nodes found for some pods, with a bound on how much cheaper any could be.

    Args:
        pods: Files or folders of kubectl's output or of manifests, or tables of pods. Nodes among them are today's.
        node_types: A table of names, prices and resources. docs/clusters.md lists its columns.
        capacity: In its place, one shape of node, such as {"cpu": 16, "memory": "64Gi"}. The cost is then their number.
        zones: Where a type can be had, for constraints on zones. By default, the zones of today's nodes.
        where: Which pods to read, as in "namespace!=test".
        node_where: Which types to use, as in "family=m7i".
        time_limit: Seconds to search. Without it the work is fixed, and a seed always gives the same mix.
    """
    files = ClusterFiles(
        [Path(path) for path in _several(pods)],
        Path(node_types) if node_types else None,
        capacity,
        zones=_several(zones),
        node_where=_several(node_where),
        table=TableOptions(where=_several(where)),
    )
    return solve_cluster(files, read_cluster(files), time_limit, seed)
