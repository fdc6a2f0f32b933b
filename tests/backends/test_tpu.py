"""The TPU's kernels, run by Pallas's interpreter and lowered for a TPU, without libtpu."""

import functools

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from gradtx._backends.cpu import calls as cpu
from gradtx._backends.tpu import calls as tpu
from gradtx._backends.tpu import tiling
from tests.helpers import abstract, assert_close, assert_same_bits, gradients, random_tree, train

INT8, STOCHASTIC = gradtx.compress_state("int8"), gradtx.stochastic_rounding()
MASTER_24, MASTER_32 = gradtx.master_weights(24), gradtx.master_weights()
ADAMW = gradtx.adamw(1e-2, weight_decay=0.1)
# Its products are exact, so no choice of a compiler's can change a bit.
EXACT = gradtx.sgd(2.0**-7, momentum=0.5)


@pytest.fixture
def interpreted(monkeypatch):
    """Runs the TPU's kernels in place of the CPU's."""
    monkeypatch.setattr(cpu, "runner", functools.partial(tpu.runner, interpret=True))
    monkeypatch.setattr(cpu, "check", lambda kernel: None)
    monkeypatch.setattr(cpu, "can_sum", lambda operands: False)


def fused_and_not(stages, shapes, dtype=jnp.bfloat16):
    params, grads = random_tree(0, shapes, dtype), gradients(3, shapes, dtype)
    chains = gradtx.chain(gradtx.fused(strict=True), *stages), gradtx.chain(*stages)
    return [train(tx, params, grads, use_step=True) for tx in chains]


def kernels_on_tpu(stages, shape, dtype=jnp.bfloat16, strict=True):
    tx, params = gradtx.chain(gradtx.fused(strict), *stages), {"w": abstract(shape, dtype)}
    export = jax.export.export(jax.jit(tx.step), platforms=["tpu"])
    return export(params, jax.eval_shape(tx.init, params), params).mlir_module().count("tpu_custom")


@pytest.mark.mostly_swept("a partial block")
@pytest.mark.parametrize(
    "shape",
    [(2, 136, 1280), (256, 1100), (130, 1000), (2, 3, 8, 128), (600 * 128,)],
    ids=["several tiles", "transposed", "a partial block", "four axes", "a vector"],
)
def test_a_kernel_has_the_unfused_chains_noise(interpreted, shape):
    assert_same_bits(*fused_and_not([STOCHASTIC, INT8, EXACT], shape))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "shape",
    [(2, 136, 1280), (256, 1100), (130, 1000), (600 * 128,)],
    ids=str,
)
def test_a_kernel_sums_the_tracked_norms(interpreted, shape):
    stages = [gradtx.track_norms(stacked=len(shape) > 1), STOCHASTIC, INT8, EXACT]
    (_, fused), (_, plain) = fused_and_not(stages, shape)
    assert_close(fused["track_norms"], plain["track_norms"])
    assert kernels_on_tpu(stages, shape) == kernels_on_tpu(stages[1:], shape)


@pytest.mark.sweep
def test_each_member_of_a_stack_has_its_own_noise(interpreted):
    shapes = dict.fromkeys("abc", (8, 128))
    assert_same_bits(*fused_and_not([gradtx.packed(), STOCHASTIC, INT8, EXACT], shapes))


@pytest.mark.mostly_swept("24")
@pytest.mark.parametrize(
    "stages", [[STOCHASTIC, INT8], [MASTER_32], [MASTER_24, INT8]], ids=["int8", "32", "24"]
)
def test_adamw_agrees_with_the_unfused_chain(interpreted, stages):
    actual, expected = map(jax.tree.leaves, fused_and_not([*stages, ADAMW], (16, 256)))
    for x, y in zip(actual, expected, strict=True):
        assert x.dtype == y.dtype
        # A float32 that differs in its last bit may, rarely, be rounded the other way.
        close = np.isclose(np.asarray(x, float), np.asarray(y, float), rtol=1e-5, atol=5e-7)
        assert close.mean() > 0.995


@pytest.mark.sweep
@pytest.mark.parametrize("stages", [[STOCHASTIC, INT8], [MASTER_24, INT8], [MASTER_32]])
def test_a_skipped_step_changes_no_bit(interpreted, stages):
    tx = gradtx.chain(gradtx.fused(strict=True), gradtx.skip_nonfinite(), *stages, ADAMW)
    params, grads = (random_tree(seed, (8, 128), jnp.bfloat16) for seed in (0, 1))
    step = jax.jit(tx.step)
    params, state = step(grads, tx.init(params), params)
    new_params, new_state = step(grads.at[3, 5].set(jnp.nan), state, params)

    def arrays(*trees):
        return [x for x in jax.tree.leaves(trees) if x.ndim]

    assert_same_bits(arrays(new_params, new_state), arrays(params, state))


class Probe(gradtx.Rule):
    """Its update is a function of the gradient."""

    case: tuple  # A bare function would be taken for a schedule.
    elementwise = True

    def slots(self):
        return {"last": gradtx.Slot()}

    def apply(self, g, slots, scalars, leaf):
        slots["last"] = self.case[0](g).astype(jnp.float32)
        return slots["last"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.view(jnp.uint32).astype(jnp.float32),
        lambda x: jnp.maximum(x.view(jnp.uint32), np.uint32(2**30)) > np.uint32(2**31 + 5),
        lambda x: (x * 100).astype(jnp.int8) * np.int8(3),
        lambda x: (x * 100).astype(jnp.uint8) - np.uint8(7),
        lambda x: jax.lax.reduce_precision(x * 2.0**15, 5, 10),
        lambda x: jax.lax.reduce_precision(x * 2.0**-13, 5, 2),
        lambda x: jnp.where(x > 0, x > 1, jnp.isfinite(x)),
        lambda x: x * (abs(x) < 1e3),
    ],
)
def test_narrow_and_unsigned_arithmetic_is_xlas(interpreted, function):
    g = random_tree(0, (8, 128)).at[0, :3].set(jnp.array([jnp.nan, jnp.inf, -jnp.inf]))
    chains = gradtx.chain(gradtx.fused(strict=True), Probe((function,))), Probe((function,))
    np.testing.assert_array_equal(*(jax.jit(tx.step)(g, tx.init(g), g)[0] for tx in chains))


@pytest.mark.parametrize("stages", [[STOCHASTIC, INT8], [MASTER_32], [MASTER_24, INT8]])
def test_block_formats_and_master_weights_get_a_kernel(stages):
    assert kernels_on_tpu([*stages, ADAMW], (50257, 768)) == 1


def bytes_of_tiles(stages, shape, monkeypatch):
    """What Pallas holds on the chip: two of each operand's and each result's tile."""
    sizes, on_tile = [], tpu._Call._on_tile

    def measured(self, integers, floats, *refs):
        sizes.append(sum(2 * x.size * x.dtype.itemsize for x in refs))
        on_tile(self, integers, floats, *refs)

    monkeypatch.setattr(tpu._Call, "_on_tile", measured)
    assert kernels_on_tpu(stages, shape)
    return max(sizes)


MANY_SLOTS = [MASTER_32, gradtx.ema(0.5), gradtx.adan(1e-2), gradtx.average_params(0.9)]


@pytest.mark.mostly_swept("shape0")
@pytest.mark.parametrize("shape", [(1024, 4096), (1024, 992), (2**20,)])
def test_tiles_take_half_the_smallest_chips_memory_at_most(shape, monkeypatch):
    assert bytes_of_tiles(MANY_SLOTS, shape, monkeypatch) <= 8 * 2**20


def test_narrower_tiles_give_the_same_result(interpreted, monkeypatch):
    monkeypatch.setattr(tiling, "_BUDGET", 2**20)
    assert_same_bits(*fused_and_not([STOCHASTIC, INT8, EXACT], (136, 992)))


def test_operands_that_fit_no_tile_go_to_xla(monkeypatch):
    monkeypatch.setattr(tiling, "_BUDGET", 2**20)
    with pytest.raises(ValueError, match="'w' has no kernel, because .* TPU's on-chip memory"):
        kernels_on_tpu([MASTER_32, ADAMW], (1024, 4096))


def test_xla_keeps_what_it_does_as_well():
    assert kernels_on_tpu([ADAMW], (1024, 4096), jnp.float32) == 0
    assert kernels_on_tpu([STOCHASTIC, ADAMW], (1024, 4096)) == 0
    assert kernels_on_tpu([MASTER_24, INT8, ADAMW], (64, 64)) == 0


@pytest.mark.parametrize(
    ("shape", "dtype", "reason"),
    [
        ((1024, 4096), jnp.float16, "no float16"),
        ((2**20 + 1,), jnp.bfloat16, "a multiple of 128"),
        ((1024, 16, 64), jnp.bfloat16, "a leading axis"),
    ],
)
def test_what_a_kernel_cannot_take_goes_to_xla_with_a_reason(shape, dtype, reason):
    assert kernels_on_tpu([MASTER_32, ADAMW], shape, dtype, strict=False) == 0
    with pytest.raises(ValueError, match=f"'w' has no kernel, because .*{reason}"):
        kernels_on_tpu([MASTER_32, ADAMW], shape, dtype)
