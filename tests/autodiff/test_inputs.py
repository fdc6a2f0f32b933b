"""What `value_and_step` and `value_and_row_grad` refuse, and the odd inputs that they take."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import gradtx
from gradtx._backends import streaming
from tests.autodiff.models import assert_alike, plain_step

SGD, ONE = gradtx.sgd(0.25), jnp.array(1.0)
STACK = np.random.default_rng(0).normal(size=(3, 4, 4)).astype(np.float32) / 2
X = np.random.default_rng(1).normal(size=4).astype(np.float32)


def stack_loss(stack, x):
    return jnp.sum(jnp.abs(lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0] - 1) ** 2)


def by_step(params):
    return gradtx.value_and_step(lambda params: ONE, SGD)(params, SGD.init(params))


def by_rows(params):
    return gradtx.value_and_row_grad(lambda params: ONE, False)(params)


@pytest.mark.parametrize("differentiate", [by_step, by_rows])
def test_nnx_state_that_is_not_parameters_is_refused(differentiate):
    nnx = pytest.importorskip("flax.nnx")
    model = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    for params in model, {"encoder": model}:
        with pytest.raises(ValueError, match=r"value_and_.*NNX module, a BatchNorm.*nnx.split"):
            differentiate(params)
    with pytest.raises(ValueError, match=r"value_and_.*'mean', 'var'.*nnx.Param"):
        differentiate(nnx.state(model))
    differentiate(nnx.state(model, nnx.Param))


def test_a_split_nnx_model_advances_the_rest_of_its_state():
    nnx = pytest.importorskip("flax.nnx")
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(4, momentum=0.0, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params, rest):
        model = nnx.merge(graph, params, rest, copy=True)
        return jnp.sum(model(STACK[0])), nnx.state(model, nnx.Not(nnx.Param))

    step = jax.jit(gradtx.value_and_step(loss, SGD, has_aux=True))
    nnx.update(model, step(params, SGD.init(params), rest)[0][1])
    np.testing.assert_allclose(model.layers[0].mean[...], STACK[0].mean(0), atol=1e-6)
    assert model.layers[1].rngs.count[...] == 1


@pytest.mark.parametrize("differentiate", [by_step, by_rows])
def test_linens_statistics_are_refused(differentiate):
    with pytest.raises(ValueError, match=r"value_and_.*'batch_stats'.*variables\['params'\]"):
        differentiate({"params": {"w": ONE}, "batch_stats": {"mean": ONE}})


@pytest.mark.parametrize("differentiate", [by_step, by_rows])
def test_a_python_float_beside_arrays_is_refused(differentiate):
    with pytest.raises(ValueError, match="value_and_.*'rate'.*eqx.partition"):
        differentiate({"w": ONE, "rate": 0.1})
    with pytest.raises(ValueError, match="value_and_.*'rate'"):  # As under `eqx.filter_jit`.
        jax.eval_shape(lambda w: differentiate({"w": w, "rate": 0.1}), ONE)
    differentiate({"w": 1.0, "layers": 2})


TAKES_ANY = gradtx.chain(optax.chain(optax.sgd(0.25)))
WINDOW = gradtx.chain(gradtx.accumulate(1), SGD)


@pytest.mark.parametrize(
    ("loss", "tx", "name"),
    [
        (lambda w, train=False: w, SGD, "train"),
        (lambda w, train=False: w, TAKES_ANY, "train"),
        (lambda w, **options: w, TAKES_ANY, "train"),
        (lambda w, weight=1.0: w, WINDOW, "weight"),
        (lambda w: w, WINDOW, "wieght"),
    ],
)
def test_a_keyword_that_is_not_clearly_the_optimizers_is_refused(loss, tx, name):
    with pytest.raises(ValueError, match=f"value_and_step: .*`{name}=`.*by position"):
        gradtx.value_and_step(loss, tx)(ONE, tx.init(ONE), **{name: True})


def test_a_keyword_that_is_clearly_the_optimizers_reaches_it():
    step = gradtx.value_and_step(lambda w, weight, **options: w * weight, WINDOW)
    assert step(ONE, WINDOW.init(ONE), 2.0, weight=0.0)[1] == 1
    tx = gradtx.GradientTransformation(lambda _: (), lambda g, s, p, **kw: (kw["push"], s))
    assert gradtx.value_and_step(lambda w: w, tx)(ONE, (), push=2.0)[1] == 3


def test_a_complex_parameter_descends():
    step, z = gradtx.value_and_step(lambda z: jnp.abs(z - 2j) ** 2, SGD), jnp.array(1 + 0j)
    for run in step, jax.jit(step):
        np.testing.assert_allclose(run(z, SGD.init(z))[1], 0.5 + 1j, rtol=1e-6)


def test_complex_layers_are_conjugated_inside_the_loop():
    stack, x = STACK + 0.5j * STACK[::-1], X.astype(np.complex64)
    step, state = gradtx.value_and_step(stack_loss, SGD), SGD.init(stack)
    wanted = stack - 0.25 * np.conj(jax.jit(jax.grad(stack_loss))(stack, x))
    np.testing.assert_allclose(jax.jit(step)(stack, state, x)[1], wanted, atol=1e-5)
    assert "layer by layer" in step.explain(stack, state, x)[""]


def test_no_tracer_leaks():
    tx = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.sgd(0.1, 0.9))
    step = gradtx.value_and_step(lambda *args: (stack_loss(*args), "a note"), tx, has_aux=True)
    with jax.checking_leaks():
        assert "layer by layer" in step.explain(STACK, tx.init(STACK), X)[""]
        jax.eval_shape(gradtx.value_and_row_grad(lambda table: table[:1].sum(), True), X)


def test_a_backward_loop_may_carry_a_key():
    def backward(stack, g):
        def layer(carry, w):
            key, own = jax.random.split(carry[0])
            return (key, 2 * carry[1]), carry[1] * jax.random.uniform(own, w.shape)

        return (lax.scan(layer, (jax.random.key(0), g), stack)[1],)

    loss = jax.custom_vjp(lambda stack: jnp.sum(stack))
    loss.defvjp(lambda stack: (jnp.sum(stack), stack), backward)
    steps = gradtx.value_and_step(loss, SGD), plain_step(loss, SGD)
    assert_alike(*(jax.jit(step)(STACK, SGD.init(STACK)) for step in steps))


@pytest.mark.mostly_swept("value_and_step-0")
@pytest.mark.parametrize("axis", [0, None])
@pytest.mark.parametrize("make_step", [gradtx.value_and_step, plain_step])
def test_layers_in_host_memory_under_vmap(make_step, axis, monkeypatch):
    monkeypatch.setattr(streaming, "_LARGE", 1)
    stack, x = np.stack([STACK, -STACK]) if axis == 0 else STACK, np.stack([X, 2 * X])

    def run(tx):
        def two_steps(stack, x):
            step = make_step(stack_loss, tx)
            return step(*step(stack, tx.init(stack), x)[1:], x)[1]

        return jax.jit(jax.vmap(two_steps, (axis, 0)))(stack, x)

    momentum = gradtx.sgd(0.1, 0.9)
    assert_alike(run(gradtx.chain(gradtx.offload_state(), momentum)), run(momentum))
