"""With no stage added, narrow parameters lose no step, by whatever way the step is taken."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import gradtx
from gradtx import chain, select
from gradtx import optax as drop_in
from tests.cases import EXTRA, OPTIMIZERS
from tests.helpers import assert_same_bits, compile_step, random_tree

pytestmark = pytest.mark.optimized

RATE, N = 3e-4, 1024
ADAMW, SGD = gradtx.adamw(RATE), gradtx.sgd(RATE)


def by_step(tx, w, state, g):
    return tx.step(g, state, w)


def by_update(apply_updates, with_params=True):
    def take(tx, w, state, g):
        updates, state = tx.update(g, state, w if with_params else None)
        return apply_updates(w, updates), state

    return take


def apart(w, updates):
    """`gradtx.apply_updates` on copies, as if the updates had left one `jit` for another."""
    return gradtx.apply_updates(w, jax.tree.map(jnp.copy, updates))


def by_equinox(w, updates):
    return pytest.importorskip("equinox").apply_updates(w, updates)


WAYS = {
    "step": by_step,
    "optax": by_update(optax.apply_updates),
    "equinox": by_update(by_equinox),
    "ours": by_update(gradtx.apply_updates),
    "apart": by_update(apart),
    "no params": by_update(gradtx.apply_updates, with_params=False),
    "drop-in, no params": by_update(drop_in.apply_updates, with_params=False),
}


def trained(tx, way="step", dtype="bfloat16", steps=1000, start=1.0, state=None):
    """The weights after so many steps on a gradient of one."""

    def run(w, state):
        g, take = jnp.ones_like(w), WAYS[way]
        first = w, tx.init(w) if state is None else state
        return jax.lax.fori_loop(0, steps, lambda _, x: take(tx, *x, g), first)

    return jax.jit(run)(np.broadcast_to(start, N).astype(dtype), state)


def assert_all_arrive(w, mean=0.7):
    """They are right on average, and none is stuck or races ahead."""
    w = np.asarray(w, float)
    assert w.mean() == pytest.approx(mean, abs=0.005)
    assert abs(w - mean).max() < 0.17


@pytest.mark.device
@pytest.mark.mostly_swept("*-step", "bfloat16-optax", "bfloat16-apart", "float16-equinox")
@pytest.mark.parametrize("way", ["step", "optax", "equinox", "ours", "apart"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_plain_adamw_takes_its_full_steps(way, dtype):
    rate, mean = (RATE, 0.7) if dtype == "bfloat16" else (RATE / 3, 0.9)
    assert_all_arrive(trained(gradtx.adamw(rate), way, dtype)[0], mean)


def test_at_a_fine_tuning_rate_and_by_decay_alone():
    w = np.asarray(trained(gradtx.adamw(1e-5), start=0.02)[0], float)
    assert w.mean() == pytest.approx(0.01, rel=0.02)
    decay = chain(gradtx.set_to_zero(), gradtx.sgd(1e-3, weight_decay=0.1))
    assert_all_arrive(trained(decay)[0], np.exp(-0.1))


OTHER_WAYS = {
    "no params": (gradtx.adam(RATE), "no params"),
    "drop-in, no params": (drop_in.adam(RATE), "drop-in, no params"),
    "drop-in": (drop_in.chain(drop_in.clip(1.0), drop_in.adamw(RATE)), "optax"),
    "drop-in without a count": (drop_in.sgd(RATE), "optax"),
    "drop-in without a count, by step": (drop_in.sign_sgd(RATE), "step"),
    "drop-in beside Optax": (drop_in.chain(drop_in.sgd(RATE / 64), optax.scale(64.0)), "optax"),
    # With decay, Optax's own bfloat16 moments would shorten its updates before anything rounds.
    "drop-in round Optax": (drop_in.chain(drop_in.clip(1.0), optax.adam(RATE, 0.0, 0.0)), "optax"),
    "drop-in, injected": (drop_in.inject_hyperparams(drop_in.adamw)(RATE), "optax"),
    "inside Optax": (optax.chain(optax.clip(1.0), ADAMW), "optax"),
    "round Optax": (chain(gradtx.skip_nonfinite(), optax.adam(RATE)), "optax"),
    "a negative schedule": (chain(gradtx.scale_by_schedule(lambda t: -RATE)), "optax"),
    "accumulated": (chain(gradtx.accumulate(2), gradtx.adamw(2 * RATE)), "step"),
    "accumulated, by update": (chain(gradtx.accumulate(2), gradtx.adamw(2 * RATE)), "optax"),
    "in a group": (gradtx.partition({"all": ADAMW}, "all"), "optax"),
    "fused": (chain(gradtx.fused(), ADAMW), "step"),
}


@pytest.mark.mostly_swept("no params", "drop-in*count", "drop-in beside*", "round*", "accumulated")
@pytest.mark.parametrize("name", OTHER_WAYS)
def test_and_so_does_every_other_way(name):
    assert_all_arrive(trained(*OTHER_WAYS[name])[0])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_counts_as_whole(name):
    """Its `update` then holds the rounding, which a part's does not."""
    tx, params = OPTIMIZERS[name], random_tree(dtype=jnp.bfloat16)
    traced = jax.make_jaxpr(lambda p: tx.update(p, tx.init(p), p, **EXTRA)[0])(params)
    assert "_round_jvp" in str(traced) or "round_stochastically" in str(traced)


def test_float8_under_master_weights():
    w = trained(chain(gradtx.master_weights(), ADAMW), dtype=jnp.float8_e4m3fn)[0]
    assert np.asarray(w, float).mean() == pytest.approx(0.7, abs=0.02)


@pytest.mark.parametrize("library", [gradtx, drop_in])
def test_a_target_network_follows(library):
    def follow(_, target):
        return library.incremental_update(jnp.zeros_like(target), target, 1e-3)

    first = jnp.ones(N, jnp.bfloat16)
    assert_all_arrive(jax.lax.fori_loop(0, 357, follow, first))
    assert_same_bits(library.incremental_update(first * 1e-9, first, 1.0), first * 1e-9)


def test_flaxs_holders():
    from flax import nnx
    from flax.training import train_state

    import gradtx.flax

    w = {"w": jnp.ones(N, jnp.bfloat16)}
    for holder in train_state.TrainState, gradtx.flax.TrainState:
        state = holder.create(apply_fn=None, params=w, tx=ADAMW)
        state = jax.lax.fori_loop(0, 1000, lambda _, x: x.apply_gradients(grads=w), state)
        assert_all_arrive(state.params["w"])

    def update(_, pair):
        pair[1].update(pair[0], jax.tree.map(jnp.ones_like, nnx.state(pair[0])))
        return pair

    for holder in nnx.Optimizer, gradtx.flax.Optimizer:
        model = nnx.RMSNorm(N, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        nnx.fori_loop(0, 1000, update, (model, holder(model, ADAMW, wrt=nnx.Param)))
        assert_all_arrive(model.scale[...])


@pytest.mark.device
@pytest.mark.parametrize("way", ["step", "apart"])
def test_round_to_nearest_turns_it_off(way):
    assert (trained(chain(gradtx.round_to_nearest(), ADAMW), way)[0] == 1).all()


def test_round_to_nearest_needs_the_parameters():
    with pytest.raises(ValueError, match="round_to_nearest.*`params`"):
        trained(chain(gradtx.round_to_nearest(), SGD), "no params")


def test_the_layout_and_the_noise_are_those_of_seed_zero_and_a_resumed_run_repeats():
    whole, state = trained(ADAMW, steps=40)
    assert jax.tree.structure(state) == jax.tree.structure(ADAMW.init(jnp.ones(N)))
    assert_same_bits(trained(chain(gradtx.stochastic_rounding(0), ADAMW), steps=40)[0], whole)
    half, state = trained(ADAMW, "optax", steps=20)
    assert_same_bits(trained(ADAMW, "optax", steps=20, start=half, state=state)[0], whole)


@pytest.mark.parametrize("way", ["step", "optax", "apart", "no params"])
def test_a_leaf_that_should_not_move_keeps_its_bits(way):
    w = jnp.array([1.0, -0.0, 0.0, 0.3, -jnp.inf, 3e38], jnp.bfloat16)
    params = {"frozen": w, "idle": w, "moved": w[:1]}
    tx = chain(gradtx.freeze(select("frozen")), gradtx.skip_nonfinite(), gradtx.sgd(0.5))

    def run(moved):
        grads = {"frozen": w, "idle": jnp.zeros_like(w), "moved": moved}
        return WAYS[way](tx, params, tx.init(params), grads)[0]

    run = jax.jit(run)
    assert_same_bits(run(w[:1]), params | {"moved": w[:1] / 2})
    assert_same_bits(run(w[:1] * jnp.nan), params)


@pytest.mark.parametrize(
    "part",
    [gradtx.scale_by_adam(), gradtx.clip(1.0), gradtx.scale(-1.0), drop_in.scale(-1.0)],
)
def test_a_part_rounds_nothing(part):
    w, g = jnp.full(N, 100, jnp.bfloat16), random_tree(0, (N,), jnp.bfloat16) * 1e-8
    update = jax.jit(lambda params: part.update(g, part.init(w), params)[0])
    assert_same_bits(update(w), update(None))


@pytest.mark.parametrize("factor", [0.1, 0.5, 3.0])
def test_a_caller_who_rescales_is_right_on_average(factor):
    w = jnp.full(16 * N, 1.5, jnp.bfloat16)
    updates, _ = gradtx.sgd(2e-3).update(jnp.ones_like(w), SGD.init(w), w)
    moved = np.asarray(gradtx.apply_updates(w, factor * updates), float).mean() - 1.5
    assert moved == pytest.approx(-2e-3 * factor, rel=0.15)


def test_the_noise_goes_on_at_the_largest_count():
    tx = chain(gradtx.compress_state("bfloat16"), gradtx.sgd(RATE / 10, 0.9))
    state = tx.init(jnp.ones(N, jnp.bfloat16))
    for own in state.values():
        own["count"] = jnp.int32(2**31 - 1)
    w, state = trained(tx, state=state)
    assert_all_arrive(w, 0.703)
    assert gradtx.metrics(state)["step"] > 0.99 * 2**31


@pytest.mark.mostly_swept("*-step", "1-optax")
@pytest.mark.parametrize("way", ["step", "optax", "no params"])
@pytest.mark.parametrize("which", range(3))
def test_replicas_agree(which, way):
    tx = [
        chain(gradtx.data_parallel("i"), SGD),
        drop_in.chain(gradtx.data_parallel("i"), drop_in.sgd(RATE)),
        chain(gradtx.data_parallel("i", shard_state=True), gradtx.sgd(RATE, 0.5)),
    ][which]

    def run(g):
        w = jnp.ones(N + 1, jnp.bfloat16)
        return WAYS[way](tx, w, tx.init(w), g)[0]

    w = np.asarray(jax.pmap(run, "i")(random_tree(0, (2, N + 1), jnp.bfloat16)), float)
    assert (w[0] == w[1]).all() and (w != 1).any()


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_noise_without_a_count_is_the_same_on_a_mesh(axis_type):
    mesh = jax.make_mesh((2,), ("x",), (getattr(jax.sharding.AxisType, axis_type),))
    w, u = random_tree(0, [(8, 64)] * 2, jnp.bfloat16)
    u = u * 1e-3
    rows = gradtx.Rows(jnp.array([1, 5]), u[:2])
    apply = jax.jit(lambda w, u: gradtx.apply_updates([w, w], [u, rows]))
    expected = apply(w, u)
    assert_same_bits(apply(*jax.device_put((w, u), jax.NamedSharding(mesh, P("x")))), expected)
    assert all((x != w).any() for x in expected)


def test_the_largest_float16_does_not_round_to_infinity():
    assert (trained(gradtx.sgd(4.0), dtype="float16", steps=1, start=-65504)[0] == -65504).all()


@pytest.mark.parametrize("way", ["step", "optax", "no params"])
def test_derivatives_pass_through_the_rounding(way):
    def total(rate):
        tx, w = gradtx.sgd(rate), jnp.ones(64, jnp.bfloat16)
        return WAYS[way](tx, w, tx.init(w), w)[0].astype(jnp.float32).sum()

    slope = jax.jit(jax.grad(total))
    assert slope(0.0) == slope(1e-5) == -64


def test_equal_leaves_are_rounded_independently():
    params, tx = [jnp.ones(N, jnp.bfloat16)] * 2, gradtx.sgd(2.0**-9)  # Half of a spacing.
    a, b = jax.jit(tx.step)(params, tx.init(params), params)[0]
    assert 0.4 < np.mean(a == b) < 0.6


@pytest.mark.parametrize("bits", [0x7FFFFFFF, 0xFFFFFFFF])
def test_a_gpus_nan_is_not_rounded_to_a_number(bits):
    w, g = jnp.ones(N, jnp.bfloat16), np.full(N, bits, np.uint32).view(np.float32)
    assert jnp.isnan(jax.jit(SGD.step)(g, SGD.init(w), w)[0]).all()


def test_leaves_of_one_shape_share_their_kernels():
    params = [jax.ShapeDtypeStruct((8, 8), jnp.bfloat16)] * 2
    text = compile_step(ADAMW, params, use_step=True).as_text()
    salts = [str(gradtx._chain.flow._salts("rounding", (path,), False)) for path in "01"]
    kernels = [block for block in text.split("\n\n") if "bf16[8,8]" in block]
    assert all(salt in text for salt in salts)
    assert not any(f"constant({salt})" in x for x in kernels[:-1] for salt in salts)


def test_leaves_of_one_shape_take_their_operands_in_one_order():
    params = [jax.ShapeDtypeStruct((n, 8), jnp.bfloat16) for n in (2, 8, 8, 8, 16)]
    text = compile_step(ADAMW, params, use_step=True).as_text()
    operands = re.findall(r"^%fused\S* \((.*)\) -> bf16\[8,8\]", text, re.MULTILINE)
    assert len(operands) == 3
    assert len({re.sub(r"\S+: ", "", x) for x in operands}) == 1


def test_our_apply_updates_does_not_round_twice():
    w = jnp.ones(4, jnp.bfloat16)

    def size(way):
        return len(str(jax.make_jaxpr(lambda w: WAYS[way](SGD, w, SGD.init(w), w))(w)))

    assert size("ours") < 1.1 * size("optax") < size("apart")


@pytest.mark.parametrize("bits", [32, 24])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_residual_does_not_outlive_its_weight(dtype, bits):
    tx, wide = chain(gradtx.master_weights(bits), gradtx.sgd(1e-5)), random_tree(0, (N,))
    zeros = jnp.zeros(N, dtype)

    @jax.jit
    def after_reset():
        _, state = gradtx.with_master_params(tx, tx.init(zeros), wide + 3 * jnp.sign(wide))
        w, state = tx.step(jnp.ones_like(zeros), state, zeros)
        return gradtx.master_params(tx, state, w)

    np.testing.assert_allclose(after_reset(), -1e-5, atol=1.3e-7)


@pytest.mark.parametrize("sign", [1, -1])
def test_rounding_keeps_to_a_constraint(sign):
    limit = gradtx.constrain(lambda w: jnp.clip(w, 0.3, 0.998))
    w = np.asarray(trained(chain(gradtx.scale(sign * 1e-3), limit), start=0.5)[0], float)
    assert set(w) == {0.99609375 if sign > 0 else 0.30078125}


def test_a_small_leaf_without_a_count_keeps_moving_under_a_steady_update():
    assert_all_arrive(trained(drop_in.sgd(1e-5), "optax", steps=10_000)[0], 0.9)


def test_a_float16_update_does_not_underflow_without_params():
    tx, g = gradtx.sgd(1e-8), jnp.ones(N, jnp.float16)
    updates = np.asarray(tx.update(g, tx.init(g))[0], float)
    assert updates.mean() == pytest.approx(-1e-8, rel=0.25)


def test_a_negligible_update_does_not_move_a_24_bit_master_weight():
    tx, w = chain(gradtx.master_weights(24), gradtx.sgd(1e-20)), jnp.ones(2**19, jnp.bfloat16)
    _, state = gradtx.with_master_params(tx, tx.init(w), jnp.full(w.shape, 1 + 101 * 2.0**-15))
    assert_same_bits(
        jax.jit(tx.step)(w, state, w)[1]["master_weights"]["bfloat16_residual"],
        np.full(w.shape, 101, np.int8),
    )
