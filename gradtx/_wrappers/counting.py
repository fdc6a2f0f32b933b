"""Giving each leaf its own step count."""

from gradtx._chain.flow import Scope
from gradtx._chain.foreign import Foreign
from gradtx._chain.order import Place
from gradtx._chain.stage import Wrapper
from gradtx._chain.transform import Transform
from gradtx._spec.errors import Misuse
from gradtx._spec.values import constructor


class CountPerLeaf(Wrapper):
    stateless = True
    reads_updates = False

    def configure(self, scope: Scope) -> Scope:
        return scope._replace(counts_leaves=True)

    def check_order(self, place: Place) -> None:
        super().check_order(place)
        for node in place.after:
            if not (isinstance(node.stage, Foreign) and node in place.governed):
                continue
            if node.stage._counts_for_slots(place.flow):
                raise Misuse(
                    f"it cannot reach the count of {node.title}, which is a foreign stage. Use "
                    "gradtx's own optimizer of that name."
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
