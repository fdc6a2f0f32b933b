"""What code that was written for Optax may do with a native transform."""

import dataclasses
import typing

import jax
import jax.numpy as jnp
import optax
import pytest

import gradtx

W = {"w": jnp.array([3.0, 4.0])}


def checks(value, expected):
    """As a run-time type checker does, it names no class."""
    return isinstance(value, expected)


@pytest.mark.parametrize("tx", [gradtx.adam(0.1), gradtx.clip(1.0), gradtx.chain(optax.sgd(0.1))])
def test_isinstance(tx):
    for name in "GradientTransformation", "GradientTransformationExtraArgs":
        for library in gradtx, optax:
            assert checks(tx, getattr(library, name))
            assert checks(tx, getattr(library, name) | None)
    assert isinstance(tx, optax.GradientTransformation)
    assert all(isinstance(tx, kinds[0]) for kinds in [[optax.GradientTransformationExtraArgs]])
    assert not checks(gradtx.select("w"), gradtx.GradientTransformation)
    assert jax.tree.leaves(tx) == [] and jax.tree.map(jnp.sin, tx) is tx
    assert dataclasses.astuple(dataclasses.make_dataclass("Config", ["tx"])(tx)) == (tx,)


def test_it_is_optaxs_pair_and_no_other_tuple():
    tx = gradtx.adam(0.1)
    assert (len(tx), tx[1], tx._asdict()["init"]) == (2, tx.update, tx.init)
    assert tx != gradtx.adam(0.2) and tx != () and not tx != gradtx.adam(0.1)  # noqa: SIM202
    assert tx._replace(update=print) == (tx.init, print)
    with pytest.raises(TypeError, match="no sequence of them"):
        gradtx.chain(*(gradtx.clip(1.0),) + tx)  # noqa: RUF005


def test_a_rules_field_may_have_the_name_of_a_tuples_method():
    class Indexed(gradtx.Rule):
        index: int

    assert Indexed(3).index == 3
    with pytest.raises(TypeError, match="has the fields"):
        Indexed()


def test_a_subclass_of_gradient_transformation_takes_only_its_own_instances():
    class Mine(gradtx.GradientTransformation):
        pass

    assert checks(Mine(*optax.sgd(0.1)), Mine)
    assert not checks(gradtx.sgd(0.1), Mine)


def test_a_transform_written_with_optaxs_type_names():
    def halve(rate: gradtx.ScalarOrSchedule | None = None) -> gradtx.GradientTransformation:
        def update(updates: gradtx.Updates, state: gradtx.OptState, params: gradtx.Params = None):
            return jax.tree.map(lambda g: g / 2, updates), state

        return gradtx.GradientTransformationExtraArgs(lambda params: gradtx.EmptyState(), update)

    assert typing.get_type_hints(halve)["return"] is gradtx.GradientTransformation
    tx = gradtx.chain(halve(), gradtx.sgd(1.0))
    assert tx.update(W, tx.init(W))[0]["w"].tolist() == [-1.5, -2]


@pytest.mark.mostly_swept("*-None")
@pytest.mark.parametrize("state", [None, optax.EmptyState()])
@pytest.mark.parametrize(
    "name", ["clip", "clip_by_global_norm", "clip_by_block_rms", "adaptive_grad_clip", "sgd"]
)
def test_what_remembers_nothing_needs_no_state(name, state):
    tx = getattr(gradtx, name)(0.5)
    updates, same = jax.jit(tx.update)(W, state, W)
    assert same == state
    assert (updates["w"] == tx.update(W, tx.init(W), W)[0]["w"]).all()


@pytest.mark.parametrize(
    "tx", [gradtx.clip(lambda n: 1.0), gradtx.adam(0.1), gradtx.skip_nonfinite()]
)
def test_what_remembers_needs_its_state(tx):
    with pytest.raises(ValueError, match="the state should be the dict"):
        tx.update(W, None)


@pytest.mark.parametrize(
    "field",
    [{"learning_rate": 0.5}, {"weight_decay": 0.5}, {"trace": W}],
    ids=lambda x: next(iter(x)),
)
def test_a_state_that_tree_set_has_overwritten_is_refused(field):
    inner = gradtx.inject_hyperparams(gradtx.sgd)(0.1, 0.9, weight_decay=0.1)
    for tx in inner, gradtx.partition({"all": inner}, {"w": "all"}):
        state = optax.tree.set(tx.init(W), **field)
        with pytest.raises(ValueError, match=r"optax.tree.set\(state, .*set_hyperparams"):
            tx.update(W, state, W)


def test_metrics_of_such_a_state_are_refused():
    with pytest.raises(ValueError, match="optax.tree.set"):
        gradtx.metrics(optax.tree.set(gradtx.adam(0.1).init(W), learning_rate=0.5))


def test_tree_set_moves_the_counts():
    tx = gradtx.adam(lambda count: 1 / (1 + count), mu_dtype="bfloat16")
    found = gradtx.metrics(tx.update(W, optax.tree.set(tx.init(W), count=3))[1])
    assert found == {"step": 4, "learning_rate": 0.25}


@pytest.mark.device
def test_periodic_update():
    new, old = W, jax.tree.map(jnp.zeros_like, W)
    found, expected = (
        jax.vmap(lambda step, o=o: o.periodic_update(new, old, step, 3))(jnp.arange(7))
        for o in (gradtx, optax)
    )
    assert (found["w"] == expected["w"]).all()
    with pytest.raises(ValueError, match="update_period"):
        gradtx.periodic_update(new, old, 1, 0)


def test_a_linen_module_can_hold_a_transform():
    linen = pytest.importorskip("flax.linen")

    class Holder(linen.Module):
        tx: object

        def __call__(self):
            return self.tx

    assert Holder(gradtx.muon(0.1)).apply({}) == gradtx.muon(0.1)


def test_transforms_in_groups_count_for_the_hash():
    assert len({hash(gradtx.muon(rate)) for rate in (0.1, 0.2, 0.3)}) == 3


def test_a_transform_is_not_taken_for_a_state_or_a_config():
    tx = gradtx.adam(0.1)
    with pytest.raises(ValueError, match="order is \\(tx, optax_state"):
        gradtx.from_optax(tx, optax.adam(0.1), W)
    with pytest.raises(ValueError, match="holds a Recipe"):
        gradtx.from_config(tx)
