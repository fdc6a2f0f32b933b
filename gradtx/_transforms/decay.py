"""Weight decay, and where each of its modes stands in an optimizer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import jax
import jax.numpy as jnp

from gradtx._chain.chain import recipe
from gradtx._chain.order import Place
from gradtx._chain.rule import Rule
from gradtx._chain.runner import Scalars
from gradtx._chain.traits import Trait
from gradtx._chain.transform import Transform
from gradtx._chain.views import LeafView, Slots
from gradtx._spec.arguments import Hyper, OneOf, Real, is_zero
from gradtx._spec.errors import Misuse
from gradtx._spec.plain import Scalar
from gradtx._spec.selectors import Mask, evaluate
from gradtx._spec.trees import Tree
from gradtx._spec.values import constructor
from gradtx._transforms.scaling import LearningRate, known_values

if TYPE_CHECKING:  # For an editor's hover, as in `arguments.py`.
    from builtins import str as DecayMode
else:
    DecayMode = Annotated[str, OneOf("decoupled", "l2", "proximal", "cautious")]


class Decay(Rule):
    """What both kinds of decay share: a strength, and a mask of the leaves that it reaches."""

    weight_decay: Hyper
    mask: Any

    elementwise = True
    _traits = Trait.DECAYS
    ignores_state = True
    output_units = ""

    def routes(self, tree: Tree) -> Sequence[bool]:
        return evaluate(self.mask, tree)

    def reaches(self, route: Any) -> bool:
        return route and not is_zero(self.weight_decay)


class AddDecay(Decay):
    """Adds λθ to a gradient or a direction."""

    name = "weight_decay"

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        return g + self.weight_decay * leaf.param

    def check_order(self, place: Place) -> None:
        if any(node.stage._negates is not False for node in place.after):
            return
        flips = [node for node in place.before if node.stage._completes_step(place.flow)]
        strengths = known_values(self.weight_decay)
        if len(flips) % 2 and (strengths is None or (strengths > 0).any()):
            raise Misuse(
                f"it stands after {flips[-1].title}, which has already turned the gradient into a "
                "step, so the weights would grow. Put it before the learning rate, as in "
                "chain(scale_by_adam(), add_decayed_weights(wd), scale_by_learning_rate(lr)), or "
                "pass `weight_decay=` to the optimizer."
            )


class DecoupledDecay(Decay):
    """Decays the weights in a finished update, so that it never enters any momentum."""

    learning_rate: Hyper
    mode: str

    name = "weight_decay"
    _broadcasts = ("learning_rate",)

    def apply(self, g: jax.Array, slots: Slots, scalars: Scalars, leaf: LeafView) -> jax.Array:
        return _shrunk(g, leaf.param, self.learning_rate * self.weight_decay, self.mode)


class DecayingRule(Rule):
    """A rule that decays the weights itself, because only it knows the rate or the place."""

    weight_decay: Hyper
    mask: Any

    def routes(self, tree: Tree) -> Sequence[bool]:
        return evaluate(self.mask, tree)

    def decays(self, route: Any) -> bool:
        return route and self.weight_decay is not None and not is_zero(self.weight_decay)

    def decayed(self, update: jax.Array, rate: Scalar, mode: str, leaf: LeafView) -> jax.Array:
        """A finished update with the decay that `DecoupledDecay` would give it."""
        if not self.decays(leaf.route):
            return update
        return _shrunk(update, leaf.param, rate * self.weight_decay, mode)


def _shrunk(update: jax.Array, param: jax.Array, strength: Scalar, mode: str) -> jax.Array:
    decayed = update - strength * param
    if mode == "cautious":
        return jnp.where((update * jnp.conj(param)).real < 0, decayed, update)
    return decayed / (1 + strength) if mode == "proximal" else decayed


@constructor
def add_decayed_weights(weight_decay: Real = 0.0, mask: Mask | None = None) -> Transform:
    """Adds `weight_decay * leaf.params` to the gradients of the leaves that `mask` chooses.

    Before a rule it is an L2 penalty. Between a rule and the learning rate it is decoupled decay.

    Args:
        mask: A selector, a tree of booleans or a prefix of one, or a function that makes one.
    """
    return AddDecay(weight_decay, mask)


def optimizer(
    direction: Transform | None,
    learning_rate: Hyper,
    weight_decay: Hyper,
    mask: Any,
    decay_mode: str,
    then: Transform | None = None,
) -> Transform:
    """An optimizer from what stands before the learning rate and, in `then`, after it.

    No decay and no rate are both `None`.
    """
    rate = None if learning_rate is None else LearningRate(learning_rate)
    return with_decay(recipe(direction, rate, then), learning_rate, weight_decay, mask, decay_mode)


def with_decay(
    tx: Transform, learning_rate: Hyper, weight_decay: Hyper, mask: Any, decay_mode: str
) -> Transform:
    """A finished optimizer with decay. The one place that knows where each `decay_mode` goes."""
    if weight_decay is None:
        return recipe(tx)
    if decay_mode == "l2":
        return recipe(AddDecay(weight_decay, mask), tx)
    return recipe(tx, DecoupledDecay(weight_decay, mask, learning_rate, decay_mode))


def split_decay(weight_decay: Hyper, mask: Any, decay_mode: str) -> tuple[Transform | None, Hyper]:
    """The stage to put before a `DecayingRule`, and the strength that is left for the rule."""
    if weight_decay is not None and decay_mode == "l2":
        return AddDecay(weight_decay, mask), None
    return None, weight_decay
