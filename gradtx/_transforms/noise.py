"""Adding noise to gradients."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._chain.rule import Rule
from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._spec.arguments import (
    Hyper,
    Kind,
    NonNegative,
    wrong_type,
)
from gradtx._spec.numerics import sqrt
from gradtx._spec.values import constructor


class KeyKind(Kind):
    """A seed or a key. The normal form of a key is its raw words, which compare and print."""

    def check(self, value: object, where: str) -> Any:
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            if value.shape:
                raise ValueError(f"{where} must be one key, but has shape {value.shape}.")
            value = jax.random.key_data(value)
        words = value if isinstance(value, jax.core.Tracer) else np.asarray(value)
        if words.dtype.kind not in "iu" or words.shape not in ((), (2,), (4,)):
            raise wrong_type(where, "a whole number or a PRNG key", value)
        if isinstance(words, jax.core.Tracer):
            return words
        return tuple(words.tolist()) if words.shape else words.item()


Key = Annotated[Any, KeyKind()]


class AddNoise(Rule):
    eta: Hyper
    gamma: Hyper
    key: Any

    elementwise = True
    output_units = ""
    sparse = False

    def carried(self) -> Scalars:
        if isinstance(self.key, tuple) or jnp.ndim(self.key):
            return {"rng_key": jnp.array(self.key, jnp.uint32)}
        return {"rng_key": jax.random.key_data(jax.random.key(self.key, impl="threefry2x32"))}

    def scalars(self, t: jax.Array, last: Scalars) -> Scalars:
        return last | {"deviation": sqrt(self.eta / t**self.gamma)}

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        return g + scalars["deviation"] * leaf.normal(scalars["rng_key"])


@constructor
def add_noise(
    eta: NonNegative, gamma: NonNegative, key: Key | None = None, *, seed: Key | None = None
) -> Transform:
    """Adds Gaussian noise whose variance at step `t` is `eta / t**gamma`.

    The noise depends only on the key, the step, the leaf's path and the element, so sharding and
    packing do not change it. It is not Optax's stream, and not fit for differential privacy.
    Neelakantan et al., 2015, "Adding Gradient Noise Improves Learning for Very Deep Networks".

    Args:
        key: A PRNG key or a whole number. The default is 0.
        seed: Optax's older name for `key`.
    """
    if key is not None and seed is not None:
        raise ValueError("add_noise: give `key` or `seed`, but not both.")
    return AddNoise(eta, gamma, next(x for x in (key, seed, 0) if x is not None))
