"""GPT-2 in Flax NNX, without dropout, which reads and writes Hugging Face's checkpoints.

The layers run under a scan, so each of their parameters is one array with a first axis of layers.
"""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors
import safetensors.numpy
import tokenizers
from flax import nnx

FILES = ("config.json", "model.safetensors", "tokenizer.json")

# Settings of Hugging Face's config that this model has built in, each at its default there.
BUILT_IN = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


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


@nnx.scan(in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
@nnx.remat(prevent_cse=False)
def through_layers(block: Block, x: jax.Array) -> jax.Array:
    """Keeps only each layer's input for the backward pass, which computes the rest again."""
    return block(x)


class GPT2(nnx.Module):
    """Keeps its parameters and computes in `dtype`, and gives float32 logits."""

    def __init__(self, config: dict[str, Any], dtype: Any, rngs: nnx.Rngs) -> None:
        width, options = config["n_embd"], {"dtype": dtype, "param_dtype": dtype}
        self.wte = nnx.Embed(config["vocab_size"], width, rngs=rngs, **options)
        self.wpe = nnx.Embed(config["n_positions"], width, rngs=rngs, **options)
        keys = jax.random.split(rngs.params(), config["n_layer"])
        self.h = nnx.vmap(lambda key: Block(config, rngs=nnx.Rngs(key), **options))(keys)
        self.ln_f = nnx.LayerNorm(width, epsilon=config["layer_norm_epsilon"], rngs=rngs, **options)

    def features(self, tokens: jax.Array) -> jax.Array:
        x = self.wte(tokens) + self.wpe(jnp.arange(tokens.shape[1]))
        return self.ln_f(through_layers(self.h, x))

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return logits(self.features(tokens), self.wte.embedding[...])


def logits(features: jax.Array, table: jax.Array) -> jax.Array:
    # GPT-2's logits lie far below zero, where bfloat16 has steps of 0.25 and more.
    return jnp.einsum("...d,vd->...v", features, table, preferred_element_type=jnp.float32)


def token_losses(features: jax.Array, table: jax.Array, targets: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits(features, table), targets)


def chunked_loss(features: jax.Array, table: jax.Array, targets: jax.Array, size: int) -> jax.Array:
    """The mean loss, from the logits of `size` tokens at a time."""

    @jax.checkpoint  # The backward pass computes each chunk's logits again.
    def loss_of(token: tuple[jax.Array, jax.Array]) -> jax.Array:
        feature, target = token
        return token_losses(feature, table, target)

    tokens = features.reshape(targets.size, -1), targets.ravel()
    return jax.lax.map(loss_of, tokens, batch_size=size).mean()


def decay_mask(params: nnx.State) -> nnx.State:
    """True for the matrices. It goes by name, since a stack of biases has two axes as well."""

    def is_matrix(path: tuple[Any, ...], _: Any) -> bool:
        names = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
        return "kernel" in names or "embedding" in names

    return jax.tree.map_with_path(is_matrix, params)


def checkpoint_views(path: tuple[str, ...], array: np.ndarray) -> dict[str, np.ndarray]:
    """The parts of one parameter, by their names in a checkpoint, which has one for each layer."""
    module, *inner = *path[:-1], "bias" if path[-1] == "bias" else "weight"
    name = ".".join(inner)
    if module == "h":
        return {f"h.{i}.{name}": layer for i, layer in enumerate(array)}
    return {f"{module}.{name}": array}


def read(weights: Path, name: str) -> np.ndarray:
    """One tensor. The file is closed after each, or all that was read would stay in memory."""
    with safetensors.safe_open(weights, "numpy") as file:
        keys = {key.removeprefix("transformer."): key for key in file.keys()}  # noqa: SIM118
        return file.get_tensor(keys[name])


def load(config: dict[str, Any], weights: Path, dtype: Any) -> GPT2:
    """Reads one parameter at a time, so that loading needs less memory than training."""
    graph, shapes = nnx.split(nnx.eval_shape(lambda: GPT2(config, dtype, nnx.Rngs(0))))
    params = {}
    # The largest goes first, while there is the most room for its copies.
    for path, param in sorted(nnx.to_flat_state(shapes), key=lambda x: -x[1].size):
        array = np.empty(param.shape, dtype)
        for name, view in checkpoint_views(path, array).items():
            np.copyto(view, read(weights, name), casting="unsafe")
        params[path] = param.replace(jnp.array(array).block_until_ready())
    return nnx.merge(graph, nnx.from_flat_state(params))


def save(weights: Path, params: nnx.State, **metadata: str) -> None:
    """Writes the parameters in Hugging Face's layout, which `load` reads."""
    arrays = {}
    for path, param in nnx.to_flat_state(params):
        arrays |= checkpoint_views(path, np.asarray(param[...]))
    safetensors.numpy.save_file(arrays, weights, metadata={"format": "pt", **metadata})


def metadata_of(weights: Path) -> dict[str, str]:
    with safetensors.safe_open(weights, "numpy") as file:
        return file.metadata()


class Pretrained:
    """The config, tokenizer and weights file of a GPT-2, from a folder or a name on the hub."""

    def __init__(self, source: str) -> None:
        self.folder = Path(source)
        if not self.folder.is_dir():
            try:
                found = huggingface_hub.snapshot_download(source, allow_patterns=list(FILES))
            except (OSError, ValueError) as error:
                raise ValueError(f"{source} is no folder, and the hub says: {error}") from error
            self.folder = Path(found)
        if missing := [name for name in FILES if not (self.folder / name).is_file()]:
            raise ValueError(f"{source} has no {' and no '.join(missing)}")

        self.weights = self.folder / "model.safetensors"
        self.config = json.loads((self.folder / "config.json").read_text("utf-8"))
        for key, value in BUILT_IN.items():
            if self.config.get(key, value) != value:
                raise ValueError(f"{key} must be {value!r}, but {source} has {self.config[key]!r}")
        tokenizer = tokenizers.Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        # Version 1 encodes only once compiled. `transformers` installs an older one.
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def encode(self, text: str) -> np.ndarray:
        return np.array(self.tokenizer.encode(text).ids, np.int32)

    def export(self, folder: Path, params: nnx.State) -> None:
        """Writes this model with other parameters. `folder` may be the one that it came from."""
        drafts = {name: folder / f"{name}.draft" for name in FILES}
        save(drafts["model.safetensors"], params)
        for name in ("config.json", "tokenizer.json"):
            drafts[name].write_bytes((self.folder / name).read_bytes())
        for name, draft in drafts.items():  # Only now, so that a full disk spoils no older model.
            draft.replace(folder / name)
