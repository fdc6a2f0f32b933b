"""A chain that runs on our engine, and shows its users Optax's state."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from gradtx._backends.jobs import Backend
from gradtx._chain import driver
from gradtx._chain.applying import apply_updates
from gradtx._chain.foreign import GradientTransformation
from gradtx._chain.plans import blank_state, layout_of, over_arrays
from gradtx._chain.program import Link, Program, States
from gradtx._chain.traits import Trait
from gradtx._chain.transform import Transform
from gradtx._optax import eager, original
from gradtx._optax.finishing import finished_updates
from gradtx._optax.precision import slots_as_in_optax
from gradtx._optax.shapes import Shape, by_link, by_name
from gradtx._spec.arguments import PyTree
from gradtx._spec.axes import varying_axes
from gradtx._spec.errors import Misuse, blaming, quoted, warn
from gradtx._spec.trees import Tree, is_array, longest_prefix
from gradtx._spec.values import Reduced

Recipe = Callable[[], Any]
"""Gives the public call that builds a transform, as `pickle` wants it."""


class Declined(UserWarning):
    """The engine has left a call to Optax."""

    part: "Part"
    why: str


class LeftToOptax(NamedTuple):
    """Why an `update` is Optax's. It is kept on that function, since the pair may be copied."""

    title: str
    why: str
    inner: Sequence[Any]


@dataclasses.dataclass(frozen=True)
class Part:
    """An argument of `chain` or its like, in the two forms in which it can run."""

    tx: Transform
    """Its stages."""
    shape: Shape
    template: Callable[[PyTree], Any]
    """Optax's own `init` for it. Only the shapes of the result are used, where we have values."""
    fallback: Any
    """What Optax's own functions make of the same arguments."""
    is_ours: bool = False
    """Whether it has a stage that Optax lacks, and so can run only on our engine."""
    is_foreign: bool = False
    """Whether it has a stage that we lack."""
    twin: Any = None
    """The same in Optax's code alone, if that gives the same results for float32 leaves."""
    inner: Sequence[Any] = ()
    """The transforms that it was built from."""

    @property
    def uses_engine(self) -> bool:
        # The engine gives a foreign stage float32 leaves, where Optax gives them as they come. So
        # Optax joins such a chain if it can. Its other parts still run on the engine, one by one.
        return self.is_ours or not self.is_foreign


class Adapter(Transform):
    part: Part
    title: str
    is_inner: bool = False
    """Whether it stands in a chain that Optax joins, and that rounds the updates at its end."""

    _shows_stages = False

    @property
    def _is_part(self) -> bool:  # type: ignore[override]
        return self.is_inner or self.part.tx._is_part

    @property
    def _runs_stages(self) -> bool:  # type: ignore[override]
        return self.part.uses_engine

    @functools.cached_property
    def _program(self) -> Program:
        return Program(self.part.tx._program.nodes, as_optax=not self.part.is_ours)

    def init(self, params: PyTree) -> Any:
        if not (self.part.uses_engine and (self.part.is_ours or suits_engine(params))):
            return self.part.fallback.init(params)
        try:
            return self._init(params)
        except (TypeError, ValueError):
            if self.part.is_ours:
                raise
            return self.part.fallback.init(params)  # `update` will say why.

    def _init(self, params: PyTree) -> Any:
        template, arrays = over_arrays(self.part.template, params)
        shapes = jax.eval_shape(template, arrays)
        with blaming(f"{self.title}.init"):
            kept = jax.eval_shape(self._kept, shapes)
            amend = functools.partial(slots_as_in_optax, self._program, kept)
            state = self._as_shown(driver.init(self._program, params, amend), params, shapes)
        # What the engine does not keep, such as the moments of an integer leaf, is Optax's.
        position = {id(x): i for i, x in enumerate(jax.tree.leaves(shapes))}
        wanted = [position[id(x)] for x in jax.tree.leaves(state) if id(x) in position]
        if not wanted:
            return state
        rest = iter(jax.jit(lambda x: [jax.tree.leaves(template(x))[i] for i in wanted])(arrays))
        return jax.tree.map(lambda x: next(rest) if id(x) in position else x, state)

    def _advance(
        self,
        grads: PyTree,
        state: Any,
        params: PyTree,
        extra: Mapping[str, Any],
        apply: bool,
        backend: Backend | None = None,
    ) -> tuple[PyTree, Any]:
        part = self.part
        if results := eager.update(part.twin, part.tx, grads, state, params, extra):
            updates, state = results
            return original.apply_updates(params, updates) if apply else updates, state
        if part.is_ours:
            self._refuse_shards(grads if params is None else params)
        if not part.uses_engine or not (part.is_ours or suits_engine(params, grads, state)):
            return self._by_optax(grads, state, params, extra, apply)
        try:
            program, shape = self._program, part.shape.for_steps()
            states = _completed(program, self._blank, by_name(program, shape.read(state)))
            result, states = super()._advance(grads, states, params, extra, apply, backend)
            return result, shape.write(state, by_link(program, states), params)
        except (TypeError, ValueError) as error:
            if part.is_ours:
                raise
            results = self._by_optax(grads, state, params, extra, apply)
            warning = Declined(
                f"{self.title}: Optax's own code runs this call, since gradtx cannot: {error}"
            )
            warning.part, warning.why = part, str(error)
            warn(warning)
            return results

    def _by_optax(
        self, grads: PyTree, state: Any, params: PyTree, extra: Mapping[str, Any], apply: bool
    ) -> tuple[PyTree, Any]:
        updates, state = self._fallback.update(grads, state, params, **extra)
        if apply or not self._is_part:
            updates = finished_updates(self._program, grads, updates, params)
        return apply_updates(params, updates) if apply else updates, state

    def _refuse_shards(self, tree: PyTree) -> None:
        axes = _mapped_axes(jax.tree.leaves(tree)).difference(self._program.replica_axes)
        if axes:
            raise Misuse(
                f"some leaves vary over {quoted(axes)}. gradtx's own stages would take each for "
                "one array cut into parts, whose norms span the devices, and Optax's for separate "
                "arrays. For the first, use `gradtx.chain`; for the second, `check_vma=False`."
            )

    @functools.cached_property
    def _fallback(self) -> Transform:
        return GradientTransformation(self.part.fallback.init, self.part.fallback.update)

    def _by_stage(self, state: Any) -> States:
        return _completed(self._program, self._blank, self._kept(state))

    def _kept(self, state: Any) -> States:
        return by_name(self._program, self.part.shape.read(state))

    def _as_shown(self, states: States, params: PyTree, old: Any = ...) -> Any:
        if old is ...:
            old = jax.eval_shape(*over_arrays(self.part.template, params))
        return self.part.shape.write(old, by_link(self._program, states), params)

    @functools.cached_property
    def _blank(self) -> States:
        return blank_state(self._program)

    def _links(self) -> tuple[Link, ...]:
        return self.part.tx._links()

    @property
    def _title(self) -> str:
        return self.title

    def __repr__(self) -> str:
        return f"gradtx.optax.{self.title}(...)"

    def __deepcopy__(self, memo: Any) -> "Adapter":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if (recipe := vars(self).get("recipe")) is None:
            return super().__reduce__()
        return operator.attrgetter("init.__self__"), (Reduced(*recipe()),)

    # Optax's transforms are closures, and compare as such.
    __eq__, __hash__ = object.__eq__, object.__hash__


class DropIn(optax.GradientTransformationExtraArgs):
    """Optax's pair of functions, which here are an `Adapter`'s methods."""

    recipe: Recipe | None = None

    def pickle_as(self, recipe: Recipe) -> None:
        self.recipe = recipe
        if adapter := self._transform:
            vars(adapter)["recipe"] = recipe

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.recipe() if self.recipe else super().__reduce_ex__(protocol)

    def __copy__(self) -> "DropIn":
        return self

    def __deepcopy__(self, memo: Any) -> "DropIn":
        return self

    def step(self, grads: PyTree, state: Any, params: PyTree, **extra: Any) -> tuple[PyTree, Any]:
        """`update` and `apply_updates` in one, and often cheaper. Returns params and state."""
        tx = self._transform or GradientTransformation(*self)
        return tx.step(grads, state, params, **extra)

    @property
    def _transform(self) -> Adapter | None:
        """The adapter, unless `_replace` has put in another function."""
        tx = getattr(self.update, "__self__", None)
        return tx if isinstance(tx, Adapter) and tuple(self) == (tx.init, tx.update) else None


def drop_in(part: Part, title: str, inner: Sequence[Any] = ()) -> DropIn:
    return DropIn(*Adapter(dataclasses.replace(part, inner=inner) if inner else part, title))


def as_inner(tx: Any) -> Any:
    """The same transform, with updates that are not rounded to the parameters."""
    adapter = getattr(tx, "_transform", None)
    return DropIn(*adapter.replace(is_inner=True)) if isinstance(adapter, Adapter) else tx


def left_to_optax(tx: Any, title: str, why: str, inner: Sequence[Any] = ()) -> DropIn:
    """One of Optax's own transforms, which the engine cannot take, with the method `step`."""
    init, their_update = optax.with_extra_args_support(tx)

    @functools.wraps(their_update)
    def update(*args: Any, **kwargs: Any) -> Any:
        return their_update(*args, **kwargs)

    vars(update)["left_to_optax"] = LeftToOptax(title, why, inner)
    return DropIn(init, update)


def _completed(program: Program, blank: States, found: States) -> States:
    """Adds the scalars that Optax does not keep. They only report, except for the count."""
    states = dict(found)
    for node in program.walk():
        stage = node.stage
        own: Any = found.get(node.name)
        if groups := node.groups:
            states[node.name] = {
                label: _completed(group, blank[node.name][label], own[label])
                for label, group in groups.items()
            }
        elif isinstance(own, Mapping) and not node.has(Trait.FOREIGN):
            count = {"count": None} if stage.counted else {}
            states[node.name] = {**blank[node.name], **count, **own}
            if stage.has_schedule and states[node.name]["count"] is None:
                raise Misuse(f"Optax's state has no count for the schedule of {node.title}.")
    return states


def suits_engine(params: PyTree, grads: PyTree = None, state: Any = None) -> bool:
    """Whether the engine reads these leaves as Optax does."""
    values = Tree(grads if params is None else params).values
    if _mapped_axes(values):
        return False  # It would take the devices' arrays for parts of one, and join their norms.
    if params is None and _has_integers(Tree(grads), Tree(state)):
        return False  # It takes integers for constants, which only the parameters can tell.
    return any(layout_of(getattr(x, "values", x), ()) for x in values)


def _has_integers(grads: Tree, state: Tree) -> bool:
    """Whether a gradient is an integer, or a slot at the path of one."""
    paths = {keys[::-1]: None for keys in grads.keys if keys}
    pairs = zip(state.keys, state.values, strict=True)
    slots = [x for keys, x in pairs if _is_integer(x) and longest_prefix(keys[::-1], paths)]
    return bool(slots) or any(map(_is_integer, grads.values))


def _mapped_axes(values: list[Any]) -> set[Any]:
    return {axis for x in values if isinstance(x, jax.core.Tracer) for axis in varying_axes(x)}


def _is_integer(x: Any) -> bool:
    return isinstance(x, int) or (is_array(x) and jax.dtypes.issubdtype(x.dtype, np.integer))
