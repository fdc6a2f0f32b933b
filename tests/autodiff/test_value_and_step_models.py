"""`value_and_step` on the models of other libraries, on users' own rules, and on odd inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import gradtx
from gradtx._spec.compat import mark_varying
from tests.autodiff.models import assert_alike, plain_step

STACK = jnp.asarray(np.random.default_rng(0).normal(size=(3, 4, 4)) / 2, jnp.float32)
X = jnp.asarray(np.random.default_rng(1).normal(size=(4, 4)), jnp.float32)
BY_LAYER = "released layer by layer"


def stack_loss(stack, x):
    return jnp.mean((lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0] - 1) ** 2)


def checked(loss_fn, tx, params, *args, has_aux=False):
    """Compares one step with the plain one, and returns what `explain` says."""
    state, step = tx.init(params), gradtx.value_and_step(loss_fn, tx, has_aux)

    def both(params, state, *args):
        value, grads = jax.value_and_grad(loss_fn, has_aux=has_aux)(params, *args)
        return step(params, state, *args), (value, *tx.step(grads, state, params))

    assert_alike(*jax.jit(both)(params, state, *args))
    return step.explain(params, state, *args)


def rule(function):
    class Own(gradtx.Rule):
        def slots(self):
            return {"m": gradtx.Slot(1.0)}

        def apply(self, g, slots, scalars, leaf):
            slots["m"] = 0.5 * slots["m"] + g
            return function(g, slots["m"], leaf)

    return Own()


SIZE_READERS = {
    "fill": lambda g, m, leaf: m * jnp.full_like(g, 1 / leaf.size),
    "threshold": lambda g, m, leaf: jnp.where(abs(g) > 1 / leaf.size, m, 0),
    "choice": lambda g, m, leaf: m if leaf.size > 20 else g,
    "exponent": lambda g, m, leaf: m ** (len(g) + 1),
    "vector": lambda g, m, leaf: m * np.full(4, 1 / leaf.size, np.float32),
    "axis": lambda g, m, leaf: m - m.sum(1 if leaf.size > 20 else 2, keepdims=True),
    "table": lambda g, m, leaf: m * {(3, 4, 4): 0.5}[g.shape],
}


@pytest.mark.mostly_swept("fill", "axis")
@pytest.mark.parametrize("name", SIZE_READERS)
def test_a_rule_that_reads_the_size_of_its_leaf_gets_the_whole_stack(name):
    (note,) = checked(stack_loss, rule(SIZE_READERS[name]), STACK, X).values()
    assert note.startswith("kept")


def test_a_rule_with_noise_and_row_means_takes_one_layer_at_a_time():
    key = np.array([1, 2], np.uint32)
    tx = rule(lambda g, m, leaf: m - m.mean(-1, keepdims=True) + leaf.normal(key))
    (note,) = checked(stack_loss, tx, STACK, X).values()
    assert note.startswith(BY_LAYER)


def test_a_callback_in_a_rule_sees_the_whole_stack():
    shapes = []

    def logging(g, m, leaf):
        jax.debug.callback(lambda g: shapes.append(g.shape), g)
        return m

    checked(stack_loss, rule(logging), STACK, X)
    jax.effects_barrier()
    assert shapes == [STACK.shape] * 2


def test_a_slot_of_its_own_shape_is_rounded_as_in_the_plain_step():
    class RowMeans(gradtx.Rule):
        def slots(self):
            return {"m": gradtx.Slot(shape=lambda shape: (*shape[:-1], 1), dtype=jnp.bfloat16)}

        def apply(self, g, slots, scalars, leaf):
            slots["m"] = slots["m"] + g.mean(-1, keepdims=True)
            return g * slots["m"]

    checked(stack_loss, RowMeans(), STACK, X)


def test_an_accumulator_may_come_to_vary_over_the_replicas():
    tx = gradtx.chain(gradtx.accumulate(2), gradtx.data_parallel("i"), gradtx.sgd(0.1))
    mesh = jax.sharding.Mesh(jax.devices()[:2], "i")

    def run(step):
        def on_replica(stack, state, x):
            results = step(mark_varying(stack, ("i",)), state, x)
            return jax.tree.map(lambda x: x[None], results)

        mapped = jax.shard_map(on_replica, mesh=mesh, in_specs=(P(), P(), P("i")), out_specs=P("i"))
        return jax.jit(mapped)(STACK, tx.init(STACK), X)

    assert_alike(run(gradtx.value_and_step(stack_loss, tx)), run(plain_step(stack_loss, tx)))


def test_explain_says_that_the_loss_does_not_use_a_parameter():
    tx, params = gradtx.sgd(0.1, weight_decay=0.5), {"stack": STACK, "spare": X}
    notes = checked(lambda params, x: stack_loss(params["stack"], x), tx, params, X)
    assert notes["spare"].startswith("unused")
    assert notes["stack"].startswith(BY_LAYER)


def test_explain_says_that_a_measuring_pass_keeps_the_gradient():
    tx = gradtx.prodigy()
    (note,) = gradtx.value_and_step(stack_loss, tx).explain(STACK, tx.init(STACK), X).values()
    assert note.startswith("kept")


def test_layers_on_explicit_axes_are_updated_inside_the_loop():
    def loss_fn(stack, x):
        def block(x, w):
            return jnp.tanh(jnp.dot(x, w, out_sharding=P("i"))), None

        return jnp.mean((lax.scan(block, x, stack)[0] - 1) ** 2)

    tx = gradtx.chain(gradtx.clip_by_global_norm(0.01), gradtx.sgd(10.0, 0.9))
    with jax.set_mesh(jax.make_mesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Explicit,))):
        stack, x = jax.device_put((STACK, X), (P(None, "i"), P("i")))
        (note,) = checked(loss_fn, tx, stack, x).values()
    assert note.startswith(BY_LAYER)


def test_a_linen_scan_with_remat_dropout_and_batch_statistics():
    nn = pytest.importorskip("flax.linen")

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            y = nn.BatchNorm(use_running_average=False)(nn.Dense(4, use_bias=False)(x))
            return x + nn.Dropout(0.25, deterministic=False)(y), None

    model = nn.scan(
        nn.remat(Block),
        variable_axes={"params": 0, "batch_stats": 0},
        split_rngs={"params": True, "dropout": True},
        length=3,
    )()
    key = jax.random.key(0)
    variables = jax.jit(model.init)(key, X, None)

    def loss_fn(params, x, key):
        (y, _), statistics = model.apply(
            variables | {"params": params}, x, None, rngs={"dropout": key}, mutable="batch_stats"
        )
        return jnp.mean((y - 1) ** 2), statistics

    notes = checked(loss_fn, gradtx.sgd(0.1, 0.9), variables["params"], X, key, has_aux=True)
    assert [x.startswith(BY_LAYER) for x in notes.values()] == [True] * 3


def test_an_nnx_scan_with_remat():
    nnx = pytest.importorskip("flax.nnx")
    layers = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0), 3)
    )
    graph, params = nnx.split(layers)

    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    @nnx.remat
    def forward(x, layer):
        return jnp.tanh(layer(x))

    def loss_fn(params, x):
        return jnp.mean((forward(x, nnx.merge(graph, params)) - 1) ** 2)

    notes = checked(loss_fn, gradtx.sgd(0.1, 0.9), params, X)
    assert [x.startswith(BY_LAYER) for x in notes.values()] == [True] * 2


def test_an_equinox_model_with_functions_among_its_leaves():
    eqx = pytest.importorskip("equinox")
    keys = jax.random.split(jax.random.key(0), 3)
    model = eqx.filter_vmap(lambda key: eqx.nn.MLP(4, 4, 4, 1, jnp.tanh, key=key))(keys)

    def loss_fn(model, x):
        arrays, rest = eqx.partition(model, eqx.is_array)
        y, _ = lax.scan(lambda x, layer: (eqx.combine(layer, rest)(x), None), x, arrays)
        return jnp.mean((y - 1) ** 2)

    tx = gradtx.sgd(0.1, 0.9)
    state, step = tx.init(model), gradtx.value_and_step(loss_fn, tx)

    @eqx.filter_jit
    def both(model, state, x):
        loss, grads = eqx.filter_value_and_grad(loss_fn)(model, x)
        return step(model, state, x), (loss, *tx.step(grads, state, model))

    found, wanted = both(model, state, X[0])
    assert found[1].activation is model.activation
    assert_alike(*eqx.filter((found, wanted), eqx.is_array))
    notes = step.explain(model, state, X[0])
    assert [x.startswith(BY_LAYER) for x in notes.values()] == [True] * 4


@pytest.mark.mostly_swept("True")
@pytest.mark.parametrize("shard_state", [False, True])
def test_data_parallel_under_shard_map_needs_no_marking(shard_state):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("i",))
    tx = gradtx.chain(gradtx.data_parallel("i", shard_state), gradtx.sgd(0.5, 0.9))

    def run(loss_fn):
        def step(stack, x):
            return gradtx.value_and_step(loss_fn, tx)(stack, tx.init(stack), x)[1]

        mapped = jax.shard_map(step, mesh=mesh, in_specs=(P(), P("i")), out_specs=P())
        return jax.jit(mapped)(STACK, X)

    expected = STACK - 0.5 * jax.grad(stack_loss)(STACK, X)
    np.testing.assert_allclose(run(stack_loss), expected, atol=1e-6)
    with pytest.raises(ValueError, match="already reduced over 'i'"):
        run(lambda stack, x: lax.pmean(stack_loss(stack, x), "i"))


def test_marking_the_parameters_as_varying_copies_no_stack():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("i",))
    tx = gradtx.chain(gradtx.data_parallel("i"), gradtx.adam(0.1))
    stack, x = jnp.ones((24, 64, 64)), jnp.ones((4, 64))

    def step(stack, state, x):
        return gradtx.value_and_step(stack_loss, tx)(stack, state, x)[1:]

    mapped = jax.shard_map(step, mesh=mesh, in_specs=(P(), P(), P("i")), out_specs=P())
    compiled = jax.jit(mapped, donate_argnums=(0, 1)).lower(stack, tx.init(stack), x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < stack.nbytes / 2
