"""Making the contenders of one race, which share their parameters and gradients."""

from collections.abc import Callable, Mapping
from typing import Any

import optax

import gradtx
from benchmarks import kernels, workloads
from benchmarks.harness import (
    Contender,
    Jitted,
    Skipped,
    optimizer,
    through_step,
    through_update,
)
from benchmarks.workloads import PyTree

Trees = Mapping[str, PyTree]
Contenders = dict[str, Contender | Skipped]

FUSED = gradtx.fused(strict=True)  # A leaf that fell back to XLA would spoil the comparison.


class Field:
    """Makes contenders that all start from one tree and see the same gradients."""

    def __init__(self, shapes: PyTree, gradients: int = 2, run: bool = True) -> None:
        self.params = workloads.random_like(shapes) if run else shapes
        self.grads = workloads.gradients(shapes, gradients) if run else [shapes]

    def optax(self, tx: Any, **options: Any) -> Contender:
        step = through_update(tx, optax.apply_updates)
        return optimizer(step, tx, self.params, self.grads, **options)

    def gradtx(self, *stages: Any, by_step: bool = False, **options: Any) -> Jitted:
        tx = gradtx.chain(*stages)
        step = through_step(tx) if by_step else through_update(tx, gradtx.apply_updates)
        return optimizer(step, tx, self.params, self.grads, **options)

    def fused(self, *stages: Any, by_step: bool = True, **options: Any) -> Contender | Skipped:
        return with_kernels(lambda: self.gradtx(FUSED, *stages, by_step=by_step, **options))


def with_kernels(make: Callable[[], Jitted]) -> Contender | Skipped:
    """A contender that uses `fused`, with its kernels built before anything is timed."""
    if not kernels.can_build():
        return Skipped(kernels.NO_COMPILER)
    contender = make()
    contender.build_kernels()
    return contender
