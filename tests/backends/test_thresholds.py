"""Both sides of every size at which the engine takes another path, against the plain model.

The clip is active on some steps and not on others, so that neither its factor nor the loss scale
can be lost unseen. One step overflows.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from tests import plain
from tests.features import (
    FEATURES,
    Feature,
    StoredSlots,
    chain_of,
    in_float64,
    models_of,
    step_of,
    trajectory,
)
from tests.helpers import random_tree, widened

pytestmark = [pytest.mark.device, pytest.mark.optimized]

BOTH_PATHS = pytest.mark.parametrize("use_step", [False, True], ids=["update", "step"])

RATE = 0.03
SGD = Feature(gradtx.sgd(RATE), plain.rule(lambda g, *_: -RATE * g))
ADAMW = Feature(
    gradtx.adamw(RATE, eps=0.5, weight_decay=0.1),
    plain.rule(lambda g, p, slots, t: -RATE * (plain.adam(g, p, slots, t) + 0.1 * p)),
)
INT8, PACKED = FEATURES["compress_state"], FEATURES["packed"]
MASTER_32 = Feature(gradtx.master_weights(), plain.master_weights)
MASTER_24 = FEATURES["master_weights"]

# The stages in front of the clip, the parameters' dtype, and the tolerance that the format allows.
PRECISIONS = {
    "float32": ([], "float32", 2e-6),
    "int8": ([INT8], "float32", 2e-6),
    "master": ([MASTER_32], "float16", 2e-6),
    "master24-int8": ([MASTER_24, INT8], "bfloat16", 2e-4),
}


def precisions(*names):
    return pytest.mark.parametrize("precision", names)


def named(shapes):
    return {f"w{i:03}": shape for i, shape in enumerate(shapes)}


def scaled_gradients(shapes):
    """Four steps. Unscaled, their elements are of size 2, 0.25, infinite and 4."""
    rng = np.random.default_rng(1)
    sizes = np.array([4, 0.5, 1, 8])
    grads = {k: rng.normal(size=(4, *shape)) for k, shape in shapes.items()}
    grads = {k: (g * plain.per_replica(sizes, g)).astype(np.float32) for k, g in grads.items()}
    grads[max(grads)][2:3].flat[-1] = np.inf
    return grads


def check(shapes, use_step, precision="float32", front=(), optimizer=(ADAMW,), indices=None):
    """Returns the last state. With `indices`, the gradients are `Rows` of those rows."""
    stages, dtype, tol = PRECISIONS[precision]
    shapes = named(shapes)
    params = random_tree(0, shapes, dtype)
    if indices is None:
        grads = dense = scaled_gradients(shapes)
        size = sum(map(math.prod, shapes.values()))
    else:
        values = scaled_gradients({k: (indices.shape[1], *x[1:]) for k, x in shapes.items()})
        grads = {k: gradtx.Rows(indices, x) for k, x in values.items()}
        dense = {k: scattered(indices, x, shapes[k]) for k, x in values.items()}
        size = sum(x[0].size for x in values.values())

    limit = 0.8 * math.sqrt(size)
    clip = Feature(gradtx.clip_by_global_norm(limit), plain.clip_by_global_norm(limit))
    features = [*front, FEATURES["dynamic_loss_scale"], *stages, clip, *optimizer]
    tx, models = chain_of(features), models_of(features)
    if indices is not None:
        models.insert(0, plain.lazy_rows)
    found = jax.jit(functools.partial(trajectory, tx, use_step=use_step))(params, grads)

    def stored_at(t):
        return StoredSlots(tx, step_of(found, t), params, slack=2.0**-14)

    steps = [in_float64(step_of(dense, np.s_[t : t + 1])) for t in range(4)]
    expected = plain.train(models, in_float64(params), steps, stored_at)[-1]
    (last, state, wide), tol = step_of(found, -1), widened(tol)
    half_tol = max(tol, float(jnp.finfo(dtype).eps))
    for key, wanted in expected.items():
        np.testing.assert_allclose(in_float64(wide[key]), wanted[0], tol, tol, err_msg=key)
        np.testing.assert_allclose(in_float64(last[key]), wanted[0], half_tol, 0.1 * half_tol + tol)
    return state


def scattered(indices, values, shape):
    dense = np.zeros((len(indices), *shape))
    for t, rows in enumerate(indices):
        np.add.at(dense[t], rows, values[t])
    return dense


@pytest.mark.mostly_swept("float32-update", "master-step")
@BOTH_PATHS
@precisions("float32", "int8", "master", "master24-int8")
def test_large_leaves(precision, use_step):
    """A leaf of 2**16 elements is large, and each large one waits for the one before it."""
    check([(257, 256), (255, 257), (256, 256), (2**16,), (3,)], use_step, precision)


@pytest.mark.sweep
@BOTH_PATHS
@precisions("float32", "int8", "master", "master24-int8")
def test_a_leaf_that_is_large_enough_for_a_tpus_kernels(precision, use_step):
    check([(3, 128, 256)], use_step, precision, front=[Feature(gradtx.fused(True), plain.through)])


@pytest.mark.sweep
@BOTH_PATHS
@precisions("float32", "master24-int8")
def test_stacks_that_are_large_though_their_members_are_small(precision, use_step):
    shapes = [(128, 128)] * 4 + [(64, 256)] * 4 + [(256, 64)] * 3
    check(shapes, use_step, precision, front=[PACKED])


@pytest.mark.mostly_swept("float32-update")
@BOTH_PATHS
@precisions("float32", "master")
def test_the_norm_joins_eight_leaves_of_up_to_4096_elements(precision, use_step):
    shapes = [(4096,)] * 8 + [(4097,)] * 8 + [(64, 64)] * 7
    check(shapes, use_step, precision, optimizer=[SGD])


@pytest.mark.mostly_swept("129-*")
@pytest.mark.parametrize(("count", "use_step"), [(128, False), (129, True), (136, False)])
def test_the_norm_joins_at_most_128_leaves(count, use_step):
    check([(3,)] * count, use_step, optimizer=[SGD])


@pytest.mark.mostly_swept("float32-update")
@BOTH_PATHS
@precisions("float32", "master24-int8")
def test_a_stack_of_16_is_taken_apart_in_another_way(precision, use_step):
    shapes = [(2, 4)] * 15 + [(2, 5)] * 16 + [(3,)] * 17 + [(4,)] * 2 + [(5,)]
    check(shapes, use_step, precision, front=[PACKED])


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("count", "stacks", "precision", "use_step"),
    [
        (128, [(128, 2, 4)], "float32", False),
        (129, [(128, 2, 4), (2, 4)], "float32", True),
        (130, [(128, 2, 4), (2, 2, 4)], "master", False),
    ],
)
def test_a_stack_holds_at_most_128(count, stacks, precision, use_step):
    state = check([(2, 4)] * count, use_step, precision, front=[PACKED])
    assert [x.shape for x in jax.tree.leaves(state["adam"]["mu"])] == stacks


@pytest.mark.mostly_swept("*-step")
@BOTH_PATHS
@pytest.mark.parametrize(("options", "most"), [({}, 2**14), ({"max_size": 6}, 6)])
def test_packed_takes_leaves_of_up_to_max_size(options, most, use_step):
    packed = Feature(gradtx.packed(**options), plain.through)
    state = check([(most,)] * 2 + [(most + 1,)] * 2, use_step, front=[packed])
    stored = [x.shape for x in jax.tree.leaves(state["adam"]["mu"])]
    assert stored == [(2, most), (most + 1,), (most + 1,)]


class BatchedMomentum(gradtx.Rule):
    batched = True

    def slots(self):
        return {"trace": gradtx.Slot()}

    def apply(self, g, slots, scalars, leaf):
        slots["trace"] = g + 0.5 * slots["trace"]
        return slots["trace"]


@pytest.mark.mostly_swept("float32-*")
@pytest.mark.parametrize(("precision", "use_step"), [("float32", False), ("int8", True)])
def test_a_batched_rule_on_15_and_on_16_leaves(precision, use_step):
    momentum = Feature(BatchedMomentum(), plain.rule(plain.momentum))
    check([(2, 4)] * 15 + [(2, 5)] * 16 + [(3, 4)], use_step, precision, optimizer=[momentum, SGD])


@pytest.mark.mostly_swept("float32-*")
@pytest.mark.parametrize(("precision", "use_step"), [("float32", False), ("master", True)])
def test_rows_of_the_widths_that_are_gathered_in_pieces(precision, use_step):
    widths = [(16,), (24,), (25,), (32,), (40,), (48,), (56,), (64,), (72,), (4, 6)]
    indices = np.array([[5, 0, 5], [2, 5, 6], [0, 1, 2], [6, 0, 3]])
    check([(7, *width) for width in widths], use_step, precision, indices=indices)


@pytest.mark.mostly_swept("float32-step")
@BOTH_PATHS
@precisions("float32", "master24-int8")
def test_more_rows_than_the_table_has_and_fewer(precision, use_step):
    indices = np.array([[2, 0, 2, 1], [1, 1, 1, 1], [0, 1, 2, 0], [2, 0, 0, 2]])
    check([(3, 24), (4, 33), (5, 64)], use_step, precision, indices=indices)


@pytest.mark.sweep
@pytest.mark.parametrize(("precision", "use_step"), [("float32", True), ("master24-int8", False)])
def test_rows_that_are_as_large_as_a_large_leaf(precision, use_step):
    indices = np.random.default_rng(0).integers(0, 300, (4, 256))
    check([(300, 255), (300, 256), (300, 257)], use_step, precision, indices=indices)


@pytest.mark.sweep
@BOTH_PATHS
def test_int8_needs_a_matrix_with_rows_of_4_and_has_blocks_of_32(use_step):
    shapes = [(3, 3), (64,), (3, 4), (3, 31), (3, 32), (3, 33), (2, 2, 65)]
    state = check(shapes, use_step, "int8")
    stored = [sum(x.nbytes for x in jax.tree.leaves(mu)) for mu in state["adam"]["mu"].values()]
    assert stored == [9 * 2, 64 * 2, 3 * (4 + 1), 3 * (31 + 1), 3 * (32 + 1), 3 * (33 + 2), 4 * 68]


@pytest.mark.parametrize("rows", [2, 1024])
def test_an_outlier_reaches_only_its_own_block_of_32(rows):
    tx = gradtx.chain(INT8.tx, gradtx.trace(0.5))
    grads = np.ones((rows, 65), np.float32)
    grads[0, 31] = grads[1, 32] = 2.0**20
    expected = grads.copy()
    expected[0, :31] = expected[1, 33:64] = 0
    updates, state = jax.jit(tx.update)(grads, tx.init(grads))
    np.testing.assert_array_equal(updates, grads)  # They come from the slot before its rounding.
    np.testing.assert_array_equal(jax.jit(tx.update)(0 * grads, state)[0], expected / 2)
