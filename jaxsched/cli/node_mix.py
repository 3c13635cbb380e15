"""The part of `jaxsched solve` that takes node types or Kubernetes' objects."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jaxsched.cli.output import note, output_folder, print_json

if TYPE_CHECKING:
    from jaxsched.formats.clusters import ClusterFiles

NodeTypes = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="A table of node types and prices, of which to find the cheapest mix."),
]
NodeWhere = Annotated[
    list[str] | None, typer.Option(metavar="COLUMN=VALUE", help="Use only these node types; != leaves out. Repeatable.")
]
Zones = Annotated[
    str | None,
    typer.Option(metavar="A,B,C", help="Zones for the pods' constraints; by default, those of today's nodes."),
]


def is_node_mix(files: list[Path], problem: str | None) -> bool:
    """Whether the files are Kubernetes' objects. A pipe cannot be read twice, so it counts if no problem is named."""
    from jaxsched.formats.kubernetes.documents import is_kubernetes

    if problem and problem.lower() != "vector-packing":
        return False
    return any(is_kubernetes(path) or not (problem or path.is_file()) for path in files)


def solve_node_mix(
    files: "ClusterFiles", time_limit: float | None, seed: int, out: Path | None, overwrite: bool, as_json: bool
) -> bool:
    """Solve, print and save. Returns whether every pod has a node."""
    from jaxsched.api.node_mix import solve_cluster
    from jaxsched.formats.clusters import read_cluster

    note((named := read_cluster(files)).description)
    with output_folder(out, overwrite, ["summary", "nodes", "assignment"], "nodes.png", "report.html"):
        result = solve_cluster(files, named, time_limit, seed)
        if as_json:
            print_json([result.row], notes=result.notes)
            for line in (*result.notes, *(f"{pod} fits no node: {why}" for pod, why in result.row["unplaced"].items())):
                note(line)
        else:
            print(result)
        if out:
            result.save(out, overwrite=True)
    return result.row["feasible"]
