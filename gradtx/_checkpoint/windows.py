"""Carrying an open accumulation window to other replicas, or across a loss scale."""

from collections.abc import Mapping

import numpy as np

from gradtx._checkpoint.forms import Saved
from gradtx._checkpoint.records import Record, scalars_in
from gradtx._checkpoint.transfer import Transfer
from gradtx._spec.errors import Misuse


def convert_window(
    transfer: Transfer, was: Record, saved: Mapping[str, Saved], scale: float
) -> None:
    """`was` had the values `saved`. The new loss scale is `scale` times its own."""
    ratio = _replica_ratio(scalars_in(saved), was, transfer.record)
    factors = dict.fromkeys(transfer.paths, ratio * scale) | {"weight": ratio, "value": ratio}
    for field, factor in factors.items():
        if factor != 1 and field in transfer.values:
            transfer.values[field] = transfer.values[field].replace(factor=factor)


def _replica_ratio(scalars: Mapping[str, np.ndarray], was: Record, now: Record) -> float:
    """Under `weight=`, a window holds the replicas' mean weight. Without, it counts calls."""
    if was.replicas == now.replicas or not {"weight", "mini_step"} <= scalars.keys():
        return 1.0
    if not scalars.get("weighted", scalars["weight"] != scalars["mini_step"]).any():
        return 1.0
    if was.replicas and now.replicas:
        return was.replicas / now.replicas
    fix = "Pass the new state as `like`."
    if was.replicas is None:
        fix = "If it has not changed, load one replica's copy, without `like`, and replicate that."
    raise Misuse(
        f"{now.name!r} is in the middle of a window under `weight=`, but the number of replicas "
        f"{'now' if was.replicas else 'that saved it'} is unknown. {fix}"
    )
