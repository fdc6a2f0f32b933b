"""What each release promised still holds, and what it stored opens and trains on alike.

The folder of a release was written by `record.py` with that release. It is never written again.
"""

import functools
import gzip
import json
import pickle
import shutil
import typing
import zlib
from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import gradtx
from gradtx._chain.flow import Flow
from gradtx._storage import noise
from gradtx._storage.formats import Blocks
from gradtx._storage.layout import Layout
from gradtx._storage.leaf import Leaf
from tests.releases import chains, interface
from tests.releases.chains import STEPS_AFTER, STEPS_BEFORE, arrays_by_path
from tests.releases.releases import RELEASES, values_of
from tests.versions import JAX

FOLDERS = [Path(__file__).resolve().parent / version for version in RELEASES]
RUNS, FOLDER_OF, VALUES, CONFIGS, EXPECTED, FLAX_BYTES = {}, {}, {}, {}, {}, {}
PICKLES = {"values": {}, "states": {}}

for folder, module in zip(FOLDERS, RELEASES.values(), strict=True):
    stored = flax.serialization.msgpack_restore(
        gzip.decompress((folder / "stored.msgpack.gz").read_bytes())
    )
    runs, values = module.runs(), values_of(module)
    assert not values.keys() & VALUES.keys()
    RUNS |= runs
    FOLDER_OF |= dict.fromkeys(runs, folder)
    VALUES |= values
    CONFIGS |= json.loads((folder / "configs.json").read_text())
    schedules = EXPECTED.get("schedules", {}) | stored["expected"]["schedules"]
    EXPECTED |= stored["expected"] | {"schedules": schedules}
    FLAX_BYTES |= stored["flax"]
    for kind, pickles in PICKLES.items():
        pickles.update(stored["pickles"][kind])

# Orbax and Flax store the layout in memory. These need `upgrade_state`, and no others may.
NEW_ENTRIES = {
    "accumulated_loss": {"accumulate/value": np.nan},
    "master_24": {"master_weights/bits": 24},
    "master_24_0_2": {"master_weights/bits": 24},
    "zero": {"accumulate/weighted": False},
}
NEW_LAYOUT = [*NEW_ENTRIES, "linen_int8", "nnx_int8"]

# The only defaults that have changed, each with its old and its new value.
NEW_DEFAULTS = {("dynamic_loss_scale", "min_scale", "1"): repr(2**-14)}

# How far the next parameters may be from the release's, where its results have been corrected.
CORRECTED = {
    # The remainder's last unit and its noise differ, which can tip a bfloat16 to its neighbour.
    "master_24": {"rtol": 2**-7, "atol": 1e-4},
    # The products are grouped differently, and five iterations magnify their last bits.
    "muon": {"rtol": 0, "atol": 1e-4},
}
# The parameters are rounded by other noise, so each step can end a bfloat16 apart. The slots agree.
OTHER_NOISE = {"stochastic_int8": {"rtol": STEPS_AFTER * 2**-7}}
# These now take other steps, so they are held to the leaves that the correction leaves alone.
OTHER_STEPS = {
    "soap": ["b"],  # The moments of a matrix now follow a change of basis.
    "accumulated_loss": [],  # The step uses the window's mean loss, not its last.
    "negative_losses": [],  # A constant negative loss is a plateau, not an improvement.
}


@pytest.fixture
def slots_round_as_released(name, monkeypatch):
    """With the noise and the rounded blocks of releases up to 0.2.0, their runs repeat closely."""
    if FOLDER_OF[name].name not in ("0.1.0", "0.2.0"):
        return

    def even(leaf, salt, count):
        of_element = noise._scramble_upper(noise._element_sequence(leaf, salt))
        return of_element + count.astype(jnp.uint32) * noise._GOLDEN

    def dither(view, slot, store, shape):
        leaf = view._leaf if store.mirrors else Leaf((), Layout(shape, store.dtype))
        salt = view._salts.for_normal ^ np.uint32(zlib.crc32(slot.encode()))
        if store.format.coarse:
            return noise.random_bits(leaf, salt, view._count)
        return even(leaf, salt, view._count)

    def for_residual(leaf, salt, seed, count):
        return ~even(leaf, salt, count)  # It went up for small noise.

    monkeypatch.setattr(Flow.salt, "__defaults__", ("master_weights",))
    monkeypatch.setattr("gradtx._wrappers.precision.even_noise", for_residual)
    monkeypatch.setattr("gradtx._chain.views.LeafView._dither", dither)
    monkeypatch.setattr(Blocks, "read_rounded", True)


@functools.cache
def fresh_state(name):
    """The shapes and dtypes of today's `init`, filled with a value that no run has."""
    shapes = jax.eval_shape(lambda: chains.init(RUNS[name]))
    return jax.tree.map(lambda x: jax.device_put(np.full(x.shape, 77, x.dtype)), shapes)


def like(name):
    return fresh_state(name) if RUNS[name].replicas else None


def pickled_state(name):
    if name.startswith("nnx") and JAX < (0, 10):
        pytest.skip("The Flax of this JAX cannot unpickle a later Flax's variables.")
    return pickle.loads(PICKLES["states"][name])


def recorded_params(name):
    params, arrays = RUNS[name].params, EXPECTED[name]["params"]
    leaves = [jnp.asarray(arrays[path]) for path in arrays_by_path(params)]
    return jax.tree.unflatten(jax.tree.structure(params), leaves)


def assert_is_recorded(name, state, is_upgraded=True):
    def bits(arrays):
        return {path: (x.dtype, x.shape, x.tobytes()) for path, x in arrays.items()}

    arrays = arrays_by_path(state)
    for path, value in NEW_ENTRIES.get(name, {}).items() if is_upgraded else ():
        np.testing.assert_array_equal(arrays.pop(path), value)
    assert bits(arrays) == bits(EXPECTED[name]["state"])


def assert_is_restored(name, state):
    assert jax.tree.structure(state) == jax.tree.structure(fresh_state(name))
    assert_is_recorded(name, state)


def assert_all_close(actual, expected, paths, rtol=1e-5, atol=1e-5):
    for path in paths:
        assert actual[path].dtype == expected[path].dtype, path
        wide = actual[path].astype(np.float64), expected[path].astype(np.float64)
        np.testing.assert_allclose(*wide, rtol=rtol, atol=atol, err_msg=path)


def assert_continues_alike(name, run, state):
    steps, expected = range(STEPS_BEFORE, STEPS_BEFORE + STEPS_AFTER), EXPECTED[name]
    params, state = map(arrays_by_path, chains.train(run, recorded_params(name), state, steps))
    if name in OTHER_STEPS:
        assert_all_close(params, expected["next_params"], OTHER_STEPS[name])
        for path, x in params.items():
            assert np.isfinite(x).all() and (x != expected["params"][path]).all()
    else:
        tolerance = (CORRECTED | OTHER_NOISE).get(name, {})
        assert_all_close(params, expected["next_params"], params, **tolerance)
    if name not in OTHER_STEPS | CORRECTED:
        recorded = expected["next_state"]
        # A compiler's last bits can tip a byte's stochastic rounding by one unit at each step.
        in_bytes = [p for p, x in recorded.items() if "_residual/" in p and x.dtype == np.int8]
        assert_all_close(state, recorded, in_bytes, rtol=0, atol=STEPS_AFTER)
        assert_all_close(state, recorded, recorded.keys() - in_bytes)


@pytest.mark.parametrize("folder", FOLDERS, ids=RELEASES)
def test_signatures_only_gain_optional_parameters(folder):
    today = interface.describe()
    for name, old in json.loads((folder / "interface.json").read_text()).items():
        assert name in today
        if old is None or typing.get_origin(getattr(gradtx, name, None)):  # It is never called.
            continue
        new = today[name]
        old = [[key, kind, NEW_DEFAULTS.get((name, key, x), x)] for key, kind, x in old]
        positional = [p for p in old if "POSITIONAL" in p[1]]
        assert new[: len(positional)] == positional, name
        assert [p for p in old if p not in new] == [], name
        required = [p for p in new if p[2] is None and not p[1].startswith("VAR_")]
        assert [p for p in required if p not in old] == [], name


@pytest.mark.parametrize("name", VALUES)
def test_pickles_and_configs_give_todays_value(name):
    value = pickle.loads(PICKLES["values"][name])
    assert value == VALUES[name] and hash(value) == hash(VALUES[name])
    assert pickle.loads(pickle.dumps(value)) == value
    if name in CONFIGS:
        assert gradtx.from_config(CONFIGS[name]) == value
        assert gradtx.from_config(gradtx.to_config(value)) == value


def test_pickled_rows():
    assert pickle.loads(PICKLES["values"]["Rows"]).to_dense(4).tolist() == [0, 3, 0, 4]


def test_pickled_schedules_give_the_same_values():
    expected = EXPECTED["schedules"]
    schedules = {name: pickle.loads(PICKLES["values"][name]) for name in expected}
    values = jax.jit(lambda t: {name: f(t) for name, f in schedules.items()})(np.arange(12))
    assert_all_close(arrays_by_path(values), expected, expected, atol=1e-8)


some_runs_are_quick = pytest.mark.mostly_swept(
    "*_0_2",
    "int4",
    "narrow_sums",
    "accumulated_loss",
    "guards_and_masks",
    "nnx_int8",
    "optimizers",
    "zero",
)


@some_runs_are_quick
@pytest.mark.parametrize("name", RUNS)
def test_a_saved_state_loads_and_continues(name, slots_round_as_released):
    run = RUNS[name]
    state = gradtx.load_state(
        FOLDER_OF[name] / f"{name}.safetensors", run.tx, run.params, like(name)
    )
    assert_is_restored(name, state)
    assert_continues_alike(name, run, state)


@some_runs_are_quick
@pytest.mark.parametrize("name", RUNS)
def test_a_pickled_optimizer_continues_from_its_pickled_state(name, slots_round_as_released):
    tx, state = pickle.loads(PICKLES["values"][name]), pickled_state(name)
    assert_is_recorded(name, state, is_upgraded=False)
    if name in ("accumulated_loss", "zero"):
        with pytest.raises(ValueError, match="upgrade_state"):
            assert_continues_alike(name, RUNS[name]._replace(tx=tx), state)
        state = gradtx.upgrade_state(tx, state, RUNS[name].params, like(name))
    assert_continues_alike(name, RUNS[name]._replace(tx=tx), state)


@pytest.mark.parametrize("name", [name for name in RUNS if name not in NEW_LAYOUT])
def test_flax_restores_into_a_fresh_state(name):
    target = chains.for_flax(fresh_state(name))
    assert_is_recorded(name, flax.serialization.from_bytes(target, FLAX_BYTES[name]))


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """Each release's Orbax checkpoint."""
    found = {folder: tmp_path_factory.mktemp("orbax") for folder in FOLDERS}
    for folder, target in found.items():
        shutil.unpack_archive(folder / "orbax.zip", target)
    return found


@pytest.mark.parametrize("folder", FOLDERS, ids=RELEASES)
def test_orbax_restores_into_a_fresh_state(folder, unpacked):
    names = [name for name in RUNS if FOLDER_OF[name] == folder and name not in NEW_LAYOUT]
    targets = {name: fresh_state(name) for name in names}
    options = ocp.checkpoint_utils.construct_restore_args(targets)
    with ocp.PyTreeCheckpointer() as checkpointer:
        # Partial, because the one checkpoint also holds the runs whose layout has changed.
        args = ocp.args.PyTreeRestore(targets, restore_args=options, partial_restore=True)
        states = checkpointer.restore(unpacked[folder], args)
    for name in targets:
        assert_is_restored(name, states[name])


@pytest.fixture(scope="module")
def orbax_without_target(unpacked):
    with ocp.StandardCheckpointer() as checkpointer:
        return {folder: checkpointer.restore(path) for folder, path in unpacked.items()}


@pytest.mark.parametrize("name", RUNS)
def test_upgrade_state_opens_every_format(name, orbax_without_target):
    run = RUNS[name]

    def check(stored):
        assert_is_restored(name, gradtx.upgrade_state(run.tx, stored, run.params, like(name)))

    check(orbax_without_target[FOLDER_OF[name]][name])
    check(flax.serialization.msgpack_restore(FLAX_BYTES[name]))
    check(pickled_state(name))


@pytest.mark.parametrize("name", RUNS)
def test_a_saved_state_loads_into_a_chain_with_a_guard_more(name):
    run, file = RUNS[name], FOLDER_OF[name] / f"{name}.safetensors"
    edited = gradtx.chain(run.tx, gradtx.named_chain(("new", gradtx.skip_nonfinite())))
    options = {"saved_from": run.tx} if FOLDER_OF[name].name == "0.1.0" else {}
    model = like(name) and like(name) | {"new": _guard_like(name)}
    state = gradtx.load_state(file, edited, run.params, model, **options)
    del state["new"]
    assert_is_restored(name, state)


def _guard_like(name):
    guard = {"accepted": 0, "consecutive_skips": 0, "total_skips": 0, "skipped": False}
    guard["update_norm"] = 0.0
    return {key: jnp.full(RUNS[name].replicas, x) for key, x in guard.items()}


# What 0.2.0's `pickle.dumps(chain(Normalized(0.5), scale(-1.0)), 0)` gave.
OWN_RULE = Path(__file__).resolve().parent / "own_rule_0.2.0.pickle"


def test_a_pickle_of_a_users_rule_opens_by_the_changelogs_recipe():
    text = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    (recipe,) = [x.partition("```")[0] for x in text.split("```python") if "class Unpickler" in x]
    exec(recipe, names := {"gradtx": gradtx})
    with OWN_RULE.open("rb") as file:
        tx = names["Unpickler"](file).load()
    assert tx == gradtx.chain(chains.Normalized(0.5), gradtx.scale(-1.0))
