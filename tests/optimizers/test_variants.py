"""Variants of Muon, SOAP and Prodigy against traces of published implementations."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from gradtx import chain, matrix
from tests.helpers import (
    assert_close,
    assert_same_bits,
    at,
    exact_products,
    gradients,
    random_tree,
    train,
)
from tests.versions import enable_x64

TRACES = np.load(Path(__file__).parents[1] / "references" / "variants.npz")
TORCH = matrix(inputs=1, outputs=0)


def recorded(part):
    return {leaf: TRACES[f"{part}/{leaf}"] for leaf in ("wide", "tall")}


def soap_eps(count):
    """The reference adds its ε before it corrects the second moment, and gradtx after."""
    return 1e-2 / jnp.sqrt(1 - 0.95 ** jnp.maximum(count, 1))


AS_RECORDED = {
    "normuon": gradtx.normuon(0.1, 0.9, 0.8, weight_decay=0.1, matrices=TORCH),
    "hyperball": chain(
        gradtx.scale_by_muon(beta=0.9, bias_correction=False), gradtx.hyperball(0.1)
    ),
    "kl_soap": gradtx.soap(
        0.05, 0.9, 0.95, soap_eps, shampoo_beta=0.8, precondition_frequency=3, kl=True
    ),
    "prodigy": gradtx.prodigy(estim_lr0=0.05, bias_correction=False),
    "prodigy_corrected": gradtx.prodigy(estim_lr0=0.05),
}


@pytest.mark.parametrize("name", AS_RECORDED)
def test_equals_the_reference(name):
    expected = recorded(name)
    dtype = expected["wide"].dtype
    given = jax.tree.map(lambda x: x.astype(dtype), (recorded("start"), recorded("grads")))
    with enable_x64(dtype == np.float64):
        assert_close(train(AS_RECORDED[name], *given)[0], expected, 2e-5)


@pytest.mark.device
@pytest.mark.sweep
@pytest.mark.parametrize("name", AS_RECORDED)
def test_is_near_the_reference_in_float32(name):
    given = jax.tree.map(np.float32, (recorded("start"), recorded("grads")))
    with exact_products():
        assert_close(train(AS_RECORDED[name], *given)[0], recorded(name), 1e-3)


@pytest.mark.parametrize("steps", [4, 5])
def test_polar_express_equals_the_reference(steps):
    tx, g = gradtx.scale_by_muon("polar_express", steps), at(recorded("grads"), 0)
    assert_close(jax.jit(tx.update)(g, tx.init(g))[0], recorded(f"polar_express_{steps}"), 2e-4)


def test_the_bfloat16_iteration_is_as_near_to_float32_as_pytorchs():
    def weights(dtype):
        tx = gradtx.muon(0.1, bias_correction=False, matrices=TORCH, ns_dtype=dtype)
        return train(tx, recorded("start")["tall"], recorded("grads")["tall"])[0]

    exact, ours, theirs = weights(None), weights(jnp.bfloat16), recorded("bfloat16")["tall"]
    assert 1e-4 < np.abs(ours - exact).max() < np.abs(theirs - exact).max() < 0.03


def test_the_adam_half_has_a_mask_for_its_decay():
    params = {"w": jnp.ones((2, 2)), "gain": jnp.ones(2), "bias": jnp.ones(2)}
    for build in gradtx.muon, gradtx.normuon:
        tx = build(0.5, adam_weight_decay=1.0, adam_weight_decay_mask=gradtx.select("gain"))
        zeros = jax.tree.map(jnp.zeros_like, params)  # These must also give no step of Muon's.
        found, _ = jax.jit(tx.step)(zeros, tx.init(params), params)
        assert_same_bits(found, params | {"gain": jnp.full(2, 0.5, jnp.float32)})


def test_hyperball_returns_to_the_first_radius_of_each_layer():
    tx, w = gradtx.hyperball(0.1, matrices=matrix()), random_tree(0, (2, 3, 4))
    step, g = jax.jit(tx.step), random_tree(1, w.shape)
    moved, state = step(g, tx.init(w), w)
    moved, _ = step(g, state, 2 * moved)
    assert_close(*(np.linalg.norm(x, axis=(1, 2)) for x in (moved, w)))


def test_hyperball_takes_the_same_step_along_a_huge_direction():
    tx, w = gradtx.hyperball(0.1, matrices=matrix()), random_tree(0, (3, 3, 4))
    step, g = jax.jit(tx.step), random_tree(1, w.shape)
    sizes = np.float32([1, 1e20, 1e37])[:, None, None]
    assert_close(step(sizes * g, tx.init(w), w)[0], step(g, tx.init(w), w)[0])


def test_hyperball_refuses_a_layer_of_zeros_but_resumes_with_one(tmp_path):
    tx, ones = gradtx.hyperball(0.1, matrices=matrix()), np.ones((2, 3, 3), np.float32)
    params = {"w": ones * np.float32([1, 0])[:, None, None]}
    with pytest.raises(ValueError, match="hyperball: .*zeros in 'w' would never move"):
        tx.init(params)
    with pytest.raises(Exception, match="hyperball: .*zeros in 'w' would never move"):
        jax.block_until_ready(jax.jit(tx.init)(params))
    gradtx.save_state(tmp_path / "state", tx, tx.init({"w": ones}), params)
    state = gradtx.load_state(tmp_path / "state", tx, params)
    state = gradtx.migrate_state(tx, state, params, tx, params, report=None)
    found, _ = jax.jit(tx.step)(random_tree(0, {"w": (2, 3, 3)}), state, params)
    assert np.all(found["w"][1] == 0)


@pytest.mark.sweep
def test_kl_soap_starts_late_and_does_not_mind_the_size_of_gradients():
    tx, w, grads = gradtx.soap(0.1, eps=0.0, kl=True), jnp.zeros((4, 4)), gradients(6, (4, 4))
    grads = jnp.asarray(grads).at[:2].set(0)
    expected, _ = train(tx, w, grads)
    assert np.abs(expected).max() > 0.1
    assert_close(train(tx, w, 2.0**-14 * grads)[0], expected, 1e-4)


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="'polar_express' has 5 steps, but `ns_steps` is 6"):
        gradtx.muon(0.1, "polar_express", 6)
    with pytest.raises(ValueError, match="`ns_dtype` must be one of 'bfloat16'"):
        gradtx.muon(0.1, ns_dtype="float16")
    for finished in gradtx.adam(0.1), gradtx.muon(0.1):
        with pytest.raises(ValueError, match="hyperball takes the place of the learning rate"):
            chain(finished, gradtx.hyperball(0.1))
    with pytest.raises(ValueError, match=r"hyperball.*'b' has shape \(3,\).*`partition`"):
        gradtx.hyperball(0.1).init({"b": jnp.ones(3)})
