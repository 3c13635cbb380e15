"""Lowering blocks of steps. In lanes a branch or a loop runs under a mask, and is skipped when no lane takes it."""

from collections.abc import Sequence
from functools import partial

from jaxsched.runtime.kernels.arrays import ON_ARRAYS, UPDATES, elementwise
from jaxsched.runtime.kernels.code import BOOL, Value, constant
from jaxsched.runtime.kernels.elementwise import ELEMENTWISE
from jaxsched.runtime.kernels.memory import Array, filled
from jaxsched.runtime.kernels.program import Block, Step, Var
from jaxsched.runtime.kernels.reductions import REDUCTIONS
from jaxsched.runtime.kernels.scope import CHEAP, Scope, reads

DEEPEST = 100  # a longer chain of steps that store nothing is cut, for the sake of Python's stack


def lower(scope: Scope, block: Block) -> list[Array]:
    for step in block.steps:
        scope.origin = step.origin or scope.origin
        for var in step.inputs + step.free:
            array = scope.values.get(var)
            if array and (array.nesting > DEEPEST or (array.depth > CHEAP and var in block.shared)):
                scope.own(var)
        if step.blocks:
            (_loop if step.name == "while" else _branch)(scope, step)
        elif any(var.size for var in step.outputs):
            _primitive(scope, step)
        for var in step.last:
            scope.values.pop(var, None)
        scope.fresh.clear()
    return [scope.get(var) for var in block.outputs]


def _primitive(scope: Scope, step: Step) -> None:
    (out,) = step.outputs
    if step.name in UPDATES:
        _take_over(scope, [out], step.inputs[:1], [var for var in step.last if var not in step.inputs[1:]])
        arrays = [scope.own(out), *map(scope.get, step.inputs[1:])]
    else:
        arrays = [*map(scope.get, step.inputs)]
    if step.name not in ELEMENTWISE:
        rule = ON_ARRAYS.get(step.name) or REDUCTIONS[step.name]
        return scope.bind(out, rule(scope, out, *arrays, **step.params))
    operation = partial(ELEMENTWISE[step.name], scope.code, **step.params)
    if out.size == 1:
        scope.values[out] = filled(out.shape, operation(*(array.first for array in arrays)))
    else:
        scope.values[out] = elementwise(scope, out, operation, arrays, slow=step.name in ("div", "rem", "sqrt"))


def _take_over(scope: Scope, heirs: Sequence[Var], olds: Sequence[Var], dying: Sequence[Var]) -> None:
    """Give new names to arrays, and forget the old names that die, so that their buffers may be overwritten."""
    scope.values |= {heir: scope.get(old) for heir, old in zip(heirs, olds, strict=True)}
    for old in olds:
        if old in dying:
            scope.values.pop(old, None)


def _inputs(block: Block, values: dict[Var, Array]) -> dict[Var, Array]:
    return {var: values[var] for var in block.inputs if var.size}


def _finish(scope: Scope, block: Block, homes: dict[int, Array]) -> dict[int, Value]:
    """Lower a block, write the arrays among its results to their homes, and return the scalars, both by position."""
    results = lower(scope, block)
    scope.move(list(homes.values()), [results[place] for place in homes])
    return {place: array.first for place, array in enumerate(results) if array.size == 1}


def _branch(scope: Scope, step: Step) -> None:
    code, which = scope.code, scope.get(step.inputs[0]).first
    homes: dict[int, Array] = {}
    scalars: dict[int, Value] = {}
    dying = set(step.last)
    for place, out in enumerate(step.outputs):
        varying = out in scope.varying
        if out.size == 1:  # starting from a value that some branch keeps saves that branch a blend
            kept = scope.values[out.source].first if out.source else constant(0, out.dtype)
            scalars[place] = code.spread(kept, varying)
        elif out.size and out.source in dying and (out.source in scope.varying) == varying:
            dying.remove(out.source)
            homes[place] = scope.own(out.source)
        elif out.size:
            homes[place] = scope.allocate(out, varying)
    pinned = reads(array for var, array in scope.values.items() if var not in step.last)
    if which.varying:  # the branches run one after another, and a write to what all lanes share cannot be masked
        pinned |= {buffer for buffer in reads(scope.values.values()) if not buffer.varying}

    def run(block: Block, mask: Value | None) -> list[Value]:
        results = _finish(scope.inner(_inputs(block, scope.values), mask, pinned), block, homes)
        for place, value in results.items():
            if block.outputs[place] is step.outputs[place].source:
                results[place] = scalars[place]
            else:
                results[place] = code.blend(mask if which.varying else None, value, scalars[place])
        return list(results.values())

    before = scalars
    for number, block in enumerate(step.blocks):
        taken = code.binary("icmp eq", which, constant(number))
        mask = code.both(scope.mask, taken) if which.varying else scope.mask
        runs = code.any_lane(mask if mask and which.varying else taken)
        scalars = dict(zip(scalars, code.when(runs, partial(run, block, mask), list(scalars.values())), strict=True))
    if which.varying:
        code.changed_from |= {new.text: (before[at], scope.mask) for at, new in scalars.items() if new != before[at]}
    scope.values |= {step.outputs[place]: home for place, home in homes.items()}
    scope.values |= {step.outputs[place]: filled(step.outputs[place].shape, one) for place, one in scalars.items()}


def _loop(scope: Scope, step: Step) -> None:
    code, (test, body) = scope.code, step.blocks
    diverges = test.outputs[0] in scope.varying
    _take_over(scope, step.carried, step.inputs, [var for var in step.last if var not in step.free])
    homes = {place: scope.own(var) for place, var in enumerate(step.carried) if var.size > 1}
    pinned = reads(array for var, array in scope.values.items() if var not in step.carried)

    # The loop carries the running lanes, and then a slot for each scalar, by its place and whether it varies. A counter
    # that the running lanes share has two slots: the scalar that the blocks see, and its value as each lane left.
    places = [place for place, var in enumerate(step.carried) if var.size == 1]
    slots = {
        (place, var in scope.varying): var for place in places for var in (step.outputs[place], step.carried[place])
    }
    first = [code.spread(scope.values[step.carried[place]].first, varying) for place, varying in slots]
    running = code.spread(scope.mask or constant(True, BOOL), True) if diverges else constant(True, BOOL)

    def inner(block: Block, carried: list[Value], also_pinned: Sequence[Array] = ()) -> Scope:
        state = {var: filled(var.shape, value) for var, value in zip(slots.values(), carried[1:], strict=True)}
        mask = running if diverges else scope.mask
        return scope.inner(_inputs(block, scope.values | state), mask, pinned | reads(also_pinned), loop=True)

    def goes_on(carried: list[Value]) -> Value:
        nonlocal running
        running = carried[0]
        running = code.binary("and", running, lower(inner(test, carried, list(homes.values())), test)[0].first)
        return code.any_lane(running)

    def once(carried: list[Value]) -> list[Value]:
        results = _finish(inner(body, carried), body, homes)
        following = [
            code.blend(running if diverges and varying else None, results[place], old)
            for (place, varying), old in zip(slots, carried[1:], strict=True)
        ]
        return [running if diverges else carried[0], *following]

    last = dict(zip(slots, code.loop(goes_on, once, [running, *first])[1:], strict=True))
    for place, (out, var) in enumerate(zip(step.outputs, step.carried, strict=True)):
        del scope.values[var]
        if out.size:
            scope.values[out] = homes[place] if out.size > 1 else filled(out.shape, last[place, out in scope.varying])
