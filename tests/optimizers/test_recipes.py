"""The tables of docs/porting.md against traces from tests/references/record.py."""

import ast

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from tests.helpers import widened
from tests.references.recipes import SYMBOLS, read_recipes, traces_of

RECIPES = read_recipes()
AGREES, DIFFERS = 1e-5, 1e-4
CONVENTIONS = {
    "dampening",
    "decay_mode",
    "diff_weight",
    "eps_hat",
    "eps_in_sqrt",
    "initial_accumulator_value",
    "lr_in_momentum",
    "max_raw",
    "momentum_decay",
    "ord",
    "overwrite_every",
}


def replay(call, data, dense=False):
    """The parameters after every step, and their averages if the call keeps any."""
    rates, init = jnp.asarray(data["rates"]), data["init"]
    tx = eval(call, vars(gradtx) | SYMBOLS | {"lr": lambda count: rates[count]})
    if "ids" in data:
        params, grads = [init], [gradtx.Rows(data["ids"], data["grads"])]
    else:
        params, grads = [init[:4], init[4]], [data["grads"][:, :4], data["grads"][:, 4]]

    def step(carry, grads):
        params, state = carry
        grads = [grads[0].to_dense(len(init))] if dense else grads
        params, state = tx.step(grads, state, params)
        averages = gradtx.averaged_params(tx, state, params) if "average" in call else params
        return (params, state), (jnp.vstack(params), jnp.vstack(averages))

    return jax.jit(lambda p, g: jax.lax.scan(step, (p, tx.init(p)), g)[1])(params, grads)


def error(got, want):
    assert got.shape == want.shape
    return np.abs(np.asarray(got) - want).max()


def ablations(recipe):
    """The recipe's call with one convention after another left at Optax's default."""
    # Adan's `eps_root` of 1e-8 shows only beside a small ε, so it is tested with the defaults.
    special = {"Defaults": {"eps_root"}, "Clipping": {"eps", *CONVENTIONS}}
    keywords = special.get(recipe.section, CONVENTIONS)
    tree = ast.parse(recipe.ours)
    for node in [node for node in ast.walk(tree) if isinstance(node, ast.Call)]:
        given = node.keywords
        for keyword in given:
            if keyword.arg in keywords:
                node.keywords = [other for other in given if other is not keyword]
                yield pytest.param(recipe, ast.unparse(tree), id=f"{recipe.original}-{keyword.arg}")
        node.keywords = given


@pytest.mark.device
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.original)
def test_recipe_matches_the_original(recipe):
    data = np.load(traces_of(recipe.section))
    params, averages = replay(recipe.ours, data)
    assert error(params, data[recipe.original]) < widened(AGREES)
    if recipe.section == "Averaging":
        assert error(averages, data[f"average of {recipe.original}"]) < widened(AGREES)


@pytest.mark.sweep
@pytest.mark.parametrize(("recipe", "call"), [case for r in RECIPES for case in ablations(r)])
def test_each_convention_is_needed(recipe, call):
    data = np.load(traces_of(recipe.section))
    assert error(replay(call, data)[0], data[recipe.original]) > DIFFERS


def test_sparse_adam_is_not_adam_on_the_dense_gradient():
    (recipe,) = (recipe for recipe in RECIPES if "SparseAdam" in recipe.original)
    data = np.load(traces_of(recipe.section))
    assert any(len(set(ids)) < len(ids) for ids in data["ids"].tolist())
    assert error(replay(recipe.ours, data, dense=True)[0], data[recipe.original]) > DIFFERS


def test_every_trace_has_its_row_in_the_page():
    folder = traces_of("PyTorch").parent
    recorded = {key for path in folder.glob("*.npz") for key in np.load(path) if key.endswith(")")}
    assert {key.removeprefix("average of ") for key in recorded} == {r.original for r in RECIPES}
