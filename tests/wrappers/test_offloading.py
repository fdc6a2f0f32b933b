import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding

import gradtx
from gradtx import chain, select
from gradtx._backends import memory, streaming
from gradtx._spec.compat import jaxprs_in_params
from tests.helpers import assert_close, assert_same_bits, at, gradients, random_tree, train
from tests.versions import needs_jax

pytestmark = pytest.mark.filterwarnings("error:offload_state")

OFFLOAD, ADAM = gradtx.offload_state(), gradtx.adamw(1e-2)
MASTER, INT8 = gradtx.master_weights(), gradtx.compress_state("int8")
SHAPES = {"a": (4, 40), "b": (4, 40), "c": (8,)}

# The stages before `offload_state`, and those after it.
CHAINS = {
    "adamw": ([], [ADAM]),
    "fused after": ([], [gradtx.fused(), MASTER, ADAM]),
    "fused before": ([gradtx.fused()], [MASTER, ADAM]),
    "int4": ([], [gradtx.compress_state("int4"), ADAM]),
    "int8": ([], [gradtx.master_weights(24), INT8, ADAM]),
    "packed after": ([], [MASTER, gradtx.packed(), ADAM]),
    "packed before": ([gradtx.packed()], [ADAM]),
    "guard": ([], [gradtx.skip_nonfinite(), gradtx.clip_by_global_norm(1.0), ADAM]),
    "accumulate after": ([], [gradtx.accumulate(2), MASTER, ADAM]),
    "accumulate before": ([gradtx.accumulate(2)], [ADAM]),
    "groups": ([], [gradtx.masked(gradtx.scale_by_adam(), select("a")), gradtx.sgd(0.1, 0.9)]),
    "measuring": ([], [gradtx.prodigy(estim_lr0=1e-2)]),
    "muon": ([], [gradtx.muon(1e-2)]),
    "soap": ([], [gradtx.soap(1e-2, precondition_frequency=2, max_precond_dim=8)]),
    "twice": ([], [OFFLOAD, ADAM]),
}


def memory_kinds(state):
    """The kinds of memory that the slots are in. Scalars are always on the device."""
    return {x.sharding.memory_kind for x in jax.tree.leaves(state) if x.ndim}


def fetched(tree):
    return jax.tree.map(np.asarray, tree)


def mesh_of(axis_type):
    return jax.make_mesh((2,), ("i",), (axis_type,), devices=jax.devices()[:2])


@pytest.mark.mostly_swept("packed after", "guard", "accumulate *")
@pytest.mark.parametrize("name", CHAINS)
def test_results_are_those_of_the_chain_without_it(name):
    before, after = CHAINS[name]
    dtype = jnp.bfloat16 if "master_weights" in repr(after) else jnp.float32
    params, grads = random_tree(0, SHAPES, dtype), gradients(4, SHAPES, dtype)
    if name == "guard":
        grads["c"] = grads["c"].at[1, 0].set(jnp.nan)
    plain = chain(*before, *(x for x in after if x is not OFFLOAD))
    found = train(chain(*before, OFFLOAD, *after), params, grads, use_step=True)
    assert_close(fetched(found), fetched(train(plain, params, grads, use_step=True)), 1e-4)
    assert memory_kinds(found[0]) == {"device"}
    earlier = found[1].pop("accumulate") if name == "accumulate before" else None
    assert memory_kinds(found[1]) == {"pinned_host"}
    assert memory_kinds(earlier) <= {"device"}


@pytest.mark.mostly_swept("True")
@pytest.mark.parametrize("committed", [False, True])
def test_outside_jit(committed):
    tx, params = chain(OFFLOAD, gradtx.accumulate(2), ADAM), random_tree(0, SHAPES)
    params = jax.device_put(params, jax.devices()[1]) if committed else params
    plain = chain(gradtx.accumulate(2), ADAM)
    state, expected = tx.init(params), plain.init(params)
    for _ in range(2):
        assert memory_kinds(state) == {"pinned_host"}
        updates, state = tx.update(params, state, params)
        wanted, expected = plain.update(params, expected, params)
    assert_same_bits((updates, state), (wanted, expected))
    assert state["adam"]["mu"]["a"].devices() == params["a"].devices()
    assert state["adam"]["count"].sharding.memory_kind == "device"


DONATING = """
import jax, jax.numpy as jnp, numpy as np, gradtx

def loss(params):
    return sum(jnp.sum(x**2) for x in params.values())

def stepped(tx):
    params = {"w": jnp.ones(4), "scalar": jnp.ones(())}
    step = jax.jit(gradtx.value_and_step(loss, tx), donate_argnums=(0, 1))
    return step(*step(params, tx.init(params))[1:])

for tx in gradtx.adamw(0.1), gradtx.novograd(0.1):
    found = stepped(gradtx.chain(gradtx.offload_state(), tx))
    jax.tree.map(np.testing.assert_allclose, found, stepped(tx))
"""


@needs_jax(0, 10, 2, because="cannot keep an array in host memory")
def test_scalar_slots_can_be_donated_beside_a_scalar_loss():
    """In a process of its own, since JAX aborts if it pairs a host buffer with the loss."""
    subprocess.run([sys.executable, "-c", DONATING], check=True)


def test_scalar_slots_are_on_the_device_however_the_state_is_made(tmp_path):
    tx, params = chain(OFFLOAD, gradtx.novograd(0.1)), random_tree(0, {"w": (4,), "s": ()})
    params = jax.device_put(params, NamedSharding(mesh_of(AxisType.Auto), jax.P()))
    gradtx.save_state(tmp_path / "state", tx, tx.init(params), params)
    for state in tx.init(params), gradtx.load_state(tmp_path / "state", tx, params):
        kinds = {(x.ndim, x.sharding.memory_kind) for x in jax.tree.leaves(state)}
        assert kinds == {(0, "device"), (1, "pinned_host")}
    jax.eval_shape(tx.step, params["s"], tx.init(params["s"]), params["s"])  # It does not warn.


@pytest.mark.parametrize("name", ["step", "update", "aux"])
def test_donation_across_memories_is_refused_before_it_can_abort(name):
    tx, w = chain(OFFLOAD, ADAM), jnp.ones(4)
    with_aux = gradtx.value_and_step(lambda w: (w.sum(), 2 * w), tx, has_aux=True)
    step, donated, arguments = {
        "step": (tx.step, (1, 2), (w, tx.init(w), w)),
        "update": (tx.update, 1, (w, tx.init(w), w)),
        "aux": (with_aux, (0, 1), (w, tx.init(w))),
    }[name]
    with pytest.raises(ValueError, match="offload_state: `jit` would .*return the donated"):
        jax.jit(step, donate_argnums=donated).lower(*arguments)


def test_donation_in_any_order_works_with_all_shardings_given():
    tx, w = chain(OFFLOAD, ADAM), jnp.ones(4)
    state, expected = tx.init(w), ADAM.step(w, ADAM.init(w), w)
    of_w, of_state = jax.tree.map(lambda x: x.sharding, (w, state))
    shardings = {"in_shardings": (of_w, of_state, of_w), "out_shardings": (of_w, of_state)}
    step = jax.jit(tx.step, donate_argnums=(1, 2), **shardings)
    assert_close(fetched(step(jnp.ones(4), state, w)), fetched(expected))


def test_it_reaches_only_its_own_group():
    params = random_tree(0, SHAPES)

    def run(*first):
        group = gradtx.masked(chain(*first, gradtx.trace(0.5)), select("b"))
        return train(chain(group, gradtx.fused(), ADAM), params, gradients(2, SHAPES))

    found = run(OFFLOAD)
    assert_close(fetched(found), fetched(run()))
    assert memory_kinds(found[1].pop("adam")) == {"device"}
    assert memory_kinds(found[1]) == {"pinned_host"}


def test_rows():
    table = random_tree(0, (6, 4), jnp.bfloat16)
    grad = gradtx.Rows(jnp.array([4, 1, 4]), random_tree(1, (3, 4), jnp.bfloat16))
    tx, plain = chain(OFFLOAD, MASTER, ADAM), chain(MASTER, ADAM)
    found = jax.jit(tx.step)(grad, tx.init(table), table)
    assert_same_bits(found, jax.jit(plain.step)(grad, plain.init(table), table))
    assert memory_kinds(found[1]) == {"pinned_host"}


@pytest.mark.mostly_swept("*Explicit")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh(axis_type):
    tx, plain = chain(OFFLOAD, ADAM), random_tree(0, SHAPES)
    params = jax.device_put(plain, NamedSharding(mesh_of(axis_type), jax.P("i")))
    shardings, expected = (
        gradtx.state_shardings(tx, params),
        ADAM.step(plain, ADAM.init(plain), plain),
    )
    assert shardings["adam"]["mu"]["a"] == params["a"].sharding.with_memory_kind("pinned_host")
    assert shardings["adam"]["count"].memory_kind == "device"
    for wrap in (jax.jit, lambda f: f):
        state = wrap(tx.init)(params)
        found = wrap(tx.step)(params, state, params)
        assert_close(fetched(found), fetched(expected))
        for mu in (state["adam"]["mu"]["a"], found[1]["adam"]["mu"]["a"]):
            assert mu.sharding.is_equivalent_to(shardings["adam"]["mu"]["a"], 2)
            assert mu.sharding.memory_kind == "pinned_host"


@pytest.mark.sweep
def test_zero_under_shard_map():
    mesh, zero = mesh_of(AxisType.Auto), gradtx.data_parallel("i", shard_state=True)
    params = jax.device_put(random_tree(0, SHAPES, jnp.bfloat16), NamedSharding(mesh, jax.P()))
    grads = gradients(2, SHAPES, jnp.bfloat16)

    def run(tx):
        specs = jax.tree.map(lambda x: x.spec, gradtx.state_shardings(tx, params))
        state = jax.jit(jax.shard_map(tx.init, mesh=mesh, in_specs=jax.P(), out_specs=specs))(
            params
        )
        step = jax.shard_map(
            lambda g, state, params: tx.step(at(g, 0), state, params),
            mesh=mesh,
            in_specs=(jax.P("i"), specs, jax.P()),
            out_specs=(jax.P(), specs),
        )
        return jax.jit(step)(grads, state, params)

    for stages in ([zero, MASTER, ADAM], [MASTER, zero, ADAM]):
        found = run(chain(OFFLOAD, *stages))
        assert_same_bits(found, run(chain(*stages)))
        assert memory_kinds(found[1]) == {"pinned_host"}


def test_pmap_trains_and_says_that_the_slots_stay_on_the_devices():
    tx, params = chain(OFFLOAD, ADAM), random_tree(0, SHAPES, lead=(2,))
    state = jax.pmap(tx.init)(params)
    with pytest.warns(UserWarning, match="offload_state: .* in device memory.*`shard_map`"):
        found = jax.pmap(tx.step)(params, state, params)
    assert_close(found, jax.pmap(ADAM.step)(params, jax.pmap(ADAM.init)(params), params))


def test_it_says_that_foreign_state_stays_on_the_device():
    params = random_tree(0, SHAPES)
    chain(OFFLOAD, optax.scale_by_schedule(lambda count: 1.0), ADAM).init(params)
    tx = chain(OFFLOAD, gradtx.named_chain(("theirs", optax.trace(0.5))), ADAM)
    with pytest.warns(UserWarning, match="foreign state in 'theirs' stays in device memory"):
        state = tx.init(params)
    assert memory_kinds(state["theirs"]) == {"device"}
    assert memory_kinds(state["adam"]) == {"pinned_host"}


@pytest.mark.mostly_swept("mesh")
@pytest.mark.parametrize("like", ["nothing", "real", "abstract", "mesh"])
def test_checkpoints_keep_the_placement(like, tmp_path):
    tx, params = chain(OFFLOAD, INT8, ADAM), random_tree(0, SHAPES)
    _, state = train(tx, params, gradients(1, SHAPES))
    gradtx.save_state(tmp_path / "state", tx, state, params)
    if like == "mesh":
        params = jax.device_put(params, NamedSharding(mesh_of(AxisType.Auto), jax.P("i")))
    model = {"real": tx.init(params), "abstract": jax.eval_shape(tx.init, params)}.get(like)
    loaded = gradtx.load_state(tmp_path / "state", tx, params, like=model)
    assert_same_bits(loaded, state)
    assert memory_kinds(loaded) == {"pinned_host"}
    on_device = gradtx.load_state(tmp_path / "state", chain(INT8, ADAM), params)
    assert memory_kinds(on_device) == {"device"}


@pytest.mark.mostly_swept("jit")
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_reading_and_seeding_copies_of_the_weights(wrap):
    stages = MASTER, gradtx.schedule_free_sgd(0.1), gradtx.average_params(0.5)
    wide = random_tree(0, SHAPES)
    half = jax.tree.map(lambda x: x.astype(jnp.bfloat16), wide)

    def run(tx):
        params, state = wrap(lambda s: gradtx.with_master_params(tx, s, wide))(tx.init(half))
        params, stepped = jax.jit(tx.step)(half, state, params)

        def read(state, params):
            return (
                gradtx.master_params(tx, state, params),
                gradtx.averaged_params(tx, state, params),
                gradtx.schedule_free_eval_params(state, params),
                gradtx.schedule_free_eval_params(state, params, tx=tx),
            )

        return state, wrap(read)(stepped, params)

    state, copies = found = run(chain(OFFLOAD, *stages))
    assert_same_bits(found, run(chain(*stages)))
    assert (memory_kinds(state), memory_kinds(copies)) == ({"pinned_host"}, {"device"})


def test_summary_configs_and_pickles():
    tx, params = chain(OFFLOAD, gradtx.fused(), ADAM), random_tree(0, SHAPES)
    assert pickle.loads(pickle.dumps(tx)) == gradtx.from_config(gradtx.to_config(tx)) == tx
    assert (
        gradtx.summary(tx, params).leaves
        == gradtx.summary(chain(gradtx.fused(), ADAM), params).leaves
    )


def equations(jaxpr):
    yield from jaxpr.eqns
    for equation in jaxpr.eqns:
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def test_each_fetch_waits_for_the_leaf_before_the_last():
    tx, params = chain(OFFLOAD, gradtx.sgd(0.1, 0.9)), [jnp.ones(n) for n in range(1, 6)]
    jaxpr = jax.make_jaxpr(tx.step)(params, tx.init(params), params).jaxpr
    barriers = [x for x in equations(jaxpr) if x.primitive.name == "optimization_barrier"]
    sizes = [(x.invars[0].aval.size, x.invars[-1].aval.size) for x in barriers]
    assert sizes == [(1, 1), (2, 2), (1, 3), (2, 4), (3, 5)]


@pytest.mark.mostly_swept("True-stages3-*", "True-stages4-*")
@pytest.mark.parametrize(
    ("stages", "dtype", "is_sliced"),
    [
        ([gradtx.skip_nonfinite(), ADAM], jnp.float32, True),
        ([gradtx.master_weights(24), INT8, ADAM], jnp.bfloat16, True),
        (
            [gradtx.stochastic_rounding(), gradtx.compress_state("bfloat16"), ADAM],
            jnp.bfloat16,
            True,
        ),
        ([gradtx.fused(), ADAM], jnp.float32, True),
        ([gradtx.lamb(1e-2)], jnp.float32, False),
    ],
)
@pytest.mark.parametrize("use_step", [False, True])
def test_a_large_stack_travels_a_layer_at_a_time(stages, dtype, is_sliced, use_step, monkeypatch):
    monkeypatch.setattr(streaming, "_LARGE", 100)
    tx, shape = chain(OFFLOAD, *stages), (3, 3, 40)
    params, grads = random_tree(0, shape, dtype), gradients(3, shape, dtype)
    found = train(tx, params, grads, use_step=use_step)
    assert_close(fetched(found), fetched(train(chain(*stages), params, grads, use_step=use_step)))
    assert memory_kinds(found[1]) == {"pinned_host"}
    jaxpr = jax.make_jaxpr(tx.step if use_step else tx.update)(params, found[1], params).jaxpr
    moves = [x for x in equations(jaxpr) if x.primitive.name == "device_put"]
    assert {x.invars[0].aval.shape[0] for x in moves} == {1 if is_sliced else 3}


@pytest.mark.parametrize("kind", ["device", "pinned_host"])
@needs_jax(0, 10, 2, because="cannot keep an array in host memory")
def test_reading_and_writing_one_layer(kind):
    x = jnp.arange(6.0).reshape(3, 2)

    def double(index, array):
        return memory.with_layer(array, 2 * memory.layer_of(array, index), index)

    placed = jax.device_put(x, x.sharding.with_memory_kind(kind))
    found = jax.jit(lambda array: lax.fori_loop(1, 3, double, array))(placed)
    assert_same_bits(found, x.at[1:].multiply(2))
    assert found.sharding.memory_kind == kind


def test_value_and_step_updates_scanned_layers():
    params = random_tree(0, {"layers": (3, 4, 4), "input": (4,)})

    def loss(params):
        x, _ = lax.scan(lambda x, w: (jnp.tanh(x @ w), None), params["input"], params["layers"])
        return x.sum()

    tx = chain(OFFLOAD, ADAM)
    _, *found = jax.jit(gradtx.value_and_step(loss, tx))(params, tx.init(params))
    expected = jax.jit(lambda p: ADAM.step(jax.grad(loss)(p), ADAM.init(p), p))(params)
    assert_close(fetched(tuple(found)), fetched(expected))
    assert memory_kinds(found[1]) == {"pinned_host"}
