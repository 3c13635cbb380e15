"""Sums that outlast float32."""

from jaxtyping import Array


def add_exactly(value: Array, residue: Array, term: Array) -> tuple[Array, Array]:
    """Add `term` to `value + residue`, keeping what rounding drops as the new residue (Knuth's two-sum).

    Without it, a backlog of one day would never shrink by gaps of a millisecond.
    """
    total = value + term
    taken = total - value
    residue = residue + ((value - (total - taken)) + (term - taken))
    value = total + residue
    return value, residue - (value - total)


def add_small(value: Array, residue: Array, term: Array) -> tuple[Array, Array]:
    """A cheaper `add_exactly` for a total of positive terms. Its residue grows, so fold that in now and then."""
    total = value + term
    return total, residue + (term - (total - value))
