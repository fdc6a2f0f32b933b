"""GPT-2 in Flax NNX, without dropout. Its parameters are named as in Hugging Face's checkpoints."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import safetensors
import safetensors.flax
from flax import nnx


class Block(nnx.Module):
    def __init__(self, config: dict[str, Any], **options: Any) -> None:
        width, epsilon = config["n_embd"], config["layer_norm_epsilon"]
        self.heads = config["n_head"]
        self.ln_1 = nnx.LayerNorm(width, epsilon=epsilon, **options)
        self.attn = nnx.Dict(
            c_attn=nnx.Linear(width, 3 * width, **options),
            c_proj=nnx.Linear(width, width, **options),
        )
        self.ln_2 = nnx.LayerNorm(width, epsilon=epsilon, **options)
        self.mlp = nnx.Dict(
            c_fc=nnx.Linear(width, 4 * width, **options),
            c_proj=nnx.Linear(4 * width, width, **options),
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        qkv = self.attn["c_attn"](self.ln_1(x)).reshape(*x.shape[:2], 3 * self.heads, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(qkv, 3, axis=2), is_causal=True)
        x += self.attn["c_proj"](attended.reshape(x.shape))
        return x + self.mlp["c_proj"](jax.nn.gelu(self.mlp["c_fc"](self.ln_2(x))))


class GPT2(nnx.Module):
    """Computes in `dtype`, whatever the dtype of the parameters, and gives float32 logits."""

    def __init__(self, config: dict[str, Any], dtype: Any, rngs: nnx.Rngs) -> None:
        width, options = config["n_embd"], {"dtype": dtype, "rngs": rngs}
        self.wte = nnx.Embed(config["vocab_size"], width, **options)
        self.wpe = nnx.Embed(config["n_positions"], width, **options)
        self.h = nnx.List([Block(config, **options) for _ in range(config["n_layer"])])
        self.ln_f = nnx.LayerNorm(width, epsilon=config["layer_norm_epsilon"], **options)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.wte(tokens) + self.wpe(jnp.arange(tokens.shape[1]))
        for block in self.h:
            x = block(x)
        # GPT-2's logits lie far below zero, where bfloat16 has steps of 0.25 and more.
        table = self.wte.embedding[...].astype(x.dtype)
        return jnp.einsum("btd,vd->btv", self.ln_f(x), table, preferred_element_type=jnp.float32)


def checkpoint_name(path: tuple[Any, ...]) -> str:
    return ".".join([*map(str, path[:-1]), "bias" if path[-1] == "bias" else "weight"])


def load(config: Path, weights: Path, dtype: Any, param_dtype: Callable[[str], Any]) -> GPT2:
    """A model that computes in `dtype`. `param_dtype` gives each parameter's dtype by its name."""
    settings = json.loads(config.read_text())
    graph, params = nnx.split(nnx.eval_shape(lambda: GPT2(settings, dtype, nnx.Rngs(0))))
    with safetensors.safe_open(weights, "numpy") as file:
        keys = {key.removeprefix("transformer."): key for key in file.keys()}  # noqa: SIM118
        for path, param in nnx.to_flat_state(params):
            name = checkpoint_name(path)
            param.set_value(jnp.asarray(file.get_tensor(keys[name]).astype(param_dtype(name))))
    return nnx.merge(graph, params)


def save(weights: Path, params: nnx.State) -> None:
    """Writes the parameters in the layout that `load` reads."""
    arrays = {checkpoint_name(path): param[...] for path, param in nnx.to_flat_state(params)}
    safetensors.flax.save_file(arrays, weights)
