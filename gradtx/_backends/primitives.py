"""The operations that back ends know: JAX's primitives, and calls that gradtx has named."""

from gradtx._backends.listing import Instruction
from gradtx._spec import compat

PROGRESSION, BLOCK_MAX, SPREAD = "gradtx_progression", "gradtx_block_max", "gradtx_spread"
SUMS, EXACT_CAST, EACH_LAYER = "gradtx_sums", "gradtx_exact_cast", "gradtx_each_layer"
PACK, UNPACK = "gradtx_pack", "gradtx_unpack"
COPIES = {"copy", "stop_gradient", compat.MARK_VARYING, "broadcast_in_dim", "gradtx_computed_once"}
"""For one element these do nothing."""
ELEMENTWISE = COPIES | {
    *("add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "clamp", "square"),
    *("integer_pow", "sqrt", "rsqrt", "exp", "log", "tanh", "floor", "ceil", "round"),
    *("eq", "ne", "lt", "le", "gt", "ge", "is_finite", "select_n", "and", "or", "xor", "not"),
    *("shift_left", "shift_right_logical", "shift_right_arithmetic"),
    *("convert_element_type", "bitcast_convert_type", "reduce_precision", EXACT_CAST),
}
NAMED_CALLS = {
    PROGRESSION,
    BLOCK_MAX,
    SPREAD,
    PACK,
    UNPACK,
    SUMS,
    EXACT_CAST,
    "gradtx_computed_once",
}
KNOWN = ELEMENTWISE | NAMED_CALLS


def name_of(instruction: Instruction) -> str:
    is_call = instruction.name == "jit"
    return str(instruction.equation.params["name"]) if is_call else instruction.name
