"""Small models, and the plain train step that `value_and_step` must agree with."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx

LAYERS, WIDTH, WORDS = 3, 16, 11


def weights(dtype=jnp.float32, layers=LAYERS, width=WIDTH):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return jnp.asarray(rng.normal(size=shape) / np.sqrt(width), dtype)

    blocks = {"up": normal(layers, width, 2 * width), "down": normal(layers, 2 * width, width)}
    blocks |= {"bias": normal(layers, 2 * width), "gate": 1 + normal(layers)}
    return {"embed": normal(WORDS, width), "blocks": blocks, "shared": normal(width)}


def block(x, layer, shared):
    return x + layer["gate"] * (jnp.tanh(x @ layer["up"] + layer["bias"]) @ layer["down"]) + shared


def _loss(params, x, tokens):
    logits = (x @ params["embed"].T).astype(jnp.float32)  # The embedding is tied.
    return optax.softmax_cross_entropy_with_integer_labels(logits, (tokens + 1) % WORDS).mean()


def scanned(params, tokens, wrap=lambda f: f, **options):
    def body(x, layer):
        return wrap(block)(x, layer, params["shared"]), None

    x, _ = jax.lax.scan(body, params["embed"][tokens], params["blocks"], **options)
    return _loss(params, x, tokens)


def rematerialised(params, tokens):
    return scanned(params, tokens, jax.checkpoint)


def unrolled(params, tokens):
    x = params["embed"][tokens]
    for layer in params["blocks"]:
        x = block(x, layer, params["shared"])
    return _loss(params, x, tokens)


def unstacked(params):
    blocks = params["blocks"]
    layers = [{k: x[i] for k, x in blocks.items()} for i in range(len(blocks["up"]))]
    return params | {"blocks": layers}


def batch(step, shape=(8,)):
    return jnp.asarray(np.random.default_rng(step).integers(0, WORDS, shape))


def plain_step(loss_fn, tx, scaled=False):
    def step(params, state, *args, **extra):
        def loss_of(params):
            loss = loss_fn(params, *args)
            return gradtx.scale_loss(loss, state) if scaled else loss, loss

        (_, loss), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
        return loss, *tx.step(grads, state, params, value=loss, **extra)

    return step


def assert_alike(found, wanted, rtol=2e-4):
    """Floats may differ by rounding. Of narrow ones and of codes, a few may lie a step apart."""
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    for (path, x), y in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(wanted), strict=True):
        assert (x.dtype, x.shape) == (y.dtype, y.shape), path
        narrow = x.dtype.itemsize < 4
        x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        if narrow:
            assert np.mean(x != y) <= 0.02, path
        else:
            peak = np.max(np.abs(y), initial=0, where=np.isfinite(y))
            np.testing.assert_allclose(x, y, atol=rtol * peak, err_msg=str(path))


def assert_steps_alike(loss_fn, tx, params, steps=4, scaled=False, **extra):
    early = jax.jit(gradtx.value_and_step(loss_fn, tx), donate_argnums=(0, 1))
    plain, state, first = jax.jit(plain_step(loss_fn, tx, scaled)), tx.init(params), params
    for step in range(steps):
        found = early(*jax.tree.map(jnp.copy, (params, state)), batch(step), **extra)
        _, params, state = wanted = plain(params, state, batch(step), **extra)
        assert_alike(found, wanted)
    assert not all(map(np.array_equal, jax.tree.leaves(params), jax.tree.leaves(first)))


def explained(loss_fn, tx, params):
    return gradtx.value_and_step(loss_fn, tx).explain(params, tx.init(params), batch(0))
