"""An edit to the program wins, and no count, value or run is lost without an error."""

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy

import gradtx
import gradtx.optax
from gradtx import accumulate, adam, chain, sgd
from gradtx import inject_hyperparams as inject
from tests.helpers import assert_close, assert_same_bits

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

W = {"a": jnp.ones(2), "b": jnp.ones(2)}
COSINE = gradtx.cosine_decay_schedule(1e-2, 100)


def after(tx, steps, params=W, **extra):
    def step(state, _):
        return tx.update(params, state, params, **extra)[1], None

    return jax.lax.scan(step, tx.init(params), length=steps)[0]


def rate(tx, state, **extra):
    return -tx.update(W, state, W, **extra)[0]["a"][0]


@pytest.fixture(params=["load_state", "migrate_state"])
def move(request, tmp_path):
    def move(old, state, new, params=W, **options):
        if request.param == "migrate_state":
            return gradtx.migrate_state(old, state, W, new, params, report=None, **options)
        gradtx.save_state(tmp_path / "state", old, state, W)
        return gradtx.load_state(tmp_path / "state", new, params, **options)

    return move


@pytest.mark.parametrize("library", [gradtx, gradtx.optax, optax], ids=lambda x: x.__name__)
def test_an_argument_that_has_changed_wins(move, library):
    def build(rate):
        return library.inject_hyperparams(library.sgd)(rate)

    for old in build(COSINE), build(1e-2):
        assert rate(build(1e-5), move(old, after(old, 3), build(1e-5))) == np.float32(1e-5)
    assert_close(rate(build(COSINE), move(old, after(old, 50), build(COSINE))) * 200, np.float32(1))
    state = gradtx.set_hyperparams(after(old, 3), learning_rate=0.5)
    assert rate(old, move(old, state, build(1e-2))) == 0.5
    assert rate(old, move(old, state, build(0.25))) == 0.25


def test_a_value_that_was_set_survives_a_change_to_another(move):
    old, new = inject(adam)(1e-2), inject(adam)(1e-2, b1=0.5)
    state = gradtx.set_hyperparams(after(old, 3), learning_rate=0.25)
    values = move(old, state, new)["inject_hyperparams"]["hyperparams"]
    assert (values["learning_rate"], values["b1"]) == (0.25, 0.5)


def test_a_static_loss_scale_is_the_programs_and_a_dynamic_one_the_runs(move):
    for kind, expected in (gradtx.static_loss_scale, 8), (gradtx.dynamic_loss_scale, 1024):
        old, new = (chain(kind(x), sgd(0.1)) for x in (1024, 8))
        assert gradtx.metrics(move(old, after(old, 1), new))["loss_scale"] == expected


@pytest.mark.parametrize("library", [gradtx.optax, optax], ids=lambda x: x.__name__)
def test_a_schedule_does_not_start_over_for_want_of_a_count(move, library):
    old = library.sgd(0.1, 0.9)
    with pytest.raises(ValueError, match="how many steps|missing: 'foreign/1/count'"):
        move(old, after(old, 100), library.sgd(COSINE, 0.9))


def test_a_migration_reports_the_rates_and_can_restart_the_schedules():
    old, new = adam(0.5), gradtx.adamw(gradtx.linear_schedule(0.25, 0.0, 10))
    state, reports = after(old, 20), []
    for restart in False, True:
        moved = gradtx.migrate_state(
            old, state, W, new, W, restart_schedules=restart, report=reports.append
        )
        assert_same_bits(moved["adam"], state["adam"])
    assert "rate: 0.5 before, 0 after" in str(reports[0])
    assert reports[1].rates_after == {"learning_rate": 0.25}
    assert_close(rate(new, moved), np.float32(0.25), 1e-3)
    with pytest.raises(ValueError, match="schedule of 'adam' cannot restart"):
        gradtx.migrate_state(old, state, W, adam(0.5, COSINE), W, restart_schedules=True)


def test_a_lowered_rate_is_not_dropped_unasked(move):
    plain = sgd(0.1)
    plateau, injected = chain(plain, gradtx.reduce_on_plateau()), inject(sgd)(0.1)
    lowered = plateau.init(W)
    lowered["reduce_on_plateau"]["plateau_scale"] = jnp.float32(0.01)
    was_set = gradtx.set_hyperparams(injected.init(W), learning_rate=0.001)
    for old, state in (plateau, lowered), (injected, was_set):
        assert_same_bits(move(old, old.init(W), plain), plain.init(W))
        with pytest.raises(
            ValueError, match="(?s)(scale|learning_rate)' may have changed.*partial"
        ):
            move(old, state, plain)


def test_partial_does_not_take_another_model(move):
    tx = adam(0.1)
    with pytest.raises(ValueError, match="none of its parameters|`new_params` lacks 'a', 'b'"):
        move(tx, after(tx, 1), tx, {"params": W}, partial=True)


def test_the_runs_of_a_sweep_are_not_averaged(move):
    tx = inject(sgd)(0.1)
    one = tx.init(W)
    sweep = jax.vmap(lambda x: gradtx.set_hyperparams(one, learning_rate=x))(jnp.array([1e-4, 0.1]))
    assert_same_bits(move(tx, sweep, tx, like=sweep), sweep)
    with pytest.raises(ValueError, match="differs between 2 runs"):
        move(tx, sweep, tx, like=one)


def test_a_sweep_of_replicas_keeps_all_its_runs(move):
    tx = chain(gradtx.data_parallel("i"), adam(0.1))
    step = jax.vmap(lambda g: tx.update({"a": g, "b": g}, tx.init(W))[1], axis_name="i")
    sweep = jax.jit(jax.vmap(step))(jnp.arange(12.0).reshape(3, 2, 2))
    assert_same_bits(move(tx, sweep, tx, like=sweep), sweep)
    with pytest.raises(ValueError, match="differs between 6 runs"):
        move(tx, sweep, tx, like=jax.tree.map(lambda x: x[0], sweep))


def test_accumulation_comes_and_goes_between_windows(move):
    plain = adam(COSINE)
    windowed = chain(accumulate(2), plain)
    state = move(windowed, after(windowed, 6), plain)
    assert_same_bits(state, after(plain, 3))
    assert_same_bits(move(plain, state, windowed)["accumulate"]["windows"], jnp.int32(3))
    with pytest.raises(ValueError, match="unexpected: 'accumulate/sum/a'"):
        move(windowed, after(windowed, 5), plain)


def test_a_parameter_cannot_join_an_open_window():
    tx, more = chain(accumulate(2), sgd(0.1)), W | {"c": jnp.ones(2)}
    with pytest.raises(ValueError, match="window is open, and has no gradients for 'c'"):
        gradtx.migrate_state(tx, after(tx, 1), W, tx, more)


def test_a_group_of_zeros_loads_into_freeze(move):
    groups = {"a": gradtx.optax.adam(0.1), "b": gradtx.optax.set_to_zero()}
    old = gradtx.optax.multi_transform(groups, {"a": "a", "b": "b"})
    new = chain(gradtx.freeze(gradtx.select("b")), adam(0.1))
    assert_close(move(old, after(old, 3), new)["adam"], after(new, 3)["adam"])


@pytest.mark.parametrize("bits", [(24, 32), (32, 24)])
def test_flax_and_orbax_do_not_give_residuals_to_other_bits(bits, tmp_path):
    half = jax.tree.map(lambda x: x.astype("bfloat16"), W)
    old, new = (chain(gradtx.master_weights(n), sgd(1e-3)) for n in bits)
    state = old.step(half, old.init(half), half)[1]
    with pytest.raises(ValueError, match="bits|should be float32, but the state holds int8"):
        restored = flax.serialization.from_bytes(new.init(half), flax.serialization.to_bytes(state))
        new.step(half, restored, half)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        with pytest.raises(ValueError, match="bits"):
            checkpointer.restore(tmp_path / "state", new.init(half))
    with pytest.raises(ValueError, match="does not fit"):
        gradtx.master_params(new, state, half)


def test_someone_elses_file_is_not_replaced(tmp_path):
    tx, path = adam(0.1), tmp_path / "model.safetensors"
    safetensors.numpy.save_file({"w": np.ones(3)}, path, {"note": "gradtx-state"})
    before = path.read_bytes()
    with pytest.raises(ValueError, match="not a gradtx checkpoint, so it is not replaced"):
        gradtx.save_state(path, tx, tx.init(W), W)
    assert path.read_bytes() == before
    path.write_bytes(b"")
    gradtx.save_state(path, tx, tx.init(W), W)
    path.write_bytes(path.read_bytes()[:100])  # A damaged checkpoint is ours to replace.
    gradtx.save_state(path, tx, tx.init(W), W)
    assert_same_bits(gradtx.load_state(path, tx, W), tx.init(W))


def test_a_rule_declares_its_own_units(move):
    class Summed(gradtx.Rule):
        units: object

        def slots(self):
            return {"total": gradtx.Slot()}

        def slot_units(self, route):
            return self.units

    state = Summed("metres").init(W)
    assert_same_bits(move(Summed("metres"), state, Summed("metres")), state)
    with pytest.raises(ValueError, match="'a' was saved as `metres`, and is now `feet`"):
        move(Summed("metres"), state, Summed("feet"))
    with pytest.raises(TypeError, match="summed: `slot_units` must be a string"):
        move(Summed(0.9), state, Summed(0.9))


def test_optaxs_own_plateau_is_not_dropped_unasked(move):
    old = chain(sgd(0.1), optax.contrib.reduce_on_plateau())
    with pytest.raises(ValueError, match="unexpected: .*'foreign/scale'"):
        move(old, old.init(W), sgd(0.1))


def test_the_same_argument_in_another_type_is_no_edit(move):
    old, new = inject(sgd)(0.01), inject(sgd)(jnp.asarray(0.01))
    assert rate(new, move(old, gradtx.set_hyperparams(old.init(W), learning_rate=0.5), new)) == 0.5


def test_saved_from_does_not_hide_a_changed_argument():
    old, new = inject(sgd)(0.5, 0.9), chain(gradtx.scale(1.0), inject(sgd)(0.25, 0.9))
    arrays = gradtx.export_state(old, old.init(W), W)
    assert rate(new, gradtx.import_state(new, arrays, W, saved_from=new)) == 0.25


def test_a_sweep_inside_shard_map_keeps_all_its_runs(move):
    tx, mesh = (
        chain(gradtx.data_parallel("i"), inject(adam)(0.1)),
        jax.sharding.Mesh(jax.devices()[:2], "i"),
    )
    one = after(inject(adam)(0.1), 1)
    sweep = jax.tree.map(lambda x: jnp.stack([x, 2 * x]), one)
    sweep = jax.device_put(sweep, jax.NamedSharding(mesh, jax.P()))
    assert_same_bits(move(tx, sweep, tx, like=sweep), sweep)
    with pytest.raises(ValueError, match="differs between 2 runs"):
        move(tx, sweep, tx, like=one)


def test_optaxs_window_of_one_call(move):
    tx = gradtx.optax.MultiSteps(gradtx.optax.adam(0.1), 1)
    assert_same_bits(move(tx, state := after(tx, 2), tx), state)


@pytest.mark.parametrize("library", [gradtx, gradtx.optax], ids=lambda x: x.__name__)
def test_the_report_has_injected_rates(library):
    old, new = map(
        library.inject_hyperparams(library.adam), (0.25, optax.linear_schedule(1, 0, 10))
    )
    state, reports = gradtx.set_hyperparams(after(old, 20), learning_rate=0.5), []
    gradtx.migrate_state(old, state, W, new, W, report=reports.append)
    assert "rate: 0.5 before, 0 after" in str(reports[0])
