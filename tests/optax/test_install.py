"""Swapping a whole program, and seeing whether that has worked."""

import importlib
import inspect
import os
import pickle
import subprocess
import sys
import types

import flax.serialization
import jax
import jax.numpy as jnp
import optax
import pytest
from optax import adam as their_adam

import gradtx
from gradtx import optax as ours
from gradtx._optax.modules import replacements
from tests.helpers import assert_close, assert_same_bits

W = {"a": jnp.array([1.0, -2.0]), "b": jnp.ones((2, 2))}


def snapshot():
    modules = {k: x for k, x in sys.modules.items() if k.split(".")[0] == "optax"}
    return {(k, name): id(x) for k, m in modules.items() for name, x in [("", m), *vars(m).items()]}


@pytest.fixture
def holders():
    """Installs, and checks afterwards that undoing that leaves no trace."""
    before = snapshot()
    with pytest.warns(UserWarning, match="took Optax's own functions earlier"):
        found = ours.install()
    yield found
    ours.uninstall()
    assert before.items() <= snapshot().items()


def test_no_way_of_importing_reaches_one_of_optaxs_own(holders):
    import optax.tree_utils
    from optax._src import alias
    from optax.contrib._muon import muon

    assert optax.adam is alias.adam is optax._src.alias.adam is ours.adam
    assert muon is ours.contrib.muon
    assert not set(snapshot().values()).intersection(replacements())
    assert pickle.loads(pickle.dumps(optax.adam(0.1).init(W)))[0].count == 0


def test_optaxs_own_code_and_ours_still_run(holders):
    tx = optax.MultiSteps(optax.inject_hyperparams(optax.adamw)(0.1), 1)
    reference = optax.chain(their_adam(0.1), optax.add_decayed_weights(-1e-5))
    assert_close(*(jax.jit(x.update)(W, x.init(W), W)[0] for x in (tx, reference)), 1e-4)
    assert {x.runs_on for x in ours.explain(tx, W)} == {"gradtx"}


@pytest.mark.filterwarnings("ignore:gradtx.optax.install")
def test_it_names_who_holds_optaxs_own_and_may_be_called_again(monkeypatch):
    library = types.ModuleType("library")
    source = """
import functools, optax
from optax import adam, softmax_cross_entropy
from optax._src import alias
TABLE = {"all": [functools.partial(optax.sgd, momentum=0.9)]}
INJECTED = optax.inject_hyperparams(optax.adam)
from gradtx.optax import adamw, apply_updates, MultiSteps
OURS = MultiSteps(adamw(0.1), 2)
def train(optimizer=optax.adamw): ...
def late(): return optax.adam
class Agent:
    def __init__(self, *, optimizer=optax.lion): ...
"""
    exec(source, vars(library))
    monkeypatch.setitem(sys.modules, "library", library)
    try:
        first, installed = ours.install(), snapshot()
        assert ours.install() == first and snapshot() == installed
        assert library.late() is ours.adam
    finally:
        ours.uninstall()
    own = [x.removeprefix("library.") for x in first if x.startswith("library.")]
    assert own == ["Agent", "INJECTED", "TABLE", "adam", "alias", "train"]
    assert library.late() is their_adam is importlib.import_module("optax._src.alias").adam


def test_a_constructor_equals_optaxs_but_a_function_that_jit_caches_does_not():
    assert ours.adam == their_adam == ours.adam != ours.adamw
    assert {their_adam: 1e-5}[ours.adam] == 1e-5
    assert inspect.getfullargspec(ours.adam) == inspect.getfullargspec(their_adam)
    assert ours.apply_updates != optax.apply_updates


PROGRAM = """
import os, subprocess, sys
os.environ["JAX_ENABLE_X64"] = "1"
{first}
import jax.numpy as jnp
from optax.contrib._muon import muon
import optax.tree_utils
child = [sys.executable, "-c", "import optax; print(optax.sgd)"]
print(__name__, sys.argv[1:], muon, optax.adam, end=" ")
print(jnp.ones(1).dtype, sys._xoptions["own"], sys.marked)
print(subprocess.check_output(child, text=True).strip())
sys.exit(3)
"""


@pytest.mark.mostly_swept("script")
@pytest.mark.parametrize(
    ("target", "first"),
    [(["train.py"], ""), (["-m", "train"], "import gradtx")],
    ids=["script", "module"],
)
def test_the_command_swaps_a_program_and_its_children(target, first, tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM.format(first=first))
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.marked = True")
    command = [sys.executable, "-Xown", "-m", "gradtx.optax", *target, "-m", "--help"]
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert (done.returncode, "Warning" in done.stderr) == (3, False), done.stderr
    assert done.stdout.splitlines() == [
        "__main__ ['-m', '--help'] gradtx.optax.contrib.muon gradtx.optax.adam float64 True True",
        "gradtx.optax.sgd",
    ]


@pytest.mark.parametrize("arguments", [[], ["-I", "train.py"]])
def test_the_command_needs_a_program(arguments):
    from gradtx.optax.__main__ import main

    with pytest.raises(SystemExit, match="Name a script or a module"):
        main(arguments)


def explained(tx, params=None):
    return [(x.depth, x.name, x.runs_on) for x in ours.explain(tx, params)]


def test_explain_goes_through_every_part():
    groups = {0: ours.sgd(-0.1), 1: ours.masked(ours.adam(0.1), True)}
    tx = ours.chain(
        gradtx.skip_nonfinite(), optax.scale(2.0), ours.partition(groups, {"a": 0, "b": 1})
    )
    assert explained(tx) == [
        (0, "chain", "gradtx"),
        (1, "skip_nonfinite", "gradtx"),
        (1, "scale", "Optax"),
        (1, "partition", "Optax"),
        (2, "sgd", "Optax"),
        (2, "masked", "gradtx"),
        (3, "adam", "gradtx"),
    ]
    assert "sgd: Optax (sgd: `learning_rate` must" in str(ours.explain(tx))


def test_explain_shows_what_was_never_swapped():
    assert explained(their_adam(0.1)) == [(0, "chain", "Optax")]
    assert "has not been swapped" in str(ours.explain(their_adam(0.1)))
    joined = ours.chain(optax.add_noise(0.1, 0.5, 0), ours.adam(0.1))
    assert [x[2] for x in explained(joined)] == ["Optax", "Optax", "gradtx"]
    assert explained(gradtx.chain(optax.trace(0.5), gradtx.sgd(0.1)))[1] == (1, "trace", "Optax")


def test_explain_follows_a_pair_that_was_copied():
    assert explained(optax.GradientTransformation(*ours.chain(ours.adam(0.1))))[1][2] == "gradtx"
    assert explained(gradtx.chain(ours.adam(-0.1)))[1] == (1, "adam", "Optax")
    assert explained(ours.MultiSteps(ours.adam(-0.1), 2)) == [
        (0, "MultiSteps", "Optax"),
        (1, "adam", "Optax"),
    ]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_optaxs_other_spellings_run_on_the_engine():
    def make(o):
        adam = o.inject_stateful_hyperparams(o.adam)(0.1)
        return o.selective_transform(adam, freeze_mask={"a": True, "b": False})

    assert {x.runs_on for x in ours.explain(make(ours), W)} == {"gradtx"}
    assert_close(*(tx.update(W, tx.init(W), W) for tx in map(make, (ours, optax))))


def test_explain_with_parameters_finds_a_call_that_the_engine_declines():
    assert explained(ours.sgd(0.1), {"n": jnp.arange(2)}) == [(0, "sgd", "Optax")]
    tx = ours.sgd(jnp.ones((3, 1, 1)))
    assert (explained(tx), explained(tx, W)) == ([(0, "sgd", "gradtx")], [(0, "sgd", "Optax")])
    joined = ours.chain(ours.sgd(0.1), optax.identity(), tx)
    assert [x[2] for x in explained(joined, W)] == ["Optax", "gradtx", "Optax", "Optax"]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_mask_function_inside_optaxs_own_wrappers_runs_on_the_engine():
    def make(o):
        adamw = o.adamw(0.1, weight_decay=1.0, mask=lambda p: jax.tree.map(lambda x: x.ndim > 1, p))
        return optax.partition({0: adamw, 1: optax.masked(adamw, True)}, {"a": 0, "b": 1})

    found, expected = (x.update(W, x.init(W), W)[0] for x in map(make, (ours, optax)))
    assert_close(found, expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ours.chain(gradtx.fused(), ours.clip(1.0), ours.contrib.muon(0.1, ns_steps=2)),
        lambda: ours.inject_hyperparams(ours.adamw)(0.1, b1=0.5),
        lambda: ours.MultiSteps(ours.masked(ours.sgd(-0.1), True), 1),
        lambda: ours.MultiSteps(ours.sgd(0.1), 1).gradient_transformation(),
        lambda: optax.GradientTransformation(*ours.adam(0.1)),
    ],
)
def test_an_optimizer_is_pickled_as_its_public_call(make):
    tx, data = make(), pickle.dumps(make())
    assert len(data) < 1000 and b"gradtx._" not in data
    assert_same_bits(*(x.update(W, x.init(W), W) for x in (tx, pickle.loads(data))))


def test_an_injected_state_in_bfloat16_goes_back_to_optax_by_the_manuals_cast():
    w, tx = jnp.ones(2, jnp.bfloat16), ours.inject_hyperparams(ours.sgd)(0.25)
    saved = flax.serialization.to_bytes(tx.update(w, tx.init(w), w)[1])
    tx = optax.inject_hyperparams(optax.sgd)(0.5)
    state = flax.serialization.from_bytes(tx.init(w), saved)
    state = jax.tree.map(lambda x, like: x.astype(like.dtype), state, tx.init(w))
    _, updates = jax.lax.scan(lambda s, _: tx.update(w, s, w)[::-1], state, length=2)
    assert (updates == -0.25).all()
