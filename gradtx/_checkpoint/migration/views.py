"""The old state and the new one, as the engine has them, and where the new one is to lie."""

from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from gradtx._chain.meshes import axes_of, mesh_of, named_sharding
from gradtx._checkpoint import shown
from gradtx._checkpoint.blank import blank_state, home_of, shapes_of
from gradtx._checkpoint.index import StateIndex
from gradtx._checkpoint.view import StateView
from gradtx._spec.arguments import PyTree
from gradtx._spec.errors import Misuse


def view_of(tx: Any, state: PyTree, params: PyTree, what: str) -> StateView:
    _refuse_local_shards(shown.index_of(tx, params), state)
    return shown.view_of(tx, state, params, what)


def view_after(old: StateView, tx: Any, params: PyTree, like: PyTree) -> StateView:
    """The new state, abstract. Unless `like` says otherwise, it is spread as the old one is."""
    if like is not None:
        return view_of(tx, like, params, "`like`")
    index = shown.index_of(tx, params)
    return shown.blank_view(index, (_with_replica_axes if old.lead else _on_mesh)(index, old))


def _refuse_local_shards(index: StateIndex, state: PyTree) -> None:
    # Only a replica axis leaves a state without any scalar.
    arrays = [x for x in jax.tree.leaves(state) if isinstance(x, jax.Array)]
    is_local = bool(arrays) and all(x.ndim and x.is_fully_addressable for x in arrays)
    if index.is_sharded and is_local and jax.process_count() > 1:
        raise Misuse(
            "under `pmap`, each process sees only its own shards of `shard_state=True`. Use "
            "`shard_map` and `state_shardings`, whose arrays span the processes."
        )


def _with_replica_axes(index: StateIndex, old: StateView) -> PyTree:
    _refuse_local_shards(index, old.arrays)
    home = home_of(next(iter(old.arrays.values())))
    if isinstance(home, NamedSharding):
        home = NamedSharding(home.mesh, PartitionSpec(*tuple(home.spec)[: len(old.lead)]))
    shapes = shapes_of(index.over(old.lead[-1]).plan, index, {})
    return jax.tree.map(lambda x: x.update(shape=old.lead + x.shape, sharding=home), shapes)


def _on_mesh(index: StateIndex, old: StateView) -> PyTree:
    was, mesh = mesh_of(old.arrays.values()), mesh_of(index.tree.values)
    if index.program.replica_axes:
        # `shard_map` takes parameters that are on no mesh. And a state may be one replica's copy.
        alone = any(x.unreduced_axes and x.slot and old.copies(x) == 1 for x in old.index.sites)
        return blank_state(index, mesh or was, mapped=not alone)
    extra = [axis for axis in _further_axes(old) if mesh and axis in mesh.shape]
    return blank_state(index, shard_over=tuple(extra))


def _further_axes(old: StateView) -> list[Any]:
    """The mesh axes that split a slot but not its parameter: `shard_over` of `state_shardings`."""

    def axes(x: Any) -> list[Any]:
        sharding = named_sharding(x)
        return [axis for entry in sharding.spec for axis in axes_of(entry)] if sharding else []

    found: list[Any] = []
    for site in (site for site in old.index.sites if site.mirrors):
        own = [axis for at in site.params for axis in axes(old.index.tree.values[at])]
        found += [x for x in axes(old.arrays[next(iter(site.parts))]) if x not in own]
    return [x for x in dict.fromkeys(found) if x not in old.index.program.replica_axes]
