"""The two kinds of link in a chain: a stage, and a wrapper, which governs the stages after it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._chain.flow import Flow, Scope
from gradtx._chain.order import Place
from gradtx._chain.program import Inner, Link, Node, Program, State, States
from gradtx._chain.traits import Trait
from gradtx._chain.transform import Transform
from gradtx._spec.axes import Axes
from gradtx._spec.errors import Misuse
from gradtx._spec.trees import Keys, Tree
from gradtx._storage.leaf import Leaf
from gradtx._storage.param_rounding import Rounding

NOTHING_TO_CONTROL = (
    "it controls the stages after it in the same `gradtx.chain`, but there is no optimizer among "
    "them. Put it before the optimizer, inside any `masked` or group that holds that. In Optax's "
    "own `chain` it cannot reach the others: use `gradtx.chain` or `gradtx.optax.chain`."
)

FACTOR = "factor"
"""The `output_units` of any stage that multiplies by a number, such as a learning rate."""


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
    ignores_state = False
    """Whether its result owes nothing to its state, unless it has a schedule."""

    # These are private so that they cannot clash with the fields of a user's `Rule`.
    _traits = Trait.NONE
    _broadcasts = tuple[str, ...]()
    """The fields and scalars that may be arrays, which then broadcast against each leaf."""
    _keywords = frozenset[str]()
    """The keyword arguments of `update` that it reads."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" not in cls.__dict__:
            cls.name = "".join("_" * c.isupper() + c.lower() for c in cls.__name__).lstrip("_")

    def plan(self, flow: Flow) -> States:
        """The entries of its state: each a scalar's first value or a `SlotPlan`."""
        return {}

    def run(self, flow: Flow, state: State) -> tuple[Flow, State]:
        """The new flow and state. Scalars must pass through `flow.commit`, metrics aside."""
        raise NotImplementedError

    def check_order(self, place: Place) -> None:
        """Raises `Misuse` if it could run in this place, but not do what anyone means by it."""

    def check_start(self, flow: Flow) -> None:
        """Raises `Misuse` if a new run should not start on these leaves. Only `init` calls it."""

    def routes(self, tree: Tree) -> Sequence[Hashable] | None:
        """For each position in the tree, how it is treated, if not all alike."""
        return None

    def idle(self, state: State) -> State:
        """Its state after a call in which a wrapper did not run it."""
        return state

    @property
    def output_units(self) -> str:
        """A name for how it changes the size or the sign of what passes. Empty if it does not.

        Slots are only loaded where the stages before them do what they did when they were saved.
        """
        return "" if self.passes_gradient else self.name

    def slot_units(self, route: Hashable) -> str | None:
        """The settings, in words, that decide what a leaf's slots mean. A load compares them.

        `None` if its slots are not made of gradients, so that the stages before it do not matter.
        """
        return ""

    @property
    def depends_on_count(self) -> bool:
        """Whether slots that have missed steps give wrong results, as Adam's do."""
        return False

    def settings(self, flow: Flow) -> dict[Keys, Any]:
        """The first values of those entries in its state that are hyperparameters.

        If one has changed since a save, the new value wins. `None` stands for a schedule.
        """
        return {}

    def is_disposable(self, scalars: Mapping[str, np.ndarray]) -> bool:
        """Whether, with these scalars in its state, nothing is lost if its slots come or go."""
        return False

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

    def _schedules(self) -> dict[str, Callable[..., Any]]:
        return {
            name: field
            for name, field in self.fields().items()
            if callable(field) and not isinstance(field, type) and name not in self.unscheduled
        }

    @property
    def has_schedule(self) -> bool:
        return self.counted and bool(self._schedules())

    def at(self, count: jax.typing.ArrayLike) -> Self:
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
    reads_updates: ClassVar[bool] = True
    """Whether it reads or changes what the stages after it return. If it does not, they may apply
    their updates themselves, which can save a pass over the parameters."""

    _acts_alone = False
    """Whether it does anything of use with no stage to govern."""

    def configure(self, scope: Scope) -> Scope:
        """The scope of the stages that it governs. It is called when the chain is built."""
        return scope

    @staticmethod
    def rewrite(program: Program) -> Program:
        """The whole program, with any stages that wrappers of this class need elsewhere in it."""
        return program

    def arrange(self, flow: Flow, inner: Program) -> Flow:
        """The flow that the stages it governs see. `init` calls this on leaves without values."""
        return flow

    def plan_for(self, flow: Flow, inner: Program) -> States:
        """`plan`, for a stage whose state depends on those that it governs."""
        return self.plan(flow)

    def wrap(self, flow: Flow, state: State, inner: Inner) -> tuple[Sequence[Leaf], State]:
        """Calls `inner` on a flow of its choosing. Returns the leaves and its own new state."""
        return inner(self.arrange(flow, inner.program)), state

    def check_order(self, place: Place) -> None:
        if not (place.governed or self._acts_alone):
            raise Misuse(NOTHING_TO_CONTROL)

    def groups(self) -> Mapping[Hashable, Transform]:
        """The transforms that it holds, by label."""
        return {}

    def divide(self, flow: Flow) -> dict[Hashable, Flow]:
        """The flow that each of `groups` sees."""
        return {}

    def rounding(self, dtype: np.dtype, state: State, default: Rounding) -> Rounding | None:
        """Under `Trait.ROUNDS_PARAMS`, how to round a parameter. `None` if the stage does it."""
        return default

    @property
    def averages_over(self) -> Axes:
        """The mapped axes over which it averages gradients."""
        return ()


def refuse(nodes: Sequence[Node], clashes: Callable[[Stage], bool], message: str) -> None:
    """Raises `message`, with a stage's title for `{}`, if `clashes` holds for that stage."""
    for node in nodes:
        if clashes(node.stage):
            raise Misuse(message.format(node.title))


def reshapes_update(stage: Stage) -> bool:
    """Whether a stage may clip or rescale an update that was meant to be final."""
    return not (stage.governs or Trait.AFTER_STEP in stage._traits)
