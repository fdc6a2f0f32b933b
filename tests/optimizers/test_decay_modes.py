"""Each optimizer's `decay_mode` against the formula, around the same optimizer without decay."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from tests.helpers import assert_close, gradients, random_tree

RATE, DECAY, LOSS = 0.25, 0.5, 0.5
SHAPES = {"decayed": (2, 3), "spared": (2, 3)}
MODES = ("l2", "proximal", "decoupled", "cautious")
ARGUMENTS = {
    name: inspect.signature(getattr(gradtx, name)).parameters
    for name in gradtx.__all__
    if inspect.isfunction(getattr(gradtx, name))
}
OPTIMIZERS = [name for name, arguments in ARGUMENTS.items() if "decay_mode" in arguments]


def build(name, strength, mode):
    arguments = ARGUMENTS[name]
    decay = "weight_decay_rate" if "weight_decay_rate" in arguments else "weight_decay"
    mask = "mask" if "mask" in arguments else "weight_decay_mask"
    settings = {decay: strength, mask: gradtx.select("decayed"), "decay_mode": mode}
    if name == "prodigy":  # Its rate is then `learning_rate` exactly.
        settings |= {"betas": (0.0, 0.0), "estim_lr0": 1.0, "estim_lr_coef": 1e-9}
    if name == "polyak_sgd":  # The limit holds, and the rate is its product with `scaling`.
        return gradtx.polyak_sgd(2 * RATE, 0.5, -1e3, **settings)
    if name.startswith("schedule_free"):  # The parameters are then the base optimizer's iterates.
        settings |= {"b1": 1e-9}
    return getattr(gradtx, name)(RATE, **settings)


def by_formula(plain, mode, g, state, params):
    theta = params["decayed"]
    if mode == "l2":
        return plain.step(g | {"decayed": g["decayed"] + DECAY * theta}, state, params, value=LOSS)
    new, state = plain.step(g, state, params, value=LOSS)
    delta = theta - new["decayed"]
    results = {
        "decoupled": (1 - RATE * DECAY) * theta - delta,
        "proximal": (theta - delta) / (1 + RATE * DECAY),
        "cautious": (1 - RATE * DECAY * (theta * delta > 0)) * theta - delta,
    }
    if "schedule_free" in state:
        state["schedule_free"]["z"]["decayed"] = results[mode]
    return new | {"decayed": results[mode]}, state


def test_every_optimizer_has_the_modes():
    with_rate = {name for name, found in ARGUMENTS.items() if "learning_rate" in found}
    parts = {"scale_by_learning_rate", "scale_by_rprop", "schedule_free", "hyperball"}
    assert set(OPTIMIZERS) == with_rate - parts | {"polyak_sgd"}


@pytest.mark.mostly_swept("adam", "sgd")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_modes_follow_their_formulas(name):
    plain, params = build(name, 0.0, "decoupled"), random_tree(0, SHAPES)
    # Where a shared function places the decay, one mode on either side of the rule shows it used.
    modes = MODES if name in ("adam", "polyak_sgd", "prodigy") else MODES[:2]
    txs = [build(name, DECAY, mode) for mode in modes]

    def step(carry, g):
        return [
            (tx.step(g, state, ours, value=LOSS), by_formula(plain, mode, g, plain_state, theirs))
            for tx, mode, ((ours, state), (theirs, plain_state)) in zip(
                txs, modes, carry, strict=True
            )
        ], None

    @jax.jit
    def run(params, grads):
        start = [((params, tx.init(params)), (params, plain.init(params))) for tx in txs]
        return jax.lax.scan(step, start, grads)[0]

    results = run(params, gradients(4, SHAPES))
    for (actual, _), (expected, _) in results:
        assert_close(actual, expected, 1e-4)
    assert not np.allclose(results[0][0][0]["decayed"], results[1][0][0]["decayed"])


def test_novograd_masks_the_decay_inside_its_momentum():
    params = jax.tree.map(jnp.ones_like, random_tree(0, SHAPES))
    tx, zeros = build("novograd", DECAY, None), jax.tree.map(jnp.zeros_like, params)
    after, _ = jax.jit(tx.step)(zeros, tx.init(params), params)
    assert_close(after, params | {"decayed": (1 - RATE * DECAY) * params["decayed"]})


def test_adadelta_without_a_rate_refuses_the_modes_that_need_one():
    with pytest.raises(ValueError, match="needs a `learning_rate`"):
        gradtx.adadelta(weight_decay=0.1, decay_mode="decoupled")
