"""Muon: momentum, orthogonalised, for matrices, and AdamW for all else."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._chain.chain import Chain, recipe
from gradtx._chain.engine import Scalars
from gradtx._chain.flow import Flow
from gradtx._chain.program import States
from gradtx._chain.rule import Rule
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._optimizers.adam import Adam
from gradtx._optimizers.matrices import MatrixAxes, MuonLabels, matrix_axes
from gradtx._optimizers.orthogonal import Quintic, orthogonalize
from gradtx._spec.arguments import (
    Beta,
    DType,
    Flag,
    Hyper,
    Kind,
    NonNegative,
    Number,
    OneOf,
    Positive,
    Size,
)
from gradtx._spec.errors import Misuse
from gradtx._spec.numerics import debias, mix
from gradtx._spec.selectors import Mask
from gradtx._spec.trees import Tree
from gradtx._spec.values import constructor
from gradtx._storage.slots import Slot
from gradtx._transforms.decay import (
    DecayMode,
    optimizer,
)
from gradtx._transforms.groups import Partition

_STANDARD = (3.4445, -4.775, 2.0315)
_PRESETS = {
    "standard": _STANDARD,
    "dion": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
}


class Muon(Rule):
    """The momentum. It is a stage of its own so that its slots are updated in place, unstacked."""

    beta: Hyper
    mu_dtype: Any
    nesterov: bool
    bias_correction: bool

    elementwise = True

    def slots(self) -> dict[str, Slot]:
        return {"mu": Slot(dtype=self.mu_dtype)}

    def scalars(self, t: jax.Array, last: Scalars) -> Scalars:
        now, later = (debias(self.beta, s) if self.bias_correction else 1.0 for s in (t, t + 1))
        if self.nesterov:
            return {"mu_gain": self.beta * later, "g_gain": (1 - self.beta) * now}
        return {"mu_gain": now}

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        slots["mu"] = mix(slots["mu"], g, self.beta)
        mu = scalars["mu_gain"] * slots["mu"]
        return mu + scalars["g_gain"] * g if self.nesterov else mu


class Orthogonalize(Rule):
    steps: tuple[Quintic, ...]
    eps: Hyper
    adaptive: bool
    preconditioning: str
    dimension_numbers: Any

    unscheduled = ("dimension_numbers",)
    sparse = False
    batched = True

    def routes(self, tree: Tree) -> Sequence[MatrixAxes | None]:
        return matrix_axes(self.dimension_numbers, tree)

    def plan(self, flow: Flow) -> States:
        routes = self.routes(flow.tree)
        for leaf in flow.leaves:
            axes, path, shape = routes[leaf.members[0]], flow.path(leaf), leaf.layout.shape
            if axes is None:
                raise Misuse(
                    f"it needs matrices, but {path!r} has shape {shape} and no dimension numbers. "
                    "`muon` hands such leaves to AdamW."
                )
            axes.order(len(shape), path)
        return super().plan(flow)

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        def iterate(x: jax.Array) -> jax.Array:
            return orthogonalize(x, self.steps, self.preconditioning, self.eps)

        assert isinstance(leaf.route, MatrixAxes)
        direction = leaf.route.map(iterate, g)
        return leaf.sum(jnp.conj(g) * direction) * direction if self.adaptive else direction


class ScaleByShape(Rule):
    consistent_rms: Hyper
    dimension_numbers: Any

    unscheduled = ("dimension_numbers",)

    def routes(self, tree: Tree) -> Sequence[MatrixAxes | None]:
        return matrix_axes(self.dimension_numbers, tree)

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        assert isinstance(leaf.route, MatrixAxes)
        inputs, outputs = leaf.route.fans(g.shape)
        if self.consistent_rms is None:
            return math.sqrt(max(1, outputs / inputs)) * g
        return self.consistent_rms * math.sqrt(max(inputs, outputs)) * g


class CoefficientsKind(Kind):
    def check(self, value: Any, where: str) -> Any:
        if isinstance(value, str):
            return OneOf(*_PRESETS).check(value, where)
        table = np.asarray(value, object)
        if table.ndim not in (1, 2) or table.shape[-1] != 3 or not table.size:
            raise ValueError(f"{where} must have shape (3,) or (steps, 3), but has {table.shape}.")
        number = Number(schedulable=False, traceable=False)
        rows = tuple(tuple(number.check(x, where) for x in row) for row in np.atleast_2d(table))
        return rows if table.ndim == 2 else rows[0]


Coefficients = Annotated[Any, CoefficientsKind()]
Bound = Annotated[str, OneOf("frobenius", "spectral", "aol", "schatten")]


@constructor
def scale_by_muon(
    ns_coeffs: Coefficients = _STANDARD,
    ns_steps: Size = 5,
    beta: Beta = 0.95,
    eps: NonNegative = 1e-8,
    mu_dtype: DType | None = None,
    *,
    nesterov: Flag = True,
    adaptive: Flag = False,
    preconditioning: Bound = "frobenius",
    weight_dimension_numbers: Any = None,
    bias_correction: Flag = True,
) -> Transform:
    """The orthogonalised momentum of `muon`, without its scaling by shape, for matrices only."""
    table: Any = _PRESETS.get(ns_coeffs, ns_coeffs)
    steps = table[-ns_steps:] if isinstance(table[0], tuple) else (table,) * ns_steps
    return recipe(
        Muon(beta, mu_dtype, nesterov, bias_correction),
        Orthogonalize(steps, eps, adaptive, preconditioning, weight_dimension_numbers),
    )


@constructor
def muon(
    learning_rate: NonNegative,
    ns_coeffs: Coefficients = _STANDARD,
    ns_steps: Size = 5,
    beta: Beta = 0.95,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    weight_decay_mask: Mask | None = None,
    mu_dtype: DType | None = None,
    *,
    nesterov: Flag = True,
    adaptive: Flag = False,
    preconditioning: Bound = "frobenius",
    adam_b1: Beta = 0.9,
    adam_b2: Beta = 0.999,
    adam_eps_root: NonNegative = 0.0,
    adam_weight_decay: NonNegative = 0.0,
    adam_learning_rate: NonNegative | None = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: Positive | None = None,
    muon_mask: Mask | None = None,
    bias_correction: Flag = True,
    decay_mode: DecayMode = "decoupled",
) -> Transform:
    """Muon: a matrix with the momentum `U S Vᵀ` steps along `-U Vᵀ`. Other leaves get `adamw`.

    A few Newton-Schulz steps stand in for the decomposition. The two groups are called "muon" and
    "adam" in the state and the metrics. Jordan et al., 2024, "Muon: An optimizer for hidden layers
    in neural networks"; Liu et al., 2025, "Muon is Scalable for LLM Training".

    Args:
        ns_coeffs: The `(a, b, c)` of the step `s = as + bs³ + cs⁵` on each singular value. Or a
            row of them for each step, of which the last `ns_steps` count; "standard"; "dion".
        weight_decay: With `weight_decay_mask`, the decay of the matrices. The other leaves have
            `adam_weight_decay`.
        nesterov: Nesterov's momentum, in both groups.
        adaptive: Multiply the direction by its inner product with the momentum.
        preconditioning: The bound on the singular values by which the momentum is first divided.
        muon_weight_dimension_numbers: A `MuonDimensionNumbers`, or a tree of them with `None` for
            AdamW's leaves, or a function that makes one. The default takes all leaves with two
            axes, as (inputs, outputs), and warns if that misses stacked layers or attention.
        consistent_rms: `None` multiplies the rate by `sqrt(max(1, outputs / inputs))`. A number
            multiplies it by `consistent_rms * sqrt(max(inputs, outputs))`, and 0.2 suits a rate
            that was tuned for AdamW.
        muon_mask: Leaves outside it go to AdamW, as embeddings and output heads should.
        bias_correction: Correct the momentum for its start at zero. PyTorch does not.

    Examples:
        >>> params = {"embed": jnp.ones((9, 4)), "w": jnp.ones((4, 4)), "b": jnp.ones(4)}
        >>> tx = gradtx.muon(0.02, adam_learning_rate=3e-3, muon_mask=~gradtx.select("embed"))
        >>> mu = tx.init(params)["partition"]["muon"]["muon"]["mu"]
        >>> [name for name in mu if mu[name] is not None]
        ['w']
    """
    axes = muon_weight_dimension_numbers
    orthogonal = scale_by_muon(
        ns_coeffs,
        ns_steps,
        beta,
        eps,
        mu_dtype,
        nesterov=nesterov,
        adaptive=adaptive,
        preconditioning=preconditioning,
        weight_dimension_numbers=axes,
        bias_correction=bias_correction,
    )
    direction = recipe(orthogonal, ScaleByShape(consistent_rms, axes))
    adam = Adam(adam_b1, adam_b2, eps, adam_eps_root, mu_dtype, nesterov)
    adam_rate = learning_rate if adam_learning_rate is None else adam_learning_rate
    groups = {
        "muon": optimizer(direction, learning_rate, weight_decay, weight_decay_mask, decay_mode),
        "adam": optimizer(adam, adam_rate, adam_weight_decay, None, decay_mode),
    }
    titled = tuple((label, _titled(tx)) for label, tx in groups.items())
    return Partition(titled, MuonLabels(axes, muon_mask), may_be_empty=True)


def _titled(tx: Transform) -> Transform:
    """The same stages, which messages and summaries attribute to `muon`."""
    return Chain(tuple(link._replace(origin="muon") for link in tx._links()))
