"""A rule as an operation on one leaf, whatever its layout and its formats."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._chain.views import LeafView, Salts, Slots
from gradtx._spec import numerics
from gradtx._spec.errors import Misuse, blaming
from gradtx._storage.layers import each_layer
from gradtx._storage.leaf import Arrays, Leaf, Operation, mask_update
from gradtx._storage.slots import Store

if TYPE_CHECKING:
    from gradtx._chain.rule import Rule

Scalars = dict[str, Any]

Common = tuple[Scalars, Scalars, jax.Array | None, jax.Array | None]
"""What all leaves share: the rule's fields that are arrays, its scalars, the count, `take_step`."""

Own = tuple[Salts, np.ndarray | None]
"""A leaf's salts, and its place among the scalars if it has a count of its own."""

# Under this key, which no slot can have, an operation returns numbers to sum over all leaves.
REDUCTIONS = ""


class RuleOperation(Operation):
    """One rule's `apply` or `measure`, on a leaf, or on each member of a stack and each layer."""

    rule: "Rule"
    """The `Rule`, without its fields that are arrays. Those are among the inputs."""
    name: str
    """The stage's name in the state, from which its slots' noise is seeded."""
    title: str
    route: Hashable
    stores: tuple[tuple[str, Store], ...]
    measuring: bool

    @property
    def elementwise(self) -> bool:  # type: ignore[override]
        return bool(self.rule.elementwise)

    def __call__(
        self, leaf: Leaf, stored: Arrays, inputs: tuple[Common, Salts, jax.Array | None]
    ) -> tuple[jax.Array, Arrays]:
        (fields, scalars, count, take_step), salts, place = inputs
        layout = leaf.layout.replace(stack=0)

        def narrowed(x: object) -> Any:
            return numerics.cast(x, numerics.real(layout.dtype)) if numerics.is_real(x) else x

        scalars = jax.tree.map(narrowed, scalars)
        rule = self.rule.replace(**jax.tree.map(narrowed, fields))

        def on_member(
            arrays: Arrays,
            stored: Arrays,
            salts: Salts,
            place: jax.Array | None,
            unpadded: jax.Array | None,
        ) -> tuple[jax.Array, Arrays]:
            member = leaf._replace(layout=layout, **arrays)
            own = scalars if place is None else jax.tree.map(lambda x: x[place], scalars)

            def run(one: Leaf, stored: Arrays, layer: jax.Array | None = None) -> Any:
                view = LeafView(one, self.name, self.route, salts, count, layer)
                return self._run(rule, one, view, stored, own, take_step)

            if layout.layered:
                result, written = each_layer(run, member, stored)
            else:
                result, written = run(member, stored)
            return mask_update(result, unpadded), written

        arrays = {
            k: getattr(leaf, k)
            for k in ("array", "param", "to_master_weight", "present", "touched")
        }
        with blaming(self.title):
            run = jax.vmap(on_member) if leaf.layout.stack else on_member
            return run(arrays, stored, salts, place, leaf.unpadded())

    def _run(
        self,
        rule: "Rule",
        leaf: Leaf,
        view: LeafView,
        stored: Arrays,
        scalars: Scalars,
        take_step: jax.Array | None,
    ) -> tuple[jax.Array, Arrays]:
        g, touched = leaf.value, leaf.touched if rule.sparse else None
        slots = Slots(
            view, dict(self.stores), stored, numerics.both(take_step, leaf.present), touched
        )
        if self.measuring:
            found = rule.measure(g, slots, scalars, view)
            found = jax.tree.map(lambda x: numerics.select(leaf.present, x, 0), found)
            return g, slots._written() | {REDUCTIONS: found}
        result = rule.apply(g, slots, scalars, view)
        if jnp.shape(result) != g.shape:
            raise Misuse(f"it turned a gradient of shape {g.shape} into {jnp.shape(result)}.")
        moves = leaf.present
        if self.stores or not leaf.layout.idle_rows_move:
            moves = numerics.both(moves, touched)
        found = {REDUCTIONS: slots._reductions} if slots._reductions else {}
        return mask_update(numerics.cast(result, g.dtype), moves), slots._written() | found
