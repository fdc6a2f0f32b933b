"""AdaBelief: Adam that divides by the spread of the gradient, not by its size."""

import jax

from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import Slots
from gradtx._optimizers.adam import Adam
from gradtx._optimizers.fine_slots import FineSlot
from gradtx._spec.arguments import (
    Beta,
    Flag,
    Hyper,
    NonNegative,
    Rate,
)
from gradtx._spec.numerics import abs_sq, mix
from gradtx._spec.selectors import Mask
from gradtx._spec.values import constructor
from gradtx._storage.slots import Slot
from gradtx._transforms.decay import (
    DecayMode,
    optimizer,
)


class Adabelief(Adam):
    nu_increment: Hyper = 0.0

    def slots(self) -> dict[str, Slot]:
        # Noise in the mean would count as spread of the gradient. The spread starts far too large,
        # and in a byte its long decay would be so uneven that steps came out 6% too long.
        return {"mu": FineSlot(dtype=self.mu_dtype), "nu": FineSlot(nonnegative=True)}

    def second_moment(self, g: jax.Array, slots: Slots, scalars: Scalars) -> jax.Array:
        slots["nu"] = mix(slots["nu"], abs_sq(g - slots["mu"]), self.b2) + self.nu_increment
        return scalars["nu_gain"] * slots["nu"]


@constructor
def scale_by_belief(
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: NonNegative = 1e-16,
    eps_root: NonNegative = 1e-16,
    *,
    nesterov: Flag = False,
) -> Transform:
    """The direction of `adabelief`, without rate, sign or decay."""
    return Adabelief(b1, b2, eps, nesterov=nesterov, nu_increment=eps_root)


@constructor
def adabelief(
    learning_rate: Rate,
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: NonNegative = 1e-16,
    eps_root: NonNegative = 1e-16,
    weight_decay: NonNegative | None = None,
    weight_decay_mask: Mask | None = None,
    *,
    nesterov: Flag = False,
    decay_mode: DecayMode = "decoupled",
) -> Transform:
    """`adam` with the second moment `v = b2 * v + (1 - b2) * |g - m|² + eps_root`.

    Zhuang et al., 2020, "AdaBelief Optimizer: Adapting Stepsizes by the Belief in Observed
    Gradients".
    """
    rule = scale_by_belief(b1, b2, eps, eps_root, nesterov=nesterov)
    return optimizer(rule, learning_rate, weight_decay, weight_decay_mask, decay_mode)
