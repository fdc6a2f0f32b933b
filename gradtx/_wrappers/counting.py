"""Giving each leaf its own step count."""

from collections.abc import Sequence

from gradtx._chain.flow import Flow
from gradtx._chain.order import Place
from gradtx._chain.program import Node, Program
from gradtx._chain.rule import Rule
from gradtx._chain.traits import Trait
from gradtx._chain.transform import Transform, Wrapper
from gradtx._spec.errors import Misuse
from gradtx._spec.values import constructor


class CountPerLeaf(Wrapper):
    stateless = True
    reads_updates = False

    def arrange(self, flow: Flow, inner: Program) -> Flow:
        return flow.replace(counts_leaves=True)

    def check_order(self, place: Place) -> None:
        super().check_order(place)
        for node in place.after:
            is_foreign = node.has(Trait.FOREIGN) and node in place.governed
            if is_foreign and node.stage._counts_for_slots(place.flow):
                raise Misuse(
                    f"it cannot reach the count of {node.title}, which is a foreign stage. Use "
                    "gradtx's own optimizer of that name."
                )

    def check(self, before: Sequence[Node], after: Sequence[Node]) -> None:
        for node in after:
            if isinstance(node.stage, Rule) and node.stage.slots() and node.stage._measures:
                raise Misuse(
                    f"{node.title} takes one step size from all leaves, and needs one count."
                )


@constructor
def count_per_leaf() -> Transform:
    """Makes the rules after it correct each leaf's bias by that leaf's own count, as PyTorch does.

    A leaf that joins a run late, or whose gradient is sometimes `None`, then takes steps of the
    usual size. With a shared count, Adam's would be up to 6.5 times the rate for hundreds of
    steps. Schedules still follow the stage's count. The counts are in the slot `leaf_count`.

    Examples:
        >>> tx = gradtx.chain(gradtx.count_per_leaf(), gradtx.adam(0.5))
        >>> params = {"old": jnp.zeros(()), "new": jnp.zeros(())}
        >>> params, state = tx.step({"old": 1.0, "new": None}, tx.init(params), params)
        >>> params, state = tx.step({"old": 1.0, "new": 1.0}, state, params)
        >>> print(params["new"].round(4), state["adam"]["leaf_count"]["new"])
        -0.5 1
    """
    return CountPerLeaf()
