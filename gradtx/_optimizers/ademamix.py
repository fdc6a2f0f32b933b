"""AdEMAMix: Adam with a second, much slower momentum."""

import jax

from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._optimizers.adam import Adam
from gradtx._optimizers.fine_slots import ByteSlot
from gradtx._spec.arguments import (
    Beta,
    DType,
    Fraction,
    Hyper,
    NonNegative,
    Rate,
)
from gradtx._spec.numerics import mix, sqrt
from gradtx._spec.selectors import Mask
from gradtx._spec.values import constructor
from gradtx._storage.slots import Slot
from gradtx._transforms.decay import (
    DecayMode,
    optimizer,
)


class Ademamix(Adam):
    b3: Hyper = 0.9999
    alpha: Hyper = 5.0

    def slots(self) -> dict[str, Slot]:
        fast, slow = Slot(dtype=self.mu_dtype), ByteSlot(dtype=self.mu_dtype)
        return {"m1": fast, "m2": slow, "nu": Slot(nonnegative=True)}

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        slots["m1"] = mix(slots["m1"], g, self.b1)
        slots["m2"] = mix(slots["m2"], g, self.b3)
        mixture = scalars["mu_gain"] * slots["m1"] + self.alpha * slots["m2"]
        return mixture / (sqrt(self.second_moment(g, slots, scalars) + self.eps_root) + self.eps)


@constructor
def scale_by_ademamix(
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    b3: Fraction = 0.9999,
    alpha: NonNegative = 6.0,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: DType | None = None,
) -> Transform:
    """The direction of `ademamix`, without rate, sign or decay."""
    return Ademamix(b1, b2, eps, eps_root, mu_dtype, b3=b3, alpha=alpha)


@constructor
def ademamix(
    learning_rate: Rate,
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    b3: Fraction = 0.9999,
    alpha: NonNegative = 5.0,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: DType | None = None,
    weight_decay: NonNegative = 0.0,
    mask: Mask | None = None,
    *,
    decay_mode: DecayMode = "decoupled",
) -> Transform:
    """`adam` with the numerator `m1 + alpha * m2`, where `m2` averages `g` with the decay `b3`.

    `m2` is not corrected for bias. The paper warms up `alpha` and `b3`, which take schedules.
    Pagliardini et al., 2024, "The AdEMAMix Optimizer: Better, Faster, Older".

    Args:
        mu_dtype: The dtype in which `m1` and `m2` are stored.
    """
    rule = scale_by_ademamix(b1, b2, b3, alpha, eps, eps_root, mu_dtype)
    return optimizer(rule, learning_rate, weight_decay, mask, decay_mode)
