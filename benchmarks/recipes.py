"""The optimizers that several benchmarks share."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax

import gradtx
from benchmarks.workloads import PyTree

RATE, DECAY, MAX_NORM = 1e-3, 0.1, 1.0
WINDOW, AVERAGE_DECAY = 4, 0.999

_INT8, _INT4 = gradtx.compress_state("int8"), gradtx.compress_state("int4")

# The parameters' dtype, and the stages that go before the optimizer.
PRECISION_OPTIONS = {
    "float32": (jnp.float32, ()),
    "float32, bfloat16 state": (jnp.float32, (gradtx.compress_state("bfloat16"),)),
    "float32, int8 state": (jnp.float32, (_INT8,)),
    "float32, int4 state": (jnp.float32, (_INT4,)),
    "bfloat16": (jnp.bfloat16, ()),
    "master 32": (jnp.bfloat16, (gradtx.master_weights(),)),
    "master 24": (jnp.bfloat16, (gradtx.master_weights(24),)),
    "master 24, int8 state": (jnp.bfloat16, (gradtx.master_weights(24), _INT8)),
    "bfloat16, int8 state": (jnp.bfloat16, (_INT8,)),
    "bfloat16, int4 state": (jnp.bfloat16, (_INT4,)),
}

LAYERS = gradtx.per_layer(gradtx.select("blocks/*"))


def clipped_adamw(library: Any, rate: Any = RATE, **options: Any) -> Any:
    """Global-norm clipping and AdamW from `library`, which is `gradtx` or `optax`."""
    adamw = library.adamw(rate, weight_decay=DECAY, **options)
    return library.chain(library.clip_by_global_norm(MAX_NORM), adamw)


class Recipe(NamedTuple):
    """Clip + AdamW, with more stages."""

    accumulates: bool = False
    guards: bool = False
    averages: bool = False

    def native(self) -> Any:
        return gradtx.chain(
            *[gradtx.accumulate(WINDOW)] * self.accumulates,
            *[gradtx.skip_nonfinite()] * self.guards,
            clipped_adamw(gradtx),
            *[gradtx.average_params(AVERAGE_DECAY)] * self.averages,
        )

    def spelled_for(self, library: Any) -> Any:
        """The same as Optax's users write it. `library` is `optax` or `gradtx.optax`."""
        tx = clipped_adamw(library)
        if self.guards:
            tx = library.apply_if_finite(tx, 10)
        if self.accumulates:
            tx = library.MultiSteps(tx, WINDOW)
        return _with_average(tx) if self.averages else tx


def _with_average(tx: Any) -> optax.GradientTransformation:
    def update(grads: PyTree, state: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
        updates, inner = tx.update(grads, state[0], params)
        new = optax.apply_updates(params, updates)
        return updates, (inner, optax.incremental_update(new, state[1], 1 - AVERAGE_DECAY))

    return optax.GradientTransformation(lambda params: (tx.init(params), params), update)
