import math

import jax.numpy as jnp
import pytest

import gradtx
from gradtx import chain

PARAMS = {"layer": {"kernel": jnp.ones((2, 3)), "bias": jnp.ones(3)}}


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: gradtx.adam(-1e-3), ValueError, r"adam: `learning_rate`.*\[0, inf\).*-0.001"),
        (lambda: gradtx.sgd(math.nan), ValueError, "`learning_rate`.*nan"),
        (lambda: gradtx.adamw(1e-3, b1=1.5), ValueError, r"adamw: `b1`.*\[0, 1\).*1.5"),
        (lambda: gradtx.adam(0.1, jnp.ones(2)), ValueError, r"shape \(2,\)"),
        (lambda: gradtx.clip_by_global_norm(-1), ValueError, "`max_norm`"),
        (lambda: gradtx.accumulate(0), ValueError, r"`k`.*\[1, inf\)"),
        (lambda: gradtx.accumulate(2.5), ValueError, "whole number"),
        (lambda: gradtx.sgd(0.1, nesterov="false"), TypeError, "`nesterov`.*True or False"),
        (lambda: gradtx.adam("1e-3"), TypeError, "'1e-3' is a string"),
        (lambda: gradtx.adam(gradtx.linear_schedule), TypeError, "has not been called"),
        (lambda: gradtx.adam(None), TypeError, "`learning_rate`"),
        (lambda: gradtx.adam(0.1, beta1=0.9), TypeError, "adam.*beta1"),
        (lambda: gradtx.adam(0.1, mu_dtype="int8"), ValueError, "`mu_dtype`.*bfloat16"),
        (lambda: gradtx.adamw(0.1, decay_mode="L1"), ValueError, "'decoupled'.*'L1'"),
        (lambda: gradtx.adamw(0.1, mask="kernel"), TypeError, r"select\('\*kernel'\)"),
        (lambda: gradtx.dynamic_loss_scale(1e-5), ValueError, "`init_scale`.*min_scale"),
        (lambda: gradtx.master_weights(16), ValueError, "32, 24"),
        (lambda: chain(gradtx.adam), TypeError, r"`adam` has not been called"),
        (lambda: chain([gradtx.adam(0.1)]), TypeError, r"chain\(\*stages\)"),
        (lambda: chain(gradtx.constant_schedule(0.1)), TypeError, "expected a transform"),
    ],
)
def test_bad_arguments_fail_at_construction(build, error, message):
    with pytest.raises(error, match=message):
        build()


def with_bias(x):
    return {"layer": PARAMS["layer"] | {"bias": x}}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda tx, s: tx.update(with_bias(jnp.ones((3, 1))), s, PARAMS),
            r"layer/bias.*\(3, 1\).*\(3,\)",
        ),
        (
            lambda tx, s: tx.update(with_bias(jnp.ones((3, 1))), s),
            r"adam.*layer/bias.*\(3, 1\).*\(3,\)",
        ),
        (lambda tx, s: tx.update(with_bias(1j * jnp.ones(3)), s, PARAMS), "layer/bias.*complex64"),
        (lambda tx, s: tx.update(s, PARAMS, PARAMS), "adamw.update.*swapped"),
        (lambda tx, s: tx.step(PARAMS, PARAMS, s), "adamw.step.*swapped"),
        (lambda tx, s: tx.update(PARAMS, s), r"adamw \('weight_decay'\).*`params`"),
        (
            lambda tx, s: tx.update({"layer": {"bias": jnp.ones(3)}}, s, PARAMS),
            "Missing: 'layer/kernel'",
        ),
        (lambda tx, s: tx.update(PARAMS, gradtx.sgd(0.1).init(PARAMS), PARAMS), "'adam'.*found"),
        (lambda tx, s: tx.update(PARAMS, (), PARAMS), "found a tuple"),
        (
            lambda tx, s: gradtx.apply_updates(PARAMS, with_bias(jnp.ones((3, 1)))),
            r"layer/bias.*\(3, 1\)",
        ),
    ],
)
def test_bad_calls_name_the_mistake(call, message):
    tx = gradtx.adamw(0.1)
    with pytest.raises(ValueError, match=message):
        call(tx, tx.init(PARAMS))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (gradtx.select("kernel"), "adamw.*'kernel' matches no.*'layer/kernel'"),
        ({"layer": {"kernel": True}}, "leaves out 'layer/bias'"),
        ({"layer": True, "head": False}, "no parameter 'head'"),
        ({"layer": jnp.ones(3, bool)}, "one concrete boolean"),
    ],
)
def test_bad_masks_fail_at_init(mask, message):
    with pytest.raises(ValueError, match=message):
        gradtx.adamw(0.1, mask=mask).init(PARAMS)
