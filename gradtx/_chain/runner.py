"""Taking a rule over all the leaves, singly, in batches or shared among devices."""

import collections
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._backends import hints
from gradtx._backends.devices import Devices
from gradtx._backends.jobs import is_staging
from gradtx._chain.flow import Flow
from gradtx._chain.leaf_counts import LeafCounts
from gradtx._chain.operation import REDUCTIONS, Common, Own, RuleOperation, Scalars
from gradtx._chain.program import States
from gradtx._chain.sharing import BUDGET, Task, devices_for, share
from gradtx._chain.views import Salts
from gradtx._spec.trees import is_array
from gradtx._storage.broadcasts import aligned, arranged
from gradtx._storage.layout import Layout
from gradtx._storage.leaf import Arrays, Leaf, compute
from gradtx._storage.slots import SlotTree
from gradtx._storage.stacks import stack, unstack

if TYPE_CHECKING:
    from gradtx._chain.rule import Rule


class RuleRunner:
    """Visits every active leaf of a flow with one rule."""

    def __init__(
        self,
        rule: "Rule",
        flow: Flow,
        state: States,
        routes: Sequence[Hashable] | None,
        counts: LeafCounts | None,
    ) -> None:
        self._flow, self._routes, self._counts = flow, routes, counts
        count = state["count"]
        self._count = jnp.asarray(count) if isinstance(count, int) else count
        self._slots_for = rule._slots_for
        self.trees = {name: SlotTree(name, state, flow.tree) for name in rule.slots()}
        """The rule's slots, which hold their new values once the deferred work is done."""
        self._fields = {
            name: x
            for name, x in rule.fields().items()
            if isinstance(x, jax.Array) or (name in rule._broadcasts and is_array(x))
        }
        self._rule = rule.replace(**dict.fromkeys(self._fields)) if self._fields else rule
        self._operations: dict[Hashable, RuleOperation] = {}
        self._deferred: list[Leaf] = []
        self._reductions: list[Scalars] = []

    def measure(self, scalars: Scalars) -> Scalars:
        """The sums, over all leaves, of what `Rule.measure` returns."""
        self._flow = self._flow.computed()  # Both passes start from the same values.
        self._visit(scalars, measuring=True)
        return self.totals()

    def apply(self, scalars: Scalars) -> list[Leaf]:
        """All the flow's leaves, holding what `Rule.apply` returns."""
        done = {leaf.members: leaf for leaf in self._visit(scalars, measuring=False)}
        return [done.get(leaf.members) or leaf.with_value(None) for leaf in self._flow.leaves]

    def totals(self) -> Scalars:
        """The sums of what the last visit has found. This runs its deferred work."""

        def total(*parts: jax.Array) -> jax.Array:
            dtype = self._flow.scalar_dtype
            return jnp.sum(jnp.concatenate([jnp.ravel(x).astype(dtype) for x in parts]))

        compute(self._deferred)
        found = self._reductions + [leaf.written().get(REDUCTIONS) for leaf in self._deferred]
        found = [x for x in found if x]
        return jax.tree.map(total, *found) if found else {}

    def _visit(self, scalars: Scalars, measuring: bool) -> list[Leaf]:
        self._deferred, self._reductions = [], []
        leaves, results = self._with_state(), []
        if leaves and (devices := devices_for(self._rule, self._flow)):
            shared = [leaf for leaf in leaves if self._is_shared(leaf)]
            results = self._shared(shared, devices, scalars, measuring)
            leaves = [leaf for leaf in leaves if not self._is_shared(leaf)]
        is_uniform = not self._counts and not self._has_arrays(scalars)
        common = self._common_inputs(leaves[0], scalars) if leaves and is_uniform else None
        # A back end takes leaves one after another so that they are not all in memory at once.
        batched = []
        for leaf in leaves:
            if self._rule.batched and leaf.backend.loop_rank is None:
                batched.append(leaf)
            else:
                results.append(
                    self._single(leaf, common or self._common_inputs(leaf, scalars), measuring)
                )
        previous = None
        for batch in self._batches(batched):
            inputs = common or self._common_inputs(batch[0], scalars)
            size = sum(leaf.layout.size * len(leaf.members) for leaf in batch)
            is_large = size >= BUDGET // 16 and is_staging()
            if is_large and previous is not None:
                # XLA would start all the batches at once, and hold all their temporaries.
                batch = [leaf.map(_in_turn, previous.output) for leaf in batch]
            if len(batch) == 1:
                results.append(self._single(batch[0], inputs, measuring))
            else:
                results += self._together(batch, inputs, measuring)
            previous = self._deferred[-1] if is_large else previous
        return results

    def _single(self, leaf: Leaf, common: Common, measuring: bool) -> Leaf:
        operation = self._operation(leaf, measuring)
        stored = self._stored(leaf, operation)
        result = leaf.defer(operation, (common, *self._own_inputs(leaf, operation)), stored)
        for name in stored:
            self.trees[name].written_by(result)
        self._deferred.append(result)
        return result

    def _together(self, batch: list[Leaf], common: Common, measuring: bool) -> list[Leaf]:
        operation = self._operation(batch[0], measuring)
        inputs = [self._own_inputs(leaf, operation) for leaf in batch]
        own = jax.tree.map(lambda *xs: np.stack(xs), *inputs)
        stored = [self._stored(leaf, operation) for leaf in batch]
        result = stack(batch).defer(
            operation, (common, *own), jax.tree.map(lambda *xs: jnp.stack(xs), *stored)
        )
        self._deferred.append(result)
        written = result.written()
        for name in written.keys() & self.trees.keys():
            for i, leaf in enumerate(batch):
                member = jax.tree.map(operator.itemgetter(i), written[name])
                self.trees[name].set(leaf.members[0], member)
        return unstack([result], [batch])

    def _is_shared(self, leaf: Leaf) -> bool:
        """Sharing out a stack that comes layer by layer would keep its whole gradient."""
        is_whole = leaf.layout.shard_axis is None and not leaf.layout.stack
        is_stack = is_whole and self._stacked_axes(leaf) > 0
        return leaf.touched is None and not (is_stack and leaf.backend.takes_by_layer(leaf.members))

    def _stacked_axes(self, leaf: Leaf) -> int:
        own = self._rule.stacked_axes(self._route(leaf), leaf.layout.of_one_layer.shape)
        return len(leaf.layout.layers) + own

    def _shared(
        self, leaves: list[Leaf], devices: Devices, scalars: Scalars, measuring: bool
    ) -> list[Leaf]:
        tasks = []
        for leaf in compute(leaves):
            axes = self._stacked_axes(leaf)
            shape = (1,) * axes + leaf.layout.shape[axes:]
            layout = Layout(shape, leaf.layout.dtype, layered=leaf.layout.layered)
            whole = self._operation(leaf, measuring)
            operation = self._operation(leaf, measuring, layout)
            inputs = self._own_inputs(leaf, operation)
            stored, common = self._stored(leaf, whole), self._common_inputs(leaf, scalars)
            tasks.append(
                Task(leaf, dict(whole.stores), stored, inputs, common, operation, layout, axes)
            )
        results = []
        for task, (value, written) in zip(tasks, share(tasks, devices), strict=True):
            self._reductions.append(written.pop(REDUCTIONS))
            for name, stored in written.items():
                self.trees[name].set(task.leaf.members[0], stored)
            results.append(task.leaf.with_value(value))
        return results

    def _route(self, leaf: Leaf) -> Hashable:
        return self._routes and self._routes[leaf.members[0]]

    def _stored(self, leaf: Leaf, operation: RuleOperation) -> Arrays:
        return {name: self.trees[name].get(leaf, store) for name, store in operation.stores}

    def _has_arrays(self, scalars: Scalars) -> bool:
        """Whether any rate is an array, which has to be fitted to each leaf."""
        values = (
            x.get(name, 0) for x in (self._fields, scalars) for name in self._rule._broadcasts
        )
        return any(map(np.ndim, values))

    def _own_inputs(self, leaf: Leaf, operation: RuleOperation) -> Own:
        place = self._counts.places[leaf.members] if self._counts else None
        rounds = any(store.format.lossy for _, store in operation.stores)
        for_rounding = self._flow.salt(leaf) if rounds else None
        return Salts(self._flow.salt(leaf, self._rule.name), for_rounding), place

    def _common_inputs(self, leaf: Leaf, scalars: Scalars) -> Common:
        scalars = self._counts.scalars[leaf.layout.axes] if self._counts else scalars
        fields, scalars = (self._broadcast(x, leaf) for x in (self._fields, scalars))
        return fields, scalars, self._count, self._flow.take_step

    def _broadcast(self, values: Scalars, leaf: Leaf) -> Scalars:
        """The same values, with those that are arrays of rates made to fit one member of `leaf`."""
        layout, fitted = leaf.layout.of_one_layer, {}
        for name in (name for name in self._rule._broadcasts if np.ndim(values.get(name, 0))):
            x = aligned(values[name], layout.shape, self._flow.path(leaf), f"`{name}`")
            fitted[name] = arranged(x, layout.replace(stack=0), leaf.rows)
        return values | fitted if fitted else values

    def _operation(self, leaf: Leaf, measuring: bool, part: Layout | None = None) -> RuleOperation:
        """The operation on a leaf, or on a `part` of it."""
        layout, route = part or leaf.layout, self._route(leaf)
        narrow: tuple[str, ...] = ()
        storage = None
        if self.trees:
            narrow, storage = self._in_bfloat16(leaf), storage_for(self._rule, self._flow, leaf)
        key = layout, route, measuring, narrow, storage
        if key not in self._operations:
            stores = {n: x.store(layout, storage) for n, x in self._slots_for(route).items()}
            kept = tuple(
                (name, store.in_bfloat16() if name in narrow else store)
                for name, store in stores.items()
                if store
            )
            scope = self._flow.scope
            self._operations[key] = RuleOperation(
                self._rule, scope.name, scope.title, route, kept, measuring
            )
        return self._operations[key]

    def _in_bfloat16(self, leaf: Leaf) -> tuple[str, ...]:
        """The slots that the state holds in bfloat16, whatever the rule has declared."""
        return tuple([name for name, tree in self.trees.items() if tree.is_bfloat16(leaf)])

    def _with_state(self) -> list[Leaf]:
        """Without parameters, an integer one with a float gradient is known by having no state."""

        def has_state(leaf: Leaf) -> bool:
            stores = self._operation(leaf, measuring=False).stores
            return not stores or any(self.trees[name].has(leaf) for name, _ in stores)

        return [x for x in self._flow.active if self._flow.has_params or has_state(x)]

    def _batches(self, leaves: list[Leaf]) -> Iterator[list[Leaf]]:
        """The leaves of a batched rule. Those that it takes together share a list."""
        groups = collections.defaultdict(list)
        for leaf in leaves:
            alone = leaf.layout.stack or leaf.touched is not None
            alike = None if alone else (leaf.layout, self._operation(leaf, measuring=False))
            groups[alike or leaf.members].append(leaf)
        for group in groups.values():
            most = max(1, BUDGET // group[0].layout.size)
            yield from (group[i : i + most] for i in range(0, len(group), most))


def _in_turn(x: jax.Array, earlier: jax.Array) -> jax.Array:
    return hints.ready_after([earlier], x)


def storage_for(rule: "Rule", flow: Flow, leaf: Leaf) -> str | None:
    """The format of a leaf's slots. Blocks of flat shards could not be put together to matrices."""
    is_regrouped = not rule.elementwise and leaf.layout.shard_axis is not None
    storage = flow.storage_of(leaf)
    return "bfloat16" if storage and is_regrouped else storage
