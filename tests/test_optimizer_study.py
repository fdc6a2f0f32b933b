"""The search and the choice of runs in benchmarks/optimizers.py, on losses that are made up."""

import numpy as np

from benchmarks import optimizers
from benchmarks.__main__ import main


def test_it_finds_the_best_setting_and_runs_longer_only_after_a_miss(tmp_path, monkeypatch, capsys):
    def curve(self, name, steps, setting, seed):
        # The best rate depends on the decay, so one pass over each is not enough.
        rate, decay = np.log2(setting[0] / 1e-3), np.log2(setting[1] / 0.1) / 2
        if steps == 200:  # A longer run prefers half the rate.
            rate += 1
        floor = {"adamw": 2.0, "muon": 1.5, "soap": 2.5}[name]
        return [[steps, floor + (rate - decay - 1) ** 2 / 8 + decay**2 + seed / 100]]

    monkeypatch.setattr(optimizers.Study, "curve", curve)
    main(["optimizers", "muon", "soap", "--out", str(tmp_path)])
    rows = [
        line.replace("|", "").split()[:5] for line in capsys.readouterr().out.splitlines()[2:-1]
    ]
    assert rows == [
        ["adamw", "0.002", "0.1", "300", "2.010"],
        ["muon", "0.002", "0.1", "150", "1.510"],
        ["soap", "0.002", "0.1", "150", "2.510"],
        ["soap", "0.001", "0.1", "200", "2.510"],
    ]
    assert (tmp_path / "optimizers.png").exists()
