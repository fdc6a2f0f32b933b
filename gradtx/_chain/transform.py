"""The protocol that users see, and the two ways to implement it: a stage and a wrapper."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax.numpy as jnp

from gradtx._backends.eager import without_garbage_collection
from gradtx._chain import driver
from gradtx._chain.flow import Flow
from gradtx._chain.order import Place
from gradtx._chain.program import Inner, Link, Node, Program, States
from gradtx._chain.traits import Trait
from gradtx._spec.arguments import PyTree
from gradtx._spec.errors import Misuse, blaming
from gradtx._spec.trees import Tree
from gradtx._spec.values import Value
from gradtx._storage.leaf import Leaf

NOTHING_TO_CONTROL = (
    "it controls the stages after it in the same `gradtx.chain`, but there is no optimizer among "
    "them. Put it before the optimizer, inside any `masked` or group that holds that. In Optax's "
    "own `chain` it cannot reach the others: use `gradtx.chain` or `gradtx.optax.chain`."
)


class Transform(Value):
    """An optimizer or a part of one: a frozen value with pure `init`, `update` and `step`.

    Examples:
        >>> tx, params = gradtx.sgd(0.5), jnp.ones(2)
        >>> params, state = tx.step(jnp.array([1.0, 2.0]), tx.init(params), params)
        >>> print(params)
        [0.5 0. ]
    """

    _shows_stages = True
    """Whether users see its state as the engine has it."""
    _is_part = False
    """Whether more stages follow elsewhere, so that `update` must not round to the parameters."""

    def init(self, params: PyTree) -> Any:
        """The first state for `params`: a dict by stage name."""
        with blaming(f"{self._title}.init"):
            return driver.init(self._program, params)

    def update(
        self, updates: PyTree, state: Any, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, Any]:
        """Turns gradients into updates for `apply_updates`. Returns them and the new state.

        Complex gradients from `jax.grad` must be conjugated first, here and for `step`.
        """
        with blaming(f"{self._title}.update"), without_garbage_collection():
            return self._advance(updates, state, params, extra, apply=False)

    def step(self, grads: PyTree, state: Any, params: PyTree, **extra: Any) -> tuple[PyTree, Any]:
        """`update` and `apply_updates` in one, and sometimes cheaper. Returns params and state."""
        with blaming(f"{self._title}.step"), without_garbage_collection():
            return self._advance(grads, state, params, extra, apply=True)

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        return iter((self.init, self.update))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Optax's wrappers drop the keywords of `update` unless `isinstance` finds their own class.
        # That is a named tuple, so a true subclass would be a pytree. `isinstance` also asks here.
        # Only code that is after Optax's class gets that answer: Flax, Equinox and `dataclasses`
        # would take the transform for a tuple.
        theirs = getattr(sys.modules.get("optax"), "GradientTransformationExtraArgs", None)
        return theirs if theirs and _asks_for(theirs, sys._getframe(1)) else type(self)

    def _links(self) -> tuple[Link, ...]:
        raise NotImplementedError

    def _advance(
        self,
        grads: PyTree,
        state: Any,
        params: PyTree,
        extra: Mapping[str, Any],
        apply: bool,
        scheduler: Any = None,
    ) -> tuple[PyTree, Any]:
        if apply:
            return driver.step(self._program, grads, state, params, extra, scheduler)
        return driver.update(self._program, grads, state, params, extra, self._is_part)

    def _by_stage(self, state: Any) -> States:
        """Its state as the engine has it: a dict by stage name."""
        return state

    def _as_shown(self, states: States, params: PyTree, old: Any = ...) -> Any:
        """The inverse of `_by_stage`, in the containers of `old` if that is given."""
        return states

    @property
    def _title(self) -> str:
        return self.call.name if self.call else type(self).__name__

    @functools.cached_property
    def _program(self) -> Program:
        return Program.of(self._links())


class Stage(Transform):
    """One link of a chain, which sees all the leaves. Its fields are its hyperparameters."""

    name: ClassVar[str]
    """Its key in the state. The default is the name of the class, in snake case."""
    stateless: ClassVar[bool] = False
    counted: ClassVar[bool] = True
    """Whether the chain keeps a `count` in its state, and reads its schedules at that count."""
    unscheduled: ClassVar[tuple[str, ...]] = ("mask",)
    """The fields that may be callable without being schedules."""
    elementwise: ClassVar[bool] = True
    """Whether it works on any part of a leaf, as opposed to needing whole arrays."""
    passes_gradient: ClassVar[bool | None] = None
    """Whether what comes out is still the gradient, clipped or rescaled at most. `None` means that
    it is if the stage keeps no slots and an optimizer is still to come."""
    governs: ClassVar[bool] = False
    reads_updates: ClassVar[bool] = True
    """Whether a wrapper reads or changes what the stages after it return. If it does not, they may
    apply their updates themselves, which can save a pass over the parameters."""

    # These are private so that they cannot clash with the fields of a user's `Rule`.
    _traits = Trait.NONE
    _broadcasts = tuple[str, ...]()
    """The fields and scalars that may be arrays, which then broadcast against each leaf."""
    _memoryless = False
    """Whether its result owes nothing to its state, unless it has a schedule."""
    _keywords = frozenset[str]()
    """The keyword arguments of `update` that it reads."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" not in cls.__dict__:
            cls.name = "".join("_" * c.isupper() + c.lower() for c in cls.__name__).lstrip("_")

    def plan(self, flow: Flow) -> States:
        """The entries of its state: each a scalar's first value or a `SlotPlan`."""
        return {}

    def run(self, flow: Flow, state: Any) -> tuple[Flow, Any]:
        """The new flow and state. Scalars must pass through `flow.commit`, metrics aside."""
        raise NotImplementedError

    def check(self, before: Sequence[Node], after: Sequence[Node]) -> None:
        """Raises `Misuse` if it cannot work between these stages, or govern those `after`."""

    def check_beyond(self, later: Sequence[Node]) -> None:
        """The same for the stages that follow a wrapper's scope or group."""

    def check_order(self, place: Place) -> None:
        """Raises `Misuse` if it could run in this place, but not do what anyone means by it."""

    def check_start(self, flow: Flow) -> None:
        """Raises `Misuse` if a new run should not start on these leaves. Only `init` calls it."""

    def routes(self, tree: Tree) -> Sequence[Hashable] | None:
        """For each position in the tree, how it is treated, if not all alike."""
        return None

    def idle(self, state: Any) -> Any:
        """Its state after a call in which a wrapper did not run it."""
        return state

    def _requires(self, keyword: str, flow: Flow) -> bool:
        """Whether it is known to read this keyword."""
        return keyword in self._keywords

    def _has_slots(self, flow: Flow) -> bool:
        """Whether it keeps arrays for each parameter."""
        return False

    @property
    def descends(self) -> bool:
        """Whether it turns a direction of ascent into the update to add."""
        return False

    @property
    def _negates(self) -> bool | None:
        """`descends`, or `None` where that cannot be told, as of someone else's code."""
        is_ours = type(self).__module__.startswith("gradtx.") and Trait.FOREIGN not in self._traits
        return self.descends or (False if is_ours else None)

    def _completes_step(self, flow: Flow) -> bool:
        """Whether what it returns is taken for the update to add."""
        return bool(self._negates)

    @property
    def _normalizes(self) -> bool:
        """Whether it divides by the gradient's size, and so undoes any factor before it."""
        return False

    @property
    def averages_over(self) -> tuple[Hashable, ...]:
        """The mapped axes over which it averages gradients."""
        return ()

    def groups(self) -> dict[Any, Program]:
        """The programs that it holds, by label. Their states are nested in its own."""
        return {}

    def divide(self, flow: Flow) -> dict[Any, Flow]:
        """The flow that each of `groups` sees."""
        return {}

    def arrange(self, flow: Flow, inner: Program) -> Flow:
        """The flow that the stages it governs see. `init` calls this on leaves without values."""
        return flow

    def _schedules(self) -> dict[str, Callable[..., Any]]:
        return {
            name: field
            for name, field in self.fields().items()
            if callable(field) and not isinstance(field, type) and name not in self.unscheduled
        }

    @property
    def has_schedule(self) -> bool:
        return self.counted and bool(self._schedules())

    def at(self, count: Any) -> Self:
        """The stage with each schedule replaced by its value at `count`."""
        values = {name: jnp.asarray(f(count)) for name, f in self._schedules().items()}
        for name, value in values.items():
            if value.shape != () and name not in self._broadcasts:
                raise Misuse(f"the schedule for `{name}` gave shape {value.shape}, not a scalar.")
        return self.replace(**values) if values else self

    def _links(self) -> tuple[Link, ...]:
        return (Link(self, origin=self._title if self.call else ""),)


class Wrapper(Stage):
    """A stage that decides how the stages after it run."""

    governs = True
    counted = False
    passes_gradient = True
    _acts_alone = False
    """Whether it does anything of use with no stage to govern."""

    def check_order(self, place: Place) -> None:
        if not (place.governed or self._acts_alone):
            raise Misuse(NOTHING_TO_CONTROL)

    def plan_for(self, flow: Flow, inner: Program) -> States:
        """`plan`, for a stage whose state depends on those that it governs."""
        return self.plan(flow)

    def wrap(self, flow: Flow, state: Any, inner: Inner) -> tuple[Sequence[Leaf], Any]:
        """Calls `inner` on a flow of its choosing. Returns the leaves and its own new state."""
        return inner(self.arrange(flow, inner.program)), state


def _asks_for(cls: type, frame: types.FrameType) -> bool:
    """Whether the code in `frame` names `cls` or its base, or, as type checkers do, holds them."""
    if str(frame.f_globals.get("__name__")).startswith("gradtx."):
        return False
    wanted = cls.__mro__[:2]
    if any(x.__name__ in frame.f_code.co_names for x in wanted):
        return True
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return False  # A module may have imported the class for any reason.
    held = [x for value in frame.f_locals.values() for x in _alternatives(value)]
    return any(x is option for x in held for option in wanted)


def _alternatives(x: Any) -> tuple[Any, ...]:
    """The classes in an argument of `isinstance`."""
    return x.__args__ if type(x) is types.UnionType else x if type(x) is tuple else (x,)


def refuse(nodes: Sequence[Node], clashes: Callable[[Any], bool], message: str) -> None:
    """Raises `message`, with a stage's title for `{}`, if `clashes` holds for that stage."""
    for node in nodes:
        if clashes(node.stage):
            raise Misuse(message.format(node.title))


def refuse_trait(nodes: Sequence[Node], traits: Trait, message: str) -> None:
    refuse(nodes, lambda stage: bool(stage._traits & traits), message)


def reshapes_update(stage: Stage) -> bool:
    """Whether a stage may clip or rescale an update that was meant to be final."""
    return not (stage.governs or stage.groups() or Trait.AFTER_STEP in stage._traits)


def refuse_spanning(nodes: Sequence[Node]) -> None:
    message = "{} acts on the whole tree, so it cannot be in a group. Put it earlier in the chain."
    refuse_trait(nodes, Trait.SPANS_TREE, message)
