"""The replicas' prefix caches: which shared tokens running requests hold, and in what order the others will be evicted.

A replica has an entry for each node of the tree of prefixes, and a preempted request has one for its own tokens. The
entries that are cached and not held form a ring, from the least recently released to the most. Tokens that no request
will ask for again need no entry: each entry counts those that lie just before it. The root's entry closes the ring.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxsched.dispatch.engine.tables import ZERO, branch, get, put, repeat, table_of, when
from jaxsched.dispatch.workloads.prefixes import ROOT, PrefixTree


class Place(NamedTuple):
    """Where one replica's entries are."""

    tree: PrefixTree
    root: Array  # the entry of the tree's root; that of node n is n further on
    block_size: Array

    def whole_blocks(self, tokens: Array) -> Array:
        return tokens & -self.block_size

    def end(self, node: Array) -> Array:
        """A block that a node only begins is not shared."""
        return self.whole_blocks(get(self.tree.end, node))

    def span(self, node: Array) -> tuple[Array, Array, Array]:
        """A node's parent, and where its tokens start and end in a prompt."""
        parent = get(self.tree.parent, node)
        return parent, self.end(parent), self.end(node)

    def within(self, node: Array, input_tokens: Array) -> Array:
        """The part of a request's path to `node` that lies in its prompt."""
        if self.tree.has_outputs is None:
            return node
        return repeat(lambda node: get(self.tree.end, node) >= input_tokens, partial(get, self.tree.parent), node)


def _add(array: Array, entry: Array, amount: Any) -> Array:
    return put(array, entry, get(array, entry) + amount)


class Cache(NamedTuple):
    """Arrays are [replicas x nodes + rows of attempts]."""

    holders: Any  # running requests whose prefix ends at this node, and its children that are held
    tokens: Any  # of an entry in the ring, and else 0
    unshared: Any  # tokens in the ring between this entry and the one before
    older: Any
    newer: Any
    stamp: Any  # rises along the ring; the root has the next one to be given

    @classmethod
    def empty(cls, entries: int) -> "Cache":
        zeros, itself = table_of(ZERO, entries), jnp.arange(entries, dtype=jnp.int32)
        return cls(zeros, zeros, zeros, itself, itself, zeros)

    def cleared(self, place: Place) -> "Cache":
        fresh = Cache.empty(len(place.tree.end))
        fresh = fresh._replace(older=fresh.older + place.root, newer=fresh.newer + place.root)
        return jax.tree.map(lambda old, new: lax.dynamic_update_slice(old, new, [place.root]), self, fresh)

    def with_unshared(self, place: Place, tokens: Array) -> "Cache":
        """With these tokens as the most recently released."""
        return self._replace(unshared=_add(self.unshared, place.root, tokens))

    def with_entry(self, place: Place, entry: Array, tokens: Array) -> "Cache":
        """With an entry of these tokens, if there are any, as the most recently released."""

        def link(cache: Cache) -> Cache:
            root = place.root
            newest, unshared, stamp = get((cache.older, cache.unshared, cache.stamp), root)
            return cache._replace(
                unshared=put(put(cache.unshared, entry, unshared), root, ZERO),
                older=put(put(cache.older, entry, newest), root, entry),
                newer=put(put(cache.newer, entry, root), newest, entry),
                stamp=put(put(cache.stamp, entry, stamp), root, stamp + 1),
            )

        return when(tokens > 0, link, self._replace(tokens=put(self.tokens, entry, tokens)))

    def without(self, entry: Array, keeps_room: bool = False) -> tuple["Cache", Array]:
        """Take an entry out of the ring, if it is there, and count its tokens. They may stay as unshared ones."""
        tokens = get(self.tokens, entry)

        def unlink(cache: Cache) -> Cache:
            older, newer, unshared = get((cache.older, cache.newer, cache.unshared), entry)
            return cache._replace(
                tokens=put(cache.tokens, entry, ZERO),
                unshared=_add(cache.unshared, newer, unshared + tokens if keeps_room else unshared),
                older=put(cache.older, newer, older),
                newer=put(cache.newer, older, newer),
            )

        return when(tokens > 0, unlink, self), tokens

    def _first_kept(self, place: Place, evicted: Array) -> tuple[Array, Array]:
        """The oldest entry that outlasts the eviction of so many tokens, and what is left to evict from it."""

        def size(entry: Array) -> Array:
            return get(self.unshared, entry) + get(self.tokens, entry)

        return repeat(
            lambda at: (at[0] != place.root) & (size(at[0]) <= at[1]),
            lambda at: (get(self.newer, at[0]), at[1] - size(at[0])),
            (get(self.newer, place.root), evicted),
        )

    def evict(self, place: Place, evicted: Array) -> "Cache":
        """Without that many of the oldest tokens."""
        kept, left = self._first_kept(place, evicted)
        tokens, _ = repeat(
            lambda at: at[1] != kept,
            lambda at: (put(at[0], at[1], ZERO), get(self.newer, at[1])),
            (self.tokens, get(self.newer, place.root)),
        )
        unshared = get(self.unshared, kept)
        return self._replace(
            tokens=_add(tokens, kept, -jnp.maximum(left - unshared, 0)),
            unshared=put(self.unshared, kept, jnp.maximum(unshared - left, 0)),
            older=put(self.older, kept, place.root),
            newer=put(self.newer, place.root, kept),
        )

    def _is_free(self, place: Place, node: Array) -> Array:
        return (node != ROOT) & (get(self.holders, place.root + node) == 0)

    def held(self, place: Place, node: Array) -> Array:
        """How many tokens of the prefix that ends at `node` the running requests hold, or are computing."""
        node = repeat(lambda node: self._is_free(place, node), lambda node: get(place.tree.parent, node), node)
        return place.end(node)

    def hit(self, place: Place, node: Array, evicted: Array) -> Array:
        """How many tokens of that prefix are held or cached, once so many more have been `evicted`."""
        kept, left = self._first_kept(place, evicted)
        oldest, lost = get(self.stamp, kept), jnp.maximum(left - get(self.unshared, kept), 0)

        def climb(at: tuple[Array, Array]) -> tuple[Array, Array]:
            node, found = at
            tokens, stamp = get((self.tokens, self.stamp), place.root + node)
            tokens = jnp.where(stamp - oldest < 0, 0, tokens - jnp.where(place.root + node == kept, lost, 0))
            return get(place.tree.parent, node), found + tokens

        node, found = repeat(lambda at: self._is_free(place, at[0]), climb, (node, jnp.asarray(ZERO)))
        return place.whole_blocks(place.end(node) + found)

    def hold(self, place: Place, node: Array) -> tuple["Cache", Array]:
        """A request that starts to run holds the prefix that ends at `node`. Also counts what it finds in the ring."""

        def climb(at: tuple[Cache, Array, Array]) -> tuple[Cache, Array, Array]:
            cache, node, found = at
            was_free = get(cache.holders, place.root + node) == 0
            cache, tokens = cache._replace(holders=_add(cache.holders, place.root + node, 1)).without(place.root + node)
            return cache, jnp.where(was_free, get(place.tree.parent, node), ROOT), found + tokens

        cache, _, found = repeat(lambda at: at[1] != ROOT, climb, (self, node, jnp.asarray(ZERO)))
        return cache, found

    def release(self, place: Place, node: Array, computed: Array) -> tuple["Cache", Array]:
        """The reverse, for a request with that many `computed` tokens. Also counts those that join the ring."""

        def climb(at: tuple[Cache, Array, Array]) -> tuple[Cache, Array, Array]:
            cache, node, freed = at
            entry, (parent, start, end) = place.root + node, place.span(node)
            is_last = get(cache.holders, entry) == 1
            tokens = jnp.where(is_last, jnp.clip(computed, start, end) - start, 0)
            cache = cache._replace(holders=_add(cache.holders, entry, -1)).with_entry(place, entry, tokens)
            return cache, jnp.where(is_last, parent, ROOT), freed + tokens

        cache, _, freed = repeat(lambda at: at[1] != ROOT, climb, (self, node, jnp.asarray(ZERO)))
        return cache, freed

    def with_output(self, place: Place, last: Array, node: Array, computed: Array) -> "Cache":
        """A request leaves its tokens after `node` to the ring. Those up to `last` are what its next turn asks for.

        They take the place of an earlier copy, unless that is held. A request that was cut short leaves none of use.
        """

        def climb(at: tuple[Cache, Array]) -> tuple[Cache, Array]:
            cache, entry, (parent, start, end) = at[0], place.root + at[1], place.span(at[1])
            cache = branch(
                (computed >= place.end(last)) & (get(cache.holders, entry) == 0),
                lambda cache: cache.without(entry, keeps_room=True)[0].with_entry(place, entry, end - start),
                lambda cache: cache.with_unshared(place, jnp.clip(computed, start, end) - start),
                cache,
            )
            return cache, parent

        cache = self.with_unshared(place, jnp.maximum(computed - place.end(last), 0))
        return repeat(lambda at: at[1] != node, climb, (cache, last))[0]
