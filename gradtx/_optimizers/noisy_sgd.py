"""Gradient descent with annealed noise."""

from gradtx._chain.transform import Transform
from gradtx._spec.arguments import (
    NonNegative,
    Rate,
)
from gradtx._spec.selectors import Mask
from gradtx._spec.values import constructor
from gradtx._transforms.decay import (
    DecayMode,
    optimizer,
)
from gradtx._transforms.noise import Key, add_noise


@constructor
def noisy_sgd(
    learning_rate: Rate,
    eta: NonNegative = 0.01,
    gamma: NonNegative = 0.55,
    key: Key | None = None,
    *,
    seed: Key | None = None,
    weight_decay: NonNegative | None = None,
    mask: Mask | None = None,
    decay_mode: DecayMode = "decoupled",
) -> Transform:
    """`sgd` after `add_noise`, whose variance at step `t` is `eta / t**gamma`."""
    noise = add_noise(eta, gamma, key, seed=seed)
    return optimizer(noise, learning_rate, weight_decay, mask, decay_mode)
