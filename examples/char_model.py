"""A small character-level transformer in Flax Linen, and English text that needs no download."""

from pydoc_data.topics import topics
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

VOCABULARY = 128  # A token is an ASCII code.


def manual() -> tuple[str, str]:
    """The language reference that ships with Python, as training text and held-out text."""
    # Topics repeat each other's paragraphs, which would leak into the held-out tenth.
    paragraphs = list(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    held_out = paragraphs[::10]
    del paragraphs[::10]
    return "\n\n".join(paragraphs), "\n\n".join(held_out)


def encode(text: str) -> np.ndarray:
    """The tokens of a text, without indentation, line wrapping or anything outside ASCII."""
    text = "\n".join(" ".join(paragraph.split()) for paragraph in text.split("\n\n"))
    return np.frombuffer(text.encode("ascii", "ignore"), np.uint8).astype(np.int32)


def batch(tokens: np.ndarray, seed: int, shape: tuple[int, ...], context: int = 64) -> np.ndarray:
    """Random windows, `shape + (context + 1,)`. Seed by step, and a resumed run sees the same."""
    starts = np.random.default_rng(seed).integers(len(tokens) - context, size=shape)
    return tokens[starts[..., None] + np.arange(context + 1)]


def rotate(x: jax.Array) -> jax.Array:
    """Rotary positions for an array of shape (batch, time, head, feature)."""
    half = x.shape[-1] // 2
    angle = np.arange(x.shape[1])[:, None, None] * 1000.0 ** (-np.arange(half) / half)
    cos, sin = jnp.asarray(np.cos(angle), x.dtype), jnp.asarray(np.sin(angle), x.dtype)
    a, b = x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


class Block(nn.Module):
    heads: int
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        h = nn.Dense(3 * width, dtype=self.dtype, name="qkv")(nn.LayerNorm(name="norm1")(x))
        q, k, v = jnp.split(h.reshape(*x.shape[:2], 3 * self.heads, -1), 3, axis=2)
        causal = jnp.tri(x.shape[1], dtype=bool)
        h = nn.dot_product_attention(rotate(q), rotate(k), v, mask=causal)
        x += nn.Dense(width, dtype=self.dtype, name="out")(h.reshape(x.shape))
        h = nn.Dense(4 * width, dtype=self.dtype, name="up")(nn.LayerNorm(name="norm2")(x))
        return x + nn.Dense(width, dtype=self.dtype, name="down")(nn.relu(h))


class Transformer(nn.Module):
    """Predicts each next character. Parameters are float32, and layers compute in `dtype`."""

    width: int = 128
    layers: int = 2
    heads: int = 4
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(VOCABULARY, self.width, dtype=self.dtype, name="embed")(tokens)
        for i in range(self.layers):
            x = Block(self.heads, self.dtype, name=f"block{i}")(x)
        return nn.Dense(VOCABULARY, dtype=self.dtype, name="head")(nn.LayerNorm(name="norm")(x))


def init(model: Transformer, seed: int = 0) -> Any:
    """Fresh parameters."""
    key = jax.random.key(seed, impl="rbg")  # Compiles several times faster than the default.
    return jax.jit(model.init)(key, np.zeros((1, 1), np.int32))["params"]


def loss(model: Transformer, params: Any, windows: jax.Array) -> jax.Array:
    """The mean cross-entropy in nats per character, in float32."""
    logits = model.apply({"params": params}, windows[:, :-1]).astype(jnp.float32)
    return -jnp.take_along_axis(nn.log_softmax(logits), windows[:, 1:, None], axis=-1).mean()


def held_out_loss(model: Transformer, params: Any, tokens: np.ndarray, context: int = 64) -> float:
    """The loss over all of `tokens`, cut into windows."""
    windows = np.lib.stride_tricks.sliding_window_view(tokens, context + 1)[::context]
    return float(jax.jit(loss, static_argnums=0)(model, params, windows))


def sample(model: Transformer, params: Any, prompt: np.ndarray, length: int) -> str:
    """Continues the tokens of `prompt`, whose length is also the context."""
    predict = jax.jit(lambda params, window: model.apply({"params": params}, window[None])[0, -1])
    rng, tokens = np.random.default_rng(0), list(prompt)
    for _ in range(length):
        logits = np.asarray(predict(params, np.array(tokens[-len(prompt) :], np.int32)))
        tokens.append(np.argmax(logits + 0.6 * rng.gumbel(size=VOCABULARY)))
    return "".join(map(chr, tokens))
