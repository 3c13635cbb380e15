"""Draw the papers' pictures (PDF and PNG) and tables (Markdown and LaTeX) from the summary CSV of eval/reproduce.py.

With no arguments, it draws the committed runs into figures/papers, and makes the manual's tables again.
"""

import argparse
import shutil
import sys
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

import matplotlib
import pandas as pd

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from figures.drawing import airl, airl_page, airl_tables, hccms, hccms_page, hccms_tables, selectors_page, tables
from figures.drawing.pages import with_tables
from figures.drawing.results import read_results
from figures.drawing.style import SETTINGS, looks_of
from jaxsched import InputError

ROOT = Path(__file__).parents[1]
COMMITTED = ROOT / "eval/results/papers"
PICTURES = airl.PICTURES | hccms.PICTURES
TABLES = airl_tables.TABLES | hccms_tables.TABLES
PAGE_TABLES = {"airl": airl_page.PAGE_TABLES, "hccms": hccms_page.PAGE_TABLES}


def draw(summary: Path, out: Path, experiments: Collection[str] = ()) -> None:
    """The pictures and tables of these experiments, or else of all in `summary`."""
    results = read_results(summary)
    looks = looks_of(name for table in results.values() for name in table["method"].unique())
    out.mkdir(parents=True, exist_ok=True)
    for name, (experiment, picture) in PICTURES.items():
        if experiment in (experiments or results):
            with matplotlib.rc_context(SETTINGS):
                figure = picture(results, looks)
                figure.savefig(out / f"{name}.png")
                figure.set_layout_engine("none")
                figure.savefig(out / f"{name}.pdf", metadata={"CreationDate": None})  # so that its bytes repeat
    for name, (experiment, tabulate) in TABLES.items():
        if experiment in (experiments or results):
            table = tabulate(experiment, results, looks)
            (out / f"{name}.md").write_text(tables.as_markdown(table), encoding="utf-8")
            (out / f"{name}.tex").write_text(tables.as_latex(table), encoding="utf-8")


def page_tables(paper: str) -> dict[str, Callable[[], pd.DataFrame]]:
    results = read_results(COMMITTED / paper)
    own = {name: partial(make, results) for name, make in PAGE_TABLES[paper].items()}
    return {**own, **(selectors_page.TABLES if paper == "hccms" else {})}


def keep(run: Path) -> list[str]:
    """Copy a full run's summaries to eval/results/papers. Returns the papers that it holds."""
    results = read_results(run / "summary")
    if any((table["size"] != "full").any() for table in results.values()):
        raise InputError(f"{run} holds a reduced run, and the manual shows only full ones")
    papers = sorted({name.partition("-")[0] for name in results})
    for paper in papers:
        for file in (*run.glob(f"summary/{paper}-*.csv"), run / "settings.json"):
            shutil.copy(file, COMMITTED / paper)
    return papers


def draw_committed(paper: str) -> None:
    draw(COMMITTED / paper, ROOT / "figures/papers")
    makers = page_tables(paper)
    for page in ROOT.glob("docs/*.md"):
        old = page.read_text(encoding="utf-8")
        if (new := with_tables(old, makers)) != old:
            page.write_text(new, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group().add_argument
    source("summary", nargs="?", type=Path, help="a run's summary folder")
    source("--paper", choices=PAGE_TABLES, help="draw only this paper's committed run")
    source("--keep", type=Path, metavar="DIR", help="first copy this full run's summaries over the committed ones")
    parser.add_argument("--out", type=Path, metavar="DIR", help="for a summary folder; by default figures beside it")
    flags = parser.parse_args()
    if flags.out and not flags.summary:
        parser.error("--out needs a summary folder, such as eval/results/papers/hccms")
    try:
        if flags.summary:
            draw(flags.summary, flags.out or flags.summary.parent / "figures")
        else:
            for paper in keep(flags.keep) if flags.keep else [flags.paper] if flags.paper else PAGE_TABLES:
                draw_committed(paper)
    except (InputError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
