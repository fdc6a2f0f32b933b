"""Lowering the rate when the loss stops improving."""

import math
from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np

from gradtx._chain.flow import Flow
from gradtx._chain.losses import loss_value
from gradtx._chain.order import Place
from gradtx._chain.program import State, States
from gradtx._chain.stage import FACTOR, Stage, refuse
from gradtx._chain.transform import Transform
from gradtx._spec import numerics
from gradtx._spec.arguments import Count, CountOrZero, Fraction, Hyper, NonNegative, Number, is_zero
from gradtx._spec.plain import ScalarOrSchedule
from gradtx._spec.trees import Keys
from gradtx._spec.values import constructor
from gradtx._transforms.scaling import UNDONE


class ReduceOnPlateau(Stage):
    factor: Hyper
    patience: Any
    rtol: Hyper
    atol: Hyper
    cooldown: Any
    accumulation_size: Any
    min_scale: Hyper

    _keywords = frozenset({"value"})

    output_units = FACTOR

    def settings(self, flow: Flow) -> dict[Keys, Any]:
        return {("plateau_scale",): 1.0}

    def check_order(self, place: Place) -> None:
        refuse(place.after, lambda stage: stage._normalizes, UNDONE)

    def plan(self, flow: Flow) -> States:
        reals = {"plateau_scale": 1.0, "best_value": math.inf, "value_sum": 0.0}
        counts = dict.fromkeys(("values_seen", "plateau_count", "cooldown_count"), np.int32(0))
        return counts | {name: np.array(x, flow.scalar_dtype) for name, x in reals.items()}

    def run(self, flow: Flow, state: State) -> tuple[Flow, State]:
        total, seen = state["value_sum"], state["values_seen"] + 1
        total += numerics.cast(loss_value(flow), total.dtype)
        due = seen >= self.accumulation_size
        judged = self._judge(total / seen.astype(total.dtype), state)
        new = state | {name: jnp.where(due, x, state[name]) for name, x in judged.items()}
        new |= {"value_sum": jnp.where(due, 0, total), "values_seen": jnp.where(due, 0, seen)}
        return flow.scaled(new["plateau_scale"]), flow.commit(new, state)

    def _judge(self, value: Any, state: State) -> States:
        best = state["best_value"]
        margin = jnp.where(jnp.isinf(best), 0, self.rtol * jnp.abs(best) + self.atol)
        improved = value < best - margin
        waited = jnp.where(improved, 0, state["plateau_count"] + 1)
        cooling = state["cooldown_count"] > 0
        drop = ~cooling & (waited == self.patience)
        scale = state["plateau_scale"] * jnp.where(drop, self.factor, 1)
        return {
            "plateau_scale": jnp.maximum(scale, self.min_scale),
            "best_value": jnp.where(improved, value, state["best_value"]),
            "plateau_count": jnp.where(cooling | drop, 0, waited),
            "cooldown_count": jnp.where(
                drop, self.cooldown, jnp.maximum(state["cooldown_count"] - 1, 0)
            ),
        }


@constructor
def reduce_on_plateau(
    factor: Annotated[ScalarOrSchedule, Number(0, 1)] = 0.1,
    patience: CountOrZero = 10,
    rtol: Fraction = 1e-4,
    atol: NonNegative = 0.0,
    cooldown: CountOrZero = 0,
    accumulation_size: Count = 1,
    min_scale: NonNegative = 0.0,
) -> Transform:
    """Scales updates down by `factor` each time the loss has not improved for `patience` checks.

    It stands after the optimizer, and takes the loss as `update(..., value=loss)`. The current
    factor is the metric `plateau_scale`.

    Args:
        rtol: With `atol`, by how much a loss must undercut the best one to count as better. It is
            relative to that one's magnitude.
        cooldown: How many checks to let pass after a reduction.
        accumulation_size: How many values are averaged for one check.
    """
    if is_zero(rtol) and is_zero(atol):
        raise ValueError("reduce_on_plateau: one of `rtol` and `atol` must be positive.")
    return ReduceOnPlateau(factor, patience, rtol, atol, cooldown, accumulation_size, min_scale)
