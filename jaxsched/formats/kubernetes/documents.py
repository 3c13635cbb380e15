"""The objects in JSON and YAML files. No message quotes a file, whose environment variables may hold secrets."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from jaxsched.errors import InputError
from jaxsched.formats.opening import ending, read_text, reading, text_blocks

MAX_YAML = 30_000_000  # characters that are parsed at once
YAML_ENDINGS, TABLE_ENDINGS = (".yaml", ".yml"), (".csv", ".tsv", ".parquet", ".pq", ".xlsx", ".xlsm", ".vbp")
_UNUSED_LISTS = ("env", "envFrom", "args", "command", "managedFields", "volumeMounts", "images")
_SPACE = re.compile(r"\s*")


def is_kubernetes(path: Path) -> bool:
    """Whether this is a folder, YAML, or a file that begins like Kubernetes' objects. A pipe is not read."""
    if path.is_dir() or ending(path) in YAML_ENDINGS:
        return True
    if not path.is_file() or ending(path) in TABLE_ENDINGS:
        return False
    return bool(re.search(r'(?m)^apiVersion:|"apiVersion"\s*:|"kind"\s*:\s*"(Pod|List)"', next(text_blocks(path), "")))


def _slim(mapping: dict[str, Any]) -> dict[str, Any]:
    """Drop nulls, which Kubernetes takes as absent, and bulky lists that have no bearing on scheduling."""
    unused = [key for key in _UNUSED_LISTS if isinstance(mapping.get(key), list)]
    return {key: value for key, value in mapping.items() if value is not None and key not in unused}


class _Joined(yaml.MarkedYAMLError):
    """Two objects in one document."""


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Leaves numbers, dates and truth values as text, so that a label such as 1.10 keeps its spelling."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def _mapping(loader: _Loader, node: yaml.MappingNode) -> dict[str, Any]:
    """PyYAML keeps the last of two equal keys, which would drop an object from files that were joined with cat."""
    kinds = [key for key, _ in node.value if key.value == "kind"]
    if len(kinds) > 1:
        raise _Joined(problem_mark=kinds[1].start_mark)
    return _slim(loader.construct_mapping(node, deep=True))


_Loader.add_constructor("tag:yaml.org,2002:map", _mapping)


def _from_json(path: Path, text: str) -> Iterator[Any]:
    decoder, position = json.JSONDecoder(object_hook=_slim), 0
    while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        try:
            document, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {error.lineno}: not JSON ({error.msg}); save kubectl's output again"
            ) from None
        yield document


def _from_yaml(path: Path, text: str) -> Iterator[Any]:
    # Parsing takes 50 times the text's memory, so a list in kubectl's layout, with no anchors, goes item by item.
    by_item = text.startswith("apiVersion: v1\nitems:\n- ") and not re.search(r"(?m)[:-] &\w+( |$)|^---", text)
    first_line = 1
    for part in re.split(r"(?m)^(?=- |kind: List$)", text) if by_item else [text]:
        if len(part) > MAX_YAML:
            raise InputError(f"{path} has more YAML than the limit of {MAX_YAML // 10**6} MB; use JSON")
        try:
            yield from yaml.load_all(part, _Loader)
        except (yaml.YAMLError, ValueError) as error:
            line = f", line {first_line + mark.line}" if (mark := getattr(error, "problem_mark", None)) else ""
            if isinstance(error, _Joined):
                raise InputError(f"{path}{line}: a second kind; put a line of --- between objects") from None
            mend = "if it is a chart's template, pass helm template's output" if "{{" in part else "mend its syntax"
            raise InputError(f"{path}{line}: not YAML; {mend}") from None
        first_line += part.count("\n")


def _objects(document: Any, kind: str = "") -> Iterator[dict[str, Any]]:
    """A list's items, which the API server gives without their kind, or else the object itself."""
    if isinstance(document, list):
        for item in document:
            yield from _objects(item, kind)
    elif isinstance(document, dict) and document:
        kind = str(document.get("kind", kind))
        if (kind.endswith("List") or not kind) and "spec" not in document:
            yield from _objects(document.get("items"), kind.removesuffix("List"))
        else:
            yield document | {"kind": kind}


def read_objects(path: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Each object of a file, or of the JSON and YAML files under a folder, with its file."""
    found = (file for file in path.rglob("*") if file.is_file() and ending(file) in (*YAML_ENDINGS, ".json"))
    for file in sorted(found) if path.is_dir() else [path]:
        text = read_text(file)
        if not (text.strip() or path.is_dir()):
            raise InputError(f"{file} is empty; check that the command that wrote it worked")
        is_json = re.match(r'\s*(\[\s*)?\{\s*"', text[:1000])
        with reading(file):
            for document in (_from_json if is_json else _from_yaml)(file, text):
                yield from ((file, each) for each in _objects(document))
