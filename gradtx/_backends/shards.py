"""Running a kernel on each device's shard of a leaf, under `jit` on a mesh.

The compiler cannot split a kernel, so `shard_map` does, and has to be told the sharding. Only on
Explicit axes can that be read while tracing. `custom_partitioning` would need no telling, but it
does not compile ahead of time for a TPU.
"""

import contextlib
import contextvars
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx._backends.jobs import Arguments
from gradtx._backends.kernel import Extent, Kernel, Unfusable
from gradtx._backends.listing import Instruction
from gradtx._backends.primitives import PROGRESSION, name_of
from gradtx._backends.tiles import BLOCK

Runner = Callable[[list[list[Any]]], list[Sequence[Any]]]
"""Runs one kernel on several leaves: from each one's operands to its outputs."""


class Split(NamedTuple):
    """How an array lies on a mesh."""

    mesh: Any
    axes: tuple[tuple[Any, ...], ...]
    """For each of the array's axes, the axes of the mesh that divide it."""

    def shard_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """An axis of length one is repeated, and not divided."""
        counts = [math.prod(self.mesh.shape[name] for name in names) for names in self.axes]
        return tuple(n if n == 1 else n // count for n, count in zip(shape, counts, strict=False))

    def spec(self, shape: tuple[int, ...]) -> jax.P:
        pairs = zip(shape, self.axes, strict=False)
        return jax.P(*(names if names and n != 1 else None for n, names in pairs))


_KNOWN = contextvars.ContextVar[dict[Any, set[Split]] | None]("splits", default=None)
"""The splits of arrays by their ids, and by their shapes and dtypes."""


@contextlib.contextmanager
def remembering_shardings(arrays: Sequence[Any], originals: Sequence[Any]) -> Iterator[None]:
    """Lets `split_of` know `arrays`, which are `originals` with Explicit axes turned to Auto."""
    mesh, known = jax.sharding.get_abstract_mesh(), dict[Any, set[Split]]()
    for x, original in zip(arrays, originals, strict=True):
        sharding = jax.typeof(original).sharding
        is_hidden = any(sharding.mesh.shape[name] > 1 for name in sharding.mesh.auto_axes)
        if sharding.mesh.explicit_axes and not is_hidden:
            entries = [*sharding.spec, *[None] * (x.ndim - len(sharding.spec))]
            axes = tuple(tuple(jax.tree.leaves(entry)) for entry in entries)
            for key in id(x), (x.shape, x.dtype):
                known.setdefault(key, set()).add(Split(mesh, axes))
    token = _KNOWN.set(known)
    try:
        yield
    finally:
        _KNOWN.reset(token)


def split_of(arguments: Arguments) -> Split | None:
    """How a leaf's work is divided, if that is known: as its slots are, or else its parameter."""
    known, rank = _KNOWN.get() or {}, np.ndim(arguments.value)
    arrays = jax.tree.leaves(arguments.stored) or [arguments.param]
    splits: set[Split] = set()
    for x in arrays:
        if isinstance(x, jax.Array) and x.ndim == rank:
            # Inside a `cond` an array is another object, but all of its type may be split alike.
            splits |= known.get(id(x)) or known.get((x.shape, x.dtype), set())
    return splits.pop() if len(splits) == 1 else None


def on_shards(
    kernel: Kernel, split: Split | None, runner_for: Callable[[Kernel], Runner]
) -> Runner:
    """Runs a kernel in which each device does its own part, with the whole leaf's noise."""
    if split is None:
        raise Unfusable(
            "the compiler splits it among devices, and a kernel needs `shard_map`, or Explicit "
            "axes on which all its slots are sharded alike"
        )
    shard = _Shard(kernel, split)
    run, types = runner_for(shard.kernel), kernel.listing.types
    in_specs = [split.spec(types[i].shape) for i in kernel.operands]
    out_specs = [split.spec(types[i].shape) for i in kernel.outputs]

    def on_device(leaves: list[list[Any]]) -> list[Sequence[Any]]:
        results = run([shard.operands(x) for x in leaves])
        return [list(map(completed, kernel.outputs, outputs)) for outputs in results]

    def completed(value: int, x: jax.Array) -> jax.Array:
        """A sum covers only this device's part of each run."""
        summed = jax.tree.leaves(tuple(split.spec(kernel.shape))[x.ndim :])
        return lax.psum(x, tuple(summed)) if value in kernel.sums and summed else x

    def on_mesh(leaves: list[list[Any]]) -> Any:
        return jax.shard_map(
            on_device,
            mesh=split.mesh,
            in_specs=([in_specs] * len(leaves),),
            out_specs=[out_specs] * len(leaves),
            axis_names=set(split.mesh.auto_axes),
            check_vma=False,
        )(leaves)

    return on_mesh


class _Shard:
    """A kernel with the shapes of one shard, in which each progression has a new `first`."""

    def __init__(self, whole: Kernel, split: Split) -> None:
        self._whole, self._split, self._shape = whole, split, split.shard_shape(whole.shape)
        values = {i for x in whole.body for i in (*x.inputs, *x.outputs)}
        has_blocks = any(whole.extent(i) is Extent.BLOCK for i in values)
        if has_blocks and self._shape[-1] != whole.shape[-1] and self._shape[-1] % BLOCK:
            raise Unfusable(f"its blocks of {BLOCK} are cut by shards of shape {self._shape}")
        listing = copy.copy(whole.listing)
        listing.types, listing.instructions = list(listing.types), []
        for i in {0, *values}:
            aval = listing.types[i]
            listing.types[i] = jax.core.ShapedArray(split.shard_shape(aval.shape), aval.dtype)
        # From the last divided axis on, a shard's elements follow each other as in the whole leaf.
        self._last = max((axis for axis, names in enumerate(split.axes) if names), default=-1)
        self._progressions: dict[int, Instruction] = {}
        for instruction in whole.body:
            first, *others = instruction.inputs
            if name_of(instruction) == PROGRESSION and listing.types[first].ndim <= self._last:
                first = len(listing.types)
                listing.types.append(jax.core.ShapedArray(self._shape[: self._last], np.uint32))
                self._progressions[first] = instruction
            listing.instructions.append(instruction._replace(inputs=(first, *others)))
        arrays = [i for i in whole.operands if whole.extent(i) not in (Extent.RUN, Extent.SCALAR)]
        self.kernel = Kernel(listing, arrays, {i: whole.overwrites.get(i) for i in whole.outputs})

    def operands(self, shards: list[Any]) -> list[Any]:
        """The new kernel's operands, from this device's shards of the old one's."""
        values = self._whole.listing.constants | dict(
            zip(self._whole.operands, shards, strict=True)
        )
        for i, progression in self._progressions.items():
            values[i] = self._first(*(jnp.asarray(values[j]) for j in progression.inputs))
        return [values[i] for i in self.kernel.operands]

    def _first(self, first: jax.Array, step: jax.Array) -> jax.Array:
        """What the whole leaf's progression is where each of this shard's runs begins."""
        runs = self._shape[: self._last]
        flat = jnp.zeros(runs, jnp.uint32)
        for axis in range(first.ndim, self._last + 1):
            index: Any = np.uint32(0)
            if names := self._split.axes[axis]:
                index = lax.axis_index(names).astype(jnp.uint32) * np.uint32(self._shape[axis])
            if axis < self._last:
                index += lax.broadcasted_iota(jnp.uint32, runs, axis)
            flat += index * np.uint32(math.prod(self._whole.shape[axis + 1 :]) % 2**32)
        return first.reshape(first.shape + (1,) * (len(runs) - first.ndim)) + step * flat
