"""A leaf whose value lies in a slot, and is decoded again by each of its readers.

Decoded once for all of them, a slot that is compressed or on the host would take a float32 on the
device for each parameter.
"""

from collections.abc import Sequence

import jax

from gradtx._backends.memory import in_host_memory
from gradtx._backends.tiles import gradtx_sums
from gradtx._spec import numerics
from gradtx._storage.formats import Encoded
from gradtx._storage.leaf import Arrays, Leaf, Operation, compute, pending
from gradtx._storage.slots import Store


def holding(leaf: Leaf, store: Store, stored: Encoded) -> Leaf:
    """The leaf whose value is that of a slot."""
    leaf = leaf.with_value(first_array(stored))
    if not (isinstance(stored, tuple) or in_host_memory(stored)):
        return leaf  # Widening is part of reading any leaf.
    return leaf.defer(_Decode(store), stored={"source": stored})


def first_array(stored: Encoded) -> jax.Array:
    """The one of a slot's arrays that has an entry for each element."""
    return stored[0] if isinstance(stored, tuple) else stored


def is_encoded(leaf: Leaf) -> bool:
    """Whether its value is still to be decoded, and nothing is lost by working it out twice."""
    if leaf.work is None or leaf.work.output is not None:
        return False
    first, *later = pending(leaf)
    is_cheap = all(work.operation.elementwise and not work.stored for work in later)
    return isinstance(first.operation, _Decode) and is_cheap


def sums_of_squares(leaves: Sequence[Leaf]) -> list[jax.Array]:
    """Partial sums of the squares of encoded leaves, which stay encoded."""
    measured = []
    for leaf in leaves:
        works = pending(leaf)
        twin = works[0].leaf
        for work in works:
            twin = work.leaf._replace(work=twin.work)
            twin = twin.defer(work.operation, work.inputs, work.stored)
        # A sum for each layer lets a back end take one layer at a time.
        by_layer = len(leaf.layout.lead + leaf.layout.part) >= 3
        measured.append(twin.defer(_SumSquares(int(by_layer)), stored=works[0].stored))
    compute(measured)
    return [leaf.written()["squares"] for leaf in measured]


class _Decode(Operation):
    store: Store

    def __call__(self, leaf: Leaf, stored: Arrays, inputs: None) -> tuple[jax.Array, Arrays]:
        return self.store.decode(stored["source"]), {}


class _SumSquares(Operation):
    """It hands on the slot as it found it, so that no decoded value has to be stored."""

    kept_axes: int

    reports = True

    def __call__(self, leaf: Leaf, stored: Arrays, inputs: None) -> tuple[jax.Array, Arrays]:
        squares = numerics.abs_sq(leaf.value)
        sums = gradtx_sums(squares, squares.shape[: self.kept_axes])
        return first_array(stored["source"]), {"squares": sums}
