"""Every two features, in either order, match a plain reference or are refused by name."""

import functools
import itertools
import random
import warnings

import pytest

import gradtx
from tests.features import FEATURES, REPLICAS, assert_follows_the_model, chain_of, parameters

pytestmark = pytest.mark.filterwarnings("ignore:.*(scaled gradients|weights will grow|to be final)")


@functools.cache
def refusal(first, second):
    """The message with which a pair is refused when it is built or initialised, if it is."""
    try:
        with warnings.catch_warnings(action="ignore"):
            gradtx.summary(chain_of([FEATURES[first], FEATURES[second]]), parameters(), REPLICAS)
    except ValueError as error:
        return str(error)
    return None


def covering_chains(length=7):
    """Seeded random chains in which every pair that is not refused stands in both orders."""
    rng = random.Random(0)
    wanted = [pair for pair in itertools.permutations(FEATURES, 2) if not refusal(*pair)]
    while wanted:
        names = list(rng.choice(wanted))
        for _ in range(length - 2):
            options = [
                [*names[:i], name, *names[i:]]
                for name in rng.sample(list(FEATURES), len(FEATURES))
                for i in range(len(names) + 1)
                if name not in names
            ]
            allowed = [o for o in options if not any(refusal(*p) for p in pairs_in(o))]
            missing = set(wanted)
            names = max(allowed, key=lambda option: len(pairs_in(option) & missing))
        wanted = [pair for pair in wanted if pair not in pairs_in(names)]
        yield names


def pairs_in(names):
    return set(itertools.combinations(names, 2))


def test_a_refusal_names_both_features():
    refused = {p: refusal(*p) for p in itertools.permutations(FEATURES, 2) if refusal(*p)}
    assert 0 < len(refused) < 20
    for pair, message in refused.items():
        assert all(name.strip() in message for name in pair), message


@pytest.mark.parametrize(
    ("seed", "names"), list(enumerate(covering_chains())), ids=lambda x: str(x).replace("'", "")
)
def test_matches_the_plain_reference(seed, names):
    replicas = REPLICAS if any(name.startswith("data_parallel") for name in names) else 1
    assert_follows_the_model([FEATURES[name] for name in names], seed, bool(seed % 2), replicas)
