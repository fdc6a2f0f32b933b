"""SOAP against the traces of a published implementation, and the size of its steps."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from tests.helpers import abstract, assert_close, at, exact_products, gradients, random_tree, train
from tests.versions import enable_x64

TRACES = np.load(Path(__file__).parents[1] / "references" / "soap.npz")
DENSE = ("square", "wide", "one_sided")
STACKS = gradtx.transformer_matrices({gradtx.select(min_ndim=2): gradtx.matrix()})


def recorded(part, leaves):
    return {leaf: TRACES[f"{part}/{leaf}"] for leaf in leaves}


def recorded_eps(count):
    """The reference adds its ε before it corrects the second moment, and gradtx after."""
    return 1e-2 / jnp.sqrt(1 - 0.95 ** jnp.maximum(count, 1))


AS_RECORDED = gradtx.soap(
    0.05,
    0.9,
    0.95,
    recorded_eps,
    shampoo_beta=0.8,
    precondition_frequency=3,
    max_precond_dim=12,
    matrices=STACKS,
)


@functools.partial(jax.jit, static_argnums=0)
def run(tx, grads, state=None):
    """The last state, and the updates of every step."""

    def step(state, g):
        updates, state = tx.update(g, state, jax.tree.map(jnp.zeros_like, g))
        return state, updates

    return jax.lax.scan(step, tx.init(at(grads, 0)) if state is None else state, grads)


def weights(updates):
    return jax.tree.map(lambda x: np.asarray(x).cumsum(0), updates)


def few_rows(steps, shape, batch):
    """Gradients like an embedding's."""
    rng, grads = np.random.default_rng(0), np.zeros((steps, *shape), np.float32)
    for grad in grads:
        grad[rng.choice(shape[0], batch, replace=False)] = rng.normal(size=(batch, shape[1]))
    return grads


# The reference takes its QR decomposition in float32, whatever the weights' dtype.
@pytest.mark.parametrize(
    ("dtype", "tol"), [("float64", 5e-6), pytest.param("float32", 2e-5, marks=pytest.mark.device)]
)
def test_equals_the_reference_on_dense_gradients(dtype, tol):
    grads, expected = recorded("grads", DENSE), recorded("weights", DENSE)
    for tree, part in ((grads, "grads"), (expected, "weights")):
        tree["stack"] = np.stack([TRACES[f"{part}/wide"], TRACES[f"{part}/wide_too"]], axis=1)
    with enable_x64(dtype == "float64"), exact_products():
        _, updates = run(AS_RECORDED, jax.tree.map(lambda g: g.astype(dtype), grads))
    assert_close(weights(updates), expected, tol)


@pytest.mark.device
@pytest.mark.sweep
def test_the_loss_falls_with_the_devices_own_precision_of_products():
    """Rounding turns the bases, and with them the steps, so the weights cannot be compared."""
    start, noise = random_tree(0, (64, 64)), 0.3 * np.asarray(gradients(40, (64, 64)))
    tx = gradtx.soap(0.03, precondition_frequency=5)

    def step(carry, noise):
        w, state = tx.step(carry[0] + noise, carry[1], carry[0])
        return (w, state), jnp.mean(w**2)

    losses = np.asarray(jax.jit(lambda w: jax.lax.scan(step, (w, tx.init(w)), noise)[1])(start))
    assert (np.diff(losses) < 0).all()
    assert losses[-1] < 0.75 * losses[0]  # With exact products, 0.72 is left.


@pytest.mark.sweep
def test_equals_the_reference_on_embeddings():
    grads, expected = (recorded(part, ("table", "long_table")) for part in ("grads", "weights"))
    with enable_x64():
        grads = jax.tree.map(lambda g: g.astype("float64"), grads)
        state, _ = run(AS_RECORDED, at(grads, slice(1)))
        # The first gradient has rank 4. Any basis of the other directions is right, so take theirs.
        ours, theirs = state["soap"]["left_basis"]["table"], TRACES["left_basis/table"]
        assert_close(abs(ours[:, :4]), abs(theirs[:, :4]))
        state["soap"]["left_basis"]["table"] = theirs
        _, updates = run(AS_RECORDED, at(grads, slice(1, None)), state)
    assert_close(weights(updates), at(expected, slice(1, None)), 5e-6)


def test_leaves_without_a_basis_get_adam():
    grads = gradients(4, {"vector": (5,), "too_long": (3, 3)})
    soap, adam = gradtx.soap(0.1, max_precond_dim=2), gradtx.adam(0.1, 0.95, 0.95)
    assert_close(run(soap, grads)[1], run(adam, grads)[1])


def test_complex_gradients_equal_the_reference_in_a_complex_basis():
    left, right = (np.linalg.qr(random_tree(n, (n, n), "complex64"))[0] for n in (3, 4))
    _, updates = run(AS_RECORDED, left @ TRACES["grads/wide"] @ right)
    assert_close(weights(updates), left @ TRACES["weights/wide"] @ right, 2e-5)


@pytest.mark.mostly_swept("False")
@pytest.mark.parametrize("packed", [False, True])
def test_a_matrix_starts_at_its_own_first_gradient(packed):
    """Without momentum there is no bias to correct, so a late start only delays the steps."""
    tx = gradtx.scale_by_soap(
        0.0, 0.0, 0.5, shampoo_beta=0.8, precondition_frequency=3, matrices=STACKS
    )
    early = np.asarray(gradients(10, (4, 4)))
    late = np.concatenate([np.zeros((3, 4, 4), np.float32), early[:-3]])
    grads = {"early": early, "late": late, "stack": np.stack([early, late], axis=1)}
    _, updates = run(gradtx.chain(gradtx.packed(), tx) if packed else tx, grads)
    assert not updates["late"][:4].any() and updates["late"][4].all()
    assert_close(updates["late"][3:], updates["early"][:-3])
    assert_close(updates["stack"], np.stack([updates["early"], updates["late"]], axis=1))


@pytest.mark.mostly_swept("plain")
@pytest.mark.parametrize(
    "wrappers", [[], [gradtx.packed()], [gradtx.accumulate(2)]], ids=["plain", "packed", "window"]
)
def test_a_leaf_with_a_gradient_on_every_other_step_is_refreshed(wrappers):
    """It takes the steps that it would take alone, whenever the other leaf is refreshed."""
    soap = gradtx.soap(0.1, eps=1e-2, precondition_frequency=2)
    tx = gradtx.chain(*wrappers, gradtx.count_per_leaf(), soap)
    shapes = {"always": (3, 3), "sometimes": (3, 3)}
    start, grads, step = random_tree(0, shapes), gradients(10, shapes), jax.jit(tx.step)
    params, state = start, tx.init(start)
    for i in range(10):
        g = jax.tree.map(lambda x, i=i: np.asarray(x)[i], grads)
        for _ in range(2 if "accumulate" in state else 1):
            params, state = step(g if i % 2 else g | {"sometimes": None}, state, params)
    for name, steps in ("always", slice(None)), ("sometimes", slice(1, None, 2)):
        assert_close(params[name], train(soap, start[name], grads[name][steps])[0], 1e-4)


def test_a_refresh_needs_no_gradient_other_than_zero():
    tx, grads = gradtx.scale_by_soap(precondition_frequency=2), np.array(gradients(5, (3, 3)))
    grads[::2] = 0
    early, late = (run(tx, grads[:n])[0]["soap"]["left_basis"] for n in (4, 5))
    assert abs(abs(early) - abs(late)).max() > 0.01


@pytest.mark.sweep
def test_a_first_gradient_after_none_enters_no_moment():
    tx = gradtx.chain(gradtx.count_per_leaf(), gradtx.scale_by_soap(eps=0.0))
    g = random_tree(0, {"early": (3, 3), "late": (3, 3)})
    state, _ = run(tx, {"early": gradients(3, (3, 3)), "late": np.zeros((3, 3, 3), np.float32)})
    update = jax.jit(tx.update)
    _, state = update(g | {"late": None}, state, g)
    updates, state = update(g, state, g)
    own = {name: slot["late"] for name, slot in state["soap"].items() if isinstance(slot, dict)}
    assert not updates["late"].any() and not own["mu"].any() and not own["nu"].any()
    singular = np.linalg.svd(g["late"], compute_uv=False)
    assert_close(abs(own["left_basis"].T @ g["late"] @ own["right_basis"]), np.diag(singular))


@pytest.mark.sweep
def test_steps_stay_near_the_rate_on_gradients_of_low_rank():
    steps, shape = 40, (64, 16)
    rows, dense = few_rows(steps, shape, 2), np.asarray(gradients(steps, shape))
    when = np.arange(steps)[:, None, None]
    grads = {
        "rows": rows,
        "late": rows * (when >= 9),
        "mostly_idle": rows * (when % 9 < 2),
        "constant": 1e3 * dense[:1].repeat(steps, 0),
        "rank_one": 1e3 * dense[:, :, :1] * dense[0, 0],
    }
    _, updates = run(gradtx.scale_by_soap(matrices=STACKS), np.stack(list(grads.values()), axis=1))
    largest = dict(zip(grads, abs(updates).max((0, 2, 3)).tolist(), strict=True))
    assert all(1 < step < 20 for step in largest.values()), largest


@pytest.mark.parametrize("count", [1, 5])
def test_a_state_whose_moments_predate_its_bases_continues(count):
    """Release 0.1.0 stored the first gradient's moments in the identity basis."""
    tx, grads = gradtx.scale_by_soap(), few_rows(8, (32, 8), 4)
    state, _ = run(tx, grads[:1])
    stale = {"mu": 0.05 * grads[0], "nu": 0.05 * grads[0] ** 2, "count": np.int32(count)}
    _, updates = run(tx, grads[1:], {"soap": state["soap"] | stale})
    assert abs(updates).max() < 20
    if count == 1:
        assert_close(updates, run(tx, grads[1:], state)[1])


def test_long_axes_have_no_basis_and_the_others_are_never_compressed():
    shapes = {"square": (4, 4), "stack": (2, 3, 4), "one_sided": (9, 3), "vector": (5,)}
    soap = gradtx.soap(0.1, max_precond_dim=6, matrices=STACKS)
    tx = gradtx.chain(gradtx.compress_state("bfloat16"), soap)
    state = jax.eval_shape(tx.init, abstract(shapes))["soap"]
    left = abstract({"square": (4, 4), "stack": (2, 3, 3)}) | {"one_sided": None, "vector": None}
    assert state["left"] == state["left_basis"] == left
    assert state["right_basis"]["one_sided"].shape == (3, 3)
    assert state["mu"]["square"].dtype == "bfloat16"


@pytest.mark.mostly_swept("int8")
@pytest.mark.parametrize("storage", ["bfloat16", "int8"])
def test_compression_does_not_inflate_the_steps_on_low_rank_gradients(storage):
    rng = np.random.default_rng(0)
    grads = rng.normal(size=(32, 4)) @ rng.normal(size=(100, 4, 4)) @ rng.normal(size=(4, 32))
    tx = gradtx.chain(gradtx.compress_state(storage), gradtx.scale_by_soap())
    grads = grads.astype(np.float32)
    _, state = train(tx, grads[0], grads[:-1])
    assert np.std(jax.jit(tx.update)(grads[-1], state)[0]) < 0.4
