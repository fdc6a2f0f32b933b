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
from tests.helpers import assert_same_bits, random_tree, widened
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
    "master_weights": Feature(gradtx.master_weights(24), plain.master_weights),
    "stochastic_rounding": Feature(gradtx.stochastic_rounding(), plain.through),
    "compress_state": Feature(gradtx.compress_state("int8"), plain.compress),
    "packed": Feature(gradtx.packed(), plain.through),
    "per_layer": Feature(gradtx.per_layer(select("[av]")), plain.per_layer("a", "v")),
    "offload_state": Feature(gradtx.offload_state(), plain.through),
    "count_per_leaf": Feature(gradtx.count_per_leaf(), plain.through),
    "scale_by_path": Feature(
        gradtx.scale_by_path({"[av]": np.array([0.5, 1.0, 1.5])}),
        rule(lambda g, *_: g * np.reshape([0.5, 1, 1.5], (3, *[1] * (g.ndim - 2))), ("a", "v")),
    ),
    "track_norms": Feature(gradtx.track_norms(select("[av]")), plain.track_norms),
    "freeze": Feature(gradtx.freeze(select("c")), plain.freeze("c")),
    "lazy_rows": Feature(gradtx.lazy_rows(), plain.lazy_rows),
    "clip": Feature(gradtx.clip(1.0), rule(lambda g, *_: np.clip(g, -1, 1))),
    "clip_by_norm": Feature(gradtx.clip_by_norm(2.0), plain.clip_by_norm),
    "clip_by_running_norm": Feature(
        gradtx.clip_by_running_norm(2.0, 1.5, 0.5, 2), plain.clip_by_running_norm
    ),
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

# A chain has to have a rate before it may step.
RATE = Feature(gradtx.scale(1.0), plain.through)

# The features select leaves by these names.
SHAPES = {"a": (3, 5), "b": (3, 5), "c": (3, 5), "v": (3,), "s": (), "half": (2, 4)}
INERT = {"n": jnp.arange(3), "empty": jnp.zeros((0, 2)), "resting": jnp.ones(3)}
STEPS, REPLICAS = 6, 2


def chain_of(features):
    return gradtx.chain(*(feature.tx for feature in features))


def with_rate(features):
    """The features with `RATE` at their end, or before the average, which needs it there."""
    average = FEATURES["average_params"]
    at = features.index(average) if average in features else len(features)
    return [*features[:at], RATE, *features[at:]]


def check_init(features, shapes=SHAPES):
    """Raises what `init` raises for a chain of these features."""
    init = chain_of(features).init
    jax.eval_shape(jax.vmap(init, None, axis_name="i", axis_size=REPLICAS), parameters(shapes))


def has_a_shared_count(tx):
    """Whether Adam may stand outside `count_per_leaf`, so that every leaf needs a gradient."""
    nodes = list(tx._program.everything())
    governed = [x for node in nodes if node.name == "count_per_leaf" for x in node.family()]
    return any(node.name == "adam" and node not in governed for node in nodes)


def models_of(features):
    return [feature.model for feature in features]


def parameters(shapes=SHAPES):
    return random_tree(0, shapes) | {"half": random_tree(0, shapes["half"], jnp.float16)}


class Step(NamedTuple):
    """What a run holds after a step. Without master weights, `masters` are the parameters."""

    params: Any
    state: Any
    masters: Any


def trajectory(tx, params, grads, use_step):
    """Each `Step`, stacked along a first axis."""

    def body(carry, g):
        params, state = carry
        if use_step:
            params, state = tx.step(g, state, params)
        else:
            updates, state = tx.update(g, state, params)
            params = gradtx.apply_updates(params, updates)
        has_masters = "master_weights" in repr(tx)
        masters = gradtx.master_params(tx, state, params) if has_masters else params
        return (params, state), Step(params, state, masters)

    return jax.lax.scan(body, (params, tx.init(params)), grads)[1]


class StoredSlots(plain.Exact):
    """Lets the model go on from the compressed slots that gradtx stored, once they are checked.

    The model cannot know which way a slot was rounded, only that it was to a neighbour of the exact
    value. Taking the stored value over lets all that follows be compared as closely as in float32.
    """

    def __init__(self, tx, step, params, slack):
        self.tx, self.step, self.first_params, self.slack = tx, step, params, widened(slack)

    @functools.cached_property
    def exported(self):
        return gradtx.export_state(self.tx, self.step.state, self.first_params)

    def slot(self, name, key, exact, layered=False):
        copies = [
            x
            for entry, x in self.exported.items()
            if entry.split("@")[0].endswith(f"/{name}/{key}") and x.dtype == jnp.bfloat16
        ]
        assert len(copies) in (1, len(exact)), f"no one compressed slot {name!r} for {key!r}"
        stored = np.stack(copies).astype(float)
        in_a_byte = stored.ndim > 2 + layered and stored.shape[-1] >= 4
        bits = 3 if in_a_byte else 7
        # The margin is for float32's error, and for what is too small beside its block's largest.
        margin = self.slack * np.abs(exact).max()
        lowest = plain.neighbours(exact - margin, bits)[0]
        highest = plain.neighbours(exact + margin, bits)[1]
        assert ((lowest <= stored) & (stored <= highest)).all(), f"slot {name!r} of {key!r}"
        stored = np.broadcast_to(stored, exact.shape)
        return exact if in_a_byte else stored, stored


class Stored(StoredSlots):
    """The same for the float16 parameter and for what it lacks of its master weight."""

    def param(self, key, old, exact):
        found = in_float64(self.step.params[key])
        if key != "half":
            assert_within(found, exact, widened(1e-4) * (1 + abs(exact)), f"parameter {key!r}")
            return exact
        # The update may be rounded, and then the sum.
        rounding = half_spacing(exact - old) + half_spacing(np.maximum(abs(old), abs(exact)))
        assert_within(found, exact, rounding + widened(1e-5), "the float16 parameter")
        return found

    def residual(self, key, master, update):
        return in_float64(self.step.masters[key]) - in_float64(self.step.params[key])


class StoredAndRecorded(Stored):
    """Also checks the master weight and the tracked norms.

    That needs a chain without scopes. After one, a stage may change the update again, and in one,
    a record may wait for the end of a window.
    """

    def residual(self, key, master, update):
        if key == "half":
            # A byte cannot make up for the rounding of an update that is coarser than its weight.
            missed = np.where(abs(update) > abs(master) / 2, half_spacing(update), 0)
            allowed = half_spacing(master) / 64 + missed + widened(1e-5)
            assert_within(in_float64(self.step.masters[key]), master, allowed, "the master weight")
        return super().residual(key, master, update)

    def norms(self, key, **arrays):
        recorded = in_float64(gradtx.leaf_metrics(self.step.state)[key])
        for kind, x in arrays.items():
            found = recorded[f"{kind}_norm"]
            x = np.broadcast_to(x, self.step.params[key].shape)
            squares = (x**2).reshape(*found.shape, -1).sum(-1)
            expected = np.sqrt(squares.mean(0))  # Over the replicas.
            tolerance = 1e-2 if key == "half" else widened(1e-4)
            assert_within(found, expected, tolerance * (1 + expected), f"{kind} norm of {key!r}")


def half_spacing(x):
    return plain.spacing(x, 10, -14)


def assert_within(found, expected, allowed, what):
    assert (abs(found - expected) <= allowed).all(), f"{what} is {found}, not {expected}"


def in_float64(tree):
    return jax.tree.map(lambda x: np.asarray(x, float), tree)


def step_of(tree, step):
    return jax.tree.map(lambda x: np.asarray(x)[step], tree)


def assert_follows_the_model(
    features, seed, use_step, replicas, shapes=SHAPES, no_gradient=(), on_devices=False, flat=True
):
    """Trains on gradients with idle rows, and with a NaN if the chain guards against it.

    The replicas are those of `vmap`, under which no kernel runs, unless they are `on_devices`.
    A `flat` chain has no scopes. Returns the calls of kernels.
    """
    rng = np.random.default_rng(seed)
    tx, models, trained = chain_of(features), models_of(features), parameters(shapes)
    inert = dict(INERT)
    if has_a_shared_count(tx):
        no_gradient = ()
        del inert["resting"]
    grads = {k: rng.normal(size=(STEPS, replicas, *shape)) for k, shape in shapes.items()}
    for key in "abv":
        grads[key][rng.random(grads[key].shape[:3]) < 0.6] = 0
    grads = {k: g.astype(np.float32) for k, g in grads.items() if k not in no_gradient}

    def modelled(grads, *stored_at):
        steps = [in_float64(step_of(grads, t)) for t in range(STEPS)]
        with np.errstate(invalid="ignore"):
            return plain.train(models, in_float64(trained), steps, *stored_at)

    with_nan = jax.tree.map(np.copy, grads)
    next(iter(with_nan.values()))[2, -1:].flat[0] = np.nan
    try:
        modelled(with_nan)
        grads = with_nan
    except FloatingPointError:
        pass

    params = trained | inert
    run = functools.partial(trajectory, tx, params, use_step=use_step)
    if on_devices:
        run = jax.pmap(run, "i", in_axes=1, out_axes=1)
    else:
        run = jax.jit(jax.vmap(run, 1, 1, axis_name="i"))
    compiled = run.lower(dict.fromkeys(params) | grads).compile()
    steps = compiled(dict.fromkeys(params) | grads)

    stored = StoredAndRecorded if flat else Stored
    modelled(grads, lambda t: stored(tx, step_of(steps, t), params, slack=1e-4))
    still = {k: p for k, p in params.items() if k not in grads}
    assert_same_bits(step_of({k: steps.params[k] for k in still}, (-1, 0)), still)
    return kernel_calls(compiled) if on_devices else []
