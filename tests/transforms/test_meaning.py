"""Metrics, thresholds and warnings are about what the user meant."""

import jax
import jax.numpy as jnp
import optax
import pytest

import gradtx
from gradtx import chain
from tests.helpers import train

ADAM, CLIP, G = gradtx.adam(0.1), gradtx.clip_by_global_norm(1.0), jnp.array([3.0, 4.0])


class Same(gradtx.Rule):
    def apply(self, g, slots, scalars, leaf):
        return g


@pytest.mark.parametrize("measuring", [CLIP, gradtx.skip_nonfinite()])
@pytest.mark.parametrize(
    ("before", "after", "metric"),
    [
        (optax.identity(), ADAM, "grad_norm"),
        (optax.zero_nans(), optax.adam(0.1), "grad_norm"),
        (gradtx.stateless(lambda g, params: g), ADAM, "grad_norm"),
        (gradtx.scale(1.0), ADAM, "grad_norm"),
        (gradtx.add_decayed_weights(0.0), ADAM, "grad_norm"),
        (Same(), ADAM, "grad_norm"),
        (optax.trace(0.9), gradtx.sgd(0.1), "update_norm"),
        (gradtx.trace(0.9), gradtx.sgd(0.1), "update_norm"),
        (optax.sgd(1.0), gradtx.identity(), "update_norm"),
    ],
)
def test_a_norm_is_named_for_what_it_measures(before, measuring, after, metric):
    tx = chain(before, measuring, after)
    if metric == "update_norm":  # A guard may follow momentum only if another precedes it.
        tx = chain(gradtx.skip_nonfinite(), tx)
    found = gradtx.metrics(tx.update(G, tx.init(G), G)[1])
    norms = {name: x for name, x in found.items() if name.endswith("norm")}
    assert norms == {"grad_norm": 5, metric: 5}


@pytest.mark.parametrize("loss", [42.0, -42.0])
def test_a_plateau_is_seen_at_either_sign(loss):
    tx = gradtx.reduce_on_plateau(0.5, patience=3)
    state = train(tx, G[0], jnp.ones(7), value=jnp.full(7, loss))[1]
    assert gradtx.metrics(state)["plateau_scale"] == 0.25


@pytest.mark.mostly_swept("0.5")
@pytest.mark.parametrize("b1", [0.0, 0.5, 0.9])
def test_adams_first_update_does_not_depend_on_b1(b1):
    def update(b1):
        tx = gradtx.adam(0.1, b1)
        return tx.update(G, tx.init(G))[0][0]

    assert jax.grad(update)(b1) == pytest.approx(0, abs=1e-6)


def test_a_rule_cannot_take_the_engines_names():
    with pytest.raises(TypeError, match="Grouped: the field `routes`"):

        class Grouped(gradtx.Rule):
            routes: int

    with pytest.raises(ValueError, match="Counting: 'count' is the name of the step count"):

        class Counting(gradtx.Rule):
            def slots(self):
                return {"count": gradtx.Slot()}

    class Named(gradtx.Rule):
        slot: str

        def slots(self):
            return {self.slot: gradtx.Slot()}

    with pytest.raises(ValueError, match="named: 'count'"):
        Named("count").init(G)
