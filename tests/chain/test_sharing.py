"""Each matrix is worked on by one device, and the result is that of one device alone."""

import re

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import gradtx
from gradtx import chain
from gradtx._chain.balance import balance
from gradtx._spec.compat import mark_varying
from tests.helpers import (
    abstract,
    assert_close,
    assert_same_bits,
    at,
    compile_step,
    gradients,
    random_tree,
    train,
)

# Among four devices, the stack makes one even round, and the rest are left over.
SHAPES = {"stack": (5, 8, 12), "a": (12, 8), "b": (12, 8), "square": (8, 8), "bias": (7,)}


class Whiten(gradtx.Rule):
    """A user's rule, with a slot of its own shape, the parameter, noise and a first pass."""

    batched = True

    def slots(self):
        return {"mean": gradtx.Slot(), "rows": gradtx.Slot(1.0, shape=lambda shape: shape[:-1])}

    def stacked_axes(self, route, shape):
        return max(len(shape) - 2, 0)

    def measure(self, g, slots, scalars, leaf):
        return {"total": leaf.sum(g * g)}

    def conclude(self, scalars, totals):
        return totals

    def apply(self, g, slots, scalars, leaf):
        slots["mean"] = 0.5 * slots["mean"] + g + leaf.normal(jnp.zeros(2, jnp.uint32))
        slots["rows"] += jnp.sum(g * g, -1)
        return -(slots["mean"] + leaf.param) / slots["rows"][..., None] / scalars["total"] ** 0.25


def stacked_matrices(params):
    axes = gradtx.MuonDimensionNumbers(-2, -1)
    return jax.tree.map(lambda x: axes if x.ndim > 1 else None, params)


RULES = {
    "muon": gradtx.muon(0.1, muon_weight_dimension_numbers=stacked_matrices, weight_decay=0.1),
    # With a large `eps`, directions that no gradient has yet are not left to rounding errors.
    "soap": gradtx.soap(
        0.1, eps=0.1, precondition_frequency=2, max_precond_dim=8, matrices=stacked_matrices
    ),
    "adafactor": gradtx.adafactor(0.1, 4),
    "user's": Whiten(),
}


def on_replicas(tx, params, grads, how, count=4):
    """Every replica's parameters, from gradients that have a second axis of replicas."""
    if how == "pmap":
        return jax.pmap(lambda g: train(tx, params, g)[0], "i", in_axes=1)(grads)

    def run(params, g):
        found = train(tx, params, jax.tree.map(lambda x: x[:, 0], g), use_step=True)[0]
        return jax.tree.map(lambda x: mark_varying(x[None], ("i",)), found)

    mesh = jax.make_mesh((count,), ("i",), (AxisType.Auto,))
    mapped = jax.shard_map(run, mesh=mesh, in_specs=(P(), P(None, "i")), out_specs=P("i"))
    return jax.device_get(jax.jit(mapped)(params, grads))


def assert_replicas_follow_one_device(front, inner, how):
    params, grads = random_tree(0, SHAPES), gradients(5, SHAPES, lead=(4,))
    found = on_replicas(chain(front, inner), params, grads, how)
    expected, _ = train(inner, params, jax.tree.map(lambda g: g.mean(1), grads))
    assert_close(at(found, 0), expected, 1e-4)
    for replica in range(1, 4):
        assert_same_bits(at(found, replica), at(found, 0))


@pytest.mark.mostly_swept("muon")
@pytest.mark.parametrize("name", RULES)
def test_under_data_parallel(name):
    assert_replicas_follow_one_device(gradtx.data_parallel("i"), RULES[name], "pmap")


@pytest.mark.sweep
@pytest.mark.parametrize("how", ["shard_map", "pmap"])
@pytest.mark.parametrize("name", RULES)
def test_under_zero(name, how):
    assert_replicas_follow_one_device(gradtx.data_parallel("i", True), RULES[name], how)


@pytest.mark.sweep
@pytest.mark.parametrize("shard_state", [False, True])
@pytest.mark.parametrize(
    "others",
    [
        chain(gradtx.packed(), gradtx.skip_spikes(None, 8.6), gradtx.count_per_leaf()),
        chain(gradtx.accumulate(2), gradtx.master_weights(), gradtx.fused()),
    ],
    ids=["packed, skipping, counts", "accumulate, fused"],
)
def test_with_other_features(others, shard_state):
    front = gradtx.data_parallel("i", shard_state)
    assert_replicas_follow_one_device(front, chain(others, RULES["soap"]), "shard_map")


def test_under_zero_a_matrix_rule_has_bfloat16_for_int8():
    tx = chain(gradtx.data_parallel("i", True), gradtx.compress_state("int8"), RULES["user's"])
    (leaf,) = gradtx.summary(tx, jnp.ones((8, 64)), replicas=4).leaves
    assert sorted(leaf.formats) == ["bfloat16", "float32"]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kind", "spec"),
    [
        (AxisType.Auto, P("x", "y")),
        pytest.param(AxisType.Auto, P(), marks=pytest.mark.sweep),
        pytest.param(AxisType.Explicit, P(None, ("x", "y")), marks=pytest.mark.sweep),
    ],
)
@pytest.mark.parametrize("name", RULES)
def test_on_a_mesh_the_shardings_stay(name, kind, spec):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind,) * 2)

    def placed(x):
        own = P(*[None] * (x.ndim - 2), *spec) if x.ndim > 1 else P()
        return jax.device_put(x, NamedSharding(mesh, own))

    params, grads = random_tree(0, SHAPES), gradients(4, SHAPES)
    expected, _ = train(RULES[name], params, grads)
    tx = chain(gradtx.shard_matrices(("x", "y")), RULES[name])
    params = first = jax.tree.map(placed, params)
    state, step = (
        tx.init(params),
        jax.jit(tx.step, out_shardings=(None, gradtx.state_shardings(tx, params))),
    )
    for n in range(4):
        params, state = step(jax.tree.map(placed, at(grads, n)), state, params)
    assert_close(jax.device_get(params), expected, 1e-4)
    for new, old in zip(jax.tree.leaves(params), jax.tree.leaves(first), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)


def layers(count, width, stacked):
    one = {"qkv": (1, 3), "out": (1, 1), "fc": (1, 4), "proj": (4, 1)}
    one = {name: (width * m, width * n) for name, (m, n) in one.items()}
    return abstract({k: (count, *x) for k, x in one.items()} if stacked else [one] * count)


def on_mesh(params, mesh, spec):
    def placed(x):
        return x.update(sharding=NamedSharding(mesh, P(*[None] * (x.ndim - 2), *spec)))

    return jax.tree.map(placed, params)


def flops(compiled):
    assert " while(" not in compiled.as_text()  # The compiler would count a loop's body once.
    return compiled.cost_analysis()["flops"]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("count", "stacked", "spec"),
    [
        (8, False, ("i",)),
        pytest.param(8, True, (None, "i"), marks=pytest.mark.sweep),
        pytest.param(4, True, (), marks=pytest.mark.sweep),
    ],
)
def test_each_device_has_its_share_of_the_arithmetic(count, stacked, spec):
    params, tx = layers(6, 128, stacked), RULES["muon"]
    alone = flops(compile_step(tx, params))
    params = on_mesh(params, jax.make_mesh((count,), ("i",), (AxisType.Auto,)), spec)
    assert flops(compile_step(chain(gradtx.shard_matrices("i"), tx), params)) < 1.2 * alone / count


@pytest.mark.sweep
@pytest.mark.parametrize("shard_state", [False, True])
def test_each_replica_has_its_share_of_the_arithmetic(shard_state):
    params, tx = layers(6, 128, False), chain(gradtx.data_parallel("i", shard_state), RULES["muon"])
    mesh = jax.make_mesh((8,), ("i",), (AxisType.Auto,))

    def step(params, grads):
        return tx.step(grads, tx.init(params), params)[0]

    mapped = jax.shard_map(step, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    alone = flops(compile_step(RULES["muon"], params))
    assert flops(jax.jit(mapped).lower(params, params).compile()) < 1.2 * alone / 8


@pytest.mark.sweep
@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("where", ["one device", "mesh", "shared"])
def test_no_more_temporaries_than_optax(where, stacked):
    params, tx = layers(16, 512, stacked), RULES["muon"]
    if where != "one device":
        mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2)
        params = on_mesh(params, mesh, ("x", "y"))
    tx = chain(gradtx.shard_matrices(("x", "y")), tx) if where == "shared" else tx
    axes = optax.contrib.MuonDimensionNumbers(-2, -1)
    theirs = optax.contrib.muon(
        0.1, muon_weight_dimension_numbers=jax.tree.map(lambda _: axes, params)
    )
    found, limit = (compile_step(x, params).memory_analysis() for x in (tx, theirs))
    assert found.temp_size_in_bytes <= limit.temp_size_in_bytes


@pytest.mark.mostly_swept("muon")
@pytest.mark.parametrize("make", [gradtx.muon, gradtx.normuon, gradtx.soap])
def test_shard_over_is_shard_matrices_for_one_optimizer(make):
    mesh = jax.make_mesh((4,), ("i",), (AxisType.Auto,))
    params = on_mesh(abstract({"w": (8, 8), "v": (8, 8)}), mesh, ())

    def program(tx):
        return str(jax.make_jaxpr(lambda x: tx.step(x, tx.init(x), x))(params))

    tx = make(0.1, shard_over="i")
    assert gradtx.from_config(gradtx.to_config(tx)) == tx
    assert jax.eval_shape(tx.init, params) == jax.eval_shape(make(0.1).init, params)
    once = program(chain(gradtx.shard_matrices("i"), make(0.1))).count("shard_map[")
    assert program(chain(tx, gradtx.centralize())).count("shard_map[") == once > 0


@pytest.mark.mostly_swept("*Explicit")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_no_branch_waits_for_devices_of_another_axis(kind):
    mesh, w = jax.make_mesh((2, 2), ("x", "y"), (kind,) * 2), random_tree(0, {"w": (3, 5, 12)})
    blocks = gradtx.matrix(blocks=(2, 1, 1))
    alone, tx = (gradtx.muon(0.1, matrices=blocks, shard_over=x) for x in (None, "y"))
    expected, _ = alone.step(w, alone.init(w), w)
    w = jax.device_put(w, NamedSharding(mesh, P(None, None, "x")))
    step = jax.jit(tx.step).lower(w, tx.init(w), w).compile()
    assert not re.search(r" (all-\w+|collective-permute)\(.*cond/branch", step.as_text())
    assert_close(jax.device_get(step(w, tx.init(w), w)[0]), expected, 1e-4)


@pytest.mark.sweep
def test_soap_has_one_branch_however_many_matrices():
    text = compile_step(gradtx.soap(0.1), layers(2, 8, False)).as_text()
    entry = text[text.index("\nENTRY") :]
    assert len(re.findall(r" (?:conditional|while)\(", entry)) == 1


@pytest.mark.parametrize("seed", range(5))
def test_every_matrix_is_dealt_once_and_loads_are_level(seed):
    rng = np.random.default_rng(seed)
    kinds = {cost: [(cost, i) for i in range(rng.integers(1, 30))] for cost in (1, 3, 4, 9)}
    rounds, assignments = balance(kinds, 8, lambda kind: 2, float)
    assert all(len(units) in (8, 16) for _, units in rounds)
    left = [[unit for units in assignment.values() for unit in units] for assignment in assignments]
    dealt = [unit for units in [*left, *(units for _, units in rounds)] for unit in units]
    assert sorted(dealt) == [unit for units in kinds.values() for unit in units]
    loads = [sum(cost for cost, _ in units) for units in left]
    assert max(loads) - min(loads) <= 9


def test_what_cannot_be_shared_is_said():
    tx, w = chain(gradtx.shard_matrices("data"), gradtx.muon(0.1)), jnp.ones((4, 4))
    with pytest.warns(UserWarning, match="no mesh with 'data'"):
        jax.eval_shape(tx.update, w, tx.init(w))
    w = jax.device_put(w, NamedSharding(jax.make_mesh((2,), ("x",), (AxisType.Auto,)), P()))
    with pytest.raises(ValueError, match="muon.*over 'data'.*has the axes 'x'"):
        jax.jit(tx.update).trace(w, tx.init(w))
    early = chain(tx, gradtx.data_parallel("data"))
    with pytest.raises(ValueError, match="before data_parallel"):
        jax.pmap(lambda g: early.update(g, early.init(g)), "data")(jnp.ones((2, 4, 4)))


@pytest.mark.sweep
@pytest.mark.parametrize("name", RULES)
def test_it_lowers_for_accelerators(name):
    mesh = jax.make_mesh((4,), ("i",), (AxisType.Auto,))
    params, tx = (
        on_mesh(layers(5, 8, True), mesh, ("i",)),
        chain(gradtx.shard_matrices("i"), RULES[name]),
    )
    step = jax.jit(lambda params: tx.step(params, tx.init(params), params))
    for platform in "cuda", "tpu":
        assert "all_gather" in jax.export.export(step, platforms=[platform])(params).mlir_module()
