"""Storing and updating many small leaves as a few stacks."""

import collections
from collections.abc import Callable, Sequence

from gradtx._chain.flow import Flow
from gradtx._chain.program import Inner, Program, State
from gradtx._chain.stage import Wrapper
from gradtx._chain.traits import Trait
from gradtx._chain.transform import Transform
from gradtx._spec.arguments import Size
from gradtx._spec.errors import Misuse
from gradtx._spec.values import constructor
from gradtx._storage.leaf import Leaf
from gradtx._storage.stacks import in_batches, stack, unstack


class Packed(Wrapper):
    max_size: int

    stateless = True
    reads_updates = False
    _traits = Trait.REARRANGES

    def arrange(self, flow: Flow, inner: Program) -> Flow:
        return _stacked(flow, self._groups(flow, inner))

    def wrap(self, flow: Flow, state: State, inner: Inner) -> tuple[Sequence[Leaf], State]:
        return self.around(inner, flow, inner.program), state

    def around(
        self, run: Callable[[Flow], Sequence[Leaf]], flow: Flow, inner: Program
    ) -> list[Leaf]:
        """Calls `run` on the stacks, and takes them apart again."""
        groups = self._groups(flow, inner)
        results = run(_stacked(flow, groups))
        stacks = [leaf for leaf, group in zip(results, groups, strict=True) if len(group) > 1]
        members = unstack(stacks, [group for group in groups if len(group) > 1])
        done = {leaf.members: leaf for leaf in (*results, *members)}
        return [done[leaf.members] for leaf in flow.leaves]

    def _groups(self, flow: Flow, inner: Program) -> list[list[Leaf]]:
        """The leaves that have one layout and take one route through all the stages in `inner`."""
        routes = [found for node in inner.everything() if (found := node.routes(flow.tree))]
        groups = collections.defaultdict(list)
        for leaf in flow.leaves:
            small = leaf.layout.size <= self.max_size and not leaf.layout.stack
            route = tuple(found[leaf.members[0]] for found in routes)
            groups[(leaf.layout, route, flow.storage_of(leaf)) if small else leaf.members].append(
                leaf
            )
        for group in groups.values():
            for leaf in group:
                if len(group) > 1 and leaf.rows is not None:
                    raise Misuse(
                        f"{flow.path(leaf)!r} is packed with others of its shape, so it cannot "
                        f"take `Rows`. Set packed()'s `max_size` below {leaf.layout.size}."
                    )
        return in_batches(groups.values())


def _stacked(flow: Flow, groups: list[list[Leaf]]) -> Flow:
    return flow.replace(leaves=tuple(stack(g) if len(g) > 1 else g[0] for g in groups))


@constructor
def packed(max_size: Size = 2**14) -> Transform:
    """Stacks small leaves of one shape, so that the stages after it see a few large arrays.

    Dispatch, kernels and compile time then follow the number of distinct shapes, not of leaves.
    Results are the same. In the state, each stack lies at its first member's place, and the other
    members hold `None`. Leaves that a mask or a group tells apart go into different stacks,
    and a stack holds at most 128.

    Args:
        max_size: The most elements that a packed leaf may have. Stacking copies it once a step.

    Examples:
        >>> state = gradtx.chain(gradtx.packed(), gradtx.adam(1e-3)).init([jnp.ones(4)] * 3)
        >>> [None if mu is None else mu.shape for mu in state["adam"]["mu"]]
        [(3, 4), None, None]
    """
    return Packed(max_size)
