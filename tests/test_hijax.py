"""NNX's variables under `var_defaults(hijax=True)`, which are leaves and not boxes."""

import jax
import jax.numpy as jnp
import optax
import pytest

import gradtx
import gradtx.flax
import gradtx.optax
from tests.helpers import assert_close

flax = pytest.importorskip("flax")
nnx = pytest.importorskip("flax.nnx")
pytestmark = pytest.mark.skipif(not hasattr(nnx, "with_vars"), reason="This Flax is too old.")


@pytest.fixture(params=["jit", "eager"])
def jit(request):
    if request.param == "eager":
        return lambda f: f
    with nnx.var_defaults(hijax=True):
        variable = nnx.Param(jnp.ones(2))
    try:
        jax.jit(lambda x: x.set_value(jnp.zeros(2)))(variable)
    except flax.errors.ImmutableVariableError:
        pytest.skip("This Flax lets nobody assign to such a variable under `jit`.")
    return jax.jit


def recipe(library):
    def kernels(params):
        return jax.tree.map(lambda x: x.ndim > 1, params)

    return library.chain(library.clip_by_global_norm(1.0), library.adamw(0.1, mask=kernels))


def trained(holder, tx, jit):
    @jit
    def step(model, optimizer):
        graph, params = nnx.split(model)
        grad = jax.grad(lambda params: jnp.sum(nnx.merge(graph, params)(jnp.ones(2)) ** 2))
        optimizer.update(model, grad(nnx.with_vars(params, hijax=False)))

    with nnx.var_defaults(hijax=True):
        model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        optimizer = holder(model, tx, wrt=nnx.Param)
        for _ in range(2):
            step(model, optimizer)
    return (model.kernel[...], model.bias[...]), optimizer, model


@pytest.mark.mostly_swept("jit-flax-gradtx", "jit-ours-gradtx.optax", "eager-ours-gradtx")
@pytest.mark.parametrize("library", [gradtx, gradtx.optax])
@pytest.mark.parametrize("holder", ["flax", "ours"])
@pytest.mark.filterwarnings("error::UserWarning")
def test_it_trains_as_with_optax(holder, library, jit):
    holder = nnx.Optimizer if holder == "flax" else gradtx.flax.Optimizer
    wanted = trained(nnx.Optimizer, recipe(optax), jit)[0]
    assert_close(trained(holder, recipe(library), jit)[0], wanted)


def test_step_assigns_to_the_variables(jit):
    with nnx.var_defaults(hijax=True):
        params = {"w": nnx.Param(jnp.ones(2))}
    tx = gradtx.sgd(0.25, 0.9)
    step = gradtx.value_and_step(lambda params: jnp.sum(params["w"][...]), tx)
    jit(lambda params: step(params, tx.init(params))[0])(params)
    assert params["w"][...].tolist() == [0.75, 0.75]


@pytest.mark.sweep
def test_the_optimizer_is_inspected_saved_and_resumed(tmp_path, jit):
    _, optimizer, model = trained(gradtx.flax.Optimizer, recipe(gradtx), jit)
    with nnx.var_defaults(hijax=True):
        assert "adam" in str(gradtx.summary(optimizer.tx, nnx.state(model)))
        gradtx.flax.save_optimizer(tmp_path / "saved", optimizer, model)
        resumed = gradtx.flax.Optimizer(model, optimizer.tx, wrt=nnx.Param)
        gradtx.flax.load_optimizer(tmp_path / "saved", resumed, model)
    assert gradtx.metrics(resumed)["step"] == 2
    assert_close(nnx.as_pure(resumed.opt_state), nnx.as_pure(optimizer.opt_state))


def test_value_and_step_trains_the_variables(jit):
    with nnx.var_defaults(hijax=True):
        model = nnx.Dict(w=nnx.Param(jnp.ones(2)), calls=nnx.BatchStat(jnp.zeros(())))
        optimizer = gradtx.flax.Optimizer(model, gradtx.sgd(0.25, 0.9), wrt=nnx.Param)

        def loss(model):
            model.calls[...] += 1
            return jnp.sum(model.w[...])

        assert jit(lambda m, o: o.value_and_step(loss, m))(model, optimizer) == 2
    assert model.w[...].tolist() == [0.75, 0.75]
    assert model.calls[...] == 1
    assert model.w.hijax and model.calls.hijax


def test_value_and_step_refuses_references():
    model = nnx.Dict(w=nnx.Param(jnp.ones(2)), calls=nnx.BatchStat(jnp.zeros(()), ref=True))
    optimizer = gradtx.flax.Optimizer(model, gradtx.sgd(0.25), wrt=nnx.Param)
    with pytest.raises(TypeError, match="`jax.Ref`.*without `ref=True`"):
        optimizer.value_and_step(lambda model: jnp.sum(model.w[...]), model)
