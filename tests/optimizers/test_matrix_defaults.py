"""No run starts on a guess of which leaves are matrices, and every stored run goes on."""

import pickle

import flax.linen as nn
import flax.serialization
import jax
import optax
import pytest

import gradtx
from gradtx import matrix, select, transformer_matrices
from gradtx import optax as drop_in
from tests.helpers import abstract, assert_close, assert_same_bits, at, gradients, random_tree

SHAPES = {"layers": {"kernel": (2, 3, 4), "bias": (2, 4)}, "gain": (4,)}
STACKED = abstract(SHAPES)
ATTENTION = jax.eval_shape(nn.MultiHeadAttention(2).init, jax.random.key(0), abstract((3, 4)))

TWO_AXES = "muon_mask=gradtx.select(min_ndim=2) & ~gradtx.select(min_ndim=3)"
LAST_TWO = "matrices=gradtx.transformer_matrices({gradtx.select(min_ndim=2): gradtx.matrix()})"
SPELLINGS = {"muon": TWO_AXES, "normuon": TWO_AXES, "soap": LAST_TWO}


def start(tx, params):
    return jax.eval_shape(tx.init, params)


@pytest.mark.parametrize("params", [STACKED, ATTENTION], ids=["stacked", "attention"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_the_default_is_refused_on_leaves_of_three_axes(name, params):
    with pytest.raises(ValueError, match=rf"^{name}.*/kernel'.*transformer_matrices\(\)") as error:
        start(getattr(gradtx, name)(0.1), params)
    assert SPELLINGS[name] in str(error.value)


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (gradtx.muon(0.1, muon_mask=~select("gain")), "leave 'layers/kernel' to AdamW"),
        (gradtx.muon(0.1, muon_mask=select("gain")), "selects no matrix, only 'gain'"),
        (gradtx.inject_hyperparams(gradtx.muon)(0.1), "leave 'layers/kernel' to AdamW"),
        (gradtx.chain(gradtx.packed(), gradtx.soap(0.1)), "axes of 'layers/kernel'"),
        (gradtx.chain(gradtx.scale_by_soap(), gradtx.sgd(0.1)), "axes of 'layers/kernel'"),
    ],
)
def test_other_ways_to_miss_a_weight_are_refused(tx, message):
    with pytest.raises(ValueError, match=message):
        start(tx, STACKED)


def test_leaves_that_are_frozen_or_left_out_do_not_count():
    for tx in gradtx.muon(0.1), gradtx.soap(0.1):
        start(gradtx.chain(gradtx.freeze(select("layers/kernel")), tx), STACKED)
    start(gradtx.muon(0.1, muon_mask=False), STACKED)


def assert_opens(stored, explicit, shapes, folder):
    """A run of `stored`, which can no longer start, opens in every way and goes on."""
    params, grads = random_tree(0, shapes), gradients(2, shapes)
    with pytest.raises(ValueError, match="cannot tell|to AdamW"):
        stored.init(params)
    step = jax.jit(explicit.step)
    params, state = step(at(grads, 0), explicit.init(params), params)
    gradtx.save_state(folder / "state", stored, state, params)
    raw = flax.serialization.msgpack_restore(flax.serialization.to_bytes(state))
    copies = pickle.loads(pickle.dumps(stored)), gradtx.from_config(gradtx.to_config(stored))
    for tx in *copies, gradtx.from_config(gradtx.to_config(explicit)):
        assert_same_bits(gradtx.load_state(folder / "state", tx, params), state)
        assert_same_bits(gradtx.upgrade_state(tx, raw, params), state)
        moved = gradtx.migrate_state(stored, state, params, tx, params, report=None)
        assert_same_bits(moved, state)
    last = at(grads, 1), state, params
    assert_same_bits(jax.jit(stored.step)(*last), step(*last))


@pytest.mark.mostly_swept("muon")
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_stored_default_opens_and_equals_the_spelling_in_the_message(name, tmp_path):
    explicit = eval(f"gradtx.{name}(0.1, {SPELLINGS[name]})")
    assert_opens(getattr(gradtx, name)(0.1), explicit, SHAPES, tmp_path)


def test_a_stored_preset_opens_on_weights_that_it_is_not_certain_of(tmp_path):
    shapes = {"cls_token": (1, 4), "up": {"kernel": (4, 4)}, "out": {"kernel": (4, 4)}}
    stored, explicit = (
        gradtx.muon(0.1, matrices=transformer_matrices(overrides))
        for overrides in (None, {"cls_token": None, "out/kernel": matrix()})
    )
    assert_opens(stored, explicit, shapes, tmp_path)


@pytest.mark.filterwarnings("error")
def test_the_drop_in_keeps_the_choice_of_optax_on_the_engine():
    params, grads = random_tree(0, SHAPES), random_tree(1, SHAPES)

    def first_update(tx):
        return jax.jit(lambda: tx.update(grads, tx.init(params), params)[0])()

    expected, tx = first_update(optax.contrib.muon(0.1)), drop_in.contrib.muon(0.1)
    assert_close(first_update(tx), expected, 1e-4)
    # A chain with one of gradtx's own stages cannot fall back on Optax's code.
    assert_close(first_update(drop_in.chain(gradtx.skip_nonfinite(), tx)), expected, 1e-4)
