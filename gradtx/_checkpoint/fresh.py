"""The shapes and shardings of a state that does not exist yet."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from gradtx._chain.meshes import mesh_of, plan_shardings
from gradtx._chain.plans import Opaque, for_one_replica, map_plan
from gradtx._chain.program import States
from gradtx._checkpoint.forms import joined
from gradtx._spec.arguments import PyTree
from gradtx._spec.axes import Axes
from gradtx._spec.trees import Tree
from gradtx._storage.formats import Shape
from gradtx._storage.slots import SlotPlan


class Placement(NamedTuple):
    """Where a state is to lie. By default, that is where `init` puts it."""

    lead: Shape = ()
    """The axes of `pmap` or `vmap`."""
    home: Sharding | None = None
    """The sharding of every array that has those axes."""
    mesh: Mesh | None = None
    is_mapped: bool = False
    """Whether it is laid out for `shard_map`, as a state with shards is anyway."""
    shard_over: Axes = ()


def abstract_state(
    plan_for: Callable[[int], States], tree: Tree, axes: Axes, is_sharded: bool, where: Placement
) -> PyTree:
    """`plan_for` takes the number of replicas along the last of the chain's `axes`."""
    if where.lead:
        state = _shapes(plan_for(where.lead[-1]), tree, {})
        return jax.tree.map(
            lambda x: x.update(shape=where.lead + x.shape, sharding=where.home), state
        )
    mesh = where.mesh or mesh_of(tree.values)
    has_axes = mesh and axes and set(axes) <= set(mesh.shape)
    sizes = mesh.shape if has_axes and (is_sharded or where.is_mapped) else {}
    plan = plan_for(sizes[axes[-1]]) if sizes else for_one_replica(plan_for(1))
    state = _shapes(plan, tree, sizes)
    if mesh is not None and (sizes or not is_sharded):
        shardings = plan_shardings(plan, tree, mesh, where.shard_over)
        return jax.tree.map(lambda x, sharding: x.update(sharding=sharding), state, shardings)
    homes = {NamedSharding(mesh, PartitionSpec())} if mesh else set(map(home_of, tree.values))
    homes -= {None}
    home = homes.pop() if len(homes) == 1 else None
    return jax.tree.map(lambda x: x.update(sharding=home), state)


def _shapes(plan: States, tree: Tree, sizes: Mapping[Hashable, int]) -> PyTree:
    """A plan's arrays, joined over the mapped axes that `sizes` has."""

    def shapes(entry: Opaque | SlotPlan | jax.Array) -> PyTree:
        if isinstance(entry, Opaque):
            return entry.shapes(tree)
        if not isinstance(entry, SlotPlan):
            return jax.ShapeDtypeStruct(entry.shape, entry.dtype)
        values = []
        for leaf, store in entry.stores:
            mapped = entry.per_replica + (leaf.layout.axes if store.mirrors else ())
            pieces, axis = math.prod(sizes.get(x, 1) for x in mapped), len(leaf.layout.lead)
            parts, structure = jax.tree.flatten(store.shapes)
            parts = [x.update(shape=joined(x.shape, axis, pieces)) for x in parts]
            values.append(jax.tree.unflatten(structure, parts))
        return entry.assemble(tree, values)

    return map_plan(shapes, plan)


def home_of(x: object) -> Any:
    """Where `device_put` must send an array to be like `x`. `None` if that is not committed."""
    sharding = getattr(x, "sharding", None) if getattr(x, "committed", True) else None
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        return None if sharding.mesh.empty else sharding.spec  # On the mesh that is set.
    return sharding
