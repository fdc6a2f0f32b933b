"""Random chains of features, in scopes and groups, follow the plain model or are refused."""

import random
import re
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, Phase, assume, given, note, reject, settings
from hypothesis import strategies as st

import gradtx
from gradtx import select
from tests import plain
from tests.features import (
    FEATURES,
    FUSED,
    REPLICAS,
    SHAPES,
    Feature,
    assert_follows_the_model,
    chain_of,
    check_init,
    models_of,
    with_rate,
)

ODD_SHAPES = [(3, 5), (2, 33), (2, 3, 4), (4, 3), (5, 1), (1, 1), (7,), (1,)]
CHOSEN = ("a", "c", "s", "half")
OTHERS = tuple(key for key in SHAPES if key not in CHOSEN)


def masked(inner):
    tx = gradtx.masked(chain_of(inner), select(*CHOSEN))
    return Feature(tx, plain.scope(models_of(inner), CHOSEN))


def multi_steps(inner):
    inner = with_rate(inner)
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
    known = FEATURES | {"fused": FUSED}
    return [SCOPES[x.name](build(x.parts)) if isinstance(x, Scope) else known[x] for x in parts]


def names_in(parts):
    for part in parts:
        if isinstance(part, Scope):
            yield part.name
            yield from names_in(part.parts)
        else:
            yield part


def random_chain(rng, fused):
    """Three to six features, with up to two scopes round runs of them, nested or side by side."""
    parts = rng.sample(list(FEATURES), rng.randint(3, 6))
    if fused:
        parts.insert(rng.randint(0, 2), "fused")
    for _ in range(rng.choice([0, 1, 1, 2])):
        start, stop = sorted(rng.sample(range(len(parts) + 1), 2))
        parts[start:stop] = [Scope(rng.choice(list(SCOPES)), parts[start:stop])]
    return parts


def random_shapes(rng):
    """The leaves "a", "b" and "c" have one shape, so that `packed` stacks them."""
    alike, v, half = rng.choices(ODD_SHAPES, k=3)
    return dict.fromkeys("abc", alike) | {"v": v, "s": (), "half": half}


def freezes_before_a_scope_ends(parts):
    """Whether a frozen leaf goes on from there as zeros or as no gradient depends on the scope."""
    scopes = [part for part in parts if isinstance(part, Scope)]
    if any("freeze" in names_in([scope]) and scope is not parts[-1] for scope in scopes):
        return True
    return any(freezes_before_a_scope_ends(scope.parts) for scope in scopes)


def check(seed, fused=False):
    rng = random.Random(seed)
    parts, shapes, use_step = random_chain(rng, fused), random_shapes(rng), rng.random() < 0.5
    no_gradient = rng.sample(list(shapes), rng.randint(0, 2))
    note(f"{parts=}\n{shapes=}\n{no_gradient=}\n{use_step=}")
    assume(not freezes_before_a_scope_ends(parts))
    names = [name.strip() for name in names_in(parts)]
    assume(names.count("data_parallel") < 2)  # Both of them average over the same axis.
    if "scale_by_path" in names:  # It has a factor for each of three layers.
        shapes |= {key: (3, *shapes[key][1:]) for key in "abcv"}
    try:
        features = with_rate(build(parts))
        check_init(features, shapes)
    except ValueError as error:
        # A message may call a feature by the stage inside it.
        known = [*names, *{"scale", "trace"} - set(names)]
        words = re.findall(r"\w+", str(error))
        needed = 1 if "no optimizer among them" in str(error) else 2
        assert sum(name in words for name in known) >= needed, "A refusal must name the features."
        reject()
    replicas = REPLICAS if "data_parallel" in names else 1
    # `vmap` turns a window's branch into a select, which JAX refuses for arrays on the host.
    on_devices = fused or ("offload_state" in names and {"accumulate", "MultiSteps"} & set(names))
    flat = not any(isinstance(part, Scope) for part in parts)
    assert_follows_the_model(
        features, seed, use_step, replicas, shapes, no_gradient, on_devices, flat
    )


def examples(count):
    return settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.explicit, Phase.generate],
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.filter_too_much],
    )


# Hypothesis draws only a seed. Given the parts, it spends most of so few examples on near copies of
# one another, and each costs a compilation. `check(seed)` repeats a failure.
SEEDS = st.integers(0, 2**32 - 1)


@pytest.mark.sweep
@pytest.mark.parametrize("part", range(3))  # So that the workers can share them.
@examples(100)
@given(SEEDS)
def test_a_random_chain_follows_the_model(part, seed):
    check(seed + part * 2**32)


@pytest.mark.sweep
@pytest.mark.parametrize("half", [0, 1])
@examples(15)
@given(SEEDS)
def test_random_chains_with_kernels(half, seed):
    check(seed + (3 + half) * 2**32, fused=True)
