"""Noise that is a pure function of the element, the leaf and the step, whatever the layout."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from gradtx._backends import hints, tiles
from gradtx._storage.leaf import Leaf

_GOLDEN = np.uint32(0x9E3779B9)  # 2**32 divided by the golden ratio.
_SMALL = 2**14


def scramble(x: jax.Array) -> jax.Array:
    """A bijection of uint32 in which each input bit affects all: MurmurHash3's finalizer."""
    x = _scramble_upper(x)
    return x ^ (x >> 16)


def _scramble_upper(x: jax.Array) -> jax.Array:
    """`scramble` without its last step, which changes only the bits that rounding hardly reads."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    return (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)


def step_key(seed: jax.Array, count: jax.Array) -> jax.Array:
    """A uint32 for `keyed_noise`. Each step takes a stretch of its sequence far from the others."""
    return scramble(seed) + count.astype(jnp.uint32) * _steps(int(_GOLDEN))


def keyed_noise(leaf: Leaf, key: jax.Array) -> jax.Array:
    """Uniform uint32 for each element, in few instructions, since every leaf compiles them."""
    return _scramble_upper(_element_sequence(leaf, key))


def white_noise(leaf: Leaf, salt: ArrayLike, count: jax.Array) -> jax.Array:
    """Uniform uint32 for each element, independent from step to step."""
    of_element = scramble(_element_sequence(leaf, salt))
    return scramble(of_element ^ scramble(count.astype(jnp.uint32) + _GOLDEN))


def even_noise(leaf: Leaf, salt: Any, count: jax.Array) -> jax.Array:
    """Uniform uint32 for each element, spread evenly over time by steps of the golden ratio.

    A value that drifts by a hundredth of a grid step then moves about every hundredth step, not
    at random ones. A slow average so follows its true course instead of a random walk around it.
    On a grid as coarse as a byte's the regularity biases it, so there `white_noise` is used.
    """
    return keyed_noise(leaf, salt) + count.astype(jnp.uint32) * _GOLDEN


def noise_from_values(leaf: Leaf, of_param: jax.Array, update: jax.Array) -> jax.Array:
    """Uniform uint32 for each element, where no step is counted. `of_param` is a `checksum`.

    An element's own values would not do: one that stays put under a steady update would draw the
    same noise for ever. Here it draws afresh whenever any element of the parameter has moved.
    """
    if leaf.layout.size > _SMALL:
        of_place = keyed_noise(leaf, jnp.broadcast_to(scramble(of_param), leaf.layout.lead))
        return _scramble_upper(of_place + _bits(update))
    # A small parameter could rest as a whole. So any change in the update counts too, and the noise
    # is spread evenly over the elements: if two of them move on average, then one always does.
    seed = scramble(of_param + _GOLDEN * checksum(update))
    return _element_sequence(leaf, jnp.broadcast_to(seed, leaf.layout.lead))


def checksum(x: jax.Array) -> jax.Array:
    """A uint32 that changes with any element. Being an integer, it is the same on any mesh."""
    bits = _bits(x) ^ (_bits(x) >> 16)
    places = tiles.gradtx_progression(jnp.zeros((), jnp.uint32), _GOLDEN, x.shape)
    plain, by_place = hints.sum_both(bits, places * bits)
    return plain + by_place


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)


def _element_sequence(leaf: Leaf, salt: ArrayLike) -> jax.Array:
    """`salt + _GOLDEN * i`, for each element's index `i` in its flattened parameter."""
    layout, shape = leaf.layout, leaf.layout.part
    first = jnp.reshape(salt, layout.lead)
    if leaf.rows is not None:
        shape = layout.shape[1:]
        first += leaf.rows.astype(jnp.uint32) * _steps(math.prod(shape))
    if leaf.shard_index is not None:
        first += leaf.shard_index.astype(jnp.uint32) * _steps(math.prod(layout.part))
    return tiles.gradtx_progression(first, _GOLDEN, shape) if shape else first


def _steps(count: int) -> np.uint32:
    return np.uint32(count * int(_GOLDEN) % 2**32)
