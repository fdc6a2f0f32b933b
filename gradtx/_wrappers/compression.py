"""Keeping the slots of later rules in fewer bytes."""

from typing import Annotated, Any

import jax.numpy as jnp

from gradtx._core.arguments import OneOf
from gradtx._core.flow import Flow
from gradtx._core.program import Program
from gradtx._core.transform import Transform, Wrapper
from gradtx._core.values import constructor


class CompressState(Wrapper):
    storage: str

    stateless = True

    def arrange(self, flow: Flow, inner: Program) -> Flow:
        return flow.replace(storage=self.storage)


class Format(OneOf):
    def check(self, value: Any, where: str) -> Any:
        return super().check(jnp.dtype(value).name if isinstance(value, type) else value, where)


@constructor
def compress_state(dtype: Annotated[Any, Format("bfloat16", "int8")]) -> Transform:
    """Stores the slots of the rules after it in two bytes or in one. Arithmetic stays float32.

    Rounding is stochastic, so that slow averages keep decaying. "int8" adds one byte for every 32
    elements of a row, and keeps vectors and scalars in bfloat16. Complex slots, slots that are not
    shaped like their parameter, copies of the weights and foreign state stay wide. `summary` shows
    what each leaf got.

    Examples:
        >>> tx = gradtx.chain(gradtx.compress_state("bfloat16"), gradtx.adam(1e-3))
        >>> print(tx.init(jnp.ones(8))["adam"]["nu"].dtype)
        bfloat16
    """
    return CompressState(dtype)
