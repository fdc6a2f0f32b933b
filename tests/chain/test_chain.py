import pickle
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx import chain
from tests.helpers import assert_close, assert_same_bits, at, gradients, random_tree, train, types

PARAMS, GRADS = random_tree(), gradients(20)


def paths(tree):
    return {jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)}


def test_nesting_makes_no_difference():
    a, b, c = gradtx.skip_nonfinite(), gradtx.clip(1.0), gradtx.adam(0.1)
    assert chain(chain(a, b), c) == chain(a, chain(b, c)) == chain(a, gradtx.identity(), b, c)
    assert chain(a, b, c) != chain(b, a, c)


def test_equal_optimizers_share_one_compilation():
    chex.clear_trace_counter()
    step = jax.jit(
        chex.assert_max_traces(lambda tx, p: tx.step(p, tx.init(p), p), 1), static_argnums=0
    )
    for rate in (0.5, np.float32(0.5), jnp.array(0.5)):
        step(gradtx.adamw(rate, mask={"dense": True, "gain": False}), PARAMS)


@pytest.mark.sweep
def test_a_hash_is_not_pickled():
    tx = gradtx.adamw(0.1, mask=gradtx.select("*w"))
    hash(tx)
    code = "import pickle, sys, gradtx as g\n"
    code += "assert pickle.load(sys.stdin.buffer) in {g.adamw(0.1, mask=g.select('*w'))}"
    subprocess.run([sys.executable, "-c", code], input=pickle.dumps(tx), check=True)


def test_transforms_are_frozen_and_unpack():
    init, update = tx = gradtx.scale(2.0)
    assert update(1.5, init(0.0))[0] == 3
    with pytest.raises(AttributeError):
        tx.step_size = 3.0


def test_repr_is_the_call():
    tx = chain(gradtx.accumulate(4), gradtx.adamw(0.1, 0.9, 0.95, mask=~gradtx.select("*b")))
    assert (
        repr(tx) == "chain(accumulate(k=4), adamw(learning_rate=0.1, b2=0.95, mask=~select('*b')))"
    )


def test_edits_move_no_entry_of_the_state():
    before = paths(gradtx.adamw(0.1).init(PARAMS))
    scheduled = gradtx.adamw(gradtx.cosine_decay_schedule(0.1, 10), weight_decay=0.0)
    assert paths(scheduled.init(PARAMS)) == before
    guarded = gradtx.apply_if_finite(chain(gradtx.clip_by_global_norm(1.0), scheduled), 3)
    assert paths(guarded.init(PARAMS)) > before


def test_names():
    twice = chain(gradtx.trace(0.9), gradtx.trace(0.5))
    assert list(twice.init(PARAMS)) == ["trace", "trace_2"]
    named = gradtx.named_chain(("fast", gradtx.trace(0.5)), ("main", gradtx.adam(0.1)))
    state = named.init(PARAMS)
    assert types(state["main"]["mu"]) == types(state["fast"]["trace"]) == types(PARAMS)
    assert gradtx.metrics(state)["learning_rate"] == np.float32(0.1)
    with pytest.raises(ValueError, match="'a' is repeated"):
        gradtx.named_chain(("a", gradtx.clip(1.0)), ("a", gradtx.trace(0.9)))


@pytest.mark.mostly_swept("mixed0", "mixed3")
@pytest.mark.parametrize(
    "mixed",
    [
        chain(optax.clip_by_global_norm(1.0), gradtx.adamw(0.01)),
        chain(gradtx.clip_by_global_norm(1.0), tuple(optax.adamw(0.01))),
        optax.chain(gradtx.clip_by_global_norm(1.0), optax.adamw(0.01)),
        optax.chain(optax.clip_by_global_norm(1.0), gradtx.skip_nonfinite(), gradtx.adamw(0.01)),
        optax.chain(
            optax.inject_hyperparams(gradtx.clip_by_global_norm)(1.0),
            optax.inject_hyperparams(gradtx.adamw)(0.01),
        ),
        optax.chain(
            gradtx.clip_by_global_norm(1.0),
            optax.partition(
                {"a": gradtx.adamw(0.01, mask=gradtx.select("*")), "b": gradtx.adamw(0.01)},
                {"dense": "a", "gain": "b"},
            ),
        ),
    ],
)
def test_mixes_with_optax_in_either_chain(mixed):
    expected = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01))
    assert_close(train(mixed, PARAMS, GRADS)[0], train(expected, PARAMS, GRADS)[0])


def test_optax_finds_the_slots():
    tx = chain(gradtx.clip_by_global_norm(1.0), gradtx.adamw(0.1, mask=gradtx.select("*w")))
    marked = optax.tree_map_params(tx, lambda x: x + 7, tx.init(PARAMS))
    assert marked["adam"]["nu"]["gain"] == 7
    assert marked["adam"]["count"] == 0


def test_foreign_stages_get_the_keywords_they_take():
    def scaled(g, state, params=None, *, gain):
        return jax.tree.map(lambda x: gain * x, g), state

    plain = gradtx.GradientTransformation(lambda p: (), lambda g, s, p=None: (g, s))
    tx = chain(plain, (lambda p: (), scaled))
    assert tx.update(2.0, tx.init(0.0), gain=3.0, other=1)[0] == 6


def test_a_foreign_stage_is_wide_and_rests_with_its_leaf():
    params = random_tree(dtype=jnp.bfloat16)
    tx = chain(optax.sgd(0.1, momentum=0.9))
    _, state = tx.update(params, tx.init(params), params)
    _, later = tx.update(params | {"gain": None}, state, params)
    before, after = state["foreign"][0].trace, later["foreign"][0].trace
    assert after["gain"].dtype == jnp.float32
    assert after["gain"] == before["gain"]
    assert not np.array_equal(after["dense"]["b"], before["dense"]["b"])


def test_a_none_gradient_rests_and_then_continues():
    tx, g = gradtx.sgd(0.1, 0.9, weight_decay=0.1), at(GRADS, 0)
    params, state = tx.step(g, tx.init(PARAMS), PARAMS)
    updates, rested = tx.update(g | {"dense": None}, state, params)
    assert_same_bits(optax.apply_updates(params, updates)["dense"], params["dense"])
    assert_same_bits(rested["trace"]["trace"]["dense"], state["trace"]["trace"]["dense"])
    assert_close(tx.step(g, rested, params)[0]["dense"], tx.step(g, state, params)[0]["dense"])


def test_keys_and_integers_never_change():
    params = {"key": jax.random.key(1), "n": jnp.array([5, 100]), "w": jnp.ones(2)}
    grads = jax.grad(lambda p: p["w"].sum(), allow_int=True)(params)
    tx = gradtx.adamw(0.5, weight_decay=0.5)
    for given in (params, None):
        tx = gradtx.adam(0.5) if given is None else tx
        new = gradtx.apply_updates(params, tx.update(grads, tx.init(params), given)[0])
        assert new["key"] == params["key"]
        assert new["n"].tolist() == [5, 100]
        assert new["w"][0] < 1


def test_bfloat16_parameters_take_float32_gradients_in_a_scan():
    params, state = train(gradtx.adam(0.01), random_tree(dtype=jnp.bfloat16), GRADS)
    assert params["gain"].dtype == jnp.bfloat16
    assert state["adam"]["nu"]["gain"].dtype == jnp.float32


def test_float16_adam_is_the_float32_result_rounded():
    tx, g = gradtx.adam(1e-3), jnp.array([0, 1e-3], jnp.float16)
    update, _ = tx.update(g, tx.init(g), g)
    assert update.tolist() == [0, np.float16(-1e-3)]


def test_a_bfloat16_second_moment_does_not_stick():
    _, state = train(gradtx.adam(0.0), jnp.ones((), "bfloat16"), jnp.ones(3000, "bfloat16"))
    assert state["adam"]["nu"] == pytest.approx(1 - 0.999**3000, 1e-4)


def test_hyperparameters_may_be_traced_and_differentiated():
    def loss(library, rate, b1):
        params, _ = train(library.adamw(rate, b1, eps_root=1e-12), PARAMS, GRADS)
        return jnp.sum(params["dense"]["w"] ** 2)

    ours, theirs = (jax.grad(loss, (1, 2))(library, 0.01, 0.9) for library in (gradtx, optax))
    assert_close(ours, theirs, 1e-3)


def test_works_under_strict_promotion():
    tx = chain(
        gradtx.dynamic_loss_scale(),
        gradtx.accumulate(2),
        gradtx.master_weights(24),
        gradtx.compress_state("int8"),
        gradtx.clip_by_global_norm(1.0),
        gradtx.adamw(gradtx.cosine_decay_schedule(0.1, 10)),
    )
    params = random_tree(dtype=jnp.bfloat16)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        new, _ = jax.eval_shape(lambda p: tx.step(p, tx.init(p), p), params)
    assert jax.tree.map(lambda x: x.dtype, new) == jax.tree.map(lambda x: x.dtype, params)


class Variants(chex.TestCase):
    @chex.all_variants
    def test_the_main_job(self):
        tx = chain(gradtx.clip_by_global_norm(1.0), gradtx.adamw(0.01))
        theirs = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01))
        updates, _ = self.variant(tx.update)(at(GRADS, 0), tx.init(PARAMS), PARAMS)
        assert_close(updates, theirs.update(at(GRADS, 0), theirs.init(PARAMS), PARAMS)[0], 1e-6)
