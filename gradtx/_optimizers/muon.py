"""Muon: momentum, orthogonalised, for matrices, and AdamW for all else."""

import math
from collections.abc import Hashable
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx._chain.chain import Chain, recipe
from gradtx._chain.rule import Rule
from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._optimizers.adam import Adam
from gradtx._optimizers.coefficients import STANDARD, Coefficients, Operands, steps_of
from gradtx._optimizers.fine_slots import ByteSlot
from gradtx._optimizers.matrices import MatrixAxes, MatrixRule
from gradtx._optimizers.missed_weights import MuonLabels
from gradtx._optimizers.orthogonal import Quintic, orthogonalize
from gradtx._spec.arguments import (
    AxisNames,
    Beta,
    DType,
    Flag,
    Hyper,
    NonNegative,
    OneOf,
    Positive,
    Rate,
    Size,
)
from gradtx._spec.numerics import debias, mix
from gradtx._spec.selectors import Mask
from gradtx._spec.values import constructor
from gradtx._storage.formats import Shape
from gradtx._storage.slots import Slot
from gradtx._transforms.decay import (
    DecayMode,
    optimizer,
)
from gradtx._transforms.groups import Partition
from gradtx._transforms.sharing import shared_out


class Muon(Rule):
    """The momentum. It is a stage of its own so that its slots are updated in place, unstacked."""

    beta: Hyper
    mu_dtype: str | None
    nesterov: bool
    bias_correction: bool

    elementwise = True

    def slots(self) -> dict[str, Slot]:
        return {"mu": ByteSlot(dtype=self.mu_dtype)}

    def scalars(self, t: jax.Array, last: Scalars) -> Scalars:
        now, later = (debias(self.beta, s) if self.bias_correction else 1.0 for s in (t, t + 1))
        if self.nesterov:
            return {"mu_gain": self.beta * later, "g_gain": (1 - self.beta) * now}
        return {"mu_gain": now}

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        slots["mu"] = mix(slots["mu"], g, self.beta)
        mu = scalars["mu_gain"] * slots["mu"]
        return mu + scalars["g_gain"] * g if self.nesterov else mu


class Orthogonalize(MatrixRule):
    """All of Muon's work that needs whole matrices."""

    matrices: Any
    steps: tuple[Quintic, ...]
    eps: Hyper
    ns_dtype: str | None
    adaptive: bool = False
    preconditioning: str = "frobenius"
    by_shape: str | None = None
    """Scale each matrix by its "aspect" ratio, or so that its elements have an "rms" of one."""

    batched = True
    _normalizes = True
    _instead = "`muon` hands such leaves to AdamW."

    def stacked_axes(self, route: Hashable, shape: Shape) -> int:
        return 0 if self.adaptive else super().stacked_axes(route, shape)

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        assert isinstance(leaf.route, MatrixAxes)
        direction = leaf.route.map(self._orthogonal, g)
        if self.adaptive:
            direction *= leaf.sum(jnp.conj(g) * direction)
        return leaf.route.map(self._scaled, direction) if self.by_shape else direction

    def _orthogonal(self, x: jax.Array) -> jax.Array:
        in_bfloat16 = self.ns_dtype == "bfloat16"
        return orthogonalize(x, self.steps, self.preconditioning, self.eps, in_bfloat16)

    def _scaled(self, x: jax.Array) -> jax.Array:
        inputs, outputs = x.shape[-2:]
        return math.sqrt(max(inputs, outputs) / (1 if self.by_shape == "rms" else inputs)) * x


class ConsistentRms(Rule):
    """The part of the scaling by shape that needs no whole matrix."""

    consistent_rms: Hyper

    name = "scale_by_shape"  # As stored states call it.
    elementwise = True

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        return g if self.consistent_rms is None else self.consistent_rms * g


def scaled_by_shape(rule: Orthogonalize, consistent_rms: Hyper) -> Transform:
    by_shape = "aspect" if consistent_rms is None else "rms"
    return recipe(rule.replace(by_shape=by_shape), ConsistentRms(consistent_rms))


class Group(NamedTuple):
    """The arguments of `optimizer` for one of Muon's two groups."""

    direction: Transform
    learning_rate: Any
    weight_decay: Any
    weight_decay_mask: Any


def beside_adam(
    name: str, own: Group, adam: Group, labels: MuonLabels, decay_mode: Any, shard_over: Any
) -> Transform:
    """`own` for the matrices and `adam` for the rest. Messages attribute all stages to `name`."""
    if adam.learning_rate is None:
        adam = adam._replace(learning_rate=own.learning_rate)
    chains = {
        "muon": shared_out(optimizer(*own, decay_mode), shard_over),
        "adam": optimizer(*adam, decay_mode),
    }
    groups = tuple(
        (label, Chain(tuple(link._replace(origin=name) for link in tx._links())))
        for label, tx in chains.items()
    )
    return Partition(groups, labels, may_be_empty=True)


def _either(matrices: Any, dimension_numbers: Any) -> Any:
    if matrices is not None and dimension_numbers is not None:
        raise ValueError("muon: pass `matrices` or the dimension numbers, not both.")
    return dimension_numbers if matrices is None else matrices


_BOUNDS = OneOf("frobenius", "spectral", "aol", "schatten")


@constructor
def scale_by_muon(
    ns_coeffs: Coefficients = STANDARD,
    ns_steps: Size = 5,
    beta: Beta = 0.95,
    eps: NonNegative = 1e-8,
    mu_dtype: DType | None = None,
    *,
    nesterov: Flag = True,
    adaptive: Flag = False,
    preconditioning: Annotated[str, _BOUNDS] = "frobenius",
    weight_dimension_numbers: Any = None,
    bias_correction: Flag = True,
    matrices: Any = None,
    ns_dtype: Operands | None = None,
) -> Transform:
    """The orthogonalised momentum of `muon`, without its scaling by shape, for matrices only."""
    axes, steps = _either(matrices, weight_dimension_numbers), steps_of(ns_coeffs, ns_steps)
    return recipe(
        Muon(beta, mu_dtype, nesterov, bias_correction),
        Orthogonalize(axes, steps, eps, ns_dtype, adaptive, preconditioning),
    )


@constructor
def muon(
    learning_rate: Rate,
    ns_coeffs: Coefficients = STANDARD,
    ns_steps: Size = 5,
    beta: Beta = 0.95,
    eps: NonNegative = 1e-8,
    weight_decay: NonNegative = 0.0,
    weight_decay_mask: Mask | None = None,
    mu_dtype: DType | None = None,
    *,
    nesterov: Flag = True,
    adaptive: Flag = False,
    preconditioning: Annotated[str, _BOUNDS] = "frobenius",
    adam_b1: Beta = 0.9,
    adam_b2: Beta = 0.999,
    adam_eps_root: NonNegative = 0.0,
    adam_weight_decay: NonNegative = 0.0,
    adam_learning_rate: Rate | None = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: Positive | None = None,
    muon_mask: Mask | None = None,
    bias_correction: Flag = True,
    decay_mode: DecayMode = "decoupled",
    matrices: Any = None,
    ns_dtype: Operands | None = None,
    adam_weight_decay_mask: Mask | None = None,
    shard_over: AxisNames | None = None,
) -> Transform:
    """Muon: a matrix with the momentum `U S Vᵀ` steps along `-U Vᵀ`. Other leaves get `adamw`.

    A few Newton-Schulz steps stand in for the decomposition. The two groups are called "muon" and
    "adam" in the state and the metrics. Jordan et al., 2024, "Muon: An optimizer for hidden layers
    in neural networks"; Liu et al., 2025, "Muon is Scalable for LLM Training".

    Args:
        ns_coeffs: The `(a, b, c)` of the step `s = as + bs³ + cs⁵` on each singular value. Or a
            row of them for each step, of which the last `ns_steps` count. Or "standard", "dion"
            or "polar_express".
        weight_decay: With `weight_decay_mask`, the decay of the matrices. The other leaves have
            `adam_weight_decay` and `adam_weight_decay_mask`.
        nesterov: Nesterov's momentum, in both groups.
        adaptive: Multiply the direction by its inner product with the momentum.
        preconditioning: The bound on the singular values by which the momentum is first divided.
        muon_weight_dimension_numbers: Optax's name for `matrices`.
        consistent_rms: `None` multiplies the rate by `sqrt(max(1, outputs / inputs))`. A number
            multiplies it by `consistent_rms * sqrt(max(inputs, outputs))`, and 0.2 suits a rate
            that was tuned for AdamW.
        muon_mask: Leaves outside it go to AdamW, as embeddings and output heads should.
        bias_correction: Correct the momentum for its start at zero. PyTorch does not.
        matrices: `transformer_matrices()`. Or a `matrix`, or a tree of them with `None` for AdamW's
            leaves, or a function that makes one. The default takes all leaves with two axes, as
            (inputs, outputs), and is refused if `muon_mask` lets in a leaf with more.
        ns_dtype: "bfloat16" keeps the iteration's matrices in that type, as PyTorch does.
        shard_over: An axis of the mesh, or a tuple of them. Each matrix is then worked on by one
            of its devices. See `shard_matrices`.

    Examples:
        >>> params = {"embed": jnp.ones((9, 4)), "w": jnp.ones((4, 4)), "b": jnp.ones(4)}
        >>> tx = gradtx.muon(0.02, adam_learning_rate=3e-3, muon_mask=~gradtx.select("embed"))
        >>> mu = tx.init(params)["partition"]["muon"]["muon"]["mu"]
        >>> [name for name in mu if mu[name] is not None]
        ['w']
    """
    axes, steps = _either(matrices, muon_weight_dimension_numbers), steps_of(ns_coeffs, ns_steps)
    rule = Orthogonalize(axes, steps, eps, ns_dtype, adaptive, preconditioning)
    momentum = Muon(beta, mu_dtype, nesterov, bias_correction)
    direction = recipe(momentum, scaled_by_shape(rule, consistent_rms))
    adam = Adam(adam_b1, adam_b2, eps, adam_eps_root, mu_dtype, nesterov)
    return beside_adam(
        "muon",
        Group(direction, learning_rate, weight_decay, weight_decay_mask),
        Group(adam, adam_learning_rate, adam_weight_decay, adam_weight_decay_mask),
        MuonLabels(axes, muon_mask),
        decay_mode,
        shard_over,
    )
