"""Edits between a save and a load that could hand a stage another's state, or other units."""

import json
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import gradtx
from gradtx import accumulate, chain, export_state, import_state, masked, scale, sgd, trace
from gradtx import inject_hyperparams as inject
from tests.helpers import assert_close, assert_same_bits

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PARAMS = {"a": jnp.zeros(2), "b": jnp.zeros(2)}
A, B = gradtx.select("a"), gradtx.select("b")


def full(a, b=None):
    return {"a": np.full(2, a, "f"), "b": np.full(2, a if b is None else b, "f")}


def after(tx, *grads):
    state = tx.init(PARAMS)
    for g in grads:
        state = tx.update(g, state, PARAMS)[1]
    return state


def update(tx, state, g=1.0):
    return tx.update(full(g), state, PARAMS)[0]


def write_as_the_first_release(path, tx, arrays):
    metadata = {"format": "gradtx-state", "version": "1", "optimizer": repr(tx)}
    entries = {k: [x.dtype.name, x.shape, zlib.crc32(x.tobytes())] for k, x in arrays.items()}
    text = json.dumps([metadata, entries], sort_keys=True, separators=(",", ":"))
    metadata["checksum"] = f"{zlib.crc32(text.encode()):08x}"
    safetensors.numpy.save_file(arrays, path, metadata)


@pytest.fixture(params=["dict", "file", "file of 0.1.0"])
def move(request, tmp_path):
    def move(old, state, new, params=PARAMS, **options):
        arrays, path = export_state(old, state, params), tmp_path / "state"
        if request.param == "dict":
            return import_state(new, arrays, params, **options)
        if request.param == "file":
            gradtx.save_state(path, old, state, params)
        else:
            arrays.pop("#stages", None)
            write_as_the_first_release(path, old, arrays)
            options |= {} if new is old else {"saved_from": old}
        return gradtx.load_state(path, new, params, **options)

    return move


def with_value(state, stage, **values):
    own = state[stage] | {"hyperparams": state[stage]["hyperparams"] | values}
    return state | {stage: jax.tree.map(jnp.asarray, own)}


def test_an_injected_clip_in_front_takes_nothing_from_the_optimizer(move):
    old = inject(gradtx.adamw)(1e-3)
    state = gradtx.set_hyperparams(old.init(PARAMS), learning_rate=1e-5)
    new = chain(inject(gradtx.clip_by_global_norm)(10.0), old)
    loaded = move(old, state, new)
    assert_close(jax.tree.map(lambda x: x / 1e-5, update(new, loaded)), full(-1))
    assert_same_bits(move(new, loaded, old), state)


@pytest.mark.parametrize("first", [gradtx.adam, sgd])
def test_swapped_stages_keep_their_own_values(move, first):
    one, two = masked(inject(first)(0.1), A), masked(inject(sgd)(0.1), B)
    state = with_value(chain(one, two).init(PARAMS), "inject_hyperparams", learning_rate=0.5)
    new = chain(two, one)
    assert_close(update(new, move(chain(one, two), state, new)), full(-0.5, -0.1))


@pytest.mark.parametrize(
    "one, two",
    [
        (masked(trace(0.5), A), masked(trace(0.5), B)),
        (masked(optax.trace(0.5), A), masked(optax.trace(0.5), B)),
    ],
    ids=["masks", "foreign"],
)
def test_swapped_stages_keep_their_own_slots(one, two):
    old, new = chain(one, two), chain(two, one)
    state = after(old, full(1, 3), full(2, 7))
    loaded = import_state(new, export_state(old, state, PARAMS), PARAMS)
    assert_same_bits(
        [loaded[name] for name in sorted(loaded)], [state[x] for x in sorted(state)][::-1]
    )


def test_swapped_plateaus_keep_their_own_scale(move):
    one, two = (masked(gradtx.reduce_on_plateau(), mask) for mask in (A, B))
    state = chain(one, two).init(PARAMS)
    state["reduce_on_plateau"]["plateau_scale"] = jnp.float32(0.25)
    new = chain(two, one)
    updates, _ = new.update(full(1), move(chain(one, two), state, new), value=1.0)
    assert_close(updates, full(0.25, 1))


def test_a_schedule_keeps_its_count_when_another_of_its_kind_goes(move):
    inner = chain(accumulate(2), gradtx.clip(gradtx.linear_schedule(1.0, 0.0, 10)), sgd(0.1))
    old = chain(gradtx.clip(5.0), inner)
    assert move(old, after(old, *[full(1)] * 4), inner)["clip"]["count"] == 2


@pytest.mark.parametrize(
    "stages", [(0.9, 0.5), (0.9,), (0.5, 0.9, 0.1)], ids=["swapped", "one less", "one more"]
)
def test_like_stages_are_matched_by_name_or_refused(move, stages):
    old = chain(gradtx.ema(0.5), gradtx.ema(0.9))
    state = after(old, full(1), full(5))
    with pytest.raises(
        ValueError, match="not certain which of the saved 'ema', 'ema_2'.*named_chain"
    ):
        move(old, state, chain(*map(gradtx.ema, stages)))
    new = gradtx.named_chain(("ema_2", gradtx.ema(0.9)), ("ema", gradtx.ema(0.5)))
    assert_same_bits(move(old, state, new), state)
    assert_same_bits(move(old, state, chain(gradtx.ema(0.6), gradtx.ema(0.9))), state)


def test_a_value_that_was_set_is_not_given_to_a_guess(move):
    old, new = inject(scale)(2.0), chain(inject(scale)(2.0), inject(scale)(4.0))
    assert_same_bits(move(old, old.init(PARAMS), new), new.init(PARAMS))
    state = gradtx.set_hyperparams(old.init(PARAMS), step_size=3.0)
    with pytest.raises(ValueError, match="may have changed during the run, and no one stage"):
        move(old, state, new)
    named = gradtx.named_chain(("gain", old))
    assert_close(update(named, move(old, state, named)), full(3))


def test_a_dict_without_a_description_holds_plain_gradients():
    def undescribed(tx, state):
        return dict(sorted(export_state(tx, state, PARAMS).items())[1:])

    old = chain(masked(inject(sgd)(0.1), A), masked(inject(sgd)(0.2), B))
    state = gradtx.set_hyperparams(old.init(PARAMS), learning_rate=0.5)
    assert_same_bits(import_state(old, undescribed(old, state), PARAMS), state)
    old, new = OTHER_UNITS["sgd"]
    arrays = undescribed(old, state := after(old, full(1)))
    assert "#stages" not in arrays
    assert_same_bits(import_state(old, arrays, PARAMS), state)
    with pytest.raises(
        ValueError, match="(?s)does not say which stages stood before it.*`saved_from=`"
    ):
        import_state(new, arrays, PARAMS)
    arrays = undescribed(new, state := after(new, full(1)))
    assert_same_bits(import_state(new, arrays, PARAMS, saved_from=new), state)
    with pytest.raises(ValueError, match="description of the stages is not valid"):
        import_state(old, arrays | {"#stages": np.zeros(3, np.uint8)}, PARAMS)


def test_a_file_of_the_first_release_does_not_show_what_an_edit_means(tmp_path):
    old, new = OTHER_UNITS["sgd"][::-1]
    arrays = export_state(old, old.init(PARAMS), PARAMS)
    del arrays["#stages"]
    write_as_the_first_release(tmp_path / "state", old, arrays)
    with pytest.raises(ValueError, match="lr_in_momentum=True.*is not `tx`.*`saved_from=`"):
        gradtx.load_state(tmp_path / "state", new, PARAMS)


OTHER_UNITS = {
    "sgd": (sgd(0.01, 0.9), sgd(0.01, 0.9, lr_in_momentum=True)),
    "rmsprop": (
        gradtx.rmsprop(0.01, momentum=0.9),
        gradtx.rmsprop(0.01, momentum=0.9, lr_in_momentum=False),
    ),
    "sign": (chain(trace(0.9), scale(-1.0)), chain(scale(-1.0), trace(0.9))),
    "scales": (
        chain(scale(2.0), trace(0.9), scale(3.0)),
        chain(scale(3.0), trace(0.9), scale(2.0)),
    ),
    "foreign rate": (chain(trace(0.9), optax.sgd(0.1)), chain(optax.sgd(0.1), trace(0.9))),
    "Optax's scale": (chain(optax.scale(0.5), sgd(0.1, 0.9)), sgd(0.1, 0.9)),
    "rate for foreign": (chain(trace(0.9), scale(-0.1)), chain(optax.sgd(0.1), trace(0.9))),
    "rules": (chain(trace(0.9), gradtx.adam(0.1)), chain(gradtx.scale_by_adam(), sgd(0.1, 0.9))),
    "window": (
        chain(accumulate(2), sgd(0.1), scale(2.0)),
        chain(sgd(0.1), accumulate(2), scale(2.0)),
    ),
    "max_raw": (gradtx.amsgrad(0.1), gradtx.amsgrad(0.1, max_raw=True)),
    "use_grad_mean": (
        gradtx.MultiSteps(sgd(0.1, 0.9), 2),
        gradtx.MultiSteps(sgd(0.1, 0.9), 2, use_grad_mean=False),
    ),
}


@pytest.mark.parametrize("name", OTHER_UNITS)
def test_slots_in_other_units_are_refused(move, name):
    for old, new in OTHER_UNITS[name], OTHER_UNITS[name][::-1]:
        state = after(old, full(1))
        assert_same_bits(move(old, state, old), state)
        with pytest.raises(ValueError, match="units of '"):
            move(old, state, new)


def test_partial_starts_slots_in_other_units_afresh(move):
    old, new = OTHER_UNITS["sgd"]
    with pytest.warns(UserWarning, match="[Ss]tart(s|ed) afresh"):
        state = move(old, after(old, full(1)), new, partial=True)
    assert_close(update(new, state), full(-0.01))


def test_a_new_scale_before_slots_is_refused_and_a_new_rate_is_not(move):
    old = sgd(0.01, 0.9, lr_in_momentum=True)
    state = after(old, full(1))
    move(old, state, sgd(0.5, 0.9, lr_in_momentum=True))
    with pytest.raises(ValueError, match="a rate or a scale now stands before it"):
        move(old, state, chain(scale(2.0), old))


def test_slots_cannot_cross_a_loss_scale(move):
    old, allowed = (chain(*[trace(0.9), gradtx.static_loss_scale(8)][::order]) for order in (1, -1))
    state = allowed.init(PARAMS)  # The other order no longer starts a run.
    state["static_loss_scale"]["update_norm"] = state["static_loss_scale"].pop("checked_norm")
    with pytest.raises(ValueError, match="holds scaled gradients"):
        move(old, state, trace(0.9))


def test_master_weights_of_other_bits_are_refused(move):
    params = {"a": jnp.ones(2, jnp.bfloat16)}
    for bits in (32, 24), (24, 32):
        old, new = (chain(gradtx.master_weights(n), sgd(0.1)) for n in bits)
        with pytest.raises(ValueError, match="dtype of 'master_weights/"):
            move(old, old.init(params), new, params)


WINDOWS = [
    (chain(accumulate(2), sgd(0.1)), 1),
    (chain(accumulate(2), gradtx.dynamic_loss_scale(), sgd(0.1)), 2**16),
    (chain(accumulate(2), gradtx.static_loss_scale(8), sgd(0.1)), 8),
]


@pytest.mark.mostly_swept("file")
def test_an_open_window_follows_the_loss_scale(move):
    outside = chain(gradtx.dynamic_loss_scale(), accumulate(2), sgd(0.1)), 2**16
    for old, old_scale in *WINDOWS, outside:
        state = after(old, full(old_scale))
        for new, new_scale in *WINDOWS, outside:
            assert_close(update(new, move(old, state, new), 5.0 * new_scale), full(-0.3))


def on_replicas(tx, n, state, g, weight):
    """One call on `n` replicas, which share out a batch of the total `weight`."""
    extra = {} if weight is None else {"weight": weight / n}

    def call(state, _):
        return tx.update(full(g), tx.init(PARAMS) if state is None else state, PARAMS, **extra)

    return jax.jit(jax.vmap(call, axis_name="i"))(state, jnp.arange(n))


@pytest.mark.mostly_swept("8.0-*")
@pytest.mark.parametrize("order", [1, -1], ids=["accumulate first", "data_parallel first"])
@pytest.mark.parametrize("weight", [24.0, 8.0, None])
@pytest.mark.filterwarnings("error")
def test_an_open_window_on_fewer_replicas(order, weight, tmp_path):
    tx = chain(*[accumulate(2), gradtx.data_parallel("i")][::order], sgd(1.0))
    _, state = on_replicas(tx, 8, None, 1.0, weight)
    gradtx.save_state(tmp_path / "state", tx, state, PARAMS)
    like = jax.tree.map(lambda x: x[:2], state)
    loaded = gradtx.load_state(tmp_path / "state", tx, PARAMS, like)
    updates, _ = on_replicas(tx, 2, loaded, 5.0, weight)
    assert_close(updates["a"], np.full((2, 2), -3))
    if weight is not None:
        with pytest.raises(ValueError, match="number of replicas .* is unknown"):
            gradtx.load_state(tmp_path / "state", tx, PARAMS)


def test_a_windows_loss_may_be_there_or_not():
    tx = chain(accumulate(2), sgd(0.1))
    arrays = export_state(tx, state := after(tx, full(1)), PARAMS)
    assert_same_bits(import_state(tx, arrays | {"accumulate/value": np.float32(1)}, PARAMS), state)
    new = chain(tx, gradtx.reduce_on_plateau())
    loaded = import_state(new, arrays, PARAMS)
    assert np.isnan(loaded["accumulate"].pop("value"))
    with pytest.raises(ValueError, match="It lacks 'accumulate/value'"):
        export_state(new, loaded, PARAMS)


def test_a_windows_loss_follows_its_weight():
    tx = chain(accumulate(2), gradtx.data_parallel("i"), gradtx.polyak_sgd(1.0))

    def call(_):
        return tx.update(full(1), tx.init(PARAMS), PARAMS, weight=3.0, value=5.0)[1]

    state = jax.jit(jax.vmap(call, axis_name="i"))(jnp.arange(4))
    like = jax.tree.map(lambda x: x[:2], state)
    window = import_state(tx, export_state(tx, state, PARAMS), PARAMS, like)["accumulate"]
    assert (window["weight"].tolist(), window["value"].tolist()) == ([6, 6], [30, 30])


def test_a_foreign_stage_gains_what_the_first_release_did_not_keep():
    tx = chain(optax.masked(chain(accumulate(2), gradtx.polyak_sgd(1.0)), True))
    arrays = export_state(tx, tx.init(PARAMS), PARAMS)
    del arrays["foreign/inner_state/accumulate/value"]
    assert np.isnan(import_state(tx, arrays, PARAMS)["foreign"].inner_state["accumulate"]["value"])


def test_fresh_moments_start_their_own_count():
    tx = gradtx.adam(0.1)
    arrays = export_state(tx, tx.init(PARAMS), PARAMS)
    arrays |= {"adam/count": np.int32(10_000), "learning_rate/count": np.int32(10_000)}
    params, other = {"c": jnp.zeros(2)}, gradtx.adamax(0.1)
    with pytest.warns(UserWarning, match="Started afresh"):
        state = import_state(other, arrays, PARAMS, partial=True)
    assert gradtx.metrics(state)["step"] == 10_000
    assert_close(update(other, state), full(-0.1))

    # A new leaf in a stage of its own.
    new = chain(masked(tx, gradtx.select("c")), masked(tx, A | B))
    with pytest.warns(
        UserWarning, match="Started afresh: 'adam/count', 'adam/mu/c', 'adam/nu/c'.$"
    ):
        state = import_state(new, arrays, PARAMS | params, partial=True)
    assert (state["adam"]["count"], state["adam_2"]["count"]) == (0, 10_000)


@pytest.mark.parametrize(
    "build",
    [
        lambda axes: chain(gradtx.scale_by_adam(), gradtx.hyperball(0.1, matrices=axes)),
        lambda axes: gradtx.soap(0.1, matrices=axes),
    ],
    ids=["hyperball", "soap"],
)
def test_other_matrices_of_the_same_shapes_are_refused(build, tmp_path):
    params, old, new = {"w": jnp.ones((4, 4, 4))}, gradtx.matrix(1, 2), gradtx.matrix(0, 2)
    state = build(old).init(params)
    gradtx.save_state(tmp_path / "state", build(old), state, params)
    arrays = gradtx.export_state(build(old), state, params)
    for carry in (
        lambda tx: gradtx.load_state(tmp_path / "state", tx, params),
        lambda tx: gradtx.import_state(tx, arrays, params),
        lambda tx: gradtx.migrate_state(build(old), state, params, tx, params, report=None),
    ):
        carry(build(gradtx.matrix(-2, -1)))  # The same, in other words.
        with pytest.raises(ValueError, match="'w' was saved as `matrix.*and is now `matrix"):
            carry(build(new))
