"""The form in which a function is lowered: a jaxpr without calls, whose inner blocks read outer variables directly."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np


class Unsupported(Exception):
    """The function needs something that kernels lack. The message names it."""


@dataclass(eq=False)
class Var:
    shape: tuple[int, ...]
    dtype: np.dtype
    constant: np.ndarray | None = None
    source: "Var | None" = None  # the array of which this is an updated version, and whose memory it should take

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def like(self) -> "Var":
        return Var(self.shape, self.dtype)


@dataclass(eq=False)
class Step:
    """A primitive. A `cond` has a block for each branch, and a `while` has its test and its body."""

    name: str
    inputs: list[Var]  # of a `cond`, the branch's number; of a `while`, the first values of what it carries
    outputs: list[Var]
    params: dict[str, Any] = field(default_factory=dict)
    blocks: list["Block"] = field(default_factory=list)
    carried: list[Var] = field(default_factory=list)  # the names by which a `while`'s blocks read its state
    free: list[Var] = field(default_factory=list)  # the other outer variables that its blocks read
    last: list[Var] = field(default_factory=list)  # the variables that no later step of its block reads
    origin: Any = None  # JAX's record of the line that made it


@dataclass(eq=False)
class Block:
    steps: list[Step]
    outputs: list[Var]
    inputs: list[Var] = field(default_factory=list)  # what it reads but does not define
    shared: set[Var] = field(default_factory=set)  # the arrays that more than one loop over elements reads


@dataclass(eq=False)
class Program:
    inputs: list[Var]
    body: Block
    dependents: dict[Var, list[Var]]  # for each variable, those that vary between streams if it does
    counters: tuple[int, ...] = ()  # the rows of each of the last inputs and results, which streams share and add to
