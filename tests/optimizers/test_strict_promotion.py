"""Every stage traces where JAX refuses to promote dtypes or ranks implicitly."""

import jax
import pytest

from tests.cases import CASES, EXTRA, SHAPES
from tests.helpers import abstract
from tests.versions import enable_x64

OURS = [name for name in CASES if name != "foreign"]  # Optax's own Adam fails this.


@pytest.mark.mostly_swept("bfloat16-*")
@pytest.mark.parametrize("name", OURS)
@pytest.mark.parametrize(
    ("dtype", "x64"),
    [("float32", False), ("bfloat16", False), ("float64", True), ("float32", True)],
)
def test_traces_under_strict_promotion(name, dtype, x64):
    tx, params = CASES[name], abstract(SHAPES, dtype)
    with (
        enable_x64(x64),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        new, _ = jax.eval_shape(lambda p: tx.step(p, tx.init(p), p, **EXTRA), params)
    assert {x.dtype.name for x in jax.tree.leaves(new)} == {dtype}
