"""What release 0.2.0 stored for a chain that is now refused still opens, with all its state."""

import gzip
import json
import pickle

import flax.serialization
import jax
import numpy as np
import optax
import pytest

import gradtx
from tests.helpers import assert_close, assert_same_bits
from tests.releases import packed_statistics
from tests.releases.chains import arrays_by_path
from tests.releases.refused import CASES, FILE, NESTED, OWN, STATISTICS, STEPS, WIDE

STORED = flax.serialization.msgpack_restore(gzip.decompress(FILE.read_bytes()))
FORMS = pytest.mark.parametrize("form", ["file", "flax", "orbax"])
RULES = {"adam", "adadelta", "muon", "soap", "master_weights", "own", "mu", "nu"}
REASONS = (
    "scaled gradients|would grow|keep a NaN|to be final|uphill|stages after it|would climb"
    "|without `matrices`|undo"
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def tree(name, form):
    read = flax.serialization.msgpack_restore if form == "flax" else pickle.loads
    return read(STORED[name][form])


@pytest.fixture
def opened(tmp_path):
    def open_as(tx, name, form, **options):
        if form != "file":
            return gradtx.upgrade_state(tx, tree(name, form), CASES[name].params)
        (tmp_path / "file").write_bytes(STORED[name]["file"])
        return gradtx.load_state(tmp_path / "file", tx, CASES[name].params, **options)

    return open_as


def recorded(name):
    """The moments, residuals and counts of the release's state."""
    arrays = {k: x for k, x in STORED[name]["state"].items() if RULES & set(k.split("/"))}
    assert arrays
    return arrays


def assert_has(state, expected):
    found = arrays_by_path(state)
    assert_same_bits({path: found[path] for path in expected}, expected)


def assert_trains(tx, state, params):
    new, _ = jax.eval_shape(tx.update, params, state, params)
    assert jax.tree.structure(new) == jax.tree.structure(params)


@pytest.mark.parametrize("name", OWN)
def test_the_config_and_the_pickle_open_but_start_no_run(name):
    old, _, params = OWN[name]
    stored = STORED[name]
    for tx in gradtx.from_config(json.loads(stored["config"])), pickle.loads(stored["pickle"]):
        assert tx == old
        with pytest.raises(ValueError, match=REASONS):
            jax.eval_shape(lambda p, tx=tx: tx.step(p, tx.init(p), p), params)


@pytest.mark.mostly_swept("guard_after-*", "*-file")
@FORMS
@pytest.mark.parametrize("name", [name for name in OWN if name != "factor_before"])
def test_the_state_reaches_the_corrected_chain(name, form, opened):
    old, new, params = OWN[name]
    state = opened(old, name, form)
    assert_has(state, STORED[name]["state"])
    if form == "file":
        state = opened(new, name, form)
    else:
        state = gradtx.migrate_state(old, state, params, new, params, report=None)
    assert_has(state, recorded(name))
    assert_trains(new, state, params)


@FORMS
def test_moments_of_scaled_gradients_are_converted_by_the_manuals_recipe(form, opened):
    old, new, params = OWN["factor_before"]
    state = opened(old, "factor_before", form)
    with pytest.raises(ValueError, match="'scale_by_path' has moved from before it"):
        gradtx.migrate_state(old, state, params, new, params)
    arrays = gradtx.export_state(old, state, params)
    arrays = {k: x for k, x in arrays.items() if k.startswith(("adam/", "learning_rate/"))}
    arrays["adam/mu/w"] = arrays["adam/mu/w"] / 0.25
    arrays["adam/nu/w"] = arrays["adam/nu/w"] / 0.25**2
    state = gradtx.import_state(new, arrays, params)
    assert_close(arrays_by_path(state["adam"]), adam_alone())
    assert state["scale_by_path"]["count"] == STEPS


def adam_alone():
    """Adam's state after the same gradients, unscaled."""
    arrays = STORED["guard_after"]["state"].items()
    return {path.removeprefix("adam/"): x for path, x in arrays if path.startswith("adam/")}


@FORMS
@pytest.mark.parametrize("name", NESTED)
def test_a_refused_chain_in_a_foreign_stage_opens_as_its_correction(name, form, opened):
    _, new, params = NESTED[name]
    state, expected = opened(new, name, form), {}
    for path, x in recorded(name).items():
        _, stage, rest = path.replace("/own/", "/master_weights/").partition("master_weights/")
        expected[stage + rest or path] = x
    residuals = [x for path, x in expected.items() if "_residual/" in path]
    assert all(x.any() for x in residuals) and bool(residuals) == ("master" in name)
    if name == "nested_master":
        expected["master_weights/bfloat16_residual/b"] = np.zeros(3, "f")
    assert_has(state, expected)
    assert_trains(new, state, params)


@FORMS
def test_nested_residuals_are_not_dropped_unasked(form, opened):
    with pytest.raises(ValueError, match="(?s)unexpected: .*bfloat16_residual/w.*move that stage"):
        opened(NESTED["nested_master"].old, "nested_master", form)


@FORMS
def test_a_chain_of_the_drop_in_opens_as_its_correction(form, opened):
    _, new, params = CASES["drop_in"]
    if form == "file":
        state = opened(new, "drop_in", form)
    else:
        stored = tree("drop_in", form)
        first, second = stored.values() if form == "flax" else stored
        state = gradtx.upgrade_state(new, [second, first], params)
    assert_close(arrays_by_path(state[1][0]), adam_alone())
    assert state[0]["skip_nonfinite"]["accepted"] == STEPS
    assert_trains(new, state, params)


@FORMS
def test_the_optimizer_beside_an_idle_wrapper_in_optaxs_chain_opens_alone(form, opened):
    name, theirs = "window_in_optax", optax.adam(0.01)
    if form == "file":
        with pytest.warns(UserWarning, match="^Dropped: ('foreign/0/[^ ]* ?)*$"):
            state = opened(optax.chain(optax.identity(), theirs), name, form, partial=True)[1]
    else:
        state = gradtx.upgrade_state(theirs, tree(name, form)["1" if form == "flax" else 1], WIDE)
    state = gradtx.from_optax(CASES[name].new, state, WIDE)
    expected = {k.replace("1/0/", "adam/"): x for k, x in STORED[name]["state"].items()}
    assert_has(state, {path: x for path, x in expected.items() if path.startswith("adam/")})
    assert state["adam"]["count"] == STEPS


@FORMS
@pytest.mark.parametrize("name", STATISTICS)
def test_only_the_slots_of_float8_statistics_are_dropped(name, form, opened):
    tx, _, params = STATISTICS[name]
    stored = STORED[name]["state"]
    kept = {path: x for path, x in stored.items() if "_overwrite_with_gradient" not in path}
    state = opened(tx, name, form)
    assert len(kept) < len(stored)
    assert_same_bits(arrays_by_path(state), kept)
    assert_trains(tx, state, params)


@pytest.mark.parametrize("name", packed_statistics.CASES)
def test_statistics_are_taken_out_of_their_stacks(name, tmp_path):
    tx, _, params = packed_statistics.CASES[name]
    data = gzip.decompress(packed_statistics.FILE.read_bytes())
    stored = flax.serialization.msgpack_restore(data)[name]
    # A file has each parameter's slots under its own name, so it needs no unpacking.
    (tmp_path / "file").write_bytes(stored["file"])
    expected = gradtx.load_state(tmp_path / "file", tx, params)
    assert all(x.any() for x in jax.tree.leaves(expected["adam"]))
    by_flax = flax.serialization.msgpack_restore(stored["flax"])
    for raw in by_flax, pickle.loads(stored["orbax"]), expected:
        assert_same_bits(gradtx.upgrade_state(tx, raw, params), expected)
