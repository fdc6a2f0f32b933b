"""Optax's own functions, under names that `install` leaves alone."""

from optax import (
    MultiSteps,
    apply_if_finite,
    apply_updates,
    chain,
    freeze,
    identity,
    incremental_update,
    inject_hyperparams,
    inject_stateful_hyperparams,
    masked,
    named_chain,
    partition,
    selective_transform,
    set_to_zero,
)
from optax.contrib import schedule_free

__all__ = [
    "MultiSteps",
    "apply_if_finite",
    "apply_updates",
    "chain",
    "freeze",
    "identity",
    "incremental_update",
    "inject_hyperparams",
    "inject_stateful_hyperparams",
    "masked",
    "named_chain",
    "partition",
    "schedule_free",
    "selective_transform",
    "set_to_zero",
]
