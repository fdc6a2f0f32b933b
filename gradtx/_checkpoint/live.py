"""The reader of a state in memory. Only its scalars visit the host."""

from collections.abc import Collection, Hashable, Mapping

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from gradtx._chain.meshes import axes_of, mesh_of, named_sharding
from gradtx._checkpoint.checkpoint import Checkpoint
from gradtx._checkpoint.forms import Saved
from gradtx._checkpoint.fresh import Placement, home_of
from gradtx._checkpoint.placing import on_every_host
from gradtx._checkpoint.records import Values, describe
from gradtx._checkpoint.table import StateTable
from gradtx._spec.axes import Axes
from gradtx._spec.trees import Tree


def read_state(
    old: StateTable, new: StateTable, successors: Mapping[int, int | None], without: Collection[str]
) -> tuple[Checkpoint, list[str]]:
    """The state of `old` under the paths of `new`, and the names of what has no successor.

    The entries with the names in `without` are left out.
    """
    places = {was: now for was, now in successors.items() if now is not None}
    paths = {old.paths[was]: new.paths[now] for was, now in places.items()}
    values: Values = {}
    old_names, left = {}, []
    for stage in old.stages.values():
        for entry in stage.entries:
            scalars = None if entry.form.layout.shape else old.read(entry, on_every_host)
            for i, field in enumerate(entry.fields):
                name, path = (
                    f"{stage.name}/{field}",
                    old.paths[entry.params[i]] if entry.params else "",
                )
                if name in without:
                    continue
                if path and path not in paths:
                    left.append(name)
                    continue
                if path and f"/{field}".endswith(f"/{path}"):
                    field = field.removesuffix(path) + paths[path]
                    old_names[f"{stage.name}/{field}"] = name
                value = old.held(entry, i) if scalars is None else Saved.of(scalars[:, i])
                values.setdefault(stage.name, {})[field] = value
    records = [
        record.replace(
            leaves=frozenset(paths[x] for x in record.leaves if x in paths),
            slot_units={paths[k]: x for k, x in record.slot_units.items() if k in paths},
        )
        for record in describe(old, values)
    ]
    resized = frozenset(
        new.paths[now]
        for was, now in places.items()
        if np.shape(old.params.values[was]) != np.shape(new.params.values[now])
    )
    return Checkpoint(values, records, old_names=old_names, resized=resized), left


def placement_after(old: StateTable, params: Tree, has_replicas: bool) -> Placement:
    """Where the next state lies: on the devices of `params`, and spread as the old one is."""
    if old.lead:
        home = home_of(next(iter(old.arrays.values())))
        if isinstance(home, NamedSharding):
            home = NamedSharding(home.mesh, PartitionSpec(*tuple(home.spec)[: len(old.lead)]))
        return Placement(old.lead, home)
    mesh = mesh_of(params.values)
    if has_replicas:
        # `shard_map` takes parameters that are on no mesh. And a state may be one replica's copy.
        is_alone = any(
            x.params and x.form.per_replica and x.form.copies == 1 for x in old.entries()
        )
        return Placement(mesh=mesh or mesh_of(old.arrays.values()), is_mapped=not is_alone)
    return Placement(shard_over=tuple(x for x in _further_axes(old) if mesh and x in mesh.shape))


def _further_axes(old: StateTable) -> Axes:
    """The mesh axes that split a slot but not its parameter: `shard_over` of `state_shardings`."""

    def axes(x: jax.Array) -> list[Hashable]:
        sharding = named_sharding(x)
        return [axis for entry in sharding.spec for axis in axes_of(entry)] if sharding else []

    found = []
    for entry in (entry for entry in old.entries() if entry.form.mirrors):
        own = [axis for at in entry.params for axis in axes(old.params.values[at])]
        found += [x for x in axes(old.arrays[entry.parts[0]]) if x not in own]
    return tuple(x for x in dict.fromkeys(found) if x not in old.program.replica_axes)
