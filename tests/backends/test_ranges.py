"""A kernel holds an integer in 16 bits only where no operand could make it larger."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from gradtx._backends.cpu import calls
from tests.helpers import abstract, assert_same_bits, compile_step
from tests.kernels import fuse

# Each takes a signed and an unsigned byte, as int32, and ends on or just past the edge of an int16.
FORMULAS = {
    "product": lambda a, b: a * 256,
    "larger product": lambda a, b: a * 257,
    "negation": lambda a, b: -(a * 256),
    "size": lambda a, b: jnp.abs(a * 256),
    "sum": lambda a, b: a * 256 + b + 1,
    "difference": lambda a, b: a * 256 - b,
    "mask": lambda a, b: (a & 0x8000) | b,
    "negative mask": lambda a, b: (b * 256) & a,
    "union": lambda a, b: (a * 256) | (b * 256),
    "shift": lambda a, b: (b * 1024) >> 2,
    "logical shift": lambda a, b: jax.lax.shift_right_logical(a, 16),
    "choice": lambda a, b: jnp.where(a > 0, a, b * 129),
    "extreme": lambda a, b: jnp.minimum(jnp.maximum(a, b * 129), 40_000),
    "wrapped": lambda a, b: (a.astype(jnp.uint32) >> 16).astype(jnp.int32),
}


class Formulas(gradtx.Rule):
    elementwise = True

    def slots(self):
        return dict.fromkeys(FORMULAS, gradtx.Slot())

    def apply(self, g, slots, scalars, leaf):
        bits = g.astype(jnp.int32)
        a, b = (bits >> 8).astype(jnp.int8), bits.astype(jnp.uint8)
        for name, formula in FORMULAS.items():
            slots[name] = formula(a.astype(jnp.int32), b.astype(jnp.int32)).astype(jnp.float32)
        return g


def test_every_pair_of_bytes_gives_xlas_result():
    tx, g = Formulas(), np.arange(2**16, dtype=np.float32)
    assert_same_bits(*(jax.jit(x.update)(g, x.init(g))[1] for x in (fuse(tx), tx)))


@pytest.mark.sweep
def test_the_blocks_maximum_is_taken_in_16_bits(monkeypatch):
    sources, registered = [], calls.registered
    monkeypatch.setattr(calls, "registered", lambda text: sources.append(text) or registered(text))
    tx = fuse(gradtx.chain(gradtx.compress_state("int8"), gradtx.adam(0.1)))
    compile_step(tx, abstract([(4, 64)]), use_step=True)
    maxima = [x.split()[0] for x in sources[0].splitlines() if x.endswith(" = 0;")]
    assert maxima == ["int16_t"] * 2
