import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx import chain, compress_state
from gradtx._storage.formats import Blocks
from tests.helpers import (
    abstract,
    assert_close,
    assert_same_bits,
    gpt_shapes,
    gradients,
    nbytes,
    random_tree,
    train,
)

pytestmark = pytest.mark.optimized


@pytest.mark.mostly_swept("tx1-*")
@pytest.mark.device
@pytest.mark.parametrize(
    ("tx", "spread"),
    [
        (chain(compress_state("bfloat16"), gradtx.trace(0.999)), 0.02),
        (chain(compress_state("int8"), gradtx.trace(0.999)), 0.6),
        (gradtx.trace(0.999, accumulator_dtype=jnp.bfloat16), 0.02),
    ],
)
def test_a_slow_average_keeps_decaying(tx, spread):
    grads = jnp.zeros((3001, 32, 128)).at[0].set(1)
    _, state = train(tx, grads[0], grads)
    final = np.asarray(tx.update(grads[1], state)[0])
    assert final.mean() == pytest.approx(0.0497, rel=0.03)
    assert final.std() < spread * 0.0497


@pytest.mark.mostly_swept("int8-*")
@pytest.mark.parametrize(("dtype", "tol"), [("bfloat16", 0.02), ("int8", 0.1)])
def test_follows_float32_on_any_shape(dtype, tol):
    shapes = [(), (1,), (70,), (3, 33), (5, 2), (2, 3, 64)]
    start, grads = random_tree(0, shapes), gradients(300, shapes)
    grads = jax.tree.map(lambda g: g + 0.5, grads)
    exact, _ = train(gradtx.adam(1e-2), start, grads)
    rough, _ = train(chain(compress_state(dtype), gradtx.adam(1e-2)), start, grads)
    for x, y, origin in zip(rough, exact, start, strict=True):
        assert np.linalg.norm(x - y) < tol * np.linalg.norm(y - origin)


@pytest.mark.mostly_swept("100000000.0")
@pytest.mark.parametrize("outlier", [1e2, 1e4, 1e8, 1e14])
def test_an_outlier_does_not_launch_its_neighbours(outlier):
    tx = chain(compress_state("int8"), gradtx.scale_by_adam(eps=1e-30))
    grads = gradients(200, (2, 32)).at[50, :, 0].set(outlier)

    def body(state, g):
        updates, state = tx.update(g, state)
        return state, (updates, state["adam"]["nu"][0])

    updates, codes = jax.lax.scan(body, tx.init(grads[0]), grads)[1]
    assert np.abs(updates[..., 1:]).max() < 1.6
    assert codes.min() > 0


@pytest.mark.device
@pytest.mark.parametrize("signed", [True, False])
def test_encoding_is_exact_on_its_own_values_and_close_on_others(signed):
    rng, codec = np.random.default_rng(0), Blocks(signed)
    x = rng.uniform(0.01, 1, (50, 45)) * 10.0 ** rng.integers(-30, 30, (50, 1))
    x = jnp.array(x * rng.choice([-1 if signed else 1, 0, 1], x.shape), jnp.float32)
    encoded = codec.encode(x)
    np.testing.assert_allclose(codec.decode(encoded), x, rtol=1 / 16)
    noise = jnp.array(rng.integers(0, 2**32, x.shape, np.uint32))
    assert_same_bits(codec.encode(codec.decode(encoded).astype(codec.exact_dtype), noise), encoded)


def test_mu_dtype_follows_optax():
    start, grads = random_tree(), gradients(50)
    params, state = train(gradtx.adam(1e-2, mu_dtype=jnp.bfloat16), start, grads)
    assert state["adam"]["mu"]["gain"].dtype == jnp.bfloat16
    assert_close(params, train(optax.adam(1e-2, mu_dtype=jnp.bfloat16), start, grads)[0], 3e-3)


@pytest.mark.parametrize(
    ("rounder", "limit"), [(gradtx.master_weights(24), 7.15), (gradtx.stochastic_rounding(), 6.15)]
)
def test_bytes_per_parameter(rounder, limit):
    params = abstract(gpt_shapes(12, 768, 50257, 1024), jnp.bfloat16)
    state = jax.eval_shape(chain(rounder, compress_state("int8"), gradtx.adamw(1e-3)).init, params)
    assert (2 * nbytes(params) + nbytes(state)) / (nbytes(params) / 2) <= limit


@pytest.mark.parametrize("packing", ["none", "before", "after"])
def test_a_mask_chooses_the_leaves_to_compress(packing):
    params = random_tree(0, {"a": (4, 32), "b": (4, 32), "c": (4, 32)})
    stages = [gradtx.compress_state("int8", gradtx.select("[ab]")), gradtx.adam(0.1)]
    if packing != "none":
        stages.insert(int(packing == "after"), gradtx.packed())
    grads = jax.tree.map(lambda x: jnp.stack([x, x + 1]), params)
    found, state = train(gradtx.chain(*stages), params, grads)
    assert state["adam"]["mu"]["a"][0].dtype == jnp.int8
    assert state["adam"]["mu"]["c"].dtype == jnp.float32
    np.testing.assert_allclose(found["c"], train(stages[-1], params, grads)[0]["c"], rtol=1e-5)


@pytest.mark.parametrize("share", [0.01, 0.5, 0.95])
def test_what_lies_below_the_least_code_can_be_rounded_without_bias(share):
    codec, small = Blocks(signed=True, keeps_small=True), share * 1.125 * 2.0**-15
    x = jnp.full((4096, 32), small).at[:, 0].set(1)
    noise = jnp.array(np.random.default_rng(0).integers(0, 2**32, x.shape, np.uint32))
    found = np.asarray(codec.decode(codec.encode(x, noise)), float)[:, 1:]
    assert abs(found.mean() - small) < 4 * found.std() / found.size**0.5
