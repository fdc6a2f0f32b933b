"""The engine: turns a rule into an operation on each leaf, whatever its layout and its formats."""

import collections
import operator
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._chain.flow import Flow
from gradtx._chain.program import States
from gradtx._chain.views import LeafView, Slots
from gradtx._spec import numerics
from gradtx._spec.errors import Misuse, blaming
from gradtx._storage.leaf import Leaf, Operation, compute, still_outside
from gradtx._storage.slots import SlotTree, Store
from gradtx._storage.stacks import stack, unstack

Scalars = dict[str, Any]

# Under this key, which no slot can have, a measuring operation returns what it has found.
_MEASURED = ""


class RuleOperation(Operation):
    """One rule's `apply` or `measure`, on a leaf or on each member of a stack."""

    rule: Any
    """The `Rule`, without its fields that are arrays. Those are among the inputs."""
    title: str
    route: Hashable
    stores: tuple[tuple[str, Store], ...]
    measuring: bool

    @property
    def elementwise(self) -> bool:  # type: ignore[override]
        return bool(self.rule.elementwise)

    def __call__(self, leaf: Leaf, stored: dict[str, Any], inputs: Any) -> tuple[Any, Any]:
        (fields, scalars, count, take_step), salt = inputs
        layout = leaf.layout.replace(stack=0)

        def narrowed(x: Any) -> Any:
            return numerics.cast(x, numerics.real(layout.dtype)) if numerics.is_real(x) else x

        scalars = jax.tree.map(narrowed, scalars)
        rule = self.rule.replace(**jax.tree.map(narrowed, fields))

        def on_member(arrays: dict[str, Any], stored: Any, salt: Any, unpadded: Any) -> Any:
            member = leaf._replace(layout=layout, **arrays)
            view = LeafView(member, self.route, salt, count)
            result, written = self._run(rule, member, view, stored, scalars, take_step)
            return still_outside(result, unpadded), written

        arrays = {k: getattr(leaf, k) for k in ("array", "param", "refine", "present", "touched")}
        with blaming(self.title):
            run = jax.vmap(on_member) if leaf.layout.stack else on_member
            return run(arrays, stored, salt, leaf.unpadded())

    def _run(
        self, rule: Any, leaf: Leaf, view: LeafView, stored: Any, scalars: Scalars, take_step: Any
    ) -> tuple[jax.Array, dict[str, Any]]:
        g, touched = leaf.value, leaf.touched if rule.sparse else None
        slots = Slots(
            view, dict(self.stores), stored, numerics.both(take_step, leaf.present), touched
        )
        if self.measuring:
            found = rule.measure(g, slots, scalars, view)
            found = jax.tree.map(lambda x: numerics.select(leaf.present, x, 0), found)
            return g, slots._written() | {_MEASURED: found}
        result = rule.apply(g, slots, scalars, view)
        if jnp.shape(result) != g.shape:
            raise Misuse(f"it turned a gradient of shape {g.shape} into {jnp.shape(result)}.")
        moves = leaf.present
        if self.stores or not leaf.layout.idle_rows_move:
            moves = numerics.both(moves, touched)
        return still_outside(numerics.cast(result, g.dtype), moves), slots._written()


class Sweep:
    """Visits every active leaf of a flow with one rule."""

    def __init__(self, rule: Any, flow: Flow, state: States, routes: Any) -> None:
        self._flow, self._count, self._routes = flow, state["count"], routes
        self._slots = rule.slots()
        self.trees = {name: SlotTree(name, state, flow.tree) for name in self._slots}
        """The rule's slots, which hold their new values once the deferred work is done."""
        self._fields = {k: x for k, x in rule.fields().items() if isinstance(x, jax.Array)}
        self._rule = rule.replace(**dict.fromkeys(self._fields)) if self._fields else rule
        self._operations: dict[Hashable, RuleOperation] = {}

    def measure(self, scalars: Scalars) -> Scalars:
        """The sums, over all leaves, of what `Rule.measure` returns."""

        def total(*parts: jax.Array) -> jax.Array:
            dtype = self._flow.scalar_dtype
            return jnp.sum(jnp.concatenate([jnp.ravel(x).astype(dtype) for x in parts]))

        self._flow = self._flow.computed()  # Both passes start from the same values.
        measured: list[Any] = [leaf for leaf, _ in self._visit(scalars, measuring=True)]
        compute(measured)
        return jax.tree.map(total, *(leaf.work.written[_MEASURED] for leaf in measured))

    def apply(self, scalars: Scalars) -> list[Leaf]:
        """All the flow's leaves, holding what `Rule.apply` returns."""
        done = {}
        for result, batch in self._visit(scalars, measuring=False):
            for leaf in [result] if len(batch) == 1 else unstack([result], [batch]):
                done[leaf.members] = leaf
        return [done.get(leaf.members) or leaf.with_value(None) for leaf in self._flow.leaves]

    def _visit(self, scalars: Scalars, measuring: bool) -> Iterator[tuple[Leaf, list[Leaf]]]:
        shared = self._fields, scalars, self._count, self._flow.take_step
        for batch in self._batches():
            operation = self._operation(batch[0], measuring)
            stored = [
                {name: self.trees[name].get(leaf, store) for name, store in operation.stores}
                for leaf in batch
            ]
            salts = [self._flow.salt(leaf, self._rule.name) for leaf in batch]
            if len(batch) == 1:
                result = batch[0].defer(operation, (shared, salts[0]), stored[0])
                for name, _ in operation.stores:
                    self.trees[name].written_by(result)
            else:
                stacked = jax.tree.map(lambda *xs: jnp.stack(xs), *stored)
                result = stack(batch).defer(operation, (shared, np.stack(salts)), stacked)
                self._write_members(result, batch)
            yield result, batch

    def _write_members(self, stacked: Any, batch: list[Leaf]) -> None:
        compute([stacked])
        for name in stacked.work.written.keys() & self.trees.keys():
            for i, leaf in enumerate(batch):
                own = jax.tree.map(operator.itemgetter(i), stacked.work.written[name])
                self.trees[name].set(leaf.members[0], own)

    def _operation(self, leaf: Leaf, measuring: bool) -> RuleOperation:
        route = self._routes and self._routes[leaf.members[0]]
        key = leaf.layout, route, measuring
        if key not in self._operations:
            stores = {n: x.store(leaf.layout, self._flow.storage) for n, x in self._slots.items()}
            kept = tuple((name, store) for name, store in stores.items() if store)
            self._operations[key] = RuleOperation(
                self._rule, self._flow.title, route, kept, measuring
            )
        return self._operations[key]

    def _batches(self) -> list[list[Leaf]]:
        """The leaves to visit. Those that a batched rule takes together share a list."""
        batches = collections.defaultdict(list)
        for leaf in self._flow.active:
            # Without parameters, an integer one with a float gradient is known by having no state.
            if not self._flow.has_params and not leaf.layout.stack:
                stores = self._operation(leaf, measuring=False).stores
                if stores and not any(self.trees[name].has(leaf) for name, _ in stores):
                    continue
            alone = not self._rule.batched or leaf.layout.stack or leaf.touched is not None
            # A batch would have to wait for the last of its gradients.
            alone = alone or leaf.scheduler
            # A batch would bring the slots of all its leaves to the device at once.
            alone = alone or self._flow.slots_on_host
            route = self._routes and self._routes[leaf.members[0]]
            batches[leaf.members if alone else (leaf.layout, route)].append(leaf)
        return list(batches.values())
