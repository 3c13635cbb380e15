"""The limits of the dispatch model, and the check that enforces them."""

from numbers import Integral, Real

from jaxsched.errors import InputError

MAX_MACHINES = 10_000
MAX_SLOTS = 1_024
MAX_SLOT_TABLE = 1_000_000  # machines x the most slots of any of them
MAX_TYPES = 1_000
MAX_JOBS = 100_000_000
MAX_TRACE_JOBS = 20_000_000
MAX_STREAMS = 2**20
MAX_CHUNK = 2**18  # streams in a block
MAX_RECORDS = 20_000_000
MAX_UNFINISHED_JOBS = 2**25  # at once in a stream
MAX_HELD_JOBS = 2**16  # and in one that a learner trains on
MAX_SECONDS = 1e8
MAX_TOKENS = 10_000_000  # of a prompt, or of an output


class TooManyJobs(InputError):
    """A stream came to hold `MAX_UNFINISHED_JOBS` at once: its fleet is far too small."""


def number_words(low: float, high: float, *, whole: bool) -> str:
    return f"a whole number from {low:,.0f} to {high:,.0f}" if whole else f"a number from {low:g} to {high:g}"


def check_number(name: str, value: object, low: float, high: float, *, whole: bool = False) -> None:
    """Refuse anything but a number from `low` to `high`. The fields of a `schema.Table` are checked without this."""
    if isinstance(value, bool) or not isinstance(value, Integral if whole else Real) or not low <= float(value) <= high:
        raise InputError(f"{name} must be {number_words(low, high, whole=whole)}, not {value!r}")
