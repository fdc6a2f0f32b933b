"""Arrays that broadcast against a parameter, as they apply to a leaf in any layout."""

from typing import Any

import jax
import jax.numpy as jnp

from gradtx._spec.errors import Misuse
from gradtx._storage.formats import Shape
from gradtx._storage.layout import Layout
from gradtx._storage.slots import take


def aligned(x: Any, shape: Shape, path: str, what: str, from_first_axis: bool = False) -> Any:
    """`x` with as many axes as a parameter of `shape`. NumPy aligns the last axes."""
    given = found = tuple(x.shape)
    while from_first_axis and found[-1:] == (1,):
        found = found[:-1]
    ones = (1,) * (len(shape) - len(found))
    found = found + ones if from_first_axis else ones + found
    fits = len(found) == len(shape) and all(n in (1, m) for n, m in zip(found, shape, strict=True))
    if not fits:
        side = "first" if from_first_axis else "last"
        raise Misuse(
            f"{what} has shape {given}, which does not broadcast against the {side} axes of "
            f"{path!r}, of shape {shape}."
        )
    return x.reshape(found)


def arranged(x: Any, layout: Layout, rows: jax.Array | None) -> Any:
    """An aligned array for the rows or the shard that a leaf holds. It has any stack's axis."""
    varies = any(n > 1 for n in x.shape[len(layout.lead) :])
    if layout.shard_axis is not None:
        if not varies:
            return x.reshape(*x.shape[: len(layout.lead)], *[1] * len(layout.part))
        return layout.own_shard(jnp.broadcast_to(x, layout.lead + layout.shape))
    return take(jnp.asarray(x), rows) if rows is not None and x.shape[0] > 1 else x
