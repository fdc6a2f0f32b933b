"""Hiding some leaves from the stages that follow."""

from collections.abc import Sequence
from typing import Any

from gradtx._chain.chain import Chain, scoped
from gradtx._chain.flow import Flow
from gradtx._chain.program import Inner, Program, State
from gradtx._chain.stage import Wrapper
from gradtx._chain.traits import Trait
from gradtx._chain.transform import Transform
from gradtx._spec.arguments import Flag
from gradtx._spec.errors import Misuse
from gradtx._spec.selectors import Mask, Selector, evaluate
from gradtx._spec.trees import Tree, dtype_of
from gradtx._spec.values import constructor
from gradtx._storage.leaf import Leaf


class Masked(Wrapper):
    """Shows the stages it governs the chosen leaves. The others pass by unchanged."""

    mask: Any
    narrow_extra: bool = False

    stateless = True
    reads_updates = False
    _traits = Trait.IS_BYPASSED
    _acts_alone = True

    def routes(self, tree: Tree) -> Sequence[bool]:
        return evaluate(self.mask, tree)

    def arrange(self, flow: Flow, inner: Program) -> Flow:
        return flow.narrowed(self.routes(flow.shown), self.narrow_extra)

    def wrap(self, flow: Flow, state: State, inner: Inner) -> tuple[Sequence[Leaf], State]:
        done = {leaf.members: leaf for leaf in inner(self.arrange(flow, inner.program))}
        return [done.get(leaf.members) or self.hidden(leaf) for leaf in flow.leaves], state

    def hidden(self, leaf: Leaf) -> Leaf:
        return leaf


class Freeze(Masked):
    _traits = Trait.FREEZES

    def routes(self, tree: Tree) -> Sequence[bool]:
        return [not frozen for frozen in evaluate(self.mask, tree)]

    def check_start(self, flow: Flow) -> None:
        free = zip(self.routes(flow.shown), flow.tree.values, strict=True)
        nothing_trains = not any(trains and dtype_of(x) is not None for trains, x in free)
        is_whole_model = flow.leaves and not flow.tree.has_holes
        if is_whole_model and nothing_trains and isinstance(self.mask, Selector):
            raise Misuse(
                f"{self.mask!r} selects every parameter, so nothing would be trained. It takes the "
                "leaves to freeze, and `~` gives the others. To freeze all, write `freeze(True)`."
            )

    def hidden(self, leaf: Leaf) -> Leaf:
        return leaf.with_value(None)


@constructor
def masked(inner: Any, mask: Mask, *, mask_compatible_extra_args: Flag = False) -> Transform:
    """Applies `inner` to the leaves that `mask` chooses. The other gradients pass through as is.

    Args:
        mask_compatible_extra_args: Also hide the other leaves in those keyword arguments of
            `update` that have the parameters' structure.
    """
    return Chain(scoped(Masked(mask, mask_compatible_extra_args), inner, "masked"))


@constructor
def freeze(mask: Mask) -> Transform:
    """Freezes the leaves that `mask` selects, so that they never change.

    In the stages after it they get no state and no decay, and count in no norm or finite test. So
    it belongs at the front of the chain. As the last stage, it only zeroes their updates.

    Examples:
        >>> params = {"embed": jnp.ones(2), "head": jnp.ones(2)}
        >>> tx = gradtx.chain(gradtx.freeze(gradtx.select("embed")), gradtx.adamw(1e-3))
        >>> print(tx.init(params)["adam"]["mu"]["embed"])
        None
    """
    return Freeze(mask)
