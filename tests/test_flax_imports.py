"""`gradtx.flax` loads NNX only for the names that need it."""

import pickle
import subprocess
import sys

import pytest

import gradtx.flax

WITHOUT_NNX = """
import inspect, sys
sys.modules["flax.nnx"] = None  # Importing it now fails.
import jax.numpy as jnp
import gradtx, gradtx.flax

params = {"w": jnp.ones(())}
state = gradtx.flax.TrainState.create(apply_fn=None, params=params, tx=gradtx.sgd(0.25))
print(state.apply_gradients(grads=params).params["w"])
assert "TrainState" in dict(inspect.getmembers(gradtx.flax))  # As `help` does.
from gradtx.flax import Optimizer
"""


def test_train_state_works_where_nnx_does_not_import():
    done = subprocess.run([sys.executable, "-c", WITHOUT_NNX], capture_output=True, text=True)
    assert done.stdout == "0.75\n", done.stderr
    assert "ImportError: gradtx.flax.Optimizer needs Flax NNX" in done.stderr


@pytest.mark.parametrize("name", ["Optimizer", "TrainState"])
def test_a_class_is_found_where_the_pickles_of_0_2_0_look(name):
    assert pickle.loads(f"cgradtx._flax.training\n{name}\n.".encode()) is getattr(gradtx.flax, name)


def test_the_names_are_listed_and_a_mistyped_one_is_no_attribute():
    assert set(gradtx.flax.__all__) <= set(dir(gradtx.flax))
    assert not hasattr(gradtx.flax, "Optimiser")
