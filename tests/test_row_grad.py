import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import gradtx
from gradtx import Rows, select, value_and_row_grad
from tests.helpers import abstract, assert_close, random_tree

PARAMS = random_tree(0, {"table": (10, 4), "bias": (10,), "unused": (3, 2), "w": (4,)})
IDS = jnp.array([[1, 7, 1], [0, -1, 3]])
EMBED = nn.Embed(10, 4, dtype=jnp.float16)


@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, ids: table[ids],
        lambda table, ids: table[ids, :] * table[ids[::-1]],
        lambda table, ids: jnp.take(table, ids + 4, axis=0, fill_value=0),
        lambda table, ids: jnp.take(table, ids + 4, axis=0, mode="clip"),
        lambda table, ids: jax.vmap(lambda i: table[i])(ids[0]),
        lambda table, ids: table[2:8:2] + table[ids[0, 1]] + table[4],
        lambda table, ids: jax.checkpoint(lambda t: t[ids])(table),
        lambda table, ids: EMBED.apply({"params": {"embedding": table}}, ids),
    ],
)
def test_equals_the_dense_gradient(look_up):
    def loss(params, ids):
        hidden = look_up(params["table"], ids).astype(jnp.float32) @ params["w"]
        return jnp.sum(jnp.tanh(hidden)) + jnp.sum(params["bias"][ids] ** 2), {"hidden": hidden}

    output, grads = jax.jit(value_and_row_grad(loss, ~select("w"), has_aux=True))(PARAMS, IDS)
    assert all(isinstance(grads[name], Rows) for name in ("table", "bias", "unused"))
    dense = gradtx.apply_updates(jax.tree.map(jnp.zeros_like, PARAMS), grads)
    assert_close((output, dense), jax.value_and_grad(loss, has_aux=True)(PARAMS, IDS), 1e-3)


def test_forms_nothing_of_the_tables_size():
    def loss(table, ids):
        embed = nn.Embed(*table.shape, dtype=jnp.bfloat16)
        return jnp.sum(embed.apply({"params": {"embedding": table}}, ids) ** 2)

    compiled = jax.jit(value_and_row_grad(loss, True)).lower(abstract((10**6, 64)), IDS).compile()
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 10_000


@pytest.mark.parametrize("use", [lambda t: t @ t.T, lambda t: t[:, 0], lambda t: t[IDS, IDS % 4]])
def test_any_other_use_is_named(use):
    with pytest.raises(ValueError, match="'table'.*not row-sparse"):
        value_and_row_grad(lambda p: use(p["table"]).sum(), select("table"))(PARAMS)
