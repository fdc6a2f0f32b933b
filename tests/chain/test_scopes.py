"""Features whose scope or group ends before the chain does, and calls without parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import gradtx
from gradtx import Rows, accumulate, chain, data_parallel, partition, select
from tests.helpers import train

ONES = jnp.ones(2)
PAIR = {"a": ONES, "b": ONES}
SGD, DECAYING = gradtx.sgd(1.0), gradtx.sgd(1.0, weight_decay=0.5)
BY_NAME = {"a": "a", "b": "b"}


def test_nothing_may_rescale_a_finished_update():
    groups = partition({"a": chain(gradtx.master_weights(), SGD), "b": SGD}, BY_NAME)
    with pytest.raises(ValueError, match="master_weights.*scale.*before the group"):
        chain(groups, gradtx.scale(0.1))


def test_another_groups_dtypes_are_not_guessed():
    tx = partition({"a": chain(gradtx.master_weights(), SGD), "b": SGD}, BY_NAME)
    mixed = PAIR | {"a": ONES.astype("bfloat16")}
    with pytest.raises(ValueError, match="like="):
        gradtx.with_master_params(tx, tx.init(mixed), PAIR)
    assert (
        gradtx.with_master_params(tx, tx.init(mixed), PAIR, like=mixed)[0]["b"].dtype == "float32"
    )


def test_a_frozen_leaf_needs_no_group():
    tx = chain(gradtx.freeze(select("a")), partition({"b": SGD}, {"b": select("b")}))
    assert tx.step(PAIR, tx.init(PAIR), PAIR)[0]["b"][0] == 0


def test_each_group_may_have_its_own_lazy_rows():
    tx = partition({k: chain(gradtx.lazy_rows(select(k)), SGD) for k in "ab"}, BY_NAME)
    new, _ = tx.step(PAIR, tx.init(PAIR), PAIR, rows={"a": [0]})
    assert (new["a"].tolist(), new["b"].tolist()) == ([0, 1], [0, 0])


@pytest.mark.parametrize(
    "front",
    [
        gradtx.MultiSteps(gradtx.scale(1.0), 2),
        gradtx.apply_if_finite(chain(gradtx.packed(), gradtx.clip(1.0)), 2),
    ],
)
def test_a_leaf_rests_beyond_the_scope(front):
    tx = chain(front, DECAYING)
    assert tx.step(PAIR | {"a": None}, tx.init(PAIR), PAIR)[0]["a"].tolist() == [1, 1]


def on_replicas(tx, grads, weights):
    def run(g, w):
        return train(tx, jnp.ones(()), g, weight=w)[0]

    return jax.vmap(run, 1, axis_name="i")(jnp.array(grads, float), jnp.array(weights))[0]


@pytest.mark.parametrize("front", [accumulate(1), data_parallel("i")])
def test_a_step_of_no_weight_is_not_taken(front):
    assert on_replicas(chain(front, DECAYING), [[np.nan, 1]], [[0, 0]]) == 1


def test_a_weight_counts_once():
    nested = chain(accumulate(2), accumulate(2), SGD)
    assert on_replicas(nested, [[1], [1], [5], [5]], [[3], [3], [1], [1]]) == pytest.approx(1 - 2)
    scoped = chain(gradtx.MultiSteps(gradtx.scale(1.0), 2), data_parallel("i"), SGD)
    assert on_replicas(scoped, [[1, 1], [5, 5]], [[3, 1], [1, 3]]) == pytest.approx(1 - 3)


def test_metrics_of_two_clips_and_of_a_foreign_optimizer():
    clips = [(name, gradtx.clip_by_global_norm(c)) for name, c in [("outer", 2.0), ("inner", 1.0)]]
    tx = chain(gradtx.named_chain(*clips), gradtx.skip_nonfinite(), optax.sgd(1.0))
    found = gradtx.metrics(train(tx, ONES, jnp.array([[jnp.nan, 0], [3, 4]]))[1])
    assert (found["grad_norm"], found["step"]) == (5, 1)


def test_rows_without_parameters():
    rows, table = Rows([4, 4], ONES), jnp.zeros(5)
    only_matrices = gradtx.masked(SGD, lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree))
    assert (
        gradtx.apply_updates(table, only_matrices.update(rows, only_matrices.init(table))[0])[4]
        == 2
    )
    tx, params = gradtx.sgd(1.0, 0.9), {"a": {"w": jnp.zeros(3)}, "w": table}
    updates, _ = tx.update(params | {"w": rows}, tx.init(params))
    assert gradtx.apply_updates(params, updates)["w"][4] == -2


def test_a_foreign_stage_needs_parameters_for_a_none_gradient():
    tx = chain(optax.scale_by_adam())
    with pytest.raises(ValueError, match="scale_by_adam.*`params`"):
        tx.update(PAIR | {"a": None}, tx.init(PAIR))


def test_under_shard_map():
    mesh = Mesh(np.array(jax.devices()[:2]), ("i",))

    def run(tx, params, specs):
        def step(params, grads):
            return train(tx, params, grads[None])[0]

        return jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=specs[0])(
            params, jnp.eye(2)
        )

    late_mean = chain(optax.trace(0.9), data_parallel("i"), SGD)
    assert run(late_mean, jnp.zeros((1, 2)), (P(), P("i"))).tolist() == [[-0.5, -0.5]]
    with pytest.raises(ValueError, match="lazy_rows.*shard_map"):
        run(chain(gradtx.lazy_rows(), SGD), jnp.eye(2), (P(None, "i"), P(None, "i")))


def test_injected_values_outside_jit_trace_the_rule_once():
    traces = []

    class Counting(gradtx.Rule):
        rate: float

        def apply(self, g, slots, scalars, leaf):
            traces.append(None)
            return self.rate * g

    tx = gradtx.inject_hyperparams(lambda rate: Counting(float(rate)))(rate=0.5)
    for rate in (1.0, 2.0, 3.0):
        assert tx.update(ONES, gradtx.set_hyperparams(tx.init(ONES), rate=rate))[0][0] == rate
    assert len(traces) == 1


def test_a_second_average_beyond_a_scope_changes_nothing():
    tx = chain(
        gradtx.apply_if_finite(data_parallel("i"), 2), accumulate(1), data_parallel("i"), SGD
    )
    assert on_replicas(tx, [[1, 5]], [[3, 1]]) == pytest.approx(1 - 2)
