"""The manual's tables of results are those that the committed CSV files give."""

import pandas as pd
import pytest

import jaxsched
from figures import draw_papers
from figures.drawing.pages import PLACE, with_tables
from figures.drawing.results import read_results

PAPERS = list(draw_papers.PAGE_TABLES)


def test_a_table_replaces_only_what_is_between_its_marks():
    other = "<!-- table: other -->\nkept\n<!-- end -->\n"
    page = f"before\n<!-- table: mine -->\nstale\n<!-- end -->\nbetween\n{other}"
    tables = {"mine": lambda: pd.DataFrame({"A": ["1"], "B": [r"\1"]})}
    made = with_tables(page, tables)
    assert made == page.replace("stale\n", "\n| A | B |\n|---|---|\n| 1 | \\1 |\n\n")
    assert with_tables(made, tables) == made


def test_the_manuals_tables_are_up_to_date():
    tables = {name: make for paper in PAPERS for name, make in draw_papers.page_tables(paper).items()}
    pages = {page.name: page.read_text(encoding="utf-8") for page in draw_papers.ROOT.glob("docs/*.md")}
    assert {name for text in pages.values() for name in PLACE.findall(text)} == set(tables)
    stale = [name for name, text in pages.items() if with_tables(text, tables) != text]
    assert not stale, "run python figures/draw_papers.py"


def test_a_reduced_run_is_not_kept_as_the_manuals(tmp_path):
    (tmp_path / "summary").mkdir()
    table = read_results(draw_papers.COMMITTED / "hccms")["hccms-ex0"]
    table.assign(size="quick").to_csv(tmp_path / "summary/hccms-ex0.csv", index=False)
    with pytest.raises(jaxsched.InputError, match="reduced run"):
        draw_papers.keep(tmp_path)
