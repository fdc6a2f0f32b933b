"""Reading the 8-bit slots of releases up to 0.2.0 that are now kept in bfloat16."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from gradtx._backends.tiles import BLOCK
from gradtx._checkpoint.index import StateEntry
from gradtx._optimizers.fine_slots import FineSlot
from gradtx._storage.formats import Blocks

Path = tuple[str, ...]


def with_bytes_widened(stored: dict[Path, Any], sites: Iterable[StateEntry]) -> dict[Path, Any]:
    """The stored arrays, with each such pair of codes and exponents decoded. That is exact."""
    widened = dict(stored)
    for site in (site for site in sites if isinstance(site.slot, FineSlot)):
        path = tuple(map(str, site.keys))
        # The two may be in Flax's boxes, which add keys of their own.
        parts = sorted(x for x in stored if x[: len(path)] == path)
        if len(parts) != 2:
            continue
        codes, exponents = (np.asarray(stored[part]) for part in parts)
        length = site.layout.part[-1]  # Shards may lie end to end, and each has its own blocks.
        blocks = -(-length // BLOCK)
        if codes.itemsize == 1 and codes.size * blocks == exponents.size * length:
            format = Blocks(signed=codes.dtype == np.int8)
            values = format.decode((codes.reshape(-1, length), exponents.reshape(-1, blocks)))
            widened[path] = np.asarray(values).astype(format.exact_dtype).reshape(codes.shape)
            del widened[parts[0]], widened[parts[1]]
    return widened
