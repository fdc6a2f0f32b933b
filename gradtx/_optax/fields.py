"""One of Optax's named tuples as the state of one stage, and back."""

from typing import Any

import jax
import jax.numpy as jnp

from gradtx._chain.plans import layout_of
from gradtx._chain.stage import Stage
from gradtx._chain.statistics import statistics_in
from gradtx._inspect.optax_table import TABLE, Fields, kind_of, own_fields
from gradtx._spec import numerics
from gradtx._spec.arguments import PyTree
from gradtx._spec.errors import Misuse
from gradtx._spec.trees import Tree, dtype_of, is_array, is_hole, rebox, unbox
from gradtx._storage.slots import Slot


def read_fields(state: Any, stage: Stage, for_steps: bool = False) -> Fields:
    """The entries of the stage's state that Optax keeps too."""
    row, slots = TABLE.get(kind_of(state)), _slots(stage)
    if row is None or stage.name not in row.stages:
        raise Misuse(f"a {type(state).__name__} is not the state of {stage.name}.")
    row = row.for_steps() if for_steps else row
    fields = {
        name: _without_holes(x) if row.entry_of(name) in slots else jax.tree.map(_wide, x)
        for name, x in own_fields(state).items()
    }
    entries = row.entries(fields, stage)
    for name in (name for name, slot in slots.items() if slot.nonnegative):
        entries[name] = jax.tree.map(_real_part, entries[name])
    return entries


def write_fields(
    old: Any, stage: Stage, entries: Fields, params: PyTree, for_steps: bool = False
) -> Any:
    """`old` with the values of `entries`. What the stage does not keep stays as it is."""
    row, slots, before = TABLE[kind_of(old)], _slots(stage), own_fields(old)
    row = row.for_steps() if for_steps else row

    def write_slot(was: PyTree, new: PyTree) -> PyTree:
        tree = Tree(was)
        nodes = tree.split(new, "the new slot")
        is_first = any(isinstance(x, jax.ShapeDtypeStruct) for x in tree.values)
        trained = _trained(params) if is_first else set()
        for i, (keys, x) in enumerate(zip(tree.keys, tree.values, strict=True)):
            value = unbox(nodes[i])
            if is_array(value):
                # Optax boxes every slot. The engine leaves out a box whose sharding would not fit.
                box = tree.nodes[i] if value.shape == getattr(x, "shape", None) else nodes[i]
                nodes[i] = rebox(box, _like(x, value))
            elif value is None and (keys not in trained or is_hole(x) or row.is_filler(x)):
                nodes[i] = tree.nodes[i]
        return tree.join(nodes)

    changes = {
        name: (write_slot if row.entry_of(name) in slots else _like)(before[name], new)
        for name, new in row.fields(entries, before, stage).items()
    }
    return old._replace(**changes)


def _slots(stage: Any) -> dict[str, Slot]:
    return stage.slots() if hasattr(stage, "slots") else {}


def _trained(params: PyTree) -> set[tuple[Any, ...]]:
    tree = Tree(params)
    arrays = {at for at, x in enumerate(tree.values) if layout_of(x, ())}
    return {tree.keys[at] for at in arrays - statistics_in(tree)}


def _without_holes(slot: PyTree) -> PyTree:
    """Optax marks a masked leaf with an empty tuple, where we have `None`."""
    return jax.tree.map(lambda x: None if is_hole(x) else x, slot, is_leaf=is_hole)


def _wide(x: object) -> jax.Array:
    dtype = dtype_of(x)
    return numerics.cast(x, jnp.result_type(x) if dtype is None else numerics.wide(dtype))


def _real_part(x: Any) -> Any:
    """Optax keeps the second moment of a complex parameter as a complex array."""
    return x.real if jnp.iscomplexobj(x) else x


def _like(old: Any, new: Any) -> Any:
    """`new` in the dtype of `old`. A first state may have more precision than Optax gives it."""
    old, new = unbox(old), unbox(new)
    if not (is_array(old) and is_array(new)) or old.dtype == new.dtype:
        return new
    is_first = isinstance(old, jax.ShapeDtypeStruct)
    if is_first and numerics.is_real(old) and numerics.is_real(new):
        return new
    return new.astype(old.dtype)
