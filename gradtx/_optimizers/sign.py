"""Lion, signSGD and Signum: steps of one size, in the direction of a sign."""

from typing import Annotated

import jax
import jax.numpy as jnp

from gradtx._chain.chain import recipe
from gradtx._chain.rule import Rule
from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._optimizers.fine_slots import ByteSlot
from gradtx._spec.arguments import (
    Beta,
    DType,
    Fraction,
    Hyper,
    NonNegative,
    OneOf,
    Rate,
)
from gradtx._spec.numerics import mix
from gradtx._spec.selectors import Mask
from gradtx._spec.values import constructor
from gradtx._storage.slots import Slot
from gradtx._transforms.decay import (
    DecayMode,
    optimizer,
)
from gradtx._transforms.momentum import Ema


class Sign(Rule):
    _normalizes = True
    elementwise = True
    passes_gradient = False
    ignores_state = True

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        return jnp.sign(g)


class Lion(Rule):
    b1: Hyper
    b2: Hyper
    mu_dtype: str | None = None
    mode: str = "hard"
    smooth_beta: Hyper = 1.0

    _normalizes = True
    elementwise = True

    def slots(self) -> dict[str, Slot]:
        return {"mu": ByteSlot(dtype=self.mu_dtype)}

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        blend = mix(slots["mu"], g, self.b1)
        slots["mu"] = mix(slots["mu"], g, self.b2)
        if isinstance(self.b1, float) and isinstance(self.b2, float) and self.b1 < self.b2:
            blend = mix(slots["mu"], g, self.b1 / self.b2)  # The same, without the old momentum.
        if self.mode == "smooth":
            return jnp.tanh(self.smooth_beta * blend)
        sign = jnp.sign(blend)
        return jnp.where(jnp.abs(blend) < 1, blend, sign) if self.mode == "refined" else sign


@constructor
def scale_by_sign() -> Transform:
    """Replaces each element by its sign; a complex one by `g / |g|`."""
    return Sign()


@constructor
def scale_by_lion(
    b1: Fraction = 0.9,
    b2: Fraction = 0.99,
    mu_dtype: DType | None = None,
    *,
    mode: Annotated[str, OneOf("hard", "smooth", "refined")] = "hard",
    smooth_beta: NonNegative = 1.0,
) -> Transform:
    """The direction of `lion`, without rate, sign or decay.

    Args:
        mode: "hard" takes the sign of `x`, "smooth" takes `tanh(smooth_beta * x)`, and "refined"
            clips `x` to a magnitude of one.
    """
    return Lion(b1, b2, mu_dtype, mode, smooth_beta)


@constructor
def lion(
    learning_rate: Rate,
    b1: Fraction = 0.9,
    b2: Fraction = 0.99,
    mu_dtype: DType | None = None,
    weight_decay: NonNegative = 1e-3,
    mask: Mask | None = None,
    *,
    decay_mode: DecayMode = "decoupled",
) -> Transform:
    """Lion: the step is `-learning_rate * sign(b1 * m + (1 - b1) * g)`.

    `m` is the moving average of the earlier gradients, with the decay `b2`. It wants a rate several
    times smaller than Adam's, and as much more weight decay. Chen et al., 2023, "Symbolic Discovery
    of Optimization Algorithms".

    Examples:
        >>> tx, params = gradtx.lion(0.25), jnp.zeros(2)
        >>> print(tx.step(jnp.array([4.0, -0.01]), tx.init(params), params)[0])
        [-0.25  0.25]
    """
    return optimizer(Lion(b1, b2, mu_dtype), learning_rate, weight_decay, mask, decay_mode)


@constructor
def sign_sgd(
    learning_rate: Rate,
    *,
    weight_decay: NonNegative | None = None,
    mask: Mask | None = None,
    decay_mode: DecayMode = "decoupled",
) -> Transform:
    """signSGD: the step is `-learning_rate * sign(g)`.

    Bernstein et al., 2018, "signSGD: Compressed Optimisation for Non-Convex Problems".
    """
    return optimizer(Sign(), learning_rate, weight_decay, mask, decay_mode)


@constructor
def signum(
    learning_rate: Rate,
    beta: Beta = 0.9,
    accumulator_dtype: DType | None = None,
    *,
    weight_decay: NonNegative | None = None,
    mask: Mask | None = None,
    decay_mode: DecayMode = "decoupled",
) -> Transform:
    """`sign_sgd` on the moving average of the gradient, whose decay is `beta`."""
    direction = recipe(Ema(beta, False, accumulator_dtype), Sign())
    return optimizer(direction, learning_rate, weight_decay, mask, decay_mode)
