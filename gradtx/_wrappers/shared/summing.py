"""Adding a call's gradients to the sums of a window, whatever their format."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradtx._backends import hints
from gradtx._backends.memory import on_device
from gradtx._chain.flow import Flow
from gradtx._chain.program import State
from gradtx._spec import numerics
from gradtx._spec.axes import sum_across
from gradtx._spec.trees import unbox
from gradtx._storage.encoded import first_array, holding
from gradtx._storage.leaf import Arrays, Leaf, Operation, compute
from gradtx._storage.noise import seed_of, step_key, white_noise
from gradtx._storage.slots import SlotTree, Store
from gradtx._wrappers.shared.weighting import weighed


def added(
    flow: Flow,
    sums: SlotTree,
    store_of: Callable[[Leaf], Store],
    state: State,
    weight: jax.Array | None = None,
    calls: jax.Array | None = None,
    is_cleared: bool = False,
) -> Flow:
    """Adds each leaf's gradient to its sum, and returns the flow of those sums.

    Args:
        calls: They are means instead, over so many calls with this one. That needs `is_cleared`.
        is_cleared: Between windows they are zero, and not the last window's.
    """
    pairs = zip(flow.tree.values, sums.nodes, strict=True)
    if any(grad is None and unbox(node) is not None for grad, node in pairs):
        flow.require_params()  # Only they tell the flow of a leaf whose gradient is `None`.
    counts = {name: state[name] for name in ("windows", "mini_step")}
    stores, deferred = list(map(store_of, flow.leaves)), []
    for leaf, store in zip(flow.leaves, stores, strict=True):
        stored = sums.get(leaf, store)
        inputs = counts, weight, calls, flow.take_step, flow.salt(leaf)
        if not leaf.active:
            zeros = jnp.zeros_like(on_device(first_array(stored)), leaf.layout.dtype)
            leaf = leaf.with_value(zeros)
        deferred.append(leaf.defer(_Add(store, is_cleared), inputs, {sums.name: stored}))
        sums.written_by(deferred[-1])
    totals = []
    for last, total, store in zip(flow.leaves, compute(deferred), stores, strict=True):
        total = total._replace(present=_present(total, last, flow))
        totals.append(holding(total, store, sums.get(last, store)))
    return flow.with_leaves(totals).replace(take_step=None)


class _Add(Operation):
    store: Store
    is_cleared: bool

    def __call__(self, leaf: Leaf, stored: Arrays, inputs: Any) -> tuple[jax.Array, Arrays]:
        counts, weight, calls, take_step, salt = inputs
        ((name, kept),) = stored.items()
        old, noise = self.store.decode(kept), None
        term = weighed(leaf.value, weight)
        if calls is not None:
            term = (term - old) / numerics.cast(calls, old.dtype)
        # The first call ignores the last window's sum. Clearing that would cost a pass.
        is_first = counts["mini_step"] == 0
        new = old + term if self.is_cleared else hints.added_unless(is_first, old, term)
        if self.store.format.lossy:
            call = counts["windows"] * 4099 + counts["mini_step"]
            noise = white_noise(leaf, salt, step_key(seed_of("accumulate"), call))
        encoded = self.store.format.encode(numerics.select(take_step, new, old), noise)
        total = self.store.write(kept, leaf, encoded)
        return first_array(total), {name: total}


def _present(total: Leaf, last: Leaf, flow: Flow) -> jax.Array | None:
    """With no gradient in the whole window, a leaf stays absent."""
    if last.active and last.present is None:
        return None
    layout, sums = total.layout, on_device(total.array)
    nonzero = jnp.any(sums != 0, tuple(range(len(layout.lead), sums.ndim)))
    present = sum_across(nonzero.astype(jnp.int32), layout.axes + flow.scope.unreduced_axes) > 0
    return present if not last.active or last.present is None else present | last.present
