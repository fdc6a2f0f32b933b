"""The shardings of a state, for `jit` and `shard_map`."""

from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from gradtx._chain.chain import as_transform
from gradtx._chain.meshes import axes_of, mesh_of, plan_shardings
from gradtx._chain.plans import PlanEntry, blank_flow, map_plan
from gradtx._chain.transform import Transform
from gradtx._spec.arguments import PyTree
from gradtx._spec.errors import Misuse, blaming, quoted
from gradtx._spec.trees import Tree, is_array


def state_shardings(tx: Transform, params: PyTree, shard_over: Any = None) -> PyTree:
    """A `NamedSharding` for each array of `tx.init(params)`: its parameter's, where that fits.

    Pass it as `out_shardings` to the `jit` of `init` and of the step. For a chain with
    `data_parallel`, its `spec`s are the state's `in_specs` and `out_specs` for `shard_map`.

    Args:
        params: Arrays or `jax.ShapeDtypeStruct`s on a mesh.
        shard_over: A mesh axis, or a tuple of them, over which to split the state as well. That is
            ZeRO-1 under `jit`. Each slot is split along its first dimension that divides evenly.
    """
    tx = as_transform(tx, "state_shardings")
    program, tree = tx._program, Tree(params)
    mesh = mesh_of(tree.values) or jax.sharding.get_abstract_mesh()
    with blaming("state_shardings"):
        if mesh.empty:
            raise Misuse("no parameter has a `NamedSharding`, and no mesh is set.")
        extra = axes_of(shard_over or None)
        if unknown := [x for x in (*extra, *program.replica_axes) if x not in mesh.axis_names]:
            raise Misuse(f"the mesh has no axis {quoted(unknown)}, only {quoted(mesh.shape)}.")
        # Only the last data_parallel can shard the state.
        replicas = mesh.shape[program.replica_axes[-1]] if program.replica_axes else None
        plan = program.plan(blank_flow(program, tree, replicas))
        shardings = plan_shardings(plan, tree, mesh, extra)
        if tx._shows_stages:
            return shardings
        # Showing a state may compute with its scalars, so they go in as they are.
        shown = tx._as_shown(map_plan(_unless_scalar, plan, shardings), params)
    replicated = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(lambda x: replicated if is_array(x) else x, shown)


def _unless_scalar(entry: PlanEntry, sharding: Any) -> Any:
    return entry if is_array(entry) else sharding
