"""An exponential moving average of the weights."""

import dataclasses
from typing import Annotated, Any

import jax
import jax.numpy as jnp

from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._spec.arguments import Count, DTypeName, Fraction, Hyper
from gradtx._spec.numerics import mix
from gradtx._spec.values import constructor
from gradtx._storage.formats import Plain
from gradtx._storage.layout import Layout
from gradtx._storage.slots import Slot, Store
from gradtx._transforms.constraints import AfterStep

AverageFormat = Annotated[Any, DTypeName(("float32", "bfloat16"))]


class _Unbiased(Plain):
    """Noise that is spread evenly over time would put an average ahead by a fifth of a spacing."""

    coarse = True


class _Average(Slot):
    def store(self, layout: Layout, storage: str | None) -> Store | None:
        store = super().store(layout, storage)
        return (
            dataclasses.replace(store, format=_Unbiased())
            if store and store.format.lossy
            else store
        )


class AverageParams(AfterStep):
    decay: Hyper
    overwrite_every: Any
    dtype: str | None = None

    elementwise = True
    sparse = False

    def slots(self) -> dict[str, Slot]:
        return {"average": _Average(init=lambda param: param, exact=True, dtype=self.dtype)}

    def carried(self) -> Scalars:
        return {"since_overwrite": 0}

    def scalars(self, t: jax.Array, last: Scalars) -> Scalars:
        # Counted apart from `t`, which as a float32 stops telling steps apart after 2**24.
        since = last["since_overwrite"]
        if self.overwrite_every is not None:
            since = (since + 1) % self.overwrite_every
        return {"decay": jnp.where(t > 1, self.decay, 0.0), "since_overwrite": since}

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        slots["average"] = mix(slots["average"], leaf.param + g, scalars["decay"])
        if self.overwrite_every is None:
            return g
        return jnp.where(scalars["since_overwrite"] == 0, slots["average"] - leaf.param, g)


@constructor
def average_params(
    decay: Fraction, overwrite_every: Count | None = None, dtype: AverageFormat | None = None
) -> Transform:
    """Keeps a moving average of the weights, which `averaged_params` reads.

    It stands after the optimizer. As in Keras, the average starts as the weights after the first
    step, and then `a = decay * a + (1 - decay) * weights`. To average constrained weights, put the
    constraint before it. After it, as in Keras, the average does not see the constraint.

    Args:
        overwrite_every: Write the average back to the weights after every so many steps.
        dtype: The average's format: "float32", which is the default, or "bfloat16", which is
            rounded without bias.
    """
    return AverageParams(decay, overwrite_every, dtype)
