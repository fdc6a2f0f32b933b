"""Records what a published SOAP does, so that the tests need no PyTorch.

Run `python tests/references/record_soap.py` where torch==2.13.0 and pytorch-optimizer==4.1.0 are
installed. That package's `SOAP` keeps the order of work of the paper's own code.

For each leaf, soap.npz holds `grads/LEAF` and, in float64, `weights/LEAF` after every step from
zero. `left_basis/table` is the table's basis after the first step.
"""

from pathlib import Path

import numpy as np
import torch
from pytorch_optimizer import SOAP

STEPS = 20
SETTINGS = {
    "lr": 0.05,
    "betas": (0.9, 0.95),
    "shampoo_beta": 0.8,
    "eps": 1e-2,  # Large enough that no step comes to ten times the rate, where gradtx stops.
    "weight_decay": 0.0,
    "precondition_frequency": 3,
    "max_precondition_dim": 12,
}


def dense(rng, shape):
    """Rows and columns whose sizes keep changing, so that the eigenvalues change places."""
    sizes = np.exp(0.7 * rng.normal(size=(STEPS, *shape)))
    return sizes * rng.normal(size=(STEPS, *shape))


def embedding(rng, height, width, batch):
    """Gradients that are zero outside `batch` rows. Each pass over the rows is in a new order."""
    passes = [rng.permutation(height) for _ in range(STEPS)]
    ids = np.concatenate(passes)[: STEPS * batch].reshape(STEPS, batch)
    grads = np.zeros((STEPS, height, width))
    for grad, rows in zip(grads, ids, strict=True):
        grad[rows] = rng.normal(size=(batch, width))
    return grads


def main():
    rng = np.random.default_rng(0)
    # Where the sides of a rotated leaf differ by more than one, the first gradient leaves some
    # eigenvectors to the solver's choice. That is so only of the table's left basis.
    leaves = {
        "square": dense(rng, (4, 4)),
        "wide": dense(rng, (3, 4)),
        "wide_too": dense(rng, (3, 4)),
        "one_sided": dense(rng, (13, 3)),
        "table": embedding(rng, 12, 4, batch=4),
        "long_table": embedding(rng, 16, 3, batch=4),
    }
    arrays = {}
    for name, grads in leaves.items():
        grads = arrays[f"grads/{name}"] = grads.astype(np.float32)
        weight = torch.zeros(grads.shape[1:], dtype=torch.float64, requires_grad=True)
        optimizer, trace = SOAP([weight], **SETTINGS), []
        for grad in grads:
            weight.grad = torch.tensor(grad, dtype=torch.float64)
            optimizer.step()
            if name == "table" and not trace:
                arrays["left_basis/table"] = optimizer.state[weight]["Q"][0].numpy().copy()
            trace.append(weight.detach().numpy().copy())
        arrays[f"weights/{name}"] = np.stack(trace)
    np.savez_compressed(Path(__file__).parent / "soap.npz", **arrays)


if __name__ == "__main__":
    main()
