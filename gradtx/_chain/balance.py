"""Deciding which device works on which matrix."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")
K = TypeVar("K")

Assignment = dict[K, list[T]]
"""What one device works on in one round: for each kind of matrix, a batch."""


def balance(
    kinds: Mapping[K, Sequence[T]],
    devices: int,
    most: Callable[[K], int],
    cost: Callable[[K], float],
) -> tuple[list[tuple[K, Sequence[T]]], list[Assignment[K, T]]]:
    """Rounds in which all devices do the same, and one assignment for each device of what is left.

    A round is a kind and some matrices of it, which fall into one equal batch for each device.

    Args:
        most: How many matrices of a kind fit in one batch.
        cost: The work for one matrix of a kind.
    """
    rounds, left = [], []
    for kind, matrices in kinds.items():
        even, size = len(matrices) - len(matrices) % devices, devices * most(kind)
        rounds += [(kind, matrices[i : min(i + size, even)]) for i in range(0, even, size)]
        left += [(kind, matrix) for matrix in matrices[even:]]
    assignments: list[Assignment[K, T]] = [collections.defaultdict(list) for _ in range(devices)]
    loads = [0.0] * devices
    # The most expensive goes first, each to the device that has least so far.
    for kind, matrix in sorted(left, key=lambda pair: -cost(pair[0])):
        device = loads.index(min(loads))
        assignments[device][kind].append(matrix)
        loads[device] += cost(kind)
    return rounds, assignments if left else []
