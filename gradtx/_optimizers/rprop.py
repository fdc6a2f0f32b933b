"""Rprop: a step size for each element, adapted by the gradient's sign alone."""

import jax
import jax.numpy as jnp

from gradtx._chain.chain import recipe
from gradtx._chain.flow import Flow
from gradtx._chain.program import States
from gradtx._chain.rule import Rule
from gradtx._chain.runner import Scalars
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._optimizers.fine_slots import FineSlot
from gradtx._spec.arguments import (
    Fraction,
    Hyper,
    Limit,
    NonNegative,
    Positive,
    Start,
)
from gradtx._spec.errors import Misuse
from gradtx._spec.selectors import Mask
from gradtx._spec.values import constructor
from gradtx._storage.slots import Slot
from gradtx._transforms.decay import (
    DecayMode,
    with_decay,
)
from gradtx._transforms.scaling import Scale


class Rprop(Rule):
    first_step_size: Hyper
    eta_minus: Hyper
    eta_plus: Hyper
    min_step_size: Hyper
    max_step_size: Hyper

    elementwise = True

    def slots(self) -> dict[str, Slot]:
        # A size is a running product, and the sizes in a row span more binades than a byte does.
        sizes = FineSlot(self.first_step_size, nonnegative=True)
        return {"step_sizes": sizes, "prev_updates": FineSlot()}

    def plan(self, flow: Flow) -> States:
        for leaf in flow.leaves:
            if leaf.layout.dtype.kind == "c":
                path, dtype = flow.path(leaf), leaf.layout.dtype
                raise Misuse(
                    f"it compares signs, so it needs real leaves, but {path!r} is {dtype}."
                )
        return super().plan(flow)

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        previous = slots["prev_updates"]
        agreement = g * previous
        size = slots["step_sizes"] * jnp.where(agreement > 0, self.eta_plus, self.eta_minus)
        size = jnp.clip(size, self.min_step_size, self.max_step_size)
        slots["step_sizes"] = jnp.where(agreement == 0, slots["step_sizes"], size)
        slots["prev_updates"] = jnp.where(agreement < 0, 0, slots["step_sizes"] * jnp.sign(g))
        return jnp.where(agreement < 0, 0, previous)


@constructor
def scale_by_rprop(
    learning_rate: Start,
    eta_minus: Fraction = 0.5,
    eta_plus: Positive = 1.2,
    min_step_size: NonNegative = 1e-6,
    max_step_size: Limit = 50.0,
) -> Transform:
    """The step of `rprop`, without sign or decay."""
    return Rprop(learning_rate, eta_minus, eta_plus, min_step_size, max_step_size)


@constructor
def rprop(
    learning_rate: Start,
    eta_minus: Fraction = 0.5,
    eta_plus: Positive = 1.2,
    min_step_size: NonNegative = 1e-6,
    max_step_size: Limit = 50.0,
    *,
    weight_decay: NonNegative | None = None,
    mask: Mask | None = None,
    decay_mode: DecayMode = "decoupled",
) -> Transform:
    """Rprop, for full batches: a step grows while its gradient keeps its sign, and else shrinks.

    As in Optax, and unlike the paper, each step is taken one call after it was chosen, and only if
    the sign has not changed meanwhile. Riedmiller and Braun, 1993, "A direct adaptive method for
    faster backpropagation learning: the RPROP algorithm".

    Args:
        learning_rate: The first size of every step, and the rate by which weight decay goes.
        eta_minus: The factor on a step size after a change of sign.
        eta_plus: The factor after none.
    """
    rule = Rprop(learning_rate, eta_minus, eta_plus, min_step_size, max_step_size)
    return with_decay(recipe(rule, Scale(-1.0)), learning_rate, weight_decay, mask, decay_mode)
