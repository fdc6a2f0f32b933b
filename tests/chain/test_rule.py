"""A user's rule gets everything that the built-in ones get."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from gradtx import chain
from tests.helpers import assert_close, at, gradients, random_tree, train

SHAPES = {"a": (6, 40), "b": (6, 40), "c": (7,)}
PARAMS, GRADS = random_tree(0, SHAPES), gradients(10, SHAPES)


class Peak(gradtx.Rule):
    decay: float = 0.9
    elementwise = True

    def slots(self):
        return {"peak": gradtx.Slot(init=1.0, nonnegative=True)}

    def apply(self, g, slots, scalars, leaf):
        slots["peak"] = jnp.maximum(self.decay * slots["peak"], jnp.abs(g))
        return -0.01 * g / slots["peak"]


def by_hand(param, grads, decay=lambda t: 0.9):
    peak = np.ones_like(param)
    for t, g in enumerate(np.asarray(grads)):
        peak = np.maximum(decay(t) * peak, abs(g))
        param = param - 0.01 * g / peak
    return param


@pytest.mark.parametrize(
    ("wrapper", "tol"),
    [
        (gradtx.identity(), 1e-6),
        (gradtx.packed(), 1e-6),
        (gradtx.skip_nonfinite(), 1e-6),
        (gradtx.compress_state("int8"), 1e-2),
    ],
)
def test_matches_its_formula(wrapper, tol):
    params, _ = train(chain(wrapper, Peak()), PARAMS, GRADS)
    assert_close(params, jax.tree.map(by_hand, PARAMS, GRADS), tol)


def test_takes_a_schedule_rows_and_shards():
    def decay(t):
        return 0.9 - 0.05 * t

    tx = chain(gradtx.data_parallel("i", shard_state=True), Peak(decay))
    sharded = jax.vmap(lambda: train(tx, PARAMS, GRADS)[0], axis_name="i", axis_size=4)()
    assert_close(at(sharded, 3), jax.tree.map(lambda p, g: by_hand(p, g, decay), PARAMS, GRADS))
    rows = gradtx.Rows(jnp.tile(jnp.arange(6), (10, 1)), GRADS["a"])
    assert_close(train(Peak(), PARAMS["a"], rows)[0], by_hand(PARAMS["a"], GRADS["a"]))


def test_is_traced_once_for_each_shape():
    seen = []

    class Counting(gradtx.Rule):
        def apply(self, g, slots, scalars, leaf):
            seen.append(g.shape)
            return g

    params = [jnp.ones(2)] * 20 + [jnp.ones(3)] * 20
    jax.eval_shape(Counting().update, params, Counting().init(params))
    assert seen == [(2,), (3,)]


def test_its_mistakes_are_named():
    class Misspelt(Peak):
        def apply(self, g, slots, scalars, leaf):
            return slots["peek"]

    class Shrinking(Peak):
        def apply(self, g, slots, scalars, leaf):
            return g.sum()

    for rule, message in [(Misspelt(), "misspelt.*'peek'.*'peak'"), (Shrinking(), r"into \(\)")]:
        with pytest.raises(ValueError, match=message):
            rule.update(PARAMS, rule.init(PARAMS))
