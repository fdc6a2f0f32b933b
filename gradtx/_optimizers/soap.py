"""SOAP: Adam in the eigenbasis of Shampoo's preconditioner."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradtx._core.arguments import (
    Beta,
    Count,
    Hyper,
    NonNegative,
    Size,
)
from gradtx._core.engine import Scalars
from gradtx._core.numerics import mix, sqrt
from gradtx._core.selectors import Mask
from gradtx._core.slots import Shape, Slot
from gradtx._core.transform import Transform
from gradtx._core.values import constructor
from gradtx._core.views import LeafView, Slots
from gradtx._optimizers.adam import Adam
from gradtx._optimizers.orthogonal import adjoint
from gradtx._transforms.decay import (
    DecayMode,
    optimizer,
)

_SIDES = {"left": -2, "right": -1}


class Soap(Adam):
    shampoo_beta: Hyper = 0.95
    precondition_frequency: Any = 10
    max_precond_dim: int = 10_000

    elementwise = False
    sparse = False

    def slots(self) -> dict[str, Slot]:
        slots = super().slots()
        for side, axis in _SIDES.items():
            shape = functools.partial(self._side_shape, axis)
            slots[side] = Slot(exact=True, shape=shape)
            slots[f"{side}_basis"] = Slot(
                functools.partial(_identity, axis), exact=True, shape=shape
            )
        return slots

    def carried(self) -> Scalars:
        return {"since_refresh": 0}

    def scalars(self, t: jax.Array, last: Scalars) -> Scalars:
        since = (last["since_refresh"] + 1) % self.precondition_frequency
        refresh = jnp.where(t == 1, 2, jnp.where(since == 0, 1, 0))
        return super().scalars(t, last) | {"since_refresh": since, "refresh": refresh}

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        def rotated(x: jax.Array, back: bool = False) -> jax.Array:
            if "left" in slots:
                x = (slots["left_basis"] if back else adjoint(slots["left_basis"])) @ x
            if "right" in slots:
                x = x @ (adjoint(slots["right_basis"]) if back else slots["right_basis"])
            return x

        slots["mu"] = mix(slots["mu"], g, self.b1)
        scale = sqrt(self.second_moment(rotated(g), slots, scalars)) + self.eps
        direction = rotated(scalars["mu_gain"] * rotated(slots["mu"]) / scale, back=True)
        for side in filter(slots.__contains__, _SIDES):
            gram = g @ adjoint(g) if side == "left" else adjoint(g) @ g
            slots[side] = mix(slots[side], gram, self.shampoo_beta)
            # Eigenvectors have no derivative where eigenvalues repeat, as they do at zero.
            known = lax.stop_gradient((slots[side], slots[f"{side}_basis"]))
            slots[f"{side}_basis"] = lax.switch(scalars["refresh"], _REFRESHES, *known)
        return direction

    def _side_shape(self, axis: int, shape: Shape) -> Shape | None:
        if len(shape) < 2 or not 1 < shape[axis] <= self.max_precond_dim:
            return None
        return (*shape[:-2], shape[axis], shape[axis])


def _identity(axis: int, param: jax.Array) -> jax.Array:
    n = param.shape[axis]
    return jnp.broadcast_to(jnp.eye(n, dtype=param.dtype), (*param.shape[:-2], n, n))


def _kept(gram: jax.Array, basis: jax.Array) -> jax.Array:
    return basis


def _improved(gram: jax.Array, basis: jax.Array) -> jax.Array:
    """One step of power iteration, which needs the eigenvectors in descending order."""
    return jnp.linalg.qr(jnp.matmul(gram, basis, precision="highest")).Q


def _solved(gram: jax.Array, basis: jax.Array) -> jax.Array:
    return jnp.linalg.eigh(gram).eigenvectors[..., ::-1]


_REFRESHES = (_kept, _improved, _solved)


@constructor
def scale_by_soap(
    b1: Beta = 0.95,
    b2: Beta = 0.95,
    eps: NonNegative = 1e-8,
    *,
    shampoo_beta: Beta | None = None,
    precondition_frequency: Count = 10,
    max_precond_dim: Size = 10_000,
) -> Transform:
    """The direction of `soap`, without rate, sign or decay."""
    return Soap(
        b1,
        b2,
        eps,
        shampoo_beta=b2 if shampoo_beta is None else shampoo_beta,
        precondition_frequency=precondition_frequency,
        max_precond_dim=max_precond_dim,
    )


@constructor
def soap(
    learning_rate: NonNegative,
    b1: Beta = 0.95,
    b2: Beta = 0.95,
    eps: NonNegative = 1e-8,
    *,
    shampoo_beta: Beta | None = None,
    precondition_frequency: Count = 10,
    max_precond_dim: Size = 10_000,
    weight_decay: NonNegative | None = None,
    mask: Mask | None = None,
    decay_mode: DecayMode = "decoupled",
) -> Transform:
    """SOAP: `adam` on `Lᵀ G R`, where `L` and `R` hold the eigenvectors of `G Gᵀ` and `Gᵀ G`.

    Both products are moving averages. The bases start as identities, are solved for after step one,
    and then follow by power iteration. Gradients of the update treat them as constants. A leaf's
    last two axes are its matrix, and any others count stacked matrices. Vectors and scalars get
    plain Adam. Vyas et al., 2024, "SOAP: Improving and Stabilizing Shampoo using Adam".

    Args:
        shampoo_beta: The decay of the two averages. The default is `b2`.
        precondition_frequency: How many steps pass between two refreshes of the bases.
        max_precond_dim: A longer axis, such as a vocabulary, is not rotated. An axis of length `n`
            that is rotated costs `2n²` numbers of state.
    """
    rule = scale_by_soap(
        b1,
        b2,
        eps,
        shampoo_beta=shampoo_beta,
        precondition_frequency=precondition_frequency,
        max_precond_dim=max_precond_dim,
    )
    return optimizer(rule, learning_rate, weight_decay, mask, decay_mode)
