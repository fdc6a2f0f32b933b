"""The loss, for the stages that act on it."""

import jax
import jax.numpy as jnp

from gradtx._chain.flow import Flow
from gradtx._spec import numerics
from gradtx._spec.axes import mean_across
from gradtx._spec.errors import Misuse


def loss_value(flow: Flow) -> jax.Array:
    """The keyword `value=` of `update`, averaged over replicas so that all of them decide alike."""
    value = flow.extra.get("value")
    if value is None or jnp.shape(value) != ():
        found = "none was passed" if value is None else f"it has shape {jnp.shape(value)}"
        raise Misuse(f"it needs a scalar loss, as in `update(..., value=loss)`, but {found}.")
    return mean_across(numerics.cast(value, flow.scalar_dtype), flow.scope.replicas)
