"""Where state lives on a mesh, and how stages are spared the rules of Explicit axes."""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from gradtx._backends.memory import HOST, sharding_in_memory_of
from gradtx._backends.shards import remembering_shardings
from gradtx._chain.plans import Opaque, PlanEntry, map_plan, over_arrays
from gradtx._chain.program import States
from gradtx._spec.arguments import PyTree
from gradtx._spec.axes import AnyMesh, Axes
from gradtx._spec.errors import Misuse, quoted
from gradtx._spec.trees import Tree, is_array, parameter_of
from gradtx._storage.leaf import Leaf
from gradtx._storage.slots import SlotPlan, Store


def named_sharding(x: object) -> NamedSharding | None:
    """The sharding of an array or abstract array on a mesh, as far as it can be read."""
    if isinstance(x, jax.core.Tracer):
        sharding = jax.typeof(x).sharding
        return sharding if sharding.mesh.explicit_axes else None
    sharding = getattr(x, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None


def mesh_of(arrays: Iterable[object]) -> Any:
    return next((sharding.mesh for sharding in map(named_sharding, arrays) if sharding), None)


def sharding_on(mesh: AnyMesh, x: object) -> NamedSharding:
    """The sharding of `x`, which is taken as replicated if it has none."""
    sharding = named_sharding(x)
    return sharding_in_memory_of(
        NamedSharding(mesh, sharding.spec if sharding else PartitionSpec()), x
    )


def with_auto_axes(f: Callable[[Any], Any], args: PyTree, mesh: AnyMesh, shardings: PyTree) -> Any:
    """`f(args)` with the compiler choosing all shardings but those of the result.

    On Explicit axes a matrix product, a gather or a reshape may need to be told its sharding.
    Turning the axes to Auto for the length of a call lets every rule ignore that.
    """
    of_arrays, arrays = over_arrays(f, args)
    abstract = mesh.abstract_mesh
    specs = jax.tree.map(_explicit_part, shardings)

    def call(arrays: list[Any]) -> Any:
        def on_auto_axes(turned: list[Any]) -> Any:
            with remembering_shardings(turned, arrays):
                return of_arrays(turned)

        with jax.sharding.use_abstract_mesh(abstract):
            axes = mesh.explicit_axes  # Those of an enclosing `shard_map` stay manual.
            return jax.sharding.auto_axes(on_auto_axes, axes=axes, out_sharding=specs)(arrays)

    traced = any(isinstance(x, jax.core.Tracer) for x in arrays)
    return call(arrays) if traced else jax.jit(call, out_shardings=shardings)(arrays)


def _explicit_part(sharding: NamedSharding) -> PartitionSpec:
    """The part of a sharding that can stand in a traced value's type."""
    auto = sharding.mesh.auto_axes
    if not auto:
        return sharding.spec
    parts = (tuple(axis for axis in axes_of(entry) if axis not in auto) for entry in sharding.spec)
    return PartitionSpec(*(axes or None for axes in parts))


def plan_shardings(plan: States, tree: Tree, mesh: Any, shard_over: Hashable = None) -> States:
    """A sharding for each array of the state: its parameter's, as far as that fits."""

    def fit(spec: tuple[Hashable, ...], shape: tuple[int, ...]) -> NamedSharding:
        return NamedSharding(mesh, fitted_spec(spec, shape, mesh, shard_over))

    def of_slot(entry: SlotPlan, leaf: Leaf, store: Store) -> Any:
        layout, shapes = leaf.layout, store.shapes
        specs = {tuple(sharding_on(mesh, tree.values[i]).spec) for i in leaf.members}
        spec = specs.pop() if len(specs) == 1 else ()
        spec = spec if store.mirrors else spec[: len(layout.layers)]
        lead = (None,) * len(layout.lead)
        mapped = entry.per_replica + (layout.axes if store.mirrors else ())
        if not mapped:
            return jax.tree.map(lambda x: fit(lead + spec, x.shape), shapes)
        if cut := [axis for part in spec for axis in axes_of(part) if axis in mapped]:
            raise Misuse(
                f"{tree.paths[leaf.members[0]]!r} is sharded over {quoted(cut)}, so its state "
                "cannot also be divided among the replicas. Put data_parallel first in the chain, "
                "and leave `shard_state` off."
            )
        if store.shape == layout.lead:
            raise Misuse(
                f"the state of the scalar {tree.paths[leaf.members[0]]!r} differs between "
                "replicas, which a sharding cannot express. Give the parameter the shape (1,)."
            )
        # For `shard_map`, which joins the replicas' parts along the parameter's first axis.
        first = (*mapped, *axes_of(spec[0] if spec else None))
        rest = spec[1:] if layout.shard_axis is None else ()  # A shard is flat.
        joined = NamedSharding(mesh, PartitionSpec(*lead, first, *rest))
        return jax.tree.map(lambda _: joined, shapes)

    def of_foreign(entry: Opaque) -> PyTree:
        shapes, shardings = Tree(entry.shapes(tree)), []
        for at, x in zip(parameter_of(shapes, tree), shapes.values, strict=True):
            spec = () if at is None else tuple(sharding_on(mesh, tree.values[at]).spec)
            shardings.append(fit(spec, x.shape) if is_array(x) else x)
        return shapes.like(shardings)

    def of_entry(entry: PlanEntry) -> Any:
        if isinstance(entry, SlotPlan):
            shardings = [of_slot(entry, *pair) for pair in entry.stores]
            for i, (_, store) in enumerate(entry.stores):
                if entry.is_on_host(store):
                    shardings[i] = jax.tree.map(lambda x: x.with_memory_kind(HOST), shardings[i])
            return entry.assemble(tree, shardings)
        return of_foreign(entry) if isinstance(entry, Opaque) else fit((), ())

    return map_plan(of_entry, plan)


def fitted_spec(
    spec: tuple[Hashable, ...], shape: tuple[int, ...], mesh: AnyMesh, extra: Hashable
) -> PartitionSpec:
    """`spec` without the axes that do not divide `shape`, and with `extra` where it does."""

    def divides(axes: Axes, length: int) -> bool:
        return length % math.prod(mesh.shape[axis] for axis in axes) == 0

    padded = [*map(axes_of, spec), *[()] * (len(shape) - len(spec))]
    parts = [axes if divides(axes, n) else () for axes, n in zip(padded, shape, strict=True)]
    more = tuple(axis for axis in axes_of(extra) if not any(axis in axes for axes in parts))
    for i in sorted(range(len(shape)), key=lambda i: len(parts[i])):
        if more and divides(parts[i] + more, shape[i]):
            parts[i], more = parts[i] + more, ()
    while len(parts) > len(spec) and not parts[-1]:
        parts.pop()
    return PartitionSpec(*(axes[0] if len(axes) == 1 else axes or None for axes in parts))


def axes_of(entry: Hashable) -> Axes:
    return () if entry is None else tuple(entry) if isinstance(entry, tuple) else (entry,)
