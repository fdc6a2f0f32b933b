"""Clipping each leaf against its own history."""

import math
from collections.abc import Mapping
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._chain.rule import Rule
from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._spec import numerics
from gradtx._spec.arguments import Beta, CountOrZero, Hyper, Number, Positive
from gradtx._spec.plain import ScalarOrSchedule
from gradtx._spec.values import constructor
from gradtx._storage.slots import Slot
from gradtx._transforms.clipping import shrinkage

# Below one, the running norm could only shrink.
_FACTOR = Number(1, math.inf, "[)")

# In the warm-up, the least norm is out of date once so many in a row are so many times as large.
_PATIENCE, _FAR_ABOVE = 10, 10.0


class ClipByRunningNorm(Rule):
    max_norm: Hyper
    factor: Hyper
    decay: Hyper
    warmup: int

    elementwise = True
    passes_gradient = True
    depends_on_count = False

    def slots(self) -> dict[str, Slot]:
        """`norm` is zero until the leaf has had a gradient. `streak` counts those far above it."""
        number = Slot(nonnegative=True, exact=True, shape=lambda shape: ())
        return {"norm": number, "streak": number}

    def is_disposable(self, scalars: Mapping[str, np.ndarray]) -> bool:
        return True

    def scalars(self, t: jax.Array, last: Scalars) -> Scalars:
        return {"warms_up": t <= self.warmup}

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        norm, usual = leaf.norm(g), slots["norm"]
        is_new = usual == 0
        warms_up = scalars["warms_up"] | is_new
        limit = jnp.where(warms_up, self.max_norm, self.factor * usual)
        clipped = jnp.minimum(norm, limit)
        is_far_above = scalars["warms_up"] & ~is_new & (clipped > _FAR_ABOVE * usual)
        streak = jnp.where(is_far_above, slots["streak"] + 1, 0)
        least = jnp.where(is_new | (streak == _PATIENCE), clipped, jnp.minimum(usual, clipped))
        new = jnp.where(warms_up, least, numerics.mix(usual, clipped, self.decay))
        counts = (norm > 0) & jnp.isfinite(norm)
        slots["norm"] = jnp.where(counts, new, usual)
        slots["streak"] = jnp.where(counts, streak % _PATIENCE, slots["streak"])
        return g * numerics.cast(shrinkage(norm, limit), g.dtype)


@constructor
def clip_by_running_norm(
    max_norm: Positive = 1.0,
    factor: Annotated[ScalarOrSchedule, _FACTOR] = 1.05,
    decay: Beta = 0.98,
    warmup: CountOrZero = 100,
) -> Transform:
    """Limits each leaf's norm to `factor` times the running mean of its clipped norms.

    It needs no norm of the whole tree, so `value_and_step` takes one backward pass with it, where
    `clip_by_global_norm` takes two. For stacked layers, put `per_layer` before it.

    With the mean γ, it multiplies by `h = min(1, factor * γ / ‖g‖)`, and then sets `γ = decay * γ
    + (1 - decay) * ‖hg‖`. A gradient that is zero or not finite leaves γ alone. Wang et al., 2025,
    "AdaGC: Improving Training Stability for Large Language Model Pretraining".

    Args:
        max_norm: Each leaf's limit during the warm-up, and at its first gradient.
        warmup: The number of steps in which γ is the least clipped norm so far. If ten norms in
            a row are over ten times that, it starts again from the last. LoRA's first gradients are
            that small, and γ could take thousands of steps to grow out of them.

    Examples:
        >>> tx, g = gradtx.clip_by_running_norm(factor=2.0, warmup=1), jnp.array([0.3, 0.4])
        >>> _, state = tx.update(g, tx.init(g))
        >>> print(tx.update(100 * g, state)[0].round(3))
        [0.6 0.8]
    """
    return ClipByRunningNorm(max_norm, factor, decay, warmup)
