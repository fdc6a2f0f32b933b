"""Each optimizer and each part of one, beside Optax's."""

import collections
from functools import partial
from typing import Any

import jax
import numpy as np
import optax

import gradtx
from device_check import compare
from device_check.compare import Checks, Finding
from tests.optimizers.test_against_optax import COMPLEX, OPTIMIZERS, PARTS, theirs

ABOUT = "Twelve updates, against those of Optax in float64 on the host. Errors are relative norms."

STEPS = 12


def checks(small: bool) -> Checks:
    found, seen = Checks(), collections.Counter[str]()
    for case in OPTIMIZERS + PARTS:
        name, _, keywords, *_ = case.values
        # At the default `b2`, RAdam's formula cancels badly in float32, as it does in Optax. And
        # Optax's noise is another stream, so the group `chains` has that optimizer.
        if (name == "radam" and not keywords) or name == "noisy_sgd":
            continue
        seen[name] += 1
        label = name if seen[name] == 1 else f"{name}, variant {seen[name]}"
        found[label] = partial(beside_optax, *case.values)
    (complex_adam,) = (case for case in COMPLEX if case.id == "adam")
    return found | {"adam, complex": partial(beside_optax, *complex_adam.values)}


def beside_optax(name: str, args: Any, keywords: Any, shapes: Any, dtype: Any) -> Finding:
    ours = getattr(gradtx, name)(*args, **keywords)
    reference = optax.with_extra_args_support(theirs(name)(*args, **keywords))

    def draw(seed: int, scale: float = 1) -> Any:
        real, imaginary = (compare.draw(shapes, 2 * seed + i, dtype, scale) for i in (0, 1))
        if np.dtype(dtype).kind != "c":
            return real
        return jax.tree.map(lambda x, y: x + 1j * y, real, imaginary)

    # Both are given the same parameters at each step, so that their updates can be compared. The
    # gradients have a lasting part, and the parameters move against it.
    start, drift = draw(0), draw(1)
    inputs = [
        (
            jax.tree.map(np.add, drift, draw(2 + step)),
            jax.tree.map(lambda p, g, step=step: p - np.float32(step / 100) * g, start, drift),
            np.float32(2 - step / 6),
        )
        for step in range(STEPS)
    ]

    def updates(tx: Any, train: Any) -> Any:
        def step(_: Any, state: Any, x: Any) -> Any:
            grads, params, value = x
            return tx.update(grads, state, params, value=value)

        return compare.stacked(train(step, tx.init, start, inputs).params)

    found, expected = updates(ours, compare.train), updates(reference, compare.train_on_host)
    return compare.relative_error(found, expected)
