"""Keeping hyperparameters in the state, where they can change without a new compilation."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._chain.chain import Chain, as_transform, checked
from gradtx._chain.flow import Flow
from gradtx._chain.program import Inner, Link, Program, State, States
from gradtx._chain.stage import Stage, Wrapper
from gradtx._chain.transform import Transform
from gradtx._spec import numerics
from gradtx._spec.arguments import Number, kind_of
from gradtx._spec.errors import Misuse, nearest
from gradtx._spec.selectors import Selector
from gradtx._spec.trees import Keys
from gradtx._spec.values import Call, declared
from gradtx._storage.leaf import Leaf


class Injection(Wrapper):
    """A wrapper that keeps hyperparameters of the stages after it in its state."""

    reads_updates = False
    _acts_alone = True

    @property
    def schedules(self) -> Mapping[str, Callable[..., Any]]:
        """By name, the hyperparameters that are functions of its count."""
        raise NotImplementedError


class InjectHyperparams(Injection):
    """Builds the first stages that it governs anew at each step, from the values in its state."""

    factory: Callable[..., Any]
    static: dict[str, Any]
    injected: dict[str, Any]
    dtype: Any

    counted = True
    unscheduled = ("factory",)

    @property
    def schedules(self) -> Mapping[str, Callable[..., Any]]:
        return {name: x for name, x in self.injected.items() if callable(x)}

    def check_start(self, flow: Flow) -> None:
        """Rounding can take a value out of its range: in float32, 1 - 1e-9 is 1."""
        dtype, first = self._dtype(flow), _at(self.injected, 0)
        rounded = {k: float(dtype.type(x)) for k, x in first.items() if isinstance(x, float)}
        try:
            _build(self.factory, self.static | first | rounded)
        except ValueError as error:
            raise Misuse(
                f"it keeps its values in {dtype}, and then {error} Name that argument in "
                "`static_args`, or choose another value."
            ) from None

    def first_transform(self) -> Transform:
        """What it builds at step 0."""
        return _build(self.factory, self.static | _at(self.injected, 0))

    def _dtype(self, flow: Flow) -> np.dtype:
        return flow.scalar_dtype if self.dtype is None else numerics.wide(self.dtype)

    def plan(self, flow: Flow) -> States:
        dtype = self._dtype(flow)
        values = {name: jnp.asarray(x, dtype) for name, x in _at(self.injected, 0).items()}
        scheduled = dict.fromkeys(self.schedules)
        return {"hyperparams": values} | ({"scheduled": scheduled} if scheduled else {})

    def wrap(self, flow: Flow, state: State, inner: Inner) -> tuple[Sequence[Leaf], State]:
        old = state["hyperparams"]
        if set(old) != set(self.injected):
            raise Misuse(f"its hyperparameters are {sorted(self.injected)}, not {sorted(old)}.")
        now = _at(
            {k: x if callable(x) else old[k] for k, x in self.injected.items()}, state["count"]
        )
        rebuild(inner, _build(self.factory, self.static | now))
        return inner(flow), state | {"hyperparams": flow.commit(now, old)}

    def settings(self, flow: Flow) -> dict[Keys, Any]:
        return {("hyperparams", k): None if callable(x) else x for k, x in self.injected.items()}

    @property
    def has_schedule(self) -> bool:
        return bool(self.schedules)


def rebuild(inner: Inner, tx: Transform) -> None:
    """Puts the stages of `tx` in the places of the first ones that `inner` runs."""
    stages = (node.stage for node in tx._program.everything())

    def rebuilt(program: Program) -> Program:
        nodes = []
        for node in program.nodes:
            if node.link and (stage := next(stages, None)):
                node = node.replace(stage=_with_arrays(stage, node.stage))
            nodes.append(node.with_programs(rebuilt))
        return Program(nodes)

    inner.program = rebuilt(inner.program)


def _with_arrays(stage: Stage, old: Stage) -> Stage:
    """The new stage, with its changed numbers as arrays. Eagerly, each would be traced anew."""
    first = old.fields()
    numbers = {k: x for k, x in stage.fields().items() if isinstance(x, float)}
    changed = {k: jnp.asarray(x) for k, x in numbers.items() if not _is_same(first.get(k), x)}
    return stage.replace(**changed)


def _is_same(old: Any, new: float) -> bool:
    return isinstance(old, int | float) and old == new


def _at(values: dict[str, Any], count: object) -> dict[str, Any]:
    return {k: x(jnp.asarray(count, jnp.int32)) if callable(x) else x for k, x in values.items()}


def _build(factory: Callable[..., Any], arguments: dict[str, Any]) -> Transform:
    return as_transform(factory(**arguments), "inject_hyperparams")


def _is_continuous(
    factory: Callable[..., Any], parameter: inspect.Parameter, value: object
) -> bool:
    if value is None or isinstance(value, bool | type | Selector | Transform):
        return False
    if kind := kind_of(declared(factory).get(parameter.name)):
        return isinstance(kind, Number) and kind.schedulable and not kind.whole
    if callable(value):
        return "mask" not in parameter.name and not parameter.name.endswith(("_fn", "labels"))
    if isinstance(value, int):  # A count, unless the signature says otherwise.
        return isinstance(parameter.default, float) or parameter.annotation in (float, "float")
    return isinstance(value, float | jax.Array | np.ndarray | np.generic) and numerics.is_real(
        value
    )


def inject_hyperparams(
    inner_factory: Callable[..., Any],
    static_args: str | Iterable[str] = (),
    hyperparam_dtype: Any = None,
) -> Callable[..., Transform]:
    """Makes a constructor keep its continuous arguments in the state, for `set_hyperparams`.

    Counts, flags, masks and dtypes stay static. The values are at least float32.

    Args:
        static_args: The names of further arguments to leave out of the state.

    Examples:
        >>> tx, w = gradtx.inject_hyperparams(gradtx.sgd)(learning_rate=0.1), jnp.array(0.0)
        >>> state = gradtx.set_hyperparams(tx.init(w), learning_rate=0.5)
        >>> print(tx.step(jnp.array(1.0), state, w)[0])
        -0.5
    """
    if isinstance(inner_factory, Transform) or not callable(inner_factory):
        raise TypeError(
            f"inject_hyperparams takes a constructor, as in inject_hyperparams(adam)(1e-3), not "
            f"{inner_factory!r}."
        )
    signature, label = (
        inspect.signature(inner_factory),
        getattr(inner_factory, "__name__", "factory"),
    )
    fixed = (static_args,) if isinstance(static_args, str) else tuple(static_args)
    for name in fixed:
        if name not in signature.parameters:
            near = nearest(name, signature.parameters)
            raise ValueError(
                f"inject_hyperparams: {label} has no argument {name!r}. Nearest: {near}."
            )

    @functools.wraps(inner_factory)
    def construct(*args: Any, **kwargs: Any) -> Transform:
        bound = signature.bind(*args, **kwargs)
        given: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            is_keywords = signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            given |= value if is_keywords else {name: value}
        bound.apply_defaults()
        static, injected = dict[str, Any](), {}
        for name, value in bound.arguments.items():
            parameter = signature.parameters[name]
            if parameter.kind is parameter.VAR_KEYWORD:
                static |= value
            elif name not in fixed and _is_continuous(inner_factory, parameter, value):
                injected[name] = value
            elif parameter.kind is not parameter.VAR_POSITIONAL or value:
                static[name] = value
        links = _build(inner_factory, static | _at(injected, 0))._links()
        stage = InjectHyperparams(inner_factory, static, injected, hyperparam_dtype)
        tx: Chain = checked((Link(stage, origin="inject_hyperparams"), *links))
        options = {"static_args": fixed or None, "hyperparam_dtype": hyperparam_dtype}
        options = {name: option for name, option in options.items() if option is not None}
        return tx.built_by(
            Call(label, (), given, Call("inject_hyperparams", (inner_factory,), options))
        )

    return construct
