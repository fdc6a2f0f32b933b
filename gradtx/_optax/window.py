"""`accumulate` on the state of Optax's `MultiSteps`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from gradtx._chain.flow import Flow
from gradtx._chain.program import Inner, Program, State, States
from gradtx._spec import numerics
from gradtx._spec.errors import Misuse
from gradtx._storage.leaf import Leaf
from gradtx._storage.slots import Slot, SlotTree
from gradtx._wrappers.accumulation import Accumulate
from gradtx._wrappers.shared.branching import run_if
from gradtx._wrappers.shared.summing import added
from gradtx._wrappers.shared.weighting import WEIGHT

ACC_GRADS = "acc_grads"


class Window(Accumulate):
    """It has only what Optax's state has room for: no total weight, and no loss.

    Optax's `acc_grads` are the mean so far, and zero between windows. A step works on them as they
    are, since a sum beside them would take as much memory again. Checkpoints see the sum.
    """

    name = "accumulate"

    def slots(self) -> dict[str, Slot]:
        return dict.fromkeys(("sum", ACC_GRADS), self._slot)

    def _further_entries(self, flow: Flow, inner: Program) -> States:
        return {}  # As in Optax, later stages get the last micro-batch's loss.

    def wrap(self, flow: Flow, state: State, inner: Inner) -> tuple[Sequence[Leaf], State]:
        if flow.extra.get(WEIGHT) is not None:
            raise Misuse("Optax's state has no room for `weight=`. Use `gradtx.accumulate`.")
        return super().wrap(flow, state, inner)

    def _collect(
        self, flow: Flow, state: State, inner: Inner, due: jax.Array, weight: jax.Array | None
    ) -> tuple[Sequence[Leaf], State]:
        if ACC_GRADS not in state:  # In one of gradtx's own chains, it has gradtx's state.
            return super()._collect(flow, state, inner, due, weight)
        means = SlotTree(ACC_GRADS, state, flow.tree)
        calls = jnp.asarray(state["mini_step"] + 1, flow.scalar_dtype) if self.mean else None
        window = added(flow, means, self._store, state, calls=calls, is_cleared=True)
        is_due = numerics.both(due, flow.take_step)
        leaves, cleared = run_if(is_due, inner, window, means.close())
        return leaves, {ACC_GRADS: cleared}
