"""Tables in the manual that are made from CSV files.

A page asks for one with the two lines `<!-- table: NAME -->` and `<!-- end -->`, and the table goes between them.
"""

import re
from collections.abc import Callable, Mapping

import pandas as pd

from figures.drawing.tables import as_markdown

PLACE = re.compile(r"^<!-- table: (\S+) -->\n.*?^<!-- end -->$", re.DOTALL | re.MULTILINE)


def with_tables(page: str, tables: Mapping[str, Callable[[], pd.DataFrame]]) -> str:
    """The page with each of these tables made anew. The rest of it, and any other table, stays as it is."""

    def filled(place: re.Match[str]) -> str:
        name = place[1]
        return f"<!-- table: {name} -->\n\n{as_markdown(tables[name]())}\n<!-- end -->" if name in tables else place[0]

    return PLACE.sub(filled, page)
