"""Comparing a chain under `fused` with the same chain without it."""

import re

import jax
import numpy as np

import gradtx
from tests.helpers import assert_same_bits, at, types

# Halving is exact, so this has the same bits whether or not a compiler fuses products with sums.
EXACT = gradtx.sgd(0.5, momentum=0.5)
EXACT_LEAN = gradtx.chain(gradtx.stochastic_rounding(), gradtx.compress_state("int8"), EXACT)


def fuse(tx, strict=True):
    return gradtx.chain(gradtx.fused(strict), tx)


def kernel_calls(compiled):
    """The name of the kernel in each call that a compiled program makes."""
    return re.findall(r'custom_call_target="(gradtx_\w+)"', compiled.as_text())


def stepper(tx, use_step=True, **extra):
    def step(params, state, grads):
        if use_step:
            return tx.step(grads, state, params, **extra)
        updates, state = tx.update(grads, state, params, **extra)
        return gradtx.apply_updates(params, updates), state

    return step


def assert_agree(actual, expected, before):
    """Each element has the expected value, but for float32's last few bits.

    Where something is rounded to fewer bits, a last bit can tip it to the next value. That must be
    rare, as it would not be with other noise.
    """
    assert types(actual) == types(expected)
    is_rounded = any(x.dtype.itemsize < 4 and x.dtype != bool for x in jax.tree.leaves(expected))
    trees = map(jax.tree.leaves, (expected, before))
    for (path, x), wanted, old in zip(jax.tree.leaves_with_path(actual), *trees, strict=True):
        name, is_integer = jax.tree_util.keystr(path), x.dtype.kind in "iub"
        x, wanted, old = (np.asarray(a).astype(np.complex128) for a in (x, wanted, old))
        assert np.isfinite(x).all(), name
        error, size = np.abs(x - wanted), np.abs(wanted) + np.abs(old) + np.abs(wanted).mean()
        if "residual" in name:  # It has the error of its much larger weight.
            differs = error > (0 if is_integer else 1e-2 * size)
        else:
            differs = error > (0 if is_integer else 2e-6 * size)
            assert (error <= (1 if is_integer else 0.2 * size)).all(), name
        allowed = 1 + x.size // 200 if is_rounded and x.ndim else 0
        assert differs.sum() <= allowed, f"{name}: {x[differs][:4]} != {wanted[differs][:4]}"


def assert_steps_agree(
    tx, params, grads, use_step=True, strict=True, exact=False, donate=True, kernels=True, **extra
):
    """Takes each step with and without `fused` from the same state. Returns the kernels' calls.

    `kernels` says whether there must be any, and `None` allows both.
    """
    state, fused = tx.init(params), fuse(tx, strict)
    assert_same_bits(fused.init(params), state)
    plain = jax.jit(stepper(tx, use_step, **extra))
    step = jax.jit(stepper(fused, use_step, **extra), donate_argnums=(0, 1) if donate else ())
    step = step.lower(params, state, at(jax.device_get(grads), 0)).compile()
    if kernels is not None:
        assert bool(kernel_calls(step)) == kernels
    for i in range(len(jax.tree.leaves(grads)[0])):
        g, before = at(jax.device_get(grads), i), (params, state)
        given = jax.tree.map(lambda x: jax.device_put(np.array(x), x.sharding), before)
        actual, (params, state) = step(*given, g), plain(params, state, g)
        if exact:
            assert_same_bits(actual, (params, state))
        else:
            assert_agree(actual, (params, state), before)
        if not donate:
            assert_same_bits(given, before)
    return kernel_calls(step)
