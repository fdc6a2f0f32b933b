"""Records PyTorch's parameter groups, and its counts by parameter, for docs/groups.md.

Run `python tests/references/record_groups.py` where torch==2.13.0 is installed.

PyTorch gets each layer as parameters of its own. groups.npz holds `init/PATH`, `grads/PATH` and,
for each run, `RUN/PATH` with the final parameters, all with the layers stacked again.
"""

import math
from pathlib import Path

import numpy as np
import torch

STEPS, DEPTH = 30, 3
SHAPES = {
    "embed/embedding": (10, 8),
    "layers/query/kernel": (DEPTH, 8, 2, 4),
    "layers/query/bias": (DEPTH, 2, 4),
    "layers/query/lora_a": (DEPTH, 8, 2),
    "layers/query/lora_b": (DEPTH, 2, 8),
    "layers/norm/scale": (DEPTH, 8),
    "head/kernel": (8, 10),
    "head/bias": (10,),
}
MATRICES = ("embed/embedding", "layers/query/kernel", "head/kernel")


def rate(step):
    if step < 5:
        return 1e-3 + 9e-3 * step / 5
    return 1e-2 * (1 + math.cos(math.pi * (step - 5) / 25)) / 2


def decay(path):
    return 0.1 if path in MATRICES else 0.0


def layerwise(path, layer):
    level = {"embed": 0, "layers": 1 + (layer or 0), "head": DEPTH + 1}[path.split("/")[0]]
    return 0.8 ** (DEPTH + 1 - level), decay(path)


# For each parameter, its rate's factor and its decay, or `None` if it is not trained.
GROUPS = {
    "adamw": lambda path, layer: (1, decay(path)),
    "layerwise": layerwise,
    "mup": lambda path, layer: (0.25 if path.endswith("kernel") else 1, decay(path)),
    "lora_plus": lambda path, layer: {"lora_a": (1, 0.1), "lora_b": (16, 0.1)}.get(path[-6:]),
}
# In these runs the embedding joins at step 20, and the head has a gradient at every third step.
INTERMITTENT = {
    "counted": torch.optim.AdamW,
    "counted_nadam": lambda groups: torch.optim.NAdam(groups, decoupled_weight_decay=True),
    "counted_sgd": lambda groups: torch.optim.SGD(groups, momentum=0.9, dampening=0.5),
}


def has_gradient(path, step):
    return step >= 20 if path.startswith("embed") else not path.startswith("head") or step % 3 == 2


def run(init, grads, group_of, make=torch.optim.AdamW, intermittent=False):
    def layers(path):
        return range(DEPTH) if path.startswith("layers") else [None]

    def part(x, layer):
        return torch.tensor(x if layer is None else x[layer])

    params = {(p, i): part(init[p], i).requires_grad_() for p in SHAPES for i in layers(p)}
    settings = {key: found for key in params if (found := group_of(*key))}
    optimizer = make(
        [{"params": [params[k]], "factor": x, "weight_decay": y} for k, (x, y) in settings.items()]
    )
    for step in range(STEPS):
        for group in optimizer.param_groups:
            group["lr"] = rate(step) * group["factor"]
        for (path, layer), param in params.items():
            is_idle = intermittent and not has_gradient(path, step)
            param.grad = None if is_idle else part(grads[path][step], layer)
        optimizer.step()
    return {
        path: np.stack([params[path, i].detach().numpy() for i in layers(path)]).reshape(shape)
        for path, shape in SHAPES.items()
    }


def main():
    rng = np.random.default_rng(0)
    init = {path: rng.normal(size=shape).astype(np.float32) for path, shape in SHAPES.items()}
    # Halves of small whole numbers, which the file compresses well.
    grads = {p: rng.integers(-2, 4, (STEPS, *s)).astype(np.float32) / 2 for p, s in SHAPES.items()}
    runs = {"init": init, "grads": grads}
    runs |= {name: run(init, grads, group_of) for name, group_of in GROUPS.items()}
    for name, make in INTERMITTENT.items():
        runs[name] = run(init, grads, GROUPS["adamw"], make, intermittent=True)
    arrays = {f"{name}/{path}": x for name, tree in runs.items() for path, x in tree.items()}
    np.savez_compressed(Path(__file__).parent / "groups.npz", **arrays)


if __name__ == "__main__":
    main()
