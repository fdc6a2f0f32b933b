"""The C for one instruction on one element. Its functions are in `arithmetic.h`.

A 16-bit float is held as its bits, and a boolean as 0 or 1, and packed codes one by one.
"""

import numpy as np
from jax import lax

from gradtx._backends.kernel import Extent, Kernel, Unfusable
from gradtx._backends.listing import Instruction
from gradtx._backends.primitives import COPIES, EXACT_CAST, PACK, SPREAD, UNPACK, name_of

_TYPES = {
    **{"float32": "float", "bfloat16": "uint16_t", "float16": "uint16_t", "bool": "int32_t"},
    **{f"{sign}int{n}": f"{sign}int{n}_t" for sign in ("", "u") for n in (8, 16, 32)},
}
_NUMBERS = {
    **{"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "square": "{0} * {0}"},
    **{"eq": "{0} == {1}", "ne": "{0} != {1}", "lt": "{0} < {1}", "le": "{0} <= {1}"},
    **{"gt": "{0} > {1}", "ge": "{0} >= {1}", "neg": "-{0}"},
}
_FLOATS = _NUMBERS | {
    **{"div": "{0} / {1}", "abs": "fabsf({0})", "sqrt": "sqrtf({0})", "rsqrt": "1 / sqrtf({0})"},
    **{"floor": "floorf({0})", "ceil": "ceilf({0})", "is_finite": "fabsf({0}) < INFINITY"},
    **{"max": "maximum({0}, {1})", "min": "minimum({0}, {1})", "sign": "sign({0})"},
    **{"exp": "exponential({0})", "log": "logarithm({0})", "tanh": "hyperbolic_tangent({0})"},
    "clamp": "minimum(maximum({1}, {0}), {2})",
}
_INTEGERS = _NUMBERS | {
    **{"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}"},
    **{"max": "{0} > {1} ? {0} : {1}", "min": "{0} < {1} ? {0} : {1}"},
    **{"abs": "{0} < 0 ? -{0} : {0}", "sign": "({0} > 0) - ({0} < 0)"},
}
_WORDS = _INTEGERS | {
    "shift_left": "(uint32_t){1} < 32 ? (uint32_t){0} << ({1} & 31) : 0",
    "shift_right_logical": "(uint32_t){1} < 32 ? (uint32_t){0} >> ({1} & 31) : 0",
    "shift_right_arithmetic": "(int32_t){0} >> ((uint32_t){1} < 32 ? {1} : 31)",
}
_BOOLEANS = {name: _INTEGERS[name] for name in ("and", "or", "xor", "eq", "ne")} | {
    "not": "{0} ^ 1"
}
_TEMPLATES = {
    **{"float32": _FLOATS, "int32": _WORDS, "uint32": _WORDS, "bool": _BOOLEANS},
    **dict.fromkeys(("int8", "int16", "uint8", "uint16"), _INTEGERS),
}
_AGAINST_CONSTANT = {"max": "at_least", "min": "at_most"}


def expression(kernel: Kernel, instruction: Instruction, given: list[str], kind: str) -> str:
    """`given` has the C for each of its inputs, and `kind` is the type that holds its result."""
    name = name_of(instruction)
    source, target = kernel.dtype(instruction.inputs[0]), kernel.dtype(instruction.outputs[0])
    if name in (*COPIES, SPREAD, PACK, UNPACK):
        return given[0]
    if name == "select_n" and source.kind == "b":
        if kernel.extent(instruction.inputs[0]) is not Extent.ELEMENT:
            return f"{given[0]} ? {given[2]} : {given[1]}"
        return f"select_{kind}({', '.join(given)})"
    if name == EXACT_CAST and target.name == "bfloat16":
        return f"as_bits({given[0]}) >> 16"
    if name in ("convert_element_type", EXACT_CAST):
        return _converted(given[0], source, target)
    if name == "bitcast_convert_type":
        return _reinterpreted(given[0], source, target)
    if source == np.float32 and (special := _by_settings(kernel, instruction, given)):
        return special
    template = _TEMPLATES.get(source.name, {}).get(name)
    if template is None or target not in (source, np.dtype(bool)):
        raise Unfusable(f"the CPU's kernels have no `{name}` for {source}")
    return template.format(*given)


def _by_settings(kernel: Kernel, instruction: Instruction, given: list[str]) -> str | None:
    """For the instructions on floats whose C depends on more than their name."""
    name, settings = name_of(instruction), instruction.equation.params
    if (mask := kernel.patterns.mask_of(instruction)) is not None:
        return f"select_float({given[mask]} != 0, 0, {given[1 - mask]})"
    if name in _AGAINST_CONSTANT:
        for bound, x in (0, 1), (1, 0):
            if abs(float(kernel.constants.get(instruction.inputs[bound], 0))) > 0:
                return f"{_AGAINST_CONSTANT[name]}({given[x]}, {given[bound]})"
    if name == "reduce_precision":
        bits = int(settings["exponent_bits"]), int(settings["mantissa_bits"])
        return f"reduce_precision({given[0]}, {bits[0]}, {bits[1]})"
    if name == "integer_pow" and 0 < abs(settings["y"]) <= 8:
        product = " * ".join(given * abs(settings["y"]))
        return product if settings["y"] > 0 else f"1 / ({product})"
    if name == "round" and settings["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return f"rintf({given[0]})"
    return None


def type_of(dtype: np.dtype) -> str:
    if dtype.name not in _TYPES:
        raise Unfusable(f"the CPU's kernels have no {dtype}")
    return _TYPES[dtype.name]


def _converted(x: str, source: np.dtype, target: np.dtype) -> str:
    if source == target:
        return x
    if source.name in ("bfloat16", "float16"):
        return _converted(f"from_{source.name}({x})", np.dtype("float32"), target)
    if target.name in ("bfloat16", "float16"):
        return f"to_{target.name}({x})"
    if target.kind == "b":
        return f"{x} != 0"
    if source.kind == "f" and target.kind != "f":
        if target.itemsize == 4:
            return f"to_{target.name}({x})"
        return f"(int32_t)within({x}, {np.iinfo(target).min}, {np.iinfo(target).max})"
    return f"({type_of(target)}){x}"


def _reinterpreted(x: str, source: np.dtype, target: np.dtype) -> str:
    bits = f"as_bits({x})" if source == np.float32 else x
    return f"as_float({bits})" if target == np.float32 else f"({type_of(target)}){bits}"
