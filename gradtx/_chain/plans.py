"""The plan of a state: what `init` will build, worked out from the parameters' shapes alone.

`init`, `summary`, `state_shardings` and checkpoints all read the same plan. It has the nesting of
the state, and each entry is a scalar's first value, a `SlotPlan` or an `Opaque`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from gradtx._chain.flow import Flow
from gradtx._chain.program import Program, States
from gradtx._chain.replicas import check_own_parameters
from gradtx._chain.statistics import statistics_in
from gradtx._spec.arguments import PyTree
from gradtx._spec.axes import Axes, varying_axes
from gradtx._spec.compat import marked_axes
from gradtx._spec.trees import Tree, dtype_of, is_array
from gradtx._storage.layout import Layout
from gradtx._storage.leaf import Leaf
from gradtx._storage.slots import SlotPlan


class Opaque(NamedTuple):
    """State that a foreign stage builds from the tree of parameters."""

    init: Callable[[Tree], PyTree]

    def shapes(self, tree: Tree) -> PyTree:
        build, arrays = over_arrays(lambda params: self.init(Tree(params)), tree.source)
        return jax.eval_shape(build, arrays)


PlanEntry = SlotPlan | Opaque | jax.Array | np.ndarray | np.generic


def blank_flow(program: Program, tree: Tree, replicas: int | None = None) -> Flow:
    """A leaf without a value for each trainable array in `tree`."""
    axes = program.replica_axes
    layouts = [layout_of(x, tuple(marked_axes(x).intersection(axes))) for x in tree.values]
    statistics = statistics_in(tree)
    leaves = tuple(Leaf((i,), x) for i, x in enumerate(layouts) if x and i not in statistics)
    flow = Flow(tree, leaves, assumed_replicas=replicas)
    check_own_parameters(program, flow)
    return flow


def layout_of(x: object, copied_over: Axes) -> Layout | None:
    """The layout in which a parameter enters a chain. `None` if it has nothing to train.

    Along the axes `copied_over`, it is known to be replicated even if it is marked as varying.
    """
    dtype, shape = dtype_of(x), getattr(x, "shape", ())
    if dtype is None or 0 in shape:
        return None
    user_axes = sorted(varying_axes(x).difference(copied_over), key=str)
    return _layout(tuple(shape), dtype, tuple(user_axes))


@functools.lru_cache(4096)
def _layout(shape: tuple[int, ...], dtype: DTypeLike, user_axes: Axes) -> Layout:
    """Equal leaves get the same object, which is quick to compare."""
    return Layout(shape, np.dtype(dtype), user_axes=user_axes)


def map_plan(f: Callable[..., Any], plan: Any, *states: Any) -> Any:
    """Maps `f` over the entries of a plan, and over what states hold in the same places."""
    if isinstance(plan, dict):
        return {key: map_plan(f, plan[key], *(state[key] for state in states)) for key in plan}
    return None if plan is None else f(plan, *states)


def for_one_replica(plan: States) -> States:
    """Outside its map, a stage that averages later keeps one replica's copy of its slots."""
    return map_plan(lambda x: x._replace(per_replica=()) if isinstance(x, SlotPlan) else x, plan)


def build_state(plan: States, tree: Tree) -> States:
    def build(entry: PlanEntry) -> Any:
        if isinstance(entry, SlotPlan):
            return entry.assemble(tree, [entry.first_value(tree, *pair) for pair in entry.stores])
        return entry.init(tree) if isinstance(entry, Opaque) else jnp.array(entry, entry.dtype)

    return map_plan(build, plan)


def blank_state(program: Program) -> States:
    """A state whose scalars are zero, and whose slots are `None`."""

    def blank(entry: PlanEntry) -> Any:
        return None if isinstance(entry, SlotPlan | Opaque) else np.zeros(entry.shape, entry.dtype)

    return map_plan(blank, program.plan(blank_flow(program, Tree(None))))


def over_arrays(f: Callable[[Any], Any], tree: PyTree) -> tuple[Callable[[Any], Any], list[Any]]:
    """`f` as a function of the arrays in `tree` alone, which JAX can trace, and those arrays."""
    leaves, structure = jax.tree.flatten(tree)
    # The function must not hold the arrays, which may be tracers that it outlives.
    count, others = len(leaves), {i: x for i, x in enumerate(leaves) if not is_array(x)}

    def of_arrays(arrays: list[Any]) -> Any:
        given = iter(arrays)
        joined = [others[i] if i in others else next(given) for i in range(count)]
        return f(jax.tree.unflatten(structure, joined))

    return of_arrays, [x for x in leaves if is_array(x)]
