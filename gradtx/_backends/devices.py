"""Running a function on several devices that each take their own part, and joining the results."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from gradtx._spec.arguments import PyTree
from gradtx._spec.axes import gather, vary

Function = Callable[[PyTree, PyTree], PyTree]


class Devices(NamedTuple):
    axes: tuple[Hashable, ...]
    mesh: Any = None
    """The mesh under `jit`. `None` inside a map over the axes, where all hold the same arrays."""

    @property
    def size(self) -> int:
        if self.mesh is None:
            return int(lax.axis_size(self.axes))
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def map(self, function: Function, divided: PyTree, common: PyTree) -> PyTree:
        """`function(part, common)` for equal parts of the first axis, joined along it again."""
        if self.mesh is not None:
            # Over all axes. One left to the compiler could put a collective in a branch that
            # only some devices take, and they would wait for the others for ever.
            return jax.shard_map(
                functools.partial(self._replace(mesh=None).map, function),
                mesh=self.mesh,
                in_specs=PartitionSpec(),
                out_specs=PartitionSpec(),
                axis_names=set(self.mesh.axis_names) - set(self.mesh.manual_axes),
                check_vma=False,
            )(divided, common)

        def own(x: Any) -> jax.Array:
            parts = jnp.reshape(x, (self.size, -1, *x.shape[1:]))
            return lax.dynamic_index_in_dim(parts, lax.axis_index(self.axes), keepdims=False)

        def joined(x: jax.Array) -> jax.Array:
            for axis in reversed(self.axes):
                x = gather(x, axis).reshape(-1, *x.shape[1:])
            return x

        return jax.tree.map(joined, function(jax.tree.map(own, divided), common))

    def switch(
        self, branches: Sequence[Callable[[PyTree], PyTree]], common: PyTree
    ) -> list[PyTree]:
        """The results of all branches, each of which has run on its own device.

        Branches must agree in their types, so each packs its results into one vector a dtype.
        """
        branches = [jax.jit(branch, inline=True) for branch in branches]
        shapes = [jax.eval_shape(branch, common) for branch in branches]
        sizes = [_sizes(x) for x in shapes]
        lengths = {name: max(x.get(name, 0) for x in sizes) for found in sizes for name in found}

        def packing(branch: Callable[[PyTree], PyTree]) -> Callable[[PyTree], PyTree]:
            def run(common: PyTree) -> PyTree:
                vectors = _packed(branch(common), lengths)
                return {k: vary(x, self.axes) for k, x in vectors.items()}

            return run

        def on_device(index: jax.Array, common: PyTree) -> PyTree:
            return lax.switch(index[0], list(map(packing, branches)), common)

        vectors = self.map(on_device, jnp.arange(self.size), common)
        return [_unpacked({k: x[i] for k, x in vectors.items()}, s) for i, s in enumerate(shapes)]


def _sizes(tree: PyTree) -> dict[str, int]:
    leaves = jax.tree.leaves(tree)
    return {x.dtype.name: sum(y.size for y in leaves if y.dtype == x.dtype) for x in leaves}


def _packed(tree: PyTree, lengths: dict[str, int]) -> dict[str, jax.Array]:
    vectors, sizes = {}, _sizes(tree)
    for name, length in lengths.items():
        parts = [x.ravel() for x in jax.tree.leaves(tree) if x.dtype.name == name]
        padding = jnp.zeros(length - sizes.get(name, 0), name)
        vectors[name] = jnp.concatenate([*parts, padding])[None]
    return vectors


def _unpacked(vectors: dict[str, jax.Array], shapes: PyTree) -> PyTree:
    starts = dict.fromkeys(vectors, 0)

    def take(like: Any) -> jax.Array:
        name = like.dtype.name
        start, starts[name] = starts[name], starts[name] + like.size
        return vectors[name][start : starts[name]].reshape(like.shape)

    return jax.tree.map(take, shapes)
