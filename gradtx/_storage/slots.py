"""Per-parameter state: how a stage declares it, and how it is laid out, read and written."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from gradtx._backends import hints
from gradtx._backends.memory import on_device, on_host
from gradtx._spec import numerics
from gradtx._spec.arguments import PyTree
from gradtx._spec.axes import on_auto_mesh, vary
from gradtx._spec.errors import Misuse
from gradtx._spec.trees import Tree, partitioned_like, rebox, unbox
from gradtx._storage.formats import FORMATS, Encoded, Format, Plain, Shape
from gradtx._storage.layout import Layout
from gradtx._storage.leaf import Leaf, compute

_BFLOAT16 = np.dtype(jnp.bfloat16)


@dataclasses.dataclass(frozen=True)
class Slot:
    """Declares an array that a `Rule` keeps for each parameter.

    Args:
        init: The number that fills it at first, or a function from the parameter to its first
            value.
        nonnegative: It is real even for a complex parameter, and never below zero, like a second
            moment. Compression spends the sign bit on range and never rounds it to zero.
        exact: `compress_state` leaves it uncompressed.
        dtype: The dtype to store it in, whatever `compress_state` says. Rounding is stochastic.
        shape: A function from the parameter's shape to the slot's, or to `None` for no slot.
            Without it, or where it returns the parameter's shape, the slot has that shape.
    """

    init: Any = 0.0
    nonnegative: bool = False
    exact: bool = False
    dtype: DTypeLike | None = None
    shape: Callable[[Shape], Shape | None] | None = None

    def store(self, layout: Layout, storage: str | None) -> "Store | None":
        """How this slot is kept for a leaf, when the chain asks for the format `storage`."""
        of_param = layout.of_one_layer.shape
        shape = of_param if self.shape is None else self.shape(of_param)
        if shape is None:
            return None
        mirrors = shape == of_param
        dtype = numerics.real(layout.dtype) if self.nonnegative else layout.wide
        format: Format = Plain(dtype)
        if self.dtype is not None and dtype.kind != "c":
            format = Plain(jax.dtypes.canonicalize_dtype(jnp.dtype(self.dtype)))
        elif storage and mirrors and not self.exact and dtype.kind != "c":
            format = FORMATS[storage].for_slot(shape, self.nonnegative)
        own = layout.part if mirrors else layout.layers + shape
        format = format.for_rows_of(own[-1]) if own else format
        return Store(format, dtype, layout.lead + own, mirrors)


@dataclasses.dataclass(frozen=True)
class Store:
    """One slot of one leaf, as it is kept."""

    format: Format
    dtype: np.dtype
    """The dtype in which it is read."""
    shape: Shape
    mirrors: bool

    @functools.cached_property
    def shapes(self) -> Any:
        return self.format.shapes(self.shape)

    def in_bfloat16(self) -> "Store":
        """The same slot in bfloat16, unless it is complex or has a narrow format already."""
        is_wide = self.dtype.kind == "f" and not self.format.lossy
        return dataclasses.replace(self, format=Plain()) if is_wide else self

    def read(self, stored: Encoded, leaf: Leaf) -> jax.Array:
        rows = leaf.rows if self.mirrors else None
        return self.decode(jax.tree.map(lambda x: take(x, rows), stored))

    def decode(self, encoded: Encoded) -> jax.Array:
        return numerics.cast(self.format.decode(encoded), self.dtype)

    def write(self, stored: Encoded, leaf: Leaf, encoded: Encoded) -> Encoded:
        def write(old: jax.Array, new: jax.Array) -> jax.Array:
            return put(old, leaf.rows if self.mirrors else None, numerics.cast(new, old.dtype))

        return jax.tree.map(write, stored, encoded)


def take(table: jax.Array, rows: jax.Array | None) -> jax.Array:
    """The given rows of a table, with zeros for padding. `None` stands for all of them."""
    return table if rows is None else hints.gather_rows(on_device(table), rows)


def put(table: jax.Array, rows: jax.Array | None, values: jax.Array) -> jax.Array:
    """The inverse of `take`."""
    return values if rows is None else jnp.asarray(table).at[rows].set(values, mode="drop")


class SlotPlan(NamedTuple):
    """One slot of all leaves. In the state it is a tree with the parameters' structure."""

    slot: Slot
    stores: list[tuple[Leaf, Store]]
    per_replica: tuple[Hashable, ...]
    """The mapped axes over which its values differ, because gradients are averaged later."""
    on_host: bool = False
    """Whether its arrays are kept in host memory, except for scalars."""
    by_leaf: Callable[[Leaf], Slot] | None = None
    """Stands in for `slot`, where that differs from leaf to leaf."""

    def slot_of(self, leaf: Leaf) -> Slot:
        slot = self.by_leaf(leaf) if self.by_leaf else self.slot
        if leaf.layout.layered and callable(slot.init):
            return dataclasses.replace(slot, init=jax.vmap(slot.init))
        return slot

    def is_on_host(self, store: Store) -> bool:
        # `jit` would reuse a donated scalar on the host for the loss, which is on the device.
        return self.on_host and store.shape != ()

    def first_value(self, tree: Tree, leaf: Leaf, store: Store) -> Encoded:
        stored = self._encoded_init(tree, leaf, store)
        return jax.tree.map(on_host, stored) if self.is_on_host(store) else stored

    def _encoded_init(self, tree: Tree, leaf: Leaf, store: Store) -> Encoded:
        layout, init = leaf.layout, self.slot_of(leaf).init
        axes = (layout.axes if store.mirrors else layout.user_axes) + self.per_replica
        params = [tree.values[i] for i in leaf.members]
        # Encoding a large constant takes XLA minutes. So a function's result is hidden from it,
        # and of a number only one element is encoded.
        if callable(init):
            values = [init(jnp.array(param, layout.wide)) for param in params]
            value = (layout if store.mirrors else layout.replace(shard_axis=None)).arrange(values)
            return store.format.encode(
                vary(hints.opaque(value) if store.format.lossy else value, axes)
            )
        stored = jax.tree.map(
            lambda element, like: jnp.full(like.shape, element.ravel()[0], like.dtype),
            store.format.encode(jnp.full((1, 1), init, store.dtype)),
            store.shapes,
        )
        if store.mirrors and layout.shard_axis is None and on_auto_mesh(params[0]):
            like = store.format.encode(layout.arrange(params).real)
            stored = jax.tree.map(hints.sharded_like, like, stored)
        return jax.tree.map(lambda x: vary(x, axes), stored)

    def assemble(self, tree: Tree, values: Sequence[Any]) -> PyTree:
        """The slot's tree, from one stored value for each of `stores`."""
        nodes: list[Any] = [None] * len(tree.nodes)
        for (leaf, store), value in zip(self.stores, values, strict=True):
            at = leaf.members[0]
            # Flax applies a box's sharding to all that is in it, so other shapes go without one.
            is_like_param = store.shape == leaf.layout.shape
            nodes[at] = _boxed(tree.nodes[at], value, store) if is_like_param else value
        return tree.join(nodes)


def _boxed(param: Any, value: Any, store: Store) -> Any:
    if not isinstance(store.shapes, tuple):
        return rebox(param, value)
    rank, length = len(store.shape), store.shape[-1]
    # A last axis that is shorter than the parameter's may not divide among the devices. Half of a
    # multiple of 128 does, unless they are a multiple of 128 too.
    dividing = (length, length // 2) if length % 128 == 0 else (length,)
    return tuple(
        partitioned_like(param, x, axes=rank if like.shape[-1] in dividing else rank - 1)
        for x, like in zip(value, store.shapes, strict=True)
    )


class Pending(NamedTuple):
    """State that cannot be worked out until the leaves' deferred work is done."""

    close: Callable[[], PyTree]


class SlotTree:
    """A slot's tree from the state, which is written leaf by leaf as deferred work is done.

    A stage returns it as its state for the slot. `materialize` later turns it into arrays again.
    """

    def __init__(self, name: str, state: dict[str, Any], tree: Tree) -> None:
        if name not in state:
            raise Misuse(f"the state has no slot {name!r}. Is it another optimizer's?")
        self.name, self._tree = name, tree
        self.nodes = tree.split(state[name], f"the state's slot {name!r}")
        self._writers: dict[int, Leaf] = {}

    def has(self, leaf: Leaf) -> bool:
        return unbox(self.nodes[leaf.members[0]]) is not None

    def is_bfloat16(self, leaf: Leaf) -> bool:
        """Whether the leaf's slot was given as one such array."""
        return getattr(unbox(self.nodes[leaf.members[0]]), "dtype", None) == _BFLOAT16

    def get(self, leaf: Leaf, store: Store) -> Any:
        """The leaf's arrays, which are checked against `store`."""
        self._receive(leaf.members[0])
        stored = unbox(self.nodes[leaf.members[0]])
        if isinstance(stored, tuple | list):
            stored = tuple(map(unbox, stored))
        if _shapes_of(stored) != _shapes_of(store.shapes):
            path = self._tree.paths[leaf.members[0]]
            hint = " Pass `params`, too." if leaf.param is None else ""
            raise Misuse(
                f"the slot {self.name!r} of {path!r} should have shape "
                f"{_shapes_of(store.shapes)} for this gradient, but the state holds "
                f"{'nothing' if stored is None else _shapes_of(stored)}. Does the state come from "
                f"this optimizer's `init` on these parameters?{hint}"
            )
        if not isinstance(stored, tuple) and _is_integer(stored) != _is_integer(store.shapes):
            raise Misuse(
                f"the slot {self.name!r} of {self._tree.paths[leaf.members[0]]!r} should be "
                f"{store.shapes.dtype}, but the state holds {stored.dtype}. Restore it into the "
                "chain that stored it, and convert it with `migrate_state`."
            )
        return stored

    def set(self, at: int, stored: Encoded) -> None:
        node = self.nodes[at]
        is_several = isinstance(node, tuple | list)
        self.nodes[at] = tuple(map(rebox, node, stored)) if is_several else rebox(node, stored)

    def written_by(self, leaf: Leaf) -> None:
        """Notes that the operation which was just deferred on `leaf` may write this slot."""
        self._writers[leaf.members[0]] = leaf

    def unfinished(self) -> list[Leaf]:
        """The leaves whose work is still to be done, because no one has needed their values."""
        return [leaf for leaf in self._writers.values() if leaf.work and leaf.work.written is None]

    def close(self) -> PyTree:
        compute(self.unfinished())
        for at in list(self._writers):
            self._receive(at)
        return self._tree.join(self.nodes)

    def _receive(self, at: int) -> None:
        if at in self._writers and self.name in (written := self._writers.pop(at).written()):
            self.set(at, written[self.name])


def _is_integer(x: jax.Array | jax.ShapeDtypeStruct) -> bool:
    return x.dtype.kind in "iu"


def _shapes_of(stored: Any) -> Any:
    if isinstance(stored, tuple):
        return [getattr(x, "shape", None) for x in stored]
    return getattr(stored, "shape", None)


def materialize(state: Any) -> Any:
    """A state in which every `SlotTree` and `Pending` has become a tree of arrays."""
    if isinstance(state, SlotTree | Pending):
        return state.close()
    if type(state) is not dict:
        return state
    # Later stages come first, since their functions include the work of the earlier ones.
    done = {name: materialize(state[name]) for name in reversed(state)}
    return {name: done[name] for name in state}
