"""Flax's float8 statistics, whose new values arrive in the place of their gradients."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._backends import hints
from gradtx._chain.program import Program, States
from gradtx._chain.traits import Trait
from gradtx._spec import numerics
from gradtx._spec.arguments import PyTree
from gradtx._spec.axes import max_across, varying_axes
from gradtx._spec.errors import Misuse
from gradtx._spec.trees import Tree, dtype_of, unbox

COLLECTION = "_overwrite_with_gradient"


class Call(NamedTuple):
    """What became of one call of the optimizer."""

    skipped: Sequence[jax.Array] = ()
    """For each guard, whether it skipped the call."""
    earlier_calls: Sequence[jax.Array] = ()
    """For each window, how many calls it held before this one."""
    replica_axes: Sequence[Hashable] = ()

    def overwritten(self, old: jax.Array, given: jax.Array) -> jax.Array:
        """A statistic's new value: the largest over the replicas and the window so far."""
        shared_over = [axis for axis in self.replica_axes if axis not in varying_axes(old)]
        new = numerics.cast(max_across(given, shared_over), old.dtype)
        for calls in self.earlier_calls:
            new = jnp.where(calls > 0, jnp.maximum(old, new), new)
        for skipped in self.skipped:
            new = jnp.where(skipped, old, new)
        # A guard after a window sees a bad call only when the window ends.
        return jnp.where(jnp.isfinite(new), new, old)


def statistics_in(tree: Tree) -> set[int]:
    """Their positions. No stage sees them."""
    return {at for at, keys in enumerate(tree.keys) if COLLECTION in keys}


def given_statistics(tree: Tree, grads: PyTree) -> dict[int, jax.Array]:
    """By position, the new values that `grads` has."""
    positions = statistics_in(tree)
    nodes = tree.split(grads, "the gradients") if positions else []
    given = {at: unbox(nodes[at]) for at in positions if dtype_of(unbox(nodes[at])) is not None}
    for at, value in given.items():
        if np.shape(value) != np.shape(tree.values[at]):
            raise Misuse(
                f"at {tree.paths[at]!r}, the gradient has shape {np.shape(value)}, but the "
                f"statistic {np.shape(tree.values[at])}."
            )
    return {at: jnp.asarray(value) for at, value in given.items()}


def call_between(program: Program, before: States, after: States) -> Call:
    nodes = list(program.walk())
    return Call(
        [after[x.name]["skipped"] for x in nodes if x.has(Trait.SKIPS_STEPS)],
        [before[x.name]["mini_step"] for x in nodes if x.has(Trait.COMBINES_CALLS)],
        program.replica_axes,
    )


def update_to(new: jax.Array, old: jax.Array) -> jax.Array:
    """`new - old`, rounded up. A scale that falls by 2**24 must not arrive at zero."""
    update = hints.opaque(new - old)  # Or XLA would take the sum for `new`.
    update = jnp.where(old + update < new, jnp.nextafter(update, jnp.inf), update)
    return jnp.where(new == old, numerics.no_change(old.dtype), update)
