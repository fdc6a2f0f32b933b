"""Adam and NAdam, with or without weight decay."""

import math

import jax
import jax.numpy as jnp

from gradtx._chain.rule import Rule
from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._spec.arguments import Beta, DType, Flag, Hyper, NonNegative, Rate
from gradtx._spec.numerics import abs_sq, debias, mix, sqrt
from gradtx._spec.selectors import Mask
from gradtx._spec.values import constructor
from gradtx._storage.slots import Slot
from gradtx._transforms.decay import DecayMode, optimizer


class Adam(Rule):
    """Variants override `second_moment`, and share the rest."""

    b1: Hyper
    b2: Hyper
    eps: Hyper
    eps_root: Hyper = 0.0
    mu_dtype: str | None = None
    nesterov: bool = False
    eps_hat: bool = False
    momentum_decay: Hyper = None

    elementwise = True
    _carried_by_leaf = ("momentum_product",)

    def slots(self) -> dict[str, Slot]:
        return {"mu": Slot(dtype=self.mu_dtype), "nu": Slot(nonnegative=True)}

    def carried(self) -> Scalars:
        return {} if self.momentum_decay is None else {"momentum_product": 1.0}

    def scalars(self, t: jax.Array, last: Scalars) -> Scalars:
        nu_gain = debias(self.b2, t)
        eps = self.eps * jnp.sqrt(nu_gain) if self.eps_hat else self.eps
        return {"nu_gain": nu_gain, "eps": eps} | self._numerator_gains(t, last)

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        slots["mu"] = mix(slots["mu"], g, self.b1)
        mu = scalars["mu_gain"] * slots["mu"]
        if self.nesterov:
            mu += scalars["g_gain"] * g
        return mu / (sqrt(self.second_moment(g, slots, scalars) + self.eps_root) + scalars["eps"])

    def second_moment(self, g: jax.Array, slots: Slots, scalars: Scalars) -> jax.Array:
        """Advances the estimate of the squared gradient, and returns it corrected for bias."""
        slots["nu"] = mix(slots["nu"], abs_sq(g), self.b2)
        return scalars["nu_gain"] * slots["nu"]

    def _numerator_gains(self, t: jax.Array, last: Scalars) -> Scalars:
        b1 = self.b1
        if not self.nesterov:
            return {"mu_gain": debias(b1, t)} | last
        if self.momentum_decay is None:
            return {"mu_gain": b1 * debias(b1, t + 1), "g_gain": (1 - b1) * debias(b1, t)}
        rate = self.momentum_decay * math.log(0.96)
        now, later = (b1 * (1 - jnp.exp(rate * step) / 2) for step in (t, t + 1))
        product = last["momentum_product"] * now
        gains = {"mu_gain": later / (1 - product * later), "g_gain": (1 - now) / (1 - product)}
        return gains | {"momentum_product": product}


@constructor
def scale_by_adam(
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: DType | None = None,
    *,
    nesterov: Flag = False,
    eps_hat: Flag = False,
    momentum_decay: NonNegative | None = None,
) -> Transform:
    """The direction of `adam` or, with `nesterov`, of `nadam`, without rate, sign or decay."""
    return Adam(b1, b2, eps, eps_root, mu_dtype, nesterov, eps_hat, momentum_decay)


@constructor
def adam(
    learning_rate: Rate,
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: DType | None = None,
    *,
    nesterov: Flag = False,
    weight_decay: NonNegative | None = None,
    mask: Mask | None = None,
    decay_mode: DecayMode = "decoupled",
    eps_hat: Flag = False,
) -> Transform:
    """Adam: the step is `-learning_rate * m / (sqrt(v + eps_root) + eps)`.

    `m` and `v` are the moving averages of `g` and `|g|²`, corrected for their start at zero.
    Kingma and Ba, 2015, "Adam: A Method for Stochastic Optimization".

    Args:
        mu_dtype: The dtype in which `m` is stored. A narrow one is rounded stochastically.
        weight_decay: The strength λ of decay. Every optimizer has this and the next two arguments.
        mask: The leaves to decay: a selector, or any of Optax's masks.
        decay_mode: With rate η and step Δ, "decoupled" is `θ = (1 - ηλ)θ - Δ`, and "cautious" is
            the same only where θ and Δ have one sign. "proximal" is `θ = (θ - Δ) / (1 + ηλ)`.
            "l2" adds `λθ` to the gradient.
        eps_hat: As in Keras, add `eps` before `v` is corrected.

    Examples:
        >>> tx, params = gradtx.adam(0.25), jnp.zeros(2)
        >>> print(tx.step(jnp.array([4.0, -8.0]), tx.init(params), params)[0].round(4))
        [-0.25  0.25]
    """
    rule = Adam(b1, b2, eps, eps_root, mu_dtype, nesterov, eps_hat=eps_hat)
    return optimizer(rule, learning_rate, weight_decay, mask, decay_mode)


@constructor
def adamw(
    learning_rate: Rate,
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: DType | None = None,
    weight_decay: NonNegative = 1e-4,
    mask: Mask | None = None,
    *,
    nesterov: Flag = False,
    decay_mode: DecayMode = "decoupled",
    eps_hat: Flag = False,
) -> Transform:
    """`adam` with decoupled weight decay: each step also shrinks a weight by the rate times λ.

    Loshchilov and Hutter, 2019, "Decoupled Weight Decay Regularization".

    Args:
        learning_rate: A number or a schedule, as the other numbers may be.
        b1: The decay of the gradient's moving average, in [0, 1).
        b2: The decay of its square's moving average, in [0, 1).
        eps: Added to the root of that average. `eps_root` is added inside the root.
        mu_dtype: The dtype in which the first average is stored. The default is float32.
        weight_decay: The λ above.
        mask: The leaves to decay, such as `select(min_ndim=2)`. The default is all of them.
        nesterov: Use Nesterov's momentum.
        decay_mode: "decoupled", "cautious", "proximal" or "l2", as in `adam`.
        eps_hat: As in Keras, add `eps` before the bias correction.
    """
    rule = Adam(b1, b2, eps, eps_root, mu_dtype, nesterov, eps_hat=eps_hat)
    return optimizer(rule, learning_rate, weight_decay, mask, decay_mode)


@constructor
def nadam(
    learning_rate: Rate,
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: DType | None = None,
    *,
    nesterov: Flag = True,
    weight_decay: NonNegative | None = None,
    mask: Mask | None = None,
    decay_mode: DecayMode = "decoupled",
    momentum_decay: NonNegative | None = None,
) -> Transform:
    """`adam` with Nesterov's momentum, which looks one step ahead.

    Dozat, 2016, "Incorporating Nesterov Momentum into Adam".

    Args:
        momentum_decay: The ψ of the paper's warm-up, `b1 * (1 - 0.96**(ψt) / 2)`, as PyTorch
            (0.004) and Keras (1.0) have it. `None` keeps the momentum at `b1`.
    """
    rule = Adam(b1, b2, eps, eps_root, mu_dtype, nesterov, momentum_decay=momentum_decay)
    return optimizer(rule, learning_rate, weight_decay, mask, decay_mode)


@constructor
def nadamw(
    learning_rate: Rate,
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: DType | None = None,
    weight_decay: NonNegative = 1e-4,
    mask: Mask | None = None,
    *,
    nesterov: Flag = True,
    decay_mode: DecayMode = "decoupled",
    momentum_decay: NonNegative | None = None,
) -> Transform:
    """`nadam` with decoupled weight decay."""
    rule = Adam(b1, b2, eps, eps_root, mu_dtype, nesterov, momentum_decay=momentum_decay)
    return optimizer(rule, learning_rate, weight_decay, mask, decay_mode)
