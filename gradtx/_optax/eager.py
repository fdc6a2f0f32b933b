"""Choosing the calls outside `jit` for which Optax's own code is as right, and quicker.

There the engine spends about a millisecond on each call, and traces once for each optimizer and
shape. That pays only where Optax has many operations a leaf, and many leaves share a trace.
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from gradtx._chain.statistics import COLLECTION
from gradtx._chain.transform import Transform
from gradtx._spec.arguments import PyTree
from gradtx._spec.trees import is_concrete

_LEAVES_A_SHAPE = 5
_WIDE = {np.dtype("float32"), np.dtype("float64")}


def update(
    twin: Any, tx: Transform, grads: PyTree, state: Any, params: PyTree, extra: Mapping[str, Any]
) -> tuple[PyTree, Any] | None:
    """The results of `twin`, which is `tx` in Optax's code alone, if that should take the call."""
    if twin is None or not suits_optax(grads, state, params, tx):
        return None
    results: tuple[PyTree, Any] = twin.update(grads, state, params, **extra)
    # Only now does it show if a hyperparameter is being differentiated, where Optax may give NaN.
    is_traced = any(issubclass(type(x), jax.core.Tracer) for x in jax.tree.leaves(results))
    return None if is_traced else results


def suits_optax(grads: PyTree, state: Any, params: PyTree, tx: Transform) -> bool:
    """Whether the arguments are concrete, and have none of the leaves that Optax gets wrong."""
    gradients, structure = jax.tree.flatten(grads, is_leaf=lambda x: x is None)
    if not all(_is_plain(x) and x.dtype in _WIDE for x in gradients + jax.tree.leaves(params)):
        return False
    if not all(_is_plain(x) and x.dtype.itemsize >= 4 for x in jax.tree.leaves(state)):
        return False
    shares_traces = len(gradients) >= _LEAVES_A_SHAPE * len({x.shape for x in gradients})
    if shares_traces and any(node.stage._normalizes for node in tx._program.everything()):
        return False
    return COLLECTION not in str(structure)  # Quicker than working out each leaf's path.


def _is_plain(x: object) -> bool:
    return is_concrete(type(x)) or type(x) is np.ndarray
