"""PyTorch's fastest optimizers as contenders, on the kind of device that JAX is using."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch

import gradtx
from benchmarks.harness import Contender, Figures
from benchmarks.recipes import DECAY, MAX_NORM, RATE
from benchmarks.workloads import PyTree

DEVICE = {"cpu": "cpu", "gpu": "cuda"}.get(jax.default_backend())
USABLE = DEVICE == "cpu" or (DEVICE == "cuda" and torch.cuda.is_available())


class Torch(Contender):
    """`update()` changes `params` in place, from the gradients that are set on them."""

    def __init__(
        self,
        update: Callable[[], Any],
        optimizer: torch.optim.Optimizer,
        grads: Sequence[list[torch.Tensor]],
        **options: Any,
    ) -> None:
        def step(params: PyTree, state: Any, grads: list[torch.Tensor]) -> tuple[PyTree, Any]:
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
            update()
            return params, state

        params = optimizer.param_groups[0]["params"]
        super().__init__(step, params, optimizer.state, grads, **options)

    def wait(self) -> None:
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    def snapshot(self) -> list[np.ndarray]:
        return [x.cpu().numpy().copy() for x in self.params]

    def memory(self) -> Figures:
        slots = [x for own in self.state.values() for x in own.values() if torch.is_tensor(x)]
        return {
            "parameters": sum(x.numel() for x in self.params),
            "largest_leaf": max(x.numel() for x in self.params),
            "param_bytes": sum(x.nbytes for x in self.params),
            "state_bytes": sum(x.nbytes for x in slots),
            "temp_bytes": None,
        }


def clipped_adamw(params: PyTree, grads: Sequence[PyTree], peer: str) -> Contender:
    """`clip_grad_norm_` and fused AdamW."""
    params = _tensors(params)
    adamw = torch.optim.AdamW(params, RATE, weight_decay=DECAY, fused=True)

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(params, MAX_NORM, foreach=True)
        adamw.step()

    return Torch(update, adamw, [_tensors(x) for x in grads], peer=peer)


def sparse_adam(table: jax.Array, grads: Sequence[gradtx.Rows]) -> Contender:
    """SparseAdam on gradients with repeated rows, as `nn.Embedding(sparse=True)` leaves them."""

    def sparse(rows: gradtx.Rows) -> torch.Tensor:
        indices, values = _tensors([rows.indices, rows.values])
        return torch.sparse_coo_tensor(indices[None], values, table.shape, check_invariants=False)

    adam = torch.optim.SparseAdam(_tensors(table), RATE)
    return Torch(adam.step, adam, [[sparse(x)] for x in grads])


def _tensors(tree: PyTree) -> list[torch.Tensor]:
    return [torch.from_numpy(np.array(x)).to(DEVICE) for x in jax.tree.leaves(tree)]
