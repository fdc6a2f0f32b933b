"""Derivatives by a hyperparameter that is zero, against one-sided finite differences.

A clamp or a special case at the end of a range can keep the value and lose the derivative.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from tests.helpers import gradients, random_tree, train
from tests.versions import enable_x64

# For each optimizer, the hyperparameters to set to zero in turn, and the other arguments. A large
# ε keeps the curvature small where the second moment vanishes.
QUICK = {
    "rmsprop": (["decay"], {"learning_rate": 0.1, "eps": 0.1, "centered": True}),
    "polyak_sgd": (["max_learning_rate"], {"weight_decay": 0.1}),
}
RATE = {"learning_rate": 0.1}
OTHERS = {
    "adabelief": (["b1", "b2"], RATE | {"eps_root": 0.1}),
    "adadelta": (["rho"], RATE | {"eps": 0.1}),
    "adafactor": (["decay_rate", "eps", "momentum"], RATE | {"dtype_momentum": None}),
    "adamax": (["b1", "b2", "eps"], RATE),
    "adan": (["b1", "b2", "b3", "eps_root"], RATE),
    "ademamix": (["b1", "b2", "b3", "alpha"], RATE),
    "amsgrad": (["b1", "b2"], RATE),
    "muon": (["beta", "eps"], RATE),
    "nadam": (["b1", "b2", "momentum_decay"], RATE),
    "novograd": (["b1", "b2"], RATE),
    "radam": (["b1", "b2", "eps_root"], RATE),
    "sm3": (["momentum"], RATE),
    "soap": (["b1", "b2", "eps"], RATE | {"shampoo_beta": 0.9}),
    "yogi": (["b1", "b2"], RATE),
}


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.sweep) for name in OTHERS)]
)
def test_the_derivative_at_zero_is_the_limit(name):
    varied, fixed = (QUICK | OTHERS)[name]

    def trained(settings):
        tx = getattr(gradtx, name)(**settings, **fixed)
        params, grads = random_tree(0, (3, 3), "float64"), gradients(7, (3, 3), "float64")
        return train(tx, params, grads, value=jnp.ones(7))[0]

    with enable_x64():
        differentiated = jax.jit(lambda at, along: jax.jvp(trained, (at,), (along,)))
        for key in varied:
            at, along = dict.fromkeys(varied, 0.5), {other: float(other == key) for other in varied}
            value, derivative = differentiated(at | {key: 0.0}, along)
            nearby, _ = differentiated(at | {key: 1e-11}, along)
            expected = (nearby - value) / 1e-11
            np.testing.assert_allclose(derivative, expected, rtol=1e-3, atol=1e-3, err_msg=key)
