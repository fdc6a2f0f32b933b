import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import gradtx
from gradtx import Rows, select, value_and_row_grad
from tests.helpers import abstract, assert_close, assert_same_bits, exact_products, random_tree
from tests.versions import enable_x64

PARAMS = random_tree(0, {"table": (10, 4), "bias": (10,), "unused": (3, 2), "w": (4,)})
IDS = jnp.array([[1, 7, 1], [0, -1, 3]])
EMBED = nn.Embed(10, 4, dtype=jnp.float16)


@pytest.mark.mostly_swept("<lambda>0", "<lambda>2", "<lambda>7")
@pytest.mark.device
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

    with exact_products():
        output, grads = jax.jit(value_and_row_grad(loss, ~select("w"), has_aux=True))(PARAMS, IDS)
        expected = jax.jit(jax.value_and_grad(loss, has_aux=True))(PARAMS, IDS)
    assert all(isinstance(grads[name], Rows) for name in ("table", "bias", "unused"))
    dense = gradtx.apply_updates(jax.tree.map(jnp.zeros_like, PARAMS), grads)
    assert_close((output, dense), expected, 1e-3)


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


def densified(loss):
    """Like `jax.value_and_grad(loss)` of one table, but by way of `Rows`."""

    def value_and_grad(table, *args):
        value, rows = value_and_row_grad(loss, True)(table, *args)
        return value, rows.to_dense(len(table))

    return value_and_grad


@pytest.mark.mostly_swept("uint8", "int64")
@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "uint32", "int64", "uint64"])
def test_ids_of_any_integer_dtype(dtype):
    largest = min(np.iinfo(dtype).max, 2**16)
    height = largest + 45  # For the narrow dtypes, this is more than the ids can hold.
    lookups = [
        lambda t, ids: jnp.take(t, ids, axis=0, mode="clip"),
        lambda t, ids: t.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False),
        lambda t, ids: lax.dynamic_slice_in_dim(t, ids[1], 3, allow_negative_indices=False),
    ]
    if dtype not in ("int8", "int16"):  # JAX itself refuses to add the height to these.
        lookups += [
            lambda t, ids: t[ids],
            lambda t, ids: t[ids[1]],
            lambda t, ids: nn.Embed(*t.shape).apply({"params": {"embedding": t}}, ids),
        ]

    @jax.jit
    def gradients(table, ids):
        losses = [lambda t, ids, f=f: jnp.sum(f(t, ids) ** 2) for f in lookups]
        actual = [densified(loss)(table, ids) for loss in losses]
        return actual, [jax.value_and_grad(loss)(table, ids.astype("int32")) for loss in losses]

    with enable_x64(dtype.endswith("64")):
        assert_close(*gradients(random_tree(0, (height, 2)), np.array([65, largest], dtype)))


@pytest.mark.mostly_swept("bfloat16-*")
@pytest.mark.parametrize(
    ("stored", "look_up"),
    [
        ("float32", lambda t: t.astype("bfloat16").astype("float32")[IDS]),
        ("float32", lambda t: jax.checkpoint(lambda t: t.astype("float16"))(t).astype("f4")[IDS]),
        ("float32", lambda t: lax.stop_gradient(t.astype("bfloat16").astype("float32"))[IDS]),
        ("float32", lambda t: (t.astype("complex64")[IDS] * (2 + 1j)).real),
        ("bfloat16", lambda t: jnp.take(t.astype("float32"), IDS + 4, axis=0, fill_value=0.1)),
        ("bfloat16", lambda t: jnp.take(t.astype("float32"), IDS, axis=0)),
        ("float32", lambda t: t[IDS]),
    ],
)
def test_the_loss_sees_the_same_bits(stored, look_up):
    def loss(table):
        rows = look_up(table)
        return jnp.sum(rows), rows

    table = PARAMS["table"].at[1, 0].set(-0.0).astype(stored)
    (_, rows), grad = value_and_row_grad(loss, True, has_aux=True)(table)
    assert_same_bits(rows, look_up(table))
    assert_close(grad.to_dense(10), jax.grad(loss, has_aux=True)(table)[0])


@pytest.mark.parametrize(
    ("policy", "evaluations"), [(None, 2), (jax.checkpoint_policies.save_only_these_names("h"), 1)]
)
def test_a_checkpoint_is_kept_with_its_policy(policy, evaluations):
    def block(table, ids):
        hidden = checkpoint_name(jnp.floor(table[ids]), "h")
        return jnp.sum(hidden * jax.checkpoint(lambda t: t[ids[::-1]])(table))

    def loss(table, ids):
        return jax.checkpoint(block, policy=policy)(table, ids) + jnp.sum(table[ids[0]] ** 2)

    ours, theirs = densified(loss), jax.value_and_grad(loss)
    for fn in (theirs, ours):
        assert str(jax.make_jaxpr(fn)(PARAMS["table"], IDS)).count("floor") == evaluations
    assert_close(*(jax.jit(fn)(PARAMS["table"], IDS) for fn in (ours, theirs)))


def test_scopes_and_the_shardings_of_an_inner_jit_are_kept():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    by_example = jax.NamedSharding(mesh, jax.P("x"))

    def loss(table):
        rows = jax.jit(lambda t: t[IDS], out_shardings=by_example)(table)
        with jax.named_scope("my_head"):
            return jnp.sum(jnp.sin(rows)), rows

    grad = jax.jit(value_and_row_grad(loss, True, has_aux=True))
    assert "my_head" in grad.lower(PARAMS["table"]).as_text(debug_info=True)
    (_, rows), _ = grad(PARAMS["table"])
    assert rows.sharding.is_equivalent_to(by_example, rows.ndim)
