"""Saving an `nnx.Optimizer` and resuming it."""

import os
from typing import Any

import numpy as np
from flax import nnx

from gradtx._chain.transform import Transform
from gradtx._checkpoint.checkpoints import load, save
from gradtx._checkpoint.placing import placed_like
from gradtx._flax.optimizer import arrays_of, graph_option
from gradtx._inspect.metrics import metrics
from gradtx._spec.arguments import PyTree, wrong_type

_STEP = "nnx_step"


def save_optimizer(path: str | os.PathLike[str], optimizer: Any, model: Any) -> None:
    """Writes an `nnx.Optimizer`'s state and `step` to a file, as `save_state` does.

    Args:
        model: Only the shapes and dtypes of the variables in the optimizer's `wrt` are read. The
            weights are not saved.
    """
    params = _trained(optimizer, model, "save_optimizer")
    notes = {_STEP: str(np.max(optimizer.step[...]))}
    save("save_optimizer", path, optimizer.tx, arrays_of(optimizer.opt_state), params, notes)


def load_optimizer(
    path: str | os.PathLike[str],
    optimizer: Any,
    model: Any,
    partial: bool = False,
    *,
    saved_from: Transform | None = None,
) -> None:
    """Sets an `nnx.Optimizer`'s state and `step`, in place, from a file of `save_optimizer`.

    The chain may have been edited, and the options mean the same, as for `load_state`. After an
    error the optimizer is as it was. It may come from `nnx.eval_shape`, which spares the memory of
    a fresh state.
    """
    params, like = _trained(optimizer, model, "load_optimizer"), arrays_of(optimizer.opt_state)
    state, metadata = load("load_optimizer", path, optimizer.tx, params, like, partial, saved_from)
    # A file of `save_state` has no such note, but its state tells how many steps were applied.
    steps = metadata.get(_STEP) or np.max(metrics(state).get("step", 0))
    nnx.update(optimizer.opt_state, nnx.state(state, **graph_option(optimizer)))
    step = arrays_of(optimizer.step)
    nnx.update(optimizer, {"step": placed_like(np.full(step.shape, int(steps), step.dtype), step)})


def _trained(optimizer: Any, model: Any, caller: str) -> PyTree:
    if not isinstance(optimizer, nnx.Optimizer):
        raise wrong_type(f"{caller}: the second argument", "an `nnx.Optimizer`", optimizer)
    return arrays_of(nnx.state(model, optimizer.wrt, **graph_option(optimizer)))
