"""Clip + AdamW from other JAX libraries that save memory, for those that are installed.

Each enters twice: in float32, which is its fastest form on a CPU, and in its leanest form that
does not lose small updates.
"""

import importlib.util
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax

from benchmarks.harness import ROUNDED, Contender, Jitted, Step, through_update
from benchmarks.recipes import DECAY, MAX_NORM, RATE
from benchmarks.workloads import PyTree


class Start(Protocol):
    params: PyTree
    grads: Sequence[PyTree]


def installed(float32: Start, bfloat16: Start, peer: str) -> dict[str, Contender]:
    contenders = {}
    if importlib.util.find_spec("flashoptim_jax"):
        contenders |= _flashoptim(float32, bfloat16, peer)
    if importlib.util.find_spec("rollfast"):
        contenders |= _rollfast(float32, bfloat16, peer)
    return contenders


def _flashoptim(float32: Start, bfloat16: Start, peer: str) -> dict[str, Contender]:
    import flashoptim_jax

    # Its kernels are written for Triton, which needs a GPU. Elsewhere it has a path through XLA.
    has_kernels = jax.default_backend() == "gpu"
    name = "flashoptim" if has_kernels else "flashoptim without its GPU kernels"

    def entry(start: Start, storage: dict[str, Any], **options: Any) -> Contender:
        tx = flashoptim_jax.flash_adamw(RATE, weight_decay=DECAY, fused=has_kernels, **storage)

        def step(params: PyTree, state: PyTree, grads: PyTree) -> tuple[PyTree, PyTree]:
            return tx.step(params, state, _clipped(grads))

        return _contender(step, start, tx.init(start.params), peer=peer, **options)

    plain = {"quantize": False, "master_weight_bits": None}
    lean = {"quantize": True, "master_weight_bits": 24}
    return {
        f"{name}, float32": entry(float32, plain),
        f"{name}, master 24, int8 state": entry(bfloat16, lean, tolerance=ROUNDED),
    }


def _rollfast(float32: Start, bfloat16: Start, peer: str) -> dict[str, Contender]:
    import rollfast

    plain = optax.chain(
        optax.clip_by_global_norm(MAX_NORM), rollfast.adamw(RATE, weight_decay=DECAY)
    )
    if hasattr(rollfast, "adamw8"):  # The releases for Python 3.11 do not have it.
        storage, lean = "int8", rollfast.adamw8(RATE, weight_decay=DECAY)
    else:  # `mu_dtype` is the dtype of both moments.
        storage, lean = "bfloat16", rollfast.adamw(RATE, weight_decay=DECAY, mu_dtype=jnp.bfloat16)

    def lean_step(params: PyTree, state: PyTree, grads: PyTree) -> tuple[PyTree, PyTree]:
        moments, key = state
        updates, moments = lean.update(_clipped(grads), moments, params)
        key, noise = jax.random.split(key)
        return rollfast.apply_updates(params, updates, noise), (moments, key)

    plain_step = through_update(plain, optax.apply_updates)
    lean_state = lean.init(bfloat16.params), jax.random.PRNGKey(0)
    return {
        "rollfast, float32": _contender(plain_step, float32, plain.init(float32.params), peer=peer),
        f"rollfast, stochastic, {storage} state": _contender(
            lean_step, bfloat16, lean_state, peer=peer, tolerance=ROUNDED
        ),
    }


def _contender(step: Step, start: Start, state: PyTree, **options: Any) -> Contender:
    # Both libraries put one array into several places, and an array can be donated only once.
    return Jitted(step, start.params, jax.tree.map(jnp.copy, state), start.grads, **options)


def _clipped(grads: PyTree) -> PyTree:
    """Optax's clipping, in float32 as gradtx's is, for a library that has none of its own."""
    wide = jax.tree.map(lambda x: x.astype(jnp.float32), grads)
    return optax.clip_by_global_norm(MAX_NORM).update(wide, optax.EmptyState())[0]
