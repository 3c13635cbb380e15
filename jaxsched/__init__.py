"""A JAX simulator and learners for cloud scheduling."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from jaxsched.errors import InputError, InputWarning

__all__ = ["InputError", "InputWarning"]


def __getattr__(name: str) -> Any:
    if not name.startswith("_"):
        for part in ("jaxsched.api.dispatch", "jaxsched.api.batch", "jaxsched.api.selection"):
            if find_spec(part) and name in import_module(part).__all__:
                return getattr(import_module(part), name)
    raise AttributeError(f"module 'jaxsched' has no attribute {name!r}")
