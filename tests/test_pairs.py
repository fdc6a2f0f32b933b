"""Every two features, in either order, match a plain reference or are refused by name."""

import functools
import itertools
import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx import select
from tests import plain
from tests.helpers import assert_close, assert_same_bits, at, gradients, random_tree, train
from tests.plain import rule

pytestmark = pytest.mark.filterwarnings("ignore:.*(scaled gradients|weights will grow|to be final)")

# By the word with which a message must name them.
FEATURES = {
    "data_parallel": (gradtx.data_parallel("i"), plain.mean_over_replicas),
    "data_parallel ": (gradtx.data_parallel("i", shard_state=True), plain.mean_over_replicas),
    "dynamic_loss_scale": (gradtx.dynamic_loss_scale(2, growth_interval=2), plain.loss_scale),
    "skip_nonfinite": (gradtx.skip_nonfinite(), plain.guard(1e18)),
    "skip_spikes": (gradtx.skip_spikes(None, max_norm=1e4), plain.guard(1e4)),
    "accumulate": (gradtx.accumulate(2), plain.accumulate_two),
    "master_weights": (gradtx.master_weights(24), plain.through),
    "stochastic_rounding": (gradtx.stochastic_rounding(), plain.through),
    "compress_state": (gradtx.compress_state("int8"), plain.through),
    "packed": (gradtx.packed(), plain.through),
    "freeze": (gradtx.freeze(select("c")), plain.freeze("c")),
    "lazy_rows": (gradtx.lazy_rows(), plain.lazy_rows),
    "clip": (gradtx.clip(1.0), rule(lambda g, *_: (np.clip(g, -1, 1), {}))),
    "clip_by_norm": (gradtx.clip_by_norm(2.0), rule(plain.clip_by_norm)),
    "clip_by_global_norm": (gradtx.clip_by_global_norm(3.0), plain.clip_by_global_norm),
    "scale_by_adam": (gradtx.scale_by_adam(eps=0.5), rule(plain.adam)),
    "add_decayed_weights": (
        gradtx.add_decayed_weights(0.1, select("[ah]*")),
        rule(lambda g, p, *_: (g + 0.1 * p, {}), only=("a", "half")),
    ),
    "inject_hyperparams": (
        gradtx.inject_hyperparams(gradtx.scale)(lambda t: 1 / (2 + t)),
        rule(lambda g, p, slots, t: (g / (1 + t), {})),
    ),
    "masked": (gradtx.masked(gradtx.trace(0.5), select("b")), rule(plain.momentum, only=("b",))),
    "partition": (
        gradtx.partition(
            {0: gradtx.trace(0.5), 1: gradtx.identity()}, {0: select("[as]")}, default=1
        ),
        rule(plain.momentum, only=("a", "s")),
    ),
    "average_params": (
        gradtx.average_params(0.5, overwrite_every=2),
        rule(plain.average_every_other_step, every_row=True),
    ),
    "trace": (optax.trace(0.5), rule(plain.momentum)),
}
GUARDS = {"dynamic_loss_scale", "skip_nonfinite", "skip_spikes"}
REMEMBER_NAN = {"scale_by_adam", "masked", "partition", "average_params", "trace"}

SHAPES = {"a": (3, 5), "b": (3, 5), "c": (3, 5), "v": (3,), "s": (), "half": (2, 4)}
STEPS, REPLICAS = 6, 2
TRAINED = random_tree(0, SHAPES) | {"half": random_tree(0, (2, 4), jnp.float16)}
INERT = {"n": jnp.arange(3), "empty": jnp.zeros((0, 2)), "resting": jnp.ones(3)}


def on_replicas(tx, grads, use_step):
    def run(grads):
        return train(tx, TRAINED | INERT, grads | dict.fromkeys(INERT), use_step=use_step)[0]

    return jax.vmap(run, 1, axis_name="i")(grads)


def build(names):
    return gradtx.chain(*(FEATURES[name][0] for name in names))


@functools.cache
def refusal(first, second):
    """The message with which a pair is refused when it is built or initialised, if it is."""
    try:
        with warnings.catch_warnings(action="ignore"):
            gradtx.summary(build([first, second]), TRAINED, REPLICAS)
    except ValueError as error:
        return str(error)
    return None


def covering_chains(length=7):
    """Seeded random chains in which every pair that is not refused stands in both orders."""
    rng = random.Random(0)
    wanted = [pair for pair in itertools.permutations(FEATURES, 2) if not refusal(*pair)]
    while wanted:
        names = list(rng.choice(wanted))
        for _ in range(length - 2):
            options = [
                [*names[:i], name, *names[i:]]
                for name in rng.sample(list(FEATURES), len(FEATURES))
                for i in range(len(names) + 1)
                if name not in names
            ]
            allowed = [o for o in options if not any(refusal(*p) for p in pairs_in(o))]
            missing = set(wanted)
            names = max(allowed, key=lambda option: len(pairs_in(option) & missing))
        wanted = [pair for pair in wanted if pair not in pairs_in(names)]
        yield names


def pairs_in(names):
    return set(itertools.combinations(names, 2))


def test_a_refusal_names_both_features():
    refused = {p: refusal(*p) for p in itertools.permutations(FEATURES, 2) if refusal(*p)}
    assert 0 < len(refused) < 20
    for pair, message in refused.items():
        assert all(name.strip() in message for name in pair), message


@pytest.mark.parametrize(
    ("seed", "names"), list(enumerate(covering_chains())), ids=lambda x: str(x).replace("'", "")
)
def test_matches_the_plain_reference(seed, names):
    rng = np.random.default_rng(seed)
    grads = jax.tree.map(np.array, gradients(STEPS, SHAPES, lead=(REPLICAS,), seed=seed))
    for key in "abv":
        grads[key][rng.random(grads[key].shape[:3]) < 0.6] = 0
    if GUARDS & set(itertools.takewhile(lambda name: name not in REMEMBER_NAN, names)):
        grads["a"][2, 1, 0, 0] = np.nan
    if not any(name.startswith("data_parallel") for name in names):
        grads = at(grads, np.s_[:, 1:])

    actual = on_replicas(build(names), grads, use_step=bool(seed % 2))
    start = {k: np.asarray(p, float) for k, p in TRAINED.items()}
    with np.errstate(invalid="ignore", divide="ignore"):
        steps = [jax.tree.map(lambda g: g.astype(float), at(grads, t)) for t in range(STEPS)]
        expected = plain.train([FEATURES[name][1] for name in names], start, steps)

    assert_same_bits(at({k: actual[k] for k in INERT}, 0), INERT)
    scale = max(np.abs(expected[k] - start[k]).max() for k in start)
    for key in start:
        tol = 0.1 * scale if "compress_state" in names else 1e-3 if key != "half" else 1e-2
        assert_close(actual[key], np.broadcast_to(expected[key], actual[key].shape), tol)
