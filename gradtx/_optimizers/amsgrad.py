"""AMSGrad: Adam whose denominator never shrinks."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp

from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import Slots
from gradtx._optimizers.adam import Adam
from gradtx._optimizers.fine_slots import FineSlot
from gradtx._spec.arguments import Beta, DType, Flag, NonNegative, Rate
from gradtx._spec.selectors import Mask
from gradtx._spec.values import constructor
from gradtx._storage.slots import Slot
from gradtx._transforms.decay import DecayMode, optimizer


class Amsgrad(Adam):
    bias_correction_mu: bool = True
    bias_correction_nu: bool = True
    max_raw: bool = False

    def slots(self) -> dict[str, Slot]:
        # The maximum would keep the peaks of the noise in `nu`.
        return super().slots() | {
            "nu": FineSlot(nonnegative=True),
            "nu_max": Slot(nonnegative=True),
        }

    def slot_units(self, route: Hashable) -> str:
        return f"max_raw={self.max_raw or not self.bias_correction_nu}"

    def scalars(self, t: jax.Array, last: Scalars) -> Scalars:
        corrected = {"mu_gain": self.bias_correction_mu, "nu_gain": self.bias_correction_nu}
        return super().scalars(t, last) | {name: 1.0 for name, on in corrected.items() if not on}

    def second_moment(self, g: jax.Array, slots: Slots, scalars: Scalars) -> jax.Array:
        corrected = super().second_moment(g, slots, scalars)
        slots["nu_max"] = jnp.maximum(slots["nu_max"], slots["nu"] if self.max_raw else corrected)
        return scalars["nu_gain"] * slots["nu_max"] if self.max_raw else slots["nu_max"]


@constructor
def scale_by_amsgrad(
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: DType | None = None,
    bias_correction_mu: Flag = True,
    bias_correction_nu: Flag = True,
    *,
    eps_hat: Flag = False,
    max_raw: Flag = False,
) -> Transform:
    """The direction of `amsgrad`, without rate, sign or decay."""
    return Amsgrad(
        b1,
        b2,
        eps,
        eps_root,
        mu_dtype,
        eps_hat=eps_hat,
        bias_correction_mu=bias_correction_mu,
        bias_correction_nu=bias_correction_nu,
        max_raw=max_raw,
    )


@constructor
def amsgrad(
    learning_rate: Rate,
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: DType | None = None,
    bias_correction_mu: Flag = True,
    bias_correction_nu: Flag = True,
    *,
    weight_decay: NonNegative | None = None,
    mask: Mask | None = None,
    decay_mode: DecayMode = "decoupled",
    eps_hat: Flag = False,
    max_raw: Flag = False,
) -> Transform:
    """`adam` with the running maximum of the second moment in its denominator.

    Reddi et al., 2018, "On the Convergence of Adam and Beyond".

    Args:
        max_raw: As in PyTorch and Keras, take the maximum before the bias correction, not after.
    """
    corrections = bias_correction_mu, bias_correction_nu
    rule = scale_by_amsgrad(
        b1, b2, eps, eps_root, mu_dtype, *corrections, eps_hat=eps_hat, max_raw=max_raw
    )
    return optimizer(rule, learning_rate, weight_decay, mask, decay_mode)
