"""The HTML report of `solve`, written for a reader who has not seen the manual."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from jaxsched.batch.evaluate import sizes_taken
from jaxsched.batch.problems.registry import find_problem
from jaxsched.batch.solve import Answer
from jaxsched.errors import counted
from jaxsched.formats.instances import NamedInstance
from jaxsched.report.batch import answer_grid, answer_row, one_line, resource_grid, verdict
from jaxsched.report.frame import Page, Picture, save_figure, save_page
from jaxsched.report.grids import Grid
from jaxsched.report.load_charts import load_chart, resource_chart

MOST_CHARTS = 12  # on the page; every instance's chart is a file as well
GUIDE = (
    "The objective is what is minimized. No placement can have an objective below the bound, so the gap says how much "
    "better any other could be at most. A large gap may be the bound's weakness and not the answer's. "
    "Work counts the placements that an algorithm weighed."
)


def chart_of(named: NamedInstance, answer: Answer) -> Figure:
    """The figure of an answer's loads."""
    title = textwrap.fill(f"{one_line(named.name)[:80]}: {verdict(answer_row(named, answer))}", 75)
    if named.resources:
        return resource_chart(named, answer, title)
    return load_chart(named, answer, sizes_taken(named.instance, named.instance.sizes, answer.assignment), title)


class SolvePage:
    """The page of one command, which grows as the instances are solved."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.sections, self.verdicts = folder, list[Grid | Picture](), list[str]()
        self.infeasible = self.optimal = 0

    def add(self, stem: str, named: NamedInstance, answer: Answer) -> None:
        """Add an instance's best answer."""
        row, figure = answer_row(named, answer), chart_of(named, answer)
        self.verdicts.append(f"{named.name}: {verdict(row)}.")
        self.infeasible, self.optimal = self.infeasible + (not answer.feasible), self.optimal + (answer.gap == 0)
        if len(self.verdicts) > MOST_CHARTS:
            save_figure(self.folder / f"{stem}.assignment.png", figure)
            return
        caption = f"{counted(row['tasks'], 'task')} on {counted(row['nodes'], 'node')}."
        self.sections.append(Picture(f"{stem}.assignment", f"The nodes of {named.name}", caption, figure))
        if named.resources:
            self.sections.append(resource_grid(named, row))

    def save(self, rows: Sequence[Mapping[str, Any]], notes: Sequence[str], settings: Mapping[str, Any]) -> None:
        count, problem = len(self.verdicts), find_problem(rows[0]["problem"])
        headline = f"Of {count:,} instances, {self.optimal:,} are solved optimally"
        headline += f", and {self.infeasible:,} do not fit." if self.infeasible else "."
        if count > MOST_CHARTS:
            notes = [*notes, f"Only the first {MOST_CHARTS} instances are drawn here. The folder has every chart."]
        facts = {"Problem": f"{problem.name}, which minimizes {problem.minimizes}."}
        answer = self.verdicts if count == 1 else [headline]
        save_page(self.folder, Page(answer, facts, notes, [answer_grid(rows), *self.sections], GUIDE, {}, settings))
