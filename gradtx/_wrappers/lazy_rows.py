"""Row-sparse semantics for dense gradients."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeGuard

import jax
import jax.numpy as jnp

from gradtx._chain.flow import Flow
from gradtx._chain.program import Inner, Node, Program, State
from gradtx._chain.rule import Rule
from gradtx._chain.stage import Stage, Wrapper
from gradtx._chain.traits import Trait, own_keyword
from gradtx._chain.transform import Transform
from gradtx._spec.arguments import OneOf
from gradtx._spec.axes import sum_across
from gradtx._spec.errors import Misuse, nearest
from gradtx._spec.rows import flat_indices
from gradtx._spec.selectors import Mask, evaluate
from gradtx._spec.trees import Tree
from gradtx._spec.values import constructor
from gradtx._storage.leaf import Leaf
from gradtx._storage.slots import put

_ROWS = own_keyword("rows", readers="lazy_rows")


class LazyRows(Wrapper):
    mask: Any
    decay: str

    stateless = True
    _keywords = frozenset({_ROWS})
    reads_updates = False

    def routes(self, tree: Tree) -> Sequence[bool]:
        return evaluate(self.mask, tree)

    def _check_stages(self, flow: Flow, inner: Program) -> None:
        """Follows each lazy leaf through the groups, and checks the stages that it meets."""
        chosen, decayed = self.routes(flow.shown), set[int]()

        def visit(node: Node, seen: Flow) -> None:
            stage = node.stage
            lazy = {leaf.members[0] for leaf in seen.leaves if chosen[leaf.members[0]]}
            if lazy and _needs_all_rows(stage) and not node.has(Trait.AFTER_STEP):
                raise Misuse(
                    f"it cannot leave out rows of {flow.tree.paths[min(lazy)]!r}, as lazy_rows "
                    "asks. Route the table past it with `partition`, or narrow lazy_rows's mask."
                )
            if isinstance(stage, Rule) and node.has(Trait.DECAYS):
                routes = node.routes(flow.tree) or ()
                decayed.update(at for at in lazy if stage.reaches(routes[at]))
            elif self.decay == "all" and lazy & decayed and _has_slots(stage) and stage.sparse:
                raise Misuse(
                    "lazy_rows(decay='all') cannot decay idle rows through its slots, which they "
                    "do not use. Choose a decoupled `decay_mode`, or decay='touched'."
                )

        inner.plan(flow, visit)

    def arrange(self, flow: Flow, inner: Program) -> Flow:
        self._check_stages(flow, inner)
        return flow

    def wrap(self, flow: Flow, state: State, inner: Inner) -> tuple[Sequence[Leaf], State]:
        flow, chosen = flow.computed(), self.routes(flow.shown)
        listed = self._listed(flow, chosen)
        lazy = [
            self._lazy(leaf, listed, flow) if chosen[leaf.members[0]] and leaf.active else leaf
            for leaf in flow.leaves
        ]
        # Only a list of rows can take anything away from the gradient, and so from its norm.
        leaves = inner(flow.with_leaves(lazy) if listed else flow.replace(leaves=tuple(lazy)))
        pairs = zip(leaves, flow.leaves, strict=True)
        return [new._replace(touched=None, layout=old.layout) for new, old in pairs], state

    def _listed(self, flow: Flow, chosen: Sequence[bool]) -> dict[int, Any]:
        """The keyword `rows=`, by position in the tree."""
        rows, paths = flow.extra.get(_ROWS) or {}, flow.tree.paths
        if not isinstance(rows, Mapping):
            raise Misuse(f"`rows` must be a dict from paths to indices, not {type(rows).__name__}.")
        if rows and Trait.COMBINES_CALLS in flow.scope.governed_by:
            raise Misuse(
                "`rows=` lists one call's rows, but `accumulate` has summed several calls."
            )
        tables = [path for path, lazy in zip(paths, chosen, strict=True) if lazy]
        here = {at for leaf in flow.leaves for at in leaf.members}
        for path in rows:
            # A leaf that is not here may belong to another group's stage.
            if path not in tables and (path not in paths or paths.index(path) in here):
                near = nearest(str(path), tables)
                raise Misuse(
                    f"`rows` names {path!r}, which is no lazy leaf. Nearest paths: {near}."
                )
        return {paths.index(path): indices for path, indices in rows.items()}

    def _lazy(self, leaf: Leaf, listed: dict[int, Any], flow: Flow) -> Leaf:
        layout = leaf.layout
        if leaf.rows is not None:
            if self.decay == "all":
                flow.with_leaves([leaf]).refuse_rows("decay='all' visits every row")
            if leaf.members[0] in listed:
                raise Misuse(f"`rows` names {flow.path(leaf)!r}, whose gradient is `Rows` already.")
            return leaf
        if layout.user_axes and len(layout.shape) > 1:
            raise Misuse(
                f"`shard_map` has cut {flow.path(leaf)!r}, perhaps across its rows. Run the "
                "optimizer outside it, under `jit`, or leave this table out of the mask."
            )
        if layout.layered and not listed.keys().isdisjoint(leaf.members):
            raise Misuse(
                f"`rows` names {flow.path(leaf)!r}, whose first axis counts layers. Leave it out: "
                "the rows whose gradient is not zero are then taken."
            )
        rank = len(layout.lead + layout.layers) + bool(
            layout.of_one_layer.shape
        )  # A scalar is one row.
        touched = jnp.any(leaf.array != 0, axis=tuple(range(rank, leaf.array.ndim)))
        for n, at in enumerate(leaf.members):
            if at in listed:
                marks = _marks(listed[at], layout.shape, flow.tree.paths[at])
                touched = touched.at[n].set(marks) if layout.stack else marks
        is_listed = any(at in listed for at in leaf.members)
        if axes := (flow.scope.replicas if is_listed else flow.scope.unreduced_axes):
            touched = sum_across(touched.astype(jnp.int32), axes) > 0
        touched = jnp.expand_dims(touched, range(rank, leaf.array.ndim))
        leaf = leaf.masked(touched) if is_listed else leaf
        return leaf._replace(
            touched=touched, layout=layout.replace(idle_rows_move=self.decay == "all")
        )


def _marks(indices: Any, shape: tuple[int, ...], path: str) -> jax.Array:
    height = shape[0] if shape else 1
    try:
        rows = flat_indices(
            indices if hasattr(indices, "dtype") else jnp.array(indices or [height]), height
        )
    except Misuse as error:
        raise Misuse(f"in `rows` for {path!r}, {error}") from None
    return put(jnp.zeros(height, bool), rows, jnp.ones(rows.shape, bool)).reshape(shape[:1])


def _needs_all_rows(stage: Stage) -> bool:
    return not stage.elementwise or (_has_slots(stage) and not stage.sparse)


def _has_slots(stage: Stage) -> TypeGuard[Rule]:
    return isinstance(stage, Rule) and bool(stage.slots())


@constructor
def lazy_rows(
    mask: Mask | None = None, decay: Annotated[str, OneOf("touched", "all")] = "touched"
) -> Transform:
    """Updates only those rows of a dense gradient that hold a non-zero entry.

    The other rows keep their slots, and do not move on their momentum. With
    `update(..., rows={path: indices})` the listed rows are updated instead. This gives the
    results of `Rows` but not its speed, since the gradient is still a whole table.

    Args:
        mask: The leaves to treat so; all by default. A vector's rows are its elements.
        decay: Whether weight decay reaches the "touched" rows or "all" of them.

    Examples:
        >>> tx, w = gradtx.chain(gradtx.lazy_rows(), gradtx.sgd(1.0, weight_decay=0.5)), jnp.ones(2)
        >>> print(tx.step(jnp.array([0.0, 1.0]), tx.init(w), w)[0])
        [ 1.  -0.5]
    """
    return LazyRows(mask, decay)
