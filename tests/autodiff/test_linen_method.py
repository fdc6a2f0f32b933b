"""`gradtx.flax.TrainState.value_and_step`, against `jax.value_and_grad` and `apply_gradients`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training import train_state

import gradtx
import gradtx.optax
from gradtx.flax import TrainState
from tests.autodiff.models import assert_alike

X = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
KEY, STATISTICS = jax.random.key(0), "_overwrite_with_gradient"


def clipped(library):
    return library.chain(library.clip_by_global_norm(0.1), library.sgd(0.5, momentum=0.9))


CLIPPED = clipped(gradtx)
CASES = {
    "clipped": (CLIPPED, {}),
    "loss_scale": (gradtx.chain(gradtx.dynamic_loss_scale(4), CLIPPED), {}),
    "accumulate": (gradtx.chain(gradtx.accumulate(2), CLIPPED), {"weight": 3.0}),
    "drop_in": (clipped(gradtx.optax), {}),
    "optax": (clipped(optax), {}),
}


def dense(width, float8):
    return nn.Dense(width, dot_general_cls=nn.Fp8DirectDotGeneralOp if float8 else None)


class Model(nn.Module):
    float8: bool

    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False)(dense(4, self.float8)(x) ** 2)
        self.sow("intermediates", "hidden", x)
        return nn.Dropout(0.5, deterministic=False)(x)


def split(variables):
    """What the train state holds, and the other collections."""
    names = ["params", STATISTICS] if STATISTICS in variables else ["params"]
    held = {name: variables[name] for name in names}
    return held, {name: x for name, x in variables.items() if name not in names}


@pytest.mark.mostly_swept("accumulate-float8-jit", "clipped-float32-jit")
@pytest.mark.parametrize("mode", ["jit", "eager"])
@pytest.mark.parametrize("layers", ["float32", "float8"])
@pytest.mark.parametrize("name", CASES)
def test_it_gives_what_the_two_calls_give(name, layers, mode):
    (tx, extra), model = CASES[name], Model(layers == "float8")
    params, rest = split(jax.jit(model.init)(KEY, X))

    def loss_fn(params, rest, x):
        mutable = ["batch_stats", "intermediates"]
        y, changed = model.apply(params | rest, x, rngs={"dropout": KEY}, mutable=mutable)
        return jnp.mean((y - 1) ** 2), changed

    def by_method(state, x):
        return state.value_and_step(loss_fn, rest, x, has_aux=True, **extra)

    def by_two_calls(state, x):
        def scaled(params):
            value = loss_fn(params, rest, x)
            return value[0] * (4 if name == "loss_scale" else 1), value

        (_, value), grads = jax.value_and_grad(scaled, has_aux=True)(state.params)
        return value, state.apply_gradients(grads=grads, **{"tx_kwargs": extra} if extra else {})

    def run(holder, step):
        state = holder.create(apply_fn=None, params=params, tx=tx).replace(step=np.int32(0))
        step = jax.jit(step) if mode == "jit" else step
        value, state = step(step(state, 2 * X)[1], X)
        return value, jnp.asarray(state.step), state.params, state.opt_state

    # Flax's own class takes no keywords, and knows of no window.
    found = run(TrainState, by_method)
    assert_alike(found, run(TrainState if extra else train_state.TrainState, by_two_calls))
    assert not any(
        map(np.array_equal, jax.tree.leaves(found[2]["params"]), jax.tree.leaves(params["params"]))
    )


class Block(nn.Module):
    float8: bool

    @nn.compact
    def __call__(self, x, _):
        return jnp.tanh(dense(128, self.float8)(x)), None


@pytest.mark.mostly_swept("method-*")
@pytest.mark.parametrize("layers", ["float32", "float8"])
@pytest.mark.parametrize("way", ["method", "two_calls"])
def test_scanned_layers_need_no_whole_gradient(way, layers):
    axes, x = {"params": 0, STATISTICS: 0}, np.ones((2, 128), np.float32)
    scanned = nn.scan(nn.remat(Block), axes, split_rngs={"params": True}, length=32)
    model = scanned(layers == "float8")

    def create():
        return TrainState.create(apply_fn=None, params=model.init(KEY, x, None), tx=CLIPPED)

    def loss_fn(params):
        return jnp.sum(model.apply(params, x, None)[0])

    def step(state):
        if way == "method":
            return state.value_and_step(loss_fn)[1]
        return state.apply_gradients(grads=jax.grad(loss_fn)(state.params))

    compiled = jax.jit(step, donate_argnums=0).lower(jax.eval_shape(create)).compile()
    share = compiled.memory_analysis().temp_size_in_bytes / (4 * 32 * 128**2)
    assert share < 0.4 if way == "method" else share > 1


@pytest.mark.parametrize("others", [{}, {STATISTICS: {"scale": np.ones(1, np.float32)}}])
def test_statistics_among_the_parameters_and_keywords_of_the_loss_are_refused(others):
    def loss_fn(params, train=True):
        return jnp.sum(params["params"])

    def create(params):
        return TrainState.create(apply_fn=None, params=params | others, tx=gradtx.sgd(0.1))

    with pytest.raises(ValueError, match="value_and_step: .*'batch_stats'.*as an argument"):
        create({"params": X, "batch_stats": X}).value_and_step(loss_fn)
    with pytest.raises(ValueError, match="the loss takes `train=`.*by position"):
        create({"params": X}).value_and_step(loss_fn, train=False)
