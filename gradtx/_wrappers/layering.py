"""Saying which leaves are stacks of layers."""

from collections.abc import Sequence

from gradtx._chain.flow import Flow, Scope
from gradtx._chain.lanes import lanes_of
from gradtx._chain.program import Inner, Program, State
from gradtx._chain.stage import Wrapper
from gradtx._chain.traits import Trait
from gradtx._chain.transform import Transform
from gradtx._spec.errors import Misuse, quoted
from gradtx._spec.selectors import Mask, evaluate
from gradtx._spec.values import constructor
from gradtx._storage.layers import why_no_stack
from gradtx._storage.leaf import Leaf


class PerLayer(Wrapper):
    mask: Mask

    stateless = True
    reads_updates = False

    def configure(self, scope: Scope) -> Scope:
        return scope._replace(layers=scope.layers_or(self.mask))

    def check_start(self, flow: Flow) -> None:
        is_whole_model = flow.leaves and not flow.tree.has_holes
        if is_whole_model and not any(evaluate(self.mask, flow.shown)):
            raise Misuse(
                "its mask selects no parameter. It takes the leaves whose first axis counts layers."
            )

    def arrange(self, flow: Flow, inner: Program) -> Flow:
        chosen = evaluate(self.mask, flow.shown)
        if inner.has(Trait.FOREIGN):
            positions = [x.members[0] for x in flow.leaves if chosen[x.members[0]]]
            _refuse_foreign(flow, inner, positions)
        leaves = (_layered(x, flow) if chosen[x.members[0]] else x for x in flow.leaves)
        return flow.replace(leaves=tuple(leaves))

    def wrap(self, flow: Flow, state: State, inner: Inner) -> tuple[Sequence[Leaf], State]:
        pairs = zip(inner(self.arrange(flow, inner.program)), flow.leaves, strict=True)
        return [new._replace(layout=old.layout) for new, old in pairs], state


def _refuse_foreign(flow: Flow, inner: Program, positions: Sequence[int]) -> None:
    for lane in lanes_of(inner, flow.tree, positions):
        if foreign := [node.title for node in lane.nodes if node.has(Trait.FOREIGN)]:
            raise Misuse(
                f"{foreign[0]} is a foreign stage, and would mix the layers of "
                f"{quoted(flow.tree.paths[at] for at in lane.positions)}. Use gradtx's own stage "
                "in its place, or put it before per_layer."
            )


def _layered(leaf: Leaf, flow: Flow) -> Leaf:
    start = f"the mask selects {flow.path(leaf)!r}, but"
    if leaf.layout.layered:
        raise Misuse(f"{start} an earlier per_layer has selected it already. Keep one of them.")
    if reason := why_no_stack(leaf):
        raise Misuse(f"{start} {reason}")
    return leaf._replace(layout=leaf.layout.replace(layered=True))


@constructor
def per_layer(mask: Mask) -> Transform:
    """Has the stages after it treat each layer of a stacked leaf as a parameter of its own.

    A model whose layers run under `lax.scan` then trains as the unrolled model does. Each layer has
    its own norms, trust ratio and factored moments. Masks, labels and `matrices` see the shape of
    one layer, so `select(min_ndim=2)` leaves out a stack of biases. `value_and_step` and
    `offload_state` can then take one layer at a time through such rules too.

    Slots that are shaped like their parameter are stored as before. Any other slot gets a first
    axis for the layers.

    Args:
        mask: The leaves whose first axis counts layers.

    Examples:
        >>> tx = gradtx.chain(gradtx.per_layer(gradtx.select("blocks")), gradtx.clip_by_norm(1.0))
        >>> grads = {"blocks": jnp.array([[3.0, 4.0], [0.3, 0.4]])}
        >>> print(tx.update(grads, tx.init(grads))[0]["blocks"])
        [[0.6 0.8]
         [0.3 0.4]]
    """
    return PerLayer(mask)
