"""The table of primitives that work element by element. On edge values each does what XLA does."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxsched.runtime.kernels.code import BOOL, Code, Value, constant


def _sign(value: Value) -> str:
    return "s" if value.dtype.kind == "i" else "u"


def _arithmetic(name: str, on_bools: str, code: Code, a: Value, b: Value, out_dtype: Any = None, **_: Any) -> Value:
    if out_dtype is not None:
        a, b = (convert(code, value, new_dtype=out_dtype) for value in (a, b))
    return code.binary({"f": f"f{name}", "b": on_bools}.get(a.dtype.kind, name), a, b)


def compare(name: str, code: Code, a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return code.binary("fcmp une" if name == "ne" else f"fcmp o{name}", a, b)
    return code.binary(f"icmp {name}" if name in ("eq", "ne") else f"icmp {_sign(a)}{name}", a, b)


def _extreme(name: str, code: Code, a: Value, b: Value) -> Value:
    if a.dtype.kind != "f":
        return code.intrinsic(_sign(a) + name, a, b)
    known, other = (a, b) if a.constant is not None else (b, a)
    if known.constant is None or np.isnan(known.constant):
        return code.intrinsic(f"{name}imum", a, b, flags="nsz")  # telling -0 from +0 would double the cost
    order = "lt" if name == "min" else "ge" if known.constant == 0 else "gt"
    return code.select(compare(order, code, known, other), known, other)


def _divide(name: str, code: Code, a: Value, b: Value) -> Value:
    """An integer divided by 0 is -1, with itself as the remainder, and the one quotient that overflows wraps round."""
    if a.dtype.kind == "f":
        return code.binary(f"f{name}", a, b)
    if b.constant is not None and b.constant > 0:
        return code.binary(_sign(a) + name, a, b)
    trouble = by_zero = compare("eq", code, b, constant(0, a.dtype))
    if a.dtype.kind == "i":
        least = compare("eq", code, a, constant(np.iinfo(a.dtype).min, a.dtype))
        trouble = code.binary("or", by_zero, code.binary("and", least, compare("eq", code, b, constant(-1, a.dtype))))
    b = code.select(trouble, constant(1, a.dtype), b)
    if (a.varying or b.varying) and a.dtype.itemsize <= 4:  # vectors divide only floats, and float64 is exact here
        real = code.binary("fdiv", *(convert(code, value, new_dtype=np.float64) for value in (a, b)))
        quotient = code.cast(f"fpto{_sign(a)}i", real, a.dtype)
    else:
        quotient = code.binary(f"{_sign(a)}div", a, b)
    if name == "div":
        return code.select(by_zero, constant(~a.dtype.type(0), a.dtype), quotient)
    return code.select(by_zero, a, code.binary("sub", a, code.binary("mul", quotient, b)))


def _shift(name: str, code: Code, a: Value, by: Value) -> Value:
    """A shift by the word's width or more, or by a negative count, moves every bit out."""
    last = constant(8 * a.dtype.itemsize - 1, a.dtype)
    if by.constant is not None and 0 <= by.constant <= last.constant:
        return code.binary(name, a, by)
    if name == "ashr":
        return code.binary(name, a, code.intrinsic("umin", by, last))
    return code.select(code.binary("icmp ule", by, last), code.binary(name, a, by), constant(0, a.dtype))


def convert(code: Code, value: Value, new_dtype: Any, **_: Any) -> Value:
    """A float outside an integer type's range becomes its nearest end, and NaN becomes 0."""
    old, new = value.dtype, np.dtype(new_dtype)
    if old == new:
        return value
    if new == BOOL:
        return compare("ne", code, value, constant(0, old))
    if new.kind == "f":
        widen = "fpext" if new.itemsize > old.itemsize else "fptrunc"
        return code.cast(widen if old.kind == "f" else f"{_sign(value)}itofp", value, new)
    if old.kind != "f":
        return code.cast("trunc" if new.itemsize < old.itemsize else "sext" if old.kind == "i" else "zext", value, new)
    limits, whole = np.iinfo(new), code.cast("fptosi" if new.kind == "i" else "fptoui", value, new)
    whole = code.select(compare("gt", code, value, constant(limits.min, old)), whole, constant(limits.min, new))
    whole = code.select(compare("ge", code, value, constant(limits.max, old)), constant(limits.max, new), whole)
    return code.select(code.binary("fcmp uno", value, value), constant(0, new), whole)


def _select(code: Code, which: Value, *cases: Value) -> Value:
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        reached = which if which.dtype == BOOL else compare("ge", code, which, constant(number, which.dtype))
        chosen = code.select(reached, case, chosen)
    return chosen


def _negate(code: Code, a: Value) -> Value:
    if a.dtype.kind == "f":
        return code.emit(f"fneg {code.typed(a)}", a.dtype, a.varying)
    return code.binary("sub", constant(0, a.dtype), a)


def _absolute(code: Code, a: Value) -> Value:
    return code.intrinsic("fabs", a) if a.dtype.kind == "f" else code.intrinsic("abs", a, more=", i1 0")


def _intrinsic(name: str, code: Code, *values: Value, **_: Any) -> Value:
    return code.intrinsic(name, *values)


def _bitwise(name: str, code: Code, a: Value, b: Value) -> Value:
    return code.binary(name, a, b)


ELEMENTWISE: dict[str, Callable[..., Value]] = {
    "add": partial(_arithmetic, "add", "or"),
    "add_any": partial(_arithmetic, "add", "or"),
    "sub": partial(_arithmetic, "sub", "xor"),
    "mul": partial(_arithmetic, "mul", "and"),
    **{name: partial(_divide, name) for name in ("div", "rem")},
    **{name: partial(_extreme, name) for name in ("min", "max")},
    **{name: partial(compare, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: partial(_bitwise, name) for name in ("and", "or", "xor")},
    **{name: partial(_intrinsic, name) for name in ("sqrt", "floor", "ceil", "fma")},
    "not": lambda code, a: code.binary("xor", a, constant(~a.dtype.type(0), a.dtype)),
    "neg": _negate,
    "abs": _absolute,
    "round": lambda code, a, rounding_method: code.intrinsic("roundeven" if rounding_method else "round", a),
    "shift_left": partial(_shift, "shl"),
    "shift_right_logical": partial(_shift, "lshr"),
    "shift_right_arithmetic": partial(_shift, "ashr"),
    "population_count": partial(_intrinsic, "ctpop"),
    "clz": lambda code, a: code.intrinsic("ctlz", a, more=", i1 0"),
    "convert_element_type": convert,
    "bitcast_convert_type": lambda code, a, new_dtype: code.cast("bitcast", a, np.dtype(new_dtype)),
    "select_n": _select,
}
