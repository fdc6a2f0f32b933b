"""Bringing parameters into the memory and the dtype in which stages need them."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from gradtx._core.arguments import PyTree
from gradtx._core.errors import listing, warn
from gradtx._core.flow import Flow
from gradtx._core.program import Program
from gradtx._core.trees import Tree, is_ref

# A foreign stage gets float32 parameters, but may hold a gradtx chain that rounds to their own
# dtypes. While its code runs, this has the layouts of the narrow ones, by their keys.
_WIDENED = contextvars.ContextVar[dict[Any, Any] | None]("widened", default=None)


@contextlib.contextmanager
def widened_for_foreign_code(flow: Flow) -> Iterator[None]:
    narrow = [x for x in flow.leaves if x.layout.dtype != x.layout.wide and not flow.is_rounded]
    layouts = {flow.tree.keys[leaf.members[0]]: leaf.layout for leaf in narrow}
    token = _WIDENED.set((_WIDENED.get() or {}) | layouts)
    try:
        yield
    finally:
        _WIDENED.reset(token)


def as_stages_need(program: Program, params: PyTree) -> PyTree:
    """The parameters as arrays in device memory, in the dtypes that the user keeps them in."""
    layouts = _WIDENED.get()
    if layouts and any(node.stage._rounds_params for node in program.everything()):
        params = _narrowed(Tree(params), layouts)
    if any(is_ref(x) or _in_host_memory(x) for x in jax.tree.leaves(params)):
        params = jax.tree.map(lambda x: on_device(x[...] if is_ref(x) else x), params)
    return params


def on_device(x: Any) -> Any:
    if not _in_host_memory(x):
        return x
    if isinstance(x, jax.core.Tracer):
        return jax.device_put(x, jax.memory.Space.Device)
    sharding = x.sharding.with_memory_kind("device")
    is_abstract = isinstance(x, jax.ShapeDtypeStruct)
    return x.update(sharding=sharding) if is_abstract else jax.device_put(x, sharding)


def beside(new: jax.Array, old: Any) -> jax.Array:
    """`new` in the kind of memory that `old` is in."""
    if not _in_host_memory(old):
        return new
    is_traced = isinstance(new, jax.core.Tracer)
    return jax.device_put(new, jax.memory.Space.Host if is_traced else old.sharding)


def _in_host_memory(x: Any) -> bool:
    if isinstance(x, jax.core.Tracer):
        return getattr(jax.typeof(x), "memory_space", None) == jax.memory.Space.Host
    return getattr(getattr(x, "sharding", None), "memory_kind", None) == "pinned_host"


def _narrowed(tree: Tree, layouts: dict[Any, Any]) -> PyTree:
    if tree.values and tree.source is not None and layouts.keys().isdisjoint(tree.keys):
        warn(
            "master_weights and stochastic_rounding cannot find the half-precision parameters "
            f"{listing('/'.join(map(str, keys)) for keys in layouts)} inside this foreign stage, "
            "which has rearranged the tree. Put them in the outer chain."
        )
    values = list(tree.values)
    for i, keys in enumerate(tree.keys):
        if keys in layouts and getattr(values[i], "shape", None) == layouts[keys].shape:
            values[i] = jnp.asarray(values[i], layouts[keys].dtype)
    return tree.like(values)
