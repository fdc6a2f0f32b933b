"""Work that is due only at some calls. A GPU runs it as a loop, which here the CPU does too."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx import chain
from gradtx import optax as drop_in
from gradtx._backends import branch
from tests.helpers import abstract, assert_close, gradients, random_tree, train

SHAPES = {"matrix": (6, 32), "other": (32, 4)}
WINDOW, CLIP = gradtx.accumulate(3), gradtx.clip_by_global_norm(1.0)
CHAINS = {
    "adamw": chain(WINDOW, gradtx.skip_nonfinite(), CLIP, gradtx.adamw(0.1)),
    "int8": chain(gradtx.accumulate(3, "int8"), CLIP, gradtx.sgd(0.1, 0.9)),
    "nested": chain(gradtx.accumulate(2), WINDOW, gradtx.adam(0.1), gradtx.average_params(0.9)),
    "schedule_free": chain(WINDOW, gradtx.schedule_free_adamw(0.1)),
    "soap": gradtx.soap(0.01, precondition_frequency=3),
    "foreign": chain(WINDOW, optax.adam(0.1)),
    "drop-in": drop_in.MultiSteps(drop_in.adam(0.1), 3),
}


@pytest.mark.mostly_swept("adamw-True", "drop-in-False")
@pytest.mark.parametrize("use_step", [True, False])
@pytest.mark.parametrize("name", CHAINS)
def test_the_gpus_form_gives_what_the_cond_gives(name, use_step, monkeypatch):
    arguments = CHAINS[name], random_tree(shapes=SHAPES), gradients(7, SHAPES), None, use_step
    expected = train(*arguments, value=np.ones(7))
    monkeypatch.setattr(branch, "_as_cond", branch._for_gpu)
    assert_close(train(*arguments, value=np.ones(7)), expected, tol=1e-4)


@pytest.mark.mostly_swept("adamw")
@pytest.mark.parametrize("name", CHAINS)
def test_on_a_gpu_no_array_passes_through_a_cond(name):
    tx, params = CHAINS[name], abstract(SHAPES)
    traced = jax.jit(tx.step).trace(params, jax.eval_shape(tx.init, params), params)

    def has_cond_of_arrays(platform):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        # A choice by platform is a `case` too, but of one branch.
        return bool(re.search(r"stablehlo\.return .*tensor<6x32xf32>.*\n\s*\}, \{", text))

    assert has_cond_of_arrays("cpu")
    assert not has_cond_of_arrays("cuda")


def test_the_loop_reads_its_carry_and_not_the_array_that_it_replaces(monkeypatch):
    monkeypatch.setattr(branch, "_by_platform", branch._for_gpu)
    jaxpr = jax.make_jaxpr(lambda due, x, y: branch.if_due(due, lambda: x * y, x))(True, 1.0, 2.0)
    (loop,) = (x for x in jaxpr.eqns if x.primitive.name == "while")
    assert loop.invars.count(jaxpr.jaxpr.invars[1]) == 1


@pytest.mark.mostly_swept("adamw")
@pytest.mark.parametrize("name", ["adamw", "drop-in"])
def test_a_window_can_be_differentiated_twice_and_for_a_gpu(name):
    def moved(scale, tx, calls):
        def step(carry, x):
            params, state = carry
            return tx.step(scale * x * params, state, params), None

        params = jnp.arange(1.0, 4.0)
        (params, _), _ = jax.lax.scan(step, (params, tx.init(params)), jnp.ones(calls))
        return jnp.sum(params**2)

    inner = optax.adam(0.1, eps=1.0)
    library = gradtx if name == "adamw" else drop_in
    ours = library.MultiSteps(library.adam(0.1, eps=1.0), 3)
    both = jax.value_and_grad(jax.grad(moved))
    found = jax.jit(lambda scale: both(scale, ours, 6))
    plain = gradtx.GradientTransformation(*inner)
    assert_close(found(0.5), jax.jit(lambda scale: both(scale, plain, 2))(0.5), tol=1e-4)
    assert found.trace(0.5).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("name", ["adamw", "foreign"])
def test_on_a_gpu_update_selects_unless_the_stages_may_be_costly(name):
    tx, params = CHAINS[name], abstract(SHAPES)
    traced = jax.jit(tx.update).trace(params, jax.eval_shape(tx.init, params), params)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert ("stablehlo.while" in text) == (name == "foreign")


@pytest.mark.parametrize("name", ["adamw", "drop-in"])
def test_on_a_mesh_of_gpus_update_selects_only_where_it_clears_the_sums(name):
    tx, mesh = CHAINS[name], jax.sharding.Mesh(jax.devices()[:2], ("i",))
    params = jax.device_put(random_tree(shapes=SHAPES), jax.NamedSharding(mesh, jax.P()))
    traced = jax.jit(tx.update).trace(params, jax.eval_shape(tx.init, params), params)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert ("stablehlo.while" in text) == (name == "adamw")
