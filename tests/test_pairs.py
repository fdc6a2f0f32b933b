"""Every two features, in either order, match a plain reference or are refused by name."""

import functools
import itertools
import random

import jax
import pytest

from tests.features import (
    FEATURES,
    FUSED,
    REPLICAS,
    assert_follows_the_model,
    check_init,
    with_rate,
)
from tests.versions import JAX

pytestmark = pytest.mark.filterwarnings("ignore:offload_state")

NAMES = [name for name in FEATURES if name != "offload_state" or JAX >= (0, 10, 2)]
# A message names the stage inside these, or the rate that an average needs before it.
CALLED = dict.fromkeys(["masked", "partition"], "trace")
CALLED |= dict.fromkeys(["inject_hyperparams", "average_params"], "scale")


@functools.cache
def refusal(first, second):
    """The message with which a pair is refused when it is built or initialised, if it is."""
    try:
        check_init(with_rate([FEATURES[first], FEATURES[second]]))
    except ValueError as error:
        return str(error)
    return None


def covering_chains(length=7):
    """Seeded random chains in which every pair that is not refused stands in both orders."""
    rng = random.Random(0)
    wanted = [pair for pair in itertools.permutations(NAMES, 2) if not refusal(*pair)]
    while wanted:
        names = list(rng.choice(wanted))
        for _ in range(length - 2):
            options = [
                [*names[:i], name, *names[i:]]
                for name in rng.sample(NAMES, len(NAMES))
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
    refused = {p: refusal(*p) for p in itertools.permutations(NAMES, 2) if refusal(*p)}
    assert 0 < len(refused) < len(NAMES) ** 2 / 6
    for (first, second), message in refused.items():
        # A wrapper after the last stage has nothing to control, whatever that stage is.
        named = [second] if "no optimizer among them" in message else [first, second]
        assert all(x.strip() in message or CALLED[x] in message for x in named), message


CHAINS = list(covering_chains())


def replicas_for(names):
    return REPLICAS if any(name.startswith("data_parallel") for name in names) else 1


@pytest.mark.mostly_swept("[0-5]-*")
@pytest.mark.device
@pytest.mark.parametrize(
    ("seed", "names"), list(enumerate(CHAINS)), ids=lambda x: str(x).replace("'", "")
)
def test_matches_the_plain_reference(seed, names):
    features = with_rate([FEATURES[name] for name in names])
    # `vmap` turns a window's branch into a select, which JAX refuses for arrays on the host.
    on_devices = {"offload_state", "accumulate"} <= set(names)
    replicas = replicas_for(names)
    if on_devices and replicas > jax.local_device_count():
        pytest.skip("This chain needs two devices.")
    assert_follows_the_model(features, seed, bool(seed % 2), replicas, on_devices=on_devices)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(len(CHAINS)))
def test_matches_the_plain_reference_when_fused(seed):
    names = CHAINS[seed]
    features = with_rate([FUSED, *(FEATURES[name] for name in names)])
    replicas, use_step = replicas_for(names), not seed % 2
    calls = assert_follows_the_model(features, seed, use_step, replicas, on_devices=True)
    # A sum over a leaf leaves the work to XLA.
    assert calls or not {"clip_by_norm", "clip_by_running_norm"}.isdisjoint(names)
