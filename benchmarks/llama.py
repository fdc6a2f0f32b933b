"""A Llama-style language model as plain functions, for the benchmarks of memory."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import workloads
from benchmarks.transformer import HEAD_WIDTH, through_layers
from benchmarks.workloads import PyTree

INIT_SCALE = 0.02


class Llama(NamedTuple):
    """A transformer with grouped queries, a gated MLP and a tied token table."""

    layers: int
    width: int
    key_width: int
    hidden: int
    vocabulary: int
    context: int

    def shapes(self, dtype: Any = jnp.float32, scanned: bool = True) -> PyTree:
        def array(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, dtype)

        def block(*stack: int) -> PyTree:
            return {
                "attention_norm": array(*stack, self.width),
                "query": array(*stack, self.width, self.width),
                "key": array(*stack, self.width, self.key_width),
                "value": array(*stack, self.width, self.key_width),
                "out": array(*stack, self.width, self.width),
                "mlp_norm": array(*stack, self.width),
                "gate": array(*stack, self.width, self.hidden),
                "up": array(*stack, self.width, self.hidden),
                "down": array(*stack, self.hidden, self.width),
            }

        blocks = block(self.layers) if scanned else [block() for _ in range(self.layers)]
        table = array(self.vocabulary, self.width)
        return {"tokens": table, "blocks": blocks, "norm": array(self.width)}

    def init(self, dtype: Any = jnp.float32) -> PyTree:
        keys = iter(jax.random.split(jax.random.key(0), len(jax.tree.leaves(self.shapes()))))

        def draw(path: Any, x: jax.ShapeDtypeStruct) -> jax.Array:
            if path[-1].key.endswith("norm"):
                return jnp.ones(x.shape, dtype)
            return INIT_SCALE * jax.random.normal(next(keys), x.shape, dtype)

        return jax.tree.map_with_path(draw, self.shapes())

    def tokens(self) -> np.ndarray:
        """A batch of one random sequence."""
        rng = np.random.default_rng(0)
        return rng.integers(self.vocabulary, size=(1, self.context + 1), dtype=np.int32)

    def __str__(self) -> str:
        millions = workloads.size(self.shapes()) / 1e6
        return f"{millions:,.0f}M parameters, {self.layers} layers, {self.context} tokens"


LLAMA_1B = Llama(layers=16, width=2048, key_width=512, hidden=8192, vocabulary=128256, context=512)
"""The shapes of Llama 3.2 1B."""


def _norm(scale: jax.Array, x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    normed = wide * jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + 1e-5)
    return normed.astype(x.dtype) * scale


def _layer(x: jax.Array, params: PyTree) -> tuple[jax.Array, None]:
    normed = _norm(params["attention_norm"], x)
    heads = [
        (normed @ params[name]).reshape(*x.shape[:2], -1, HEAD_WIDTH)
        for name in ("query", "key", "value")
    ]
    x += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape) @ params["out"]
    normed = _norm(params["mlp_norm"], x)
    return x + (jax.nn.silu(normed @ params["gate"]) * (normed @ params["up"])) @ params[
        "down"
    ], None


def loss(params: PyTree, tokens: jax.Array) -> jax.Array:
    """The cross-entropy of each next token of a batch."""
    x = through_layers(_layer, params["tokens"][tokens[:, :-1]], params["blocks"])
    x = _norm(params["norm"], x)
    logits = jnp.einsum("btd,vd->btv", x, params["tokens"], preferred_element_type=jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
