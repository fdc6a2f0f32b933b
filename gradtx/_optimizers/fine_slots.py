"""Slots that one byte cannot hold."""

from gradtx._storage.layout import Layout
from gradtx._storage.slots import Slot, Store


class FineSlot(Slot):
    """A slot that `compress_state` stores in bfloat16, whatever format it is asked for.

    A moving average forgets its rounding errors. A difference of slots magnifies them, and a
    running product or maximum collects them.
    """

    def store(self, layout: Layout, storage: str | None) -> Store | None:
        return super().store(layout, storage and "bfloat16")
