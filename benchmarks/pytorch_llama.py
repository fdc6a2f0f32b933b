"""The model of `llama.py` in PyTorch, trained as its users would: eagerly, with fused AdamW."""

import itertools
from collections.abc import Callable

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from benchmarks.llama import INIT_SCALE, Llama
from benchmarks.recipes import AVERAGE_DECAY, DECAY, MAX_NORM, RATE, WINDOW, Recipe
from benchmarks.transformer import HEAD_WIDTH

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Tensors = dict[str, torch.Tensor]


def _norm(scale: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, scale.shape, scale, 1e-5)


def _layer(x: torch.Tensor, params: Tensors) -> torch.Tensor:
    normed = _norm(params["attention_norm"], x)
    heads = [
        (normed @ params[name]).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
        for name in ("query", "key", "value")
    ]
    attended = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
    x = x + attended.transpose(1, 2).flatten(2) @ params["out"]
    normed = _norm(params["mlp_norm"], x)
    return x + (functional.silu(normed @ params["gate"]) * (normed @ params["up"])) @ params["down"]


def start(model: Llama, recipe: Recipe, dtype: str) -> Callable[[], torch.Tensor]:
    """Returns a function that takes one micro-batch, and returns its loss."""
    torch.set_float32_matmul_precision("high")  # TF32, as JAX multiplies by default.
    shapes, tokens = model.shapes(scanned=False), torch.tensor(model.tokens()).long().to(DEVICE)

    def parameter(shape: tuple[int, ...]) -> torch.Tensor:
        values = torch.empty(shape, dtype=getattr(torch, dtype), device=DEVICE)
        values = values.fill_(1) if len(shape) == 1 else values.normal_(0, INIT_SCALE)
        return values.requires_grad_()

    table, norm = parameter(shapes["tokens"].shape), parameter(shapes["norm"].shape)
    blocks = [{name: parameter(x.shape) for name, x in own.items()} for own in shapes["blocks"]]
    params = [table, norm, *(x for block in blocks for x in block.values())]
    adamw = torch.optim.AdamW(params, RATE, weight_decay=DECAY, fused=True)
    average = [x.detach().clone() for x in params] if recipe.averages else None
    window, calls = WINDOW if recipe.accumulates else 1, itertools.count(1)

    def call() -> torch.Tensor:
        x = functional.embedding(tokens[:, :-1], table)
        for block in blocks:
            x = checkpoint(_layer, x, block, use_reentrant=False)
        logits = (_norm(norm, x) @ table.T).float()
        loss = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        (loss / window).backward()
        if next(calls) % window == 0:
            torch.nn.utils.clip_grad_norm_(params, MAX_NORM, foreach=True)
            adamw.step()
            adamw.zero_grad()
            if average:
                torch.optim.swa_utils.get_ema_multi_avg_fn(AVERAGE_DECAY)(average, params, None)
        return loss.detach()

    return call


def peak() -> int | None:
    return torch.cuda.max_memory_allocated() if DEVICE == "cuda" else None
