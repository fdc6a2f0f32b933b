import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from tests.helpers import assert_close, assert_same_bits, random_tree, widened


def clipped(tx, grads):
    updates, state = jax.jit(tx.update)(grads, tx.init(grads))
    return updates, gradtx.metrics(state).get("grad_norm")


@pytest.mark.device
def test_float16_does_not_overflow():
    updates, _ = clipped(gradtx.clip_by_global_norm(1.0), jnp.array([300, 1], jnp.float16))
    assert updates.tolist() == pytest.approx([1.0, 1 / 300], 1e-3)


@pytest.mark.device
def test_many_bfloat16_leaves_add_up():
    leaves = [np.ones((), jnp.bfloat16)] * 600
    assert jax.jit(gradtx.global_norm)(leaves) == pytest.approx(math.sqrt(600), widened(1e-6))


@pytest.mark.mostly_swept("float32-1", "float32-3.5", "float32-inf")
@pytest.mark.device
@pytest.mark.parametrize("order", [1, 2, 3.5, 40, math.inf])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.complex64])
def test_vector_norms_of_any_order(order, dtype):
    grads = jax.tree.map(lambda x: 100 * x, random_tree(dtype=dtype))

    def norm(*leaves):
        return np.linalg.norm(np.concatenate([np.ravel(x) for x in leaves]).astype(complex), order)

    total = norm(*jax.tree.leaves(grads))
    updates, reported = clipped(gradtx.clip_by_global_norm(2.0, ord=order, eps=0.5), grads)
    assert reported == pytest.approx(total, widened(1e-5))
    assert_close(updates, jax.tree.map(lambda g: g * 2 / (total + 0.5), grads))
    updates, _ = clipped(gradtx.clip_by_norm(150.0, ord=order), grads)
    assert_close(updates, jax.tree.map(lambda g: g * min(1, 150 / norm(g)), grads))


def test_a_matrix_has_no_operator_norm():
    assert gradtx.global_norm(jnp.array([[1.0, 2.0], [3.0, 4.0]]), ord=1) == 10
    assert gradtx.global_norm(jnp.array([30.0, -40.0]), ord=math.inf) == 40


def test_limits_of_zero_and_infinity():
    grads = jnp.array([3.0, 4.0])
    assert not clipped(gradtx.clip_by_global_norm(0.0), grads)[0].any()
    assert not clipped(gradtx.clip_by_global_norm(0.0), 0 * grads)[0].any()
    assert_same_bits(clipped(gradtx.clip_by_global_norm(math.inf), grads)[0], grads)


def test_clip_by_value():
    assert clipped(gradtx.clip(1.0), jnp.array([-3.0, 0.5]))[0].tolist() == [-1, 0.5]
    assert clipped(gradtx.clip(1.0), jnp.array(3 - 0.5j))[0] == 1 - 0.5j


def test_a_clip_of_the_update_does_not_pose_as_the_gradients():
    tx = gradtx.chain(gradtx.skip_nonfinite(), gradtx.sgd(0.5), gradtx.clip_by_global_norm(1.0))
    found = gradtx.metrics(tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.ones(2)))[1])
    assert (found["grad_norm"], found["update_norm"]) == (5, 2.5)
