"""Adding an update to a narrow parameter, so that a step smaller than its spacing is not lost."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from gradtx._spec import numerics
from gradtx._storage import rounding
from gradtx._storage.layout import Layout
from gradtx._storage.leaf import Arrays, Holds, Leaf, Operation, mask_update
from gradtx._storage.noise import (
    checksum,
    noise_from_values,
    scramble,
    seed_of,
    step_key,
    white_noise,
)


class Rounding(NamedTuple):
    """How a parameter's new value is rounded to its dtype."""

    is_stochastic: bool
    key: jax.Array | None = None
    """This step's `step_key`. Without one, the noise comes from the values themselves."""

    def defer(
        self,
        leaf: Leaf,
        salt: ArrayLike,
        take_step: jax.Array | None,
        update_dtype: np.dtype | None = None,
    ) -> Leaf:
        """The leaf with its new parameter, or with an update of that dtype which leads there.

        Without the parameter it is the update that is rounded, which float16 might take to zero.
        """
        if not self.is_stochastic:
            source = {}
        elif self.key is None:
            source = {"checksum": jnp.uint32(0) if leaf.param is None else checksum(leaf.param)}
        else:
            source = {"salt": salt, "key": self.key}
        holds = Holds.APPLIED if update_dtype is None else Holds.UPDATE
        return leaf.defer(RoundToParam(update_dtype), (source, take_step), holds=holds)


@functools.partial(jax.jit, inline=True)
def param_key(seed: ArrayLike, count: jax.Array) -> jax.Array:
    """The `Rounding.key` for a user's seed."""
    return step_key(scramble(jnp.uint32(seed) + seed_of("parameter")), count)


class RoundToParam(Operation):
    update_dtype: np.dtype | None

    def __call__(self, leaf: Leaf, stored: Arrays, inputs: Any) -> tuple[jax.Array, Arrays]:
        source, take_step = inputs
        update = mask_update(leaf.value, take_step)
        param = jnp.zeros_like(update) if leaf.param is None else leaf.wide_param
        exact, dtype = param + update, leaf.layout.dtype
        if "key" in source:
            noise = white_noise(leaf, source["salt"], source["key"])
            target = rounding.round_stochastically(exact, dtype, noise)
        elif "checksum" in source:
            noise = noise_from_values(leaf, source["checksum"], update)
            target = rounding.round_stochastically(exact, dtype, noise)
        else:
            target = rounding.nearest(exact, dtype)
        if self.update_dtype is None:
            new = jnp.where(update == 0, leaf.param, target.astype(dtype))
            return rounding.with_tangent(new, exact.astype(dtype)), {}
        towards = update_towards(target, param, None, param.dtype)
        return rounding.with_tangent(towards, update).astype(self.update_dtype), {}


def update_towards(
    target: jax.Array, param: jax.Array, moves: jax.Array | None, dtype: DTypeLike
) -> jax.Array:
    """The update, of `dtype` but still wide, with which plain addition takes `param` to `target`.

    The difference is exact if it is less than half of the parameter. A larger one may be rounded.
    """
    target = target.astype(param.dtype)
    update = target - param if dtype == param.dtype else rounding.nearest(target - param, dtype)
    return mask_update(update, numerics.both(moves, target != param))


@jax.jit
def add_stochastically(param: jax.Array, update: jax.Array) -> jax.Array:
    """`param + update` in the parameter's narrow dtype, with no step count to draw noise from."""
    wide = param.astype(jnp.float32)
    update = jnp.broadcast_to(update.astype(jnp.float32), param.shape)
    exact, leaf = wide + update, Leaf((), Layout(param.shape, np.dtype(param.dtype)))
    noise = noise_from_values(leaf, checksum(param), update)
    # A large step loses little by rounding to the nearest, and `master_weights` counts on that for
    # the differences that `update_towards` has had to round.
    is_small = 2 * jnp.abs(update) < jnp.abs(wide)
    at_random = rounding.round_stochastically(exact, param.dtype, noise)
    nearest = exact.astype(param.dtype)
    new = jnp.where(update == 0, param, jnp.where(is_small, at_random, nearest))
    return rounding.with_tangent(new, nearest)
