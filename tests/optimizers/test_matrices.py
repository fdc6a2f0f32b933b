"""A description of a leaf's matrices means the same as making each matrix a leaf."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import gradtx
from examples import char_model
from gradtx import chain, matrix, transformer_matrices
from tests.helpers import abstract, assert_close, gradients, random_tree, train

OPTIMIZERS = {
    "muon": lambda m: gradtx.muon(0.1, matrices=m),
    "normuon": lambda m: gradtx.normuon(0.1, consistent_rms=0.2, matrices=m),
    "hyperball": lambda m: gradtx.hyperball(0.1, matrices=m),
    "soap": lambda m: gradtx.soap(0.1, eps=1e-2, precondition_frequency=2, matrices=m),
    "kl_soap": lambda m: gradtx.soap(0.1, eps=1e-2, precondition_frequency=2, matrices=m, kl=True),
}
# A shape, its description, and its matrices cut out by hand. The sides of each differ by at most
# one, or SOAP's first bases would be the solver's choice.
LEAVES = {
    "unequal": (
        (2, 4, 8),
        matrix(blocks=(5, 3)),
        lambda x: [x[i, :, cut] for i in (0, 1) for cut in (slice(5), slice(5, 8))],
    ),
    "heads": (
        (3, 2, 4),
        matrix(0, (1, 2), blocks=2),
        lambda x: [x[:, 0], x[:, 1]],
    ),
    "scattered": (
        (5, 2, 2, 2),
        matrix((1, 3), 0),
        lambda x: [x[:, :, i].reshape(5, 4).T for i in (0, 1)],
    ),
}


@pytest.mark.mostly_swept("muon-unequal")
@pytest.mark.parametrize("leaf", LEAVES)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_matrix_is_treated_as_a_leaf_of_its_own(name, leaf):
    shape, axes, cut = LEAVES[leaf]
    params, grads = random_tree(0, shape), gradients(6, shape)
    expected, _ = train(OPTIMIZERS[name](None), cut(params), jax.vmap(cut)(grads))
    assert_close(cut(train(OPTIMIZERS[name](axes), params, grads)[0]), expected, 1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["normuon", "hyperball", "kl_soap"])
def test_replicas_share_stacks_of_blocks(name):
    shape, axes, _ = LEAVES["unequal"]
    tx, params, grads = OPTIMIZERS[name](axes), random_tree(0, shape), gradients(4, shape)
    shared = chain(gradtx.data_parallel("x", shard_state=True), tx)
    found = jax.pmap(lambda _: train(shared, params, grads)[0], "x")(np.zeros(2))
    assert_close(found[1], train(tx, params, grads)[0], 1e-4)


def test_soap_gives_plain_adam_to_what_is_no_matrix():
    shapes = {"embed": (4, 3)}
    params, grads = random_tree(0, shapes), gradients(3, shapes)
    found, _ = train(gradtx.soap(0.1, matrices=transformer_matrices()), params, grads)
    assert_close(found, train(gradtx.adam(0.1, 0.95, 0.95), params, grads)[0])


def matrices_in(params, overrides=None):
    """What the preset finds, by the name of the layer."""
    tx = gradtx.muon(0.1, matrices=transformer_matrices(overrides))
    jax.eval_shape(tx.init, params)
    leaves = gradtx.summary(tx, params).leaves
    assert all((leaf.group == "muon") == bool(leaf.matrix) for leaf in leaves)
    return {leaf.path.split("/")[-2]: leaf.matrix for leaf in leaves if leaf.matrix}


def times(layers, found):
    return {name: f"{layers} × ({x})" if layers else x for name, x in found.items()}


ATTENTION = {"query": "8 → 12", "key": "8 → 12", "value": "8 → 12", "out": "12 → 8"}
MLP = {"up": "8 → 20", "down": "20 → 8"}


class LinenBlock(nn.Module):
    bias: bool

    @nn.compact
    def __call__(self, x, _=None):
        x = nn.MultiHeadDotProductAttention(2, qkv_features=12, use_bias=self.bias)(
            nn.LayerNorm()(x)
        )
        x = nn.Conv(16, (3,), use_bias=self.bias)(nn.RMSNorm()(x))
        return nn.Dense(8, use_bias=self.bias, name="down")(x), None


class LinenModel(nn.Module):
    layers: int
    bias: bool

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(20, 8)(tokens) + self.param("pos_embedding", nn.initializers.zeros, (1, 4, 8))
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        block = nn.scan(LinenBlock, length=self.layers, **axes) if self.layers else LinenBlock
        return nn.Dense(20)(nn.LayerNorm()(block(self.bias)(x, None)[0]))


# With 8 layers, a stacked kernel has the shape that attention's would have.
@pytest.mark.parametrize(("layers", "bias"), [(0, True), (0, False), (8, True), (2, False)])
def test_the_preset_on_linen(layers, bias):
    params = jax.eval_shape(LinenModel(layers, bias).init, jax.random.key(0), np.zeros((1, 4), int))
    assert matrices_in(params) == times(layers, ATTENTION | {"Conv_0": "24 → 16", "down": "16 → 8"})


@pytest.mark.parametrize(("layers", "bias"), [(0, True), (3, False)])
def test_the_preset_on_nnx(layers, bias):
    class Block(nnx.Module):
        def __init__(self, key):
            shared = {"use_bias": bias, "rngs": nnx.Rngs(key)}
            self.norm = nnx.LayerNorm(8, **shared)
            self.attention = nnx.MultiHeadAttention(2, 8, 12, **shared)
            self.up = nnx.Linear(8, 20, **shared)
            self.down = nnx.Linear(20, 8, **shared)

    class Model(nnx.Module):
        def __init__(self):
            key = jax.random.key(0)
            self.tokens = nnx.Embed(20, 8, rngs=nnx.Rngs(key))
            self.blocks = nnx.vmap(Block)(jax.random.split(key, layers)) if layers else Block(key)
            self.out = nnx.Linear(8, 20, rngs=nnx.Rngs(key))

    params = jax.eval_shape(lambda: nnx.state(Model(), nnx.Param))
    assert matrices_in(params) == times(layers, ATTENTION | MLP)


@pytest.mark.parametrize("layers", [0, 3])
def test_the_preset_on_equinox(layers):
    def block(key):
        return {
            "before": eqx.nn.LayerNorm(8),
            "attention": eqx.nn.MultiheadAttention(2, 8, qk_size=6, vo_size=6, key=key),
            "mixer": eqx.nn.Conv1d(8, 16, 3, key=key),
            "up": eqx.nn.Linear(8, 20, key=key),
            "down": eqx.nn.Linear(20, 8, key=key),
        }

    def model(key):
        blocks = eqx.filter_vmap(block)(jax.random.split(key, layers)) if layers else [block(key)]
        ends = eqx.nn.Embedding(20, 8, key=key), eqx.nn.Linear(8, 20, key=key)
        return eqx.filter({"first": ends[0], "blocks": blocks, "last": ends[1]}, eqx.is_array)

    expected = {f"{name.replace('out', 'output')}_proj": x for name, x in ATTENTION.items()}
    found = matrices_in(jax.eval_shape(model, jax.random.key(0)))
    assert found == times(layers, expected | {"mixer": "24 → 16"} | MLP)


def test_the_preset_on_the_demo_and_on_experts():
    params = jax.eval_shape(lambda: char_model.init(char_model.Transformer(layers=1)))
    params["block0"]["experts"] = {"kernel": abstract((4, 128, 64))}
    assert matrices_in(params, {"*/qkv/kernel": matrix(blocks=3), "*/down/*": None}) == {
        "qkv": "3 × (128 → 128)",
        "out": "128 → 128",
        "up": "128 → 512",
        "experts": "4 × (128 → 64)",
    }


@pytest.mark.parametrize(
    "layer",
    [
        {"w": (4, 6)},  # Either axis could be the inputs.
        {"weight": (4, 6)},
        {"pos_bias": (4, 6)},  # A part of a name says nothing.
        {"kernel": (2, 4, 6)},
        {"kernel": (4, 4, 6), "bias": (4, 6)},  # Four layers, or four heads.
        {"kernel": (4, 3, 6), "bias": (6, 3)},  # Stacked along the second axis.
    ],
)
def test_the_preset_refuses_what_it_cannot_tell(layer):
    params = abstract({"layer": layer, "head": {"kernel": (6, 2)}})
    with pytest.raises(ValueError, match="cannot tell which axes of 'layer/.*`overrides`"):
        matrices_in(params)
    assert matrices_in(params, {"layer/*": None}) == {}


def test_the_preset_refuses_a_head_that_it_cannot_tell():
    params = abstract({"block": {"up": {"kernel": (4, 8)}}, "Dense_0": {"kernel": (8, 8)}})
    with pytest.raises(ValueError, match="whether an output head is among 'Dense_0/kernel'"):
        matrices_in(params)
    with pytest.raises(ValueError, match="whether an output head is among 'Dense_0/kernel'"):
        transformer_matrices()(params)
    assert matrices_in(params, {"Dense_0/*": None}) == {"up": "4 → 8"}
    assert len(matrices_in(params, {"Dense_0/*": matrix()})) == 2


def test_descriptions_survive_a_config_and_injection():
    hidden = transformer_matrices({"w": matrix(0, (1, 2), (2, 1)), gradtx.select("v"): None})
    params = abstract({"w": (2, 3, 4), "v": (2, 2)})
    for build in gradtx.muon, gradtx.normuon, gradtx.soap:
        tx = build(0.1, matrices=hidden)
        assert gradtx.from_config(gradtx.to_config(tx)) == tx
        injected = gradtx.inject_hyperparams(build)(0.1, matrices=hidden)
        jax.eval_shape(lambda p, tx=injected: tx.step(p, tx.init(p), p), params)


def test_what_does_not_fit_is_refused():
    with pytest.raises(ValueError, match=r"soap.*8 outputs of 'w'.*do not divide.*blocks=3"):
        gradtx.soap(0.1, matrices=matrix(blocks=3)).init({"w": jnp.ones((2, 8))})
    with pytest.raises(ValueError, match="not both"):
        gradtx.muon(0.1, matrices=matrix(), muon_weight_dimension_numbers=matrix())
    with pytest.raises(ValueError, match="two `overrides` select 'w'"):
        matrices_in({"w": jnp.ones((2, 2))}, {"w": None, "*": matrix()})


def hidden_layers(kernels, **tables):
    params = {name: {"embedding": jnp.ones(shape)} for name, shape in tables.items()}
    for path, shape in kernels.items():
        module = params
        for name in path.split("/"):
            module = module.setdefault(name, {})
        module["kernel"] = jnp.ones(shape)
    tx = gradtx.muon(0.1, matrices=gradtx.transformer_matrices())
    jax.eval_shape(tx.init, params)
    return {x.path.removesuffix("/kernel") for x in gradtx.summary(tx, params).leaves if x.matrix}


BLOCK = {"block/up": (16, 40), "block/down": (40, 16)}


@pytest.mark.parametrize("name", ["pos_ffn", "multi_head", "embed_mixer", "normal", "logits_mlp"])
def test_a_part_of_a_name_does_not_hide_a_matrix(name):
    for hidden in {f"block/{name}": (16, 16)}, {name: (16, 16)}, {f"{name}/dense": (16, 16)}:
        kernels = BLOCK | hidden
        assert hidden_layers(kernels | {"head": (16, 50)}, tokens=(50, 16)) == set(kernels)


def test_the_preset_is_not_misled_by_other_heads():
    assert hidden_layers(BLOCK | {"output": (16, 50)}, tokens=(50, 16)) == set(BLOCK)
    kernels = {"Head_0/query": (16, 8), "Head_0/key": (16, 8), "Dense_0": (16, 50)}
    assert hidden_layers(kernels, tokens=(50, 16)) == {"Head_0/query", "Head_0/key"}


@pytest.mark.parametrize("others", [{}, {"lm_head": (16, 50)}])
@pytest.mark.parametrize("head", ["value_head", "decoder/final/dense"])
def test_a_layer_whose_outputs_nothing_reads_is_refused(head, others):
    with pytest.raises(ValueError, match=f"whether an output head is among '{head}/kernel'\\."):
        hidden_layers(BLOCK | others | {head: (16, 7)}, tokens=(50, 16))


def test_a_table_of_positions_says_nothing_of_the_head():
    with pytest.raises(ValueError, match="whether an output head is among .*'up/kernel'"):
        hidden_layers({"up": (16, 64), "down": (64, 16)}, pos=(64, 16))


@pytest.mark.parametrize("layers", [0, 3])
def test_the_preset_on_lora(layers):
    def layer(key, outputs=8):
        return nnx.LoRALinear(8, outputs, lora_rank=2, use_bias=False, rngs=nnx.Rngs(key))

    def model(key):
        hidden = (
            nnx.vmap(lambda x: layer(x))(jax.random.split(key, layers)) if layers else layer(key)
        )
        ends = {"tokens": nnx.Embed(20, 8, rngs=nnx.Rngs(key)), "out": layer(key, 20)}
        return {name: nnx.state(x, nnx.Param) for name, x in (ends | {"mix": hidden}).items()}

    params = jax.eval_shape(model, jax.random.key(0))
    tx = gradtx.muon(0.1, matrices=transformer_matrices())
    expected = {"kernel": "8 → 8", "lora/lora_a": "8 → 2", "lora/lora_b": "2 → 8"}
    for tree in params, params["mix"]:
        jax.eval_shape(tx.init, tree)
        leaves = gradtx.summary(tx, tree).leaves
        found = {x.path.removeprefix("mix/"): x.matrix for x in leaves if x.matrix}
        assert found == times(layers, expected)


def test_attention_beside_experts_is_not_taken_for_experts():
    with pytest.raises(ValueError, match="cannot tell which axes"):
        hidden_layers({"MoEBlock_0/qkv": (16, 6, 8), "MoEBlock_0/out": (2, 8, 16)})
