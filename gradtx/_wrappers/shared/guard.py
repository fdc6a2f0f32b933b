"""The base of the wrappers that skip a step."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._chain.flow import Flow
from gradtx._chain.norms import with_norm
from gradtx._chain.order import Place
from gradtx._chain.program import Inner, State, States
from gradtx._chain.stage import Wrapper
from gradtx._chain.traits import Trait
from gradtx._spec import numerics
from gradtx._spec.errors import Misuse
from gradtx._storage.leaf import Leaf


class Guard(Wrapper):
    """Decides from the gradient's norm whether the stages after it take this step.

    They run either way, and select their old state on a skip. That fuses into their arithmetic,
    where a `cond` round the tree would copy it.
    """

    _traits = Trait.SKIPS_STEPS | Trait.READS_NORM
    reads_updates = False

    def judge(self, norm: jax.Array, state: States, flow: Flow) -> tuple[jax.Array, States]:
        """Whether to take the step, and the entries of the state that change."""
        return jnp.isfinite(norm), {}

    def check_order(self, place: Place) -> None:
        for node in place.before:
            if node.has(Trait.SKIPS_STEPS):
                return
            if not node.stage.passes_gradient and node.stage._has_slots(place.flow):
                raise Misuse(
                    f"it stands after {node.title}, whose slots would keep a NaN for good, so "
                    "that every later step would be skipped. Put it before the optimizer."
                )

    def plan(self, flow: Flow) -> States:
        counts = dict.fromkeys(("accepted", "consecutive_skips", "total_skips"), np.int32(0))
        metric = "checked_norm" if flow.is_gradient else "update_norm"
        return counts | {"skipped": np.False_, metric: np.zeros((), flow.scalar_dtype)}

    def wrap(self, flow: Flow, state: State, inner: Inner) -> tuple[Sequence[Leaf], State]:
        flow = with_norm(flow)  # A clip after it reuses the norm.
        assert flow.norm is not None
        metric = "checked_norm" if "checked_norm" in state else "update_norm"
        norm = numerics.cast(flow.replica_rms(flow.norm), state[metric].dtype)
        # XLA may skip the square of a lone element, whose overflow must count all the same.
        norm = jnp.where(norm > math.sqrt(jnp.finfo(norm.dtype).max), jnp.inf, norm)
        ok, changes = self.judge(norm, state, flow)
        streak, total = state["consecutive_skips"], state["total_skips"]
        changes |= {
            "accepted": jnp.where(ok, numerics.increment(state["accepted"]), state["accepted"]),
            "consecutive_skips": jnp.where(ok, 0, numerics.increment(streak)),
            "total_skips": jnp.where(ok, total, numerics.increment(total)),
        }
        state = state | flow.commit(changes, {name: state[name] for name in changes})
        leaves = inner(flow.only_if(ok))
        return [leaf.masked(ok) for leaf in leaves], state | {"skipped": ~ok, metric: norm}

    def idle(self, state: State) -> State:
        return state | {"skipped": jnp.zeros_like(state["skipped"])}
