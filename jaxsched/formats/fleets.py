"""Fleets from the command line, and in TOML files."""

import re
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import MISSING
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import tomli_w

from jaxsched.dispatch.model.fleet import Fleet, Group
from jaxsched.dispatch.model.schema import Table, keys_of
from jaxsched.errors import InputError, printable
from jaxsched.formats.opening import read_text, reading
from jaxsched.runtime.files import write_text

FORMAT = 1
MAX_TEXT = 20_000_000
LISTS = {name[:-1]: key.table for name, key in keys_of(Fleet).items() if key.table and key.is_list}  # [[group]]
TABLES = {name: key.table for name, key in keys_of(Fleet).items() if key.table and not key.is_list}  # [client]
# Likely keys whose nearest spelling would mislead, or that have none.
HINTS = {
    "max_machines": "the groups' counts are the most machines that can run",
    "maxconn": "write max_jobs under [[group]]",
}


def _keys(kind: type) -> list[str]:
    """The keys of a table. At the top of a file, those are `Fleet`'s fields."""
    names = list(keys_of(kind))
    return [*(name[:-1] if name[:-1] in LISTS else name for name in names), "format"] if kind is Fleet else names


def _check_keys(table: Collection[str], kind: type) -> None:
    """TOML puts a key in the last table above it, so a known key in the wrong place is the usual mistake."""
    homes: dict[type, str] = {Fleet: "above the first table"}
    homes |= {kind: f"under [[{name}]]" for name, kind in LISTS.items()}
    homes |= {kind: f"under [{name}]" for name, kind in TABLES.items()}
    known = _keys(kind)
    for key in table:
        if key in known:
            continue
        if places := [place for other, place in homes.items() if key in _keys(other)]:
            raise InputError(f"unknown key {key!r} here; it belongs {' or '.join(places)}")
        if key in HINTS:
            raise InputError(f"unknown key {key!r}; {HINTS[key]}")
        if close := get_close_matches(key.lower(), known, 1, 0.7):
            raise InputError(f"unknown key {key!r}; did you mean {close[0]}?")
        raise InputError(f"unknown key {key!r}; the keys here are {', '.join(known)}")


def _built(kind: type, table: Mapping[str, Any], where: str) -> Any:
    try:
        _check_keys(table, kind)
        for name, key in keys_of(kind).items():
            if name not in table and key.default is MISSING:
                raise InputError(f"{name} is missing")
        return kind(**table)
    except InputError as error:
        raise InputError(f"{where}: {error}") from error


def _check_priorities(priorities: Any) -> None:
    """A setting written below [priority] would be read as a job type, and so do nothing."""
    for key in priorities if isinstance(priorities, dict) else ():
        if key in keys_of(Fleet) and not keys_of(Fleet)[key].table:
            raise InputError(
                f"priority: {key} belongs above the first table; for a job type of that name, write {key.title()}"
            )


def _from_toml(text: str, folder: Path) -> Fleet:
    content = tomllib.loads(text)
    if (version := content.pop("format", FORMAT)) != FORMAT:
        raise InputError(
            f"format is {version!r} and this version reads the number {FORMAT}; mend it, or upgrade jaxsched"
        )
    _check_keys(content, Fleet)
    _check_priorities(content.get("priority"))
    if not content.get("group"):
        raise InputError("group is missing; begin each group of machines with the line [[group]]")
    for name, kind in LISTS.items():
        tables = content.pop(name, [])
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise InputError(f"begin each {name} with the line [[{name}]], in double brackets")
        for table in tables:  # the path of a config.json counts from the fleet file
            if isinstance(model := table.get("model"), str) and model and (folder / model).exists():
                table["model"] = str(folder / model)
        content[f"{name}s"] = [_built(kind, table, f"{name} {number}") for number, table in enumerate(tables, 1)]
    for name in TABLES.keys() & content.keys():
        if not isinstance(content[name], dict):
            raise InputError(f"{name} is one table; begin it with the line [{name}], in single brackets")
        content[name] = _built(TABLES[name], content[name], name)
    return Fleet(**content)


def read_fleet(description: str | Path) -> Fleet:
    """A fleet from `8`, `io=5,compute=5` or the path of a TOML file."""
    text = str(description).strip()
    if text.lower().endswith(".toml") or Path(text).is_file():
        content = read_text(Path(text), MAX_TEXT)
        with reading(Path(text)):
            try:
                return _from_toml(content, Path(text).parent)
            except (ValueError, OverflowError) as error:  # Ours, TOML's, or Python's on a number of many digits.
                raise InputError(f"{text}: {error}") from error
    parts = [re.fullmatch(r"(?:([^=]+?)\s*=\s*)?(\d{1,18})", part.strip()) for part in text.split(",")]
    if not all(parts) or (len(parts) > 1 and not all(part and part[1] for part in parts)):
        raise InputError(f"--fleet {text!r} is none of: a count (8), counts by type (io=5,compute=5), FILE.toml")
    try:
        return Fleet([Group(int(part[2]), part[1]) for part in parts if part])
    except InputError as error:
        raise InputError(f"--fleet {text}: {error}") from error


def fleet_text(fleet: Fleet) -> str:
    """The TOML file that `read_fleet` reads as this fleet. Keys at their defaults are left out."""
    top = fleet.changes()
    tables: list[tuple[str, Table]] = [(f"[{name}]", one) for name in LISTS for one in top.pop(f"{name}s", ())]
    tables += [(name, top.pop(name)) for name in TABLES if name in top]
    # Each table is written alone, because tomli-w would put a list of short tables on one line.
    parts = [tomli_w.dumps({heading.strip("[]"): table.changes()}).partition("\n")[2] for heading, table in tables]
    headed = [f"[{heading}]\n{part}" for (heading, _), part in zip(tables, parts, strict=True)]
    return "\n".join([tomli_w.dumps({"format": FORMAT} | top), *headed])


def write_fleet(fleet: Fleet, path: str | Path, *, comment: str = "") -> None:
    """Write a TOML file that `read_fleet` reads as this fleet, under the lines of `comment`."""
    heading = "".join(f"# {printable(line)}".rstrip() + "\n" for line in comment.splitlines())
    write_text(Path(path), heading + fleet_text(fleet))
