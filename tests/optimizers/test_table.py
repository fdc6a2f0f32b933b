"""The table for choosing an optimizer says what the optimizers do."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import gradtx
from tests.helpers import abstract, nbytes

PAGE = (Path(__file__).parents[2] / "docs" / "optimizers.md").read_text(encoding="utf-8")
ROWS = re.findall(r"^\| (`.*`) \| (\d+) \| (\d+) \| (yes|no) \| (yes|no) \|", PAGE, re.MULTILINE)
TABLE = {name: facts for names, *facts in ROWS for name in re.findall(r"\w+", names)}
MATRIX = abstract((1024, 1024))


def state_of(*stages):
    return jax.eval_shape(gradtx.chain(*stages).init, MATRIX)


def works(function, *args):
    try:
        jax.eval_shape(function, *args)
    except ValueError as error:
        assert re.search("`Rows`|shard_state", str(error))
        return "no"
    return "yes"


def test_it_lists_every_optimizer():
    optimizers = {
        name
        for name in gradtx.__all__
        if "decay_mode" in getattr(getattr(gradtx, name), "__annotations__", ())
    }
    assert set(TABLE) == optimizers


@pytest.mark.parametrize("name", TABLE)
def test_bytes_rows_and_shards(name):
    tx = getattr(gradtx, name)(0.1)
    states = state_of(tx), state_of(gradtx.compress_state("int8"), tx)

    def on_rows(state, params):
        return tx.step(gradtx.Rows(jnp.arange(2), params[:2]), state, params, value=1.0)

    def on_shards(params):
        sharded = gradtx.chain(gradtx.data_parallel("x", shard_state=True), tx)
        return jax.vmap(lambda _: sharded.init(params), axis_name="x")(jnp.zeros(2))

    sizes = [str(round(nbytes(state) / MATRIX.size)) for state in states]
    assert [*sizes, works(on_rows, states[0], MATRIX), works(on_shards, MATRIX)] == TABLE[name]
