"""An element's roundings share one hash, and are still independent in every direction."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from gradtx import Slot, chain
from gradtx._backends.cpu import calls
from tests.helpers import abstract, compile_step

pytestmark = pytest.mark.optimized

SHAPE, STEPS = (2, 64, 256), 16
# Of the thousands of correlations in this file, chance puts none this many standard errors out.
STANDARD_ERRORS = 5
INT8 = gradtx.compress_state("int8")


class Halfway(gradtx.Rule):
    """Sets each slot half way between one and its next value, and passes the gradient on."""

    elementwise = True

    def slots(self):
        return {"a": Slot(), "b": Slot(nonnegative=True), "c": Slot(dtype=jnp.bfloat16)}

    def apply(self, g, slots, scalars, leaf):
        slots["a"] = slots["b"] = jnp.full_like(g, 1 + 2.0**-4)
        slots["c"] = jnp.full_like(g, 1 + 2.0**-8)
        return g


@pytest.fixture(scope="module")
def tosses():
    """By rounding, +1 for up and -1 for down, with axes for the step, the leaf and its elements."""
    rule = chain(INT8, Halfway(), Halfway(), gradtx.scale(1.0))
    tx, window = chain(rule, gradtx.stochastic_rounding()), gradtx.accumulate(2, "int8")
    others = chain(gradtx.master_weights(24), gradtx.scale(1.0)), chain(window, gradtx.sgd(1.0))
    params = [jnp.ones(SHAPE, jnp.bfloat16)] * 2

    def filled(x):
        return [jnp.full(SHAPE, x, jnp.float32)] * 2

    def step(states, _):
        new, state = tx.step(filled(2.0**-8), states[0], params)
        zeroed = jax.tree.map(lambda x: x * 0 if x.ndim else x, states[1])
        _, master = others[0].step(filled(2.0**-16), zeroed, params)
        _, begun = others[1].step(filled(1 + 2.0**-4), states[2], params)
        _, ended = others[1].step(filled(0.0), begun, params)
        slots = state["halfway"]
        found = {name: [codes for codes, _ in slots[name]] for name in "ab"}
        found["a of another stage"] = [codes for codes, _ in state["halfway_2"]["a"]]
        found |= {"c": slots["c"], "parameter": new}
        found["residual"] = master["master_weights"]["bfloat16_residual"]
        found["sum"] = [codes for codes, _ in begun["accumulate"]["sum"]]
        return (state, master, ended), {name: jnp.stack(x) for name, x in found.items()}

    first = tuple(x.init(params) for x in (tx, *others))
    found = jax.jit(lambda: jax.lax.scan(step, first, length=STEPS)[1])()
    found = {name: np.asarray(x, np.float32) for name, x in found.items()}
    assert all(len(np.unique(x)) == 2 for x in found.values())
    return {name: np.where(x == x.max(), 1.0, -1.0) for name, x in found.items()}


def assert_even(products, what):
    """The mean is zero at each step, which is the first axis."""
    products = products.reshape(len(products), -1)
    assert abs(products.mean(1)).max() < STANDARD_ERRORS / products.shape[1] ** 0.5, what


def test_the_roundings_of_one_element_are_independent(tosses):
    for size in 1, 2, 3:
        for names in itertools.combinations(tosses, size):
            assert_even(np.prod([tosses[name] for name in names], axis=0), names)


def test_and_so_are_leaves_layers_rows_and_neighbours(tosses):
    for name, x in tosses.items():
        for axis in range(1, x.ndim):
            for distance in (n for n in (1, 2, 3, 8, 32, 55) if n < x.shape[axis]):
                a, b = np.moveaxis(x, axis, -1)[..., distance:], np.moveaxis(x, axis, -1)
                assert_even(a * b[..., :-distance], (name, axis, distance))


@pytest.mark.parametrize("name", ["a", "b", "parameter", "sum"])
def test_and_so_are_steps_unless_the_noise_is_spread_evenly_over_them(name, tosses):
    for distance in range(1, STEPS):
        assert_even(tosses[name][distance:] * tosses[name][:-distance], distance)


@pytest.mark.mostly_swept("plain")
@pytest.mark.parametrize("layout", ["plain", "packed"])
def test_a_kernel_hashes_each_element_once(layout, monkeypatch):
    sources, registered = set(), calls.registered
    monkeypatch.setattr(calls, "registered", lambda text: sources.add(text) or registered(text))
    front = chain(gradtx.fused(strict=True), *[gradtx.packed()] * (layout == "packed"))
    tx = chain(front, gradtx.master_weights(24), INT8, gradtx.adamw(0.1))
    compile_step(tx, abstract([(4, 64)] * 2, "bfloat16"), use_step=True)
    (source,) = sources
    assert source.count(str(0x85EBCA6B)) == 1
