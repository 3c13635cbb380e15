"""The frame of every HTML report: an answer, facts, notes, and then tables and pictures, in one file."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from matplotlib.figure import Figure

from jaxsched.report.grids import Grid
from jaxsched.report.words import without_flags
from jaxsched.runtime.files import replacing, versions, write_text


class Picture(NamedTuple):
    name: str  # of its PNG file, without the ending
    title: str
    caption: str
    figure: Figure


class Page(NamedTuple):
    """All text is escaped, so it may hold users' names."""

    answer: Sequence[str]  # the headline, and the sentences below it
    facts: Mapping[str, str]  # what was asked, under short headings
    notes: Sequence[str]
    sections: Sequence[Grid | Picture]
    guide: str  # the paragraph under "How to read this"
    terms: Mapping[str, str]  # a sentence for each policy or algorithm
    settings: Mapping[str, Any]

    @property
    def pictures(self) -> list[Picture]:
        return [section for section in self.sections if isinstance(section, Picture)]


def _flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= _flat(value, f"{prefix}{key}.")
        elif value is not None:
            flat[prefix + key] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return flat


def save_figure(path: Path, figure: Figure) -> bytes:
    """Write a PNG file, and return its content."""
    figure.savefig(png := io.BytesIO(), format="png")
    with replacing(path) as scratch:
        scratch.write_bytes(png.getvalue())
    return png.getvalue()


def save_page(folder: Path, page: Page) -> None:
    """Write each picture as a file, and report.html with the pictures inside it."""
    images = {one.name: save_figure(folder / f"{one.name}.png", one.figure) for one in page.pictures}
    environment = jinja2.Environment(loader=jinja2.PackageLoader("jaxsched.report", "."), autoescape=True)
    html = environment.get_template("report.html.jinja").render(
        page=page,
        notes=[note for note in dict.fromkeys(map(without_flags, page.notes)) if note],
        images={name: base64.b64encode(png).decode() for name, png in images.items()},
        settings=_flat({**page.settings, "versions": versions()}),
    )
    write_text(folder / "report.html", html)
