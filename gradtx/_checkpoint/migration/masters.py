"""Carrying float32 weights over, when the parameter's dtype or its residual changes.

A weight is its parameter plus its residual, if it has one. A residual alone cannot be converted.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx._checkpoint.forms import Held
from gradtx._checkpoint.index import StateEntry, StateIndex
from gradtx._storage import rounding
from gradtx._storage.residuals import ByteResidual, Residual
from gradtx._wrappers.precision import MasterWeights


class Remainder(NamedTuple):
    """Where a state keeps one parameter's residual."""

    site: StateEntry
    member: int
    residual: Residual

    @property
    def name(self) -> str:
        return self.site.names[self.member]


def remainders(index: StateIndex) -> dict[int, Remainder]:
    """Those of all the parameters that have one, by position."""
    return {
        at: Remainder(site, i, stage.residual)
        for site in index.sites
        if isinstance(stage := index.stages[site.stage].stage, MasterWeights)
        for i, at in enumerate(site.params)
    }


@functools.partial(jax.jit, static_argnums=(0, 1))
def carried_over(
    was: Residual | None, now: Residual | None, held: Held | None, old: Any, new: Any
) -> tuple[jax.Array | None, jax.Array]:
    """The residual of `new`, in the shape of `old`, and whether any weight fails to come out."""
    master, new = old.astype(jnp.float32), new[tuple(map(slice, old.shape))]
    if was and held:
        master = was(held.form.read(held.parts)[0, held.member], old)
    if now is None:
        return None, jnp.any(new != master)
    reached = new.astype(jnp.float32)
    # Only a parameter that is the weight, rounded, gets a residual. Any other has been edited.
    is_rounded = reached == rounding.nearest(master, new.dtype)
    is_rounded |= reached == rounding.nearest(old.astype(jnp.float32), new.dtype)
    stored = jnp.where(is_rounded, now.encode(master, reached, new.dtype), 0)
    unit = (
        jnp.abs(now(jnp.ones_like(stored), new) - reached) if isinstance(now, ByteResidual) else 0
    )
    return stored, jnp.any(jnp.abs(now(stored, new) - master) > unit)
