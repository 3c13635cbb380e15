"""Settings whose annotations are their schema: checks, fleet files, sweeps and reports all read the annotations.

A new key is one line in a `Table`:

    startup: Annotated[Seconds, Says("A new machine takes {time} to start."), Needs("target")] = 0.0
"""

from collections.abc import Mapping
from dataclasses import MISSING, fields
from functools import cache
from typing import Annotated, Any, NamedTuple, Self, get_args, get_origin, get_type_hints

import msgspec
from msgspec import inspect

from jaxsched.dispatch.model.checks import MAX_MACHINES, MAX_SECONDS, number_words
from jaxsched.errors import InputError


def between(low: float, high: float) -> msgspec.Meta:
    return msgspec.Meta(ge=low, le=high)


Seconds = Annotated[float, between(0, MAX_SECONDS)]
Share = Annotated[float, between(0, 1)]
MachineCount = Annotated[int, between(1, MAX_MACHINES)]


class Needs(NamedTuple):
    """Marks a key that would do nothing unless the other `key` is given or, with a `value`, has that value."""

    key: str
    value: str | None = None
    article: str = ""  # before the key's name in the error


class Says(NamedTuple):
    """A report's sentence for a key that is not at its default. It may hold `{value}` or, for seconds, `{time}`."""

    sentence: str


class Example(NamedTuple):
    """What the error for a bad value should add, such as "a utilization such as 0.6"."""

    words: str


class Unchecked:
    """Marks a key that holds an object of ours, which was checked when it was made."""


class Key(NamedTuple):
    annotation: Any
    default: Any  # MISSING for a key that must be given

    def marks(self, kind: type) -> list[Any]:
        return [mark for mark in getattr(self.annotation, "__metadata__", ()) if isinstance(mark, kind)]

    @property
    def table(self) -> "type[Table] | None":
        """The kind of table that the key holds, alone or in a list."""
        inner = (kind for kind in get_args(self.annotation) if isinstance(kind, type))
        return next((kind for kind in inner if issubclass(kind, Table)), None)

    @property
    def is_list(self) -> bool:
        return self.table is not None and type(None) not in get_args(self.annotation)


def keys_of(kind: type) -> dict[str, Key]:
    """The fields of a dataclass, by name."""
    return _keys_of(kind)


@cache
def _keys_of(kind: type) -> dict[str, Key]:
    hints = get_type_hints(kind, include_extras=True)
    defaults = {f.name: f.default_factory() if callable(f.default_factory) else f.default for f in fields(kind)}
    return {name: Key(hints[name], default) for name, default in defaults.items()}


def _expected(kind: inspect.Type) -> str:
    match kind:
        case inspect.Metadata():
            return _expected(kind.type)
        case inspect.UnionType():
            return " or ".join(_expected(one) for one in kind.types if not isinstance(one, inspect.NoneType))
        case inspect.IntType() | inspect.FloatType() if kind.ge is not None and kind.le is not None:
            return number_words(kind.ge, kind.le, whole=isinstance(kind, inspect.IntType))
        case inspect.LiteralType():
            return f"one of {', '.join(map(str, kind.values))}"
        case inspect.ListType():
            length = f" of up to {kind.max_length:,}" if kind.max_length else ""
            return f"a list{length}, each {_expected(kind.item_type)}"
        case inspect.TupleType():
            return f"[{', '.join(map(_expected, kind.item_types))}]"
    words = {inspect.BoolType: "true or false", inspect.StrType: "a name in quotes", inspect.DictType: "a table"}
    return words.get(type(kind), "a number")


def _plain(value: Any) -> Any:
    """NumPy's numbers become Python's, and lists become tuples, which cannot change."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


def _required(annotation: Any) -> Any:
    """`Annotated[int | None, between(...)]` without the None, on which msgspec allows no limits."""
    if get_origin(annotation) is Annotated and get_args(annotation.__origin__)[1:] == (type(None),):
        return Annotated[get_args(annotation.__origin__)[0], *annotation.__metadata__]
    return annotation


def _checked(name: str, value: Any, key: Key) -> Any:
    if key.table:
        tables = value if key.is_list else [value]
        if not isinstance(tables, list | tuple) or not all(isinstance(one, key.table) for one in tables):
            kind = key.table.__name__
            expected = f"a list of {kind}" if key.is_list else f"made by {kind}(...)"
            raise InputError(f"{name} must be {expected}, not {value!r}")
        return tuple(value) if key.is_list else value
    if get_origin(key.annotation) is Mapping and isinstance(value, Mapping):
        entry = Key(get_args(key.annotation)[1], MISSING)
        return {inner: _checked(f"{name}.{inner}", item, entry) for inner, item in value.items()}
    annotation = _required(key.annotation)
    try:
        msgspec.convert(plain := _plain(value), annotation)
    except msgspec.ValidationError as error:
        example = "".join(f", {mark.words}," for mark in key.marks(Example))
        expected = _expected(inspect.type_info(annotation))
        raise InputError(f"{name}{example} must be {expected}, not {value!r}") from error
    return plain


class Table:
    """The base of a frozen dataclass that checks each field against its annotation."""

    def __post_init__(self) -> None:
        keys = keys_of(type(self))
        for name, key in keys.items():
            if getattr(self, name) is not key.default and not key.marks(Unchecked):
                object.__setattr__(self, name, _checked(name, getattr(self, name), key))
        changes = self.changes()
        for name in changes:
            for needs in keys[name].marks(Needs):
                if needs.value and getattr(self, needs.key) != needs.value:
                    raise InputError(f'{name} needs {needs.key} = "{needs.value}"')
                if not needs.value and needs.key not in changes:
                    raise InputError(f"{name} needs {needs.article}{needs.key}")

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """From the fields as plain data, as a run stores them. Those left out have their defaults."""
        values = dict(settings)
        for name, key in keys_of(cls).items():
            if key.table and (given := values.get(name)) is not None:
                values[name] = [*map(key.table.from_settings, given)] if key.is_list else key.table.from_settings(given)
        return cls(**values)

    def changes(self) -> dict[str, Any]:
        """The fields that are not at their defaults."""
        values = ((name, getattr(self, name), key.default) for name, key in keys_of(type(self)).items())
        return {name: value for name, value, default in values if value != default}
