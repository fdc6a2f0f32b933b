"""Noise that is a pure function of the element, the leaf and the step, whatever the layout.

All the roundings of an element share one hash of its place, which never changes. Each multiplies it
by an odd key of its own, which all elements share. If the hash is odd too, the upper bits of the
product are uniform, and independent for two elements or for two keys: it is multiply-shift hashing
(Dietzfelbinger et al., 1997).
"""

import math
import zlib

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
    """Each input bit affects the upper bits, which are the ones that rounding reads."""
    return _stir(x) * np.uint32(0xC2B2AE35)


def _stir(x: jax.Array) -> jax.Array:
    """Each input bit affects the lower bits, which a product then carries upwards."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    return x ^ (x >> 13)


def seed_of(name: str) -> np.ndarray:
    """The seed of the rounding with this name. It is odd, so that it can also serve as a key."""
    return np.array(zlib.crc32(name.encode()) | 1, np.uint32)


def step_key(seed: ArrayLike, count: jax.Array) -> jax.Array:
    """The key of one rounding at one step."""
    return scramble(count.astype(jnp.uint32) * _GOLDEN + seed) | 1


def white_noise(leaf: Leaf, salt: ArrayLike, key: ArrayLike) -> jax.Array:
    """Uniform uint32 for each element, independent for each `step_key`. `salt` is the leaf's."""
    return (_stir(_element_sequence(leaf, salt)) | 1) * key


def even_noise(leaf: Leaf, salt: ArrayLike, seed: np.ndarray, count: jax.Array) -> jax.Array:
    """Uniform uint32 for each element, spread evenly over time by steps of the golden ratio.

    A value that drifts by a hundredth of a grid step then moves about every hundredth step, not
    at random ones. A slow average so follows its true course instead of a random walk around it.
    On a grid as coarse as a byte's the regularity biases it, so there `white_noise` is used.
    """
    return _stir(_element_sequence(leaf, salt)) * seed + count.astype(jnp.uint32) * _GOLDEN


def random_bits(leaf: Leaf, salt: ArrayLike, count: jax.Array) -> jax.Array:
    """Uniform uint32 for each element and step, hashed in full, for noise that is no rounding."""
    of_element = scramble(_element_sequence(leaf, salt))
    return scramble(of_element ^ scramble(count.astype(jnp.uint32) + _GOLDEN))


def noise_from_values(leaf: Leaf, of_param: jax.Array, update: jax.Array) -> jax.Array:
    """Uniform uint32 for each element, where no step is counted. `of_param` is a `checksum`.

    An element's own values would not do: one that stays put under a steady update would draw the
    same noise for ever. Here it draws afresh whenever any element of the parameter has moved.
    """
    if leaf.layout.size > _SMALL:
        salt = jnp.broadcast_to(scramble(of_param), leaf.layout.lead)
        of_place = _scramble_upper(_element_sequence(leaf, salt))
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
