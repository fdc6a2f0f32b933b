"""Small trees, gradient streams and training loops for the tests."""

import math
import os
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

SHAPES = {"dense": {"w": (5, 36), "b": (36,)}, "gain": ()}


def is_shape(x):
    return isinstance(x, tuple) and all(isinstance(n, int) for n in x)


def random_tree(seed=0, shapes=SHAPES, dtype=jnp.float32, lead=()):
    rng = np.random.default_rng(seed)

    def draw(shape):
        x = rng.normal(size=lead + shape)
        if jnp.issubdtype(dtype, jnp.complexfloating):
            x = x + 1j * rng.normal(size=lead + shape)
        return jax.device_put(np.asarray(x).astype(dtype))  # `jnp.asarray` would compile.

    return jax.tree.map(draw, shapes, is_leaf=is_shape)


def gradients(steps, shapes=SHAPES, dtype=jnp.float32, lead=(), seed=1):
    """A tree whose leaves have one gradient for each step along their first axis."""
    return random_tree(seed, shapes, dtype, (steps, *lead))


def at(tree, index):
    return jax.tree.map(lambda x: x[index], tree)


def train(tx, params, grads, state=None, use_step=False, **extra):
    """Scans over `grads` and `extra`. Takes Optax's transforms too. Returns params and state."""

    def body(carry, inputs):
        (params, state), (g, keywords) = carry, inputs
        if use_step:
            return tx.step(g, state, params, **keywords), None
        updates, state = tx.update(g, state, params, **keywords)
        return (optax.apply_updates(params, updates), state), None

    def run(params, state, grads, extra):
        start = params, tx.init(params) if state is None else state
        return jax.lax.scan(body, start, (grads, extra))[0]

    return jax.jit(run)(params, state, grads, extra)


def on_host():
    """In this context JAX runs on the CPU, where references belong when a device is checked."""
    return jax.default_device(jax.local_devices(backend="cpu")[0])


def exact_products():
    """In this context an accelerator multiplies matrices in float32, as a CPU always does."""
    return jax.default_matmul_precision("highest")


def widened(tol):
    """A CPU's tolerance, widened for an accelerator, which approximates powers and quotients."""
    if jax.default_backend() == "cpu":
        return tol
    return max(tol, min(30 * tol, 1e-3))  # A detour through bfloat16 costs more than that.


def assert_close(actual, expected, tol=1e-5):
    tol = widened(tol)

    def wide(tree):
        return jax.tree.map(lambda x: np.asarray(x).astype(np.complex128), tree)

    chex.assert_trees_all_equal_shapes(actual, expected)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(wide(actual)))
    chex.assert_trees_all_close(wide(actual), wide(expected), rtol=tol, atol=tol)


def assert_same_bits(actual, expected):
    def bits(tree):
        return jax.tree.map(lambda x: (x.dtype, x.shape, np.asarray(x).tobytes()), tree)

    assert bits(actual) == bits(expected)


def types(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype, jax.typeof(x).weak_type), tree)


def nbytes(tree):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def gpt_shapes(layers, d, vocabulary, context):
    norm = {"scale": (d,), "bias": (d,)}
    sizes = {"qkv": (d, 3 * d), "out": (d, d), "fc": (d, 4 * d), "proj": (4 * d, d)}
    block = {name: {"kernel": shape, "bias": shape[1:]} for name, shape in sizes.items()}
    blocks = [block | {"norm1": norm, "norm2": norm}] * layers
    return {"tokens": (vocabulary, d), "positions": (context, d), "blocks": blocks, "norm": norm}


def abstract(shapes, dtype=jnp.float32):
    return jax.tree.map(lambda s: jax.ShapeDtypeStruct(s, dtype), shapes, is_leaf=is_shape)


def flags_for_one_device():
    """The suite's flags for XLA, for a process that chooses its own number of devices."""
    return " ".join(x for x in os.environ["XLA_FLAGS"].split() if "device_count" not in x)


def compile_step(tx, params, grads=None, use_step=False):
    """The compiled, donating step for abstract parameters."""

    def step(params, state, grads):
        if use_step:
            return tx.step(grads, state, params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = jax.eval_shape(tx.init, params)
    # Costs are counted with the code generator that users get.
    options = (
        {"xla_cpu_use_fusion_emitters": True}
        if "emitters" in os.environ.get("XLA_FLAGS", "")
        else {}
    )
    return (
        jax.jit(step, donate_argnums=(0, 1))
        .lower(params, state, params if grads is None else grads)
        .compile(options)
    )


def collectives(compiled):
    """The kind of each collective in a compiled program, and how many elements it returns."""
    kinds = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
    found = re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", compiled.as_text())

    def size(types):
        shapes = re.findall(r"\[([\d,]*)\]", types)
        return sum(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)

    return [(kind, size(types)) for types, kind in found]
