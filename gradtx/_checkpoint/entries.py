"""The named entries of a state, worked out from its plan."""

import collections
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._backends.memory import on_device
from gradtx._chain.flow import Flow
from gradtx._chain.plans import Opaque
from gradtx._chain.program import Node, Program, States
from gradtx._checkpoint.forms import Form
from gradtx._checkpoint.names import spell, spell_path
from gradtx._spec import numerics
from gradtx._spec.axes import Axes
from gradtx._spec.errors import Misuse
from gradtx._spec.trees import Keys, Tree, is_array, longest_prefix, parameter_of
from gradtx._storage.formats import Plain
from gradtx._storage.layout import Layout
from gradtx._storage.slots import Slot, SlotPlan, Store


class Entry(NamedTuple):
    """A scalar, one slot of a leaf or of a stack of leaves, or an array of foreign state."""

    keys: Keys
    """Its position in the state."""
    fields: tuple[str, ...]
    """For each member, what follows the stage's name in a checkpoint."""
    form: Form
    params: tuple[int, ...] = ()
    """For each member, the position of the parameter that it belongs to. Empty if there is none."""
    start: Slot | Callable[[], jax.typing.ArrayLike] = Slot()
    """What gives its first value."""
    on_host: bool = False

    @property
    def parts(self) -> list[Keys]:
        """The positions of its arrays in the state."""
        layout, format = self.form.layout, self.form.format
        stored = format and format.shapes(layout.lead + layout.part)
        if isinstance(stored, tuple):
            return [(*self.keys, i) for i in range(len(stored))]
        return [self.keys]

    def first_value(self, member: int, params: Tree) -> jax.typing.ArrayLike:
        """A member in a fresh state, or the number that fills it."""
        if not isinstance(self.start, Slot):
            return self.start()
        if not callable(self.start.init):
            return np.asarray(self.start.init).astype(self.form.layout.dtype)
        param = params.values[self.params[member]]
        if isinstance(param, jax.ShapeDtypeStruct):
            field = self.fields[member]
            raise Misuse(f"{field!r} starts from its parameter, which cannot be abstract.")
        param = jnp.asarray(on_device(param))
        return self.start.init(jnp.array(param, numerics.wide(param.dtype)))


class StageEntries(NamedTuple):
    """A stage, and its part of the state."""

    name: str
    """What the names of its entries start with. Empty if it has none."""
    node: Node
    flow: Flow
    """The leaves that it sees."""
    keys: Keys
    """The position of its state."""
    entries: list[Entry]
    is_opaque: bool = False
    """Whether someone else's code keeps its state, so that nothing is known of its entries."""

    @property
    def positions(self) -> list[int]:
        return [at for leaf in self.flow.leaves for at in leaf.members]

    def members(self) -> dict[str, tuple[Entry, int]]:
        """By field, each entry and the member's position in it."""
        return {field: (x, i) for x in self.entries for i, field in enumerate(x.fields)}


def stages_of(
    program: Program,
    plan: States,
    flows: Mapping[Node, Flow],
    paths: list[str],
    group: str = "",
    at: Keys = (),
) -> Iterator[StageEntries]:
    """All the stages, in the order that they run. `paths` are the parameters' names."""
    seen = collections.Counter[str]()
    for node in program.walk():
        flow, own, keys = flows[node], plan.get(node.name, {}), (*at, node.name)
        if isinstance(own, Opaque):
            entries = list(_of_foreign(keys, own, flow))
        else:
            entries = [] if node.groups else list(_of_fields(keys, own, "", flow.tree, paths))
        if node.stage.stateless or (isinstance(own, Opaque) and not entries):
            yield StageEntries("", node, flow, keys, [])
            continue  # It takes no number, so that a foreign clip renames nothing.
        kind = node.stage.name
        if re.fullmatch(re.escape(kind) + r"(_[0-9]+)?", node.name):
            seen[kind] += 1
            name = group + spell(kind if seen[kind] == 1 else f"{kind}_{seen[kind]}")
        else:
            name = f"{group}{spell(node.name)}:{spell(kind)}"
        yield StageEntries(name, node, flow, keys, entries, isinstance(own, Opaque))
        for label, inner in node.groups.items():
            prefix = f"{name}/{spell(label)}/"
            yield from stages_of(
                inner, plan[node.name][label], flows, paths, prefix, (*keys, label)
            )


def _of_fields(
    at: Keys, plan: States, prefix: str, tree: Tree, paths: list[str]
) -> Iterator[Entry]:
    for key, own in plan.items():
        keys, field = (*at, key), prefix + spell(key)
        if isinstance(own, dict):
            yield from _of_fields(keys, own, f"{field}.", tree, paths)
        elif isinstance(own, SlotPlan):
            for leaf, store in own.stores:
                slot = own.slot_of(leaf)
                padding = 0 if callable(slot.init) else np.asarray(slot.init).item()
                yield Entry(
                    keys + tree.keys[leaf.members[0]],
                    tuple(f"{field}/{paths[i]}" for i in leaf.members),
                    _form_of_slot(leaf.layout, store, padding, own.per_replica),
                    leaf.members,
                    slot,
                    own.is_on_host(store),
                )
        elif own is not None:
            form = Form(Layout(own.shape, own.dtype))
            yield Entry(keys, (field,), form, start=functools.partial(np.array, own))


@functools.lru_cache(4096)
def _form_of_slot(of_leaf: Layout, store: Store, padding: float, per_replica: Axes) -> Form:
    layout = of_leaf.replace(dtype=store.format.exact_dtype)
    if not store.mirrors:
        layout = layout.replace(shape=store.shape[len(layout.lead) :], shard_axis=None, shards=1)
    format = None if isinstance(store.format, Plain) else store.format
    return Form(layout, format, padding, store.mirrors, per_replica)


def _of_foreign(at: Keys, state: Opaque, flow: Flow) -> Iterator[Entry]:
    tree = flow.tree
    shapes = Tree(state.shapes(tree))
    fresh = functools.cache(lambda: Tree(state.init(tree)).values)
    mirrored = parameter_of(shapes, tree)
    positions = {keys[::-1]: i for i, keys in enumerate(tree.keys) if keys}

    def start(position: int) -> jax.Array:
        return plain(fresh()[position])

    for i, (keys, x) in enumerate(zip(shapes.keys, map(plain, shapes.values), strict=True)):
        if is_array(x):
            owner = positions.get(longest_prefix(keys[::-1], positions) or (), mirrored[i])
            mirrors, axes = mirrored[i] is not None, flow.scope.unreduced_axes
            form = Form(Layout(x.shape, x.dtype), mirrors=mirrors, per_replica=axes)
            params = () if owner is None else (owner,)
            yield Entry(at + keys, (spell_path(keys),), form, params, functools.partial(start, i))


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
