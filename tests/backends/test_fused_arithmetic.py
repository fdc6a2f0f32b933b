"""Each operation that a CPU kernel has, against XLA, on the values at which they could differ."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gradtx._backends.cpu.calls import runner
from gradtx._backends.kernel import Kernel, Unfusable, listing_of

INTEGERS = ["int8", "int16", "int32", "uint8", "uint16", "uint32"]
DTYPES = ["float32", "bfloat16", "float16", "bool", *INTEGERS]
COMPARISONS = {x: getattr(lax, x) for x in ("eq", "ne", "lt", "le", "gt", "ge")}


def edges(dtype):
    """Few enough values that every pair of them can be tried."""
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        near = [2**n + d for n in (0, 3, 5, 7, 8, 15, 16, 24, 31) for d in (-1, 0, 1)]
        return np.array([*near, *(-x for x in near), 2**24 + 2**16 + 1]).astype(dtype)
    sizes = [0, 1e-45, 1e-39, 2.0**-126, 2.0**-25, 1e-3, 0.5, 1, 1.5, 2.5, 3, 127.5, 128, 255.5]
    sizes += [256, 32768, 65504, 65520, 65536, 2**23 + 1, 2**31 - 128, 2**31, 2**32, 3.4e38]
    with np.errstate(over="ignore"):
        sizes = np.array([*sizes, np.inf, np.nan], np.float32)
        return np.concatenate([sizes, -sizes]).astype(jnp.dtype(dtype))


def many(dtype):
    """Every value of a narrow dtype. For a wide one, all ties of narrower floats, and beside."""
    dtype = jnp.dtype(dtype)
    if dtype.kind == "b":
        return np.arange(99) % 3 == 0
    if dtype.itemsize < 4:
        return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    bits = (np.arange(2**20)[:, None] << 12) + np.array([-1, 0, 1])
    return np.concatenate([bits.astype(np.uint32).ravel().view(dtype), edges(dtype.name)])


def pairs(dtype):
    return [x.ravel() for x in np.meshgrid(edges(dtype), edges(dtype))]


def in_a_kernel(functions, *arrays):
    closed = jax.make_jaxpr(lambda *x: [f(*x) for f in functions.values()])(*arrays)
    listing = listing_of(closed)
    own = [i for i, x in enumerate(arrays) if x.ndim]
    kernel = Kernel(listing, own, dict.fromkeys(listing.outputs))

    def run(*arrays):
        return runner(kernel)([listing.evaluate(kernel.operands, dict(enumerate(arrays)))])[0]

    return dict(zip(functions, map(np.asarray, jax.jit(run)(*arrays)), strict=True))


def assert_as_in_xla(functions, *arrays, ulps=0, flush=False):
    """With `flush`, a subnormal result counts as zero, as it does in all arithmetic."""
    wanted = jax.jit(lambda *x: {name: f(*x) for name, f in functions.items()})(*arrays)
    wrong = {}
    for name, x in in_a_kernel(functions, *arrays).items():
        y = np.asarray(wanted[name])
        assert x.dtype == y.dtype
        if jnp.issubdtype(x.dtype, jnp.floating):
            with np.errstate(all="ignore"):
                x, y = x.astype(np.float32), y.astype(np.float32)
                if flush:
                    x, y = (np.where(np.abs(a) < 2.0**-126, a * 0, a) for a in (x, y))
            distance = np.abs(x.view(np.int32).astype(np.int64) - y.view(np.int32))
            same = np.where(np.isnan(x) | np.isnan(y), np.isnan(x) & np.isnan(y), distance <= ulps)
        else:
            same = x == y
        if not same.all():
            given = [np.broadcast_to(a, x.shape)[~same][:6] for a in arrays]
            wrong[name] = f"{given} gives {x[~same][:6]}, not {y[~same][:6]}"
    assert not wrong, "\n".join(f"{name}: {text}" for name, text in wrong.items())


def unary(*names):
    return {name: lambda x, *_, name=name: getattr(lax, name)(x) for name in names}


def binary(*names):
    return {name: getattr(lax, name) for name in names}


def test_exact_operations_on_floats():
    functions = unary("neg", "abs", "sign", "square", "sqrt", "floor", "ceil", "is_finite")
    functions |= binary("add", "sub", "mul", "div", "max", "min") | COMPARISONS
    functions["round"] = lambda x, y: jnp.round(x)
    functions["at least"] = lambda x, y: lax.max(x, np.float32(-1.5))
    functions["at most"] = lambda x, y: lax.min(np.float32(3), x)
    functions["where"] = lambda x, y: jnp.where(x < y, x, y)
    functions["clamp"] = lambda x, y: lax.clamp(y, x, np.float32(2))
    functions["clamp from above"] = lambda x, y: lax.clamp(np.float32(-2), x, y)
    assert_as_in_xla(functions, *pairs("float32"), flush=True)


def test_products_with_masks():
    functions = {
        "a limit": lambda x, y: x * (abs(x) < 1e3),
        "the mask first": lambda x, y: jnp.isfinite(y) * x,
        "a cast": lambda x, y: x * (y > 0).astype(x.dtype),
        "times one": lambda x, y: x * (1.0 * (y > 0)),
        "a copy": lambda x, y: x * lax.stop_gradient((y > 0) / 1),
        "two masks": lambda x, y: x * (y > 0) * ~jnp.isnan(x),
        # XLA multiplies by these, and gives NaN.
        "scaled": lambda x, y: x * (2.0 * (y > 0)),
        "by way of an integer": lambda x, y: x * (y > 0).astype(jnp.int32),
    }
    assert_as_in_xla(functions, *pairs("float32"), flush=True)


def test_a_product_with_one_flag():
    functions = {
        "a scalar": lambda x, flag: x * flag,
        "repeated": lambda x, flag: x * jnp.broadcast_to(flag, x.shape),
    }
    assert_as_in_xla(functions, edges("float32"), np.array(False), flush=True)


SIMPLIFIED = {
    "root of a product": lambda x: jnp.sqrt(x * x),
    "root of a power": lambda x: jnp.sqrt(x**2),
    "root of a square": lambda x: jnp.sqrt(jnp.square(x)),
    "log of exp": lambda x: jnp.log(jnp.exp(x)),
    "product of exps": lambda x: jnp.exp(x) * jnp.exp(-x),
    "quotient of exps": lambda x: jnp.exp(x) / jnp.exp(x - 1),
    "constants that cancel": lambda x: x + 2.0**23 - 2.0**23,
    "constant minus x": lambda x: 1 - x - 1,
    "a test for NaN": lambda x: abs(x) >= 0,
}


@pytest.mark.parametrize("name", SIMPLIFIED)
def test_what_xla_simplifies_is_left_to_it(name):
    with pytest.raises(Unfusable, match="XLA simplifies its `.*` of `"):
        in_a_kernel({name: SIMPLIFIED[name]}, edges("float32"))


def test_powers_and_transcendental_functions():
    functions = unary("rsqrt", "exp", "log", "tanh")
    functions |= {f"**{n}": lambda x, n=n: x**n for n in (-8, -2, -1, 2, 3, 8)}
    assert_as_in_xla(functions, many("float32"), ulps=8, flush=True)


def test_reduced_precision():
    bits = (8, 7), (5, 10), (4, 3), (5, 2), (8, 23), (8, 1), (2, 1), (9, 30)
    functions = {str(b): lambda x, b=b: lax.reduce_precision(x, *b) for b in bits}
    assert_as_in_xla(functions, many("float32"))


@pytest.mark.mostly_swept("int32", "uint32")
@pytest.mark.parametrize("dtype", INTEGERS)
def test_operations_on_integers(dtype):
    functions = unary("neg", "sign", "square", "bitwise_not") | COMPARISONS
    functions |= binary("add", "sub", "mul", "max", "min")
    functions |= binary("bitwise_and", "bitwise_or", "bitwise_xor")
    if dtype.startswith("int"):
        functions |= unary("abs")
    if dtype.endswith("32"):
        functions |= binary("shift_left", "shift_right_logical", "shift_right_arithmetic")
    functions["where"] = lambda x, y: jnp.where(x < y, x, y)
    functions["a wrapped sum"] = lambda x, y: (x + y).astype(jnp.float32)
    for limit in np.iinfo(dtype).min, np.iinfo(dtype).max:
        functions[f"> {limit}"] = lambda x, y, limit=limit: x > np.array(limit, dtype)
    assert_as_in_xla(functions, *pairs(dtype))


def test_operations_on_booleans():
    functions = unary("bitwise_not") | binary("bitwise_and", "bitwise_or", "bitwise_xor")
    assert_as_in_xla(functions | binary("eq", "ne"), *pairs("bool"))


@pytest.mark.mostly_swept("float32", "float16", "int8")
@pytest.mark.parametrize("source", DTYPES)
def test_conversions(source):
    functions = {}
    for target in (jnp.dtype(x) for x in DTYPES if x != source):
        functions[target.name] = lambda x, target=target: x.astype(target)
        if target.itemsize == jnp.dtype(source).itemsize and "bool" not in (source, target.name):
            functions[f"bits as {target}"] = lambda x, target=target: x.view(target)
    assert_as_in_xla(functions, many(source))


def test_scalars_of_every_dtype_reach_the_kernel():
    scalars = [np.array(-3).astype(jnp.dtype(dtype)) for dtype in DTYPES]

    def chosen(i, is_constant, x, *given):
        scalar = scalars[i] if is_constant else given[i]
        return jnp.where(x > 0, scalar, x.astype(scalar.dtype)).astype(jnp.float32)

    cases = itertools.product(range(len(DTYPES)), (False, True))
    functions = {str(case): functools.partial(chosen, *case) for case in cases}
    assert_as_in_xla(functions, np.array([0, 1, 0], np.float32), *scalars)
