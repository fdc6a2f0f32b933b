"""A factor for each leaf, or for each layer of a stacked one."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._backends.jobs import PerLayer
from gradtx._chain.flow import Flow
from gradtx._chain.order import Place
from gradtx._chain.program import State, States
from gradtx._chain.stage import Stage, refuse
from gradtx._chain.traits import Trait
from gradtx._chain.transform import Transform
from gradtx._spec import numerics
from gradtx._spec.arguments import Hyper, Kind, Numbers, Real, wrong_type
from gradtx._spec.errors import Misuse, quoted
from gradtx._spec.selectors import Selector, is_function, per_position, select
from gradtx._spec.trees import Tree
from gradtx._spec.values import constructor
from gradtx._storage.broadcasts import aligned, arranged
from gradtx._storage.leaf import Leaf
from gradtx._transforms.scaling import UNDONE

_FACTOR = Numbers()


class ScaleByPath(Stage):
    factors: Any
    default: Hyper

    unscheduled = ("factors",)
    _traits = Trait.IS_FACTOR
    ignores_state = True

    @property
    def has_schedule(self) -> bool:
        given = self.factors.values() if _is_table(self.factors) else [self.factors]
        return super().has_schedule or any(map(callable, jax.tree.leaves(list(given))))

    def check_order(self, place: Place) -> None:
        refuse(place.after, lambda stage: stage._normalizes, UNDONE)

    def plan(self, flow: Flow) -> States:
        self.at(np.int32(0))._by_position(flow, np.int32(0))
        return {}

    def run(self, flow: Flow, state: State) -> tuple[Flow, State]:
        factors = self._by_position(flow, state["count"])
        return flow.with_leaves(_scaled(leaf, factors) for leaf in flow.leaves), state

    def _by_position(self, flow: Flow, count: object) -> dict[int, Any]:
        """For each leaf of the flow, its factor: a scalar, or an array of the leaf's rank."""
        given, values = self._given(flow.shown), dict[int, Any]()

        def value_of(factor: Any, path: str) -> Any:
            if id(factor) not in values:  # Many leaves share one.
                x = _FACTOR.check(factor, f"scale_by_path: the factor of {path!r}")
                x = jnp.asarray(x(jnp.asarray(count))) if callable(x) else x
                values[id(factor)] = x if isinstance(x, jax.Array) else np.asarray(x)
            return values[id(factor)]

        found = {}
        for leaf in flow.leaves:
            for at in leaf.members:
                path = flow.tree.paths[at]
                x = value_of(self.default if given[at] is None else given[at], path)
                shape = leaf.layout.shape
                found[at] = aligned(x, shape, path, "the factor", True) if x.shape else x
        return found

    def _given(self, tree: Tree) -> list[Any]:
        """For each position in the tree, what `factors` has for it, or `None`."""
        top_level = {keys[0] for keys in tree.keys if keys}
        is_nested = any(len(keys) > 1 for keys in tree.keys)
        if not _is_table(self.factors) or (is_nested and set(self.factors) == top_level):
            return per_position(self.factors, tree, "the tree of factors")
        claims: list[list[Any]] = [[] for _ in tree.values]
        present = [at for at, x in enumerate(tree.values) if x is not None]
        for key in self.factors:
            matches = (key if isinstance(key, Selector) else select(key)).matches(tree)
            if present and not any(matches):
                raise Misuse(f"{key!r} selects no parameter.")
            for at in (at for at in present if matches[at]):
                claims[at].append(key)
        if rivals := next((keys for keys in claims if len(keys) > 1), None):
            paths = quoted(tree.paths[at] for at in present if claims[at] == rivals)
            raise Misuse(
                f"{quoted(rivals)} overlap: each of them selects {paths}. Narrow one, as in "
                "`select(a) & ~select(b)`, or chain two stages to multiply their factors."
            )
        return [self.factors[keys[0]] if keys else None for keys in claims]


def _scaled(leaf: Leaf, factors: dict[int, Any]) -> Leaf:
    own, layout = [factors[at] for at in leaf.members], leaf.layout
    if all(isinstance(x, np.ndarray) and (x == 1).all() for x in own):
        return leaf
    if not own[0].shape and all(x is own[0] for x in own):
        return leaf.map(_times, own[0])
    factor = own[0]
    if layout.stack:
        xp: Any = np if all(isinstance(x, np.ndarray) for x in own) else jnp
        shape = np.broadcast_shapes((1,) * len(layout.shape), *(x.shape for x in own))
        factor = xp.stack([xp.broadcast_to(x, shape) for x in own])
    factor = arranged(factor, layout, leaf.rows)
    if factor.shape[0] > 1:
        return leaf.map(_times_by_layer, PerLayer(factor))
    return leaf.map(_times, factor)


def _times_by_layer(update: jax.Array, factor: PerLayer) -> jax.Array:
    return _times(update, factor.array)


def _times(update: jax.Array, factor: Any) -> jax.Array:
    return numerics.scaled(update, factor, update.dtype)


def _is_table(factors: object) -> bool:
    """Whether these may be patterns or selectors, each with one factor."""
    if not isinstance(factors, dict):
        return False
    return all(isinstance(key, str | Selector) and _is_one(x) for key, x in factors.items())


def _is_one(factor: Any) -> bool:
    if isinstance(factor, list):  # An array, as a config has it.
        return all(map(_is_one, factor))
    return jax.tree_util.all_leaves([factor])


class FactorsKind(Kind):
    def check(self, value: object, where: str) -> Any:
        check = functools.partial(_FACTOR.check, where=f"{where}: each factor")
        if is_function(value) and not isinstance(value, Selector):
            return value
        if isinstance(value, Mapping) and any(isinstance(key, Selector) for key in value):
            if not _is_table(dict(value)):
                raise wrong_type(where, "a dict from patterns and selectors to factors", value)
            return {key: check(x) for key, x in value.items()}
        if value is None or isinstance(value, Selector | str):
            raise wrong_type(where, "a dict from patterns to factors, or a tree of factors", value)
        return jax.tree.map(check, value)


@constructor
def scale_by_path(factors: Annotated[Any, FactorsKind()], default: Real = 1.0) -> Transform:
    """Multiplies each leaf by its own factor. After an optimizer, that gives it its own rate.

    A factor is a number, a schedule or an array. An array lines up with the leaf's first axes, so
    a vector has one number for each stacked layer.

    Args:
        factors: A dict from patterns or selectors to factors. Each must match some leaf, and no
            two the same one. Or a tree of factors, a prefix of one, or a function that makes one.
        default: The factor of the other leaves.

    Examples:
        >>> factors = gradtx.scale_by_path({"layers/*": np.array([0.25, 0.5]), "head": 2.0})
        >>> tx = gradtx.chain(gradtx.sgd(1.0), factors)
        >>> grads = {"layers": {"w": jnp.ones((2, 2))}, "head": jnp.ones(())}
        >>> updates, _ = tx.update(grads, tx.init(grads))
        >>> print(updates["layers"]["w"].tolist(), updates["head"])
        [[-0.25, -0.25], [-0.5, -0.5]] -2.0
    """
    return ScaleByPath(factors, default)
