import json
import os
import shutil
from unittest import mock

import jax
import jax.numpy as jnp
import optax
import pytest

import gradtx
from benchmarks import bars, cases, harness, hlo, kernels, report, workloads
from benchmarks.__main__ import BENCHMARKS, main
from benchmarks.field import FUSED

pytestmark = pytest.mark.usefixtures("warm_caches")

SHAPES = workloads.mlp(4, 3)


def contender(library, tx, **options):
    step = harness.through_update(tx, library.apply_updates)
    params, grads = workloads.random_like(SHAPES), workloads.gradients(SHAPES)
    return harness.optimizer(step, tx, params, grads, **options)


def clipped(library, **options):
    return library.chain(library.clip_by_global_norm(1.0), library.adamw(1e-3, **options))


@pytest.mark.parametrize(
    ("name", "leaves", "millions"),
    [("gpt2", 148, 124.4), ("gpt30", 76, 29.7), ("deep", 1012, 1.1), ("mlp", 6, 0.3)],
)
def test_workloads_have_their_stated_sizes(name, leaves, millions):
    tree = workloads.TREES[name]
    assert len(jax.tree.leaves(tree)) == leaves
    assert round(workloads.size(tree) / 1e6, 1) == millions


def test_race_reports_every_figure():
    tx = clipped(gradtx)
    contenders = {
        "optax": contender(optax, clipped(optax)),
        "gradtx": contender(gradtx, tx, peer="optax"),
        "shapes": harness.optimizer(harness.through_step(tx), tx, SHAPES, [SHAPES]),
    }
    figures = harness.race(contenders, rounds=3, sample_seconds=1e-4)
    step = figures["gradtx"]["step_seconds"]
    assert len(step["samples"]) == 3
    assert 0 < step["low"] <= step["median"] <= step["high"]
    assert figures["optax"]["state_bytes"] == 2 * 15 * 4 + 4
    assert figures["shapes"]["step_seconds"] is None
    assert figures["shapes"]["compile_seconds"]["median"] > 0


@pytest.mark.parametrize(
    "wrong",
    [gradtx.adamw(1e-3), clipped(gradtx, weight_decay=0.1), optax.scale(jnp.nan)],
    ids=["no clip", "other decay", "nan"],
)
def test_race_rejects_a_contender_that_computes_something_else(wrong):
    contenders = {"a": contender(optax, clipped(optax)), "b": contender(gradtx, wrong, peer="a")}
    with pytest.raises(harness.Disagreement, match="'b' cannot stand beside 'a': they differ"):
        harness.race(contenders)


def test_race_rejects_contenders_that_agree_by_doing_nothing():
    idle = optax.set_to_zero()
    with pytest.raises(harness.Disagreement, match="changed nothing"):
        harness.race({"a": contender(optax, idle), "b": contender(optax, idle, peer="a")})


def test_rounds_interleave_and_rotate():
    order = []
    harness.interleave({name: lambda name=name: order.append(name) for name in "abc"}, 3)
    assert "".join(order) == "abcbcacab"


def test_only_whole_windows_are_timed():
    counter = harness.Contender(
        lambda p, s, x: (p, s + x), jnp.zeros(1), jnp.int32(0), [1], window=8
    )
    harness.race({"counter": counter}, rounds=3, sample_seconds=1e-4)
    assert counter.state > 0
    assert counter.state % 8 == 0


@pytest.mark.parametrize(("seconds", "holds"), [(0.39, True), (0.41, False)])
def test_bars_compare_medians(seconds, holds):
    times = {"Optax, MultiSteps": 1.0, "gradtx, step": seconds}
    race = {name: {"step_seconds": harness.spread([x, x, 9.0])} for name, x in times.items()}
    (bar,) = bars.bars_for("accumulate", race)
    assert bar.holds(race) == holds
    assert ("MISSED" not in bar.describe(race)) == holds


@pytest.fixture
def one_leaf(monkeypatch):
    """Makes `--tiny` quicker still."""
    tree = {"w": jax.ShapeDtypeStruct((64, 64), jnp.float32)}
    monkeypatch.setattr(workloads, "TINY_TREES", dict.fromkeys(workloads.TREES, tree))
    return workloads.TINY_TREES


@pytest.mark.parametrize("case", ["drop_in", "fused_gpt30", "fused_chains", "micro_batch", "deep"])
def test_fused_bars_name_contenders_of_their_case(case, one_leaf, monkeypatch):
    monkeypatch.setenv("CC", "/nonexistent")
    monkeypatch.setattr(cases, "_pytorch", lambda: None)
    named = {name for bar in bars.BARS[case] for name in (bar.row, bar.peer)}
    assert named - set(cases.CASES[case](one_leaf)) <= {None, "PyTorch fused, float32"}


@pytest.mark.sweep
def test_fused_rows_are_skipped_with_a_note_without_a_compiler(
    one_leaf, monkeypatch, tmp_path, capsys
):
    monkeypatch.setenv("CC", "/nonexistent")
    main(["suite", "fused_chains", "--tiny", "--rounds=1", f"--out={tmp_path}"])
    printed = capsys.readouterr().out
    assert "| gradtx, NAdam " in printed
    assert "| gradtx fused" not in printed
    assert "gradtx fused, NAdam, because there is no working C compiler." in printed


@pytest.mark.sweep
def test_a_first_build_runs_the_compiler_for_a_kernel_that_is_cached(monkeypatch, tmp_path):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    compiler, log = tmp_path / "logging-cc", tmp_path / "log"
    compiler.write_text(f'#!/bin/sh\necho "$@" >> "{log}"\nexec cc "$@"\n')
    compiler.chmod(0o700)
    monkeypatch.setenv("CC", str(compiler))
    tx = gradtx.chain(FUSED, gradtx.sgd(1.0))
    cached = harness.optimizer(harness.through_step(tx), tx, SHAPES, [SHAPES])

    def builds(action):
        log.write_text("")
        action()
        return log.read_text().count("kernel.c")

    assert builds(cached.build_kernels) > 0
    assert builds(cached.compile) == 0
    assert builds(kernels.FirstBuild(tx, SHAPES).compile) > 0


def test_aims_are_reported_but_not_counted_as_bars(tmp_path):
    seconds = {"limit: no state": 2.0, "gradtx fused": 3.0, "gradtx fused, first build": 14.0}
    row = {"peer": None, "temp_bytes": None, "state_bytes": 0}
    race = {
        name: row | {"step_seconds": None, "compile_seconds": harness.spread([x])}
        for name, x in seconds.items()
    }
    race["limit: no state"]["step_seconds"] = harness.spread([1.0])
    results = {"deep": {"title": "Deep", "machine": "a machine", "race": race}}
    text = report.text(results)
    assert "1.50x the time of limit: no state (aim ≤ 1: not reached)" in text
    assert "building adds 11.0 s (≤ 10: MISSED)" in text
    assert "Bars met: 1 of 2." in text
    report.chart(results, tmp_path / "chart.png")  # Some rows have no step time.


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a benchmark.\nbenchmarks:\n  suite"),
        (["mlp"], "invalid choice: 'mlp'"),
        (["suite", "mpl"], "there is no part 'mpl'"),
        (["muon", "--rounds=0"], "must be at least 1, but is 0"),
        (["muon", "--seeds=2"], "unrecognized arguments: --seeds"),
    ],
)
def test_the_command_line_names_a_mistake(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", BENCHMARKS)
def test_every_benchmark_has_its_help(name, capsys):
    with mock.patch.dict(os.environ), pytest.raises(SystemExit) as stopped:  # Some set variables.
        main([name, "--help"])
    assert stopped.value.code == 0
    assert f"usage: python -m benchmarks {name}" in capsys.readouterr().out


@pytest.mark.sweep
def test_separate_runs_merge_into_one_report(tmp_path, capsys):
    for case in ("mlp", "table_tall"):
        main(["suite", case, "--tiny", "--rounds=1", f"--out={tmp_path}"])
    assert list(json.loads((tmp_path / "tiny.json").read_text())) == ["mlp", "table_tall"]
    capsys.readouterr()
    main(["suite", "--report", "--tiny", f"--out={tmp_path}"])
    printed = capsys.readouterr().out
    assert "| mlp " in printed
    assert "| table_tall " in printed
    assert (tmp_path / "tiny.png").read_bytes().startswith(b"\x89PNG")


def test_bytes_moved_counts_what_each_kernel_reads_and_writes():
    def text(f, *shapes):
        return jax.jit(f).lower(*(jax.ShapeDtypeStruct(*x) for x in shapes)).compile().as_text()

    mask, values = ((8, 100), bool), ((8, 100), jnp.float32)
    assert hlo.bytes_moved(text(lambda m, x: jnp.where(m, x, -x), mask, values)) == 800 * 9


@pytest.mark.sweep
def test_peak_trains_each_row_in_a_process_of_its_own(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    main(["peak", "plain/optax", "int4/running_norm", "--tiny", "--rounds=1", f"--out={tmp_path}"])
    (section,) = json.loads((tmp_path / "peak.json").read_text()).values()
    theirs, ours = (row["By the compiler"] for row in section["table"].values())
    assert ours < theirs
