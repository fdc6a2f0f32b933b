"""The shapes and shardings of a state that does not exist yet."""

import math
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from gradtx._chain.meshes import mesh_of, plan_shardings
from gradtx._chain.plans import Opaque, map_plan
from gradtx._checkpoint.index import StateIndex
from gradtx._spec.arguments import PyTree
from gradtx._storage.slots import SlotPlan


def blank_state(
    index: StateIndex, mesh: Any = None, mapped: bool = False, shard_over: Any = None
) -> PyTree:
    """What `init` gives. For shards, or with `mapped`, what `state_shardings` gives `shard_map`."""
    tree, mesh = index.tree, mesh or mesh_of(index.tree.values)
    axes = index.program.replica_axes
    has_axes = mesh and axes and set(axes) <= set(mesh.shape)
    sizes = mesh.shape if has_axes and (index.is_sharded or mapped) else {}
    plan = index.over(sizes[axes[-1]]).plan if sizes else index.plan
    if axes and not sizes:
        plan = index.program.plan(index.flow.replace(unreduced_axes=()))
    state = shapes_of(plan, index, sizes)
    if mesh is not None and (sizes or not index.is_sharded):
        shardings = plan_shardings(plan, tree, mesh, shard_over)
        return jax.tree.map(lambda x, sharding: x.update(sharding=sharding), state, shardings)
    homes = {home_of(x) for x in tree.values} - {None}
    home = (
        NamedSharding(mesh, PartitionSpec()) if mesh else homes.pop() if len(homes) == 1 else None
    )
    return jax.tree.map(lambda x: x.update(sharding=home), state)


def shapes_of(plan: Any, index: StateIndex, sizes: dict[Any, int]) -> PyTree:
    """A plan's arrays, joined over the mapped axes that `sizes` has."""

    def shapes(entry: Any) -> Any:
        if isinstance(entry, Opaque):
            return entry.shapes(index.tree)
        if not isinstance(entry, SlotPlan):
            return jax.ShapeDtypeStruct(entry.shape, entry.dtype)
        values = []
        for leaf, store in entry.stores:
            mapped = entry.per_replica + (leaf.layout.axes if store.mirrors else ())
            pieces, axis = math.prod(sizes.get(x, 1) for x in mapped), len(leaf.layout.lead)
            parts, structure = jax.tree.flatten(store.shapes)
            parts = [x.update(shape=joined(x.shape, axis, pieces)) for x in parts]
            values.append(jax.tree.unflatten(structure, parts))
        return entry.assemble(index.tree, values)

    return map_plan(shapes, plan)


def joined(shape: tuple[int, ...], axis: int, pieces: int) -> tuple[int, ...]:
    return tuple(n * pieces if i == axis else n for i, n in enumerate(shape))


def home_of(x: Any) -> Any:
    """Where `device_put` must send an array to be like `x`. `None` if that is not committed."""
    sharding = getattr(x, "sharding", None) if getattr(x, "committed", True) else None
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        return None if sharding.mesh.empty else sharding.spec  # On the mesh that is set.
    return sharding
