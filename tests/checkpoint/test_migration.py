import re
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
import gradtx.optax
from gradtx import adam, chain, export_state, master_params, master_weights, select
from tests import cases
from tests.helpers import assert_close, assert_same_bits, gradients, random_tree, train

SHAPES = {"embed": (6, 32), "head": {"b": (8,), "c": (8,)}}
PARAMS, ADAM = random_tree(shapes=SHAPES), adam(0.01)
FROZEN = chain(gradtx.freeze(select("embed")), ADAM)


def migrate(*args, **kwargs):
    reports = []
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        state = gradtx.migrate_state(*args, **kwargs, report=reports.append)
    return state, reports[0], " ".join(str(x.message) for x in seen)


def run(tx, params=PARAMS, steps=3, state=None):
    return train(tx, params, gradients(steps, SHAPES, params["embed"].dtype), state, use_step=True)


@pytest.fixture(scope="module")
def trained():
    return run(ADAM)


@pytest.mark.device
def test_a_renamed_and_grown_model_goes_on_as_optax_would():
    def edit(tree, fill):
        embed = jnp.pad(tree["embed"], [(0, 3), (0, 0)], constant_values=fill)
        return {"embed": embed, "out": tree["head"]}

    tx, theirs, grads = gradtx.adagrad(0.1, 0.25), optax.adagrad(0.1, 0.25), gradients(3, SHAPES)
    (params, state), (_, (rss, rest)) = (train(x, PARAMS, grads) for x in (tx, theirs))
    new = edit(params, 1.0)
    state, report, said = migrate(tx, state, params, tx, new, {"head": "out"})
    assert report.padded == {"adagrad/sum_of_squares/embed": "(6, 32) to (9, 32)"} and not said
    assert report.moved["adagrad/sum_of_squares/out/b"] == "adagrad/sum_of_squares/head/b"
    assert not (report.started or report.dropped or report.converted)
    grads, by_hand = gradients(2, jax.tree.map(jnp.shape, new)), type(rss)(edit(rss[0], 0.25))
    assert_close(train(tx, new, grads, state)[0], train(theirs, new, grads, (by_hand, rest))[0])


def test_the_old_state_is_untouched_and_shares_nothing(trained, capsys):
    params, state = trained
    old = jax.tree.map(jnp.copy, state)
    new = gradtx.migrate_state(ADAM, old, params, ADAM, params)
    assert (
        capsys.readouterr().out
        == "migrate_state kept 9 entries.\n  rate: 0.01 before, 0.01 after\n"
    )
    pointers = [x.unsafe_buffer_pointer() for x in jax.tree.leaves((old, new))]
    assert len(set(pointers)) == len(pointers)
    assert_same_bits((old, new), (state, state))


@pytest.mark.device
@pytest.mark.parametrize(
    "wrappers",
    [
        "int8 packed",
        *(pytest.param(x, marks=pytest.mark.sweep) for x in ("bfloat16", "packed offload")),
    ],
)
def test_formats_come_and_go_as_in_a_load(trained, wrappers):
    stages = {"packed": gradtx.packed(), "offload": gradtx.offload_state()}
    tx = chain(*(stages.get(x) or gradtx.compress_state(x) for x in wrappers.split()), ADAM)
    (params, state), tol = trained, {"i": 2**-4 + 2**-8, "b": 2**-8, "p": 0}[wrappers[0]]
    saved = export_state(ADAM, state, params)
    there, report, _ = migrate(ADAM, state, params, tx, params)
    assert bool(report.converted) == bool(tol)
    assert_same_bits(there, gradtx.import_state(tx, saved, params))
    kinds = [jax.tree.map(lambda x: x.sharding.memory_kind, s) for s in (there, tx.init(params))]
    assert kinds[0] == kinds[1]
    back = migrate(tx, there, params, ADAM, params)[0]
    assert_same_bits(back, gradtx.import_state(ADAM, export_state(tx, there, params), params))
    for name, x in export_state(ADAM, back, params).items():
        assert x.dtype == saved[name].dtype
        np.testing.assert_allclose(x, saved[name], rtol=tol, atol=1e-5 * bool(tol))


@pytest.mark.parametrize("load", [False, True])
def test_counts_for_each_leaf_come_and_go(load):
    def move(old, state, new, **options):
        if not load:
            return migrate(old, state, PARAMS, new, PARAMS)[::2]
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            state = gradtx.import_state(new, export_state(old, state, PARAMS), PARAMS, **options)
        return state, " ".join(str(x.message) for x in seen)

    rule, grads = gradtx.nadam(0.01, momentum_decay=0.004), gradients(2, SHAPES)
    old, new = chain(gradtx.freeze(select("embed")), rule), chain(gradtx.count_per_leaf(), rule)
    params, state = run(old)
    moved, said = move(old, state, new, partial=True)
    assert "bias correction" not in said
    after, moved = train(new, params, grads, moved)
    # The kept leaves go on as before, and the new one as in a run of its own.
    assert_close(after["head"], train(old, params, grads, state)[0]["head"], 1e-6)
    assert_close(after["embed"], train(rule, params["embed"], grads["embed"])[0], 1e-6)
    with pytest.raises(ValueError, match="'embed' have taken 2 steps.*is 5.*count_per_leaf"):
        move(new, moved, rule)
    shared = run(rule, steps=5)[1]
    own, said = move(rule, shared, new)
    assert own["adam"]["leaf_count"]["embed"] == 5 and not said
    assert not move(new, own, rule)[1]


def test_counts_for_each_leaf_from_pytorch_and_between_groups():
    def entry(step):
        return {"step": step, "exp_avg": np.ones(8), "exp_avg_sq": np.ones(8)}

    group = {"params": [0, 1, 2], "param_names": ["head.b", "head.c", "embed"], "amsgrad": False}
    tx, theirs = chain(gradtx.count_per_leaf(), ADAM), {0: entry(9), 1: entry(4)}
    state = gradtx.from_torch(tx, {"state": theirs, "param_groups": [group]}, PARAMS)
    assert state["adam"]["leaf_count"] == {"embed": 0, "head": {"b": 9, "c": 4}}
    new = chain(gradtx.count_per_leaf(), groups())
    state, _, said = migrate(tx, state, PARAMS, new, PARAMS)
    assert state["partition"]["b"]["adam"]["leaf_count"]["head"] == {"b": 9, "c": 4} and not said


def test_a_newly_frozen_leaf_is_dropped(trained):
    state, report, said = migrate(ADAM, trained[1], PARAMS, FROZEN, PARAMS)
    assert report.dropped == ["adam/mu/embed", "adam/nu/embed"] and not said
    assert_same_bits(state["adam"]["nu"]["head"], trained[1]["adam"]["nu"]["head"])


def groups(embed="a", b="b", c="b", other=ADAM):
    return gradtx.partition({"a": ADAM, "b": other}, {"embed": embed, "head": {"b": b, "c": c}})


def test_slots_follow_their_leaves_between_groups(trained):
    (params, state), old = trained, ADAM
    expected = run(ADAM, params, state=state)[0]
    masks = chain(gradtx.masked(ADAM, select("*/b")), gradtx.masked(ADAM, ~select("*/b")))
    for tx in groups(), groups(c="a"), groups("b", "a", "a"), masks, ADAM:
        state, report, said = migrate(old, state, params, tx, params)
        assert not said and not [x for x in report.started if "adam" in x]
        old = tx
        if tx is masks or tx is ADAM:
            assert_close(run(tx, params, state=state)[0], expected, 1e-6)


def test_a_leaf_that_moves_under_another_count_is_refused():
    state = groups().init(PARAMS)
    state["partition"]["a"]["adam"]["count"] += 7
    with pytest.raises(ValueError, match="'head/c' have taken 0 .*'partition/a/adam'.*is 7"):
        migrate(groups(), state, PARAMS, groups(c="a"), PARAMS)
    new = chain(gradtx.count_per_leaf(), groups(c="a"))
    counts = migrate(groups(), state, PARAMS, new, PARAMS)[0]["partition"]["a"]["adam"][
        "leaf_count"
    ]
    assert (counts["embed"], counts["head"]["c"]) == (7, 0)


SMALL = PARAMS | {"embed": PARAMS["embed"][:4]}
OTHER = {"embed": PARAMS["embed"], "out": PARAMS["head"]}


@pytest.mark.parametrize(
    ("tx", "params", "rename", "message"),
    [
        (ADAM, OTHER, None, "`new_params` lacks 'head/b', 'head/c'"),
        (ADAM, OTHER, {"hed": "out"}, "key 'hed'.*nearest are 'head'"),
        (ADAM, OTHER, {"head": "ou"}, "turns 'head/b' into 'ou/b'"),
        (ADAM, PARAMS, {"head/b": "head/c"}, "all become 'head/c'"),
        (ADAM, SMALL, None, r"expected \(4, 32\), but found \(6, 32\), and it can only grow"),
        (gradtx.lion(0.1), PARAMS, None, "unexpected: 'adam/mu/embed'"),
        (chain(gradtx.scale_by_adam(), ADAM, ADAM), PARAMS, {"x": 1}, "a dict of paths"),
        (
            groups(other=chain(gradtx.scale_by_learning_rate(0.01), gradtx.scale_by_adam())),
            PARAMS,
            None,
            "units of 'partition/b/adam'",
        ),
    ],
)
def test_what_cannot_be_mapped_is_an_error(trained, tx, params, rename, message):
    with pytest.raises((TypeError, ValueError), match=message):
        migrate(ADAM, trained[1], PARAMS, tx, params, rename)


def test_dropping_on_request(trained):
    counting = chain(gradtx.count_per_leaf(), ADAM)
    _, report, _ = migrate(ADAM, trained[1], PARAMS, counting, SMALL, {"embed": None})
    assert report.dropped == ["adam/mu/embed", "adam/nu/embed"]
    assert report.started == [*report.dropped, "adam/leaf_count/embed"]
    lion = gradtx.lion(0.1)
    state, report, _ = migrate(ADAM, trained[1], PARAMS, lion, PARAMS, partial=True)
    assert_same_bits(state["lion"], lion.init(PARAMS)["lion"])
    assert state["learning_rate"]["count"] == 3 and "adam/nu/embed" in report.dropped


def test_factors_are_not_padded():
    tx, old, new = (
        gradtx.adafactor(0.1, min_dim_size_to_factor=2),
        jnp.ones((4, 8)),
        jnp.ones((8, 8)),
    )
    with pytest.raises(ValueError, match="cannot be padded"):
        migrate(tx, tx.init(old), old, tx, new)


def test_an_open_window_crosses_a_loss_scale_and_is_not_dropped():
    old, new = (chain(gradtx.accumulate(2), *x, ADAM) for x in ([], [gradtx.static_loss_scale(8)]))
    _, state = old.step(PARAMS, old.init(PARAMS), PARAMS)
    moved, report, _ = migrate(old, state, PARAMS, new, PARAMS)
    assert_same_bits(moved["accumulate"]["sum"], jax.tree.map(lambda x: 8 * x, PARAMS))
    assert report.converted["accumulate/sum/embed"] == "times 8"
    with pytest.raises(ValueError, match="unexpected: 'accumulate/sum/embed'"):
        migrate(old, state, PARAMS, ADAM, PARAMS)
    assert migrate(old, old.init(PARAMS), PARAMS, ADAM, PARAMS)[1].dropped


def test_master_weights_come_change_and_go(trained):
    wide, state = trained
    half = jax.tree.map(lambda x: x.astype(jnp.bfloat16), wide)
    full, short = chain(master_weights(), ADAM), chain(gradtx.packed(), master_weights(24), ADAM)
    on, report, said = migrate(ADAM, state, wide, full, half)
    assert_same_bits(master_params(full, on, half), wide)
    assert "master_weights/bfloat16_residual/embed" in report.converted and not said
    fewer, _, said = migrate(full, on, half, short, half)
    for name in "b", "c":
        got = master_params(short, fewer, half)["head"][name]
        np.testing.assert_allclose(got, wide["head"][name], rtol=2**-15)
    assert not said
    off, report, said = migrate(full, on, half, ADAM, wide)
    assert_same_bits(off, state)
    assert "master_weights/bfloat16_residual/embed" in report.dropped and not said
    assert not report.rounded
    assert migrate(full, on, half, ADAM, half)[1].rounded == ["embed", "head/b", "head/c"]
    edited = half | {"embed": half["embed"] + 1}
    on, report, _ = migrate(ADAM, state, wide, full, edited)
    assert report.rounded == ["embed"]
    assert not on["master_weights"]["bfloat16_residual"]["embed"].any()


def test_copies_of_the_weights_are_padded_with_the_new_weights():
    tx = chain(master_weights(), gradtx.sgd(0.1), gradtx.average_params(0.5))
    w = jnp.ones(2, jnp.bfloat16)
    w, state = tx.step(w, tx.init(w), w)
    grown = jnp.append(w, jnp.bfloat16(5))
    state = migrate(tx, state, w, tx, grown)[0]
    assert_close(master_params(tx, state, grown), np.array([0.9, 0.9, 5]), 1e-6)
    average = gradtx.averaged_params(tx, state, grown, dtype=jnp.float32)
    assert_close(average, np.array([0.9, 0.9, 5]), 1e-6)
    assert gradtx.averaged_params(tx, state, grown).dtype == jnp.bfloat16


@pytest.mark.mostly_swept("gradtx.optax")
@pytest.mark.parametrize("library", [optax, gradtx.optax])
def test_optax_chains_follow_a_new_name_and_grow(library):
    tx = library.chain(library.clip_by_global_norm(1.0), library.adam(0.01))
    params = PARAMS | {"n": jnp.int32(1)} if library is gradtx.optax else PARAMS
    _, state = tx.update(params, tx.init(params), params)
    new = {k: x for k, x in params.items() if k != "embed"} | {"table": jnp.ones((7, 32))}
    moved, _, said = migrate(tx, state, params, tx, new, {"embed": "table"})
    assert jax.tree.structure(moved) == jax.tree.structure(tx.init(new)) and not said
    was, now = state[1][0], moved[1][0]
    assert_same_bits(now.nu["table"], jnp.pad(was.nu["embed"], [(0, 1), (0, 0)]))
    assert now.count == 1
    tx.update(new, moved, new)


@pytest.mark.sweep
def test_between_gradtx_optax_and_gradtx(trained):
    (params, state), theirs = trained, gradtx.optax.adam(0.01)
    there = migrate(ADAM, state, params, theirs, params)[0]
    grads = gradients(2, SHAPES)
    assert_close(
        train(optax.adam(0.01), params, grads, there)[0], train(ADAM, params, grads, state)[0]
    )
    assert_same_bits(
        migrate(ADAM, state, params, theirs, params, like=theirs.init(params))[0], there
    )
    assert_same_bits(migrate(theirs, there, params, ADAM, params)[0]["adam"], state["adam"])


class Notes(gradtx.Rule):
    length: int = 1

    def slots(self):
        return {"last": gradtx.Slot(shape=lambda shape: (self.length,))}

    def apply(self, g, slots, scalars, leaf):
        return g

    def is_disposable(self, scalars):
        return True

    passes_gradient = True


def test_reports_come_and_go(trained):
    state, old = trained[1], ADAM
    for tx in chain(Notes(), ADAM), chain(Notes(2), ADAM), ADAM:
        loaded = gradtx.import_state(tx, export_state(old, state, PARAMS), PARAMS)
        state, old = migrate(old, state, PARAMS, tx, PARAMS)[0], tx
        assert_same_bits(state, loaded)
        assert_same_bits(state["adam"], trained[1]["adam"])


def test_it_is_refused_under_jit(trained):
    with pytest.raises(ValueError, match=re.escape("outside `jit`")):
        jax.jit(lambda x: gradtx.migrate_state(ADAM, x, PARAMS, ADAM, PARAMS))(trained[1])


@pytest.mark.sweep
@pytest.mark.parametrize("name", cases.CASES)
def test_every_stage_follows_a_renamed_leaf(name):
    tx, params = cases.CASES[name], random_tree(shapes=cases.SHAPES)
    params["dense"]["w"] = params["dense"]["w"].astype(jnp.bfloat16)
    params, state = jax.jit(tx.step)(params, tx.init(params), params, **cases.EXTRA)
    new = {key.replace("shift", "shifted"): x for key, x in params.items()}
    moved, report, said = migrate(tx, state, params, tx, new, {"shift": "shifted"})
    assert not (said or report.started or report.dropped or report.converted)
    assert_same_bits(jax.tree.leaves(moved), jax.tree.leaves(state))


@pytest.mark.sweep
@pytest.mark.parametrize("framework", ["linen", "nnx", "equinox"])
def test_frameworks_keep_their_containers(framework):
    def model(rows):
        if framework == "linen":
            return {"w": nn.Partitioned(jnp.ones((rows, 8)), (None, None))}
        if framework == "nnx":
            from flax import nnx

            return nnx.state(nnx.Linear(rows, 8, rngs=nnx.Rngs(0)), nnx.Param)
        import equinox as eqx

        return eqx.filter(eqx.nn.MLP(rows, 2, 8, 1, key=jax.random.key(0)), eqx.is_array)

    old, new, tx = model(4), model(6), chain(gradtx.compress_state("int8"), ADAM)
    _, state = ADAM.step(old, ADAM.init(old), old)
    moved, report, _ = migrate(ADAM, state, jax.eval_shape(lambda: old), tx, new)
    assert len(report.padded) == 2
    assert jax.tree.structure(moved) == jax.tree.structure(tx.init(new))
    assert gradtx.metrics(tx.step(new, moved, new)[1])["step"] == 2


@pytest.mark.sweep
@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.MultiSteps(x.adamw(0.1), 2),
        lambda x: x.inject_hyperparams(x.sgd)(0.1, momentum=0.9),
        lambda x: x.apply_if_finite(x.adafactor(0.1, min_dim_size_to_factor=2), 3),
        lambda x: x.partition({"a": x.adam(0.1), "b": x.sgd(0.1)}, {"embed": "a", "head": "b"}),
        lambda x: x.chain(x.add_noise(0.1, 0.5, 0), x.lion(x.linear_schedule(0.1, 0, 9))),
        lambda x: x.chain(optax.scale_by_adam(), x.scale(-0.1)),
    ],
)
def test_optax_states_come_through_whole(make):
    tx = make(gradtx.optax)
    params, state = train(tx, PARAMS, gradients(3, SHAPES))
    for like in None, state:
        moved = migrate(tx, state, params, tx, params, like=like)[0]
        assert jax.tree.structure(moved) == jax.tree.structure(state)
        assert {*map(id, jax.tree.leaves(moved))}.isdisjoint(map(id, jax.tree.leaves(state)))
        assert_same_bits(*(train(tx, params, gradients(2, SHAPES), x)[0] for x in (moved, state)))
