"""The suite's results as text and as a chart."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.bars import Race, bars_for, bytes_per_parameter, speedup
from benchmarks.harness import Figures
from benchmarks.results import markdown

Results = Mapping[str, Mapping[str, Any]]  # By case: its `title`, `machine`, `race`, `skipped`.

COLUMNS = (
    *("Case", "Contender", "Step, ms (quartiles)", "Speed against peer", "Compile, s"),
    *("Temporaries, MB", "State, MB", "Bytes a parameter", "Bars"),
)
COLOURS = {"gradtx": "#0072b2", "Optax": "#e69f00", "PyTorch": "#cc79a7", "limit": "#999999"}
COLOURS |= {"flashoptim": "#009e73", "rollfast": "#d55e00"}


def text(results: Results) -> str:
    """One Markdown table, and under it the key to its cases and the machine."""
    rows = [
        [case if i == 0 else "", *_cells(case, result["race"], name)]
        for case, result in results.items()
        for i, name in enumerate(result["race"])
    ]
    key = [f"- `{case}`: {result['title']}." for case, result in results.items()]
    key += [
        f"- Skipped in `{case}`: {name}, because {reason}."
        for case, result in results.items()
        for name, reason in result.get("skipped", {}).items()
    ]
    machines = dict.fromkeys(result["machine"] for result in results.values())
    held = [
        bar.holds(result["race"])
        for case, result in results.items()
        for bar in bars_for(case, result["race"])
        if not bar.is_aim
    ]
    notes = (
        "Times are medians of interleaved rounds. Compile includes tracing. Bytes a parameter "
        "counts weights, dense gradients and state.\n"
        f"Measured on {' and on '.join(machines)}.\nBars met: {sum(held)} of {len(held)}."
    )
    return "\n\n".join([markdown(COLUMNS, rows), "\n".join(key), notes])


def _cells(case: str, race: Race, name: str) -> list[str]:
    row = race[name]
    step, compiling, peer = row["step_seconds"], row["compile_seconds"], row["peer"]
    median, low, high = (_number(step and step[x], 1e3) for x in ("median", "low", "high"))
    is_about_memory = case.startswith(("precision", "fused_gpt"))
    return [
        name,
        f"{median} ({low}–{high})" if step else "",
        f"{speedup(race, name, peer):.2f}x {peer}" if step and peer else "",
        _number(compiling and compiling["median"]),
        _number(row["temp_bytes"], 1e-6),
        _number(row["state_bytes"], 1e-6),
        f"{bytes_per_parameter(row):.2f}" if is_about_memory else "",
        "; ".join(bar.describe(race) for bar in bars_for(case, race) if bar.row == name),
    ]


def _number(value: float | None, unit: float = 1) -> str:
    """Three significant digits, and no exponent."""
    if value is None:
        return ""
    value *= unit
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 3):.3g}"


def chart(results: Results, path: Path) -> None:
    """A panel for each case: step times with their quartiles, or compile times if it has none."""
    cases = list(results.items())
    columns = [cases[: (len(cases) + 1) // 2], cases[(len(cases) + 1) // 2 :]][: len(cases)]
    heights = [[len(result["race"]) + 1 for _, result in column] for column in columns]
    height = max(0.22 * sum(x) + 0.5 * len(x) for x in heights)
    figure = Figure((7.5 * len(columns), height), layout="constrained")
    parts = figure.subfigures(1, len(columns), squeeze=False)[0]
    for part, column, ratios in zip(parts, columns, heights, strict=True):
        panels = part.subplots(len(column), squeeze=False, height_ratios=ratios)[:, 0]
        for axes, (case, result) in zip(panels, column, strict=True):
            _panel(axes, f"{case}: {result['title']}".replace("`", ""), result["race"])
    figure.savefig(path, dpi=110)


def _panel(axes: Any, title: str, race: Race) -> None:
    ran = any(row["step_seconds"] for row in race.values())
    key, unit, suffix = (
        ("step_seconds", 1e3, "ms") if ran else ("compile_seconds", 1, "s to compile")
    )
    race = {name: row for name, row in race.items() if row[key]}
    times: list[Figures] = [row[key] for row in race.values()]
    bars = axes.barh(
        list(race),
        [unit * x["median"] for x in times],
        xerr=[[unit * abs(x[end] - x["median"]) for x in times] for end in ("low", "high")],
        color=[next(c for word, c in COLOURS.items() if name.startswith(word)) for name in race],
    )
    labels = [f"{_number(x['median'], unit)} {suffix}" for x in times]
    axes.bar_label(bars, labels, padding=4, fontsize=8)
    axes.set_title(title, loc="left", fontsize=9)
    axes.set(xticks=[], xmargin=0.25)
    axes.invert_yaxis()
    axes.tick_params(labelsize=8, length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
