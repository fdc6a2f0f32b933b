"""Which results of calls and loops are recognised as the arrays that went in."""

import jax
import numpy as np
from jax import lax

from gradtx._autodiff.unchanged import without_copies
from tests.helpers import assert_same_bits


def test_only_what_passes_through_unchanged_is_replaced():
    def loop(same, left, right, stack):
        @jax.checkpoint
        def body(carry, layer):
            same, left, right, _ = carry
            return (same, right, left, layer), (jax.jit(lambda x: x)(layer), 2 * layer, same)

        return lax.scan(body, (same, left, right, same), stack, reverse=True)

    def traced(*inputs):
        results = without_copies(lambda: loop(*inputs))
        sources = [[i for i, x in enumerate(inputs) if x is y] for y in jax.tree.leaves(results)]
        assert sources == [[0], [], [], [], [3], [], []]
        return results

    stack = np.arange(6, dtype=np.float32).reshape(3, 2)
    assert_same_bits(jax.jit(traced)(*-stack, stack), jax.jit(loop)(*-stack, stack))
