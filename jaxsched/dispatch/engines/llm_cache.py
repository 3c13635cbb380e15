"""One replica's prefix cache: the tokens that no running request holds, in the order in which they will be evicted.

Those tokens form a stack, with the most recently released on top and a request's first token above its later ones.
Only the stretches that another prompt could use have an entry, which says how deep it lies. So evicting from the
bottom only lowers the stack's height, and an entry is as long as what is left of it above that.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsched.dispatch.model.llm_step import MAX_KV_TOKENS
from jaxsched.dispatch.workloads.prefixes import Prefix


def first_marked(marked: Array) -> Array:
    """[entries] True at the first `marked` entry alone."""
    index = jnp.arange(len(marked), dtype=jnp.int32)
    return index == jnp.where(marked, index, len(marked)).min()


class Cache(NamedTuple):
    """Each entry is the tokens from `start` until before `end` of a prompt with that `prefix`."""

    height: Array  # tokens in the stack
    prefix: Prefix  # [entries], like the rest
    start: Array
    end: Array
    depth: Array  # tokens above the entry's first
    gap: Array  # tokens that a hit took from the entry, and that the depths below it still count

    def evicted_to(self, room: Array) -> "Cache":
        return self._replace(height=jnp.minimum(self.height, room))

    def _kept_until(self) -> Array:
        """[entries] Where each ends after eviction. It is at most its `start` if nothing is left."""
        return jnp.minimum(self.end, self.start + self.height - self.depth)

    def _found(self, prefix: Prefix) -> Array:
        """[entries] How many tokens of a prompt each has."""
        return jnp.maximum(jnp.minimum(self.prefix.common(prefix), self._kept_until()) - self.start, 0)

    def hit(self, prefix: Prefix) -> Array:
        """How many tokens of a prompt are here. They follow on those that running requests hold, without a break."""
        return self._found(prefix).sum(dtype=jnp.int32)

    def taken(self, prefix: Prefix, active: Array) -> tuple["Cache", Array]:
        """If `active`, remove the tokens of a `hit`, and count them. Until `is_whole`, only `closed` may follow."""
        found = jnp.where(active, self._found(prefix), 0)
        tokens, end = found.sum(dtype=jnp.int32), jnp.where(active, self._kept_until(), self.end)
        return self._replace(
            height=self.height - tokens, start=self.start + found, end=end, gap=self.gap + found
        ), tokens

    def closed(self) -> "Cache":
        """With the deepest gap closed, if there is one."""
        deepest = jnp.where(self.gap > 0, self.depth, -1).max()
        gap = jnp.where(self.depth == deepest, self.gap, 0)
        depth = jnp.where(self.depth > deepest, self.depth - gap.sum(dtype=jnp.int32), self.depth)
        return self._replace(depth=depth, gap=self.gap - gap)

    @property
    def is_whole(self) -> Array:
        return self.gap.max() == 0

    def pushed(self, prefix: Prefix, start: Array, end: Array) -> "Cache":
        """With a request's tokens from `start` until before `end` on top."""
        tokens, shared = jnp.maximum(end - start, 0), jnp.minimum(end, prefix.tokens)
        new = first_marked(self._kept_until() <= self.start) & (shared > start)
        return self._replace(
            height=self.height + tokens,
            prefix=jax.tree.map(partial(jnp.where, new), prefix, self.prefix),
            start=jnp.where(new, start, self.start),
            end=jnp.where(new, shared, self.end),
            depth=jnp.where(new, 0, jnp.minimum(self.depth + tokens, MAX_KV_TOKENS)),
        )
