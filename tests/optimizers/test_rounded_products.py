"""Matrix rules where products round their operands to bfloat16, as a TPU's do by default."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.extend.core import Literal

import gradtx
from gradtx._spec.jaxprs import bind
from tests.helpers import gradients, random_tree


def with_rounded_products(fn, platform):
    """`fn` as it runs on `platform`, with the operands of each default product rounded."""

    def evaluate(closed, args):
        jaxpr = closed.jaxpr
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))

        def read(atoms):
            return [atom.val if isinstance(atom, Literal) else env[atom] for atom in atoms]

        for eqn in jaxpr.eqns:
            env |= zip(eqn.outvars, outputs(eqn, read(eqn.invars)), strict=True)
        return read(jaxpr.outvars)

    def outputs(eqn, args):
        primitive, params = eqn.primitive, eqn.params
        if primitive.name == "jit":
            return evaluate(params["jaxpr"], args)
        if primitive.name == "cond" and (platforms := params.get("branches_platforms")):
            index = next(i for i, names in enumerate(platforms) if not names or platform in names)
            return evaluate(params["branches"][index], args[1:])
        if primitive.name == "cond":
            branches = [lambda *xs, b=b: evaluate(b, xs) for b in params["branches"]]
            return lax.switch(args[0], branches, *args[1:])
        if primitive.name == "dot_general" and params["precision"] is None:
            args = [lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7) for x in args]
        return bind(eqn, args)

    def rounded(*args):
        closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        return jax.tree.unflatten(
            jax.tree.structure(shapes), evaluate(closed, jax.tree.leaves(args))
        )

    return jax.jit(rounded)


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.mostly_swept("shape0")
@pytest.mark.parametrize("shape", [(64, 256), (256, 64), (128, 128)])
def test_muon_on_a_gradient_of_rank_one(shape):
    def direction(tx):
        return lambda g: tx.update(g, tx.init(g))[0]

    g = jnp.outer(*random_tree(0, [shape[:1], shape[1:]]))
    ours = direction(gradtx.scale_by_muon())
    exact = jax.jit(direction(optax.contrib.scale_by_muon()))(g)
    assert 1e-4 < error(with_rounded_products(ours, "tpu")(g), exact) < 0.01
    # No CPU rounds by default. Its shortcut would double the error, but not lose the rank.
    assert error(with_rounded_products(ours, "cpu")(g), exact) < 0.02


@pytest.mark.sweep
def test_soap_keeps_its_direction_and_the_size_of_its_steps():
    tx, shape = gradtx.scale_by_soap(precondition_frequency=4, matrices=gradtx.matrix()), (16, 16)
    dense = gradients(12, shape)
    grads = jnp.stack([dense, dense[:, :, :1] * dense[0, 0]], axis=1)  # The second has rank one.
    exact, rounded = jax.jit(tx.update), with_rounded_products(tx.update, "tpu")
    state = own_state = tx.init(grads[0])
    for step, g in enumerate(grads):
        actual, _ = rounded(g, state)
        expected, state = exact(g, state)
        # Rounding errors must be in the second moment too, as they are in a whole run.
        in_a_run, own_state = rounded(g, own_state)
        assert abs(in_a_run).max() < 15
        if step > 3:
            assert 1e-4 < error(actual[0], expected[0]) < 0.02
