"""The benchmark sets' layouts: numbers separated by white space, under a header of counts."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from jaxsched.batch.instance import MAX_CELLS, check_counts
from jaxsched.batch.problems.registry import find_problem
from jaxsched.errors import InputError, counted, printable
from jaxsched.formats.cells import NUMBER, Column, text_cells
from jaxsched.formats.instances_table import Parsed, sizes_in
from jaxsched.formats.opening import ending, numbered, reading, text_blocks
from jaxsched.formats.registry import ENDINGS

BRAUN = (512, 16)  # the tasks and nodes in Braun's files, which have names like u_c_hihi.0


def _lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The words of each row that is not blank or a comment."""
    for lines in numbered(text_blocks(path)):
        for row, line in lines:
            words = line.strip("\x1a").split(maxsplit=MAX_CELLS + 5)
            if words and not words[0].startswith("#") and words[0] != "c":
                yield row, words


def _is_number(word: str) -> bool:
    return re.fullmatch(NUMBER, word) is not None


def is_benchmark_instance(path: Path) -> bool:
    if ending(path) in ENDINGS:
        return False
    return any(words[:2] == ["p", "p_cmax"] or all(map(_is_number, words)) for _, words in islice(_lines(path), 1))


class Words:
    """A file's words, each with its row."""

    def __init__(self, path: Path, problem: str) -> None:
        self.path, self.problem = path, find_problem(problem)
        self.words: list[str] = []
        widths, rows = [], []
        for row, words in _lines(path):
            self.words += words
            widths.append(len(words))
            rows.append(row)
            if len(self.words) > MAX_CELLS + 5:
                raise InputError(f"{path} has more than the limit of {MAX_CELLS:,} numbers; split it")
        self.widths, self.line_rows, self.rows = np.array(widths), np.array(rows), np.repeat(rows, widths)

    def __len__(self) -> int:
        return len(self.words)

    def fault(self, index: int, why: str) -> InputError:
        return InputError(f"{self.path}, row {self.rows[min(index, len(self) - 1)]}: {why}")

    def _number(self, index: int, what: str, pattern: str, kind: str) -> float:
        if index >= len(self):
            raise self.fault(index, f"the file ends where {what} should be")
        word = self.words[index]
        if not re.fullmatch(pattern, word) or not 0 < float(word) < np.inf:
            raise self.fault(index, f"{what} must be a positive {kind}, not {word[:60]!r}")
        return float(word)

    def count(self, index: int, what: str) -> int:
        return int(self._number(index, f"the number of {what}", r"\d+(\.0*)?", "whole number"))

    def capacity(self, index: int) -> float:
        return self._number(index, "the capacity", NUMBER, "number")

    def column(self, name: str, places: slice) -> Column:
        with reading(self.path):
            return Column(self.path, name, text_cells(self.words[places]), self.rows[places])

    def sizes(self, header: int, start: int, stop: int, tasks: int, nodes: int = 1, step: int = 1) -> Parsed:
        """Read the words from `start` to `stop` as sizes, and check their number against the count at word `header`."""
        try:
            check_counts(self.problem.name, tasks, nodes)
        except InputError as error:
            raise self.fault(header, str(error)) from error
        shape = (tasks, nodes) if self.problem.unrelated else (tasks,)
        sizes, written = sizes_in(self.column("size", slice(start, stop, step)))
        if len(sizes) != np.prod(shape):
            promised = f"{tasks:,} tasks" + (f" on {nodes:,} nodes" if len(shape) > 1 else "")
            raise self.fault(
                header,
                f"the header promises {promised}, but {len(sizes):,} sizes follow it, up to row {self.rows[stop - 1]}; "
                "mend the count or, for a plain list, pass --no-header",
            )
        rows = self.rows[start:stop:step].reshape(tasks, -1)[:, 0]
        return Parsed(sizes.reshape(shape), rows, None if written is None else written.reshape(shape))


def _identical(words: Words) -> Parsed:
    """`machines tasks times...`, or `p p_cmax tasks machines times... 0`."""
    if words.words[0] == "p":
        tasks, nodes = words.count(2, "tasks"), words.count(3, "machines")
        parsed = words.sizes(2, 4, len(words) - (words.words[-1] == "0"), tasks, nodes)
    else:
        nodes, tasks = words.count(0, "machines"), words.count(1, "tasks")
        parsed = words.sizes(1, 2, len(words), tasks, nodes)
    parsed.nodes = nodes
    parsed.description = (
        f"Its first numbers are read as a header: {counted(nodes, 'machine')}, {counted(tasks, 'task')}."
    )
    return parsed


def _bins(words: Words) -> list[Parsed]:
    """BPPLIB's `n capacity sizes...`, or OR-Library's count of instances, each `name capacity n best sizes...`.

    In BPPLIB's cutting stock each of the n rows has a size and the number of such items.
    """
    # A name stands alone in its row, and the row after it has three numbers.
    starts = np.cumsum(words.widths) - words.widths
    names = [int(i) for i in starts[:-1][(words.widths[:-1] == 1) & (words.widths[1:] == 3)]]
    if len(words) < 2 or _is_number(words.words[1]) or 1 not in names:
        tasks, capacity = words.count(0, "items"), words.capacity(1)
        if len(words) == 2 + 2 * tasks and (words.widths[-tasks:] == 2).all():
            parsed = words.sizes(0, 2, len(words), tasks, step=2).repeated(words.column("count", slice(3, None, 2)))
            parsed.description = "Each row is read as a size and a count."
        else:
            parsed = words.sizes(0, 2, len(words), tasks)
        parsed.capacity = capacity
        return [parsed]
    names = [i for i in names if not _is_number(words.words[i])]
    found: dict[str, Parsed] = {}
    for start, stop in zip(names, [*names[1:], len(words)], strict=True):
        parsed = words.sizes(start + 2, start + 4, stop, words.count(start + 2, "items"))
        parsed.name, parsed.capacity = printable(words.words[start]), words.capacity(start + 1)
        if found.setdefault(parsed.name, parsed) is not parsed:
            raise words.fault(start, f"a second instance is called {parsed.name!r}; rename it")
    if (count := words.count(0, "instances")) != len(found):
        raise words.fault(0, f"the header promises {count:,} instances, but there are {len(found):,}; mend the count")
    return list(found.values())


def _check_even(words: Words, first_line: int, width: int) -> None:
    if (uneven := np.flatnonzero(words.widths[first_line:] != width) + first_line).size:
        row, found = words.line_rows[uneven[0]], words.widths[uneven[0]]
        raise InputError(
            f"{words.path}, row {row}: there are {found} sizes, and other rows have {width}; mend that row"
        )


def _matrix(words: Words, nodes: int | None) -> Parsed:
    """A matrix in task order, with one size or one task on a row, and an optional header `tasks machines [x]`."""
    first, rest = int(words.widths[0]), words.widths[1:]
    usual = int(np.bincount(rest).argmax()) if len(rest) else first
    if first in (2, 3) and all(word.isdecimal() and len(word) < 20 for word in words.words[:2]):
        tasks, columns = map(int, words.words[:2])
        adds_up = tasks * columns == len(words) - first > 0
        if usual == first and adds_up:
            raise words.fault(0, "this may be a header or the first task; save the matrix as CSV with named columns")
        if usual != first and (adds_up or usual in (1, columns)):
            if usual == columns:
                _check_even(words, 1, columns)
            return words.sizes(0, first, len(words), words.count(0, "tasks"), words.count(1, "machines"))
    _check_even(words, 0, usual)
    if usual > 1:
        return words.sizes(0, 0, len(words), len(words) // usual, usual)
    if nodes is None and len(words) == np.prod(BRAUN) and re.match(r"u[_.]", words.path.name):
        nodes = BRAUN[1]
    if nodes is None:
        raise InputError(f"{words.path} has no header that says how many nodes there are; pass --nodes")
    if nodes < 1 or len(words) % nodes:
        raise words.fault(len(words), f"the file ends after {len(words):,} sizes, which {nodes} nodes do not divide")
    return words.sizes(0, 0, len(words), len(words) // nodes, nodes)


def read_benchmark(path: Path, problem: str, nodes: int | None) -> list[Parsed]:
    words = Words(path, problem)
    if words.words[0] == "p" and (words.problem.packing or words.problem.unrelated):
        raise InputError(f"{path} is for identical machines; pass --problem makespan or load-balance")
    if words.problem.packing:
        return _bins(words)
    return [_matrix(words, nodes) if words.problem.unrelated else _identical(words)]
