"""Where each named entry of a checkpoint lies in a state, and how it is arranged there."""

import collections
import functools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._chain.flow import Flow
from gradtx._chain.foreign import GradientTransformation
from gradtx._chain.plans import Opaque, blank_flow
from gradtx._chain.program import Node, Program, States
from gradtx._chain.transform import Transform
from gradtx._checkpoint.names import spell, spell_path
from gradtx._spec import numerics
from gradtx._spec.errors import Misuse, listing
from gradtx._spec.trees import Tree, is_array, longest_prefix, parameter_of
from gradtx._storage.formats import Format, Plain
from gradtx._storage.layout import Layout, namespace_of
from gradtx._storage.slots import Slot, SlotPlan, Store

Keys = tuple[Any, ...]

_encode = jax.jit(lambda format, x: jax.tree.leaves(format.encode(x)), static_argnums=0)


@functools.partial(jax.jit, static_argnums=0)
def _decode(format: Format, parts: tuple[Any, ...]) -> jax.Array:
    return format.decode(parts if len(parts) > 1 else parts[0]).astype(format.exact_dtype)


class StateEntry(NamedTuple):
    """One stored value: a scalar, one slot of a leaf or a stack, or an array of foreign state."""

    stage: str
    """What the names of all its stage's entries start with."""
    keys: Keys
    """Its position in the state."""
    names: tuple[str, ...]
    """Its entries in a checkpoint; several for a stack."""
    layout: Layout
    """`layout.shape` is the shape of each entry."""
    start: Callable[["StateEntry", int], Any]
    """What `first` calls. Sites share it, since a closure each keeps the garbage collector busy."""
    members: tuple[int, ...] = (0,)
    """For each entry, its position among the parameters, or in the foreign state."""
    is_scalar: bool = False
    unreduced_axes: tuple[Hashable, ...] = ()
    """The mapped axes over which its value differs."""
    format: Format | None = None
    """How it is encoded, unless it is stored as it is."""
    padding: Any = 0
    on_host: bool = False
    slot: Slot | None = None
    params: tuple[int, ...] = ()
    """For each entry, the position of the parameter that it belongs to. Empty if there is none."""
    mirrors: bool = False
    """Whether each of its elements belongs to one of the parameter's."""

    @property
    def parts(self) -> dict[Keys, tuple[int, ...]]:
        """The positions of its arrays in the state, and their shapes on one replica."""
        shape = self.layout.lead + self.layout.part
        stored: Any = self.format.shapes(shape) if self.format else None
        if isinstance(stored, tuple):
            return {(*self.keys, i): x.shape for i, x in enumerate(stored)}
        return {self.keys: stored.shape if self.format else shape}

    def first(self, i: int) -> Any:
        """The value of its `i`-th entry in a fresh state."""
        return self.start(self, self.members[i])

    def unpack(self, parts: Sequence[Any]) -> Any:
        """From its arrays, with the replicas on axis 0, to `[whole copy, entry, *shape]`.

        Like `pack`, it takes JAX and NumPy arrays alike.
        """
        layout, xp = self.layout, namespace_of(parts[0])
        values = xp.asarray(_decode(self.format, tuple(parts))) if self.format else parts[0]
        if layout.shard_axis is not None:
            sets = values.reshape(-1, layout.shards, *values.shape[1:])
            wholes = [layout.from_shards(shards) for shards in sets]
            values = wholes[0][None] if len(wholes) == 1 else xp.stack(wholes)
        return values.reshape(len(values), len(self.names), *layout.shape)

    def pack(self, values: Any) -> list[Any]:
        """The inverse of `unpack`."""
        layout, xp = self.layout, namespace_of(values)
        values = values.reshape(len(values), *layout.lead, *layout.shape)
        if layout.shard_axis is not None:
            real = layout.to_shards(xp.ones(layout.lead + layout.shape, bool))
            padding = np.asarray(self.padding).astype(values.dtype)
            values = xp.concatenate([xp.where(real, layout.to_shards(x), padding) for x in values])
        return list(map(xp.asarray, _encode(self.format, values))) if self.format else [values]


class StateIndex:
    """The plan of an optimizer's state for some number of replicas, and the sites in it."""

    def __init__(
        self, tx: Transform, tree: Tree, replicas: int = 1, by_stage: bool = False
    ) -> None:
        """With `by_stage`, the sites are those of the engine's state, whatever `tx` shows."""
        self.by_stage = by_stage or tx._shows_stages
        if not self.by_stage:
            tx = GradientTransformation(tx.init, tx.update)
        self.tx, self.tree, self.program = tx, tree, tx._program
        self.scopes: dict[str, Keys] = {"": ()}
        """What the names in the chain and in each of its groups start with, and their labels."""
        self.stages: dict[str, Node] = {}
        self.places: list[tuple[str, Node, list[int]]] = []
        """Every stage in order: its name if it has state, and the positions of its parameters."""
        # Groups may share one transform, whose stages are then visited once for each.
        self._flows: dict[int, list[Flow]] = collections.defaultdict(list)
        self.flow = blank_flow(self.program, tree, replicas)
        self.plan: Any = self.program.plan(self.flow, self._note)
        if not self.by_stage:  # It has no dict round its state.
            self.plan = Opaque(lambda tree: tx.init(tree.source))
            self.stages = {"foreign": self.program.nodes[0]}
            self.places = [("foreign", self.program.nodes[0], _members(self.flow))]
            self.sites = list(self._of_foreign("foreign", (), self.plan, ()))
        else:
            self.sites = list(self._of_program(self.program, self.plan, "", ()))
        uses = collections.Counter(name for site in self.sites for name in site.names)
        if repeated := [name for name, n in uses.items() if n > 1]:
            raise Misuse(f"several leaves have the path in {listing(repeated)}.")

    @property
    def is_sharded(self) -> bool:
        return any(site.layout.shard_axis is not None for site in self.sites)

    def over(self, replicas: int) -> "StateIndex":
        return StateIndex(self.tx, self.tree, replicas, self.by_stage)

    def _note(self, node: Node, flow: Flow) -> None:
        self._flows[id(node)].append(flow)

    @functools.cached_property
    def paths(self) -> list[str]:
        return [spell_path(keys) for keys in self.tree.keys]

    @functools.cached_property
    def trained(self) -> frozenset[str]:
        """The paths of all the leaves that enter the chain."""
        return frozenset(self.paths[i] for i in _members(self.flow))

    def _of_program(
        self, program: Program, plan: States, scope: str, at: Keys
    ) -> Iterator[StateEntry]:
        seen = collections.Counter[str]()
        for node in program.walk():
            flow = self._flows[id(node)].pop(0)
            kind, own, keys = node.stage.name, plan.get(node.name, {}), (*at, node.name)
            is_empty = isinstance(own, Opaque) and not jax.tree.leaves(own.shapes(self.tree))
            if node.stage.stateless or is_empty:
                self.places.append(("", node, _members(flow)))
                continue  # It takes no number, so that a foreign clip renames nothing.
            if re.fullmatch(re.escape(kind) + r"(_[0-9]+)?", node.name):
                seen[kind] += 1
                stage = scope + spell(kind if seen[kind] == 1 else f"{kind}_{seen[kind]}")
            else:
                stage = f"{scope}{spell(node.name)}:{spell(kind)}"
            self.stages[stage] = node
            self.places.append((stage, node, _members(flow)))
            if groups := node.stage.groups():
                for label, inner in groups.items():
                    group = f"{stage}/{spell(label)}/"
                    self.scopes[group] = (*self.scopes[scope], label)
                    yield from self._of_program(inner, own[label], group, (*keys, label))
            elif isinstance(own, Opaque):
                yield from self._of_foreign(stage, keys, own, flow.unreduced_axes)
            else:
                yield from self._of_fields(stage, keys, own, f"{stage}/")

    def _of_fields(self, stage: str, at: Keys, plan: States, prefix: str) -> Iterator[StateEntry]:
        for field, entry in plan.items():
            keys, name = (*at, field), prefix + spell(field)
            if isinstance(entry, dict):
                yield from self._of_fields(stage, keys, entry, f"{name}.")
            elif isinstance(entry, SlotPlan):
                yield from self._of_slot(stage, keys, name, entry)
            elif entry is not None:
                layout, start = Layout(entry.shape, entry.dtype), functools.partial(_same, entry)
                yield StateEntry(stage, keys, (name,), layout, start, is_scalar=not entry.shape)

    def _of_slot(self, stage: str, at: Keys, name: str, entry: SlotPlan) -> Iterator[StateEntry]:
        layout_of = functools.cache(_slot_layout)
        for leaf, store in entry.stores:
            slot = entry.slot_of(leaf)
            start = functools.partial(_slot_start, slot, self.tree)
            yield StateEntry(
                stage,
                at + self.tree.keys[leaf.members[0]],
                tuple(f"{name}/{self.paths[i]}" for i in leaf.members),
                layout_of(leaf.layout, store),
                start,
                leaf.members,
                unreduced_axes=entry.per_replica,
                format=None if isinstance(store.format, Plain) else store.format,
                padding=0 if callable(slot.init) else slot.init,
                on_host=entry.is_on_host(store),
                slot=slot,
                params=leaf.members,
                mirrors=store.mirrors,
            )

    def _of_foreign(
        self, stage: str, at: Keys, entry: Opaque, unreduced_axes: Any
    ) -> Iterator[StateEntry]:
        shapes = Tree(entry.shapes(self.tree))
        fresh = functools.cache(lambda: Tree(entry.init(self.tree)).values)

        def start(site: StateEntry, position: int) -> Any:
            return plain(fresh()[position])

        mirrored = parameter_of(shapes, self.tree)
        positions: dict[Any, int | None] = {
            keys[::-1]: i for i, keys in enumerate(self.tree.keys) if keys
        }
        for i, (keys, x) in enumerate(zip(shapes.keys, shapes.values, strict=True)):
            if is_array(x):
                x, names = plain(x), (f"{stage}/{spell_path(keys)}",)
                layout = Layout(x.shape, x.dtype)
                owner = positions.get(longest_prefix(keys[::-1], positions), mirrored[i])
                yield StateEntry(
                    stage,
                    at + keys,
                    names,
                    layout,
                    start,
                    (i,),
                    unreduced_axes=unreduced_axes,
                    params=() if owner is None else (owner,),
                    mirrors=mirrored[i] is not None,
                )


def only_reports(stage: Any) -> bool:
    """Whether nothing reads a stage's slots back, so that they may come and go."""
    return bool(getattr(stage, "_only_reports", False))


def is_key(x: Any) -> bool:
    return is_array(x) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def plain(x: Any) -> Any:
    """A typed key as its data, and a Python number as an array. Other arrays as they are."""
    if is_key(x):
        is_abstract = isinstance(x, jax.ShapeDtypeStruct)
        return jax.eval_shape(jax.random.key_data, x) if is_abstract else jax.random.key_data(x)
    return (
        np.asarray(x, jnp.result_type(x))
        if isinstance(x, int | float | complex) and not is_array(x)
        else x
    )


def _members(flow: Flow) -> list[int]:
    return [i for leaf in flow.leaves for i in leaf.members]


def _slot_layout(of_leaf: Layout, store: Store) -> Layout:
    layout = of_leaf.replace(dtype=store.format.exact_dtype)
    if store.mirrors:
        return layout
    return layout.replace(shape=store.shape[len(layout.lead) :], shard_axis=None)


def _slot_start(slot: Slot, tree: Tree, site: StateEntry, position: int) -> np.ndarray:
    value, param = slot.init, tree.values[position]
    if callable(value):
        if isinstance(param, jax.ShapeDtypeStruct):
            raise Misuse(f"{site.names[0]!r} starts from its parameter, which cannot be abstract.")
        value = value(jnp.array(param, numerics.wide(jnp.result_type(param))))
    return np.broadcast_to(np.asarray(value).astype(site.layout.dtype), site.layout.shape)


def _same(value: Any, site: StateEntry, position: int) -> Any:
    return value
