"""Replacing NaNs in gradients."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._chain.rule import Rule
from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._spec.values import constructor
from gradtx._storage.slots import Slot


class ZeroNans(Rule):
    elementwise = True
    passes_gradient = True

    def slots(self) -> dict[str, Slot]:
        return {"found_nan": Slot(nonnegative=True, exact=True, shape=lambda shape: ())}

    def is_disposable(self, scalars: Mapping[str, np.ndarray]) -> bool:
        return True

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        nan = jnp.isnan(g)
        found = leaf.sum(nan.astype(jnp.float32)) > 0
        slots["found_nan"] = jnp.broadcast_to(found, slots["found_nan"].shape)  # A scalar's shard.
        return jnp.where(nan, 0, g)


@constructor
def zero_nans() -> Transform:
    """Replaces each NaN by zero. Infinities pass; `skip_nonfinite` drops the step for either.

    `state["zero_nans"]["found_nan"]` holds 1.0 for each leaf that had a NaN in the last step.
    """
    return ZeroNans()
