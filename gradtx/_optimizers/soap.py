"""SOAP: Adam in the eigenbasis of Shampoo's preconditioner."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradtx._chain.engine import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._optimizers.adam import Adam
from gradtx._optimizers.orthogonal import adjoint
from gradtx._spec.arguments import (
    Beta,
    Count,
    Hyper,
    NonNegative,
    Size,
)
from gradtx._spec.numerics import abs_sq, mix, ratio, sqrt
from gradtx._spec.selectors import Mask
from gradtx._spec.values import constructor
from gradtx._storage.formats import Shape
from gradtx._storage.slots import Slot
from gradtx._transforms.decay import (
    DecayMode,
    optimizer,
)

_SIDES = {"left": -2, "right": -1}

_LARGEST_STEP = 10
"""In the bases, as a multiple of the rate. With equal betas, Adam's own steps never exceed one."""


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
        # A matrix's first gradient only finds its bases, so its steps count from the second.
        since = jnp.where(t == 1, 0, (last["since_refresh"] + 1) % self.precondition_frequency)
        return {
            "plain": super().scalars(t, last),
            "rotated": super().scalars(jnp.maximum(t - 1, 1), last),
            "has_history": t > 2,
            "since_refresh": since,
            "refresh": (t > 1) & (since == 0),
        }

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        sides = [side for side in _SIDES if side in slots]
        if not sides:
            return super().apply(g, slots, scalars["plain"], leaf)

        # A matrix has no bases until it gets a gradient that is not zero, however late that is.
        # Moments gathered before then would be read in a basis that they do not belong to.
        waiting = _is_zero(slots[sides[0]])
        # Release 0.1.0 stored such moments at its first step, so that step's are never read.
        remembers = scalars["has_history"] & ~waiting
        mu, nu = (jnp.where(remembers, slots[name], 0) for name in ("mu", "nu"))
        counted = jnp.where(waiting, 0, g)

        mu_gain, nu_gain = scalars["rotated"]["mu_gain"], scalars["rotated"]["nu_gain"]
        slots["mu"] = exact = mix(mu, counted, self.b1)
        # Compression adds noise to the momentum, also in directions that no gradient has. Counted
        # as part of the gradient, that noise raises the second moment there too.
        counted += (slots["mu"] - exact) / (1 - self.b1)
        mean = mu_gain * _into_bases(slots["mu"], slots)
        nu = mix(nu, abs_sq(_into_bases(counted, slots)), self.b2)
        # The momentum follows a new basis exactly, but the second moment can only be permuted.
        # Where few gradients have been seen, as in a rare row of an embedding, it can then be near
        # zero under a large momentum, so it is raised.
        least_root = jnp.maximum(jnp.abs(mean) / _LARGEST_STEP - self.eps, 0)
        nu = jnp.maximum(nu, least_root**2 / nu_gain)
        direction = _out_of_bases(ratio(mean, sqrt(nu_gain * nu) + self.eps), slots)

        for side in sides:
            gram = g @ adjoint(g) if side == "left" else adjoint(g) @ g
            slots[side] = mix(slots[side], gram, self.shampoo_beta)
            # Eigenvectors have no derivative where eigenvalues repeat, as they do at zero.
            factor, basis = lax.stop_gradient((slots[side], slots[f"{side}_basis"]))
            refreshed = functools.partial(_refreshed, _SIDES[side], factor)
            basis, nu = lax.cond(scalars["refresh"], refreshed, lambda *same: same, basis, nu)
            slots[f"{side}_basis"] = _solved(factor, basis, waiting & ~_is_zero(factor))
        slots["nu"] = nu
        return direction

    def _side_shape(self, axis: int, shape: Shape) -> Shape | None:
        if len(shape) < 2 or not 1 < shape[axis] <= self.max_precond_dim:
            return None
        return (*shape[:-2], shape[axis], shape[axis])


def _identity(axis: int, param: jax.Array) -> jax.Array:
    n = param.shape[axis]
    return jnp.broadcast_to(jnp.eye(n, dtype=param.dtype), (*param.shape[:-2], n, n))


def _into_bases(x: jax.Array, slots: Slots) -> jax.Array:
    if "left" in slots:
        x = adjoint(slots["left_basis"]) @ x
    if "right" in slots:
        x = x @ slots["right_basis"]
    return x


def _out_of_bases(x: jax.Array, slots: Slots) -> jax.Array:
    if "left" in slots:
        x = slots["left_basis"] @ x
    if "right" in slots:
        x = x @ adjoint(slots["right_basis"])
    return x


def _is_zero(factor: jax.Array) -> jax.Array:
    """One flag for each matrix of a stack. A Gram matrix is zero if its diagonal is."""
    return jnp.all(jnp.diagonal(factor, axis1=-2, axis2=-1) == 0, axis=-1)[..., None, None]


def _refreshed(
    axis: int, factor: jax.Array, basis: jax.Array, nu: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The basis after one step of power iteration, and the second moment in its order."""
    product = jnp.matmul(factor, basis, precision="highest")
    eigenvalues = jnp.sum(jnp.conj(basis) * product, axis=-2).real
    # QR turns the first column towards the largest eigenvalue, the second towards the next, and so
    # on. Sorting first keeps each column near the direction that its second moment describes.
    order = jnp.argsort(eigenvalues, axis=-1, descending=True)
    product = jnp.take_along_axis(product, order[..., None, :], axis=-1)
    along_axis = order[..., :, None] if axis == -2 else order[..., None, :]
    return jnp.linalg.qr(product).Q, jnp.take_along_axis(nu, along_axis, axis=axis)


def _solved(factor: jax.Array, basis: jax.Array, due: jax.Array) -> jax.Array:
    """The eigenvectors, in descending order, of the matrices that are due. Others keep `basis`."""

    def solve(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        basis, due = carry
        eigenvectors = jnp.linalg.eigh(factor).eigenvectors[..., ::-1]
        return jnp.where(due, eigenvectors, basis), jnp.zeros_like(due)

    # This loop runs once or not at all. Under `vmap`, a `cond` would solve at every step.
    return lax.while_loop(lambda carry: carry[1].any(), solve, (basis, due))[0]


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

    Both products are moving averages. A matrix's first gradient that is not zero moves nothing: the
    bases are solved from it, and then follow by power iteration. Gradients of the update treat them
    as constants. In the bases, no element steps by more than ten times the rate. A leaf's last two
    axes are its matrix, and any others count stacked matrices. Vectors and scalars get plain Adam.

    Vyas et al., 2024, "SOAP: Improving and Stabilizing Shampoo using Adam".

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
