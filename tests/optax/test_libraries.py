"""Libraries that were written for Optax give the same results with both of our spellings."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax as theirs
import pytest
from flax import linen as nn
from flax import nnx, serialization
from flax.training import train_state

import gradtx
import gradtx.flax
from gradtx import optax as ours
from tests.helpers import assert_close, random_tree
from tests.versions import JAX

pytestmark = pytest.mark.filterwarnings("error:.*Optax's own code")

X, Y = random_tree(0, (16, 3)), random_tree(1, (16, 2))


def clipped(o):
    return o.chain(o.clip_by_global_norm(1.0), o.adamw(o.cosine_decay_schedule(0.05, 30)))


def numpyro_svi(o):
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import SVI, Trace_ELBO, autoguide

    def model():
        mean = numpyro.sample("mean", dist.Normal(0, 3))
        numpyro.sample("x", dist.Normal(mean, 1), obs=X[:, 0] + 2)

    svi = SVI(model, autoguide.AutoNormal(model), clipped(o), Trace_ELBO())
    result = svi.run(jax.random.key(0), 20, progress_bar=False)
    return result.params, result.losses


def blackjax_vi(o):
    import blackjax

    vi = blackjax.meanfield_vi(lambda x: -jnp.sum((x - 2) ** 2), clipped(o), 4)
    keys = jax.random.split(jax.random.key(0), 20)
    state, info = jax.lax.scan(lambda state, key: vi.step(key, state), vi.init(jnp.zeros(3)), keys)
    return state.mu, state.rho, info.elbo


def optimistix_minimise(o):
    import optimistix

    def loss(w, args):
        return jnp.mean((X @ w - Y) ** 2)

    solver = optimistix.OptaxMinimiser(clipped(o), rtol=1e-9, atol=1e-9)
    return optimistix.minimise(loss, solver, jnp.ones((3, 2)), max_steps=20, throw=False).value


def flax_linen(o, cls=train_state.TrainState):
    model = nn.Dense(2, kernel_init=nn.with_partitioning(nn.initializers.ones, (None, None)))
    params = model.init(jax.random.key(0), X)
    state = cls.create(apply_fn=model.apply, params=params, tx=clipped(o))

    @jax.jit
    def step(state):
        grads = jax.grad(lambda p: jnp.mean((state.apply_fn(p, X) - Y) ** 2))(state.params)
        return state.apply_gradients(grads=grads)

    for _ in range(5):
        state = serialization.from_bytes(state, serialization.to_bytes(step(state)))
    return state.params, state.step


def flax_nnx(o, cls=nnx.Optimizer):
    model = nnx.LoRALinear(3, 2, lora_rank=2, rngs=nnx.Rngs(0))
    tx = o.masked(clipped(o), lambda params: jax.tree.map(lambda x: x.ndim > 0, params))
    optimizer = cls(model, o.MultiSteps(tx, 2), wrt=nnx.LoRAParam)

    @nnx.jit
    def step(model, optimizer):
        # The Flax of JAX 0.7 does not drop the gradients of what is outside `wrt`.
        trained = nnx.DiffState(0, nnx.LoRAParam) if JAX < (0, 10) else 0
        grads = nnx.grad(lambda m: jnp.mean((m(X) - Y) ** 2), argnums=trained)(model)
        optimizer.update(model, grads)

    for _ in range(6):
        step(model, optimizer)
    return jax.tree.leaves(nnx.state(model)), optimizer.step[...]


@functools.cache
def with_optax(run):
    return run(theirs)


@pytest.mark.parametrize("library", [ours, gradtx], ids=["gradtx.optax", "gradtx"])
@pytest.mark.parametrize(
    "run",
    [
        flax_linen,
        flax_nnx,
        *(
            pytest.param(run, marks=pytest.mark.sweep)
            for run in (numpyro_svi, blackjax_vi, optimistix_minimise)
        ),
    ],
)
def test_the_same_results(run, library):
    assert_close(run(library), with_optax(run), 1e-4)


@pytest.mark.mostly_swept("gradtx")
@pytest.mark.parametrize("library", [ours, gradtx, theirs], ids=["gradtx.optax", "gradtx", "optax"])
def test_our_flax_classes_give_flaxs_results(library):
    assert_close(flax_linen(library, gradtx.flax.TrainState), with_optax(flax_linen))
    assert_close(flax_nnx(library, gradtx.flax.Optimizer), with_optax(flax_nnx))


def test_our_flax_classes_go_through_step_and_pass_keywords():
    # An update in bfloat16 cannot take 256 to 0.5, since 255.5 has too many bits.
    tx = gradtx.chain(gradtx.master_weights(), gradtx.polyak_sgd(1e3))
    model = nnx.Linear(1, 1, use_bias=False, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    model.kernel[...] = w = jnp.full((1, 1), 256, jnp.bfloat16)
    grads = jax.tree.map(jnp.ones_like, nnx.state(model))
    gradtx.flax.Optimizer(model, tx, wrt=nnx.Param).update(model, grads, value=255.5)
    state = gradtx.flax.TrainState.create(apply_fn=None, params=w, tx=tx)
    state = state.apply_gradients(grads=jnp.ones_like(w), tx_kwargs={"value": 255.5})
    assert model.kernel[...] == state.params == 0.5


def test_train_state_overwrites_float8_scales_as_flax_does():
    params = {"params": {"w": jnp.ones(2)}, "_overwrite_with_gradient": {"scale": jnp.ones(1)}}
    grads = jax.tree.map(lambda x: 3 * x, params)
    found, expected = (
        cls.create(apply_fn=None, params=params, tx=gradtx.sgd(1.0)).apply_gradients(grads=grads)
        for cls in (gradtx.flax.TrainState, train_state.TrainState)
    )
    np.testing.assert_equal(jax.device_get(found.params), jax.device_get(expected.params))
