"""Refusing a program that would reuse a buffer in one memory for a result in another.

Unless it knows all shardings, `jit` pairs donated arguments with results of the same shape and
dtype in order, whatever their memory. Running a program with a pair across memories aborts the
process. The pairs are first known when the program is lowered, so that is when they are checked.
"""

import functools
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradtx._backends.memory import HOST
from gradtx._spec import compat


def checking_donation(x: jax.Array, title: str) -> jax.Array:
    """`x`. Lowering a program that reads it raises an error if a pair is across memories."""
    result: jax.Array = _primitive().bind(x, title=title)
    return result


@functools.cache
def _primitive() -> Any:
    primitive = Primitive("gradtx_check_donation")
    primitive.def_impl(lambda x, title: x)
    primitive.def_abstract_eval(lambda x, title: x)
    ad.primitive_jvps[primitive] = lambda xs, ts, title: (checking_donation(xs[0], title), ts[0])
    batching.defvectorized(primitive)
    mlir.register_lowering(primitive, _lower)
    return primitive


def _lower(context: Any, x: object, title: str) -> list[Any]:
    for result, old, new in compat.donated_pairs(context):
        if (old == HOST) != (new == HOST):
            here, there = ("host", "device") if old == HOST else ("device", "host")
            raise ValueError(
                f"{title}: `jit` would reuse a donated array in {here} memory for {result}, which "
                f"is in {there} memory, because it pairs arrays of one shape in order. Compile "
                "`value_and_step(...)` with its method `.jit()`. In any other step, return the "
                "donated arguments first and in the order in which they are taken, as in "
                "`jit(lambda p, s, g: tx.step(g, s, p), donate_argnums=(0, 1))`, or give `jit` "
                "all its `in_shardings` and `out_shardings`."
            )
    return [x]
