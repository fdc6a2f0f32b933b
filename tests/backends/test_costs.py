"""Counts that repeat, which guard the speed and the memory that `make bench` measures."""

import re

import jax
import pytest

import gradtx
from gradtx import chain
from tests.helpers import abstract, compile_step, gpt_shapes, nbytes
from tests.versions import NORM_IN_PLACE

MAIN = chain(gradtx.clip_by_global_norm(1.0), gradtx.adamw(1e-3))
INT8 = gradtx.compress_state("int8")
GPT = gpt_shapes(1, 512, 4000, 1024)


def temporaries(*args, **kwargs):
    return compile_step(*args, **kwargs).memory_analysis().temp_size_in_bytes


@pytest.mark.mostly_swept("front2-*")
@pytest.mark.parametrize(
    ("front", "dtype", "use_step"),
    [
        (gradtx.identity(), "float32", False),
        (gradtx.dynamic_loss_scale(), "float32", False),
        (gradtx.dynamic_loss_scale(), "bfloat16", False),
        (gradtx.compress_state("bfloat16"), "bfloat16", False),
        (gradtx.accumulate(8), "float32", True),
    ],
)
@NORM_IN_PLACE
def test_the_main_job_updates_in_place(front, dtype, use_step):
    params = abstract(GPT, dtype)
    assert temporaries(chain(front, MAIN), params, use_step=use_step) < 0.01 * nbytes(params)


@pytest.mark.mostly_swept("tx0")
@pytest.mark.parametrize("tx", [gradtx.sgd(0.1, 0.9), gradtx.rmsprop(0.1), gradtx.amsgrad(0.1)])
def test_queueing_the_leaves_costs_no_copy(tx):
    params = abstract([(512, 512)] * 4)
    assert temporaries(tx, params) < 0.01 * nbytes(params)


@pytest.mark.sweep
@pytest.mark.parametrize("rounder", [gradtx.master_weights(24), gradtx.stochastic_rounding()])
@NORM_IN_PLACE
def test_lean_precision_needs_scratch_for_one_leaf(rounder):
    params = abstract([(1024, 1024)] * 6, "bfloat16")
    assert temporaries(chain(rounder, INT8, MAIN), params) <= 2 * 4 * 1024**2


@NORM_IN_PLACE
def test_a_step_reads_its_8_bit_moments_before_it_overwrites_them():
    params = abstract([(512, 512)] * 2, "bfloat16")
    assert temporaries(chain(INT8, MAIN), params, use_step=True) < 0.1 * nbytes(params)


@pytest.mark.sweep
@NORM_IN_PLACE
def test_tracking_stores_the_update_of_one_small_leaf_at_a_time():
    params = abstract([(1024, 1024)] * 3 + [(4096, 1024)])
    scratch = temporaries(chain(gradtx.track_norms(), MAIN), params, use_step=True)
    assert scratch == pytest.approx(4 * 1024**2, rel=0.05)


@pytest.mark.mostly_swept("True-front1-*")
@pytest.mark.parametrize(
    ("front", "dtype"),
    [(gradtx.identity(), "float32"), (INT8, "float32"), (gradtx.master_weights(), "float16")],
)
@pytest.mark.parametrize("use_step", [False, True])
def test_rows_cost_their_rows(front, dtype, use_step):
    rows = jax.eval_shape(gradtx.Rows, abstract((4096,), "int32"), abstract((4096, 64)))
    tx = chain(gradtx.skip_nonfinite(), front, gradtx.clip_by_global_norm(1.0), gradtx.nadam(0.1))
    assert temporaries(tx, abstract((10**6, 64), dtype), rows, use_step) < 16e6


def operations(tx, params, name):
    text = jax.jit(tx.update).lower(params, jax.eval_shape(tx.init, params), params).as_text()
    return len(re.findall(rf"stablehlo\.{name}\b", text))


def test_a_guard_and_a_clip_share_their_reduction():
    params = abstract(GPT)
    guarded = chain(gradtx.dynamic_loss_scale(), gradtx.skip_spikes(), MAIN)
    assert operations(guarded, params, "reduce") == operations(MAIN, params, "reduce")


def test_the_arithmetic_is_lowered_once_for_each_shape():
    few, many = (abstract(gpt_shapes(layers, 8, 16, 4)) for layers in (8, 16))
    for name in ("sqrt", "reduce"):
        assert operations(MAIN, few, name) == operations(MAIN, many, name)


def test_packed_leaves_share_the_kernel_that_takes_them_apart():
    text = compile_step(chain(gradtx.packed(), MAIN), abstract([(8,)] * 40)).as_text()
    assert text.count(" dynamic-slice(") >= 40
    assert text.count(" slice(") < 5
    assert text.count(" multiply(") < 40  # No arithmetic is copied into the slices.


def test_the_clip_factor_is_computed_once():
    text = compile_step(MAIN, abstract([(8,)] * 40)).as_text()
    assert text.count(" select(") < 10


def test_the_tpu_gets_large_leaves_in_turn_and_the_gpu_is_left_alone():
    tx, params = gradtx.adam(0.1), abstract([(512, 512), (8,), (256, 256), (256, 512)])

    def waited_for(platform):
        traced = jax.jit(tx.update).trace(params, jax.eval_shape(tx.init, params))
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        return re.findall(r"optimization_barrier .*?: tensor<(\w+)xf32>", text)

    assert waited_for("tpu") == ["256x256", "256x512"]
    assert waited_for("cuda") == []
