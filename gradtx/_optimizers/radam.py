"""RAdam: Adam that distrusts its second moment while few gradients are in it."""

import jax
import jax.numpy as jnp

from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._optimizers.adam import Adam
from gradtx._spec.arguments import (
    Beta,
    Flag,
    Hyper,
    Limit,
    NonNegative,
    Rate,
)
from gradtx._spec.numerics import ratio, sqrt
from gradtx._spec.selectors import Mask
from gradtx._spec.values import constructor
from gradtx._transforms.decay import (
    DecayMode,
    optimizer,
)


class Radam(Adam):
    threshold: Hyper = 5.0

    def scalars(self, t: jax.Array, last: Scalars) -> Scalars:
        # `debias` would be more accurate. But this cancels so badly in float32 that the early
        # steps depend on how it is written, and this is the form that gives Optax's.
        longest, power = 2 / (1 - self.b2) - 1, self.b2**t
        length = longest - 2 * t * power / (1 - power)
        trusted = (length >= self.threshold) & (length > 4)
        variances = (length - 4) * (length - 2) * longest, (longest - 4) * (longest - 2) * length
        rectifier = jnp.sqrt(jnp.where(trusted, ratio(*variances), 1))
        adam = super().scalars(t, last)
        gains = {name: rectifier * adam[name] for name in ("mu_gain", "g_gain") if name in adam}
        # Until the second moment is trusted, these two make Adam's denominator one.
        return gains | {
            "nu_gain": jnp.where(trusted, adam["nu_gain"], 0),
            "eps": jnp.where(trusted, adam["eps"], 1 - sqrt(self.eps_root)),
        }


@constructor
def scale_by_radam(
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    threshold: Limit = 5.0,
    *,
    nesterov: Flag = False,
) -> Transform:
    """The direction of `radam`, without rate, sign or decay."""
    return Radam(b1, b2, eps, eps_root, nesterov=nesterov, threshold=threshold)


@constructor
def radam(
    learning_rate: Rate,
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    threshold: Limit = 5.0,
    *,
    nesterov: Flag = False,
    weight_decay: NonNegative | None = None,
    mask: Mask | None = None,
    decay_mode: DecayMode = "decoupled",
) -> Transform:
    """`adam` with a built-in warm-up, which keeps the variance of its step constant.

    Adam's step is multiplied by `sqrt((ρ - 4)(ρ - 2)ρ∞ / ((ρ∞ - 4)(ρ∞ - 2)ρ))`, where ρ is the
    effective number of gradients in the second moment and ρ∞ its limit. Liu et al., 2020, "On the
    Variance of the Adaptive Learning Rate and Beyond".

    Args:
        threshold: While ρ is below this, or not above 4, the step is plain momentum.
    """
    rule = scale_by_radam(b1, b2, eps, eps_root, threshold, nesterov=nesterov)
    return optimizer(rule, learning_rate, weight_decay, mask, decay_mode)
