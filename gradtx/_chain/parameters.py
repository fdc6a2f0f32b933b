"""Bringing parameters into the memory and the dtype in which stages need them."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx._backends.memory import in_host_memory, on_device
from gradtx._chain.flow import Flow
from gradtx._chain.program import Program
from gradtx._chain.traits import Trait
from gradtx._spec.arguments import PyTree
from gradtx._spec.compat import is_ref
from gradtx._spec.errors import listing, warn
from gradtx._spec.trees import Tree
from gradtx._storage.layout import Layout


class _Widened(NamedTuple):
    layouts: dict[Any, Layout]
    """Those of the narrow parameters, by their keys."""
    reshaped_by: str | None
    """A later stage that changes the foreign stage's updates."""


# A foreign stage gets float32 parameters, but may hold a gradtx chain that rounds to their own
# dtypes. This tells that chain of them while the foreign code runs.
_WIDENED = contextvars.ContextVar[_Widened | None]("widened", default=None)


@contextlib.contextmanager
def widened_for_foreign_code(flow: Flow, reshaped_by: str | None = None) -> Iterator[None]:
    outer = _WIDENED.get() or _Widened({}, None)
    leaves = () if Trait.ROUNDS_PARAMS in flow.governed_by else flow.leaves
    narrow = [leaf for leaf in leaves if leaf.layout.dtype != leaf.layout.wide]
    layouts = {flow.tree.keys[leaf.members[0]]: leaf.layout for leaf in narrow}
    token = _WIDENED.set(_Widened(outer.layouts | layouts, reshaped_by or outer.reshaped_by))
    try:
        yield
    finally:
        _WIDENED.reset(token)


def as_stages_need(program: Program, params: PyTree) -> PyTree:
    """The parameters as arrays in device memory, in the dtypes that the user keeps them in."""
    widened = _WIDENED.get()
    if widened and widened.layouts and program.has(Trait.ROUNDS_PARAMS):
        if widened.reshaped_by:
            warn(
                f"{widened.reshaped_by} changes updates that have been rounded inside a foreign "
                "stage, so small steps are lost. Put the stage that rounds in the outer chain."
            )
        params = _narrowed(Tree(params), widened.layouts)
    if any(is_ref(x) or in_host_memory(x) for x in jax.tree.leaves(params)):
        params = jax.tree.map(lambda x: on_device(x[...] if is_ref(x) else x), params)
    return params


def _narrowed(tree: Tree, layouts: dict[Any, Any]) -> PyTree:
    if tree.values and tree.source is not None and layouts.keys().isdisjoint(tree.keys):
        warn(
            "A stage that rounds parameters cannot find the half-precision parameters "
            f"{listing('/'.join(map(str, keys)) for keys in layouts)} inside this foreign stage, "
            "which has rearranged the tree. Put it in the outer chain."
        )
    values = list(tree.values)
    for i, keys in enumerate(tree.keys):
        if keys in layouts and getattr(values[i], "shape", None) == layouts[keys].shape:
            values[i] = jnp.asarray(values[i], layouts[keys].dtype)
    return tree.like(values)
