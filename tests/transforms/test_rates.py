"""Rates by leaf and by layer, and counts by leaf."""

import functools
import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx import chain, scale_by_path, select
from tests.helpers import assert_close, assert_same_bits, at, gradients, random_tree, train
from tests.test_docs import ROOT, snippets

SHAPES = {"layers": {"w": (4, 4, 6), "v": (4, 4, 6), "b": (4, 6)}, "head": (4, 6)}
BY_LAYER = np.array([0.0, 0.5, 1.0, 2.0])


@functools.cache
def recipes():
    names = {}
    exec("".join(snippets(ROOT / "docs/groups.md")), names)
    return names


def recorded(run):
    arrays = np.load(Path(__file__).parents[1] / "references/groups.npz")

    def read(path, _):
        return jnp.asarray(
            arrays[f"{run}/{jax.tree_util.keystr(path, simple=True, separator='/')}"]
        )

    return jax.tree.map_with_path(read, recipes()["params"])


@pytest.mark.mostly_swept("layerwise", "mup")
@pytest.mark.device
@pytest.mark.parametrize("name", ["adamw", "layerwise", "mup", "lora_plus"])
def test_the_manuals_recipes_equal_pytorchs_groups(name):
    found, _ = train(recipes()[name], recorded("init"), recorded("grads"))
    assert_close(found, recorded(name), 3e-6)


@pytest.mark.mostly_swept("counted_sgd")
@pytest.mark.device
@pytest.mark.parametrize("name", ["counted", "counted_nadam", "counted_sgd"])
def test_counts_by_leaf_equal_pytorchs_where_gradients_are_none(name):
    rate, decay = recipes()["rate"], {"weight_decay": 0.1, "mask": recipes()["decayed"]}
    inner = {
        "counted": recipes()["adamw"],
        "counted_nadam": gradtx.nadam(rate, momentum_decay=0.004, **decay),
        "counted_sgd": gradtx.sgd(rate, 0.9, dampening=0.5, decay_mode="l2", **decay),
    }[name]
    tx, params, grads = chain(gradtx.count_per_leaf(), inner), recorded("init"), recorded("grads")
    state, step = tx.init(params), jax.jit(tx.step)
    for n in range(30):
        idle = dict.fromkeys(["embed"] * (n < 20) + ["head"] * (n % 3 != 2))
        params, state = step(at(grads, n) | idle, state, params)
    assert_close(params, recorded(name), 3e-6)


FRONTS = {
    "packed": [gradtx.packed()],
    "zero": [gradtx.data_parallel("i", shard_state=True)],
    "zero, packed": [gradtx.data_parallel("i", shard_state=True), gradtx.packed()],
    "fused": [gradtx.fused(strict=True)],
}


def on_replicas(f):
    """The result of the last of five replicas, which is the one that has padding."""
    return at(jax.jit(jax.vmap(lambda _: f(), axis_name="i"))(jnp.arange(5)), -1)


@pytest.mark.mostly_swept("zero, packed")
@pytest.mark.parametrize("front", FRONTS)
def test_factors_follow_their_elements_in_any_layout(front):
    factors = {"*/w": BY_LAYER, "*/v": lambda n: n + 3.0, select("*/b"): BY_LAYER[:, None]}
    tx = chain(*FRONTS[front], gradtx.sgd(1.0), scale_by_path(factors, default=0.25))
    w = random_tree(0, SHAPES)

    def step():
        return tx.step(w, tx.init(w), w)[0]

    layers = {"w": BY_LAYER[:, None, None], "v": 3, "b": BY_LAYER[:, None]}
    expected = jax.tree.map(lambda x, f: x * (1 - f), w, {"layers": layers, "head": 0.25})
    assert_close(on_replicas(step) if "zero" in front else jax.jit(step)(), expected)


@pytest.mark.mostly_swept("zero, packed")
@pytest.mark.parametrize("front", ["packed", "zero, packed", "fused"])
def test_a_late_leaf_steps_as_a_new_one_in_any_layout(front):
    tx = chain(*FRONTS[front], gradtx.skip_nonfinite(), gradtx.count_per_leaf(), gradtx.adam(1.0))
    w = {"old": jnp.zeros(7), "new": jnp.zeros(7), "gain": jnp.zeros(())}
    g = jax.tree.map(jnp.ones_like, w)

    def steps():
        params, state = w, tx.init(w)
        for grads in g | {"new": None, "gain": None}, g | {"old": g["old"] * jnp.nan}, g:
            params, state = tx.step(grads, state, params)
        return params

    expected = {"old": -2 * g["old"], "new": -g["new"], "gain": -g["gain"]}
    assert_close(on_replicas(steps) if "zero" in front else jax.jit(steps)(), expected)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name",
    [
        "adabelief",
        "adafactor",
        "adamax",
        "adan",
        "muon",
        "novograd",
        "radam",
        "soap",
        "schedule_free_adamw",
    ],
)
def test_a_late_leaf_takes_the_steps_of_a_new_optimizer(name):
    inner, shapes = getattr(gradtx, name)(0.01), {"old": (4, 4), "new": (4, 4)}
    tx, w, grads = (
        chain(gradtx.count_per_leaf(), inner),
        random_tree(0, shapes),
        gradients(8, shapes),
    )
    w, state = train(tx, w, grads | {"new": None})
    if name == "soap":  # Its bases are refreshed by the stage's clock, which is at 8 of 10.
        grads = at(grads, slice(2))
    assert_close(train(tx, w, grads, state)[0]["new"], train(inner, w, grads)[0]["new"], 1e-4)


def test_what_cannot_count_by_leaf_is_said():
    with pytest.raises(ValueError, match="count_per_leaf.*prodigy"):
        chain(gradtx.count_per_leaf(), gradtx.prodigy())
    with pytest.raises(ValueError, match="cannot reach the count of"):
        chain(gradtx.count_per_leaf(), optax.adam(0.1)).init(jnp.ones(2))
    from gradtx import optax as drop_in

    with pytest.raises(ValueError, match="no room for the counts"):
        drop_in.chain(gradtx.count_per_leaf(), drop_in.adam(0.1)).init(jnp.ones(2))


def test_rows_take_their_own_factors_and_rates():
    tx = chain(gradtx.sgd(10 * BY_LAYER[:, None]), scale_by_path({"t": BY_LAYER}))
    w, rows = {"t": jnp.zeros((4, 2))}, gradtx.Rows(jnp.array([3, 1]), jnp.ones((2, 2)))
    assert tx.step({"t": rows}, tx.init(w), w)[0]["t"][:, 0].tolist() == [0, -2.5, 0, -40]


@pytest.mark.parametrize(
    "factors",
    [
        {"layers": 2.0, "head": None},
        {"layers": {"w": 2, "v": 2, "b": 2}, "head": 1},
        lambda params: jax.tree.map(lambda x: 2.0, params) | {"head": 1.0},
        {~select("head"): 2.0},
    ],
)
def test_a_tree_of_factors(factors):
    tx, w = scale_by_path(factors), random_tree(0, SHAPES)
    expected = jax.tree.map(lambda x: 2 * x, w) | {"head": w["head"]}
    assert_same_bits(tx.update(w, tx.init(w))[0], expected)


@pytest.mark.parametrize(
    ("factors", "message"),
    [
        ({"layers/*": 1.0, "*/w": 2.0}, r"'\*/w', 'layers/\*' overlap.*'layers/w'"),
        ({"layer/*": 2.0}, "matches no parameter.*'layers/"),
        ({select(min_ndim=4): 2.0}, "selects no parameter"),
        ({"*/b": np.ones(6)}, r"shape \(6,\).*first axes of 'layers/b'"),
        ({"layers": {"w": 2.0}, "head": 1.0}, "leaves out 'layers/b'"),
        ({"head": np.array([1, np.nan])}, "each element must be a number"),
    ],
)
def test_bad_factors_are_refused_before_the_first_step(factors, message):
    with pytest.raises(ValueError, match=message):
        scale_by_path(factors).init(random_tree(0, SHAPES))


def test_configs_and_pickles():
    factors = {"*/w": BY_LAYER, select("*/b") | select("head"): gradtx.linear_schedule(1, 0, 5)}
    tx = chain(gradtx.adamw(np.full(6, 0.1)), scale_by_path(factors, 0.5))
    assert gradtx.from_config(json.loads(json.dumps(gradtx.to_config(tx)))) == tx
    assert pickle.loads(pickle.dumps(tx)) == tx
    typed = gradtx.from_config({"name": "scale_by_path", "factors": {"*/b": [1, "2e0", 3, 4]}})
    w = random_tree(0, SHAPES)
    assert_close(typed.update(w, typed.init(w))[0]["layers"]["b"][1], 2 * w["layers"]["b"][1])


@pytest.mark.mostly_swept("True-adamw", "False-lars")
@pytest.mark.parametrize("name", ["adamw", "fromage", "lars"])
@pytest.mark.parametrize("scheduled", [False, True])
def test_an_array_as_a_rate_broadcasts_as_in_optax(name, scheduled):
    rates = jnp.linspace(0.01, 0.06, 6)
    rate = (lambda n: rates / (1 + n)) if scheduled else rates
    w, grads = random_tree(0, SHAPES), gradients(3, SHAPES)
    tx = chain(gradtx.packed(), getattr(gradtx, name)(rate))
    found, state = train(tx, w, grads)
    assert_close(found, train(getattr(optax, name)(rate), w, grads)[0])
    assert gradtx.metrics(state)["learning_rate"] == pytest.approx(0.02 if scheduled else 0.06)


def test_an_array_of_rates_must_fit_and_not_be_negative():
    with pytest.raises(ValueError, match="each element must be a number in"):
        gradtx.adam(np.array([0.1, -0.1]))
    tx, w = gradtx.sgd(np.ones(4)), random_tree(0, SHAPES)
    with pytest.raises(ValueError, match=r"shape \(4,\).*last axes of 'head'"):
        tx.update(w, tx.init(w))


@pytest.mark.sweep
def test_scanned_layers_are_still_stepped_one_at_a_time():
    def loss(params):
        def layer(x, own):
            return jnp.tanh(x @ own["w"] + own["b"]) @ own["v"].T, None

        return jnp.sum(jax.lax.scan(layer, jnp.ones(4), params["layers"])[0] @ params["head"])

    tx = chain(gradtx.count_per_leaf(), gradtx.adamw(0.1), scale_by_path({"layers/*": BY_LAYER}))
    w, step = random_tree(0, SHAPES), gradtx.value_and_step(loss, tx)
    state = tx.init(w)
    assert_close(jax.jit(step)(w, state)[1:], tx.step(jax.grad(loss)(w), state, w), 1e-4)
    assert "layer by layer" in step.explain(w, state)["layers/w"]
