"""SOAP against a float64 transcription of the paper's algorithms 3 and 4."""

import jax
import numpy as np
import pytest

import gradtx
from tests.helpers import abstract, assert_close, gradients, random_tree, train

RATE, B1, B2, B3, EPS, DECAY, EVERY, LONGEST = 0.05, 0.9, 0.95, 0.8, 1e-3, 0.1, 3, 6
# Sides differ by one at most. Otherwise the first gradient leaves some eigenvectors undetermined.
SHAPES = {"square": (4, 4), "stack": (2, 3, 4), "one_sided": (9, 3), "vector": (5,)}


def paper(w, grads):
    if w.ndim == 3:
        return np.stack([paper(w[i], grads[:, i]) for i in range(len(w))])
    rotates = [w.ndim == 2 and n <= LONGEST for n in (w.shape[0], w.shape[-1])]
    shape, w, grads = w.shape, w.reshape(len(w), -1), grads.reshape(len(grads), len(w), -1)
    m, v, left, right = 0, 0, 0, 0
    q_left, q_right = map(np.eye, w.shape)
    for t, g in enumerate(grads, 1):
        m = B1 * m + (1 - B1) * g
        v = B2 * v + (1 - B2) * abs(q_left.conj().T @ g @ q_right) ** 2
        n = q_left.conj().T @ m @ q_right / (1 - B1**t) / (np.sqrt(v / (1 - B2**t)) + EPS)
        w = w - RATE * (q_left @ n @ q_right.conj().T + DECAY * w)
        left = B3 * left + (1 - B3) * g @ g.conj().T
        right = B3 * right + (1 - B3) * g.conj().T @ g
        q_left = eigenvectors(left, q_left, t) if rotates[0] else q_left
        q_right = eigenvectors(right, q_right, t) if rotates[1] else q_right
    return w.reshape(shape)


def eigenvectors(matrix, estimate, t):
    if t == 1:
        return np.linalg.eigh(matrix)[1][:, ::-1]
    return np.linalg.qr(matrix @ estimate)[0] if t % EVERY == 0 else estimate


@pytest.mark.parametrize(
    ("dtype", "shapes", "tol"),
    [("float64", SHAPES, 1e-10), ("float32", SHAPES, 2e-5), ("complex64", {"w": (3, 4)}, 2e-5)],
)
def test_equals_the_paper(dtype, shapes, tol):
    tx = gradtx.soap(
        RATE,
        B1,
        B2,
        EPS,
        shampoo_beta=B3,
        precondition_frequency=EVERY,
        max_precond_dim=LONGEST,
        weight_decay=DECAY,
    )
    with jax.enable_x64(dtype == "float64"):
        params, grads = random_tree(0, shapes, dtype), gradients(20, shapes, dtype)
        actual = train(tx, params, grads)[0]
    wide = jax.tree.map(lambda x: np.asarray(x, np.promote_types(dtype, "f8")), (params, grads))
    assert_close(actual, jax.tree.map(paper, *wide), tol)


def test_long_axes_have_no_basis_and_the_others_are_never_compressed():
    tx = gradtx.chain(gradtx.compress_state("bfloat16"), gradtx.soap(0.1, max_precond_dim=LONGEST))
    state = jax.eval_shape(tx.init, abstract(SHAPES))["soap"]
    left = abstract({"square": (4, 4), "stack": (2, 3, 3)}) | {"one_sided": None, "vector": None}
    assert state["left"] == state["left_basis"] == left
    assert state["right_basis"]["one_sided"].shape == (3, 3)
    assert state["mu"]["square"].dtype == "bfloat16"
