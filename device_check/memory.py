"""The peak memory of a whole train step. Each of these runs in a process of its own."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

import gradtx
from benchmarks import transformer, workloads
from benchmarks.peak import device_peak
from benchmarks.recipes import DECAY, PRECISION_OPTIONS, RATE
from benchmarks.transformer import Model, in_backward_pass, plain
from examples.memory import peak_memory

ABOUT = """Two whole train steps of a scanned transformer under AdamW, each row in a new process.
"Device" is the allocator's peak, with what a TPU reserves for temporaries. Where there is no such
figure, as on a CPU, "process" is the peak resident memory, less that at the start, and includes
what compiling took. The compiler's figure is its estimate of the step's arguments and
temporaries."""

MODEL = Model(layers=12, width=768, vocabulary=8192, context=256)
TOY = Model(layers=8, width=256, vocabulary=512, context=16)


def cases_of(small: bool) -> dict[str, Callable[[], list[dict[str, str]]]]:
    def adamw(*front: Any) -> Any:
        return gradtx.chain(*front, gradtx.adamw(RATE, weight_decay=DECAY))

    half, lean = PRECISION_OPTIONS["bfloat16, int8 state"]
    rows = {
        "Optax": (plain, optax.adamw(RATE, weight_decay=DECAY), jnp.float32),
        "gradtx": (plain, adamw(), jnp.float32),
        "value_and_step": (in_backward_pass, adamw(), jnp.float32),
        "value_and_step, fused, bfloat16, int8": (
            in_backward_pass,
            adamw(gradtx.fused(), *lean),
            half,
        ),
        "value_and_step, offload_state": (
            in_backward_pass,
            adamw(gradtx.offload_state()),
            jnp.float32,
        ),
    }
    return {name: partial(peak, name, TOY if small else MODEL, *x) for name, x in rows.items()}


def peak(name: str, model: Model, build: Callable, tx: Any, dtype: Any) -> list[dict[str, str]]:
    device = jax.local_devices()[0]
    has_own = "peak_bytes_in_use" in (device.memory_stats() or {})
    before = 0 if has_own else peak_memory()

    params = workloads.random_like(model.shapes(dtype))
    state, tokens = tx.init(params), model.tokens()
    step = jax.jit(
        build(tx, partial(transformer.loss, attention=_attention)), donate_argnums=(0, 1)
    )
    step = step.lower(params, state, tokens).compile()
    for _ in range(2):
        loss, params, state = jax.block_until_ready(step(params, state, tokens))
    if not math.isfinite(loss):
        raise FloatingPointError(f"the loss is {loss}.")

    used = device_peak(device.memory_stats()) if has_own else peak_memory() - before
    size = workloads.size(params)
    row = {
        f"Step ({size / 1e6:.3g}M parameters)": name,
        "Peak, MB": f"{used / 1e6:.0f}",
        "Of the": "device" if has_own else "process",
        "Bytes a parameter": f"{used / size:.2f}",
        "By the compiler": f"{transformer.compiled_bytes(step) / size:.2f}",
    }
    return [row]


def _attention(*arrays: jax.Array, **options: Any) -> jax.Array:
    """In float32. For bfloat16, JAX asks for a product that GPUs before Ampere do not have."""
    wide = (x.astype(jnp.float32) for x in arrays)
    return jax.nn.dot_product_attention(*wide, **options).astype(arrays[0].dtype)
