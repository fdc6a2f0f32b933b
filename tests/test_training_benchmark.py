"""The benchmark of whole train steps beside Optax, on toy models."""

import re

import optax
import pytest

from benchmarks import harness, kernels, results, training
from benchmarks.__main__ import main

pytestmark = pytest.mark.usefixtures("warm_caches")


@pytest.mark.sweep
@pytest.mark.parametrize("case", training.CASES)
def test_a_case_agrees_with_optax_and_prints_its_rows(case, capsys):
    main(["training", case, "--tiny", "--rounds=2"])
    printed = capsys.readouterr().out
    speeds = re.findall(r"\d\.\d\dx \(", printed)
    assert len(speeds) == (2 if case == "embedding" or kernels.can_build() else 1)
    assert results.machine() in printed


@pytest.mark.sweep
def test_a_contender_that_trains_differently_is_not_timed(monkeypatch):
    monkeypatch.setattr(training.gradtx_optax, "adam", lambda rate: optax.adam(1.1 * rate))
    with pytest.raises(harness.Disagreement, match="from gradtx import optax"):
        main(["training", "embedding", "--tiny"])


def test_a_step_is_a_whole_window():
    contender = harness.Contender(lambda params, state, x: (params, state), 0, 0, [0], window=8)
    contender.advance = lambda steps: 0.25  # Seconds a call.
    assert training.measure({"a": contender}, rounds=2, seconds=1e-3) == {"a": [2.0, 2.0]}


@pytest.mark.parametrize(
    ("seconds", "speed"),
    [
        ([0.5, 1.0, 1.5], "2.00x (2.00 to 2.00)"),
        ([2.0, 4.0, 6.0], "0.50x (0.50 to 0.50)"),
        ([0.97, 1.94, 2.91], "level: 1.03x (1.03 to 1.03)"),
        ([2.0, 1.6, 1.5], "level: 1.25x (0.88 to 1.62)"),
    ],
)
def test_speeds_are_paired_by_round_and_noise_is_called_level(seconds, speed):
    theirs, ours = training.rows("model", {"Optax": [1.0, 2.0, 3.0], "ours": seconds})
    assert theirs == ["model", "Optax", "2,000 (1,500 to 2,500)", ""]
    assert ours[-1] == speed
