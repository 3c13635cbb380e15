"""Which prompts begin alike, as a tree that compiled code can climb.

A node is a stretch of tokens that the same prompts share. A prompt is known by the node at which its shared part ends.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxsched.errors import InputError

BLOCK_TOKENS = 512  # as in Mooncake's traces
ROOT = np.int32(0)  # it has no tokens, and is the node of a prompt that shares none


class PrefixTree(NamedTuple):
    """Arrays are [nodes], padded to a power of two so that several trees share compiled code."""

    parent: Any
    end: Any  # a prompt's tokens up to the end of this node

    @classmethod
    def of(cls, parent: Any = (), end: Any = ()) -> "PrefixTree":
        """From the nodes after the root."""
        padding = 1, (1 << len(end).bit_length()) - len(end) - 1
        return cls(*(np.pad(np.asarray(column, np.int32), padding) for column in (parent, end)))


class BlockHashes(NamedTuple):
    """Each prompt's block hashes, as numbers."""

    codes: np.ndarray  # of all prompts, end to end
    counts: np.ndarray  # [prompts]

    @classmethod
    def of(cls, lists: Sequence[Sequence[Any]]) -> "BlockHashes":
        numbers: dict[Any, int] = {}
        try:
            codes = [numbers.setdefault(name, len(numbers)) for names in lists for name in names]
        except TypeError as error:
            raise InputError("hash_ids must have a list of numbers or names for each request") from error
        return cls(np.array(codes, np.int64), np.array([len(names) for names in lists], np.int64))


@dataclass(frozen=True, eq=False)
class Prefixes:
    """Those of a trace's prompts."""

    nodes: np.ndarray  # [prompts]
    tree: PrefixTree

    def __getitem__(self, rows: Any) -> "Prefixes":
        return replace(self, nodes=self.nodes[rows])

    def tokens(self) -> np.ndarray:
        """[prompts] How many tokens of each prompt some other prompt has too."""
        return np.asarray(self.tree.end[self.nodes])


def shared_prefixes(hashes: BlockHashes, input_tokens: np.ndarray, block_tokens: int) -> Prefixes | None:
    """The tree of the blocks that two or more prompts share, built one depth at a time; None if they share none.

    Only whole blocks count, and not one with a prompt's last token, which must be computed to give the first output.
    """
    prompts, names = len(hashes.counts), int(hashes.codes.max(initial=0)) + 1
    first = np.cumsum(hashes.counts) - hashes.counts
    blocks = np.minimum(hashes.counts, (input_tokens - 1) // block_tokens)
    nodes = np.zeros(prompts, np.int64)
    parent, end, crowd = (np.zeros(2 * prompts + 1, np.int64) for _ in range(3))  # a node's `crowd` is its prompts
    rows, made, depth = np.arange(prompts), 1, 0
    while len(rows := rows[blocks[rows] > depth]):
        edges = nodes[rows] * names + hashes.codes[first[rows] + depth]
        edges, edge, size = np.unique(edges, return_inverse=True, return_counts=True)
        above, shared, depth = edges // names, size > 1, depth + 1
        forks = shared & (size != crowd[above])
        below = np.where(forks, made + np.cumsum(forks) - 1, above)
        parent[below[forks]], crowd[below[forks]], end[below[shared]] = above[forks], size[forks], depth * block_tokens
        rows, made = rows[shared[edge]], made + int(forks.sum())
        nodes[rows] = below[edge[shared[edge]]]
    return Prefixes(nodes.astype(np.int32), PrefixTree.of(parent[1:made], end[1:made])) if made > 1 else None
