"""What a rule sees of one parameter: its slots, and a few facts about it."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gradtx._chain.norms import p_norm
from gradtx._spec import numerics
from gradtx._spec.axes import max_across, sum_across
from gradtx._spec.errors import Misuse, quoted
from gradtx._spec.plain import Scalar
from gradtx._spec.rows import NO_HEIGHT, UNKNOWN_HEIGHT
from gradtx._storage.formats import Encoded
from gradtx._storage.layout import Layout
from gradtx._storage.leaf import Arrays, Leaf
from gradtx._storage.noise import even_noise, random_bits, scramble, seed_of, step_key, white_noise
from gradtx._storage.rounding import with_tangent
from gradtx._storage.slots import Store


class Salts(NamedTuple):
    """What makes a leaf's noise differ from that of the other leaves."""

    for_normal: Any
    for_rounding: Any
    """`None` where no slot is rounded."""


class LeafView:
    """The parameter that a rule is working on. Reductions cover all of it, even on a shard."""

    def __init__(
        self,
        leaf: Leaf,
        stage: str,
        route: Hashable,
        salts: Salts,
        count: jax.Array | None,
        layer: jax.Array | None,
    ) -> None:
        self._leaf, self._stage, self._salts, self._count = leaf, stage, salts, count
        self._layer = layer
        self.route = route
        """What the rule's `routes` returned for this parameter."""

    @property
    def param(self) -> jax.Array:
        """The elements of the parameter that the gradient covers, in float32 or wider."""
        return self._leaf.wide_param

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
        x, axes = self._unpadded(x), self._leaf.layout.axes
        return p_norm(
            order,
            lambda reduction: sum_across(reduction(x), axes),
            lambda reduction: max_across(reduction(x), axes),
        )

    def normal(self, key: jax.Array) -> jax.Array:
        """Standard normal noise like the gradient, from a raw key. Each step draws afresh."""

        def draw(stream: int) -> jax.Array:
            salt = scramble(scramble(self._salts.for_normal ^ key[0]) + key[-1] + stream)
            assert self._count is not None
            bits = random_bits(self._leaf, salt, self._count)
            uniform = ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-22 - 1
            return lax.erf_inv(uniform).astype(numerics.real(dtype))

        dtype = self._leaf.layout.wide
        return lax.complex(draw(0), draw(1)) if dtype.kind == "c" else 2**0.5 * draw(0)

    def _unpadded(self, x: jax.Array) -> jax.Array:
        if self._leaf.layout.shape[:1] == (UNKNOWN_HEIGHT,):
            raise Misuse(NO_HEIGHT)
        return numerics.select(self._leaf.unpadded(), x, 0)

    def _dither(self, slot: str, store: Store, shape: tuple[int, ...]) -> jax.Array | None:
        if self._count is None:
            return None  # Noise that is the same at every step would be a bias.
        leaf = self._leaf
        if not store.mirrors:
            leaf = Leaf((), Layout(shape, store.dtype), shard_index=self._layer)
        salt, seed = self._salts.for_rounding, seed_of(f"{self._stage}/{slot}")
        if store.format.coarse:
            return white_noise(leaf, salt, step_key(seed, self._count))
        return even_noise(leaf, salt, seed, self._count)


class Slots:
    """A parameter's slots, by name. Assign a new value, then read it back to use it.

    What is read back is what will be stored, and so the old value on a skipped step. An update
    computed from it no longer needs the old value, which lets XLA overwrite the slot in place.
    Computing it from the old value costs a copy of the slot. Only a slot in blocks, as under
    "int8" and "int4", is read back before its rounding.
    """

    def __init__(
        self,
        view: LeafView,
        stores: dict[str, Store],
        stored: Arrays,
        take_step: jax.Array | None,
        where: jax.Array | None,
    ) -> None:
        self._view, self._stores, self._take_step, self._where = view, stores, take_step, where
        self._stored, self._encoded = stored, dict[str, Encoded]()
        self._old = {name: store.read(stored[name], view._leaf) for name, store in stores.items()}
        self._values = dict(self._old)
        self._reductions: dict[str, jax.Array] = {}
        """Numbers that `apply` leaves to be summed over all leaves, for `Rule.periodic_update`."""

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def __getitem__(self, name: str) -> jax.Array:
        if name not in self._values:
            raise Misuse(f"it has no slot {name!r}; `slots()` declares {quoted(self._values)}.")
        return self._values[name]

    def __setitem__(self, name: str, value: jax.Array) -> None:
        expected, store = self[name].shape, self._stores[name]
        if jnp.shape(value) != expected:
            raise Misuse(f"its slot {name!r} has shape {expected}, not {jnp.shape(value)}.")
        keep = numerics.both(self._take_step, self._where if store.mirrors else None)
        value = numerics.select(keep, numerics.cast(value, store.dtype), self._old[name])
        noise = self._view._dither(name, store, expected) if store.format.lossy else None
        self._values[name], self._encoded[name] = value, store.format.encode(value, noise)
        if store.format.read_rounded:
            self._values[name] = self._rounded(name)

    def _rounded(self, name: str) -> jax.Array:
        """A slot that has been assigned, as the next step will read it."""
        store = self._stores[name]
        if not store.format.lossy:
            return self[name]
        return with_tangent(store.decode(self._encoded[name]), self[name])

    def _rounding_error(self, name: str) -> float:
        """The largest relative error of a slot that is stored in a narrow float, or else zero."""
        format = self._stores[name].format
        return float(jnp.finfo(format.exact_dtype).eps) / 2 if format.lossy else 0.0

    def _written(self) -> Arrays:
        leaf, stored = self._view._leaf, self._stored
        return {n: self._stores[n].write(stored[n], leaf, x) for n, x in self._encoded.items()}
