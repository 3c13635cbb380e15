"""The flags that several commands share, and the parsing of their values."""

import inspect
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxsched.errors import InputError


def option(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, show_default=False)


Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of a table.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace earlier results in the output folder.")]
Resume = Annotated[bool, typer.Option("--resume", help="Go on with the run in the output folder.")]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seed of every random draw.")]
Policies = Annotated[
    list[str] | None, option("A built-in name, a run folder or FILE.py:NAME; repeat it. Default: built-in ones.", "P")
]
Streams = Annotated[int | None, option("Independent streams of jobs. Default: 64, or 1 of a trace.", "N")]
RandomTies = Annotated[bool, typer.Option("--random-ties", help="Break ties at random, not by lowest index.")]
Out = Annotated[Path | None, option("Write CSV tables, settings, plots and an HTML report here.", "DIR")]
Where = Annotated[list[str] | None, option("Keep only these rows, or with != the others; may repeat.", "COLUMN=VALUE")]
NoHeader = Annotated[bool, typer.Option("--no-header", help="The first row is data; --column counts from 1.")]
FormatName = Annotated[
    str | None, option("csv, json, parquet, xlsx, swf, sacct, nginx, haproxy, envoy, traefik, junit or spaces.", "NAME")
]
Pattern = Annotated[str | None, option("Read each line by this; its named groups are the columns.", "REGEX")]


def with_flags(
    wrapper: Callable[..., None], command: Callable[..., None], parameters: Sequence[inspect.Parameter]
) -> Callable[..., None]:
    """Give `wrapper` the name and help of `command`, and these parameters as its flags."""
    flags = [one.replace(kind=one.KEYWORD_ONLY) for one in parameters]
    wrapper = wraps(command)(wrapper)
    wrapper.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {one.name: one.annotation for one in flags}
    return wrapper


def pairs(flag: str, items: list[str], form: str) -> dict[str, str]:
    """`NAME=VALUE` items as a dict."""
    found: dict[str, str] = {}
    for item in items:
        name, _, value = map(str.strip, item.partition("="))
        if not name or not value:
            raise InputError(f"{flag} {item!r} is not of the form {form}")
        if found.get(name, value) != value:
            raise InputError(f"{flag} gives {name} as {found[name]} and as {value}; pass one")
        found[name] = value
    return found


def number(flag: str, text: str) -> float:
    try:
        return float(text)
    except ValueError as error:
        raise InputError(f"{flag}: {text!r} is not a number") from error


def parse_value(text: str) -> Any:
    """A number, true, false or none where the text is one, and otherwise the text."""
    for read in (int, float, json.loads):
        with suppress(ValueError):
            return read(text.lower().replace("none", "null"))
    return text


def parse_numbers(flag: str, text: str, form: str) -> dict[str, float]:
    """`a=0.2,b=0.8` as a dict."""
    return {name: number(flag, value) for name, value in pairs(flag, text.split(","), form).items()}
