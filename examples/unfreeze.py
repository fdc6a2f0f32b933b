"""Tune GPT-2 with LoRA, then all of it with layer-wise decay, and find an overflow by name.

One step of the second phase gets an infinite gradient in one layer. The guard skips that step,
and `worst_leaves` says where it was. At the end, each layer's norms are plotted.
"""

import argparse
import functools
from pathlib import Path

import char_model
import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure

import gradtx
from gradtx import select

RANK, CONTEXT, WATCHED = 8, 64, "h/mlp/c_fc/kernel"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2: hub name or folder")
parser.add_argument("--steps", type=int, help="in each phase (default: 20)")
parser.add_argument("--learning-rate", type=float, default=1e-4, help="(default: 1e-4)")
parser.add_argument("--quick", action="store_true", help="4 steps in each phase")
parser.add_argument("--out", type=Path, default="out/unfreeze", help="for the plot")
args = parser.parse_args()
steps = (4 if args.quick else 20) if args.steps is None else args.steps
if steps < 2:
    parser.error(f"--steps must be at least 2, one of them for the overflow, but is {steps}")

try:
    pretrained = gpt2.Pretrained(args.model)
except ValueError as error:
    parser.error(f"--model: {error}")
depth, width = pretrained.config["n_layer"], pretrained.config["n_embd"]
train, held_out = (pretrained.encode(" ".join(text.split())) for text in char_model.manual())
graph, weights = nnx.split(gpt2.load(pretrained.config, pretrained.weights, jnp.float32))


def merged(params):
    """The model's weights, with any adapters added to the attention's input kernels."""
    weights = jax.tree.map(lambda x: x, params)  # New dicts round the same arrays.
    if lora := weights.pop("lora", None):
        weights["h"]["attn"]["c_attn"]["kernel"] += lora["a"] @ lora["b"]
    return weights


def loss_of(params, windows, planted=0.0):
    """`planted` is added to the gradient of one kernel, in the middle layer."""
    logits = nnx.merge(graph, merged(params))(windows[:, :-1])
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()
    return loss + planted * params["h"]["mlp"]["c_fc"]["kernel"][depth // 2, 0, 0]


def report(when, params):
    loss = jax.jit(loss_of)(params, char_model.batch(held_out, 0, (8,), CONTEXT))
    print(f"Held-out loss {when}: {loss:.4f}")


def run(tx, params, state, first, overflow_at=None):
    """Returns the parameters, the state, and the watched kernel's norms at each step taken."""

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, windows, planted):
        return tx.step(jax.grad(loss_of)(params, windows, planted), state, params)

    history = []
    for n in range(first, first + steps):
        windows = char_model.batch(train, n, (2,), CONTEXT)
        params, state = step(params, state, windows, np.inf if n == overflow_at else 0.0)
        if gradtx.metrics(state)["skipped"]:
            gradtx.worst_leaves(state, 2)
        elif norms := gradtx.leaf_metrics(state).get(WATCHED):
            history.append({"step": n, **jax.device_get(norms)})
    return params, state, history


watch = gradtx.chain(
    gradtx.per_layer(select("h/*")),
    gradtx.track_norms(),
    gradtx.skip_nonfinite(),
    gradtx.clip_by_global_norm(1.0),
)

# First the adapters and the norms train, and the second adapter faster, as in LoRA+.
first_adapter = jax.random.normal(jax.random.key(0), (depth, width, RANK)) / width**0.5
adapters = {"a": first_adapter, "b": jnp.zeros((depth, RANK, 3 * width))}
params = nnx.to_pure_dict(weights) | {"lora": adapters}
lora_tx = gradtx.chain(
    gradtx.freeze(~select("lora/*", "*ln_*")),
    watch,
    gradtx.adamw(5 * args.learning_rate, weight_decay=0.0),
    gradtx.scale_by_path({"lora/b": 4.0}),
)
report("at first", params)
params, state, _ = run(lora_tx, params, lora_tx.init(params), first=0)
report("after LoRA", params)

# Then everything trains. The norms keep their moments, and the rest counts its steps from zero.
full_tx = gradtx.chain(
    watch,
    gradtx.count_per_leaf(),
    gradtx.adamw(args.learning_rate, weight_decay=0.1, mask=select("*/kernel", "*/embedding")),
    gradtx.scale_by_path({"h/*": 0.8 ** np.arange(depth, 0, -1), "w?e/*": 0.8 ** (depth + 1)}),
)
full = merged(params)
state = gradtx.migrate_state(lora_tx, state, params, full_tx, full, rename={"lora": None})
full, state, history = run(full_tx, full, state, first=steps, overflow_at=steps + steps // 2)
report("after full tuning", full)

figure = Figure(figsize=(9, 3.4), layout="constrained")
figure.suptitle(WATCHED)
for panel, name in zip(figure.subplots(1, 2), ("grad_norm", "update_norm"), strict=True):
    labels = [f"layer {i}" for i in range(depth)]
    panel.plot([x["step"] for x in history], [x[name] for x in history], ".-", label=labels)
    panel.set(xlabel="step", ylabel=name, yscale="log")
    panel.xaxis.get_major_locator().set_params(integer=True)
figure.legend(*panel.get_legend_handles_labels(), loc="outside right center", frameon=False)
args.out.mkdir(parents=True, exist_ok=True)
figure.savefig(args.out / "norms.png", dpi=110)
print(f"Plot: {args.out / 'norms.png'}")
