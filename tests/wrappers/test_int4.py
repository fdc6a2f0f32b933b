"""4-bit state. The suites over `tests/cases.py` cover it too."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import gradtx
from gradtx import chain
from gradtx._storage.formats import Blocks
from gradtx._storage.nibbles import Nibbles
from tests.helpers import (
    abstract,
    assert_same_bits,
    collectives,
    gradients,
    nbytes,
    random_tree,
    train,
)
from tests.kernels import assert_steps_agree
from tests.optimizers.test_fine_slots import steps

pytestmark = pytest.mark.optimized

INT4 = gradtx.compress_state("int4")
BOTH = pytest.mark.parametrize("nonnegative", [False, True], ids=["signed", "nonnegative"])


def format_for(x, nonnegative):
    return Nibbles.for_slot(x.shape, nonnegative).for_rows_of(x.shape[-1])


def noise_like(x, seed=0):
    return np.random.default_rng(seed).integers(0, 2**32, x.shape, np.uint32)


@pytest.mark.device
@BOTH
@pytest.mark.parametrize("width", [5, 64, 99])
def test_encoding_what_was_decoded_gives_the_same_bits(nonnegative, width):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, width)) * 10.0 ** rng.uniform(-42, 36, (2000, 1))
    x = np.float32((abs(x) if nonnegative else x) * (rng.random(x.shape) < 0.8))
    format = format_for(x, nonnegative)
    encode, decode = jax.jit(format.encode), jax.jit(format.decode)
    encoded = encode(x, noise_like(x))
    assert encoded[0].shape == (2000, -(-width // 2))
    values = decode(encoded).astype(format.exact_dtype)
    assert_same_bits(values.astype(jnp.float32), decode(encoded))
    for noise in None, noise_like(x, 1), 0 * noise_like(x), ~(0 * noise_like(x)):
        assert_same_bits(encode(values, noise), encoded)


@pytest.mark.device
@BOTH
def test_rounding_is_right_on_average_and_ends_near(nonnegative):
    row = np.float32([1.0, 0.99, 0.93, 0.5, 0.31, 0.1, 0.02, 0.0]) * 1.37
    x = np.tile(row if nonnegative else row * np.float32([1, -1] * 4), (2**16, 1))
    format = format_for(x, nonnegative)
    found = np.asarray(jax.jit(lambda x, n: format.decode(format.encode(x, n)))(x, noise_like(x)))
    error = np.float64(found) - x
    assert (abs(error.mean(0)) <= 4 * error.std(0) / len(x) ** 0.5).all()
    assert (abs(error) <= (row / 2 if nonnegative else 1.07 * row[0] / 7)).all()


@BOTH
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_what_is_not_finite_stays_so(nonnegative, bad):
    x = jnp.ones((1, 64)).at[0, 3].set(bad)
    format = format_for(x, nonnegative)
    found = format.decode(format.encode(x))
    np.testing.assert_array_equal(found[0, 3], bad)
    np.testing.assert_allclose(found[0, 32:], 1, 0.04)


@pytest.mark.parametrize("format", [Blocks(True), Blocks(False), Blocks(False, bits=4)], ids=repr)
def test_a_code_does_not_wrap_if_the_scale_came_from_a_value_just_below(format, monkeypatch):
    monkeypatch.setattr("gradtx._backends.tiles.gradtx_block_max", lambda x: x[..., :1] - 1)
    assert (format.decode(format.encode(jnp.ones((1, 4)))) >= 0.75).all()


RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=(1000, 8, 64)).astype(np.float32)
STREAMS = {
    "steady": 1 + NOISE / 10,
    "uneven": NOISE * np.exp(2 * RNG.normal(size=(8, 64)), dtype=np.float32),
    "spikes": NOISE * np.where(RNG.random(NOISE.shape) < 2e-4, 1e6, 1).astype(np.float32),
    "sparse": NOISE * (RNG.random(NOISE.shape) < 0.02),
}


@pytest.mark.mostly_swept("adam", "adamax")
@pytest.mark.parametrize(
    "name", ["adam", "nadam", "adamax", "amsgrad", "adagrad", "rmsprop", "adan", "ademamix", "yogi"]
)
def test_no_element_takes_a_huge_step(name):
    tx = getattr(gradtx, name)(1.0)
    # The streams lie side by side, and share no block.
    grads = np.stack(list(STREAMS.values()), axis=1)
    exact, rough = (abs(steps(x, grads)).max((0, 2, 3)) for x in (tx, chain(INT4, tx)))
    assert (rough < 3 * exact).all(), dict(zip(STREAMS, rough / exact, strict=True))


def test_follows_float32_on_any_shape():
    shapes = [(), (70,), (3, 33), (5, 2), (7, 5), (2, 3, 64)]
    start, grads = random_tree(0, shapes), jax.tree.map(lambda g: g + 0.5, gradients(300, shapes))
    exact, rough = (train(chain(*x, gradtx.adam(1e-2)), start, grads)[0] for x in ((), (INT4,)))
    for x, y, origin in zip(rough, exact, start, strict=True):
        assert np.linalg.norm(x - y) < 0.2 * np.linalg.norm(y - origin)


def test_a_first_value_fills_both_halves_of_each_byte():
    tx, params = chain(INT4, gradtx.adagrad(0.1, 0.5)), {"w": jnp.ones((2, 7))}
    arrays = gradtx.export_state(tx, tx.init(params), params)
    assert (arrays["adagrad/sum_of_squares/w"] == 0.5).all()
    assert_same_bits(gradtx.import_state(tx, arrays, params), tx.init(params))


@pytest.mark.parametrize(
    ("tx", "size"),
    [(gradtx.adamw(1.0), 1.094), (gradtx.muon(1.0), 1.031), (gradtx.lion(1.0), 1.031)],
    ids=["adamw", "muon", "lion"],
)
def test_bytes_a_parameter(tx, size):
    state = jax.eval_shape(chain(INT4, tx).init, abstract((1024, 1024)))
    assert nbytes(state) / 2**20 == pytest.approx(size, abs=1e-3)


@pytest.mark.sweep
def test_the_kernel_takes_any_width():
    shapes = {str(shape): shape for shape in [(3, 5), (2, 3, 64), (9, 300), (2100, 67), (4, 129)]}
    params, grads = random_tree(0, shapes, jnp.bfloat16), gradients(3, shapes, jnp.bfloat16)
    assert_steps_agree(chain(INT4, gradtx.adamw(1e-2)), params, grads)


@pytest.mark.mostly_swept("fused")
@pytest.mark.parametrize("name", ["auto", "explicit", "fused"])
def test_a_sharded_leaf_needs_no_collective_and_gets_the_same_bits(name):
    kind = AxisType.Auto if name == "auto" else AxisType.Explicit
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind, kind), devices=jax.devices()[:4])
    plain = chain(INT4, gradtx.sgd(0.5, momentum=0.5))
    tx = chain(gradtx.fused(strict=True), plain) if name == "fused" else plain
    whole = random_tree(0, (8, 128))
    params = jax.device_put(whole, NamedSharding(mesh, jax.P("x", "y")))
    state = tx.init(params)
    assert state["trace"]["trace"][0].sharding.shard_shape((8, 64)) == (4, 32)
    compiled = jax.jit(tx.step).lower(params, state, params).compile()
    assert collectives(compiled) == []
    assert_same_bits(
        compiled(params, state, params), jax.jit(plain.step)(whole, plain.init(whole), whole)
    )


@pytest.mark.parametrize(("width", "names"), [(256, ("x", "y")), (6, ("x", None))])
def test_the_codes_keep_flaxs_annotation_where_it_is_sure_to_divide_them(width, names):
    params = nn.Partitioned(jnp.ones((4, width)), ("x", "y"))
    codes, scales = chain(INT4, gradtx.adam(0.1)).init(params)["adam"]["mu"]
    assert (codes.names, scales.names) == (names, ("x", None))
