"""Records what published variants of Muon, SOAP and Prodigy do, so that tests need no PyTorch.

Run `python tests/references/record_variants.py` where torch==2.13.0, pytorch-optimizer==4.1.0,
emerging-optimizers==0.3.0 and prodigyopt==1.1.2 are installed.

For each leaf, variants.npz holds `start/LEAF`, `grads/LEAF`, and as `VARIANT/LEAF` the last
weights. Matrices are (outputs, inputs).
"""

import functools
import sys
import typing
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import typing_extensions

typing.override = typing_extensions.override  # All that emerging-optimizers needs of Python 3.12.
sys.modules["emerging_optimizers.triton_kernels"] = mock.Mock()  # Only for GPUs.

from emerging_optimizers.orthogonalized_optimizers import MuonHyperball  # noqa: E402
from emerging_optimizers.soap.soap import update_kronecker_factors_kl_shampoo  # noqa: E402
from prodigyopt import Prodigy  # noqa: E402
from pytorch_optimizer import SOAP, NorMuon  # noqa: E402
from pytorch_optimizer.optimizer.utils import matrix  # noqa: E402

STEPS = 12
SHAPES = {"wide": (5, 6), "tall": (7, 6)}
orthogonalize = functools.partial(matrix.zero_power_via_newton_schulz_5, dtype=torch.float32)


class KlSoap(SOAP):
    """The paper's order of work, with emerging-optimizers' factors and gradtx's start for them."""

    def update_pre_conditioner(self, grad, state, step, max_precondition_dim, **_):
        bases = state["Q"]
        if bases is None:
            bases = [torch.eye(n, dtype=grad.dtype) for n in grad.shape]
            state["GG"] = [grad.square().mean().sqrt() * eye for eye in bases]
        eps = (
            1e-2 / (1 - 0.95 ** max(step, 1)) ** 0.5
        )  # The ε of Adam's step, after its correction.
        update_kronecker_factors_kl_shampoo(state["GG"], grad, state["shampoo_beta"], bases, eps)
        if state["Q"] is None:
            state["Q"] = self.get_orthogonal_matrix(state["GG"])
        elif step % state["precondition_frequency"] == 0:
            state["Q"] = self.get_orthogonal_matrix_qr(state, max_precondition_dim, False)


OPTIMIZERS = {
    "normuon": lambda w: NorMuon(
        [{"params": w, "use_muon": True}], 0.1, 0.9, 0.8, weight_decay=0.1, foreach=False
    ),
    "hyperball": lambda w: MuonHyperball(
        w, 0.1, 0.9, 0.0, nesterov=True, coefficient_type="simple", fp32_matmul_prec="highest"
    ),
    "bfloat16": lambda w: torch.optim.Muon(w, 0.1, weight_decay=0.0),
    "kl_soap": lambda w: KlSoap(
        w, 0.05, (0.9, 0.95), shampoo_beta=0.8, eps=1e-2, weight_decay=0, precondition_frequency=3
    ),
    "prodigy": lambda w: Prodigy(w, d0=0.05, use_bias_correction=False),
    "prodigy_corrected": lambda w: Prodigy(w, d0=0.05, use_bias_correction=True),
}


def polar_express(x, steps):
    """That package keeps the margin in every row. The authors' five rows drop it from the last."""
    rows = list(matrix.NS_COEFFICIENTS["polar_express_safer"])
    rows[4] = tuple(c * 1.02**power for c, power in zip(rows[4], (1, 3, 5), strict=True))
    return orthogonalize(torch.tensor(x), steps, safety_factor=1.02, weights=rows).numpy()


@mock.patch(
    "pytorch_optimizer.optimizer.muon.normuon.zero_power_via_newton_schulz_5", orthogonalize
)
def main():
    rng, arrays = np.random.default_rng(0), {}
    for leaf, shape in SHAPES.items():
        arrays[f"start/{leaf}"] = rng.normal(size=shape).astype(np.float32)
        # Rows of unlike sizes, and a lasting part that lets Prodigy's estimate grow.
        grads = rng.normal(size=(STEPS, *shape)) + rng.normal(size=shape)
        grads = arrays[f"grads/{leaf}"] = np.float32(grads * np.exp(rng.normal(size=(shape[0], 1))))
        for steps in 4, 5:
            arrays[f"polar_express_{steps}/{leaf}"] = polar_express(grads[0], steps)
    for name, build in OPTIMIZERS.items():
        # In float32, rounding turns KL-SOAP's first bases enough to move the weights by 3e-4.
        dtype = torch.float64 if name == "kl_soap" else torch.float32
        weights = {x: torch.tensor(arrays[f"start/{x}"], dtype=dtype) for x in SHAPES}
        optimizer = build(list(weights.values()))
        for step in range(STEPS):
            for leaf, weight in weights.items():
                weight.grad = torch.tensor(arrays[f"grads/{leaf}"][step], dtype=dtype)
            optimizer.step()
        arrays |= {f"{name}/{leaf}": x.detach().numpy() for leaf, x in weights.items()}
    np.savez_compressed(Path(__file__).parent / "variants.npz", **arrays)


if __name__ == "__main__":
    main()
