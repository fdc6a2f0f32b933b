"""Stages that act on the parameters as they will be after the step."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from gradtx._chain.flow import Flow
from gradtx._chain.order import Place
from gradtx._chain.program import State
from gradtx._chain.rule import Rule
from gradtx._chain.runner import Scalars
from gradtx._chain.stage import refuse, reshapes_update
from gradtx._chain.traits import Trait
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._spec.arguments import Function
from gradtx._spec.errors import Misuse
from gradtx._spec.selectors import Mask, evaluate
from gradtx._spec.trees import Tree
from gradtx._spec.values import constructor
from gradtx._storage.rounding import neighbours


class AfterStep(Rule):
    """A rule that takes `param + g` for the new parameter."""

    _traits = Trait.AFTER_STEP
    depends_on_count = False

    output_units = ""

    def slot_units(self, route: Hashable) -> None:
        return None

    def check_order(self, place: Place) -> None:
        message = (
            "it takes the update to be final, but {} changes it afterwards. Move that before it; "
            "for a schedule-free optimizer, to the end of the chain that `schedule_free` is given."
        )
        refuse(place.after, reshapes_update, message)


class Constrain(AfterStep):
    fn: Callable[[jax.Array], jax.Array]
    mask: Any
    is_rounded: bool = False
    """Whether narrow parameters are rounded after this step."""

    unscheduled = ("fn", "mask")

    def routes(self, tree: Tree) -> Sequence[bool]:
        return evaluate(self.mask, tree)

    def reaches(self, route: Hashable) -> bool:
        return bool(route)

    def run(self, flow: Flow, state: State) -> tuple[Flow, State]:
        is_rounded = any(flow.roundings.get(leaf.members[0]) for leaf in flow.leaves)
        return Rule.run(self.replace(is_rounded=is_rounded), flow, state)

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        free = leaf.param + g
        allowed = self.fn(free)
        if jnp.shape(allowed) != free.shape:
            raise Misuse(f"`fn` turned shape {free.shape} into {jnp.shape(allowed)}.")
        if self.is_rounded and leaf._leaf.layout.is_narrow:
            allowed = self._safe_to_round(allowed, leaf._leaf.layout.dtype)
        return jnp.where(allowed == free, g, allowed - leaf.param)

    def _safe_to_round(self, allowed: jax.Array, dtype: DTypeLike) -> jax.Array:
        """Where `fn` accepts only one of a value's two neighbours in `dtype`, that neighbour."""
        inner, outer = (x.astype(allowed.dtype) for x in neighbours(allowed, dtype))
        keeps_inner, keeps_outer = self.fn(inner) == inner, self.fn(outer) == outer
        return jnp.where(keeps_inner == keeps_outer, allowed, jnp.where(keeps_inner, inner, outer))


class KeepParamsNonnegative(AfterStep):
    elementwise = True
    ignores_state = True

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        return jnp.where(leaf.param + g < 0, -leaf.param, g)


@constructor
def constrain(fn: Function, mask: Mask | None = None) -> Transform:
    """Changes the update so that each chosen parameter lands on `fn(param + update)`.

    It stands after the optimizer. `fn` takes and returns one whole array. At a bound that a
    half-precision parameter cannot hold, it is rounded to the side that `fn` leaves unchanged.

    Examples:
        >>> tx = gradtx.chain(gradtx.sgd(1.0), gradtx.constrain(lambda w: jnp.clip(w, -1, 1)))
        >>> print(tx.step(jnp.array([3.0, 0.5]), tx.init(jnp.zeros(2)), jnp.zeros(2))[0])
        [-1.  -0.5]
    """
    return Constrain(fn, mask)


@constructor
def keep_params_nonnegative() -> Transform:
    """Changes the update so that no parameter falls below zero. It stands after the optimizer."""
    return KeepParamsNonnegative()
