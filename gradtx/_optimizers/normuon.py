"""NorMuon: Muon whose outputs all move by about as much."""

import functools
from typing import Any

import jax

from gradtx._chain.chain import recipe
from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._optimizers.adam import Adam
from gradtx._optimizers.coefficients import STANDARD, Coefficients, Operands, steps_of
from gradtx._optimizers.matrices import LAST_TWO, MatrixAxes
from gradtx._optimizers.missed_weights import MuonLabels
from gradtx._optimizers.muon import Group, Muon, Orthogonalize, beside_adam, scaled_by_shape
from gradtx._optimizers.orthogonal import frobenius
from gradtx._spec.arguments import (
    AxisNames,
    Beta,
    DType,
    Flag,
    Hyper,
    NonNegative,
    Positive,
    Rate,
    Size,
)
from gradtx._spec.numerics import abs_sq, mix, ratio, sqrt
from gradtx._spec.selectors import Mask
from gradtx._spec.values import constructor
from gradtx._storage.formats import Shape
from gradtx._storage.slots import Slot
from gradtx._transforms.decay import DecayMode


class NorMuon(Orthogonalize):
    b2: Hyper = 0.95

    name = "normuon"

    def slots(self) -> dict[str, Slot]:
        return self._slots_for(LAST_TWO)

    def _slots_for(self, route: Any) -> dict[str, Slot]:
        shape = functools.partial(_one_for_each_output, route)
        return {"nu": Slot(nonnegative=True, exact=True, shape=shape)}

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        axes = leaf.route
        assert isinstance(axes, MatrixAxes)
        pieces = list(map(self._orthogonal, axes.split(g)))
        squares = [abs_sq(x).mean(-2, keepdims=True) for x in pieces]
        slots["nu"] = mix(slots["nu"], axes.join(squares, slots["nu"].shape), self.b2)
        return axes.join(list(map(self._evened, pieces, axes.split(slots["nu"]))), g.shape)

    def _evened(self, x: jax.Array, nu: jax.Array) -> jax.Array:
        even = x * ratio(1.0, sqrt(nu) + self.eps)
        return self._scaled(even * ratio(frobenius(x), frobenius(even) + self.eps))


def _one_for_each_output(axes: MatrixAxes, shape: Shape) -> Shape:
    return tuple(1 if i - len(shape) in axes.reduction_axis else n for i, n in enumerate(shape))


@constructor
def normuon(
    learning_rate: Rate,
    beta: Beta = 0.95,
    b2: Beta = 0.95,
    eps: NonNegative = 1e-10,
    *,
    weight_decay: NonNegative = 0.0,
    weight_decay_mask: Mask | None = None,
    matrices: Any = None,
    muon_mask: Mask | None = None,
    consistent_rms: Positive | None = None,
    ns_coeffs: Coefficients = STANDARD,
    ns_steps: Size = 5,
    ns_dtype: Operands | None = None,
    mu_dtype: DType | None = None,
    nesterov: Flag = True,
    adam_learning_rate: Rate | None = None,
    adam_b1: Beta = 0.9,
    adam_b2: Beta = 0.95,
    adam_weight_decay: NonNegative = 0.0,
    adam_weight_decay_mask: Mask | None = None,
    decay_mode: DecayMode = "decoupled",
    shard_over: AxisNames | None = None,
) -> Transform:
    """NorMuon: `muon`, with each output's step divided by its running root mean square.

    The matrix's step then gets back the norm that Muon gave it. Other leaves get `adamw`, without
    Nesterov's momentum. Arguments that are not listed here are those of `muon`.

    Li et al., 2025, "NorMuon: Making Muon more efficient and scalable".

    Args:
        b2: The decay of the mean squares. They take one number for each output.
    """
    rule = NorMuon(matrices, steps_of(ns_coeffs, ns_steps), eps, ns_dtype, b2=b2)
    momentum = Muon(beta, mu_dtype, nesterov, bias_correction=False)
    direction = recipe(momentum, scaled_by_shape(rule, consistent_rms))
    adam = Adam(adam_b1, adam_b2, eps, 0.0, mu_dtype, False)
    return beside_adam(
        "normuon",
        Group(direction, learning_rate, weight_decay, weight_decay_mask),
        Group(adam, adam_learning_rate, adam_weight_decay, adam_weight_decay_mask),
        MuonLabels(matrices, muon_mask),
        decay_mode,
        shard_over,
    )
