"""The class in which an optimizer's mathematics is written."""

import contextlib
import functools
import inspect
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._chain.flow import Flow
from gradtx._chain.leaf_counts import LeafCounts, leaf_plans, leaf_slots, refuse_resting_leaves
from gradtx._chain.operation import Scalars
from gradtx._chain.periodic import run_if_due
from gradtx._chain.program import State, States
from gradtx._chain.runner import RuleRunner, storage_for
from gradtx._chain.stage import Stage
from gradtx._chain.views import LeafView, Slots
from gradtx._spec import numerics
from gradtx._spec.arguments import check_not_flushed
from gradtx._spec.errors import Misuse, blaming
from gradtx._storage.leaf import Leaf
from gradtx._storage.slots import Slot, SlotPlan, materialize

# A field of one of these names would hide a method that the engine calls.
_RESERVED = {
    *("slots", "carried", "scalars", "apply", "reaches", "routes", "stacked_axes", "slot_units"),
    *("plan", "run", "at", "check_order", "check_start", "fields", "settings", "is_disposable"),
    "periodic_update",
}


def _check_entries(names: Sequence[str]) -> None:
    for name in names:
        if name == "count" or names.count(name) > 1:
            owner = "the step count" if name == "count" else "a slot and a carried scalar"
            raise Misuse(f"{name!r} is the name of {owner} in its state. Rename it.")


class Rule(Stage):
    """The mathematics of an optimizer, written for one array.

    A subclass declares its hyperparameters as fields, as a dataclass does, and is frozen. A field
    may hold a schedule, which the methods see as its current value. The engine supplies the tree,
    float32 arithmetic, skipped steps, compressed state, sparse rows, shards and packing.

    Attributes:
        elementwise: `apply` treats each element on its own, or reduces only through `leaf`. Such
            a rule also runs on shards and rows.
        sparse: It makes sense to leave out the rows that have no gradient. Set it to `False` for
            a rule that reads all of the parameter or must visit every row at every step.
        batched: The rule multiplies matrices. So it is applied to small parameters of one shape at
            once, and under `data_parallel` each matrix is worked on by one replica.
        descends: `apply` returns the update to add, with its own learning rate and sign. `update`
            then rounds for half-precision parameters, as it does after a learning rate.

    Examples:
        >>> class Momentum(gradtx.Rule):
        ...     decay: float = 0.9
        ...     elementwise = True
        ...
        ...     def slots(self):
        ...         return {"velocity": gradtx.Slot()}
        ...
        ...     def apply(self, g, slots, scalars, leaf):
        ...         slots["velocity"] = self.decay * slots["velocity"] + g
        ...         return slots["velocity"]
        >>> tx = gradtx.chain(Momentum(), gradtx.scale_by_learning_rate(0.1))
        >>> sorted(tx.init(jnp.ones(3))["momentum"])
        ['count', 'velocity']
    """

    elementwise: ClassVar[bool] = False
    sparse: ClassVar[bool] = True
    batched: ClassVar[bool] = False

    _carried_by_leaf = tuple[str, ...]()
    """Those of `carried` that belong to a leaf's own history, as its count does."""

    def __init_subclass__(cls) -> None:
        for name in inspect.get_annotations(cls):
            if name in _RESERVED:
                raise TypeError(
                    f"{cls.__name__}: the field `{name}` would hide `Rule.{name}`. Rename it."
                )
        super().__init_subclass__()
        # What a rule declares may depend on its fields. Then `plan` is the first to see it.
        declared: list[str] = []
        with contextlib.suppress(Exception):
            declared += cls.slots(cls.__new__(cls))
        with blaming(cls.__name__):
            _check_entries(declared)

    def slots(self) -> dict[str, Slot]:
        """The arrays to keep for each parameter."""
        return {}

    def carried(self) -> Scalars:
        """The `scalars` to keep in the state between steps, by name, with their initial values."""
        return {}

    def scalars(self, t: jax.Array, last: Scalars) -> Scalars:
        """Values that all leaves share at step `t` = 1.0, 2.0, …; `last` has the carried ones."""
        return last

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        """Assigns the new slots of one parameter, and returns its transformed gradient."""
        raise NotImplementedError

    def measure(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> Scalars:
        """An optional pass before `apply`. What it returns is summed over all parameters."""
        return {}

    def conclude(self, scalars: Scalars, totals: Scalars) -> Scalars:
        """The scalars for `apply`, given the sums from `measure`."""
        return scalars

    def reaches(self, route: Hashable) -> bool:
        """Whether the rule acts on a parameter with this route. Others pass through unchanged."""
        return True

    def stacked_axes(self, route: Hashable, shape: tuple[int, ...]) -> int:
        """How many leading axes index separate matrices, such as layers, for `apply`.

        A stack can then be divided among devices. Every slot must start with the same axes.
        """
        return 0

    def slot_units(self, route: Hashable) -> str | None:
        """The settings, in words, that decide what a parameter's slots mean, as in "root=True".

        Slots that were saved under other words are not loaded. `None` says that they are not made
        of gradients, so that the stages before the rule do not matter either.
        """
        return ""

    def check_start(self, flow: Flow) -> None:
        super().check_start(flow)
        # With 64 bits enabled, a constructor cannot know that some leaves have only 32.
        narrow = [x for x in flow.leaves if numerics.real(x.layout.dtype) == jnp.float32]
        for name, value in self.fields().items():
            if narrow and isinstance(value, float):
                where = f"{self.name}: for {flow.path(narrow[0])!r}, `{name}`"
                check_not_flushed(value, jnp.float32, where)

    def plan(self, flow: Flow) -> States:
        _check_entries([*self.slots(), *self.carried()])
        routes = self.routes(flow.shown)
        flow = _own_leaves(self, flow, routes)
        carried = {name: _first_scalar(x, flow) for name, x in self.carried().items()}
        plans = _slot_plans(self, flow, routes)
        if counts_leaves(self, flow):
            _check_entries([*plans, *leaf_slots(self)])
            plans |= leaf_plans(self, flow)
        return carried | plans

    def run(self, flow: Flow, state: State) -> tuple[Flow, State]:
        last = {name: state[name] for name in self.carried()}
        count = state["count"]
        t: Any = None if count is None else jnp.asarray(count).astype(flow.scalar_dtype) + 1
        scalars = self.scalars(t, last)
        routes = self.routes(flow.shown)
        own = _own_leaves(self, flow, routes)
        counts = LeafCounts(self, own, state, last) if counts_leaves(self, flow) else None
        runner = RuleRunner(self, own, state, routes, counts)
        if self.depends_on_count and not counts:
            refuse_resting_leaves(own, runner.trees.values(), has_measure(self))
        if has_measure(self) and own.active:
            scalars = self.conclude(scalars, runner.measure(scalars))
        done = {leaf.members: leaf for leaf in runner.apply(scalars)}
        leaves = [done.get(leaf.members, leaf) for leaf in flow.leaves]
        carried = flow.commit({name: scalars[name] for name in last}, last)
        state = state | carried | runner.trees | (counts.trees if counts else {})
        is_periodic = type(self).periodic_update is not Rule.periodic_update
        if is_periodic and (periodic := self.periodic_update(scalars, runner.totals())):
            state = run_if_due(*periodic, own, materialize(state), scalars, counts)
        return flow.with_leaves(leaves), state

    def _slots_for(self, route: Hashable) -> dict[str, Slot]:
        """`slots`, for a rule in which their shapes depend on the route. The names must not."""
        return self.slots()

    @property
    def _is_costly(self) -> bool:
        """Whether replicas gain by sharing its work out and exchanging the results."""
        return self.batched

    def periodic_update(self, scalars: Scalars, totals: Scalars) -> "tuple[Rule, jax.Array] | None":
        """A rule that changes only the slots, and whether it is due after this step.

        It runs for all leaves in one branch. `totals` are the sums of `slots._reductions`.
        """
        return None

    @property
    def depends_on_count(self) -> bool:
        return _reads_count(self) and getattr(self, "bias_correction", True)

    @property
    def _normalizes(self) -> bool:
        return any(slot.nonnegative and not slot.exact for slot in self.slots().values())

    def _has_slots(self, flow: Flow) -> bool:
        return bool(self.slots())


def _first_scalar(x: Any, flow: Flow) -> Any:
    """A number stays NumPy's, since a JAX array would belong to the mesh that is set now."""
    xp: Any = jnp if isinstance(x, jax.core.Tracer) else np
    return xp.asarray(x, flow.scalar_dtype if numerics.is_real(x) else jnp.result_type(x))


def has_measure(rule: Rule) -> bool:
    return type(rule).measure is not Rule.measure


def needs_all_rows(rule: Rule) -> bool:
    """A slot of another shape sums over rows. Only a clip's sums owe nothing to the idle ones."""
    has_sums = any(slot.shape for slot in rule.slots().values())
    return not rule.sparse or (has_sums and not rule.passes_gradient)


def counts_leaves(rule: Rule, flow: Flow) -> bool:
    return flow.scope.counts_leaves and _reads_count(rule)


def _reads_count(rule: Rule) -> bool:
    """Whether it has slots whose meaning may depend on the count."""
    return type(rule).scalars is not Rule.scalars and bool(rule.slots())


def _slot_plans(rule: Rule, flow: Flow, routes: Sequence[Hashable] | None) -> dict[str, SlotPlan]:
    plans = {name: flow.with_leaves(()).slot_plan(slot) for name, slot in rule.slots().items()}
    slots_for = functools.cache(rule._slots_for)
    for leaf in flow.leaves:
        for name, slot in slots_for(routes and routes[leaf.members[0]]).items():
            if store := slot.store(leaf.layout, storage_for(rule, flow, leaf)):
                plans[name].stores.append((leaf, store))

    def by_leaf(name: str, leaf: Leaf) -> Slot:
        return slots_for(routes and routes[leaf.members[0]])[name]

    return {n: x._replace(by_leaf=functools.partial(by_leaf, n)) for n, x in plans.items()}


def _own_leaves(rule: Rule, flow: Flow, routes: Sequence[Hashable] | None) -> Flow:
    """The leaves that the rule reaches, once it is clear that it can take them."""
    if routes:
        flow = flow.with_leaves(x for x in flow.leaves if rule.reaches(routes[x.members[0]]))
    if not rule.elementwise:
        flow.refuse_rows("it needs whole arrays")
        for leaf in flow.leaves:
            if leaf.layout.user_axes:
                raise Misuse(
                    f"it needs whole arrays, but `shard_map` has cut {flow.path(leaf)!r} over "
                    f"{leaf.layout.user_axes}. Run the optimizer outside it, under `jit`."
                )
    if needs_all_rows(rule):
        flow.refuse_rows("its result depends on every row")
    return flow
