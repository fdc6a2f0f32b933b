"""A GPT-2 style language model as plain functions, for the benchmarks of whole train steps."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from benchmarks import harness, workloads
from benchmarks.workloads import PyTree
from gradtx._autodiff.explanation import total_bytes

# Takes the parameters, the state and tokens. Returns the loss, the parameters and the state.
TrainStep = Callable[[PyTree, PyTree, jax.Array], tuple[jax.Array, PyTree, PyTree]]

HEAD_WIDTH = 64


class Model(NamedTuple):
    """A transformer with a tied token table."""

    layers: int
    width: int
    vocabulary: int
    context: int

    def shapes(self, dtype: Any = jnp.float32, scanned: bool = True) -> PyTree:
        shapes = workloads.gpt(*self)
        return workloads.with_dtype(workloads.scanned(shapes) if scanned else shapes, dtype)

    def tokens(self, seed: int = 0, batch: tuple[int, ...] = ()) -> np.ndarray:
        rng = np.random.default_rng(seed)
        return rng.integers(self.vocabulary, size=(*batch, self.context + 1), dtype=np.int32)

    def __str__(self) -> str:
        millions = workloads.size(self.shapes()) / 1e6
        return f"{millions:.3g}M parameters, {self.layers} layers, {self.context} tokens"


def _norm(params: PyTree, x: jax.Array) -> jax.Array:
    # The scale counts from one, so that small random parameters give activations of a usual size.
    return jax.nn.standardize(x) * (1 + params["scale"]) + params["bias"]


def dense(params: PyTree, x: jax.Array) -> jax.Array:
    return x @ params["kernel"] + params["bias"]


def _layer(attention: Callable, x: jax.Array, params: PyTree) -> tuple[jax.Array, None]:
    qkv = dense(params["qkv"], _norm(params["norm1"], x)).reshape(len(x), -1, HEAD_WIDTH)
    attended = attention(*jnp.split(qkv, 3, axis=1), is_causal=True)
    x += dense(params["out"], attended.reshape(x.shape))
    hidden = jax.nn.gelu(dense(params["fc"], _norm(params["norm2"], x)))
    return x + dense(params["proj"], hidden), None


def through_layers(layer: Callable, x: jax.Array, blocks: PyTree) -> jax.Array:
    """Scanned layers are computed again in the backward pass, as is usual where memory is short.

    A list of layers keeps its activations.
    """
    if not isinstance(blocks, list):
        return jax.lax.scan(jax.checkpoint(layer, prevent_cse=False), x, blocks)[0]
    for block in blocks:
        x, _ = layer(x, block)
    return x


def loss(
    params: PyTree, tokens: jax.Array, attention: Callable = jax.nn.dot_product_attention
) -> jax.Array:
    """The cross-entropy of each next token of one sequence, computed in the parameters' dtype."""
    x = params["tokens"][tokens[:-1]] + params["positions"]
    x = through_layers(partial(_layer, attention), x, params["blocks"])
    x = _norm(params["norm"], x)
    logits = jnp.einsum("td,vd->tv", x, params["tokens"], preferred_element_type=jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()


def plain(tx: Any, loss: Callable = loss) -> TrainStep:
    """Every gradient first, and then the optimizer's step."""
    if isinstance(tx, gradtx.Transform):
        apply = harness.through_step(tx)
    else:
        apply = harness.through_update(tx, optax.apply_updates)

    def step(params: PyTree, state: PyTree, tokens: jax.Array) -> Any:
        value, grads = jax.value_and_grad(loss)(params, tokens)
        return value, *apply(params, state, grads)

    return step


def in_backward_pass(tx: Any, loss: Callable = loss) -> TrainStep:
    return gradtx.value_and_step(loss, tx)


def compiled_bytes(compiled: Any) -> int:
    """The arguments and temporaries of a compiled step, by its compiler."""
    return total_bytes(compiled.memory_analysis())
