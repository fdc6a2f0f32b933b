"""The parameter trees that the benchmarks run on, as shapes, and random values for them."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

PyTree = Any


def gpt(layers: int, width: int, vocabulary: int, context: int) -> PyTree:
    """The shapes of a GPT-2 style transformer: twelve leaves a layer, and four more."""

    def block() -> PyTree:
        return {
            "norm1": _norm(width),
            "qkv": _dense(width, 3 * width),
            "out": _dense(width, width),
            "norm2": _norm(width),
            "fc": _dense(width, 4 * width),
            "proj": _dense(4 * width, width),
        }

    return {
        "tokens": _leaf(vocabulary, width),
        "positions": _leaf(context, width),
        "blocks": [block() for _ in range(layers)],
        "norm": _norm(width),
    }


def scanned(shapes: PyTree) -> PyTree:
    """A `gpt` tree with its layers stacked along a first axis, as for `lax.scan` over them."""
    blocks = shapes["blocks"]
    return shapes | {"blocks": jax.tree.map(lambda x: _leaf(len(blocks), *x.shape), blocks[0])}


def mlp(*widths: int) -> PyTree:
    return [_dense(*pair) for pair in itertools.pairwise(widths)]


def random_like(shapes: PyTree, seed: int = 0, scale: float = 0.02) -> PyTree:
    """Normal values, drawn by NumPy so that nothing has to compile."""
    rng = np.random.default_rng(seed)

    def draw(x: Any) -> jax.Array:
        values = scale * rng.standard_normal(x.shape, np.float32)
        return jax.device_put(values.astype(x.dtype, copy=False))

    return jax.tree.map(draw, shapes)


def gradients(shapes: PyTree, count: int = 2) -> list[PyTree]:
    """Gradients of norm 2, 8, 32 and so on.

    Adam cannot tell a gradient from a multiple of it. Only norms that differ from step to step
    show whether a contender clips.
    """
    unit = size(shapes) ** -0.5
    return [random_like(shapes, 1 + i, 2 * 4**i * unit) for i in range(count)]


def with_dtype(shapes: PyTree, dtype: Any) -> PyTree:
    return jax.tree.map(lambda x: x.update(dtype=jnp.dtype(dtype)), shapes)


def size(tree: PyTree) -> int:
    return sum(math.prod(x.shape) for x in jax.tree.leaves(tree))


def nbytes(tree: PyTree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _leaf(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _dense(inputs: int, outputs: int) -> PyTree:
    return {"kernel": _leaf(inputs, outputs), "bias": _leaf(outputs)}


def _norm(width: int) -> PyTree:
    return {"scale": _leaf(width), "bias": _leaf(width)}


TREES = {
    "gpt2": gpt(12, 768, 50257, 1024),  # 148 leaves, 124M parameters
    "gpt30": gpt(6, 512, 20000, 1024),  # 76 leaves, 29.7M
    "small": gpt(5, 256, 1000, 64),  # 64 leaves, 4.2M
    "deep": gpt(84, 32, 256, 64),  # 1,012 leaves, 1.1M
    "deeper": gpt(843, 32, 256, 64),  # 10,120 leaves, 10.7M
    "gpt7b": gpt(32, 4096, 131072, 4096),  # 388 leaves, 7.0B
    "mlp": mlp(784, 256, 256, 10),  # 6 leaves, 269K
    "table": _leaf(1_000_000, 64),
}
ROWS_PER_STEP = 4096  # Random ids into the table.

# Stand-ins under the same names, to try a benchmark out in seconds.
TINY_TREES = dict.fromkeys(TREES, gpt(1, 32, 256, 64)) | {
    "mlp": mlp(8, 8, 8, 2),
    "table": _leaf(10_000, 8),
}
