"""Optax's `inject_hyperparams` as a stage. Optax's own code still keeps the values."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradtx._chain.chain import checked
from gradtx._chain.flow import Flow
from gradtx._chain.foreign import injected_values
from gradtx._chain.plans import Opaque
from gradtx._chain.program import Inner, Link
from gradtx._optax import eager, original
from gradtx._optax.adapter import DropIn, Part, drop_in, left_to_optax
from gradtx._optax.combinators import HOLDS_FOREIGN, part_of
from gradtx._optax.shapes import Wrapping
from gradtx._optax.stand_ins import building_optaxs, in_place_of
from gradtx._spec.arguments import PyTree
from gradtx._spec.errors import Misuse
from gradtx._spec.trees import Keys
from gradtx._spec.values import Call
from gradtx._storage.leaf import Leaf
from gradtx._wrappers.injection import Injection, rebuild

_TITLE = "inject_hyperparams"


class Injected(Injection):
    keeper: Any
    """Optax's wrapper round nothing. It has the values in its state, and runs their schedules."""
    build: Callable[[dict[str, Any]], Part]
    functions: dict[str, Callable[..., Any]]

    @property
    def schedules(self) -> Mapping[str, Callable[..., Any]]:
        return self.functions

    def plan(self, flow: Flow) -> Any:
        # Optax gives the values the parameters' dtype, and in bfloat16 0.999 is one.
        return Opaque(lambda tree: self.keeper.init(jnp.zeros((), flow.scalar_dtype)))

    def settings(self, flow: Flow) -> dict[Keys, Any]:
        return injected_values(self.plan(flow), flow.tree)

    def wrap(self, flow: Flow, state: Any, inner: Inner) -> tuple[Sequence[Leaf], Any]:
        _, new = self.keeper.update(None, state, jnp.zeros((), flow.scalar_dtype), **flow.extra)
        rebuild(inner, self.build(new.hyperparams).tx)
        return inner(flow), flow.commit(new, state)


class _Kept(Wrapping):
    def _read_own(self, state: Any) -> Any:
        return state._replace(inner_state=optax.EmptyState())

    def _write_own(self, old: Any, own: Any, params: PyTree) -> Any:
        return own


def _stage_types(part: Part) -> list[type]:
    return [type(node.stage) for node in part.tx._program.everything()]


def _or_twin(tx: Any, twin: Any, inner: Part) -> Any:
    def update(updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        results = eager.update(twin, inner.tx, updates, state, params, extra)
        return results or tx.update(updates, state, params, **extra)

    return tx if twin is None else tx._replace(update=functools.wraps(tx.update)(update))


@in_place_of(original.inject_hyperparams)
def inject_hyperparams(
    inner_factory: Callable[..., Any],
    static_args: str | Iterable[str] = (),
    hyperparam_dtype: Any = None,
) -> Callable[..., Any]:
    static_args = [static_args] if isinstance(static_args, str) else list(static_args)
    theirs = original.inject_hyperparams(inner_factory, static_args, hyperparam_dtype)
    make_twin = original.inject_hyperparams(
        building_optaxs(inner_factory), static_args, hyperparam_dtype
    )
    nothing = functools.wraps(inner_factory)(lambda **_: original.identity())
    make_keeper = original.inject_hyperparams(nothing, static_args, hyperparam_dtype)

    options = {"static_args": static_args, "hyperparam_dtype": hyperparam_dtype}
    maker = Call(_TITLE, (inner_factory,), options, package="gradtx.optax")

    @functools.wraps(inner_factory)
    def construct(*args: Any, **kwargs: Any) -> Any:
        built = injected(*args, **kwargs)
        built.pickle_as(Call(_TITLE, args, kwargs, maker).reduce)
        return built

    def injected(*args: Any, **kwargs: Any) -> DropIn:
        by_optax = theirs(*args, **kwargs)
        keeper: Any = make_keeper(*args, **kwargs)
        bound = inspect.signature(inner_factory).bind(*args, **kwargs)
        bound.apply_defaults()

        def make(values: dict[str, Any]) -> Any:
            return inner_factory(**bound.arguments | values)

        def build(values: dict[str, Any]) -> Part:
            part = part_of(make(values))
            if _stage_types(part) != _stage_types(first):
                raise Misuse("a hyperparameter has left the range that gradtx accepts.")
            return part

        try:
            values = keeper.init(jnp.zeros(())).hyperparams
            inner = [make(values)]
            first = part_of(inner[0])
            jax.eval_shape(lambda values: build(values) and None, values)
        except (TypeError, ValueError) as error:  # As where a count cannot be a traced value.
            return left_to_optax(by_optax, _TITLE, str(error))
        # Outside `jit` the inner transforms are built at each step, which is quicker for Optax's.
        twin = None if first.twin is None else make_twin(*args, **kwargs)
        if first.is_foreign and not first.is_ours:
            return left_to_optax(_or_twin(by_optax, twin, first), _TITLE, HOLDS_FOREIGN, inner)

        def template(params: PyTree) -> Any:
            return keeper.init(jnp.zeros(()))._replace(inner_state=first.template(params))

        functions = {k: x for k, x in bound.arguments.items() if k in values and callable(x)}
        stage = Injected(keeper, build, functions)
        tx = checked([Link(stage, origin=_TITLE), *first.tx._links()])
        shape = _Kept(stage, first.shape, "inner_state")
        part = Part(tx, shape, template, by_optax, first.is_ours, first.is_foreign, twin)
        return drop_in(part, _TITLE, inner)

    return construct


@in_place_of(original.inject_stateful_hyperparams)
def inject_stateful_hyperparams(*args: Any, **kwargs: Any) -> Any:
    original.inject_stateful_hyperparams(*args, **kwargs)  # It warns that it is deprecated.
    return inject_hyperparams(*args, **kwargs)
