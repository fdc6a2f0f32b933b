"""The optimizers that several benchmarks share."""

from typing import Any

import jax.numpy as jnp

import gradtx

RATE, DECAY, MAX_NORM = 1e-3, 0.1, 1.0

_INT8 = gradtx.compress_state("int8")

# The parameters' dtype, and the stages that go before the optimizer.
PRECISION_OPTIONS = {
    "float32": (jnp.float32, ()),
    "float32, bfloat16 state": (jnp.float32, (gradtx.compress_state("bfloat16"),)),
    "float32, int8 state": (jnp.float32, (_INT8,)),
    "bfloat16": (jnp.bfloat16, ()),
    "master 32": (jnp.bfloat16, (gradtx.master_weights(),)),
    "master 24": (jnp.bfloat16, (gradtx.master_weights(24),)),
    "master 24, int8 state": (jnp.bfloat16, (gradtx.master_weights(24), _INT8)),
    "bfloat16, int8 state": (jnp.bfloat16, (_INT8,)),
}


def clipped_adamw(library: Any, rate: Any = RATE, **options: Any) -> Any:
    """Global-norm clipping and AdamW from `library`, which is `gradtx` or `optax`."""
    adamw = library.adamw(rate, weight_decay=DECAY, **options)
    return library.chain(library.clip_by_global_norm(MAX_NORM), adamw)
