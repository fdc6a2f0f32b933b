"""Per-parameter state: how a stage declares it, and how it is laid out, read and written."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx._core import numerics
from gradtx._core.arguments import PyTree
from gradtx._core.codecs import BLOCK, Blocks, Codec, Plain
from gradtx._core.errors import Misuse
from gradtx._core.flow import Flow, Leaf
from gradtx._core.layout import Layout, on_auto_mesh, sharded_like, vary
from gradtx._core.rows import put, take
from gradtx._core.trees import Tree, partitioned_like, rebox, unbox

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Slot:
    """Declares an array that a `Rule` keeps for each parameter.

    Args:
        init: The number that fills it at first, or a function from the parameter to its first
            value.
        nonnegative: It is real even for a complex parameter, and never below zero, like a second
            moment. Compression spends the sign bit on range and never rounds it to zero.
        exact: `compress_state` leaves it wide.
        dtype: The dtype to store it in, whatever `compress_state` says. Rounding is stochastic.
        shape: A function from the parameter's shape to the slot's, or to `None` for no slot.
            Without it, or where it returns the parameter's shape, the slot mirrors the parameter.
    """

    init: Any = 0.0
    nonnegative: bool = False
    exact: bool = False
    dtype: Any = None
    shape: Callable[[Shape], Shape | None] | None = None

    def store(self, layout: Layout, storage: str | None) -> "Store | None":
        """How this slot is kept for a leaf, under the flow's storage format."""
        shape = layout.shape if self.shape is None else self.shape(layout.shape)
        if shape is None:
            return None
        mirrors = shape == layout.shape
        dtype = numerics.real(layout.dtype) if self.nonnegative else layout.wide
        codec: Codec = Plain(dtype)
        if self.dtype is not None and dtype.kind != "c":
            codec = Plain(jax.dtypes.canonicalize_dtype(jnp.dtype(self.dtype)))
        elif storage and mirrors and not self.exact and dtype.kind != "c":
            # A block must lie within a row, so that rows can be read and written on their own.
            blocked = storage == "int8" and len(shape) >= 2 and shape[-1] >= BLOCK // 8
            codec = Blocks(not self.nonnegative) if blocked else Plain(jnp.dtype("bfloat16"))
        return Store(codec, dtype, layout.lead + (layout.part if mirrors else shape), mirrors)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Store:
    """One slot of one leaf, as it is kept."""

    codec: Codec
    dtype: np.dtype
    """The dtype in which it is read."""
    shape: Shape
    mirrors: bool

    def read(self, stored: Any, leaf: Leaf) -> jax.Array:
        return self.decode(jax.tree.map(lambda x: take(x, leaf.rows), stored))

    def decode(self, encoded: Any) -> jax.Array:
        return numerics.cast(self.codec.decode(encoded), self.dtype)

    def write(self, stored: Any, leaf: Leaf, encoded: Any) -> Any:
        def write(old: jax.Array, new: jax.Array) -> jax.Array:
            return put(old, leaf.rows, numerics.cast(new, old.dtype))

        return jax.tree.map(write, stored, encoded)


class SlotPlan(NamedTuple):
    """One slot of all leaves. In the state it is a tree that mirrors the parameters."""

    slot: Slot
    stores: list[tuple[Leaf, Store]]
    per_replica: tuple[Hashable, ...]
    """The mapped axes over which its values differ, because gradients are averaged later."""

    @staticmethod
    def of(slot: Slot, flow: Flow) -> "SlotPlan":
        stores = [(leaf, slot.store(leaf.layout, flow.storage)) for leaf in flow.leaves]
        return SlotPlan(slot, [(leaf, store) for leaf, store in stores if store], flow.pending)

    def first_value(self, tree: Tree, leaf: Leaf, store: Store) -> Any:
        layout, init, axes = leaf.layout, self.slot.init, leaf.layout.axes + self.per_replica
        params = [tree.values[i] for i in leaf.members]
        if callable(init):
            values = [init(jnp.array(param, layout.wide)) for param in params]
            value = (layout if store.mirrors else layout.replace(shard_axis=None)).arrange(values)
            if isinstance(store.codec, Blocks):  # XLA takes minutes to encode a large constant.
                value = lax.optimization_barrier(value)
            return store.codec.encode(vary(value, axes))

        # For the same reason only one element is encoded.
        stored = jax.tree.map(
            lambda element, like: jnp.full(like.shape, element.reshape(()), like.dtype),
            store.codec.encode(jnp.full((1, 1), init, store.dtype)),
            store.codec.shapes(store.shape),
        )
        if store.mirrors and layout.shard_axis is None and on_auto_mesh(params[0]):
            like = store.codec.encode(layout.arrange(params).real)
            stored = jax.tree.map(sharded_like, like, stored)
        return jax.tree.map(lambda x: vary(x, axes), stored)

    def assemble(self, tree: Tree, values: Sequence[Any]) -> PyTree:
        """The slot's tree, from one stored value for each of `stores`."""
        nodes: list[Any] = [None] * len(tree.nodes)
        for (leaf, store), value in zip(self.stores, values, strict=True):
            at = leaf.members[0]
            # Flax applies a box's sharding to all that is in it, so other shapes go without one.
            if store.shape != leaf.layout.shape:
                nodes[at] = value
            elif isinstance(store.codec, Plain):
                nodes[at] = rebox(tree.nodes[at], value)
            else:  # A row may have fewer exponents than there are devices.
                codes = partitioned_like(tree.nodes[at], value[0], len(store.shape))
                nodes[at] = codes, partitioned_like(tree.nodes[at], value[1], len(store.shape) - 1)
        return tree.join(nodes)


class SlotTree:
    """A slot's tree from the state, opened for reading and writing leaf by leaf."""

    def __init__(self, name: str, state: dict[str, Any], flow: Flow) -> None:
        if name not in state:
            raise Misuse(f"the state has no slot {name!r}. Is it another optimizer's?")
        self.name, self.flow = name, flow
        self.nodes = flow.tree.split(state[name], f"the state's slot {name!r}")

    def has(self, leaf: Leaf) -> bool:
        return unbox(self.nodes[leaf.members[0]]) is not None

    def get(self, leaf: Leaf, store: Store) -> Any:
        stored = unbox(self.nodes[leaf.members[0]])
        blocked = isinstance(stored, tuple | list)
        stored = tuple(map(unbox, stored)) if blocked else stored
        found = getattr(stored[0] if blocked else stored, "shape", None)
        if found != store.shape or blocked != isinstance(store.codec, Blocks):
            path = self.flow.path(leaf)
            raise Misuse(
                f"the slot {self.name!r} of {path!r} should have shape {store.shape} for this "
                f"gradient, but the state holds {'nothing' if found is None else found}"
                f"{' in 8-bit blocks' * blocked}. Does the state come from this optimizer's "
                f"`init` on these parameters?{' Pass `params`, too.' * (not self.flow.has_params)}"
            )
        return stored

    def set(self, leaf: Leaf, stored: Any) -> None:
        at = leaf.members[0]
        node = self.nodes[at]
        is_pair = isinstance(node, tuple | list)
        self.nodes[at] = tuple(map(rebox, node, stored)) if is_pair else rebox(node, stored)

    def close(self) -> PyTree:
        return self.flow.tree.join(self.nodes)
