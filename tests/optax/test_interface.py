"""What `gradtx.optax` has and accepts, and what it leaves to Optax."""

import copy
import importlib
import importlib.metadata
import inspect
import pickle
import pkgutil
import subprocess
import sys
import tomllib
from pathlib import Path

import jax
import jax.numpy as jnp
import optax as theirs
import pytest

import gradtx
from gradtx import optax as ours
from gradtx._optax.modules import KNOWN_VERSIONS, replacements
from tests.helpers import assert_close

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

W = {"a": jnp.array([1.0, -2.0]), "b": jnp.ones((2, 2))}
SUBMODULES = [x.name for x in pkgutil.iter_modules(theirs.__path__) if x.ispkg and x.name[0] != "_"]


@pytest.mark.parametrize("path", ["", *(f".{name}" for name in SUBMODULES)])
def test_every_name_is_optaxs_own_or_has_its_signature(path):
    found, real = (importlib.import_module(root + path) for root in ("gradtx.optax", "optax"))
    replaced = replacements()
    for name, x in vars(real).items():
        if name.startswith("_") or inspect.ismodule(x):
            continue
        if id(x) not in replaced:
            assert getattr(found, name) is x
            continue
        twin = getattr(found, name)
        assert twin is not x
        assert twin.__doc__ == x.__doc__
        assert list(inspect.signature(twin).parameters) == list(inspect.signature(x).parameters)
        assert pickle.loads(pickle.dumps(twin)) is twin


def test_submodules_import_in_every_way():
    from gradtx.optax._src.base import EmptyState
    from gradtx.optax.contrib import muon
    from gradtx.optax.tree_utils import tree_get

    assert (EmptyState, tree_get) == (theirs.EmptyState, theirs.tree_utils.tree_get)
    assert muon is ours.contrib.muon is not theirs.contrib.muon
    assert ours.transforms.chain is ours.chain
    assert ours.__version__ == theirs.__version__
    with pytest.warns(DeprecationWarning, match="contrib"):
        assert ours.dpsgd is theirs.contrib.dpsgd


def test_the_requirement_is_the_oldest_version_that_is_known():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert f"optax>={next(iter(KNOWN_VERSIONS))}" in project["dependencies"]


@pytest.mark.sweep
def test_an_unknown_version_is_said_and_gets_optaxs_optimizers():
    code = """
import warnings, jax.numpy as jnp, optax as theirs, gradtx
theirs.__version__ = "9.9"
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    from gradtx import optax
assert "but 9.9 is installed" in str(caught[-1].message)
assert optax.adam is theirs.adam and optax.MultiSteps is theirs.MultiSteps
tx, w = optax.chain(gradtx.skip_nonfinite(), optax.adam(0.1)), jnp.ones(2)
assert tx.update(w * jnp.nan, tx.init(w))[1][1][0].count == 0
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_transform_is_optaxs_named_tuple():
    tx = ours.sgd(0.5)
    assert isinstance(tx, theirs.GradientTransformationExtraArgs)
    assert isinstance(tx, gradtx.GradientTransformation)
    assert (tx[0], tx[1]) == (tx.init, tx.update)
    assert len({tx, copy.deepcopy(tx), ours.sgd(0.5)}) == 2

    halved = tx._replace(update=lambda g, state, params=None: (g / 2, state))
    for changed in halved, ours.chain(halved, ours.identity()), gradtx.chain(halved):
        assert changed.step(jnp.ones(()), changed.init(jnp.ones(())), jnp.zeros(()))[0] == 0.5


@pytest.mark.parametrize("state", [None, (), theirs.EmptyState(), {"any": 1}, theirs.TraceState(W)])
def test_a_stateless_transform_takes_any_state(state):
    for make in lambda o: o.clip_by_global_norm(1.0), lambda o: o.add_decayed_weights(0.1):
        updates, same = make(ours).update(W, state, W)
        assert same is state
        assert_close(updates, make(theirs).update(W, state, W)[0])


@pytest.mark.mostly_swept("<lambda>[0-25]")
@pytest.mark.parametrize(
    "make",
    [
        lambda o: o.sgd(jnp.array([0.1, -0.2])),
        lambda o: o.adam(-0.1, nesterov=1),
        lambda o: o.noisy_sgd(0.1, key=0),
        lambda o: o.chain(o.keep_params_nonnegative(), o.sgd(0.1)),
        lambda o: o.MultiSteps(o.sgd(0.1), 1, should_skip_update_fn=o.skip_not_finite),
        lambda o: o.masked(o.optimistic_gradient_descent(0.1), {"a": True, "b": False}),
        lambda o: o.inject_hyperparams(o.adafactor)(0.1),
        lambda o: o.flatten(o.adam(0.1)),
    ],
)
def test_what_the_engine_cannot_build_runs_as_in_optax(make):
    found, expected = (tx.update(W, tx.init(W), W) for tx in map(make, (ours, theirs)))
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    assert_close(found[0], expected[0])


def test_what_optax_builds_in_our_place_has_step():
    for tx in ours.sgd(-0.5), ours.masked(ours.stateless(lambda g, _: g / 2), True):
        assert tx.step(1.0, tx.init(1.0), 0.0)[0] == 0.5


def test_integers_are_scaled_where_nothing_says_they_are_constants():
    assert ours.scale(2.0).update({"n": jnp.array(3), "x": 1.0}, None)[0] == {"n": 6, "x": 2}


def test_a_call_that_the_engine_declines_is_said_and_left_to_optax():
    tx, w, g = ours.adam(0.1), jnp.ones(3), jnp.ones((3, 1))
    with pytest.warns(UserWarning, match=r"Optax's own code runs.*shape \(3, 1\).*\(3,\)"):
        found = tx.update(g, tx.init(w), w)
    assert_close(found, theirs.adam(0.1).update(g, tx.init(w), w))


@pytest.mark.parametrize(
    "make", [lambda o: o.clip(lambda n: 1.0), lambda o: o.trace(lambda n: 0.9)]
)
def test_a_schedule_without_a_count_fails_as_in_optax(make):
    for tx in make(ours), make(theirs):
        with pytest.raises(TypeError):
            tx.update(W, tx.init(W))


def test_a_foreign_part_sees_leaves_in_their_own_dtype():
    seen, w = [], jnp.ones(2, jnp.bfloat16)
    spy = ours.stateless(lambda g, params: seen.append((g.dtype, params.dtype)) or g)
    tx = ours.chain(ours.adam(0.1), spy)
    tx.update(w, tx.init(w), w)
    assert seen == [(w.dtype, w.dtype)]


def test_multi_steps_is_optaxs_class_and_can_be_subclassed():
    class Doubled(ours.MultiSteps):
        def update(self, updates, state, params=None):
            return super().update(2 * updates, state, params)

    w = jnp.ones(())
    tx = Doubled(ours.sgd(1.0), 1)
    assert isinstance(tx, theirs.MultiSteps)
    assert tx.has_updated(tx.update(w, tx.init(w))[1])
    for outer in tx, tx.gradient_transformation(), ours.chain(gradtx.fused(), tx):
        assert outer.update(w, outer.init(w), w)[0] == -2
