"""Sharing a rule's whole arrays out among devices, so that each matrix is worked on once."""

import collections
import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx._backends import hints
from gradtx._backends.devices import Devices
from gradtx._backends.jobs import is_staging
from gradtx._backends.memory import on_device, to_memory_of
from gradtx._chain.balance import balance
from gradtx._chain.flow import Flow
from gradtx._chain.operation import REDUCTIONS, Common, Own, RuleOperation
from gradtx._spec.arguments import PyTree
from gradtx._spec.axes import is_bound, vary, varying_axes
from gradtx._spec.errors import Misuse, quoted, warn
from gradtx._spec.jaxprs import flops
from gradtx._storage.layout import Layout
from gradtx._storage.leaf import Arrays, Holds, Leaf
from gradtx._storage.slots import Store

if TYPE_CHECKING:
    from gradtx._chain.rule import Rule

BUDGET = 2**21
"""The most elements in a batch of several matrices on one device."""


class Task(NamedTuple):
    """One leaf's work. It falls into units, each a matrix with its slots."""

    leaf: Leaf
    stores: dict[str, Store]
    stored: Arrays
    own_inputs: Own
    """Those of the operation's inputs that differ between the members of a stack."""
    common_inputs: Common
    operation: RuleOperation
    layout: Layout
    """That of one unit, on which `operation` works."""
    stacked_axes: int


class _Unit(NamedTuple):
    task: int
    position: int


def devices_for(rule: "Rule", flow: Flow) -> Devices | None:
    """The devices that share the rule's work out, if any do."""
    if rule.elementwise:
        return None
    averaged = tuple(axis for axis in flow.scope.replicas if axis not in flow.scope.unreduced_axes)
    if any(leaf.layout.shard_axis is not None for leaf in flow.leaves):
        return Devices(averaged)
    axes = flow.scope.shared_over or (averaged if rule._is_costly else ())
    if early := [axis for axis in axes if axis in flow.scope.unreduced_axes]:
        raise Misuse(f"replicas cannot share its work before data_parallel over {quoted(early)}.")
    if not axes or (not is_staging() and not all(map(is_bound, axes))):
        return None
    devices = Devices(axes) if all(map(is_bound, axes)) else _on_mesh(axes, flow)
    return devices if devices and devices.size > 1 else None


def _on_mesh(axes: tuple[Hashable, ...], flow: Flow) -> Devices | None:
    meshes = [jax.typeof(x).sharding.mesh for x in flow.tree.values if isinstance(x, jax.Array)]
    mesh = next((x for x in [jax.sharding.get_abstract_mesh(), *meshes] if not x.empty), None)
    if mesh is None:
        warn(
            f"{flow.scope.title}: there is no mesh with {quoted(axes)}, so no matrix is shared out."
        )
        return None
    if unknown := [axis for axis in axes if axis not in mesh.auto_axes]:
        raise Misuse(
            f"it cannot share matrices over {quoted(unknown)}. Under `jit`, the mesh has the axes "
            f"{quoted(mesh.auto_axes)}."
        )
    return Devices(axes, mesh)


def share(tasks: Sequence[Task], devices: Devices) -> list[tuple[jax.Array, Arrays]]:
    """Each task's result and written slots, in the layout of its leaf."""
    table = _Table(list(map(_in_units, tasks)))
    # A kind of unit is known by its first task.
    kinds, firsts = collections.defaultdict[int, list[_Unit]](list), dict[Hashable, int]()
    for i, (task, arrays) in enumerate(zip(tasks, table.arrays, strict=True)):
        kind = firsts.setdefault((task.operation, task.layout, jax.tree.structure(arrays)), i)
        kinds[kind] += [_Unit(i, position) for position in range(len(arrays["array"]))]
    functions = {kind: jax.jit(functools.partial(_run, tasks[kind])) for kind in kinds}
    common = {kind: tasks[kind].common_inputs for kind in kinds}

    @functools.cache
    def cost(kind: int) -> float:
        trace = jax.make_jaxpr(functions[kind])
        return flops(trace(table.take(kinds[kind][:1]), common[kind]).jaxpr)

    def most(kind: int) -> int:
        return max(1, BUDGET // (devices.size * tasks[kind].layout.size))

    def run(device: int, given: Any) -> PyTree:
        batches, common = given
        return {kind: functions[kind](x, common[kind]) for kind, x in batches[device].items()}

    rounds, assignments = balance(kinds, devices.size, most, cost)
    for kind, units in rounds:
        table.put(units, devices.map(functions[kind], table.take(units), common[kind]))
    if assignments:
        batches = [
            {kind: table.take(units) for kind, units in assignment.items()}
            for assignment in assignments
        ]
        branches = [functools.partial(run, device) for device in range(devices.size)]
        for assignment, results in zip(
            assignments, devices.switch(branches, (batches, common)), strict=True
        ):
            for kind, units in assignment.items():
                table.put(units, results[kind])
    return list(map(_from_units, tasks, table.arrays, table.found))


class _Table:
    """The arrays of all tasks, in which each unit's results take the place of its inputs."""

    def __init__(self, arrays: list[dict[str, Any]]) -> None:
        self.arrays = arrays
        self.found: list[list[PyTree]] = [[] for _ in arrays]
        self._latest: jax.Array | None = None

    def take(self, units: Sequence[_Unit]) -> PyTree:
        parts = [_rows(self.arrays[task], rows) for task, rows, _ in _runs(units)]
        # XLA would start all the rounds at once, and hold all their temporaries.
        if self._latest is not None and self._latest.size >= BUDGET // 16:
            parts = [x | {"array": hints.ready_after([self._latest], x["array"])} for x in parts]
        return jax.tree.map(lambda *xs: jnp.concatenate(xs), *parts)

    def put(self, units: Sequence[_Unit], results: PyTree) -> None:
        for task, rows, source in _runs(units):
            arrays, (value, written) = self.arrays[task], _rows(results, source)
            with_rows = functools.partial(_with_rows, rows)
            arrays["array"] = self._latest = with_rows(arrays["array"], value)
            self.found[task].append(written.pop(REDUCTIONS, {}))
            for name, new in written.items():
                arrays["stored"][name] = jax.tree.map(with_rows, arrays["stored"][name], new)


def _runs(units: Sequence[_Unit]) -> Iterator[tuple[int, slice, slice]]:
    """For each run of neighbours: its task, its place there, and its place among `units`."""
    for (task, offset), run in itertools.groupby(
        range(len(units)), lambda i: (units[i].task, units[i].position - i)
    ):
        places = list(run)
        start, stop = places[0], places[-1] + 1
        yield task, slice(start + offset, stop + offset), slice(start, stop)


def _rows(tree: PyTree, rows: slice) -> PyTree:
    return jax.tree.map(lambda x: x[rows], tree)


def _with_rows(rows: slice, x: jax.Array, new: jax.Array) -> jax.Array:
    return new if len(new) == len(x) else lax.dynamic_update_slice_in_dim(x, new, rows.start, 0)


def _run(task: Task, batch: PyTree, common_inputs: Common) -> PyTree:
    def on_unit(x: dict[str, Any]) -> PyTree:
        leaf = Leaf((), task.layout, Holds.UPDATE, x["array"], param=x["param"])
        # The index gives each unit the noise that it has as a part of its parameter.
        leaf = leaf._replace(present=x["present"], shard_index=x["index"])
        salts, place = x["own_inputs"]
        return task.operation(leaf, x["stored"], (common_inputs, salts, place))

    return jax.vmap(on_unit)(batch)


def _in_units(task: Task) -> dict[str, Any]:
    """The task's whole arrays, with its units along a new first axis."""
    leaf, layout, axes = task.leaf, task.leaf.layout, task.stacked_axes
    units, members = math.prod(layout.shape[:axes]), len(leaf.members)

    def cut(x: jax.Array, is_sharded: bool = True) -> jax.Array:
        x = on_device(x)
        x = layout.gather(x) if is_sharded and layout.shard_axis is not None else x
        shape = x.shape[len(layout.lead) :]
        if shape[:axes] != layout.shape[:axes]:
            raise Misuse(
                f"`stacked_axes` is {axes} for the shape {layout.shape}, but a slot has {shape}."
            )
        return x.reshape(members * units, *(1,) * axes, *shape[axes:])

    def repeated(x: object) -> Any:
        xp: Any = np if isinstance(x, np.ndarray) else jnp
        return xp.repeat(xp.broadcast_to(x, members), units)

    return {
        "array": cut(leaf.value),
        "param": None if leaf.param is None else cut(leaf.exact_param),
        "stored": {
            name: jax.tree.map(functools.partial(cut, is_sharded=store.mirrors), task.stored[name])
            for name, store in task.stores.items()
        },
        "present": jax.tree.map(repeated, leaf.present),
        "own_inputs": jax.tree.map(repeated, task.own_inputs),
        "index": np.tile(np.arange(units, dtype=np.uint32), members),
    }


def _from_units(
    task: Task, arrays: dict[str, Any], found: list[PyTree]
) -> tuple[jax.Array, Arrays]:
    """The inverse of `_in_units`, as what the operation would return for the leaf."""
    layout, axes = task.leaf.layout, task.stacked_axes

    def put_back(x: jax.Array, old: jax.Array, is_sharded: bool = True) -> jax.Array:
        x = x.reshape(layout.lead + layout.shape[:axes] + x.shape[1 + axes :])
        x = layout.own_shard(x) if is_sharded and layout.shard_axis is not None else x
        return to_memory_of(vary(x, tuple(varying_axes(old))), old)

    written = {REDUCTIONS: jax.tree.map(lambda *xs: jnp.concatenate(xs), *found)}
    for name, store in task.stores.items():
        put_slot = functools.partial(put_back, is_sharded=store.mirrors)
        written[name] = jax.tree.map(put_slot, arrays["stored"][name], task.stored[name])
    return put_back(arrays["array"], task.leaf.array), written
