"""Records what PyTorch and Keras do, so that the tests need neither.

Run `python tests/references/record.py` where torch==2.13.0, keras==3.16.0 and jax are installed.

Each section of docs/porting.md becomes one file. It holds the inputs (`init`, `rates`, `grads`,
and `ids` for sparse gradients), and under the text of each call the parameters after every step,
in shape (steps, 5, 2). Dense parameters are two leaves, `x[:4]` and `x[4]`. With Keras's EMA,
`"average of " + call` holds the averages. `record_muon` describes muon.npz.
"""

import os
from unittest import mock

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np
import torch
from recipes import HERE, SYMBOLS, read_recipes, traces_of

STEPS, SPIKE = 60, 20
# A warmup, a decay, a sudden drop and a sudden rise.
RATES = np.interp(np.arange(STEPS), [0, 8, 34, 35, 47, 48, 59], [5, 40, 20, 2, 2, 25, 10]) / 1000


def draw(rng, shape):
    """Noisy gradients with a drift and one spike. They do not depend on the parameters."""
    grads = rng.normal(size=(STEPS, *shape)) + 0.3 * rng.normal(size=shape)
    grads[SPIKE] *= 10
    return grads


def inputs_of(section):
    rng = np.random.default_rng(0)
    init, rates = rng.uniform(-1, 1, (5, 2)), RATES
    # Sizes on both sides of every ε in use, from the tables' 0.01 to the frameworks' defaults.
    sizes = np.array([[1, 0.3], [0.1, 0.03], [1e-2, 1e-3], [1e-5, 1e-7], [0.7, 0.05]])
    grads, ids = draw(rng, (5, 2)) * sizes, {}
    if section == "Clipping":  # Norms near the limit, and small enough for PyTorch's 1e-6 to show.
        grads, rates = grads * SYMBOLS["c"], rates / SYMBOLS["c"]
    if section == "Sparse gradients":  # Three ids a step, often repeated. Row 4 is never touched.
        grads, ids = draw(rng, (3, 2)) * [1, 0.02], {"ids": rng.integers(0, 4, (STEPS, 3))}
    floats = {"init": init, "rates": rates, "grads": grads}
    return {name: x.astype(np.float32) for name, x in floats.items()} | ids


def split(x):
    return [x[:4], x[4]]


def run_torch(call, init, rates, grads, ids=None):
    params = [torch.tensor(x, requires_grad=True) for x in (split(init) if ids is None else [init])]
    names = SYMBOLS | {"torch": torch, "params": params, "lr": 1.0}
    clips = call.startswith("torch.nn.utils")
    optimizer = torch.optim.SGD(params) if clips else eval(call, names)
    trace = []
    for t, grad in enumerate(grads):
        if ids is None:
            for param, leaf in zip(params, split(grad), strict=True):
                param.grad = torch.tensor(leaf)
        else:
            params[0].grad = torch.sparse_coo_tensor(
                ids[t][None], grad, init.shape, check_invariants=True
            )
        if clips:
            eval(call, names)
        if rates is not None:
            optimizer.param_groups[0]["lr"] = float(rates[t])
        optimizer.step()
        trace.append(np.vstack([param.detach().numpy() for param in params]))
    return {call: np.stack(trace)}


def run_keras(call, init, rates, grads):
    params = [keras.Variable(x) for x in split(init)]
    optimizer = eval(call, SYMBOLS | {"keras": keras, "lr": 1.0})
    optimizer.build(params)
    watched = {call: params}
    if optimizer.use_ema:
        watched[f"average of {call}"] = [v for v in optimizer.variables if "average" in v.name]
    traces = {name: [] for name in watched}
    for t, grad in enumerate(grads):
        if rates is not None:
            optimizer.learning_rate = rates[t]
        optimizer.apply([keras.ops.array(leaf) for leaf in split(grad)], params)
        for name, variables in watched.items():
            traces[name].append(np.vstack([variable.numpy() for variable in variables]))
    return {name: np.stack(trace) for name, trace in traces.items()}


def run_adan(call, init, rates, grads):
    """The formulas of Xie et al. (arXiv:2208.06677) as sail-sg/Adan applies them, in float64."""

    def adan(x, rates=1e-3, betas=(0.98, 0.92, 0.99), eps=1e-8, weight_decay=0, no_prox=False):
        rates = np.broadcast_to(rates, STEPS).astype(float)
        (b1, b2, b3), m, d, n, previous = betas, 0, 0, 0, grads[0]
        for t, (lr, g) in enumerate(zip(rates, grads.astype(float), strict=True), 1):
            change, previous = g - previous, g
            m = b1 * m + (1 - b1) * g
            d = b2 * d + (1 - b2) * change
            n = b3 * n + (1 - b3) * (g + b2 * change) ** 2
            step = (m / (1 - b1**t) + b2 * d / (1 - b2**t)) / (np.sqrt(n / (1 - b3**t)) + eps)
            decay = lr * weight_decay
            x = x * (1 - decay) - lr * step if no_prox else (x - lr * step) / (1 + decay)
            yield x

    names = SYMBOLS | {"Adan": adan, "params": init.astype(float), "lr": rates}
    return {call: np.array(list(eval(call, names)), np.float32)}


MUONS = {
    "default": {},
    "match_rms_adamw": {"adjust_lr_fn": "match_rms_adamw"},
    "no_nesterov": {"nesterov": False},
}


def record_muon():
    """Traces of `torch.optim.Muon` on a `tall` (5, 3) and a `wide` (3, 5) matrix.

    Its settings are `MUONS[variant]` over PyTorch's defaults: weight_decay=0.1 (decoupled, times
    the unadjusted rate), momentum=0.95, nesterov=True, ns_coefficients=(3.4445, -4.775, 2.0315),
    ns_steps=5, eps=1e-7 (a floor on the norm), and a rate multiplied by sqrt(max(1, rows / cols)),
    or by 0.2 * sqrt(max(rows, cols)) under "match_rms_adamw". There is no bias correction. PyTorch
    stores a weight as (outputs, inputs), the transpose of a Flax kernel.

    The keys are `rates`, `init/LEAF`, `grads/LEAF` and `VARIANT/LEAF`, the last being the matrix
    after every step. PyTorch orthogonalises in bfloat16, which no other program follows to 1e-5, so
    the variants run with that one cast switched off. `bfloat16/LEAF` is the untouched default.
    """
    rng = np.random.default_rng(1)
    arrays = {"rates": RATES.astype(np.float32)}

    def run(init, grads, settings):
        param = torch.tensor(init, requires_grad=True)
        optimizer = torch.optim.Muon([param], **settings)
        for rate, grad in zip(arrays["rates"], grads, strict=True):
            optimizer.param_groups[0]["lr"], param.grad = float(rate), torch.tensor(grad)
            optimizer.step()
            yield param.detach().numpy().copy()

    for leaf, shape in {"tall": (5, 3), "wide": (3, 5)}.items():
        init = arrays[f"init/{leaf}"] = rng.uniform(-1, 1, shape).astype(np.float32)
        grads = arrays[f"grads/{leaf}"] = draw(rng, shape).astype(np.float32)
        arrays[f"bfloat16/{leaf}"] = np.stack(list(run(init, grads, {})))
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
            for variant, settings in MUONS.items():
                arrays[f"{variant}/{leaf}"] = np.stack(list(run(init, grads, settings)))
    np.savez_compressed(HERE / "muon.npz", **arrays)


def main():
    runners = {"torch": run_torch, "keras": run_keras, "Adan": run_adan}
    files = {}
    for section, call, _ in read_recipes():
        inputs = inputs_of(section)
        arrays = files.setdefault(section, dict(inputs))
        if section == "Defaults":
            inputs["rates"] = None
        (run,) = (run for prefix, run in runners.items() if call.startswith(prefix))
        arrays.update(run(call, **inputs))
    for section, arrays in files.items():
        np.savez_compressed(traces_of(section), **arrays)
    record_muon()


if __name__ == "__main__":
    main()
