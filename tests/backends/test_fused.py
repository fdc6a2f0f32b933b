"""A chain gives the same results with `fused` as without, and kernels really compute them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import gradtx
from gradtx import Rows, Slot, chain, select
from tests.cases import CASES, EXTRA
from tests.helpers import assert_same_bits, at, gradients, on_host, random_tree, train
from tests.kernels import (
    EXACT,
    EXACT_LEAN,
    assert_agree,
    assert_steps_agree,
    fuse,
    kernel_calls,
    stepper,
)

SHAPES = {"dense": {"w": (9, 70), "b": (36,)}, "shift": (36,), "gain": ()}
CLIP, INT8 = gradtx.clip_by_global_norm(1.0), gradtx.compress_state("int8")
MAIN = chain(CLIP, gradtx.adamw(1e-2, weight_decay=0.1))
sweep = functools.partial(pytest.param, marks=pytest.mark.sweep)


def problem(dtype="float32", steps=3, shapes=SHAPES, lead=()):
    """Weights small enough for an update to show, and gradients of many sizes, with zeros."""
    dtype, rng = jnp.dtype(dtype), np.random.default_rng(2)

    def spread(g):
        sizes = 10.0 ** rng.uniform(-4, 1, g.shape) * (rng.random(g.shape) > 0.1)
        return (np.asarray(g) * sizes).astype(dtype)

    params = jax.tree.map(lambda x: (0.05 * np.asarray(x)).astype(dtype), random_tree(0, shapes))
    return jax.device_put(params), jax.tree.map(spread, gradients(steps, shapes, lead=lead))


# These reduce over a leaf in the midst of their work.
THROUGH_XLA = {"adafactor", "fromage", "lamb", "lars", "muon", "novograd", "polyak_sgd", "prodigy"}
THROUGH_XLA |= {"sm3", "unitwise", "blockwise", "zero_nans", "clip", "packed"}
THROUGH_XLA |= {"normuon", "hyperball", "per_layer", "clip_by_running_norm"}


@pytest.mark.mostly_swept("sgd", "adamw", "lion")
@pytest.mark.parametrize("name", CASES)
def test_every_stage_agrees(name):
    whole = name not in THROUGH_XLA
    assert_steps_agree(CASES[name], *problem(steps=7), strict=whole, kernels=whole or None, **EXTRA)


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_every_stage_agrees_through_update_in_bfloat16(name):
    options = {"use_step": False, "strict": False, "kernels": None, "donate": False}
    assert_steps_agree(CASES[name], *problem("bfloat16"), **options, **EXTRA)


PRECISIONS = {
    "float32": ("float32", chain()),
    "master 32": ("bfloat16", gradtx.master_weights()),
    "master 24, int8": ("bfloat16", chain(gradtx.master_weights(24), INT8)),
    "stochastic float16": (
        "float16",
        chain(gradtx.stochastic_rounding(), gradtx.compress_state("bfloat16")),
    ),
    "bfloat16": ("bfloat16", chain()),
    "float16": ("float16", chain()),
    "int8": ("float32", INT8),
    "int4": ("bfloat16", gradtx.compress_state("int4")),
    "stochastic, int8": ("bfloat16", chain(gradtx.stochastic_rounding(), INT8)),
    "float16, master 32": ("float16", gradtx.master_weights()),
    "float16, master 24": ("float16", gradtx.master_weights(24)),
}


@pytest.mark.mostly_swept("float32-True", "master 24, int8-True", "int4-True")
@pytest.mark.parametrize("use_step", [True, False])
@pytest.mark.parametrize("name", PRECISIONS)
def test_every_precision_agrees_and_a_skipped_step_changes_no_bit(name, use_step):
    dtype, front = PRECISIONS[name]
    # This residual is so fine that the last bit of Adam's arithmetic tips one element in fifty.
    # Exact arithmetic tips none, so a fault in the format still shows.
    rule = EXACT if name == "float16, master 24" else MAIN
    tx = chain(gradtx.dynamic_loss_scale(4.0), front, rule)
    params, grads = problem(dtype, shapes={"w": (19, 70), "b": (36,)})
    assert_steps_agree(tx, params, grads, use_step)

    step = jax.jit(stepper(fuse(tx), use_step))
    params, state = step(params, tx.init(params), at(grads, 0))
    params = params | {"b": params["b"].at[0].set(-0.0)}
    for bad in np.nan, -np.inf:
        grads["w"][1, -1, -1] = bad
        new_params, new_state = step(params, state, at(grads, 1))
        assert gradtx.metrics(new_state)["skipped"]
        slots = [[x for x in jax.tree.leaves(s) if x.ndim] for s in (new_state, state)]
        assert_same_bits((new_params, slots[0]), (params, slots[1]))


@pytest.mark.parametrize("size", [1e-30, 1e-12, 1e15])
def test_very_small_and_very_large_gradients(size):
    params, grads = problem()
    tx = chain(gradtx.dynamic_loss_scale(4.0), MAIN)
    assert_steps_agree(tx, params, jax.tree.map(lambda g: g * np.float32(size), grads))


class Lookback(gradtx.Rule):
    """Moves one slot to another, shares a value between two, and reads a slot's old value."""

    decay: float = 0.9
    elementwise = True

    def slots(self):
        names = "last", "older", "mean", "twin", "sum", "reset", "unused"
        return {name: Slot(0.25) for name in names}

    def apply(self, g, slots, scalars, leaf):
        oldest, mean, old_sum = slots["older"], slots["mean"], slots["sum"]
        slots["sum"] = old_sum + g
        slots["older"] = slots["last"]
        slots["last"] = g
        slots["mean"] = slots["twin"] = self.decay * mean + jnp.tanh(g)
        slots["reset"] = jnp.zeros_like(g)
        # A division ends a kernel's loop, so the old sum is read after the new one is known.
        ratio = jnp.log(2 + slots["mean"] ** 2) / jnp.exp(jnp.abs(oldest))
        return ratio + mean * leaf.param + old_sum


@pytest.mark.parametrize("use_step", [True, sweep(False)])
def test_a_users_rule(use_step):
    params, grads = problem(steps=4, shapes={"w": (9, 70), "b": (36,)})
    assert_steps_agree(chain(Lookback(), gradtx.scale(-0.1)), params, grads, use_step)


class Weighted(gradtx.Rule):
    """Multiplies by constants that vary along some axes, and keeps a number for each row."""

    axes: tuple

    def slots(self):
        return {"sum": Slot()}

    def apply(self, g, slots, scalars, leaf):
        shape = [n if axis in self.axes else 1 for axis, n in enumerate(g.shape)]
        weights = 2.0 ** (np.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 5)
        slots["sum"] = slots["sum"] + g * weights
        return slots["sum"]


@pytest.mark.parametrize("axes", [(0,), (0, 1), (0, 1, 2), (1,), (2,), (0, 2)])
def test_a_rule_that_broadcasts(axes):
    fits = axes == tuple(range(len(axes)))
    params, grads = problem(shapes=(3, 3, 3))
    assert_steps_agree(Weighted(axes), params, grads, strict=fits, exact=True, kernels=fits)


class RowClock(gradtx.Rule):
    """Its slot happens to have the shape of a narrow leaf's blocks."""

    def slots(self):
        return {"clock": Slot(1.0, shape=lambda shape: (shape[0], 1))}

    def apply(self, g, slots, scalars, leaf):
        slots["clock"] = slots["clock"] + 1
        return g


def test_a_slot_with_a_number_for_each_row():
    assert_steps_agree(RowClock(), *problem(shapes=[(5, 20), (5, 32)]), exact=True)


PIECE = 2**16
RAGGED = [(), (1,), (1, 1), (31,), (33,), (7, 1), (3, 4), (2, 3, 31), (5, 32), (4, 33), (1, 65)]
RAGGED += [(PIECE - 1,), (PIECE,), (PIECE + 1,), (2049, 32), (4001, 33), (3, PIECE + 37)]
RAGGED += [(2, PIECE - 1), (2, PIECE + 32)]


@pytest.mark.parametrize(
    ("tx", "dtype", "use_step", "donate"),
    [
        (EXACT, "float32", True, True),
        (EXACT, "float32", False, False),
        (EXACT_LEAN, "bfloat16", True, True),
        sweep(EXACT_LEAN, "bfloat16", True, False),
        sweep(EXACT_LEAN, "float16", False, True),
    ],
)
def test_ragged_shapes_have_the_same_bits(tx, dtype, use_step, donate):
    assert_steps_agree(tx, *problem(dtype, 2, RAGGED), use_step, exact=True, donate=donate)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_norm_counts_each_element_once(dtype):
    shapes = [*RAGGED, (4095,), (4097,), *[(3,)] * 50]
    rng, tx = np.random.default_rng(0), fuse(CLIP)
    grads = [rng.choice([-1, 1, 2], shape).astype(jnp.dtype(dtype)) for shape in shapes]
    update = jax.jit(lambda g: tx.update(g, tx.init(g))[1]).lower(grads).compile()
    assert len(kernel_calls(update)) == 2
    total = sum(np.sum(g.astype(np.float32) ** 2) for g in grads)  # Whole numbers, so exact.
    assert gradtx.metrics(update(grads))["grad_norm"] == np.sqrt(total)


@pytest.mark.device
@pytest.mark.sweep
def test_the_noise_is_the_hosts_with_a_kernel_and_without():
    params, grads = jax.device_get(problem("bfloat16", 3, (3, 128, 256)))
    with on_host():
        expected = train(EXACT_LEAN, params, grads, use_step=True)
    for tx in EXACT_LEAN, fuse(EXACT_LEAN):
        found = train(tx, params, grads, use_step=True)
        for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            assert np.mean(np.asarray(x) != np.asarray(y)) <= 1e-3


@pytest.mark.device
def test_a_kernel_runs_on_this_device():
    """Without one, the device's tests of `fused` would only repeat those of XLA's code."""
    target = {"cpu": "custom_call @gradtx_", "tpu": "tpu_custom_call"}.get(jax.default_backend())
    if target is None:
        pytest.skip("`fused` has kernels only for CPUs and TPUs. Here it runs XLA's code.")
    tx, params = fuse(EXACT_LEAN), random_tree(0, (3, 128, 256), jnp.bfloat16)
    assert target in jax.jit(tx.step).lower(params, tx.init(params), params).as_text()


def test_many_leaves_keep_their_own_arrays_and_noise():
    calls = assert_steps_agree(EXACT_LEAN, *problem("bfloat16", 2, [(2, 5)] * 25), exact=True)
    assert len(calls) == 3


ALIASED = {
    "grads are params": lambda tx, p, s: tx.step(p, s, p),
    "grads are other params": lambda tx, p, s: tx.step(p[::-1], s, p),
    "grads are other slots": lambda tx, p, s: tx.step(
        [x for x in jax.tree.leaves(s) if x.ndim][::-1], s, p
    ),
    "tied params": lambda tx, p, s: tx.step([p[1], 2 * p[1]], s, [p[0], p[0]]),
    "a new state": lambda tx, p, s: tx.step([2 * x for x in p], tx.init(p), p),
    "old values are kept": lambda tx, p, s: (tx.step([2 * x for x in p], s, p), p, s),
    "two steps from one state": lambda tx, p, s: [
        tx.step([k * x for x in p], s, p) for k in (2, 4)
    ],
}


@pytest.mark.parametrize("donate", [(), (0, 1)])
@pytest.mark.parametrize("name", ALIASED)
def test_an_array_that_is_used_twice_is_not_overwritten_early(name, donate):
    def arguments():
        params, slots = (random_tree(seed, [(300,)] * 2) for seed in (0, 1))
        return params, jax.tree.map(lambda x: slots.pop() if x.ndim else x, EXACT.init(params))

    run = jax.jit(functools.partial(ALIASED[name], fuse(EXACT)), donate_argnums=donate)
    run = run.lower(*arguments()).compile()
    assert kernel_calls(run)
    expected = jax.jit(functools.partial(ALIASED[name], EXACT))(*arguments())
    assert_same_bits(run(*arguments()), expected)


def test_two_slots_that_start_as_one_array():
    tx, (params, grads) = MAIN, problem()

    def first_step(tx):
        state = tx.init(params)
        state["adam"]["nu"] = state["adam"]["mu"]
        return tx.step(at(grads, 0), state, params)

    results = [jax.jit(functools.partial(first_step, x))() for x in (fuse(tx), tx)]
    assert_agree(*results, (params, tx.init(params)))


ALIKE = {"a": (6, 37), "b": (6, 37), "c": (6, 37), "u": (5,), "v": (5,), "s": (), "t": ()}
WRAPPED = {
    "accumulate": chain(gradtx.accumulate(2), EXACT_LEAN),
    "packed": chain(gradtx.packed(), EXACT_LEAN),
    "lazy_rows": chain(gradtx.lazy_rows(), EXACT_LEAN),
    "groups": gradtx.partition({0: EXACT_LEAN, 1: EXACT}, {0: select("[au]")}, default=1),
}


@pytest.mark.mostly_swept("packed", "groups")
@pytest.mark.parametrize("name", WRAPPED)
def test_wrappers_have_the_same_bits(name):
    params, grads = problem("bfloat16", 4, ALIKE)
    grads["a"][1:, ::2] = 0
    assert_steps_agree(WRAPPED[name], params, grads, exact=True)


@pytest.mark.sweep
def test_fused_may_stand_anywhere_in_a_chain():
    params, grads = problem(shapes=ALIKE)
    front, fused = gradtx.accumulate(2), gradtx.fused(strict=True)
    expected = train(chain(front, EXACT), params, grads, use_step=True)[0]
    for tx in chain(front, fused, EXACT), chain(fused, front, fused, EXACT):
        assert_same_bits(train(tx, params, grads, use_step=True)[0], expected)


@pytest.mark.parametrize("count", [0, 1, 5])
@pytest.mark.parametrize("tx", [gradtx.sgd(0.5), MAIN], ids=["no slots", "slots"])
def test_rows(tx, count):
    params, grads = problem(shapes={"table": (9, 8), "w": (5,)})
    ids = np.random.default_rng(0).integers(0, 10, (3, count))
    grads["table"] = Rows(ids, grads["table"][:, :count])
    assert_steps_agree(tx, params, grads, strict=False)


@pytest.mark.parametrize("use_step", [True, sweep(False)])
def test_under_scan(use_step):
    params, grads = problem(steps=20)
    actual, expected = (train(tx, params, grads, None, use_step) for tx in (fuse(EXACT), EXACT))
    assert_same_bits(actual, expected)


@pytest.mark.parametrize(
    ("mapping", "shard_state", "pack"),
    [
        ("shard_map", True, False),
        *(sweep("shard_map", *x) for x in [(True, True), (False, True), (False, False)]),
        *(sweep("pmap", *x) for x in [(True, True), (True, False), (False, False)]),
    ],
)
def test_on_replicas(mapping, shard_state, pack):
    """Three replicas do not divide these leaves, so the shards have padding."""
    shapes = {"a": (5, 37), "b": (5, 37), "u": (2,), "s": ()}
    params, grads = problem("bfloat16", 2, shapes, lead=(3,))
    mesh = Mesh(np.array(jax.devices()[:3]), ("i",))
    front = gradtx.data_parallel("i", shard_state=shard_state)
    tx = chain(front, gradtx.skip_nonfinite(), gradtx.packed() if pack else chain(), EXACT_LEAN)

    def trained(tx):
        if mapping == "pmap":
            run = jax.pmap(lambda g: train(tx, params, g, use_step=True), "i", in_axes=1)
        else:
            placed = jax.device_put(params, NamedSharding(mesh, P()))
            specs = jax.tree.map(lambda s: s.spec, gradtx.state_shardings(tx, placed))

            @jax.jit
            @jax.shard_map(mesh=mesh, in_specs=P(None, "i"), out_specs=(P(), specs), check_vma=True)
            def run(grads):
                return train(tx, params, at(grads, np.s_[:, 0]), use_step=True)

        run = run.lower(grads).compile()
        return jax.device_get(run(grads)), kernel_calls(run)

    (actual, calls), (expected, _) = trained(fuse(tx)), trained(tx)
    assert len(set(calls)) >= 2  # The norm's and the update's.
    assert_same_bits(actual[0], expected[0])
    assert_agree(actual[1], expected[1], expected[1])


def test_on_a_users_shards():
    mesh, specs = Mesh(np.array(jax.devices()[:2]), ("i",)), {"w": P("i"), "b": P()}
    params, grads = problem(steps=1, shapes={"w": (6, 37), "b": (5,)})

    def stepped(tx):
        @jax.jit
        @jax.shard_map(mesh=mesh, in_specs=(specs, specs), out_specs=specs)
        def run(params, grads):
            return tx.step(grads, tx.init(params), params)[0]

        return run(params, at(grads, 0))

    assert_agree(stepped(fuse(MAIN)), stepped(MAIN), params)


def test_checkpoints_move_between_fused_and_unfused(tmp_path):
    params, grads = problem("bfloat16", 3, {"w": (2, 5)})
    expected, state = train(EXACT_LEAN, params, grads, use_step=True), None
    for i, tx in enumerate([fuse(EXACT_LEAN), EXACT_LEAN, fuse(EXACT_LEAN)]):
        if i:
            state = gradtx.load_state(tmp_path / "state", tx, params)
        params, state = train(tx, params, at(grads, np.s_[i : i + 1]), state, use_step=True)
        gradtx.save_state(tmp_path / "state", tx, state, params)
    assert_same_bits((params, state), expected)
