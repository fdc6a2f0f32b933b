"""Any `(init, update)` pair as a stage."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradtx._core import numerics
from gradtx._core.arguments import PyTree
from gradtx._core.driver import apply_updates
from gradtx._core.errors import Misuse
from gradtx._core.flow import Flow, Leaf
from gradtx._core.layout import on_auto_mesh, sharded_like, vary
from gradtx._core.parameters import widened_for_foreign_code
from gradtx._core.plans import Opaque
from gradtx._core.program import Link
from gradtx._core.transform import Stage, Transform
from gradtx._core.trees import Tree, is_array, longest_prefix, parameter_of, unbox
from gradtx._core.values import Call


class Foreign(Stage):
    """Gives two plain functions a tree of dense, wide leaves, and keeps their state as it is."""

    init_fn: Callable[..., Any]
    update_fn: Callable[..., Any]

    counted = False
    elementwise = False

    @property
    def _keywords(self) -> tuple[str, ...]:
        try:
            parameters = list(inspect.signature(self.update_fn).parameters.values())
        except ValueError:  # Some built-in callables have none.
            return ("**",)
        return tuple("**" if p.kind is p.VAR_KEYWORD else p.name for p in parameters)

    def _has_slots(self, flow: Flow) -> bool:
        state = Tree(self.plan(flow).shapes(flow.tree))
        return any(at is not None for at in parameter_of(state, flow.tree))

    def plan(self, flow: Flow) -> Any:
        def init(tree: Tree) -> PyTree:
            def param(leaf: Leaf) -> jax.Array:
                return numerics.cast(tree.values[leaf.members[0]], leaf.layout.wide)

            def settled(at: int | None, x: Any) -> Any:
                if at is not None and on_auto_mesh(tree.values[at]):
                    return sharded_like(tree.values[at], x)
                # A copy has no weak type, and shares no buffer with a parameter or another entry.
                x = jnp.array(x, x.dtype) if is_array(x) else x
                return x if at is None else vary(x, flow.pending)

            with widened_for_foreign_code(flow):
                state = Tree(self.init_fn(flow.replace(tree=tree).as_tree(param)))
            return state.like(list(map(settled, parameter_of(state, tree), state.values)))

        return Opaque(init)

    def run(self, flow: Flow, state: Any) -> tuple[Flow, Any]:
        flow.refuse_rows("a foreign stage takes only dense leaves")
        if not flow.has_params and _has_state_for_none(state, flow.tree):
            flow.require_params()  # Only they tell the shape of the zeros to pass instead.
        grads, params = dense_trees(flow)
        with widened_for_foreign_code(flow):
            updates, new = call_update(self.update_fn, grads, state, params, flow.extra)
        values = [unbox(node) for node in flow.tree.split(updates, "its updates")]
        leaves = []
        for leaf in flow.leaves:
            value = None if leaf.rests else values[leaf.members[0]]
            if value is not None and jnp.shape(value) != leaf.layout.shape:
                raise Misuse(
                    f"it returned shape {jnp.shape(value)} for {flow.path(leaf)!r}, which has "
                    f"shape {leaf.layout.shape}."
                )
            leaves.append(leaf.holding(value).only(leaf.present))
        return flow.holding(leaves), flow.keep(_rest_slots(new, state, flow), state)


class GradientTransformation(Transform):
    """Makes a transform of two plain functions, `init(params)` and `update(grads, state, params)`.

    On its own it has exactly their state. In a chain, that state is one entry of the chain's.

    Examples:
        >>> halve = gradtx.GradientTransformation(
        ...     lambda params: (), lambda g, state, params=None: (g / 2, state)
        ... )
        >>> print(halve.step(jnp.ones(2), (), jnp.zeros(2))[0])
        [0.5 0.5]
    """

    stage: Foreign

    def __init__(self, init: Callable[..., Any], update: Callable[..., Any]) -> None:
        if not (callable(init) and callable(update)):
            raise TypeError(
                f"GradientTransformation needs two functions, not {init!r}, {update!r}."
            )
        call = Call("GradientTransformation", (init, update), {})
        self.__dict__.update(stage=Foreign(init, update), _call=call)

    def init(self, params: PyTree) -> Any:
        return self.stage.init_fn(params)

    def update(
        self, updates: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, Any]:
        return call_update(self.stage.update_fn, updates, state, params, extra)

    def step(self, grads: PyTree, state: Any, params: PyTree, **extra: Any) -> tuple[PyTree, Any]:
        updates, state = self.update(grads, state, params, **extra)
        return apply_updates(params, updates), state

    def _links(self) -> tuple[Link, ...]:
        # The name of the function that made the closure: "scale_by_lbfgs", say.
        maker = getattr(self.stage.update_fn, "__qualname__", "").split(".<locals>")[0]
        return (Link(self.stage, origin=maker),)


def dense_trees(flow: Flow) -> tuple[PyTree, PyTree]:
    """The gradients, with zeros for leaves that rest, and the parameters if there are any."""
    grads = flow.as_tree(lambda x: jnp.zeros(x.layout.shape, x.layout.wide) if x.rests else x.value)
    if not flow.has_params:
        return grads, None
    return grads, flow.as_tree(lambda leaf: numerics.cast(leaf.param, leaf.layout.wide))


def call_update(
    update: Callable[..., Any], grads: PyTree, state: Any, params: PyTree, extra: Mapping[str, Any]
) -> Any:
    """Calls a foreign `update` with those keyword arguments that it takes."""
    if extra:
        parameters = inspect.signature(update).parameters
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            extra = {key: value for key, value in extra.items() if key in parameters}
    return update(grads, state, params, **extra)


def _has_state_for_none(state: PyTree, grads: Tree) -> bool:
    absent = {keys[::-1]: x for keys, x in zip(grads.keys, grads.values, strict=True) if x is None}
    tree = Tree(state if absent else None)
    pairs = zip(tree.keys, tree.values, strict=True)
    return any(is_array(x) and longest_prefix(keys[::-1], absent) for keys, x in pairs)


def _rest_slots(new: PyTree, old: PyTree, flow: Flow) -> PyTree:
    """Keeps the old state of the leaves that have no gradient."""
    present: dict[int | None, Any] = {
        leaf.members[0]: jnp.array(False) if leaf.rests else leaf.present
        for leaf in flow.leaves
        if leaf.rests or leaf.present is not None
    }
    if not present:
        return new
    tree = Tree(new)
    entries = zip(parameter_of(tree, flow.tree), tree.values, Tree(old).values, strict=True)
    return tree.like([numerics.select(present.get(i), x, was) for i, x, was in entries])
