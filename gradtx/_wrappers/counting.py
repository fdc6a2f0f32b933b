"""Giving each leaf its own step count."""

from collections.abc import Sequence

from gradtx._chain.flow import Flow
from gradtx._chain.program import Node, Program, States
from gradtx._chain.rule import Rule
from gradtx._chain.traits import Trait
from gradtx._chain.transform import Transform, Wrapper
from gradtx._spec.errors import Misuse, warn
from gradtx._spec.values import constructor


class CountPerLeaf(Wrapper):
    stateless = True
    reads_updates = False

    def arrange(self, flow: Flow, inner: Program) -> Flow:
        return flow.replace(counts_leaves=True)

    def plan_for(self, flow: Flow, inner: Program) -> States:
        if not inner.nodes:
            warn("count_per_leaf has no stage after it. Put it before the optimizer, in one chain.")
        return {}

    def check(self, before: Sequence[Node], after: Sequence[Node]) -> None:
        for node in after:
            if isinstance(node.stage, Rule) and node.stage.slots() and node.stage._measures:
                raise Misuse(
                    f"{node.title} takes one step size from all leaves, and needs one count."
                )
            if node.has(Trait.FOREIGN) and not node.stage.stateless:
                warn(
                    f"count_per_leaf does not reach {node.title}, which is a foreign stage. If "
                    "that has a count, all its leaves still share it."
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
