"""Which prompts begin alike, as a tree that compiled code can climb.

A node is a stretch of tokens that the same requests share. A request is known by the node at which its shared part
ends. That lies in its output if a later prompt, the next turn of a conversation, repeats the output.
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
    has_outputs: Any = None  # True, or None if every node lies within prompts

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
    """Those of a trace's requests."""

    nodes: np.ndarray  # [requests]
    tree: PrefixTree
    of_prompts: "Prefixes | None" = None  # what the prompts alone share, if the tree has outputs too

    def __getitem__(self, rows: Any) -> "Prefixes":
        return replace(self, nodes=self.nodes[rows], of_prompts=self.of_prompts and self.of_prompts[rows])

    def tokens(self) -> np.ndarray:
        """[requests] How many tokens of each, with its output, some other request has too."""
        return np.asarray(self.tree.end[self.nodes])


class Turns(NamedTuple):
    """[requests] What tells whether one request continues another."""

    arrival: np.ndarray
    input_tokens: np.ndarray
    output_tokens: np.ndarray

    def pairs(self, rows: np.ndarray, block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Requests, and their next turns, among `rows` that are in order of arrival and each have this `block`.

        Those with one block are a conversation for as long as each prompt could hold the one before with its output.
        """
        order = np.argsort(block, kind="stable")
        turn, later, same = rows[order[:-1]], rows[order[1:]], np.diff(block[order]) == 0
        holds = self.input_tokens[later] >= self.input_tokens[turn] + self.output_tokens[turn]
        breaks = np.cumsum(same & ~(holds & (self.arrival[later] > self.arrival[turn])))
        unbroken = same & (breaks == np.maximum.accumulate(np.where(same, 0, breaks)))
        return turn[unbroken], later[unbroken]


def _tree(hashes: BlockHashes, turns: Turns, block_tokens: int) -> Prefixes | None:
    """Built one depth at a time. Past the end of its prompt, a request reads the hashes of its next turn."""
    prompts, names = len(hashes.counts), int(hashes.codes.max(initial=0)) + 1
    own_first, in_prompt = np.cumsum(hashes.counts) - hashes.counts, (turns.input_tokens - 1) // block_tokens
    computed = (turns.input_tokens + turns.output_tokens - 1) // block_tokens
    first, blocks = own_first.copy(), np.minimum(hashes.counts, in_prompt)
    fills_last = (turns.input_tokens == hashes.counts * block_tokens).astype(np.int64)
    nodes = np.zeros(prompts, np.int64)
    parent, end, crowd = (np.zeros(3 * prompts + 1, np.int64) for _ in range(3))  # a node's `crowd` is its requests
    rows, made, depth = np.argsort(turns.arrival, kind="stable"), 1, 0
    while len(rows := rows[blocks[rows] > depth]):
        edges = nodes[rows] * names + hashes.codes[first[rows] + depth]
        edges, edge, size = np.unique(edges, return_inverse=True, return_counts=True)
        begins_output = np.bincount(edge, in_prompt[rows] == depth) > 0
        above, shared, depth = edges // names, size > 1, depth + 1
        forks = shared & ((size != crowd[above]) | begins_output)
        below = np.where(forks, made + np.cumsum(forks) - 1, above)
        parent[below[forks]], crowd[below[forks]], end[below[shared]] = above[forks], size[forks], depth * block_tokens
        rows, edge, made = rows[shared[edge]], edge[shared[edge]], made + int(forks.sum())
        nodes[rows] = below[edge]
        if ((in_prompt[rows] == depth) & (computed[rows] > depth)).any():
            turn, later = turns.pairs(rows, edge)
            goes_on = (in_prompt[turn] == depth) & (hashes.counts[later] > depth)
            turn, later = turn[goes_on], later[goes_on]
            last = depth - 1 + fills_last[turn]  # the last whole block of the prompt
            agrees = hashes.codes[own_first[turn] + last] == hashes.codes[own_first[later] + last]
            turn, later = turn[agrees], later[agrees]
            first[turn], blocks[turn] = own_first[later], np.minimum(computed[turn], hashes.counts[later])
    return Prefixes(nodes.astype(np.int32), PrefixTree.of(parent[1:made], end[1:made])) if made > 1 else None


def shared_prefixes(hashes: BlockHashes, turns: Turns, block_tokens: int) -> Prefixes | None:
    """The tree of the blocks that two or more requests share; None if they share none.

    Only whole blocks count, and not one with a request's last token, which is never computed. A node ends where a
    prompt's last block does, so that it lies either in the prompt or in the output.
    """
    found = _tree(hashes, turns, block_tokens)
    if not found or (found.tokens() < turns.input_tokens).all():
        return found
    of_prompts = _tree(hashes, turns._replace(output_tokens=0 * turns.output_tokens), block_tokens)
    return Prefixes(found.nodes, found.tree._replace(has_outputs=np.True_), of_prompts)
