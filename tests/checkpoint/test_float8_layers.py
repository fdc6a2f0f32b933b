"""A state round-trips with all the `params` of a model that has Flax's float8 statistics."""

import jax
import numpy as np
import optax
import pytest
from flax.training import train_state

import gradtx
import gradtx.flax
import gradtx.optax
from tests.helpers import assert_same_bits

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PARAMS = {
    "params": {"dense": {"bias": np.ones(3, "f"), "kernel": np.full((2, 3), 2, "f")}},
    "_overwrite_with_gradient": {"dense": {"input_scale": np.ones(1, "f")}},
}
OPTIMIZERS = {
    "adam": gradtx.chain(gradtx.skip_nonfinite(), gradtx.adam(0.1)),
    "no_slots": gradtx.sgd(0.1),
    "foreign": optax.adam(0.1),
    "drop_in": gradtx.optax.adam(0.1),
}


def assert_round_trips(tx, state, path):
    gradtx.save_state(path, tx, state, PARAMS)
    for loaded in (
        gradtx.load_state(path, tx, PARAMS),
        gradtx.load_state(path, tx, PARAMS, like=state),
        gradtx.import_state(tx, gradtx.export_state(tx, state, PARAMS), PARAMS),
    ):
        assert jax.tree.structure(loaded) == jax.tree.structure(state)
        assert_same_bits(loaded, state)


@pytest.mark.parametrize("holder", [train_state, gradtx.flax], ids=["flax", "gradtx"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_train_states_optimizer(name, holder, tmp_path):
    tx = OPTIMIZERS[name]
    state = holder.TrainState.create(apply_fn=None, params=PARAMS, tx=tx)
    state = jax.jit(lambda state: state.apply_gradients(grads=PARAMS))(state).opt_state
    assert_round_trips(tx, state, tmp_path / "state")
    assert_same_bits(gradtx.load_state(tmp_path / "state", tx, PARAMS["params"]), state)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_state_of_the_whole_tree(name, tmp_path):
    tx = OPTIMIZERS[name]
    state = jax.jit(lambda p: tx.update(p, tx.init(p), p)[1])(PARAMS)
    assert_round_trips(tx, state, tmp_path / "state")


@pytest.mark.parametrize("is_whole", [True, False])
def test_masks_for_either_tree_where_no_slot_tells_which(is_whole, tmp_path):
    tree = PARAMS if is_whole else PARAMS["params"]
    labels = jax.tree.map(lambda x: "matrix" if x.ndim == 2 else "other", tree)
    tx = gradtx.partition({"matrix": gradtx.sgd(0.1), "other": gradtx.sgd(0.2)}, labels)
    assert_round_trips(tx, tx.init(tree), tmp_path / "state")
