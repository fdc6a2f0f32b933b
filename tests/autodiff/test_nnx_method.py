"""`gradtx.flax.Optimizer.value_and_step`, against `nnx.value_and_grad` and Flax's `update`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import gradtx
import gradtx.flax
import gradtx.optax
from tests.autodiff.models import assert_alike
from tests.donation import buffers
from tests.versions import NORM_IN_PLACE

pytestmark = pytest.mark.filterwarnings("ignore:Using 'Module.sow")

X = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)


def clipped(library):
    return library.chain(library.clip_by_global_norm(0.1), library.sgd(0.5, momentum=0.9))


CLIPPED = clipped(gradtx)


class Gain(nnx.Variable):
    pass


def matrix(seed, kind=nnx.Param):
    return kind(jnp.asarray(np.random.default_rng(seed).normal(size=(4, 4)), jnp.float32) / 2)


class Model(nnx.Module):
    """Has a little of everything that a loss can change, share or leave alone."""

    def __init__(self, rngs):
        self.table, self.frozen = matrix(0), matrix(1)
        self.adapter, self.gain = matrix(2, nnx.LoRAParam), matrix(3, Gain)
        self.head = nnx.Dict(tied=self.table)
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        x = x @ self.table[...] @ (self.frozen[...] + self.adapter[...])
        x = self.dropout(self.norm(x)) @ self.gain[...]
        self.sow(nnx.Intermediate, "hidden", x, reduce_fn=lambda _, x: x, init_fn=lambda: 0.0)
        return x @ self.head["tied"][...]


def loss_fn(model, x, rngs, label):
    assert label == "static"
    y = model(x + jax.random.normal(rngs.noise(), x.shape))
    return jnp.mean(y**2), {"y": y}


def by_method(model, optimizer, rngs, extra):
    return optimizer.value_and_step(loss_fn, model, X, rngs, "static", has_aux=True, **extra)


def by_flax(model, optimizer, rngs, extra):
    def scaled(model, rngs):
        value = loss_fn(model, X, rngs, "static")
        is_scaled = "dynamic_loss_scale" in repr(optimizer.tx)
        return gradtx.scale_loss(value[0], optimizer.opt_state) if is_scaled else value[0], value

    wrt = nnx.DiffState(0, optimizer.wrt)
    (_, value), grads = nnx.value_and_grad(scaled, argnums=wrt, has_aux=True)(model, rngs)
    optimizer.update(model, grads, **extra)
    return value


def arrays(*objects):
    def plain(x):
        is_key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        return jax.random.key_data(x) if is_key else x

    return jax.tree.map(plain, nnx.to_pure_dict(nnx.state(objects)))


def trained(holder, step, tx, wrt, extra):
    rngs = nnx.Rngs(0, noise=1)
    model = Model(rngs)
    optimizer = holder(model, tx, wrt=wrt)
    values = [step(model, optimizer, rngs, extra) for _ in range(2)]
    assert model.head["tied"] is model.table
    assert model.dropout.rngs.count[...] == rngs.noise.count[...] == optimizer.step[...] == 2
    return values, arrays(model, optimizer, rngs)


CASES = {
    "clipped": (CLIPPED, nnx.Param, {}),
    "lora": (CLIPPED, nnx.LoRAParam, {}),
    "own_type": (CLIPPED, Gain, {}),
    "by_path": (CLIPPED, lambda path, _: path in [("frozen",), ("norm", "scale")], {}),
    "loss_scale": (gradtx.chain(gradtx.dynamic_loss_scale(), CLIPPED), nnx.Param, {}),
    "accumulate": (gradtx.chain(gradtx.accumulate(2), CLIPPED), nnx.Param, {"weight": 3.0}),
    "drop_in": (clipped(gradtx.optax), nnx.Param, {}),
    "optax": (clipped(optax), nnx.Param, {}),
    "optax_window": (optax.MultiSteps(clipped(optax), 2), nnx.Param, {}),
}


@pytest.mark.mostly_swept("clipped-jit", "own_type-jit")
@pytest.mark.parametrize("mode", ["jit", "eager"])
@pytest.mark.parametrize("name", CASES)
def test_it_gives_what_flax_gives(name, mode):
    wrap = nnx.jit if mode == "jit" else lambda f: f
    found = trained(gradtx.flax.Optimizer, wrap(by_method), *CASES[name])
    assert_alike(found, trained(nnx.Optimizer, wrap(by_flax), *CASES[name]))


def test_what_the_loss_assigns_and_returns_is_kept():
    def loss(model):
        model.w[...] = 2 * model.w[...]  # As `nnx.WeightNorm` does.
        model.has_run = True
        del model.unused
        return jnp.sum(model.w[...]), nnx.Dict(made=nnx.Cache(jnp.ones(2)))

    model = nnx.Dict(w=nnx.Param(jnp.ones(2)), unused=nnx.Cache(jnp.ones(2)))
    optimizer = gradtx.flax.Optimizer(model, gradtx.sgd(0.25), wrt=nnx.Param)
    value, aux = nnx.jit(lambda m, o: o.value_and_step(loss, m, has_aux=True))(model, optimizer)
    assert value == 4 and isinstance(aux["made"], nnx.Cache)
    assert model.w[...].tolist() == [1.5, 1.5]
    assert model.has_run and not hasattr(model, "unused")


class Block(nnx.Module):
    def __init__(self, key):
        rngs = nnx.Rngs(key)
        self.linear = nnx.Linear(128, 128, use_bias=False, rngs=rngs)
        self.adapter = nnx.LoRA(128, 2, 128, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)


def stack(layers):
    return nnx.vmap(Block)(jax.random.split(jax.random.key(0), layers))


def stack_loss(blocks, x):
    @nnx.scan(in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
    @nnx.remat
    def layers(block, x):
        return block.dropout(jnp.tanh(block.linear(x) + block.adapter(x)))

    return jnp.sum(layers(blocks, x))


def temporaries(step, tx, wrt):
    """Of the donated step, as a share of the layers' weights."""

    def build():
        model = stack(32)
        return model, gradtx.flax.Optimizer(model, tx, wrt=wrt)

    def pure(state):
        objects = nnx.merge(graph, state)
        step(*objects, np.ones((2, 128), np.float32))
        return nnx.state(objects)

    graph, state = nnx.split(nnx.eval_shape(build))
    compiled = jax.jit(pure, donate_argnums=0, keep_unused=True).lower(state).compile()
    return compiled.memory_analysis().temp_size_in_bytes / (4 * 32 * 128**2)


def stack_step(model, optimizer, x):
    return optimizer.value_and_step(stack_loss, model, x)


@pytest.mark.mostly_swept("clipped")
@pytest.mark.parametrize(
    "name", ["clipped", "lora", "drop_in", pytest.param("accumulate", marks=NORM_IN_PLACE)]
)
def test_scanned_layers_need_no_whole_gradient_and_no_copy(name):
    assert temporaries(stack_step, *CASES[name][:2]) < 0.4


@pytest.mark.sweep
def test_scanned_layers_advance_their_streams_and_train_alike():
    def by_flax(model, optimizer, x):
        value, grads = nnx.value_and_grad(stack_loss)(model, x)
        optimizer.update(model, grads)
        return value

    def run(step):
        model = stack(2)
        optimizer = gradtx.flax.Optimizer(model, CLIPPED, wrt=nnx.Param)
        value = nnx.jit(step)(model, optimizer, np.ones((2, 128), np.float32))
        assert model.dropout.rngs.count[...].tolist() == [1, 1]
        return value, arrays(model, optimizer)

    assert_alike(run(stack_step), run(by_flax))


@pytest.mark.sweep
def test_the_two_calls_do_need_the_whole_gradient():
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(stack_loss)(model, x))

    assert temporaries(step, CLIPPED, nnx.Param) > 1


@pytest.mark.sweep
@pytest.mark.parametrize("wrt", [nnx.Param, nnx.LoRAParam])
def test_a_donated_step_leaves_every_weight_and_slot_in_its_buffer(wrt):
    model = stack(2)
    optimizer = gradtx.flax.Optimizer(model, CLIPPED, wrt=wrt)

    def held():
        return buffers((nnx.state(model, nnx.Param), optimizer.opt_state["trace"]["trace"]))

    before = held()
    nnx.jit(stack_step, donate_argnums=(0, 1))(model, optimizer, np.ones((2, 128), np.float32))
    assert held() == before


@pytest.mark.sweep
def test_under_shard_map_the_parameters_stay_replicated():
    def loss(model, x):
        return jnp.mean(model(x) ** 2)

    def run(tx, wrap):
        model = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
        graph, state = nnx.split((model, gradtx.flax.Optimizer(model, tx, wrt=nnx.Param)))

        def step(state, x):
            model, optimizer = nnx.merge(graph, state)
            optimizer.value_and_step(loss, model, x)
            return nnx.state(model)

        return jax.jit(wrap(step))(state, X)

    mesh = jax.sharding.Mesh(jax.devices()[:2], ("i",))
    mapped = jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("i")), out_specs=jax.P())
    found = run(gradtx.chain(gradtx.data_parallel("i"), CLIPPED), mapped)
    assert_alike(found, run(CLIPPED, lambda f: f))


def test_bad_calls_are_refused_before_anything_changes():
    def loss(model, train=True):
        return model(X)

    model = Model(nnx.Rngs(0))
    optimizer = gradtx.flax.Optimizer(model, gradtx.sgd(0.1), wrt=nnx.Param)
    with pytest.raises(TypeError, match=r"order of the arguments is \(loss_fn, model\)"):
        optimizer.value_and_step(model, loss)
    with pytest.raises(ValueError, match="the loss takes `train=`.*by position"):
        optimizer.value_and_step(loss, model, train=False)
    with pytest.raises(TypeError, match="scalar, but is float32.6,4.*has_aux=True"):
        nnx.jit(lambda model, optimizer: optimizer.value_and_step(loss, model))(model, optimizer)
    optimizer = gradtx.flax.Optimizer(model, gradtx.sgd(0.1), wrt=nnx.Variable)
    with pytest.raises(ValueError, match="`wrt`.*'dropout/rngs/count'.*nnx.All"):
        optimizer.value_and_step(loss, model)
    assert model.dropout.rngs.count[...] == 0
