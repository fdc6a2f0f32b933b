"""`export_state` and `import_state` on one device: names, edits to the chain, and errors."""

import collections

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import gradtx
from gradtx import chain, export_state, import_state
from tests.helpers import assert_same_bits, gradients, random_tree, train, types
from tests.versions import needs_jax

ADAM = gradtx.adam(1e-2)
PARAMS = random_tree()


def trained(tx, params=PARAMS, steps=3):
    grads = jax.tree.map(lambda x: jnp.stack([x + 1] * steps), params)
    return train(tx, params, grads)[1]


@pytest.fixture(scope="module")
def saved():
    return export_state(ADAM, trained(ADAM), PARAMS)


def slot_names(params, tx=None):
    tx = tx or gradtx.trace(0.9)
    names = export_state(tx, tx.init(params), params)
    return [
        name.removeprefix("trace/trace/")
        for name in names
        if name not in ("trace/count", "#stages")
    ]


def test_names_and_values():
    state = trained(ADAM)
    arrays = export_state(ADAM, state, PARAMS)
    slots = {f"adam/{slot}/{p}" for slot in ("mu", "nu") for p in ("dense/w", "dense/b", "gain")}
    assert set(arrays) == slots | {
        "#stages",
        "adam/count",
        "learning_rate/count",
        "learning_rate/learning_rate",
    }
    assert all(type(x) is np.ndarray for x in arrays.values())
    assert_same_bits(arrays["adam/nu/dense/w"], state["adam"]["nu"]["dense"]["w"])


@needs_jax(0, 8, because="cannot flatten a dict that has the key `None`")
def test_any_key_has_its_own_name():
    keys = ["a/b", "a%2Fb", "", ".", 0, "0", "'0'", -1, "-1", (0,), "#(0,)", 1.5, None, True]
    keys += ["w@0", "w", "x:y", "é", "\n", "\ud800", "__metadata__"]
    params = collections.OrderedDict((key, jnp.full(2, float(i))) for i, key in enumerate(keys))
    params["a"] = {"b": jnp.ones(2)}
    assert slot_names(params) == [
        *["a%2Fb", "a%252Fb", "''", "'.'", "0", "'0'", "%270%27", "-1", "'-1'", "#(0,)", "%23(0,)"],
        *["#1.5", "#None", "#True", "w%400", "w", "x%3Ay", "é", "%0A", "%ED%A0%80", "__metadata__"],
        "a/b",
    ]
    tx = gradtx.average_params(0.9)
    state = tx.init(params)
    assert_same_bits(import_state(tx, export_state(tx, state, params), params), state)
    assert slot_names(jnp.ones(2)) == ["."]


def test_names_are_the_same_in_every_framework():
    class Block(eqx.Module):
        bias: jax.Array
        kernel: jax.Array
        act: object = jax.nn.relu

    plain = {"bias": jnp.ones(3), "kernel": jnp.ones((2, 3))}
    linen = {k: nn.Partitioned(x, (None,) * x.ndim) for k, x in plain.items()}
    model = nnx.List([nnx.Linear(2, 3, rngs=nnx.Rngs(0))])
    tx = gradtx.trace(0.9)
    arrays = export_state(tx, trained(tx, [plain]), [plain])
    for params in [linen], [Block(**plain)], nnx.state(model, nnx.Param):
        assert slot_names(params) == ["0/bias", "0/kernel"]
        state = import_state(tx, arrays, params)
        assert jax.tree.structure(state) == jax.tree.structure(tx.init(params))
        assert_same_bits(export_state(tx, state, params), arrays)


def test_nnx_optimizer_resumes():
    tx = chain(gradtx.compress_state("int8"), ADAM)

    def start():
        model = nnx.Linear(2, 8, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: jnp.sum(m(jnp.ones(2)) ** 2))(model))

    (model, optimizer), (twin, resumed) = start(), start()
    step(model, optimizer)
    params = nnx.state(model, nnx.Param)
    arrays = export_state(tx, optimizer.opt_state, params)
    nnx.update(twin, params)
    nnx.update(resumed.opt_state, import_state(tx, arrays, params, nnx.state(resumed.opt_state)))
    step(model, optimizer), step(twin, resumed)
    assert_same_bits(twin.kernel[...], model.kernel[...])


@pytest.mark.sweep
def test_packing_changes_no_entry():
    params = random_tree(shapes={"a": (3, 8), "b": (3, 8), "c": (), "d": ()})
    loose = chain(gradtx.compress_state("int8"), ADAM)
    packed = chain(gradtx.packed(), loose)
    state = trained(packed, params)
    arrays = export_state(packed, state, params)
    assert arrays["adam/mu/b"].dtype == jnp.bfloat16 and arrays["adam/mu/b"].shape == (3, 8)
    unpacked = import_state(loose, arrays, params)
    assert_same_bits(unpacked["adam"]["mu"]["b"][0], state["adam"]["mu"]["a"][0][1])
    assert_same_bits(import_state(packed, export_state(loose, unpacked, params), params), state)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "edited",
    [
        gradtx.adam(0.5, b1=0.5),
        gradtx.adamw(gradtx.linear_schedule(1.0, 0.0, 10)),
        chain(gradtx.clip_by_global_norm(1.0), gradtx.clip(1.0), ADAM),
        chain(gradtx.dynamic_loss_scale(), gradtx.skip_spikes(), ADAM),
        chain(optax.clip(1.0), gradtx.apply_if_finite(ADAM, 3)),
        gradtx.inject_hyperparams(gradtx.adam)(1e-3),
    ],
)
def test_stages_without_slots_come_and_go(saved, edited):
    state = import_state(edited, saved, PARAMS)
    assert types(state) == types(edited.init(PARAMS))
    arrays = export_state(edited, state, PARAMS)
    assert {int(x) for name, x in arrays.items() if name.endswith("/count")} == {3}
    assert_same_bits(export_state(ADAM, import_state(ADAM, arrays, PARAMS), PARAMS), saved)


def test_a_new_stage_in_a_group_starts_at_that_groups_step():
    def grouped(first):
        groups = {"a/b": first, "rest": chain(gradtx.accumulate(3), ADAM)}
        return gradtx.partition(groups, {"a/b": gradtx.select("gain")}, default="rest")

    old, new = grouped(ADAM), grouped(chain(gradtx.clip(1.0), ADAM))
    arrays = export_state(old, trained(old), PARAMS)
    assert arrays["partition/rest/adam/count"] == 1 and "partition/a%2Fb/adam/mu/gain" in arrays
    assert import_state(new, arrays, PARAMS)["partition"]["a/b"]["clip"]["count"] == 3


@pytest.mark.parametrize("params", [PARAMS, jnp.array(1.0)], ids=["tree", "scalar"])
@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: gradtx.named_chain(("adam_", tx))])
@pytest.mark.parametrize(
    "other", [gradtx.adamax(0.1), gradtx.amsgrad(0.1), gradtx.sgd(0.1)], ids=repr
)
def test_another_algorithm_is_refused(params, wrap, other):
    arrays = export_state(wrap(ADAM), wrap(ADAM).init(params), params)
    with pytest.raises(ValueError, match=r"algorithm: expected .* found those of '(adam_:)?adam'"):
        import_state(wrap(other), arrays, params)


def test_a_rule_with_adams_slots_and_name_is_refused(saved):
    class Lookalike(gradtx.Rule):
        def slots(self):
            return {"mu": gradtx.Slot(), "nu": gradtx.Slot()}

    with pytest.raises(ValueError, match="expected the slots of 'adam:lookalike'"):
        import_state(gradtx.named_chain(("adam", Lookalike())), saved, PARAMS)


def test_one_error_lists_every_problem(saved):
    params = random_tree(shapes={"dense": {"w": (36, 5), "b": (36,)}, "new": (2,)})
    saved = saved | {"adam/count": np.float32(3)}
    with pytest.raises(ValueError) as error:
        import_state(chain(gradtx.adam(0.1, mu_dtype="bfloat16"), gradtx.ema(0.9)), saved, params)
    for part in (
        "algorithm: expected the slots of 'ema'",
        "missing: 'adam/mu/new', 'adam/nu/new', 'ema/count'",
        "unexpected: 'adam/mu/gain', 'adam/nu/gain'",
        "shape of 'adam/nu/dense/w': expected (36, 5), but found (5, 36)",
        "dtype of 'adam/count': expected int32, but found float32",
    ):
        assert part in str(error.value)


def test_partial_starts_afresh_and_warns(saved):
    params = {"dense": PARAMS["dense"], "new": jnp.full(2, 7.0)}
    tx = chain(gradtx.count_per_leaf(), ADAM, optax.scale_by_rss(0.25), gradtx.average_params(0.9))
    with pytest.warns(UserWarning, match="afresh: 'adam/mu/new'.*Dropped: 'adam/mu/gain'"):
        state = import_state(tx, saved, params, partial=True)
    assert state["adam"]["leaf_count"]["new"] == 0 < state["adam"]["leaf_count"]["dense"]["w"]
    fresh = tx.init(params)
    for stage in "average_params", "foreign":
        assert_same_bits(state[stage], fresh[stage])
    assert_same_bits(state["adam"]["nu"]["new"], fresh["adam"]["nu"]["new"])
    assert_same_bits(state["adam"]["nu"]["dense"]["w"], saved["adam/nu/dense/w"])
    with pytest.raises(ValueError, match="shape of 'adam/mu/gain'"):
        import_state(ADAM, saved, PARAMS | {"gain": jnp.ones(2)}, partial=True)


@pytest.mark.parametrize("alone", [True, False])
def test_foreign_state_with_keys_and_python_numbers(alone):
    def init(params):
        return {"key": jax.random.key(3, impl="rbg"), "n": 0, "adam": optax.adam(1).init(params)}

    tx = gradtx.GradientTransformation(init, lambda g, state, params=None: (g, state))
    tx = tx if alone else chain(tx)
    arrays = export_state(tx, tx.init(PARAMS), PARAMS)
    assert "foreign/adam/0/mu/dense/w" in arrays
    state, fresh = import_state(tx, arrays, PARAMS), tx.init(PARAMS)
    assert types(state) == types(jax.jit(lambda x: x)(fresh))
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: jnp.all(a == b), state, fresh)))


def test_a_foreign_clip_renames_no_foreign_state():
    old, new = chain(optax.adam(0.1)), chain(optax.clip(1.0), optax.adam(0.1))
    state = trained(old)
    moved = import_state(new, export_state(old, state, PARAMS), PARAMS)
    assert_same_bits(moved["foreign_2"], state["foreign"])


def test_the_result_shares_no_memory(saved):
    arrays = {name: x.copy() for name, x in saved.items()}
    state = import_state(ADAM, arrays, jax.eval_shape(lambda: PARAMS))
    for x in arrays.values():
        x[...] = 0
    assert_same_bits(export_state(ADAM, state, PARAMS), saved)


def test_an_export_outlives_donation():
    state = trained(ADAM)
    arrays = export_state(ADAM, state, PARAMS)
    copies = jax.tree.map(np.copy, arrays)
    grads = jax.tree.map(lambda x: x[0], gradients(1))
    jax.block_until_ready(jax.jit(ADAM.update, donate_argnums=1)(grads, state))
    assert_same_bits(arrays, copies)


def test_bad_arguments(saved):
    state = ADAM.init(PARAMS)
    with pytest.raises(ValueError, match="export_state: `state` is not .* lacks 'adam/count'"):
        export_state(ADAM, PARAMS, state)
    with pytest.raises(ValueError, match=r"shape \(2,\) at 'adam/mu/gain', but has \(\)"):
        export_state(ADAM, state, PARAMS | {"gain": jnp.ones(2)})
    with pytest.raises(ValueError, match="`like` is not .* should not have 'adam/count'"):
        import_state(gradtx.sgd(0.1), saved, PARAMS, like=state)
    with pytest.raises(TypeError, match="entry 'adam' must be an array"):
        import_state(ADAM, state, PARAMS)
    with pytest.raises(TypeError, match="`partial` must be True or False"):
        import_state(ADAM, saved, PARAMS, partial="no")
    with pytest.raises(ValueError, match="replicas of 'adam/count' are not numbered"):
        import_state(ADAM, saved | {"adam/count@1": 0}, PARAMS)


def test_a_whole_train_state_is_refused_with_the_fix():
    tx, params = gradtx.adam(0.1), jnp.ones(2)
    with pytest.raises(ValueError, match="Pass its `opt_state`"):
        gradtx.export_state(tx, {"params": params, "opt_state": tx.init(params)}, params)
