import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import gradtx
import gradtx.flax
from tests.helpers import assert_same_bits

LEAN = gradtx.chain(
    gradtx.compress_state("int8"), gradtx.freeze(gradtx.select("bias")), gradtx.adam(0.1)
)


@pytest.mark.mostly_swept("*-tx0-*", "*-tx1-*")
@pytest.mark.parametrize(
    ("cls", "tx", "wrt"),
    [
        (nnx.Optimizer, gradtx.adam(0.1), nnx.LoRAParam),
        (nnx.Optimizer, optax.adam(0.1), nnx.LoRAParam),
        (gradtx.flax.Optimizer, LEAN, nnx.Param),
    ],
)
def test_an_optimizer_resumes(cls, tx, wrt, tmp_path):
    @nnx.jit
    def step(model, optimizer):
        grads = nnx.grad(lambda m: (m(jnp.ones(4)) ** 2).sum(), argnums=nnx.DiffState(0, wrt))(
            model
        )
        optimizer.update(model, grads)

    model = nnx.LoRALinear(4, 8, lora_rank=2, rngs=nnx.Rngs(0))
    optimizer = cls(model, tx, wrt=wrt)
    for _ in range(2):
        step(model, optimizer)
    gradtx.flax.save_optimizer(tmp_path / "file", optimizer, model)
    twin = nnx.clone(model)
    resumed = cls(twin, tx, wrt=wrt)
    gradtx.flax.load_optimizer(tmp_path / "file", resumed, twin)
    assert resumed.step[...] == 2
    step(model, optimizer)
    step(twin, resumed)
    assert_same_bits(
        *(jax.tree.leaves(nnx.state(x)) for x in ((model, optimizer), (twin, resumed)))
    )


def test_a_file_without_a_step_and_swapped_arguments(tmp_path):
    model, tx = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), gradtx.adam(0.1)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    params = nnx.state(model, nnx.Param)
    gradtx.save_state(tmp_path / "file", tx, tx.update(params, tx.init(params))[1], params)
    gradtx.flax.load_optimizer(tmp_path / "file", optimizer, model)
    assert optimizer.step[...] == 1
    with pytest.raises(TypeError, match="nnx.Optimizer"):
        gradtx.flax.save_optimizer(tmp_path / "file", model, optimizer)


def test_an_abstract_optimizer_is_filled_in(tmp_path):
    def create(model):
        return gradtx.flax.Optimizer(model, gradtx.sgd(0.5, momentum=0.9), wrt=nnx.Param)

    model = nnx.Dict(w=nnx.Param(jnp.ones(2)))
    saved, loaded = create(model), nnx.eval_shape(create, model)
    saved.update(model, nnx.state(model))
    gradtx.flax.save_optimizer(tmp_path / "saved", saved, model)
    gradtx.flax.load_optimizer(tmp_path / "saved", loaded, model)
    assert_same_bits(jax.tree.leaves(loaded), jax.tree.leaves(saved))
