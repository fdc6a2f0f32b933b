"""Keeping the slots of later rules in fewer bytes."""

from typing import Annotated, Any

import jax.numpy as jnp

from gradtx._chain.flow import Flow
from gradtx._chain.program import Program
from gradtx._chain.transform import Transform, Wrapper
from gradtx._spec.arguments import OneOf
from gradtx._spec.values import constructor
from gradtx._storage.formats import FORMATS


class CompressState(Wrapper):
    storage: str

    stateless = True
    reads_updates = False

    def arrange(self, flow: Flow, inner: Program) -> Flow:
        return flow.replace(storage=self.storage)


class FormatName(OneOf):
    def __init__(self) -> None:
        """The options are whatever formats have been registered by the time of the check."""

    @property
    def options(self) -> tuple[Any, ...]:  # type: ignore[override]
        return tuple(FORMATS)

    def check(self, value: Any, where: str) -> Any:
        return super().check(jnp.dtype(value).name if isinstance(value, type) else value, where)


@constructor
def compress_state(dtype: Annotated[Any, FormatName()]) -> Transform:
    """Stores the slots of the rules after it in two bytes or in one. Arithmetic stays float32.

    Rounding is stochastic, so that slow averages keep decaying. "int8" adds one byte for every 32
    elements of a row, and keeps vectors and scalars in bfloat16. Complex slots, slots that are not
    shaped like their parameter, copies of the weights and foreign state stay uncompressed.
    `summary` shows what each leaf got.

    Examples:
        >>> tx = gradtx.chain(gradtx.compress_state("bfloat16"), gradtx.adam(1e-3))
        >>> print(tx.init(jnp.ones(8))["adam"]["nu"].dtype)
        bfloat16
    """
    return CompressState(dtype)
