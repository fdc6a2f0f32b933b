"""After `per_layer`, a scanned model trains as the unrolled one does."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding

import gradtx
from gradtx import chain, select
from gradtx import optax as drop_in
from tests import cases
from tests.autodiff import models
from tests.helpers import (
    assert_close,
    assert_same_bits,
    at,
    exact_products,
    gradients,
    on_host,
    random_tree,
    train,
)
from tests.optimizers.test_against_optax import OPTIMIZERS, PARTS, theirs

LAYERS, STEPS = 3, 8
BLOCKS = gradtx.per_layer(select("blocks/*"))
ALL = gradtx.per_layer(True)
SHAPES = {"blocks": {"w": (LAYERS, 6, 8), "b": (LAYERS, 8), "gain": (LAYERS,)}, "head": (8, 4)}


def uneven(tree):
    """Layers of very different sizes, so that mixing them shows."""
    sizes = np.float32([0.1, 1, 5])
    return jax.tree.map(lambda x: (x.T * sizes).T if x.shape[:1] == (LAYERS,) else x, tree)


def uneven_gradients(shapes):
    return jax.vmap(uneven)(gradients(STEPS, shapes))


def unrolled(tree, axis=0):
    layers = [jax.tree.map(lambda x, i=i: x.take(i, axis), tree["blocks"]) for i in range(LAYERS)]
    return tree | {"blocks": layers}


def assert_as_unrolled(tx, reference, shapes=SHAPES, tol=2e-5, **options):
    params, grads = uneven(random_tree(0, shapes)), uneven_gradients(shapes)
    values = np.linspace(2, 1, STEPS, dtype=np.float32)
    with exact_products():
        found, _ = train(tx, params, grads, value=values, **options)
        expected, _ = train(reference, unrolled(params), unrolled(grads, 1), value=values)
    assert_close(unrolled(found), expected, tol)


def for_each_layer(x):
    """A mask of the catalogue's cases, for a list of such trees."""
    return [x] * LAYERS if isinstance(x, dict) else x


# `stateless` takes a function of the whole tree, and is a foreign stage.
CATALOGUE = [x for x in OPTIMIZERS + PARTS if not x.id.startswith("stateless")]
CATALOGUE = [pytest.param(*x.values[:4], id=x.id) for x in CATALOGUE]
CATALOGUE += [pytest.param("muon", (0.02,), {}, {"b": (3,), "w": (5, 4)}, id="muon")]


@pytest.mark.device
@pytest.mark.mostly_swept("adafactor[01]", "lamb", "muon", "novograd", "prodigy0", "sm3")
@pytest.mark.parametrize(("name", "args", "kwargs", "shapes"), CATALOGUE)
def test_the_catalogue_equals_optax_on_the_unrolled_model(name, args, kwargs, shapes):
    shapes = {key: (LAYERS, *shape) for key, shape in shapes.items()}
    params, grads = uneven(random_tree(0, shapes)), uneven_gradients(shapes)
    ours = getattr(gradtx, name)(*args, **kwargs)
    reference = theirs(name)(
        *map(for_each_layer, args), **{k: for_each_layer(x) for k, x in kwargs.items()}
    )
    if name in {part.id for part in PARTS}:
        ours, reference = (
            chain(ours, gradtx.scale(-0.05)),
            optax.chain(reference, optax.scale(-0.05)),
        )
    values = np.linspace(2, 1, STEPS, dtype=np.float32)
    with exact_products():
        found = unrolled({"blocks": train(chain(ALL, ours), params, grads, value=values)[0]})
    with on_host():
        params, grads = jax.device_get(
            [unrolled({"blocks": params}), unrolled({"blocks": grads}, 1)]
        )
        reference = optax.with_extra_args_support(reference)
        expected, _ = train(reference, params["blocks"], grads["blocks"], value=values)
    assert_close(found["blocks"], expected, 1e-4)


class Winsorize(gradtx.Rule):
    """A user's rule, with a sort, a slot of its own shape, and a first value from the parameter."""

    def slots(self):
        return {"limit": gradtx.Slot(lambda p: jnp.abs(p).max(), shape=lambda shape: ())}

    def apply(self, g, slots, scalars, leaf):
        median = jnp.sort(jnp.abs(g).ravel())[g.size // 2]
        slots["limit"] = (slots["limit"] + median / leaf.size**0.5) / 2
        return jnp.clip(g, -slots["limit"], slots["limit"])


OWN = {
    "user": chain(Winsorize(), gradtx.sgd(0.1)),
    "running_norm": chain(gradtx.clip_by_running_norm(warmup=2), gradtx.sgd(0.1)),
    "function_mask": gradtx.adamw(
        0.01,
        weight_decay=1.0,
        mask=lambda p: jax.tree.map(lambda x: isinstance(x, jax.Array) and x.ndim > 1, p),
    ),
    "array_rate": gradtx.masked(gradtx.sgd(np.linspace(0.1, 0.2, 8)), select("blocks/*[wb]")),
    "scale_by_path": chain(gradtx.sgd(0.1), gradtx.scale_by_path({select(min_ndim=2): 3.0})),
    "groups": gradtx.partition(
        {"matrices": gradtx.lamb(0.01), "rest": gradtx.sgd(0.1)},
        {"matrices": select(min_ndim=2)},
        default="rest",
    ),
    "count_per_leaf": chain(gradtx.count_per_leaf(), gradtx.lamb(0.01)),
    "packed": chain(gradtx.packed(), gradtx.lamb(0.01, mask=select(min_ndim=2))),
} | {name: cases.OPTIMIZERS[name] for name in ("adamw", "normuon", "soap", "hyperball")}


@pytest.mark.mostly_swept("user", "function_mask", "groups", "normuon", "packed")
@pytest.mark.parametrize("name", OWN)
def test_equals_the_same_chain_on_the_unrolled_model(name):
    assert_as_unrolled(
        chain(BLOCKS, OWN[name]), OWN[name], tol=5e-4 if name in ("soap", "hyperball") else 2e-5
    )


def matrices(params):
    return jax.tree.map(lambda x: x.ndim == 2, params)


@pytest.mark.mostly_swept("muon")
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda o: o.contrib.muon(0.02), id="muon"),
        pytest.param(
            lambda o: o.chain(o.masked(o.scale_by_rms(), matrices), o.sgd(0.01)), id="masked"
        ),
        pytest.param(lambda o: o.sm3(0.1), id="sm3"),
        pytest.param(lambda o: o.adafactor(0.1, 4), id="adafactor"),
    ],
)
def test_in_a_chain_with_optaxs_state(make):
    shapes = SHAPES | {"blocks": {"w": (LAYERS, 6, 8), "b": (LAYERS, 8)}}
    assert_as_unrolled(drop_in.chain(BLOCKS, make(drop_in)), make(optax), shapes, 1e-4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_each_slot_is_divided_as_the_layers_are(kind):
    mesh = jax.make_mesh((LAYERS,), ("x",), (kind,), devices=jax.devices()[:LAYERS])
    params = jax.device_put(jnp.ones((LAYERS, 4, 4)), NamedSharding(mesh, jax.P("x")))
    with jax.set_mesh(mesh):
        state = chain(ALL, gradtx.clip_by_running_norm(), gradtx.soap(0.1)).init(params)
    assert {x.sharding.shard_shape(x.shape)[0] for x in jax.tree.leaves(state) if x.ndim} == {1}


def test_the_stages_before_it_and_beside_it_see_whole_leaves():
    clip, grads = gradtx.clip_by_norm(1.0), {"a": jnp.eye(2), "b": jnp.eye(2)}
    inside = gradtx.partition({0: chain(ALL, clip), 1: clip}, {"a": 0, "b": 1})
    found = inside.update(grads, inside.init(grads))[0]
    assert_close(found, {"a": jnp.eye(2), "b": jnp.eye(2) / 2**0.5})
    before = chain(clip, ALL, gradtx.clip(9.0))
    assert_close(before.update(grads, before.init(grads))[0]["a"], jnp.eye(2) / 2**0.5)


def test_the_mask_of_compress_state_sees_what_its_own_place_shows():
    def format_of_biases(*stages):
        tx = chain(*stages, gradtx.adam(1e-3))
        return tx.init(random_tree(0, SHAPES))["adam"]["mu"]["blocks"]["b"].dtype

    compress = gradtx.compress_state("bfloat16", select(min_ndim=2))
    assert format_of_biases(compress, BLOCKS) == jnp.bfloat16
    assert format_of_biases(BLOCKS, compress) == jnp.float32


@pytest.mark.parametrize("fused", [(), (gradtx.fused(strict=True),)], ids=["xla", "fused"])
def test_an_elementwise_optimizer_keeps_its_state_and_its_noise(fused):
    shapes = {"blocks": {"w": (LAYERS, 4, 40)}}
    params, grads = random_tree(0, shapes, jnp.bfloat16), gradients(3, shapes, jnp.bfloat16)
    lean = chain(*fused, gradtx.compress_state("int8"), gradtx.adam(1e-2))
    models.assert_alike(
        *(train(x, params, grads, use_step=True) for x in (chain(BLOCKS, lean), lean))
    )


def test_layers_round_a_slot_of_its_own_shape_independently():
    class Keep(gradtx.Rule):
        def slots(self):
            return {"x": gradtx.Slot(dtype=jnp.bfloat16, shape=lambda shape: (256,))}

        def apply(self, g, slots, scalars, leaf):
            slots["x"] = jnp.full(256, 1 + 2.0**-8)
            return g

    tx, w = chain(ALL, Keep()), jnp.ones((2, 3))
    first, second = tx.update(w, tx.init(w))[1]["keep"]["x"]
    assert 0.35 < np.mean(first != second) < 0.65


@pytest.mark.parametrize("shard_state", [False, True], ids=["copies", "zero"])
@pytest.mark.mostly_swept("lamb-zero", "muon-copies")
@pytest.mark.parametrize("name", ["lamb", "novograd", "adafactor", "muon", "soap"])
def test_replicas_agree_with_one_device(name, shard_state):
    """Five replicas leave padding in each layer's shards. SOAP's bases need square matrices."""
    shapes = {"blocks": SHAPES["blocks"] | {"w": (LAYERS, 4, 4)}, "head": (4, 4)}
    inner = chain(gradtx.track_norms(), cases.OPTIMIZERS[name])
    tx = chain(BLOCKS, gradtx.data_parallel("i", shard_state=shard_state), inner)
    params, grads = uneven(random_tree(0, shapes)), uneven_gradients(shapes)
    found, state = jax.pmap(lambda _: train(tx, params, grads), "i")(np.arange(5))
    expected, alone = train(chain(BLOCKS, inner), params, grads)
    tol = 5e-3 if name == "soap" else 1e-4
    assert_close(at(found, 0), expected, tol)
    assert_close(gradtx.leaf_metrics(at(state, 0)), gradtx.leaf_metrics(alone), tol)
    if name != "soap":  # Its bases may differ in sign.
        moved = gradtx.import_state(
            chain(BLOCKS, inner), gradtx.export_state(tx, state, params), params
        )
        assert_close(moved, alone, tol)


def test_track_norms_and_summary_see_one_layer():
    tx = chain(BLOCKS, gradtx.track_norms(), gradtx.muon(0.02))
    params = random_tree(0, SHAPES)
    norms = gradtx.leaf_metrics(tx.step(params, tx.init(params), params)[1])
    expected = np.linalg.norm(params["blocks"]["w"], axis=(1, 2))
    assert_close(norms["blocks/w"]["grad_norm"], expected)
    assert norms["head"]["grad_norm"].shape == ()
    summary = gradtx.summary(tx, params)
    assert [(x.layers, x.group, x.matrix) for x in summary.leaves] == [
        (3, "adam", ""),
        (3, "adam", ""),
        (3, "muon", "6 → 8"),
        (0, "muon", "8 → 4"),
    ]
    assert "3 × float32[6, 8]" in str(summary)


def test_scale_by_path_still_takes_a_factor_for_each_layer():
    tx = chain(ALL, gradtx.scale_by_path({"w": np.array([1.0, 2.0])}))
    grads = {"w": jnp.ones((2, 2))}
    assert tx.update(grads, tx.init(grads))[0]["w"].tolist() == [[1, 1], [2, 2]]


REDUCING = {name: cases.OPTIMIZERS[name] for name in ("adafactor", "lamb", "novograd", "muon")}
REDUCING |= {name: OWN[name] for name in ("user", "running_norm", "count_per_leaf")}


@pytest.mark.device
@pytest.mark.mostly_swept("adafactor", "user")
@pytest.mark.parametrize("name", REDUCING)
def test_value_and_step_goes_layer_by_layer(name):
    tx, params = chain(BLOCKS, REDUCING[name]), models.weights()
    sentences = models.explained(models.rematerialised, tx, params)
    assert all("layer by layer" in x for path, x in sentences.items() if "blocks" in path), (
        sentences
    )
    with exact_products():
        models.assert_steps_alike(models.rematerialised, tx, params)


def test_there_each_layer_still_draws_its_own_noise():
    tx = chain(BLOCKS, gradtx.compress_state("bfloat16"), gradtx.adam(0.1))
    models.assert_steps_alike(models.rematerialised, tx, models.weights(), steps=1)


@pytest.mark.device
def test_offloaded_slots_travel_layer_by_layer(monkeypatch):
    monkeypatch.setattr("gradtx._backends.streaming._LARGE", 1)
    params, grads = uneven(random_tree(0, SHAPES)), at(uneven_gradients(SHAPES), 0)
    inner = chain(gradtx.novograd(0.01), gradtx.clip_by_norm(0.01))
    tx, plain = chain(BLOCKS, gradtx.offload_state(), inner), chain(BLOCKS, inner)
    assert "scan" in str(jax.make_jaxpr(tx.step)(grads, tx.init(params), params))
    assert_close(*(jax.jit(x.step)(grads, x.init(params), params) for x in (tx, plain)))


def test_a_checkpoint_loads_only_where_its_slots_mean_the_same():
    params = random_tree(0, SHAPES)

    def with_layers(tx):
        state = tx.step(params, tx.init(params), params)[1]
        return state, gradtx.migrate_state(tx, state, params, chain(BLOCKS, tx), params)

    assert_same_bits(*with_layers(gradtx.adam(1e-3)))
    with pytest.raises(ValueError, match="nu/blocks/"):
        with_layers(gradtx.novograd(1e-3))


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ((ALL,), "per_layer: the mask selects 'scalar', but it is a scalar"),
        ((BLOCKS, BLOCKS), "an earlier per_layer has selected it already"),
        ((gradtx.per_layer(select(min_ndim=4)),), "per_layer: its mask selects no parameter"),
        ((gradtx.per_layer(select("layers/*")),), "per_layer: the pattern 'layers/.*' matches no"),
        ((BLOCKS, optax.scale_by_trust_ratio()), "trust_ratio.*'blocks/b'.*before per_layer"),
        ((gradtx.packed(), BLOCKS), "packed: .* Put per_layer before it"),
        ((gradtx.data_parallel("i", shard_state=True), BLOCKS), "data_parallel: .* Put per_layer"),
    ],
)
def test_is_refused(stages, message):
    with pytest.raises(ValueError, match=message):
        chain(*stages, gradtx.sgd(0.1)).init(random_tree(0, SHAPES | {"scalar": ()}))


def test_rows_are_refused():
    tx, table = chain(ALL, gradtx.sgd(0.1)), jnp.ones((4, 2))
    with pytest.raises(ValueError, match="its gradient is `Rows`"):
        tx.step(gradtx.Rows(jnp.array([1]), jnp.ones((1, 2))), tx.init(table), table)
