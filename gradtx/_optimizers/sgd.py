"""Gradient descent, with or without momentum."""

from gradtx._chain.transform import Transform
from gradtx._spec.arguments import DType, Flag, Fraction, NonNegative, Rate
from gradtx._spec.selectors import Mask
from gradtx._spec.values import constructor
from gradtx._transforms.decay import DecayMode, optimizer
from gradtx._transforms.momentum import Trace


@constructor
def sgd(
    learning_rate: Rate,
    momentum: Fraction | None = None,
    nesterov: Flag = False,
    accumulator_dtype: DType | None = None,
    *,
    weight_decay: NonNegative | None = None,
    mask: Mask | None = None,
    decay_mode: DecayMode = "decoupled",
    dampening: Fraction = 0.0,
    lr_in_momentum: Flag = False,
) -> Transform:
    """Stochastic gradient descent: `b = momentum * b + g`, and the step is `-learning_rate * b`.

    Sutskever et al., 2013, "On the importance of initialization and momentum in deep learning".

    Args:
        dampening: As in PyTorch, `g` enters the momentum times `1 - dampening` after step one.
        lr_in_momentum: As in Keras, the momentum sums `learning_rate * g`, so that a change of
            rate acts gradually.
    """
    trace = None if momentum is None else Trace(momentum, nesterov, accumulator_dtype, dampening)
    before, after = (None, trace) if lr_in_momentum else (trace, None)
    return optimizer(before, learning_rate, weight_decay, mask, decay_mode, then=after)
