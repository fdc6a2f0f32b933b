"""A rule's step count for each leaf, and the scalars that follow from it."""

import collections
from collections.abc import Collection
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx._chain.flow import Flow
from gradtx._chain.operation import Scalars
from gradtx._chain.program import States
from gradtx._spec import numerics
from gradtx._spec.axes import Axes
from gradtx._spec.errors import Misuse, quoted
from gradtx._spec.trees import unbox
from gradtx._storage.leaf import Leaf
from gradtx._storage.slots import Slot, SlotPlan, SlotTree

if TYPE_CHECKING:
    from gradtx._chain.rule import Rule

COUNT = "leaf_count"


def leaf_slots(rule: "Rule") -> dict[str, Slot]:
    """One number for each leaf: its count, and what else the rule carries from step to step."""

    def number(first: float, dtype: str | None = None) -> Slot:
        return Slot(first, nonnegative=True, exact=True, dtype=dtype, shape=lambda shape: ())

    carried = {k: x for k, x in rule.carried().items() if k in rule._carried_by_leaf}
    return {COUNT: number(0, "int32")} | {f"leaf_{k}": number(x) for k, x in carried.items()}


def leaf_plans(rule: "Rule", flow: Flow) -> dict[str, SlotPlan]:
    flow = flow.with_leaves(map(_whole, flow.leaves))
    plans = {name: flow.slot_plan(slot) for name, slot in leaf_slots(rule).items()}
    return {name: x._replace(per_replica=(), on_host=False) for name, x in plans.items()}


def _whole(leaf: Leaf) -> Leaf:
    """All of a leaf's layers take the same steps, so they share one count."""
    return leaf._replace(layout=leaf.layout.replace(layered=False))


def refuse_resting_leaves(flow: Flow, slots: Collection[SlotTree], needs_one_count: bool) -> None:
    """A leaf that rests falls behind a shared count, and later steps by a multiple of the rate."""
    resting = [x.members for x in flow.leaves if not x.active or x.present is not None]
    if not flow.has_params:  # Such a leaf is then not in the flow at all.
        resting += [(at,) for at, grad in enumerate(flow.tree.values) if grad is None]
    for members in resting:
        if any(unbox(slot.nodes[members[0]]) is not None for slot in slots):
            paths = quoted(flow.tree.paths[at] for at in members)
            fix = "Pass zeros" if needs_one_count else "Put `count_per_leaf()` before the optimizer"
            raise Misuse(
                f"the gradient of {'one of ' * (len(members) > 1)}{paths} is `None`, but all "
                "leaves share one step count, so its bias correction would be wrong from here on. "
                f"{fix}, or `freeze` a leaf that is never trained."
            )


class LeafCounts:
    """Calls `Rule.scalars` once, on a vector of all the counts, and advances those."""

    def __init__(self, rule: "Rule", flow: Flow, state: States, last: Scalars) -> None:
        self._rule, self._flow, self._last = rule, flow, last
        self._slots = leaf_slots(rule)
        self.trees = {name: SlotTree(name, state, flow.tree) for name in self._slots}
        self.scalars: dict[Axes, Scalars] = {}
        """By the axes over which leaves are cut up, the scalars as vectors."""
        self.places: dict[tuple[int, ...], np.ndarray] = {}
        """For each leaf, where its members are in those vectors."""
        groups = collections.defaultdict(list)
        for leaf in flow.active:
            if flow.has_params or self.trees[COUNT].has(leaf):
                groups[leaf.layout.axes].append(leaf)
        for axes, leaves in groups.items():
            self.scalars[axes] = self._advance(leaves)

    def _advance(self, leaves: list[Leaf]) -> Scalars:
        sizes = [len(leaf.members) for leaf in leaves]
        for leaf, start in zip(leaves, np.cumsum([0, *sizes]), strict=False):
            places = np.arange(start, start + len(leaf.members), dtype=np.int32)
            self.places[leaf.members] = places.reshape(leaf.layout.lead)
        stored = {name: [self._get(name, leaf) for leaf in leaves] for name in self._slots}
        old = {name: jnp.concatenate([x.ravel() for x in xs]) for name, xs in stored.items()}

        def of_one_leaf(own: dict[str, jax.Array]) -> Scalars:
            last = {k: own.get(f"leaf_{k}", x) for k, x in self._last.items()}
            return self._rule.scalars(own[COUNT].astype(self._flow.scalar_dtype) + 1, last)

        scalars, moves = jax.vmap(of_one_leaf)(old), self._moves(leaves)
        new = {f"leaf_{k}": scalars[k] for k in self._last}
        new[COUNT] = numerics.increment(old[COUNT])
        for name, arrays in stored.items():
            parts = lax.split(numerics.select(moves, new[name], old[name]), sizes)
            for leaf, part, was in zip(leaves, parts, arrays, strict=True):
                self.trees[name].set(leaf.members[0], part.reshape(was.shape).astype(was.dtype))
        return scalars

    def _get(self, name: str, leaf: Leaf) -> jax.Array:
        store = self._slots[name].store(_whole(leaf).layout, None)
        assert store
        return jnp.asarray(self.trees[name].get(leaf, store))

    def _moves(self, leaves: list[Leaf]) -> jax.Array | None:
        """For each member, whether it takes this step."""
        if all(leaf.present is None for leaf in leaves):
            return self._flow.take_step
        present = [
            jnp.broadcast_to(True if x.present is None else x.present, len(x.members))
            for x in leaves
        ]
        return numerics.both(self._flow.take_step, jnp.concatenate(present))
