"""The engine: applies a rule to every leaf, whatever its layout and however its slots are kept."""

import collections
import functools
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._core import numerics
from gradtx._core.codecs import Blocks
from gradtx._core.confinement import after, confined, is_large, turn
from gradtx._core.errors import Misuse
from gradtx._core.flow import Flow, Leaf
from gradtx._core.program import States
from gradtx._core.slots import SlotTree, Store
from gradtx._core.stacks import stack, unstack
from gradtx._core.views import LeafView, Slots

if TYPE_CHECKING:
    from gradtx._core.rule import Rule

Scalars = dict[str, Any]


class _Job(NamedTuple):
    """The arguments of the kernel that differ from leaf to leaf."""

    leaf: Leaf
    stored: dict[str, Any]
    salt: Any


class Sweep:
    """Visits every moving leaf with one rule."""

    def __init__(self, rule: "Rule", flow: Flow, state: States, routes: Any) -> None:
        self.flow, self.count = flow, state["count"]
        self.slots, self.routes = rule.slots(), routes
        self.trees = {name: SlotTree(name, state, flow) for name in self.slots}
        # Arrays are the kernel's arguments; the rest of the rule is the key of its cached trace.
        self.arrays = {k: x for k, x in rule.fields().items() if isinstance(x, jax.Array)}
        self.rule = rule.replace(**dict.fromkeys(self.arrays)) if self.arrays else rule

    def measure(self, scalars: Scalars) -> Scalars:
        """The sums of what `Rule.measure` returns."""

        def total(*parts: jax.Array) -> jax.Array:
            return jnp.sum(jnp.concatenate([jnp.ravel(x).astype(self.flow.real) for x in parts]))

        return jax.tree.map(total, *(found for _, found in self._visit(scalars, measuring=True)))

    def apply(self, scalars: Scalars) -> list[Leaf]:
        """All the flow's leaves, holding what `Rule.apply` returns."""
        done = []
        for leaves, value in self._visit(scalars, measuring=False):
            if len(leaves) == 1:
                done.append(leaves[0].holding(value))
            else:
                done += unstack([Leaf((), leaves[0].layout, value)], [leaves])
        moved = {leaf.members: leaf for leaf in done}
        return [moved.get(leaf.members) or leaf.holding(None) for leaf in self.flow.leaves]

    def _visit(self, scalars: Scalars, measuring: bool) -> list[tuple[list[Leaf], Any]]:
        results, previous = [], None
        for leaves in self._batches():
            route = self.routes and self.routes[leaves[0].members[0]]
            stores = self._stores(leaves[0])
            jobs = [
                _Job(
                    leaf,
                    {name: self.trees[name].get(leaf, store) for name, store in stores.items()},
                    self.flow.salt(leaf, self.rule.name),
                )
                for leaf in leaves
            ]
            job = jobs[0] if len(jobs) == 1 else _stack_jobs(jobs)
            job = job._replace(leaf=job.leaf._replace(members=(), weighed=None))
            queued = self.rule.elementwise and is_large(job.leaf)
            if queued:
                job = job._replace(leaf=after(previous, job.leaf, self.count))
            shared = (self.arrays, scalars, self.count, self.flow.live)
            result, written = _kernel(self.rule, route, measuring, stores, shared, job)
            if queued and written:
                previous = jax.tree.leaves(written)[-1]
            for i, leaf in enumerate(leaves):
                for name, x in written.items():
                    own = x if len(jobs) == 1 else jax.tree.map(lambda x, i=i: x[i], x)
                    self.trees[name].set(leaf, own)
            results.append((leaves, result))
        return results

    def close(self) -> States:
        return {name: tree.close() for name, tree in self.trees.items()}

    def _stores(self, leaf: Leaf) -> dict[str, Store]:
        stores = {n: slot.store(leaf.layout, self.flow.storage) for n, slot in self.slots.items()}
        return {name: store for name, store in stores.items() if store}

    def _batches(self) -> list[list[Leaf]]:
        batches = collections.defaultdict(list)
        for leaf in sorted(self.flow.moving, key=turn):
            # Without parameters, an integer one with a float gradient is known by having no state.
            if not self.flow.has_params and not leaf.layout.stack:
                names = self._stores(leaf)
                if names and not any(self.trees[name].has(leaf) for name in names):
                    continue
            alone = not self.rule.batched or leaf.layout.stack or leaf.touched is not None
            route = self.routes and self.routes[leaf.members[0]]
            batches[leaf.members if alone else (leaf.layout, route)].append(leaf)
        return list(batches.values())


def _stack_jobs(jobs: list[_Job]) -> _Job:
    stored = jax.tree.map(lambda *xs: jnp.stack(xs), *(job.stored for job in jobs))
    return _Job(stack([job.leaf for job in jobs]), stored, np.stack([job.salt for job in jobs]))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _kernel(
    rule: "Rule", route: Hashable, measuring: bool, stores: dict[str, Store], shared: Any, job: _Job
) -> tuple[Any, dict[str, Any]]:
    """One rule on one leaf. Being jitted, it is traced once for each layout, not for each leaf."""
    arrays, scalars, count, live = shared
    layout = job.leaf.layout

    def narrowed(x: Any) -> Any:
        return numerics.cast(x, numerics.real(layout.dtype)) if numerics.is_real(x) else x

    scalars = jax.tree.map(narrowed, scalars)
    rule = rule.replace(**jax.tree.map(narrowed, arrays))

    assigned: dict[str, int] = {}

    def on_member(job: _Job, known: dict[str, list[Any]]) -> tuple[Any, dict[str, Any]]:
        leaf = job.leaf._replace(layout=layout.replace(stack=0), factor=factor)
        touched = leaf.touched if rule.sparse else None
        view = LeafView(leaf, route, job.salt, count)
        slots = Slots(view, stores, job.stored, numerics.both(live, leaf.present), touched, known)
        g = leaf.value
        result: Any = (rule.measure if measuring else rule.apply)(g, slots, scalars, view)
        assigned.update(slots._assigned)
        if measuring:
            result = jax.tree.map(lambda x: numerics.select(leaf.present, x, 0), result)
            return result, slots._written()
        if jnp.shape(result) != g.shape:
            raise Misuse(f"it turned a gradient of shape {g.shape} into {jnp.shape(result)}.")
        moves = numerics.both(leaf.present, leaf.unpadded())
        if stores or not layout.idle_rows_move:
            moves = numerics.both(moves, touched)
        return leaf.holding(result).only(moves).value, slots._written()

    factor, job = job.leaf.factor, job._replace(leaf=job.leaf._replace(factor=None))
    run = jax.vmap(on_member) if layout.stack else on_member
    blocked = any(isinstance(store.codec, Blocks) for store in stores.values())
    if not (blocked and rule.elementwise and is_large(job.leaf)):
        return run(job, {})
    # Store the slots first. XLA would otherwise encode them again for the update, from old copies.
    stored = confined(lambda: job.stored | run(job, {})[1], job.stored, count)
    return run(job, {name: [None] * (n - 1) + [stored[name]] for name, n in assigned.items()})
