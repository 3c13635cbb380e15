"""What the lowering must know of a function: what is dead, what varies between streams, and when arrays die."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import compress
from typing import Any

from jaxsched.runtime.kernels.arrays import ON_ARRAYS, UPDATES
from jaxsched.runtime.kernels.elementwise import ELEMENTWISE
from jaxsched.runtime.kernels.flatten import Steps, variable
from jaxsched.runtime.kernels.program import Block, Program, Step, Unsupported, Var
from jaxsched.runtime.kernels.reductions import REDUCTIONS

KNOWN = {"cond", "while", *ELEMENTWISE, *ON_ARRAYS, *REDUCTIONS}


def analysed(jaxpr: Any, counters: tuple[int, ...] = ()) -> Program:
    """The program of a jaxpr, whose constants become its first inputs."""
    steps, inputs = Steps(), [variable(var.aval) for var in (*jaxpr.constvars, *jaxpr.invars)]
    body = Block(steps, steps.inline(jaxpr, inputs))
    needs, dependents = dict(_needs(body)), defaultdict(list)
    for var, needed in needs.items():
        for one in needed:
            dependents[one].append(var)
    _annotate(body, reachable(body.outputs, needs))
    return Program(inputs, body, dependents, counters)


def reachable(starts: Iterable[Var], edges: Mapping[Var, list[Var]]) -> set[Var]:
    found, pending = set(), list(starts)
    while pending:
        if (var := pending.pop()) not in found:
            found.add(var)
            pending += edges.get(var, ())
    return found


def _needs(block: Block) -> Iterator[tuple[Var, list[Var]]]:
    """Each variable, with those that it is computed from."""
    for step in block.steps:
        for inner in step.blocks:
            yield from _needs(inner)
        if step.name == "while":
            test, body = (inner.outputs for inner in step.blocks)
            for first, carried, following, out in zip(step.inputs, step.carried, body, step.outputs, strict=True):
                # The streams that are still in a loop agree on its counter, though they leave at different counts.
                yield carried, [first, following, *(test if carried.size > 1 else ())]
                yield out, [carried, *test]
        else:
            for place, out in enumerate(step.outputs):
                yield out, step.inputs + [inner.outputs[place] for inner in step.blocks]


def _prune(step: Step, live: set[Var]) -> None:
    """Drop the results of a loop or a branch that nothing reads."""
    kept = [var in live for var in step.carried or step.outputs]
    step.outputs, step.carried = list(compress(step.outputs, kept)), list(compress(step.carried, kept))
    if step.name == "while":
        step.inputs = list(compress(step.inputs, kept))
    for inner in step.blocks[1:] if step.name == "while" else step.blocks:  # a loop's test keeps its one result
        inner.outputs = list(compress(inner.outputs, kept))


def _link_sources(step: Step) -> None:
    if step.name == "cond":
        free = set(step.free)
        for out, *results in zip(step.outputs, *(inner.outputs for inner in step.blocks), strict=True):
            out.source = next((var for result in results for var in versions(result) if var in free), None)
    elif step.name in ("while", "copy", *UPDATES):
        for out, first in zip(step.outputs, step.inputs, strict=False):
            out.source = first


def versions(var: Var | None) -> Iterator[Var]:
    """An array and its earlier versions, from the latest back."""
    while var is not None:
        yield var
        var = var.source


def _annotate(block: Block, live: set[Var]) -> None:
    block.steps = [step for step in block.steps if not live.isdisjoint(step.outputs)]
    for step in block.steps:
        if step.name not in KNOWN:
            raise Unsupported(f"the primitive {step.name}")
        if step.blocks:
            _prune(step, live)
            for inner in step.blocks:
                _annotate(inner, live)
            read = dict.fromkeys(var for inner in step.blocks for var in inner.inputs)
            step.free = [var for var in read if var not in step.carried]
        _link_sources(step)

    # Backwards, with the loops over elements that read each variable. Elementwise steps join their reader's loop.
    readers: dict[Var, set[Any]] = defaultdict(set)
    for place, var in enumerate(block.outputs):
        readers[var].add(place)
    for step in reversed(block.steps):
        step.last = [var for var in dict.fromkeys(step.inputs + step.free + step.outputs) if var not in readers]
        theirs = [readers.pop(var, set()) for var in step.outputs]
        block.shared.update(var for var, some in zip(step.outputs, theirs, strict=True) if len(some) > 1)
        fused = step.name in ELEMENTWISE and len(theirs[0]) == 1
        for var in step.inputs + step.free:
            readers[var] |= theirs[0] if fused else {step}
        if step.name == "while":
            block.shared.update(step.free)
    block.inputs = [var for var in readers if var.constant is None]
    block.shared.update(var for var in block.inputs if len(readers[var]) > 1)
