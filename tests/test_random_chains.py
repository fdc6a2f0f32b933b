"""Random chains of features, in scopes and groups, follow the plain model or are refused."""

from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, assume, given, reject, settings
from hypothesis import strategies as st

import gradtx
from gradtx import select
from tests import plain
from tests.features import (
    FEATURES,
    REPLICAS,
    SHAPES,
    Feature,
    assert_follows_the_model,
    chain_of,
    models_of,
    parameters,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Most of these chains are odd.

CHOSEN = ("a", "c", "s", "half")
OTHERS = tuple(key for key in SHAPES if key not in CHOSEN)


def masked(inner):
    tx = gradtx.masked(chain_of(inner), select(*CHOSEN))
    return Feature(tx, plain.scope(models_of(inner), CHOSEN))


def multi_steps(inner):
    tx = gradtx.MultiSteps(chain_of(inner), 2)
    return Feature(tx, plain.scope([plain.accumulate_two, *models_of(inner)]))


def apply_if_finite(inner):
    tx = gradtx.apply_if_finite(chain_of(inner), 3)
    return Feature(tx, plain.scope([plain.guard(1e18), *models_of(inner)]))


def partition(inner):
    """The first half of the features is one group, and the second half the other."""
    first, second = inner[: len(inner) // 2], inner[len(inner) // 2 :]
    groups = {"first": chain_of(first), "second": chain_of(second)}
    tx = gradtx.partition(groups, {"first": select(*OTHERS)}, default="second")
    models = [plain.scope(models_of(first), OTHERS), plain.scope(models_of(second), CHOSEN)]
    return Feature(tx, plain.scope(models))


SCOPES = {
    "masked": masked,
    "MultiSteps": multi_steps,
    "apply_if_finite": apply_if_finite,
    "partition": partition,
}


class Scope(NamedTuple):
    name: str
    parts: list


def build(parts):
    return [SCOPES[x.name](build(x.parts)) if isinstance(x, Scope) else FEATURES[x] for x in parts]


def names_in(parts):
    for part in parts:
        if isinstance(part, Scope):
            yield part.name
            yield from names_in(part.parts)
        else:
            yield part


@st.composite
def chains(draw):
    """Three to six features, with up to two scopes round runs of them, nested or side by side."""
    parts = draw(st.permutations(list(FEATURES)))[: draw(st.integers(3, 6))]
    for _ in range(draw(st.sampled_from([1, 2, 0]))):
        start = draw(st.integers(0, len(parts) - 1))
        stop = draw(st.integers(start + 1, len(parts)))
        parts[start:stop] = [Scope(draw(st.sampled_from(list(SCOPES))), parts[start:stop])]
    return parts


@st.composite
def odd_shapes(draw):
    """The leaves "a", "b" and "c" have one shape, so that `packed` stacks them."""
    shapes = st.sampled_from([(3, 5), (2, 33), (2, 3, 4), (4, 3), (5, 1), (1, 1), (7,), (1,)])
    alike = dict.fromkeys("abc", draw(shapes))
    return alike | {"v": draw(shapes), "s": (), "half": draw(shapes)}


CASES = {
    "parts": chains(),
    "shapes": odd_shapes(),
    "no_gradient": st.sets(st.sampled_from(list(SHAPES)), max_size=2),
    "use_step": st.booleans(),
    "seed": st.integers(0, 99),
}


def freezes_before_a_scope_ends(parts):
    """The model lets a frozen leaf go on as zeros there. `test_scopes.py` has the real cases."""
    scopes = [part for part in parts if isinstance(part, Scope)]
    if any("freeze" in names_in([scope]) and scope is not parts[-1] for scope in scopes):
        return True
    return any(freezes_before_a_scope_ends(scope.parts) for scope in scopes)


def check(parts, shapes, no_gradient, use_step, seed):
    assume(not freezes_before_a_scope_ends(parts))
    names = [name.strip() for name in names_in(parts)]
    try:
        features = build(parts)
        gradtx.summary(chain_of(features), parameters(shapes), REPLICAS)
    except ValueError as error:
        named = [name for name in names if name in str(error)]
        assert len(named) >= 2, f"A refusal must name both features: {error}"
        reject()
    replicas = REPLICAS if "data_parallel" in names else 1
    assert_follows_the_model(features, seed, use_step, replicas, shapes, no_gradient)


def examples(count):
    return settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=[HealthCheck.too_slow],
    )


@examples(50)
@given(**CASES)
def test_a_random_chain_follows_the_model(parts, shapes, no_gradient, use_step, seed):
    check(parts, shapes, no_gradient, use_step, seed)


@pytest.mark.sweep
@examples(150)
@given(**CASES)
def test_many_more_random_chains(parts, shapes, no_gradient, use_step, seed):
    check(parts, shapes, no_gradient, use_step, seed)
