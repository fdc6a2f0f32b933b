"""What a rule sees of one parameter: its slots, and a few facts about it."""

import collections
import zlib
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx._core import numerics, rounding
from gradtx._core.arguments import Scalar
from gradtx._core.codecs import Blocks
from gradtx._core.errors import NO_PARAMS, Misuse, listing
from gradtx._core.flow import Leaf
from gradtx._core.layout import Layout
from gradtx._core.norms import max_across, p_norm, sum_across
from gradtx._core.slots import Store


class LeafView:
    """The parameter that a rule is working on. Reductions cover all of it, even on a shard."""

    def __init__(self, leaf: Leaf, route: Hashable, salt: Any, count: jax.Array) -> None:
        self._leaf, self._salt, self._count = leaf, salt, count
        self.route = route
        """What the rule's `routes` returned for this parameter."""

    @property
    def param(self) -> jax.Array:
        """The same elements of the parameter as the gradient has, and as wide."""
        if self._leaf.param is None:
            raise Misuse(NO_PARAMS)
        return numerics.cast(self._leaf.param, self._leaf.layout.wide)

    @property
    def size(self) -> int:
        """The number of elements in the whole parameter."""
        layout = self._leaf.layout
        return layout.size * (lax.axis_size(layout.user_axes) if layout.user_axes else 1)

    def sum(self, x: jax.Array) -> jax.Array:
        """The sum of an array that is shaped like the gradient."""
        return sum_across(jnp.sum(self._unpadded(x)), self._leaf.layout.axes)

    def norm(self, x: jax.Array, order: Scalar = 2) -> jax.Array:
        """The vector p-norm of an array that is shaped like the gradient."""
        axes = self._leaf.layout.axes
        return p_norm(
            order,
            lambda term: self.sum(term(x)),
            lambda term: max_across(jnp.max(self._unpadded(term(x))), axes),
        )

    def normal(self, key: jax.Array) -> jax.Array:
        """Standard normal noise like the gradient, from a raw key. Each step draws afresh."""

        def draw(stream: int) -> jax.Array:
            salt = rounding.scramble(rounding.scramble(self._salt ^ key[0]) + key[-1] + stream)
            bits = rounding.white_noise(self._leaf, salt, self._count)
            uniform = ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-22 - 1
            return lax.erf_inv(uniform).astype(numerics.real(dtype))

        dtype = self._leaf.layout.wide
        return lax.complex(draw(0), draw(1)) if dtype.kind == "c" else 2**0.5 * draw(0)

    def _unpadded(self, x: jax.Array) -> jax.Array:
        return numerics.select(self._leaf.unpadded(), x, 0)

    def _dither(self, slot: str, store: Store, shape: tuple[int, ...]) -> jax.Array:
        is_coarse = isinstance(store.codec, Blocks) or store.codec.dtype.itemsize == 1
        noise = rounding.white_noise if is_coarse else rounding.even_noise
        leaf = self._leaf if store.mirrors else Leaf((), Layout(shape, store.dtype))
        return noise(leaf, self._salt ^ np.uint32(zlib.crc32(slot.encode())), self._count)


class Slots:
    """A parameter's slots, by name. Assign a new value, then read it back to use it.

    What is read back is what will be stored: the old value on a skipped step, the rounded one
    under compression. An update computed from it needs the old value no more, which lets XLA
    overwrite the slot in place. Computing it from the old value costs a copy of the slot.
    """

    def __init__(
        self,
        view: LeafView,
        stores: dict[str, Store],
        stored: dict[str, Any],
        live: jax.Array | None,
        where: jax.Array | None,
        known: dict[str, list[Any]],
    ) -> None:
        self._known = {name: list(values) for name, values in known.items()}
        """For each assignment to a slot, its encoded value if an earlier pass has stored it."""
        self._assigned = collections.Counter[str]()
        self._view, self._stores, self._live, self._where = view, stores, live, where
        self._stored, self._encoded = stored, dict[str, Any]()
        self._old = {name: store.read(stored[name], view._leaf) for name, store in stores.items()}
        self._values = dict(self._old)

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def __getitem__(self, name: str) -> jax.Array:
        if name not in self._values:
            raise Misuse(f"it has no slot {name!r}; `slots()` declares {listing(self._values)}.")
        return self._values[name]

    def __setitem__(self, name: str, value: jax.Array) -> None:
        expected, store = self[name].shape, self._stores[name]
        if jnp.shape(value) != expected:
            raise Misuse(f"its slot {name!r} has shape {expected}, not {jnp.shape(value)}.")
        keep = numerics.both(self._live, self._where if store.mirrors else None)
        value = numerics.select(keep, numerics.cast(value, store.dtype), self._old[name])
        lossy = store.codec.lossy
        noise = self._view._dither(name, store, expected) if lossy else None
        encoded = store.codec.encode(value, noise)
        if self._known.get(name) and (known := self._known[name].pop(0)) is not None:
            encoded = known
        self._encoded[name] = encoded
        self._assigned[name] += 1
        self._values[name] = _with_tangent(store.decode(encoded), value) if lossy else value

    def _written(self) -> dict[str, Any]:
        leaf, stored = self._view._leaf, self._stored
        return {n: self._stores[n].write(stored[n], leaf, x) for n, x in self._encoded.items()}


@jax.custom_jvp
def _with_tangent(rounded: jax.Array, exact: jax.Array) -> jax.Array:
    """The rounded value, which is differentiated as if it were the exact one."""
    return rounded


_with_tangent.defjvp(lambda primals, tangents: (primals[0], tangents[1]))
