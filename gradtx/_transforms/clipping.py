"""Limiting gradients by value, by each leaf's norm, or by the norm of the whole tree."""

import math
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx._backends.eager import Traces
from gradtx._backends.xla import Xla
from gradtx._chain.entry import enter
from gradtx._chain.flow import Flow
from gradtx._chain.norms import tree_norm
from gradtx._chain.program import Program, State, States
from gradtx._chain.rule import Rule
from gradtx._chain.runner import Scalars
from gradtx._chain.stage import Stage
from gradtx._chain.traits import Trait
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._spec import numerics
from gradtx._spec.arguments import Hyper, Limit, NonNegative, Number, PyTree
from gradtx._spec.errors import blaming
from gradtx._spec.plain import Scalar
from gradtx._spec.rows import Rows
from gradtx._spec.trees import is_array
from gradtx._spec.values import constructor

_ORDER = Number(0, math.inf, "(]", schedulable=False)
Order = Annotated[Any, _ORDER]


class Clip(Rule):
    max_delta: Hyper

    elementwise = True
    passes_gradient = True
    ignores_state = True

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        def limited(x: jax.Array) -> jax.Array:
            return jnp.clip(x, -self.max_delta, self.max_delta)

        return lax.complex(limited(g.real), limited(g.imag)) if jnp.iscomplexobj(g) else limited(g)


class ClipByNorm(Rule):
    max_norm: Hyper
    ord: Scalar
    eps: Hyper

    elementwise = True
    passes_gradient = True
    ignores_state = True

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        return g * numerics.cast(
            shrinkage(leaf.norm(g, self.ord) + self.eps, self.max_norm), g.dtype
        )


class ClipByGlobalNorm(Stage):
    max_norm: Hyper
    ord: Scalar
    eps: Hyper

    passes_gradient = True
    ignores_state = True
    _traits = Trait.READS_NORM

    def plan(self, flow: Flow) -> States:
        return {"grad_norm" if flow.is_gradient else "update_norm": np.zeros((), flow.scalar_dtype)}

    def run(self, flow: Flow, state: State) -> tuple[Flow, State]:
        norm = tree_norm(flow, self.ord)
        if isinstance(self.ord, float | int) and self.ord == 2:
            flow = flow.replace(norm=norm)
        limit, eps = (numerics.cast(x, norm.dtype) for x in (self.max_norm, self.eps))
        metric = "grad_norm" if "grad_norm" in state else "update_norm"
        report = numerics.cast(flow.replica_rms(norm), state[metric].dtype)
        return flow.scaled(shrinkage(norm + eps, limit)), state | {metric: report}


def shrinkage(norm: jax.Array, limit: Scalar) -> jax.Array:
    """The factor that brings `norm` down to `limit`: one below the limit, NaN for NaN."""
    within = norm <= limit
    # The division comes last because XLA would copy anything cheaper into every leaf's kernel.
    return jnp.where(within, 1, limit) / jnp.where(within, 1, norm)


@constructor
def clip(max_delta: Limit) -> Transform:
    """Clips each element to `[-max_delta, max_delta]`; for a complex one, each of its parts."""
    return Clip(max_delta)


@constructor
def clip_by_norm(max_norm: Limit, *, ord: Order = 2, eps: NonNegative = 0.0) -> Transform:
    """Multiplies each leaf by `min(1, max_norm / (norm + eps))`, with that leaf's own norm."""
    return ClipByNorm(max_norm, ord, eps)


@constructor
def clip_by_global_norm(max_norm: Limit, *, ord: Order = 2, eps: NonNegative = 0.0) -> Transform:
    """Multiplies all leaves by `min(1, max_norm / (norm + eps))`, with the norm of the whole tree.

    The norm before clipping is the metric `grad_norm`. Pascanu et al., 2013, "On the difficulty of
    training recurrent neural networks".

    Args:
        max_norm: The limit. Zero is a limit like any other; infinity only measures.
        ord: The p of the vector norm over all elements, which may be `float("inf")`.

    Examples:
        >>> tx, g = gradtx.clip_by_global_norm(1.0), jnp.array([3.0, 4.0])
        >>> clipped, state = tx.update(g, tx.init(g))
        >>> print(clipped, gradtx.metrics(state)["grad_norm"])
        [0.6 0.8] 5.0
    """
    return ClipByGlobalNorm(max_norm, ord, eps)


def _as_inexact(x: Any) -> Any:
    is_whole = isinstance(x, int) or (is_array(x) and jax.dtypes.issubdtype(x.dtype, jnp.integer))
    return jnp.asarray(x, float) if is_whole else x


def global_norm(updates: PyTree, *, ord: Scalar = 2) -> jax.Array:
    """The vector p-norm of all the numbers in a tree, computed in float32 or wider."""
    ord = _ORDER.check(ord, "global_norm: `ord`")
    updates = jax.tree.map(_as_inexact, updates, is_leaf=lambda x: isinstance(x, Rows))
    with blaming("global_norm"):
        return tree_norm(enter(Program(), updates, {}, None, Xla(Traces())), ord)
