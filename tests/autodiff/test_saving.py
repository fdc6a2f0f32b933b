"""`value_and_step` saves memory wherever the manual says so, by the CPU's compiler."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding

import gradtx
from gradtx import chain
from tests.autodiff import models
from tests.helpers import nbytes

pytestmark = pytest.mark.optimized

ADAMW, CLIP = gradtx.adamw(1e-3), gradtx.clip_by_global_norm(1.0)
LAYERS, WIDTH = 24, 256


def share(tx, dtype=jnp.float32, scanned=True, on_mesh=False):
    """The step's temporaries, as a share of a float32 gradient."""
    params = jax.eval_shape(lambda: models.weights(layers=LAYERS, width=WIDTH))
    whole = nbytes(params)
    params = params if scanned else jax.eval_shape(models.unstacked, params)
    params = jax.tree.map(lambda x: x.update(dtype=dtype), params)
    arguments, devices = (params, jax.eval_shape(tx.init, params)), 4 if on_mesh else 1
    if on_mesh:
        mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("x", "y"))

        def place(x):
            is_matrix = x.ndim > 1 and x.shape[-2] >= WIDTH
            spec = jax.P(*[None] * (x.ndim - 2), "x", "y") if is_matrix else jax.P()
            return x.update(sharding=NamedSharding(mesh, spec))

        arguments = jax.tree.map(place, arguments)
    step = gradtx.value_and_step(models.rematerialised if scanned else models.unrolled, tx)
    options = {"out_shardings": (None, *jax.tree.map(lambda x: x.sharding, arguments))}
    compiled = step.jit(**options if on_mesh else {}).lower(*arguments, models.batch(0)).compile()
    return devices * compiled.memory_analysis().temp_size_in_bytes / whole


MUON = gradtx.muon(
    1e-2,
    muon_mask=gradtx.select("blocks/up", "blocks/down"),
    muon_weight_dimension_numbers=gradtx.MuonDimensionNumbers(-2, -1),
    shard_over=("x", "y"),
)
LEAN = chain(
    gradtx.fused(), gradtx.accumulate(4, "int8"), gradtx.compress_state("int8"), CLIP, ADAMW
)
CASES = {
    "fused, unrolled": lambda: share(chain(gradtx.fused(), ADAMW), scanned=False),
    "clip, unrolled, mesh": lambda: share(chain(CLIP, ADAMW), scanned=False, on_mesh=True),
    "clip, mesh": lambda: share(chain(CLIP, ADAMW), on_mesh=True),
    "shard_over": lambda: share(MUON, on_mesh=True),
    "bfloat16": lambda: share(chain(CLIP, ADAMW), jnp.bfloat16),
    "bfloat16, unrolled": lambda: share(ADAMW, jnp.bfloat16, scanned=False),
    "lean": lambda: share(LEAN, jnp.bfloat16),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_the_temporaries_are_a_small_part_of_a_gradient(name):
    assert CASES[name]() < 0.5


@pytest.mark.mostly_swept("4096")
@pytest.mark.parametrize("tokens", [8, 4096])
def test_a_clip_takes_a_second_pass_only_where_that_saves_memory(tokens):
    tx, params = chain(CLIP, ADAMW), models.unstacked(models.weights(layers=4, width=64))
    arguments = params, tx.init(params), models.batch(0, (tokens,))
    explanation = gradtx.value_and_step(models.unrolled, tx).explain(*arguments)
    assert explanation["blocks/0/up"].startswith("kept for its norm" if tokens > 8 else "released")
    assert explanation.bytes <= 1.01 * explanation.plain_bytes


@pytest.mark.mostly_swept("clip")
@pytest.mark.parametrize("name", ["plain", "clip", "accumulate"])
def test_large_unrolled_leaves_are_put_in_order_on_explicit_axes(name):
    first = {"plain": [], "clip": [CLIP], "accumulate": [gradtx.accumulate(2)]}[name]
    tx, rng = chain(*first, gradtx.sgd(0.1, 0.9)), np.random.default_rng(0)

    def loss(params, x):
        return jnp.mean(jnp.tanh(jnp.tanh(x @ params[0]) @ params[1]) ** 2)

    with jax.set_mesh(jax.make_mesh((2,), ("x",), (AxisType.Explicit,))):
        params = jax.device_put(list(rng.normal(size=(2, 256, 256)).astype("f") / 16), jax.P())
        x = jax.device_put(rng.normal(size=(4, 256)).astype("f"), jax.P("x"))
        steps = gradtx.value_and_step(loss, tx), models.plain_step(loss, tx)
        models.assert_alike(*(jax.jit(step)(params, tx.init(params), x) for step in steps))
