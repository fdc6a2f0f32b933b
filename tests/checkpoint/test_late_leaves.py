"""A leaf never starts late under a count that would misjudge it, and the error's fix works."""

import jax
import numpy as np
import optax
import pytest

import gradtx
import gradtx.optax
from gradtx import chain, masked
from tests.helpers import assert_close, assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:Started afresh")

OLD = {"old": np.ones(2, "f")}
# There are more new leaves than old ones, which must not draw the saved state to their stage.
ADDED = {"new": {"a": np.full(3, 2, "f"), "b": np.full((), 3, "f")}}
NEW, LATE = OLD | ADDED, gradtx.select("new/*")


def train(tx, params, state=None):
    def run(params, state):
        def step(carry, _):
            updates, state = tx.update(carry[0], carry[1], carry[0])
            return (gradtx.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(step, (params, tx.init(params) if state is None else state), length=5)

    return jax.jit(run)(params, state)[0]


@pytest.fixture(params=["migrate_state", "load_state", "import_state"])
def move(request, tmp_path):
    def move(old, state, new, params=NEW):
        if request.param == "migrate_state":
            return gradtx.migrate_state(old, state, OLD, new, params, report=None)
        if request.param == "import_state":
            arrays = gradtx.export_state(old, state, OLD)
            return gradtx.import_state(new, arrays, params, partial=True)
        gradtx.save_state(tmp_path / "state", old, state, OLD)
        return gradtx.load_state(tmp_path / "state", new, params, partial=True)

    return move


def with_counts(tx):
    return chain(gradtx.count_per_leaf(), tx)


def in_two_stages(tx):
    return chain(masked(tx, ~LATE), masked(tx, LATE))


COUNTED = {
    "adam": (gradtx.adam(0.1), with_counts),
    "dampened": (gradtx.sgd(0.1, 0.9, dampening=0.5), with_counts),
    "drop_in": (gradtx.optax.adam(0.1), with_counts),
    "prodigy": (gradtx.prodigy(estim_lr0=0.01), in_two_stages),
    "foreign": (optax.adam(0.1), in_two_stages),
    "foreign_in_chain": (chain(optax.scale_by_adam(), gradtx.sgd(0.1)), in_two_stages),
}


@pytest.mark.mostly_swept("*-adam", "load_state-prodigy", "migrate_state-foreign")
@pytest.mark.parametrize("name", COUNTED)
def test_a_late_leaf_is_refused_and_the_fix_gives_it_a_run_of_its_own(move, name):
    tx, fixed = COUNTED[name]
    state = train(tx, OLD)[1]
    fix = r"Put `count_per_leaf\(\)`" if fixed is with_counts else r"gradtx.masked\(tx, late\)"
    with pytest.raises(ValueError, match=f"'new/a', 'new/b' have taken 0 steps.*is 5.*{fix}"):
        move(tx, state, tx)
    params = train(fixed(tx), NEW, move(tx, state, fixed(tx)))[0]
    assert_close(params, train(tx, OLD, state)[0] | train(tx, ADDED)[0], 1e-6)


UNCOUNTED = {
    "momentum": gradtx.sgd(0.1, 0.9),
    "rmsprop": gradtx.rmsprop(0.1),
    "plain_ema": chain(gradtx.ema(0.9, debias=False), gradtx.sgd(0.1)),
    "foreign_schedule": optax.sgd(optax.constant_schedule(0.1), 0.9),
}


@pytest.mark.mostly_swept("migrate_state-*")
@pytest.mark.parametrize("name", UNCOUNTED)
def test_a_late_leaf_is_welcome_where_no_count_corrects_it(move, name):
    tx = UNCOUNTED[name]
    state = train(tx, OLD)[1]
    params = train(tx, NEW, move(tx, state, tx))[0]
    assert_close(params, train(tx, OLD, state)[0] | train(tx, ADDED)[0], 1e-6)


@pytest.mark.parametrize("tx", [gradtx.adam(0.1), optax.adam(0.1)], ids=["adam", "foreign"])
def test_no_leaf_is_late_before_the_first_step(move, tx):
    assert_same_bits(move(tx, tx.init(OLD), tx), tx.init(NEW))


@pytest.mark.parametrize("wrap", [chain, with_counts])
def test_a_late_slot_beside_old_ones_is_refused(move, wrap):
    old, new = (wrap(gradtx.rmsprop(0.1, centered=x, bias_correction=True)) for x in (False, True))
    state = train(old, OLD)[1]
    with pytest.raises(ValueError, match="'rmsprop/mu/old' would start from nothing.*delete"):
        move(old, state, new, OLD)
    arrays = {k: x for k, x in gradtx.export_state(old, state, OLD).items() if "rmsprop" not in k}
    state = gradtx.import_state(new, arrays, OLD, partial=True)
    assert_same_bits(state["rmsprop"], new.init(OLD)["rmsprop"])
