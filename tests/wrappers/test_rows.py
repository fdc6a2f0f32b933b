import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import gradtx
from gradtx import Rows, chain, lazy_rows, select
from tests.helpers import (
    abstract,
    assert_close,
    assert_same_bits,
    at,
    gradients,
    random_tree,
    train,
)
from tests.versions import enable_x64

HEIGHT, STEPS = 12, 8
# Repeats and padding. Rows 9 to 11 are never listed.
IDS = np.random.default_rng(0).choice([*range(9), HEIGHT], (STEPS, 2, 3))
NADAMW = gradtx.nadamw(0.05, weight_decay=0.1)


def problem(row_shape=(8,), dtype=jnp.float32):
    params = random_tree(0, {"table": (HEIGHT, *row_shape), "w": (3,)}, dtype)
    grads = gradients(STEPS, {"table": (2, 3, *row_shape), "w": (3,)})
    sparse = grads | {"table": Rows(IDS, grads["table"])}
    return (
        params,
        sparse,
        grads | {"table": jax.vmap(lambda r: r.to_dense(HEIGHT))(sparse["table"])},
    )


@pytest.mark.mostly_swept("row_shape1")
@pytest.mark.device
@pytest.mark.parametrize("row_shape", [(), (2, 3), (2, 16)])
def test_follows_lazy_adam_written_by_hand(row_shape):
    params, sparse, dense = problem(row_shape)
    table = np.array(params["table"], float)
    m, v = np.zeros_like(table), np.zeros_like(table)
    for t, (ids, g) in enumerate(zip(IDS, np.asarray(dense["table"]), strict=True), 1):
        i = np.unique(ids[ids < HEIGHT])
        m[i], v[i] = 0.9 * m[i] + 0.1 * g[i], 0.999 * v[i] + 0.001 * g[i] ** 2
        direction = m[i] / (1 - 0.9**t) / (np.sqrt(v[i] / (1 - 0.999**t)) + 1e-8)
        table[i] -= 0.05 * (direction + 0.1 * table[i])
    adamw = gradtx.adamw(0.05, weight_decay=0.1)
    assert_close(train(adamw, params, sparse)[0]["table"], table)
    assert_close(train(chain(lazy_rows(), adamw), params, dense)[0]["table"], table)


@pytest.mark.mostly_swept("tx0")
@pytest.mark.parametrize(
    "tx", [NADAMW, gradtx.adagrad(0.1), gradtx.sgd(0.1, 0.9), gradtx.adan(0.1), gradtx.amsgrad(0.1)]
)
def test_equals_the_dense_rule_when_every_row_is_touched(tx):
    table, grads = random_tree(0, (HEIGHT, 4)), gradients(STEPS, (HEIGHT, 4))
    rows = Rows(np.tile(np.arange(HEIGHT)[::-1], (STEPS, 1)), grads[:, ::-1])
    assert_close(train(tx, table, rows)[0], train(tx, table, grads)[0], 1e-6)


@pytest.mark.mostly_swept("front3-*-False")
@pytest.mark.parametrize("use_step", [False, True])
@pytest.mark.parametrize(
    ("front", "dtype"),
    [
        (chain(gradtx.static_loss_scale(2.0), gradtx.clip_by_global_norm(1.0)), "float32"),
        (chain(gradtx.clip_by_norm(1.0), gradtx.compress_state("int8")), "float32"),
        (chain(gradtx.clip_by_running_norm(warmup=1), gradtx.compress_state("int4")), "float32"),
        (chain(gradtx.skip_spikes(1.01, warmup_steps=1), gradtx.master_weights(24)), "bfloat16"),
        (chain(gradtx.stochastic_rounding(), gradtx.compress_state("bfloat16")), "bfloat16"),
        (gradtx.partition({0: gradtx.trace(0.5), 1: gradtx.clip(0.1)}, {"table": 0, "w": 1}), "f"),
    ],
)
def test_with_other_stages_rows_equal_lazy_rows_and_idle_ones_keep_every_bit(
    front, dtype, use_step
):
    params, sparse, dense = problem(dtype=dtype)
    tx = chain(front, NADAMW)
    new, state = train(tx, params, sparse, use_step=use_step)
    expected, _ = train(chain(lazy_rows(select("table")), tx), params, dense, use_step=use_step)
    assert_close(new, expected, 1e-5 if dtype != "bfloat16" else 2.0**-7)

    def idle(tree):
        return [x[9:] for x in jax.tree.leaves(tree) if x.shape[:1] == (HEIGHT,)]

    assert_same_bits(idle((new, state)), idle((params, tx.init(params))))


@pytest.mark.sweep
def test_a_million_rows_through_train_state():
    table = jnp.ones((1_000_000, 2))
    state = TrainState.create(apply_fn=None, params={"t": table}, tx=gradtx.sgd(1.0, 0.9))
    new = state.apply_gradients(grads={"t": Rows([3, 3, 7], jnp.ones((3, 2)))}).params["t"]
    assert np.flatnonzero((new != table).any(1)).tolist() == [3, 7]
    assert (new[3, 0], new[7, 0]) == (-1, 0)


def test_a_listed_row_coasts_and_the_count_ticks_without_any():
    tx, table = gradtx.sgd(1.0, 0.5), jnp.zeros(3)
    table, state = tx.step(Rows([0, 1], [1.0, 1.0]), tx.init(table), table)
    table, state = tx.step(Rows([], jnp.zeros(0)), state, table)
    table, state = tx.step(Rows([0], [0.0]), state, table)
    assert (table.tolist(), gradtx.metrics(state)["step"]) == ([-1.5, -1, 0], 3)


@pytest.mark.device
@pytest.mark.parametrize("with_params", [True, False])
def test_indices_out_of_range_are_dropped_under_jit_and_errors_outside(with_params):
    tx, table = chain(gradtx.clip_by_global_norm(9.0), gradtx.sgd(1.0, 0.5)), jnp.zeros(4)
    rows = Rows(jnp.array([-1, 1, 4, 99]), jnp.array([jnp.nan, 2, jnp.nan, 5]))
    arguments = rows, tx.init(table), table if with_params else None
    updates, state = jax.jit(tx.update)(*arguments)
    assert gradtx.apply_updates(table, updates).tolist() == [0, -2, 0, 0]
    assert gradtx.metrics(state)["grad_norm"] == 2
    assert jax.jit(lambda r: table + r)(rows)[3] == 0
    with pytest.raises(ValueError, match="-1, 99 are out of range.*pad, use the index 4"):
        tx.update(*arguments)


@pytest.mark.parametrize(
    "front", [gradtx.clip_by_global_norm(1.0), gradtx.clip_by_norm(1.0), gradtx.skip_nonfinite()]
)
def test_a_norm_needs_the_height_to_leave_padding_out(front):
    tx, table = chain(front, gradtx.sgd(1.0)), jnp.zeros(4)
    with pytest.raises(ValueError, match="padding.*Pass `params`"):
        tx.update(Rows([1, 4], [1.0, 100.0]), tx.init(table))


def over_replicas(reduce):
    return lambda a, b: jax.pmap(lambda rows: reduce(rows, "i"), "i")(a)


ARITHMETIC = {
    "add": lambda a, b: jax.tree.map(jnp.add, a, b),
    "add under jit": jax.jit(lambda a, b: jax.tree.map(jnp.add, a, b)),
    "double": lambda a, b: jax.tree.map(lambda x: 2 * x, a),
    "halve": lambda a, b: jax.tree.map(lambda x: x / 2, a),
    "negate": lambda a, b: jax.tree.map(jnp.negative, a),
    "clip": lambda a, b: jax.tree.map(lambda x: jnp.clip(x, -1, 1), a),
    "sum": lambda a, b: jax.tree.map(lambda x: jnp.sum(x, 0), a),
    "cast": lambda a, b: jax.tree.map(lambda x: jnp.asarray(x, jnp.bfloat16), a),
    "psum": over_replicas(jax.lax.psum),
    "pmean": over_replicas(jax.lax.pmean),
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_on_the_tree_is_refused(name):
    a, b = Rows([[1], [2]], np.ones((2, 1))), Rows([[2], [0]], np.ones((2, 1)))
    with pytest.raises((TypeError, ValueError), match="Rows.indices: compute with .values"):
        ARITHMETIC[name](a, b)


MOVES = {
    "jit": jax.jit(lambda rows: rows),
    "scan": lambda rows: jax.lax.scan(lambda _, x: (x, x), at(rows, 0), rows)[1],
    "vmap": jax.vmap(lambda rows: rows),
    "pmap": jax.pmap(lambda rows: rows),
    "pickle": lambda rows: pickle.loads(pickle.dumps(jax.device_put(rows))),
    "replace": lambda rows: dataclasses.replace(jax.device_put(rows), values=rows.values),
    "compiled": lambda rows: (
        jax.jit(lambda rows: rows).lower(Rows(abstract((2,), "int32"), abstract((2,)))).compile()
    )(rows),
}


@pytest.mark.parametrize("name", MOVES)
def test_rows_can_be_moved(name):
    rows = MOVES[name](Rows(np.array([3, -1], np.int8), np.array([1, 2], np.float32)))
    assert (rows.indices.tolist(), rows.values.tolist()) == ([3, -1], [1, 2])


def test_abstract_rows_have_integer_indices():
    rows = jax.eval_shape(lambda: Rows([1, 2], np.ones(2)))
    assert (rows.indices.shape, rows.indices.dtype) == ((2,), jnp.int32)


def test_a_wide_index_does_not_wrap_into_the_table():
    with enable_x64():
        rows = Rows([2**32 + 1, 2], np.ones(2))
        assert jax.jit(lambda rows: rows.to_dense(3))(rows).tolist() == [0, 0, 1]


def test_concatenating_the_leaves_adds():
    both = jax.tree.map(lambda *x: jnp.concatenate(x), Rows([1], [1.0]), Rows([2], [3.0]))
    assert both.to_dense(4).tolist() == [0, 1, 3, 0]


def test_malformed_rows():
    with pytest.raises(TypeError, match="integers.*bool"):
        Rows(jnp.array([True, False]), jnp.ones(2))
    with pytest.raises(ValueError, match=r"\(2,\).*\(3, 4\)"):
        Rows(jnp.arange(2), jnp.ones((3, 4)))
    with pytest.raises(ValueError, match=r"'t'.*\(4,\).*\(5, 3\)"):
        gradtx.identity().update({"t": Rows([0], jnp.ones((1, 4)))}, {}, {"t": jnp.ones((5, 3))})


@pytest.mark.parametrize(
    ("tx", "name"),
    [
        (chain(optax.adam(0.1)), "foreign"),
        (gradtx.constrain(jnp.tanh), "constrain"),
        (gradtx.average_params(0.9), "average_params"),
        (chain(gradtx.accumulate(2), gradtx.sgd(0.1)), "accumulate"),
        (chain(lazy_rows(decay="all"), gradtx.sgd(0.1)), "lazy_rows"),
    ],
)
def test_nothing_is_densified_silently(tx, name):
    params, sparse, _ = problem()
    with pytest.raises(ValueError, match=f"{name}.*'table'.*partition.*to_dense"):
        tx.update(at(sparse, 0), tx.init(params), params)


def test_replicas_exchange_rows():
    params, sparse, _ = problem()
    tx = chain(gradtx.clip_by_global_norm(1.0), NADAMW)
    parallel = chain(gradtx.skip_nonfinite(), gradtx.data_parallel("i"), tx)
    axes = {"table": 1, "w": None}
    run = jax.pmap(lambda g: train(parallel, params, g)[0], "i", in_axes=(axes,))
    halved = sparse | {"table": Rows(IDS, sparse["table"].values / 2)}
    assert_close(at(jax.device_get(run(sparse)), 1), train(tx, params, halved)[0])


def test_replicas_exchange_rows_under_shard_map():
    tx, table = chain(gradtx.data_parallel("i"), gradtx.sgd(1.0)), jnp.zeros(4)
    step = jax.shard_map(
        lambda rows: tx.step(rows, tx.init(table), table)[0],
        mesh=jax.sharding.Mesh(jax.devices()[:2], ("i",)),
        in_specs=jax.P("i"),
        out_specs=jax.P(),
    )
    assert jax.jit(step)(Rows([1, 2], [2.0, 4.0])).tolist() == [0, -1, -2, 0]


@pytest.mark.mostly_swept("front1")
@pytest.mark.parametrize("front", [gradtx.identity(), gradtx.packed()])
def test_listed_rows_replace_the_nonzero_ones(front):
    tx = chain(
        front, lazy_rows(), gradtx.clip_by_global_norm(9.0), gradtx.sgd(1.0, weight_decay=0.5)
    )
    params, g = {"a": jnp.ones(3), "b": jnp.ones(3)}, jnp.array([0.0, 0.0, 4.0])
    new, state = tx.step({"a": g, "b": g}, tx.init(params), params, rows={"b": [0, 3]})
    assert (new["a"].tolist(), new["b"].tolist()) == ([1, 1, -3.5], [0.5, 1, 1])
    assert gradtx.metrics(state)["grad_norm"] == 4
    with pytest.raises(ValueError, match="'c'.*no lazy leaf"):
        tx.step(params, state, params, rows={"c": [0]})


def test_decay_of_all_rows_leaves_their_slots_alone():
    tx = chain(lazy_rows(decay="all"), gradtx.sgd(1.0, 0.5, weight_decay=0.5))
    grads = {"v": jnp.array([[1.0, 1.0], [0.0, 2.0]]), "s": jnp.array([1.0, 0.0])}
    params, state = train(tx, {"v": jnp.full(2, 8.0), "s": jnp.array(8.0)}, grads)
    assert (params["v"].tolist(), params["s"]) == ([1.5, -1], 1.5)
    assert state["trace"]["trace"]["v"].tolist() == [1, 2.5]
    with pytest.raises(ValueError, match="adam.*lazy_rows.*decoupled"):
        chain(lazy_rows(decay="all"), gradtx.adamw(0.1, decay_mode="l2")).init(params)
