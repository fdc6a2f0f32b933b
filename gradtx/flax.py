"""Flax's `Optimizer` and `TrainState`, which go through `step` instead of `update`.

That lets the engine add each update where it computes it, which `fused`, `accumulate` and
`master_weights` gain most from. Both take any of Optax's optimizers too.
`save_optimizer` and `load_optimizer` resume an `nnx.Optimizer`, Flax's own as well.
"""

from gradtx._flax.resuming import load_optimizer, save_optimizer
from gradtx._flax.training import Optimizer, TrainState

__all__ = ["Optimizer", "TrainState", "load_optimizer", "save_optimizer"]
