"""SOAP: Adam in the eigenbasis of Shampoo's preconditioner."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gradtx._chain.flow import Flow
from gradtx._chain.program import State
from gradtx._chain.rule import Rule, counts_leaves
from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._optimizers.adam import Adam
from gradtx._optimizers.bases import (
    SIDES,
    Arrays,
    Pieces,
    eigenvalues,
    eyes,
    into_bases,
    is_zero,
    out_of_bases,
    refreshed,
    solved,
    square_shapes,
    without_shift,
)
from gradtx._optimizers.matrices import LAST_TWO, MatrixAxes, MatrixRule
from gradtx._optimizers.orthogonal import adjoint
from gradtx._spec.arguments import (
    AxisNames,
    Beta,
    Count,
    Flag,
    Hyper,
    NonNegative,
    Rate,
    Size,
)
from gradtx._spec.errors import Misuse, quoted
from gradtx._spec.numerics import abs_sq, mix, ratio, sqrt
from gradtx._spec.selectors import Mask, select
from gradtx._spec.trees import Tree
from gradtx._spec.values import constructor
from gradtx._storage.formats import Shape
from gradtx._storage.slots import Slot
from gradtx._transforms.decay import (
    DecayMode,
    optimizer,
)
from gradtx._transforms.sharing import shared_out

_LARGEST_STEP = 10
"""In the bases, as a multiple of the rate. With equal betas, Adam's own steps never exceed one."""


class Soap(Adam, MatrixRule):  # type: ignore[misc]  # mypy takes them for two tuples.
    shampoo_beta: Hyper = 0.95
    precondition_frequency: Any = 10
    max_precond_dim: int = 10_000
    matrices: Any = None
    kl: bool = False
    counts_leaves: bool = False
    """Whether `scalars` gets each leaf's own count. `run` sets it."""

    elementwise = False

    def routes(self, tree: Tree) -> Sequence[MatrixAxes | None]:
        if self.matrices is not None:
            return super().routes(tree)
        return [LAST_TWO if yes else None for yes in select(min_ndim=2).matches(tree)]

    def check_start(self, flow: Flow) -> None:
        super().check_start(flow)
        unclear = [leaf for leaf in flow.leaves if len(leaf.layout.of_one_layer.shape) > 2]
        if self.matrices is None and unclear:
            paths = quoted(flow.tree.paths[i] for leaf in unclear for i in leaf.members)
            raise Misuse(
                f"without `matrices` it cannot tell which axes of {paths} form a matrix. The first "
                f"has shape {unclear[0].layout.of_one_layer.shape}. If its first axis counts "
                "layers, put `per_layer` before the optimizer. Or pass "
                "`matrices=gradtx.transformer_matrices()`, or a tree of `gradtx.matrix`. For the "
                "last two axes of every leaf that has them, pass "
                "`matrices=gradtx.transformer_matrices({gradtx.select(min_ndim=2): "
                "gradtx.matrix()})`."
            )

    def slots(self) -> dict[str, Slot]:
        return self._slots_for(LAST_TWO)

    def _slots_for(self, route: Any) -> dict[str, Slot]:
        slots = super().slots()
        for side in SIDES:
            shape = functools.partial(self._side_shape, route, side)
            slots[side] = Slot(exact=True, shape=shape)
            identity = functools.partial(_identity, route, side)
            slots[f"{side}_basis"] = Slot(identity, exact=True, shape=shape)
        return slots

    def carried(self) -> Scalars:
        return {"since_refresh": 0}

    def scalars(self, t: jax.Array, last: Scalars) -> Scalars:
        # A matrix's first gradient only finds its bases, so its steps count from the second.
        # The stage's own counter would pass over a leaf that has no gradient at just those steps.
        steps = t.astype(jnp.int32) - 1 if self.counts_leaves else last["since_refresh"] + 1
        since = jnp.where(t == 1, 0, steps % self.precondition_frequency)
        return {
            "plain": super().scalars(t, last),
            "rotated": super().scalars(jnp.maximum(t - 1, 1), last),
            "has_history": t > 2,
            "since_refresh": since,
            "refresh": (t > 1) & (since == 0),
        }

    def run(self, flow: Flow, state: State) -> tuple[Flow, State]:
        return Rule.run(self.replace(counts_leaves=counts_leaves(self, flow)), flow, state)

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        sides, axes = [side for side in SIDES if side in slots], leaf.route
        if not sides:
            return super().apply(g, slots, scalars["plain"], leaf)
        assert isinstance(axes, MatrixAxes)
        pieces, grads = Pieces(slots, axes, g.shape), axes.split(g)

        # A matrix has no bases until it gets a gradient that is not zero, however late that is.
        # Moments gathered before then would be read in a basis that they do not belong to.
        waiting = list(map(is_zero, pieces[sides[0]]))
        pairs = zip(waiting, grads, strict=True)
        waits = axes.join([jnp.broadcast_to(flag, x.shape) for flag, x in pairs], g.shape)
        # Release 0.1.0 stored such moments at its first step, so that step's are never read.
        remembers = scalars["has_history"] & ~waits
        mu, nu = (jnp.where(remembers, slots[name], 0) for name in ("mu", "nu"))
        counted = jnp.where(waits, 0, g)

        mu_gain, nu_gain = scalars["rotated"]["mu_gain"], scalars["rotated"]["nu_gain"]
        slots["mu"] = exact = mix(mu, counted, self.b1)
        mu = slots._rounded("mu")
        # Compression adds noise to the momentum, also in directions that no gradient has. Counted
        # as part of the gradient, that noise raises the second moment there too.
        counted += (mu - exact) / (1 - self.b1)
        mean = mu_gain * pieces.map(into_bases, mu)
        nu = mix(nu, abs_sq(pieces.map(into_bases, counted)), self.b2)
        # The momentum follows a new basis exactly, but the second moment can only be permuted.
        # Where few gradients have been seen, as in a rare row of an embedding, it can then be near
        # zero under a large momentum, so it is raised.
        least_root = jnp.maximum(jnp.abs(mean) / _LARGEST_STEP - self.eps, 0)
        nu = jnp.maximum(nu, least_root**2 / nu_gain)
        direction = pieces.map(out_of_bases, ratio(mean, sqrt(nu_gain * nu) + self.eps))

        slots["nu"] = nu
        factors = list(map(self._next_factors, grads, pieces.each(), waiting))
        for side in sides:
            pieces[side] = [own[side] for own in factors]
        # A basis of zeros asks `Refresh` to solve for it.
        starts = [flag & ~is_zero(x) for flag, x in zip(waiting, pieces[sides[0]], strict=True)]
        for name in (f"{side}_basis" for side in sides):
            pieces[name] = [jnp.where(s, 0, x) for s, x in zip(starts, pieces[name], strict=True)]
        slots._reductions["due"] = jnp.sum(jnp.stack(starts) | scalars["refresh"])
        return direction

    def _next_factors(self, g: jax.Array, old: Arrays, waiting: jax.Array) -> Arrays:
        facing = {"left": g, "right": adjoint(g)}
        sides = [side for side in SIDES if side in old]
        if not self.kl or len(sides) == 1:
            grams = {side: facing[side] @ adjoint(facing[side]) for side in sides}
            return {side: mix(old[side], grams[side], self.shampoo_beta) for side in sides}

        # Each factor sees the gradient divided by the other one, so neither may start at zero.
        # They start as multiples of the identity whose product is the gradient's mean square.
        size = sqrt(abs_sq(g).mean((-2, -1), keepdims=True))
        last = {x: jnp.where(waiting, size * eyes(old[x].shape, size.dtype), old[x]) for x in sides}
        new = {}
        for side, other in zip(sides, reversed(sides), strict=True):
            basis = old[f"{other}_basis"]
            values = jnp.maximum(eigenvalues(basis, last[other] @ basis), self.eps)
            turned = facing[side] @ basis
            gram = (turned * ratio(1 / basis.shape[-1], values[..., None, :])) @ adjoint(turned)
            new[side] = mix(last[side], gram, self.shampoo_beta)
        return new

    @property
    def _is_costly(self) -> bool:
        return True

    def periodic_update(self, scalars: Scalars, totals: Scalars) -> tuple[Rule, jax.Array] | None:
        if not totals:
            return None  # There are only vectors.
        return Refresh(**self.fields()), totals["due"] > 0

    def _side_shape(self, axes: MatrixAxes | None, side: str, shape: Shape) -> Shape | None:
        if axes is None or len(shape) < 2:
            return None
        squares = square_shapes(axes, side, shape)
        is_rotated = 1 < max(square[-1] for square in squares) <= self.max_precond_dim
        return axes.slot_shape(shape, squares) if is_rotated else None


class Refresh(Soap):
    """Solves for the first bases, and later turns them towards the factors' eigenvectors."""

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        sides, axes = [side for side in SIDES if side in slots], leaf.route
        if not sides:
            return g
        assert isinstance(axes, MatrixAxes)
        pieces, nus = Pieces(slots, axes, g.shape), axes.split(slots["nu"])
        for side in sides:
            # Eigenvectors have no derivative where eigenvalues repeat, as they do at zero.
            factors, bases = lax.stop_gradient((pieces[side], pieces[f"{side}_basis"]))
            for i, (factor, basis) in enumerate(zip(factors, bases, strict=True)):
                is_new = jnp.all(basis == 0, axis=(-2, -1), keepdims=True)
                turned, permuted = refreshed(SIDES[side], factor, basis, nus[i])
                nus[i] = jnp.where(scalars["refresh"], permuted, nus[i])
                # KL's first factors are mostly the identity that they start from.
                first = without_shift(factor) if self.kl else factor
                bases[i] = solved(first, jnp.where(scalars["refresh"], turned, basis), is_new)
            pieces[f"{side}_basis"] = bases
        slots["nu"] = axes.join(nus, g.shape)
        return g


def _identity(axes: MatrixAxes, side: str, param: jax.Array) -> jax.Array:
    squares = square_shapes(axes, side, param.shape)
    return axes.to_slot(param.shape, [eyes(shape, param.dtype) for shape in squares])


@constructor
def scale_by_soap(
    b1: Beta = 0.95,
    b2: Beta = 0.95,
    eps: NonNegative = 1e-8,
    *,
    shampoo_beta: Beta | None = None,
    precondition_frequency: Count = 10,
    max_precond_dim: Size = 10_000,
    matrices: Any = None,
    kl: Flag = False,
) -> Transform:
    """The direction of `soap`, without rate, sign or decay."""
    return Soap(
        b1,
        b2,
        eps,
        shampoo_beta=b2 if shampoo_beta is None else shampoo_beta,
        precondition_frequency=precondition_frequency,
        max_precond_dim=max_precond_dim,
        matrices=matrices,
        kl=kl,
    )


@constructor
def soap(
    learning_rate: Rate,
    b1: Beta = 0.95,
    b2: Beta = 0.95,
    eps: NonNegative = 1e-8,
    *,
    shampoo_beta: Beta | None = None,
    precondition_frequency: Count = 10,
    max_precond_dim: Size = 10_000,
    matrices: Any = None,
    kl: Flag = False,
    weight_decay: NonNegative | None = None,
    mask: Mask | None = None,
    decay_mode: DecayMode = "decoupled",
    shard_over: AxisNames | None = None,
) -> Transform:
    """SOAP: `adam` on `Lᵀ G R`, where `L` and `R` hold the eigenvectors of `G Gᵀ` and `Gᵀ G`.

    Both products are moving averages. A matrix's first gradient that is not zero moves nothing: the
    bases are solved from it, and then follow by power iteration. Gradients of the update treat them
    as constants. In the bases, no element steps by more than ten times the rate.

    Vyas et al., 2024, "SOAP: Improving and Stabilizing Shampoo using Adam".

    Args:
        shampoo_beta: The decay of the two averages. The default is `b2`.
        precondition_frequency: How many steps pass between two refreshes of the bases.
        max_precond_dim: A longer axis, such as a vocabulary, is not rotated. An axis of length `n`
            that is rotated costs `2n²` numbers of state.
        matrices: As in `muon`. It is required if any leaf has more than two axes. Leaves that
            are no matrix get plain Adam.
        kl: KL-SOAP, in which each product is taken with the other one's inverse in the middle. Lin
            et al., 2025, arXiv 2509.03378.
        shard_over: As in `muon`.
    """
    rule = scale_by_soap(
        b1,
        b2,
        eps,
        shampoo_beta=shampoo_beta,
        precondition_frequency=precondition_frequency,
        max_precond_dim=max_precond_dim,
        matrices=matrices,
        kl=kl,
    )
    return shared_out(optimizer(rule, learning_rate, weight_decay, mask, decay_mode), shard_over)
