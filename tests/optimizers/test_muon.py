"""Muon against Optax's and PyTorch's, and its routing."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import gradtx
from gradtx import select
from gradtx._optimizers.coefficients import steps_of
from tests.helpers import (
    abstract,
    assert_close,
    at,
    exact_products,
    gradients,
    on_host,
    random_tree,
    train,
)

SHAPES = {"b": (3,), "square": (4, 4), "tall": (9, 4), "tall_too": (9, 4), "wide": (4, 5)}
RATE = optax.linear_schedule(0.1, 0.02, 6)
ADAM = {"adam_b1": 0.7, "adam_b2": 0.8, "adam_eps_root": 0.1, "adam_weight_decay": 0.2}
SETTINGS = {
    "default": {},
    "adam": ADAM | {"adam_learning_rate": 0.3, "eps": 0.1, "nesterov": False, "beta": 0.7},
    "dion": {"ns_coeffs": "dion", "consistent_rms": 0.2, "preconditioning": "spectral"},
    "aol": {"preconditioning": "aol", "ns_coeffs": (2.0, -1.5, 0.5), "ns_steps": 4},
    "schatten": {"preconditioning": "schatten", "adaptive": True, "ns_steps": 2},
}


@pytest.mark.mostly_swept("default", "adam")
@pytest.mark.device
@pytest.mark.parametrize("name", SETTINGS)
def test_equals_optax(name):
    shapes = SHAPES if name == "default" else {"b": (3,), "tall": (9, 4)}
    params, grads = random_tree(0, shapes), gradients(8, shapes)
    ours, theirs = (
        x.muon(RATE, weight_decay=0.3, **SETTINGS[name]) for x in (gradtx, optax.contrib)
    )
    with on_host():
        expected, _ = train(theirs, params, grads)
    with exact_products():
        assert_close(train(ours, params, grads)[0], expected, 3e-5)


@pytest.mark.device
@pytest.mark.sweep
@pytest.mark.parametrize("ns_dtype", [None, "bfloat16"])
def test_is_near_optax_with_the_devices_own_precision_of_products(ns_dtype):
    params, grads = np.zeros((128, 512), np.float32), gradients(3, (128, 512))
    with on_host():
        expected = np.asarray(train(optax.contrib.muon(0.1), params, grads)[0])
    found = np.asarray(train(gradtx.muon(0.1, ns_dtype=ns_dtype), params, grads)[0])
    assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected)


def test_scale_by_muon_equals_optax_on_a_gradient_of_low_rank():
    left, right = random_tree(0, [(16, 2), (2, 64)])
    g = left @ right + 1e-3 * random_tree(1, (16, 64))
    ours, theirs = (
        jax.jit(lambda g, tx=tx: tx.update(g, tx.init(g))[0])(g)
        for tx in (gradtx.scale_by_muon(), optax.contrib.scale_by_muon())
    )
    assert_close(ours, theirs, 3e-5)


def test_stacked_layers_and_convolutions_equal_optax():
    shapes = {"conv": (2, 2, 3, 5), "heads": (4, 2, 3), "rest": {"w": (3, 3)}}

    def axes(cls):
        return {"conv": cls((0, 1, 2), 3), "heads": cls(-1, [0]), "rest": None}

    params, grads = random_tree(0, shapes), gradients(4, shapes)
    theirs = axes(optax.contrib.MuonDimensionNumbers)
    expected = train(optax.contrib.muon(0.1, muon_weight_dimension_numbers=theirs), params, grads)
    for given in (axes(gradtx.MuonDimensionNumbers), lambda params: theirs):
        tx = gradtx.muon(0.1, muon_weight_dimension_numbers=given)
        assert_close(train(tx, params, grads)[0], expected[0], 3e-5)


@pytest.mark.device
@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("default", {}),
        ("match_rms_adamw", {"consistent_rms": 0.2}),
        ("no_nesterov", {"nesterov": False}),
    ],
)
def test_equals_pytorch(variant, settings):
    trace = np.load(Path(__file__).parents[1] / "references" / "muon.npz")
    rates = jnp.asarray(trace["rates"])
    tx = gradtx.muon(
        lambda count: rates[count],
        weight_decay=0.1,
        bias_correction=False,
        muon_weight_dimension_numbers=gradtx.MuonDimensionNumbers(1, 0),
        **settings,
    )
    params, grads, expected = (
        {leaf: trace[f"{part}/{leaf}"] for leaf in ("tall", "wide")}
        for part in ("init", "grads", variant)
    )
    with exact_products():
        assert_close(train(tx, params, grads)[0], at(expected, -1))


def test_masks_route_and_decay():
    params = abstract({"embed": (9, 4), "layers": (2, 4, 4), "w": (4, 4), "b": (4,)})

    def taken(**settings):
        state = jax.eval_shape(gradtx.muon(0.1, **settings).init, params)["partition"]
        mu, adam = state["muon"]["muon"]["mu"], state["adam"]["adam"]["mu"]
        assert all((mu[name] is None) != (adam[name] is None) for name in params)
        return [name for name in mu if mu[name] is not None]

    assert taken(muon_mask=~select("layers")) == ["embed", "w"]
    assert taken(muon_mask=~select("embed", "layers")) == ["w"]
    assert taken(muon_mask=False) == []
    axes, hidden = gradtx.MuonDimensionNumbers(-2, -1), select(min_ndim=2) & ~select("embed")
    assert taken(muon_weight_dimension_numbers=axes, muon_mask=hidden) == ["layers", "w"]

    params = {"decayed": jnp.ones((2, 2)), "spared": jnp.ones((2, 2))}
    tx = gradtx.muon(0.5, weight_decay=0.5, weight_decay_mask=select("decayed"))
    after, _ = train(tx, params, jax.tree.map(lambda x: 0 * x[None], params))
    assert_close(after, params | {"decayed": 0.75 * params["decayed"]})


def test_equal_shapes_share_their_products():
    def products(copies):
        tx, params = gradtx.muon(0.1), abstract([(8, 4)] * copies)
        state = jax.eval_shape(tx.init, params)
        return jax.jit(tx.step).lower(params, state, params).compile().as_text().count(" dot(")

    assert 0 < products(2) == products(6)


@pytest.mark.mostly_swept("muon")
@pytest.mark.parametrize(
    "tx",
    [
        gradtx.muon(0.1),
        gradtx.soap(0.1, precondition_frequency=2),
        gradtx.chain(
            gradtx.adaptive_grad_clip(0.5), gradtx.scale_by_sm3(), gradtx.adafactor(0.1, 2)
        ),
    ],
    ids=["muon", "soap", "factored"],
)
def test_matrix_rules_run_on_an_explicit_mesh(tx):
    shapes = {"rows": (4, 4), "columns": (4, 4)}
    params, grads = random_tree(0, shapes), gradients(3, shapes)
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))
    specs = {
        "rows": NamedSharding(mesh, P("x", None)),
        "columns": NamedSharding(mesh, P(None, "x")),
    }
    sharded = jax.device_put(params, specs)
    state, step = tx.init(sharded), jax.jit(tx.step)
    for i in range(3):
        sharded, state = step(jax.device_put(at(grads, i), specs), state, sharded)
    assert jax.tree.map(lambda x: x.sharding, sharded) == specs
    assert_close(sharded, train(tx, params, grads)[0], 1e-4)


def test_bad_settings_are_named():
    params = {"b": jnp.ones(3), "w": jnp.ones((3, 3))}

    def with_axes(axes):
        return gradtx.muon(0.1, muon_weight_dimension_numbers=axes).init(params)

    with pytest.raises(ValueError, match=r"needs matrices, but 'b' has shape \(3,\)"):
        gradtx.scale_by_muon().init(params)
    with pytest.raises(ValueError, match="distinct axes of 'b', which has 1"):
        with_axes(gradtx.MuonDimensionNumbers())
    with pytest.raises(ValueError, match="distinct axes of 'w'"):
        with_axes({"b": None, "w": gradtx.MuonDimensionNumbers(1, -1)})
    with pytest.raises(ValueError, match="must be MuonDimensionNumbers or None"):
        with_axes((0, 1))
    with pytest.raises(ValueError, match="`ns_coeffs` must have shape"):
        gradtx.muon(0.1, (1.0, 2.0))
    with pytest.raises(ValueError, match="`ns_coeffs` must be one of"):
        gradtx.muon(0.1, "polar")


@pytest.mark.mostly_swept("shape[01]")
@pytest.mark.parametrize("shape", [(127, 256), (128, 256), (192, 128), (193, 128)])
def test_both_sides_of_the_size_from_which_steps_share_a_gram_matrix(shape):
    w, grads = random_tree(0, shape), gradients(2, shape)
    assert_close(
        train(gradtx.muon(1.0), w, grads)[0], train(optax.contrib.muon(1.0), w, grads)[0], 1e-4
    )


def relative_error(shape, singular_values, ns_coeffs, ns_steps):
    """Of Muon's direction against float64, for a gradient with these singular values."""
    rng = np.random.default_rng(0)
    left, _, right = np.linalg.svd(rng.normal(size=shape), full_matrices=False)
    grad = ((left * singular_values) @ right).astype(np.float32)

    # The iteration is a polynomial in each singular value, which needs no product of matrices.
    left, singular_values, right = np.linalg.svd(grad.astype(np.float64), full_matrices=False)
    singular_values /= np.linalg.norm(singular_values)
    for a, b, c in steps_of(ns_coeffs, ns_steps):
        singular_values = a * singular_values + b * singular_values**3 + c * singular_values**5
    expected = (left * singular_values) @ right

    tx = gradtx.scale_by_muon(ns_coeffs, ns_steps)
    found, _ = jax.jit(tx.update)(jnp.asarray(grad), tx.init(jnp.asarray(grad)))
    return np.linalg.norm(np.asarray(found) - expected) / np.linalg.norm(expected)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("ns_coeffs", "ns_steps", "tolerance"),
    [
        ("standard", 5, 2e-5),
        ("polar_express", 5, 3e-5),
        ((3.9505, -6.3029, 2.6377), 5, 2e-5),
        ((1.5, -0.5, 0.0), 20, 5e-6),
    ],
)
def test_sharing_a_gram_matrix_stays_accurate_when_one_direction_dominates(
    ns_coeffs, ns_steps, tolerance
):
    singular_values = np.r_[1.0, np.full(255, 0.03)]
    assert relative_error((256, 1024), singular_values, ns_coeffs, ns_steps) < tolerance


@pytest.mark.mostly_swept("standard-*")
@pytest.mark.parametrize(("ns_coeffs", "tolerance"), [("standard", 2e-5), ("polar_express", 3e-5)])
def test_a_tall_matrix_stays_accurate_when_its_singular_values_decay(ns_coeffs, tolerance):
    assert relative_error((1024, 256), 1 / np.arange(1, 257), ns_coeffs, 5) < tolerance


@pytest.mark.sweep
@pytest.mark.parametrize("size", [0.0, 1e-3, 1e20])
def test_the_spectral_bound_equals_optax_at_any_magnitude(size):
    grad = size * random_tree(0, (4, 8))
    ours, theirs = (
        tx.update(grad, tx.init(grad), jnp.zeros_like(grad))[0]
        for tx in (lib.muon(1.0, preconditioning="spectral") for lib in (gradtx, optax.contrib))
    )
    assert np.isfinite(ours).all()
    assert_close(ours, theirs, 3e-5)


@pytest.mark.mostly_swept("frobenius")
@pytest.mark.parametrize("bound", ["frobenius", "spectral", "aol", "schatten"])
def test_a_huge_gradient_has_the_direction_of_an_ordinary_one(bound):
    """Optax's norms overflow on all but the first of these layers, so it gets them unscaled."""
    grads = random_tree(0, (4, 4, 8))
    sizes = np.float32([1, 1e12, 1e20, 1e37])[:, None, None]
    tx = gradtx.scale_by_muon(preconditioning=bound, matrices=gradtx.matrix())
    found, _ = jax.jit(tx.update)(sizes * grads, tx.init(grads))

    reference = optax.contrib.scale_by_muon(preconditioning=bound)
    expected = jax.jit(jax.vmap(lambda g: reference.update(g, reference.init(g))[0]))(grads)
    assert_close(found, expected, 3e-5)


def assert_direction_equals_optax(grad, **options):
    ours, theirs = (
        jax.jit(tx.update)(grad, tx.init(grad))[0]
        for tx in (lib.scale_by_muon(**options) for lib in (gradtx, optax.contrib))
    )
    assert_close(ours, theirs, 3e-5)


def test_eps_keeps_its_meaning_beside_a_large_gradient():
    grad = 1e6 * random_tree(0, (4, 8))
    assert_direction_equals_optax(grad, eps=1e7, ns_steps=1)


@pytest.mark.mostly_swept("shape0")
@pytest.mark.parametrize("shape", [(7, 4), (5, 5), (4, 7)])
def test_complex_matrices_of_each_shape_equal_optax(shape):
    """The bound "aol" scales rows or columns, so it also shows which side a square matrix uses."""
    grad = random_tree(0, shape) + 1j * random_tree(1, shape)
    assert_direction_equals_optax(grad, preconditioning="aol")


def test_a_huge_element_leaves_other_rows_alone_under_aol():
    grad = jnp.diag(jnp.float32([1e12, 1.0, 0.0]))
    assert_direction_equals_optax(grad, preconditioning="aol")


def test_a_row_of_zeros_stays_zero_beside_a_huge_element_under_aol():
    tx, grad = gradtx.scale_by_muon(preconditioning="aol"), jnp.diag(jnp.float32([1e30, 0.0]))
    found, _ = jax.jit(tx.update)(grad, tx.init(grad))
    assert found[0, 0] > 0.5
    assert found[1, 1] == 0
