"""Any `(init, update)` pair as a stage."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradtx._backends import hints
from gradtx._backends.jobs import Backend
from gradtx._chain.applying import apply_updates
from gradtx._chain.flow import Flow
from gradtx._chain.order import Place
from gradtx._chain.plans import Opaque
from gradtx._chain.program import Link, States
from gradtx._chain.stage import FACTOR, Stage
from gradtx._chain.traits import ANY_KEYWORD, Trait
from gradtx._chain.transform import Transform
from gradtx._spec import numerics
from gradtx._spec.arguments import PyTree
from gradtx._spec.axes import on_auto_mesh, vary, varying_axes
from gradtx._spec.errors import Misuse, quoted
from gradtx._spec.trees import Keys, Tree, dtype_of, is_array, longest_prefix, parameter_of, unbox
from gradtx._spec.values import Call
from gradtx._storage.leaf import Leaf
from gradtx._storage.residuals import RESIDUALS


class Foreign(Stage):
    """Gives two plain functions a tree of dense, wide leaves, and keeps their state as it is."""

    init_fn: Callable[..., Any]
    update_fn: Callable[..., Any]

    counted = False
    elementwise = False
    _traits = Trait.FOREIGN

    @functools.cached_property
    def _keywords(self) -> frozenset[str]:  # type: ignore[override]
        try:
            parameters = inspect.signature(self.update_fn).parameters.values()
        except ValueError:  # Some built-in callables have none.
            return frozenset({ANY_KEYWORD})
        return frozenset(ANY_KEYWORD if p.kind is p.VAR_KEYWORD else p.name for p in parameters)

    @property
    def maker(self) -> str:
        """The name of the function that made the closure: "scale_by_lbfgs", say."""
        return getattr(self.update_fn, "__qualname__", "").split(".<locals>")[0]

    @property
    def output_units(self) -> str:
        return FACTOR if self.maker in ("scale", "scale_by_schedule") else self.name

    def settings(self, flow: Flow) -> dict[Keys, Any]:
        return injected_values(self.plan(flow), flow.tree)

    def _state_shapes(self, flow: Flow) -> Tree:
        return Tree(self.plan(flow).shapes(flow.tree))

    def _has_slots(self, flow: Flow) -> bool:
        state = self._state_shapes(flow)
        pairs = zip(parameter_of(state, flow.tree), state.values, strict=True)
        return any(at is not None and dtype_of(x) is not None for at, x in pairs)

    def _completes_step(self, flow: Flow) -> bool:
        """Its code cannot be read, so its state has to show that it is an optimizer."""
        has_rate = any("learning_rate" in keys for keys in self._state_shapes(flow).keys)
        return has_rate or self._has_slots(flow)

    def _counts_for_slots(self, flow: Flow) -> bool:
        """Whether it keeps a step count beside slots, which it may then correct by that."""
        return _has_count_and_slots(self._state_shapes(flow), flow.tree)

    def check_order(self, place: Place) -> None:
        is_governed = any(node.has(Trait.ROUNDS_PARAMS) for node in place.before)
        if is_governed or not any(leaf.layout.is_narrow for leaf in place.flow.leaves):
            return
        keys = {key for path in self._state_shapes(place.flow).keys for key in path}
        if not keys.isdisjoint(RESIDUALS.values()):
            raise Misuse(
                "it is a foreign stage, which is given float32 parameters, so the master_weights "
                "inside it would keep nothing. Move that to the outer `gradtx.chain`."
            )

    def plan(self, flow: Flow) -> Opaque:  # type: ignore[override]
        def init(tree: Tree) -> PyTree:
            param = functools.partial(_wide_param, tree)

            def settled(at: int | None, x: Any) -> Any:
                if at is not None and on_auto_mesh(tree.values[at]):
                    return hints.sharded_like(tree.values[at], x)
                # A copy has no weak type, and shares no buffer with a parameter or another entry.
                x = jnp.array(x, x.dtype) if is_array(x) else x
                if at is None:
                    return x
                # `data_parallel` reads off a slot whether its parameter is each device's own.
                own = varying_axes(tree.values[at]) if x.ndim else ()
                return vary(vary(x, flow.scope.unreduced_axes), tuple(own))

            state = Tree(self.init_fn(flow.replace(tree=tree).as_tree(param)))
            return state.like(list(map(settled, parameter_of(state, tree), state.values)))

        return Opaque(init)

    def run(self, flow: Flow, state: Any) -> tuple[Flow, Any]:
        flow.refuse_rows("a foreign stage takes only dense leaves")
        if not flow.has_params and _has_state_for_none(state, flow.tree):
            flow.require_params()  # Only they tell the shape of the zeros to pass instead.
        resting = [x for x in flow.leaves if not x.active or x.present is not None]
        if resting and _has_count_and_slots(Tree(state), flow.tree):
            raise Misuse(
                f"the gradient of {quoted(map(flow.path, resting))} is `None`, but this foreign "
                "stage has one step count for all leaves. Use gradtx's own optimizer after "
                "`count_per_leaf()`, pass zeros, or `freeze` a leaf that is never trained."
            )
        flow = flow.computed()
        grads, params = dense_trees(flow)
        updates, new = call_update(self.update_fn, grads, state, params, flow.extra)
        values = [unbox(node) for node in flow.tree.split(updates, "its updates")]
        leaves = []
        for leaf in flow.leaves:
            value = values[leaf.members[0]] if leaf.active else None
            if value is not None and jnp.shape(value) != leaf.layout.shape:
                raise Misuse(
                    f"it returned shape {jnp.shape(value)} for {flow.path(leaf)!r}, which has "
                    f"shape {leaf.layout.shape}."
                )
            leaves.append(leaf.with_value(value).masked(leaf.present))
        return flow.with_leaves(leaves), flow.commit(_keep_absent(new, state, flow), state)


class _AnyTransformation(type):
    def __instancecheck__(cls, x: object) -> bool:
        if cls is not GradientTransformation:
            return super().__instancecheck__(x)
        return isinstance(x, optax.GradientTransformation)


class GradientTransformation(Transform, metaclass=_AnyTransformation):
    """Makes a transform of two plain functions, `init(params)` and `update(grads, state, params)`.

    On its own it has exactly their state. In a chain, that state is one entry of the chain's.
    As in Optax, every transform passes `isinstance` for this class.

    Examples:
        >>> halve = gradtx.GradientTransformation(
        ...     lambda params: (), lambda g, state, params=None: (g / 2, state)
        ... )
        >>> print(halve.step(jnp.ones(2), (), jnp.zeros(2))[0])
        [0.5 0.5]
    """

    stage: Foreign

    _shows_stages = False
    _runs_stages = False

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

    def _advance(
        self,
        grads: PyTree,
        state: Any,
        params: PyTree,
        extra: Mapping[str, Any],
        apply: bool,
        backend: Backend | None = None,
    ) -> tuple[PyTree, Any]:
        return (self.step if apply else self.update)(grads, state, params, **extra)

    def _by_stage(self, state: Any) -> States:
        return {self.stage.name: state}

    def _as_shown(self, states: States, params: PyTree, old: Any = ...) -> Any:
        return states[self.stage.name]

    def _links(self) -> tuple[Link, ...]:
        return (Link(self.stage, origin=self.stage.maker),)


# Every transform of ours takes further keywords, and hands on those that a function accepts.
GradientTransformationExtraArgs = GradientTransformation


def injected_values(state: Opaque, params: Tree) -> dict[Keys, Any]:
    """`Stage.settings` for the states of Optax's `inject_hyperparams` in foreign state."""
    paths = Tree(state.shapes(params)).keys
    wanted = [i for i, keys in enumerate(paths) if keys[-2:-1] == ("hyperparams",)]
    if not wanted:
        return {}

    def first_values() -> list[jax.Array]:
        zeros = [jnp.zeros(x.shape, x.dtype) if dtype_of(x) else None for x in params.values]
        values = Tree(state.init(Tree(params.like(zeros)))).values
        return [values[i] for i in wanted]

    def is_scheduled(keys: Keys) -> bool:
        schedule = (*keys[:-2], "hyperparams_states", keys[-1])
        return any(path[: len(schedule)] == schedule for path in paths)

    pairs = zip((paths[i] for i in wanted), jax.jit(first_values)(), strict=True)
    return {keys: None if is_scheduled(keys) else x for keys, x in pairs}


def _wide_param(tree: Tree, leaf: Leaf) -> jax.Array:
    return numerics.cast(tree.values[leaf.members[0]], leaf.layout.wide)


def dense_trees(flow: Flow) -> tuple[PyTree, PyTree]:
    """The gradients, with zeros for absent leaves, and the parameters if there are any."""
    grads = flow.as_tree(
        lambda x: x.value if x.active else jnp.zeros(x.layout.shape, x.layout.wide)
    )
    return grads, flow.as_tree(lambda leaf: leaf.wide_param) if flow.has_params else None


def call_update(
    update: Callable[..., Any], grads: PyTree, state: Any, params: PyTree, extra: Mapping[str, Any]
) -> Any:
    """Calls a foreign `update` with those keyword arguments that it takes."""
    if extra:
        parameters = inspect.signature(update).parameters
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            extra = {key: value for key, value in extra.items() if key in parameters}
    return update(grads, state, params, **extra)


def _has_count_and_slots(state: Tree, params: Tree) -> bool:
    arrays = zip(parameter_of(state, params), state.values, strict=True)
    has_slots = any(at is not None and dtype_of(x) is not None for at, x in arrays)
    integers = [x for x in state.values if is_array(x) and x.dtype == jnp.int32]
    return has_slots and any(x.shape == () for x in integers)


def _has_state_for_none(state: PyTree, grads: Tree) -> bool:
    absent = {keys[::-1]: x for keys, x in zip(grads.keys, grads.values, strict=True) if x is None}
    tree = Tree(state if absent else None)
    pairs = zip(tree.keys, tree.values, strict=True)
    return any(is_array(x) and longest_prefix(keys[::-1], absent) for keys, x in pairs)


def _keep_absent(new: PyTree, old: PyTree, flow: Flow) -> PyTree:
    """Keeps the old state of the leaves that have no gradient."""
    present: dict[int | None, jax.Array | None] = {
        leaf.members[0]: leaf.present if leaf.active else jnp.array(False)
        for leaf in flow.leaves
        if not leaf.active or leaf.present is not None
    }
    if not present:
        return new
    tree = Tree(new)
    entries = zip(parameter_of(tree, flow.tree), tree.values, Tree(old).values, strict=True)
    return tree.like([numerics.select(present.get(i), x, was) for i, x, was in entries])
