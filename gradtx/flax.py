"""Flax's `Optimizer` and `TrainState`, which go through `step` instead of `update`.

That lets the engine add each update where it computes it, which `fused`, `accumulate` and
`master_weights` gain most from. Both take any of Optax's optimizers too.
`save_optimizer` and `load_optimizer` resume an `nnx.Optimizer`, Flax's own as well.
"""

import importlib
from typing import TYPE_CHECKING, Any

from gradtx._flax.training import TrainState

__all__ = ["Optimizer", "TrainState", "load_optimizer", "save_optimizer"]

# NNX uses private parts of JAX, so a new JAX can break it while Linen still works. The names that
# need it are therefore imported when they are first used.
_NEED_NNX = {
    "Optimizer": "gradtx._flax.optimizer",
    "load_optimizer": "gradtx._flax.resuming",
    "save_optimizer": "gradtx._flax.resuming",
}

if TYPE_CHECKING:
    from gradtx._flax.optimizer import Optimizer
    from gradtx._flax.resuming import load_optimizer, save_optimizer
else:

    def __getattr__(name: str) -> Any:
        if name not in _NEED_NNX:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if error := _error_of_importing_nnx():
            raise ImportError(
                f"gradtx.flax.{name} needs Flax NNX, which does not import with this JAX. "
                "Installing gradtx with the extra `gradtx[flax]` gives versions that work together."
            ) from error
        return getattr(importlib.import_module(_NEED_NNX[name]), name)


def __dir__() -> list[str]:
    return [*globals()] if _error_of_importing_nnx() else [*globals(), *_NEED_NNX]


def _error_of_importing_nnx() -> Exception | None:
    try:
        importlib.import_module("flax.nnx")
    except (ImportError, AttributeError) as error:
        return error
    return None
