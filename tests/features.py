"""Each feature beside its plain model, and the check that a chain of them follows the model.

One line in `FEATURES` puts a feature into the tests of pairs and of random chains.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from gradtx import select
from tests import plain
from tests.helpers import assert_same_bits, random_tree
from tests.kernels import kernel_calls
from tests.plain import rule


class Feature(NamedTuple):
    tx: Any
    model: Callable


# By the word with which a message must name them.
FEATURES = {
    "data_parallel": Feature(gradtx.data_parallel("i"), plain.mean_over_replicas),
    "data_parallel ": Feature(
        gradtx.data_parallel("i", shard_state=True), plain.mean_over_replicas
    ),
    "dynamic_loss_scale": Feature(
        gradtx.dynamic_loss_scale(2, growth_interval=2), plain.loss_scale
    ),
    "skip_nonfinite": Feature(gradtx.skip_nonfinite(), plain.guard(1e18)),
    "skip_spikes": Feature(gradtx.skip_spikes(None, max_norm=1e4), plain.guard(1e4)),
    "accumulate": Feature(gradtx.accumulate(2), plain.accumulate_two),
    "master_weights": Feature(gradtx.master_weights(24), plain.through),
    "stochastic_rounding": Feature(gradtx.stochastic_rounding(), plain.through),
    "compress_state": Feature(gradtx.compress_state("int8"), plain.compress),
    "packed": Feature(gradtx.packed(), plain.through),
    "offload_state": Feature(gradtx.offload_state(), plain.through),
    "count_per_leaf": Feature(gradtx.count_per_leaf(), plain.through),
    "scale_by_path": Feature(
        gradtx.scale_by_path({"[av]": np.array([0.5, 1.0, 1.5])}),
        rule(lambda g, *_: g * np.reshape([0.5, 1, 1.5], (3, *[1] * (g.ndim - 2))), ("a", "v")),
    ),
    "track_norms": Feature(gradtx.track_norms(select("[av]")), plain.through),
    "freeze": Feature(gradtx.freeze(select("c")), plain.freeze("c")),
    "lazy_rows": Feature(gradtx.lazy_rows(), plain.lazy_rows),
    "clip": Feature(gradtx.clip(1.0), rule(lambda g, *_: np.clip(g, -1, 1))),
    "clip_by_norm": Feature(gradtx.clip_by_norm(2.0), rule(plain.clip_by_norm)),
    "clip_by_global_norm": Feature(gradtx.clip_by_global_norm(3.0), plain.clip_by_global_norm(3)),
    "scale_by_adam": Feature(gradtx.scale_by_adam(eps=0.5), rule(plain.adam)),
    "add_decayed_weights": Feature(
        gradtx.add_decayed_weights(0.1, select("[ah]*")),
        rule(lambda g, p, *_: g + 0.1 * p, only=("a", "half")),
    ),
    "inject_hyperparams": Feature(
        gradtx.inject_hyperparams(gradtx.scale)(lambda t: 1 / (2 + t)),
        rule(lambda g, p, slots, t: g / (1 + t)),
    ),
    "masked": Feature(
        gradtx.masked(gradtx.trace(0.5), select("b")), rule(plain.momentum, only=("b",))
    ),
    "partition": Feature(
        gradtx.partition(
            {0: gradtx.trace(0.5), 1: gradtx.identity()}, {0: select("[as]")}, default=1
        ),
        rule(plain.momentum, only=("a", "s")),
    ),
    "average_params": Feature(
        gradtx.average_params(0.5, overwrite_every=2),
        rule(plain.average_every_other_step, every_row=True, wide=True),
    ),
    "trace": Feature(optax.trace(0.5), rule(plain.momentum, wide=True)),
}

# It is apart from the others, since its kernels are too slow to build for most of their chains.
FUSED = Feature(gradtx.fused(), plain.through)

# The features select leaves by these names.
SHAPES = {"a": (3, 5), "b": (3, 5), "c": (3, 5), "v": (3,), "s": (), "half": (2, 4)}
INERT = {"n": jnp.arange(3), "empty": jnp.zeros((0, 2)), "resting": jnp.ones(3)}
STEPS, REPLICAS = 6, 2


def chain_of(features):
    return gradtx.chain(*(feature.tx for feature in features))


def models_of(features):
    return [feature.model for feature in features]


def parameters(shapes=SHAPES):
    return random_tree(0, shapes) | {"half": random_tree(0, shapes["half"], jnp.float16)}


def trajectory(tx, params, grads, use_step):
    """The parameters and the state after each step, stacked along a first axis."""

    def body(carry, g):
        params, state = carry
        if use_step:
            params, state = tx.step(g, state, params)
        else:
            updates, state = tx.update(g, state, params)
            params = gradtx.apply_updates(params, updates)
        return (params, state), (params, state)

    return jax.lax.scan(body, (params, tx.init(params)), grads)[1]


def stored_rounding(tx, state, params, slack):
    """Lets the model go on from the compressed slots that gradtx stored, once they are checked.

    The model cannot know which way a slot was rounded, only that it was to a neighbour of the exact
    value. Taking the stored value over lets all that follows be compared as closely as in float32.
    """
    exported = functools.cache(lambda: gradtx.export_state(tx, state, params))

    def rounded(slot, key, exact):
        copies = [
            x
            for name, x in exported().items()
            if name.split("@")[0].endswith(f"/{slot}/{key}") and x.dtype == jnp.bfloat16
        ]
        assert len(copies) in (1, len(exact)), f"no one compressed slot {slot!r} for {key!r}"
        stored = np.stack(copies).astype(float)
        in_a_byte = stored.ndim > 2 and stored.shape[-1] >= 4
        bits = 3 if in_a_byte else 7
        # The margin is for float32's error, and for what is too small beside its block's largest.
        margin = slack(key) * np.abs(exact).max()
        lowest = plain.neighbours(exact - margin, bits)[0]
        highest = plain.neighbours(exact + margin, bits)[1]
        assert ((lowest <= stored) & (stored <= highest)).all(), f"slot {slot!r} of {key!r}"
        return np.broadcast_to(stored, exact.shape)

    return rounded


def in_float64(tree):
    return jax.tree.map(lambda x: np.asarray(x, float), tree)


def step_of(tree, step):
    return jax.tree.map(lambda x: np.asarray(x)[step], tree)


def assert_follows_the_model(
    features, seed, use_step, replicas, shapes=SHAPES, no_gradient=(), on_devices=False
):
    """Trains on gradients with idle rows, and with a NaN if the chain guards against it.

    The replicas are those of `vmap`, under which no kernel runs, unless they are `on_devices`.
    Returns the calls of kernels.
    """
    rng = np.random.default_rng(seed)
    tx, models, trained = chain_of(features), models_of(features), parameters(shapes)
    grads = {k: rng.normal(size=(STEPS, replicas, *shape)) for k, shape in shapes.items()}
    for key in "abv":
        grads[key][rng.random(grads[key].shape[:3]) < 0.6] = 0
    grads = {k: g.astype(np.float32) for k, g in grads.items() if k not in no_gradient}

    def modelled(grads, *rounded_at):
        steps = [in_float64(step_of(grads, t)) for t in range(STEPS)]
        with np.errstate(invalid="ignore"):
            return plain.train(models, in_float64(trained), steps, *rounded_at)

    with_nan = jax.tree.map(np.copy, grads)
    next(iter(with_nan.values()))[2, -1:].flat[0] = np.nan
    try:
        modelled(with_nan)
        grads = with_nan
    except FloatingPointError:
        pass

    params = trained | INERT
    run = functools.partial(trajectory, tx, params, use_step=use_step)
    if on_devices:
        run = jax.pmap(run, "i", in_axes=1, out_axes=1)
    else:
        run = jax.jit(jax.vmap(run, 1, 1, axis_name="i"))
    compiled = run.lower(dict.fromkeys(params) | grads).compile()
    actual, states = compiled(dict.fromkeys(params) | grads)

    def tolerance(key):
        """The model does not round the float16 leaf, whose error reaches the others by norms."""
        return 1e-2 if key == "half" else 1e-3

    expected = modelled(grads, lambda t: stored_rounding(tx, step_of(states, t), params, tolerance))
    still = {k: p for k, p in params.items() if k not in grads}
    assert_same_bits(step_of({k: actual[k] for k in still}, (-1, 0)), still)
    for t in range(STEPS):
        for key, found in in_float64(step_of({k: actual[k] for k in grads}, t)).items():
            wanted, tol = np.broadcast_to(expected[t][key], found.shape), tolerance(key)
            np.testing.assert_allclose(found, wanted, tol, tol, err_msg=f"{key!r} at step {t}")
    return kernel_calls(compiled) if on_devices else []
