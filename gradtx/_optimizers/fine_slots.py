"""Slots that need more bits than the coarsest formats have."""

from gradtx._storage.layout import Layout
from gradtx._storage.slots import Slot, Store


class FineSlot(Slot):
    """A slot that `compress_state` stores in bfloat16, whatever format it is asked for.

    A moving average forgets its rounding errors. A difference of slots magnifies them, and a
    running product or maximum collects them.
    """

    def store(self, layout: Layout, storage: str | None) -> Store | None:
        return super().store(layout, storage and "bfloat16")


class ByteSlot(Slot):
    """A slot that `compress_state` stores in eight bits where it is asked for four.

    Four bits drown a slow average of signed values in noise. Orthogonalising magnifies that noise,
    and so does a denominator that is a size and not a square, since its codes reach further down.
    """

    def store(self, layout: Layout, storage: str | None) -> Store | None:
        return super().store(layout, "int8" if storage == "int4" else storage)
