"""Half precision, compressed state and fused kernels, where a compiler's liberties would show."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import gradtx
from benchmarks.harness import through_step
from device_check import compare, models
from device_check.compare import TOLERANCE, Checks, Finding, Skip, draw
from device_check.models import ADAM, INT8, SHAPES, SMALL_RATE, by_update, master_weights
from tests import plain
from tests.features import Feature
from tests.kernels import EXACT

ABOUT = """Against a plain NumPy model in float64, with a leaf large enough for a TPU's kernels.
Errors are relative norms of the changes, except that a bias is in standard errors, and that "same
bits" gives the share of elements that differ."""

STANDARD_ERRORS = 5
LARGE = {"a": SHAPES["a"]}
MASTER_24 = 5e-2
"""The tolerance for weights of 16 significant bits. Without a residual the error is near 1."""


def checks(small: bool) -> Checks:
    fused, stochastic = models.fused(), gradtx.stochastic_rounding()
    bfloat16_state = Feature(gradtx.compress_state("bfloat16"), plain.compress)
    found = Checks()
    for bits, tolerance in (32, TOLERANCE), (24, MASTER_24):
        master, name = master_weights(bits), f"master {bits}"
        found |= {
            name: partial(small_steps, [master], tolerance),
            f"{name}, by update": partial(small_steps, [master], tolerance, step_for=by_update),
            f"{name}, float16": partial(small_steps, [master], tolerance, jnp.float16),
            f"{name}, fused": partial(small_steps, [fused, master], tolerance),
            f"{name}, int8, fused": partial(small_steps, [fused, master, INT8], tolerance),
        }
    lean = gradtx.chain(stochastic, INT8.tx)
    return found | {
        "bfloat16 state": partial(small_steps, [bfloat16_state], TOLERANCE, jnp.float32),
        "int8, fused, by update": partial(
            small_steps, [fused, INT8], TOLERANCE, jnp.float32, by_update
        ),
        "bias of stochastic rounding": partial(bias, stochastic),
        "bias of stochastic rounding, by update": partial(bias, stochastic, step_for=by_update),
        "bias of stochastic rounding, float16": partial(bias, stochastic, jnp.float16),
        "bias of stochastic rounding, int8": partial(bias, lean),
        "bias of stochastic rounding, int8, fused": partial(bias, gradtx.chain(fused.tx, lean)),
        "same bits as on the host, stochastic, int8": partial(same_bits, lean, lean),
        "same bits as on the host, stochastic, int8, fused": partial(
            same_bits, gradtx.chain(fused.tx, lean), lean
        ),
        "fused runs a kernel": partial(has_kernel, gradtx.chain(fused.tx, lean, EXACT)),
        "float16 gradients under a loss scale": loss_scale,
    }


def small_steps(
    front: list[Feature], tolerance: float, dtype: Any = jnp.bfloat16, step_for: Any = through_step
) -> Finding:
    params, grads = draw(LARGE, 0, dtype, 0.5), models.gradients(dtype, LARGE)
    return models.follows([*front, ADAM, SMALL_RATE], params, grads, tolerance, step_for)


def bias(front: Any, dtype: Any = jnp.bfloat16, step_for: Any = through_step) -> Finding:
    """Steps of a fraction of the weights' spacing add up, on average, to the exact sum."""
    steps, momentum, rate = 16, 0.9, float(jnp.finfo(dtype).eps) / 50
    tx = gradtx.chain(front, gradtx.sgd(rate, momentum))
    params = np.random.default_rng(0).uniform(1.25, 1.75, LARGE["a"]).astype(dtype)
    found = compare.train(step_for(tx), tx.init, params, [np.ones_like(params)] * steps).params[-1]
    exact = -rate * np.cumsum(momentum ** np.arange(steps)).sum()
    errors = found.astype(np.float64) - params.astype(np.float64) - exact
    # The rounding of one step errs by at most half a spacing, in standard deviation. Using this
    # bound, and not the errors' own spread, keeps wild noise from excusing a bias.
    deviation = float(jnp.finfo(dtype).eps) / 2 * steps**0.5
    return compare.worst(
        Finding(float(abs(errors.mean()) / deviation * errors.size**0.5), STANDARD_ERRORS, "mean"),
        Finding(0 if errors.std() <= deviation else np.inf, STANDARD_ERRORS, "spread"),
    )


def same_bits(front: Any, reference: Any) -> Finding:
    """The noise depends only on the seed, the step and the place, and `EXACT` only halves."""
    params, grads = draw(LARGE, 0, jnp.bfloat16), models.gradients(jnp.bfloat16, LARGE)

    def last(front: Any) -> Any:
        tx = gradtx.chain(front, EXACT)
        run = compare.train(through_step(tx), tx.init, params, grads)
        return {"params": run.params[-1], "trace": run.states[-1]["trace"]}

    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        expected = last(reference)
    return compare.share_that_differs(last(front), expected, 1e-3)


def has_kernel(tx: Any) -> Finding:
    """Without a kernel, the checks of `fused` would only repeat those of XLA's code."""
    target = {"cpu": "custom_call @gradtx_", "tpu": "tpu_custom_call"}.get(jax.default_backend())
    if target is None:
        raise Skip("`fused` has kernels only for CPUs and TPUs. Here it runs XLA's code.")
    params = jax.device_put(draw(LARGE, 0, jnp.bfloat16))
    program = jax.jit(tx.step).lower(params, tx.init(params), params).as_text()
    return Finding(float(target not in program), 0, "the program calls no kernel")


def loss_scale() -> Finding:
    """Gradients that float16 holds only when scaled. The first scale overflows, and is halved."""
    tx = gradtx.chain(gradtx.dynamic_loss_scale(2.0**32), gradtx.sgd(1.0))
    slopes = np.random.default_rng(0).uniform(1, 1.5, 4096).astype(np.float32) * 2.0**-27
    slopes[0] = 1.5 * 2.0**-16

    def step(params: Any, state: Any, slopes: Any) -> Any:
        def loss(half: Any) -> Any:
            return gradtx.scale_loss(jnp.sum(half.astype(jnp.float32) * slopes), state)

        # The barrier makes the gradient a real float16 array, as a model's would be.
        grads = jax.lax.optimization_barrier(jax.grad(loss)(params.astype(jnp.float16)))
        return tx.step(grads, state, params)

    run = compare.train(step, tx.init, np.zeros_like(slopes), [slopes] * 3)
    scale = gradtx.metrics(run.states[-1])["loss_scale"]
    found = {"steps taken": np.stack(run.params) / -slopes, "scale": scale}
    expected = {"steps taken": np.arange(3.0)[:, None] + 0 * slopes, "scale": 2.0**31}
    return compare.relative_error(found, expected, 2e-3)
