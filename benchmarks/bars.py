"""What gradtx is meant to reach in each case, worked out from a race's figures.

A bar is stated against what limits the contender in the same race: streaming the same bytes,
PyTorch, or gradtx without the feature. Ratios to Optax differ by a third between machines, so Optax
is the peer only where no such limit can be run.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from benchmarks.harness import Figures

Race = Mapping[str, Figures]


class Bar(NamedTuple):
    """`measure` of the contender `row` must be at least `limit`, or with `at_most`, at most it."""

    row: str
    label: str  # With a place for the measured value.
    measure: Callable[[Race], float]
    limit: float
    at_most: bool = False
    peer: str | None = None
    is_aim: bool = False  # An aim is reported, but is not counted among the bars.

    def holds(self, race: Race) -> bool:
        return (
            self.measure(race) <= self.limit if self.at_most else self.measure(race) >= self.limit
        )

    def describe(self, race: Race) -> str:
        bound = f"{'≤' if self.at_most else '≥'} {self.limit:g}"
        if self.is_aim:
            verdict = "reached" if self.holds(race) else "not reached"
            return f"{self.label.format(self.measure(race))} (aim {bound}: {verdict})"
        verdict = "met" if self.holds(race) else "MISSED"
        return f"{self.label.format(self.measure(race))} ({bound}: {verdict})"


def bars_for(case: str, race: Race) -> list[Bar]:
    """The case's bars, less those of or against a contender that did not run."""
    return [x for x in BARS.get(case, ()) if x.row in race and x.peer in (None, *race)]


def speedup(race: Race, row: str, peer: str, of: str = "step") -> float:
    return race[peer][f"{of}_seconds"]["median"] / race[row][f"{of}_seconds"]["median"]


def bytes_per_parameter(figures: Figures) -> float:
    """For weights, dense gradients of the same dtype, and state."""
    return (2 * figures["param_bytes"] + figures["state_bytes"]) / figures["parameters"]


def _faster(row: str, peer: str, limit: float, of: str = "step") -> Bar:
    label = f"{of} {{:.2f}}x as fast as {peer}"
    return Bar(row, label, lambda race: speedup(race, row, peer, of), limit, peer=peer)


def _within(row: str, peer: str, limit: float, of: str = "step") -> Bar:
    label = f"{of} {{:.2f}}x the time of {peer}"
    return Bar(row, label, lambda race: speedup(race, peer, row, of), limit, True, peer)


def _temporaries(row: str, unit: str, size: Callable[[Figures], float], limit: float) -> Bar:
    label = "temporaries {:.2f}" + unit
    return Bar(row, label, lambda race: race[row]["temp_bytes"] / size(race[row]), limit, True)


def _lean(row: str, limit: float) -> list[Bar]:
    return [
        Bar(row, "{:.3f} bytes a parameter", lambda x: bytes_per_parameter(x[row]), limit, True),
        _temporaries(
            row, " float32 copies of the largest leaf", lambda x: 4 * x["largest_leaf"], 2
        ),
    ]


def _aim(bar: Bar) -> Bar:
    return bar._replace(is_aim=True)


def _fused(option: str, limit: float, aim: float | None = None) -> list[Bar]:
    """Times against the same kernel in float32."""
    row, peer = f"gradtx fused, {option}", "gradtx fused, float32"
    aims = [_aim(_within(row, peer, aim))] if aim else []
    return [_within(row, peer, limit), *aims, _in_place(row)]


def _in_place(row: str) -> Bar:
    return _temporaries(row, " MB", lambda _: 1e6, 1)


def _as_native(suffix: str) -> list[Bar]:
    row, peer = f"gradtx.optax{suffix}", f"gradtx{suffix}"

    def temporaries(race: Race) -> float:
        return race[row]["temp_bytes"] / race[peer]["temp_bytes"]

    label = f"temporaries {{:.2f}}x those of {peer}"
    return [_within(row, peer, 1.05), Bar(row, label, temporaries, 1.05, True, peer)]


def _first_build(row: str, cached: str, limit: float) -> Bar:
    def added(race: Race) -> float:
        return race[row]["compile_seconds"]["median"] - race[cached]["compile_seconds"]["median"]

    return Bar(row, "building adds {:.1f} s", added, limit, True, cached)


_STREAMING = "limit: streaming 8 words"
_LEVEL = 1.05  # Two equal programs differ by this much in one race.

_FUSED = [
    _within("gradtx fused, float32", _STREAMING, 1.15),
    _aim(_within("gradtx fused, float32", _STREAMING, _LEVEL)),
    _faster("gradtx fused, float32", "PyTorch fused, float32", 1.2),
    _in_place("gradtx fused, float32"),
    *_fused("bfloat16", 1),
    *_fused("master 32", 1.1),
    # These two are limited by arithmetic, and float32 by memory.
    *_fused("bfloat16, int8 state", 1.4, aim=1),
    *_fused("master 24, int8 state", 2.1, aim=1.3),
]
_FUSED_CHAINS = [
    *(_faster(f"gradtx fused, {x}", f"gradtx, {x}", 1) for x in ("float16 gradients", "NAdam")),
    _faster("gradtx fused, SGD-momentum", "gradtx, SGD-momentum", 1),
    _within("gradtx fused, by update", "gradtx, by update", _LEVEL),  # XLA still applies it.
]
_LARGE = [
    _within("gradtx", _STREAMING, 1.45),  # XLA's loops, one for each result, move 11 words.
    _faster("gradtx", "PyTorch, fused", 1),
    _temporaries("gradtx", "% of the parameters", lambda x: x["param_bytes"] / 100, 1),
    _within("gradtx, loss scale", "gradtx", 1.1),
]
_SCALING = [_within("gradtx, 10,120 leaves", "gradtx, 1,012 leaves", 12, "compile")]

BARS = {
    "gpt30": _LARGE,
    "gpt2": _LARGE,
    "drop_in": [*_as_native(""), *_as_native(", guarded")],
    "fused_gpt30": _FUSED,
    "fused_gpt2": _FUSED,
    "fused_chains": _FUSED_CHAINS,
    "fused_chains_gpt2": _FUSED_CHAINS,
    "tracked": [
        _within("gradtx fused, tracked", "gradtx fused", 1.15),
        _in_place("gradtx fused, tracked"),
        _within("gradtx, tracked", "gradtx", 1.8),
        _aim(_within("gradtx, tracked", "gradtx", 1.15)),
    ],
    "alone": [
        *(_within(f"gradtx {x}", f"Optax {x}", _LEVEL) for x in ("AdamW", "NAdam", "SGD-momentum")),
        _within("gradtx AdamW", "Optax AdamW", 1.25, "compile"),
    ],
    "mlp": [_faster("gradtx", "Optax", 1)],
    "deep": [
        _faster("gradtx", "Optax", 1.4, "compile"),
        _faster("gradtx, loss scale", "Optax", 1, "compile"),
        _within("gradtx, packed", "limit: no state", 1.5),
        _within("gradtx, packed", "limit: no state", 3, "compile"),
        _within("gradtx fused", "limit: no state", 2, "compile"),
        _aim(_within("gradtx fused", "limit: no state", 1, "compile")),
        _first_build("gradtx fused, first build", "gradtx fused", 10),
    ],
    "scaling": _SCALING,
    "scaling_packed": _SCALING,
    "eager": [_faster("gradtx, mlp", "Optax, mlp", 1), _faster("gradtx, deep", "Optax, deep", 4)],
    "precision": [
        _within("gradtx, bfloat16", "gradtx, float32", 1.15),
        _faster("gradtx, master 32", "Optax, float32", 1),
    ],
    "bfloat16": [
        _within("gradtx, step", "Optax", 1.5, "compile"),
        _within("gradtx, update", "Optax", 1.5, "compile"),
        _within("gradtx.optax", "Optax", 2, "compile"),
    ],
    "accumulate": [
        _faster("gradtx, update", "Optax, MultiSteps", 1),
        _faster("gradtx, step", "Optax, MultiSteps", 2.5),
    ],
    "micro_batch": [
        _within(f"gradtx fused, {x} into int8", f"gradtx fused, {x} into float32", 1)
        for x in ("float32", "bfloat16")
    ],
    "precision_gpt2": [
        *_lean("gradtx, master 24, int8 state", 7.15),
        *_lean("gradtx, bfloat16, int8 state", 6.15),
    ],
    "table": [
        _faster("gradtx NAdam", "Optax NAdam", 40),
        _temporaries("gradtx NAdam, guard, clip", " MB", lambda _: 1e6, 16),
        _faster("gradtx Adam", "PyTorch SparseAdam", 1),
    ],
    "table_tall": [_within("gradtx, 10M rows", "gradtx, 1M rows", 1.5)],
}
