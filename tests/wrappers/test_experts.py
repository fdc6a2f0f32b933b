"""`data_parallel` under `shard_map`, on parameters that differ along its axis, as experts do."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import gradtx
from gradtx import chain, data_parallel
from gradtx._spec.compat import mark_varying
from tests.helpers import assert_close, random_tree

DP, SGD, MOMENTUM = data_parallel("i"), gradtx.sgd(1.0), gradtx.sgd(1.0, 0.9)
W, G = np.array([10, 20], np.float32), np.array([3, 4], np.float32)
CUT = P("i")
SPECS = {"experts": CUT, "router": P()}
PARAMS = random_tree(0, {"experts": (2, 64), "router": (1, 64)})
X = random_tree(1, (4, 64))


def mesh():
    return Mesh(np.array(jax.devices()[:2]), ("i",))


def mapped(f, in_specs=CUT, out_specs=CUT):
    return jax.jit(jax.shard_map(f, mesh=mesh(), in_specs=in_specs, out_specs=out_specs))


def stepped(tx, **extra):
    return mapped(lambda g, w: tx.step(g, tx.init(w), w, **extra)[0])(G, W)


def test_each_gets_its_own_gradient_of_the_mean_loss():
    assert stepped(chain(DP, SGD)).tolist() == [8.5, 18]
    assert stepped(chain(DP, MOMENTUM), weight=3.0).tolist() == [8.5, 18]


def loss(params, x, every_expert=lambda experts: experts):
    hidden = jnp.tanh(x * params["router"])
    return jnp.mean((hidden @ every_expert(params["experts"]).T - 1) ** 2)


def own_loss(params, x):
    return loss(params, x, lambda own: lax.all_gather(own, "i", tiled=True))


CLIP = gradtx.clip_by_global_norm(0.1)
LATER = {
    "clip": chain(gradtx.skip_nonfinite(), CLIP, MOMENTUM),
    "accumulate": chain(gradtx.dynamic_loss_scale(4.0), gradtx.accumulate(2), CLIP, MOMENTUM),
    "by leaf": chain(gradtx.track_norms(), gradtx.clip_by_norm(0.1), gradtx.lamb(0.1, eps=1e-2)),
    "optax": chain(optax.sgd(1.0, 0.9)),
    "count_per_leaf": chain(gradtx.count_per_leaf(), gradtx.adam(0.1, eps=1e-2)),
}


@pytest.mark.mostly_swept("clip")
@pytest.mark.parametrize("name", LATER)
def test_experts_beside_replicated_weights_train_as_on_one_device(name):
    alone, tx = LATER[name], chain(DP, LATER[name])
    params = jax.device_put(PARAMS, jax.tree.map(lambda x: NamedSharding(mesh(), x), SPECS))
    specs = SPECS, jax.tree.map(lambda x: x.spec, gradtx.state_shardings(tx, params))
    state = tx.init(params)
    step = mapped(lambda *x: gradtx.value_and_step(own_loss, tx)(*x)[1:], (*specs, P("i")), specs)
    wanted, plain = (PARAMS, alone.init(PARAMS)), jax.jit(gradtx.value_and_step(loss, alone))
    for _ in range(2):
        (params, state), wanted = step(params, state, X), plain(*wanted, X)[1:]
    if name == "accumulate":  # Only a state with replicas has this entry.
        assert not state["accumulate"].pop("weighted")
    assert_close(jax.device_get((params, state)), wanted)


def test_a_nan_in_one_expert_stops_all():
    tx = chain(DP, gradtx.skip_nonfinite(), SGD)
    step = mapped(lambda g, w: tx.step(g, tx.init(w), w)[0])
    assert step(np.array([np.nan, 4], np.float32), W).tolist() == [10, 20]


def test_rows_of_a_table_that_is_cut_up_stay_with_their_device():
    tx = chain(DP, SGD)

    def step(ids, g, table):
        return tx.step(gradtx.Rows(ids, g), tx.init(table), table)[0]

    assert mapped(step)(np.array([1, 0]), G, np.zeros(4, np.float32)).tolist() == [0, -1.5, -2, 0]


@pytest.mark.parametrize(
    "later", [MOMENTUM, optax.sgd(1.0, 0.9), chain(gradtx.compress_state("int8"), MOMENTUM)]
)
def test_the_state_shows_that_a_weight_was_only_marked_as_varying(later):
    tx, w, g = chain(DP, later), np.zeros(4096, np.float32), np.repeat(G, 4096)

    def updates(g, w):
        marked, state = mark_varying(w, ("i",)), tx.init(w)
        return tx.step(g, state, marked)[0], tx.update(g, state)[0]

    for found in mapped(updates, (P("i"), P()))(g, w):
        assert_close(found, np.full(g.shape, -3.5), 0.02)


def test_foreign_slots_that_start_alike_are_still_each_experts_own():
    foreign = gradtx.GradientTransformation(lambda w: jnp.zeros(w.shape), lambda g, s, w: (-g, s))
    assert stepped(chain(DP, foreign)).tolist() == [8.5, 18]


def test_what_cannot_be_told_apart_is_refused():
    tx = chain(DP, SGD)
    with pytest.raises(ValueError, match="cannot tell whether 'w'.*Pass `params`"):
        mapped(lambda g: tx.update({"w": g}, tx.init({"w": g}))[0])(G)
    stacked = jax.tree.map(lambda x: np.stack([x, x]), tx.init(W))
    with pytest.raises(ValueError, match="cannot tell whether 'w'.*state_shardings"):
        mapped(lambda s, w: tx.step(w, jax.tree.map(jnp.squeeze, s), w)[0])(stacked, {"w": W})

    def with_all_marked(g, params):
        tx = chain(DP, gradtx.masked(gradtx.trace(0.9), [True, False]), SGD)
        marked = jax.tree.map(jnp.copy, mark_varying(params, ("i",)))  # The copy hides the mark.
        return tx.step([g, g], tx.init(params), marked)[0]

    with pytest.raises(ValueError, match="cannot tell whether '1'.*only marked"):
        mapped(with_all_marked, (P("i"), P()))(G, [W[:1], W[:1]])


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (chain(data_parallel("i", shard_state=True), MOMENTUM), "Leave `shard_state` off"),
        (chain(CLIP, DP, SGD), "before clip_by_global_norm"),
        (chain(gradtx.accumulate(2), DP, SGD), "before accumulate"),
    ],
)
def test_a_chain_that_takes_the_parameters_for_copies_is_refused(tx, message):
    with pytest.raises(ValueError, match=f"varies over 'i'.*{message}"):
        stepped(tx)


@pytest.mark.parametrize("front", [data_parallel("i", shard_state=True), gradtx.accumulate(2)])
def test_state_shardings_refuses_it_too(front):
    tx = chain(front, MOMENTUM) if front.averages_over else chain(front, DP, MOMENTUM)
    params = {"w": jax.device_put(W, NamedSharding(mesh(), P("i")))}
    with pytest.raises(ValueError, match="state_shardings: 'w' is sharded over 'i'"):
        gradtx.state_shardings(tx, params)


def test_weights_that_differ_between_replicas_are_refused():
    tx = chain(DP, SGD)
    with pytest.raises(ValueError, match="data_parallel: `weight=`.*Multiply"):
        mapped(lambda g, w: tx.step(g, tx.init(w), w, weight=g[0])[0])(G, W)


def test_a_marked_weight_is_averaged_even_if_no_slot_shows_it():
    tx = chain(DP, SGD)

    def step(g, w):
        w = mark_varying(w, ("i",))
        return lax.pmean(tx.step(g, tx.init(w), w)[0], "i")

    assert mapped(step, (CUT, P()), P())(G, W[:1]).tolist() == [6.5]


def test_once_a_step_has_hidden_the_mark_it_is_refused():
    tx = chain(DP, SGD)

    def two_steps(g, w):
        w, state = tx.step(g, tx.init(w), mark_varying(w, ("i",)))
        return tx.step(g, state, w)[0]

    with pytest.raises(ValueError, match="cannot tell.*unmarked.*momentum=0.0"):
        mapped(two_steps, (CUT, P()))(G, W[:1])


def test_wrappers_that_change_no_value_may_come_first():
    assert stepped(chain(gradtx.fused(), gradtx.freeze(False), DP, SGD)).tolist() == [8.5, 18]
