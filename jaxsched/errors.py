"""What the package raises and warns with when the input, not the code, is at fault."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A user's mistake. The message is one line that names the file, row or setting, and the mend."""


class InputWarning(UserWarning):
    """Input that runs, but perhaps not as its author meant."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around the import of an optional dependency."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"this needs {error.name}; install jaxsched with its {extra} extra: pip install '.[{extra}]'"
        ) from error
