"""What swapping Optax for `gradtx.optax` costs, in the shapes that programs commonly have.

Each case is one program, which runs on either library. It fails if a step is more than a tenth
slower than Optax's, or if compiling takes more than 1.5 times as long, or twice with bfloat16.
"""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from benchmarks import harness, results, workloads
from benchmarks.harness import ROUNDED, Contender, Figures, through_update
from benchmarks.recipes import DECAY, RATE, clipped_adamw
from benchmarks.sections import as_text, at_most
from benchmarks.workloads import PyTree
from gradtx import optax as gradtx_optax

STEP_BAR, COMPILE_BAR, NARROW_COMPILE_BAR = 1.1, 1.5, 2.0
WINDOW, MEMBERS = 4, 32
SMALL_MLP = workloads.mlp(16, 64, 64, 4)


def matrices(params: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.ndim > 1, params)


def grouped(library: Any) -> Any:
    def labels(params: PyTree) -> PyTree:
        return jax.tree.map(lambda x: "matrix" if x.ndim > 1 else "vector", params)

    groups = {"matrix": library.adamw(RATE), "vector": library.sgd(1.0, momentum=0.9)}
    return library.partition(groups, labels)


def injected_with_foreign(library: Any) -> Any:
    def build(learning_rate: float) -> Any:
        halve = library.stateless_with_tree_map(lambda g, _: g / 2)
        return library.chain(halve, library.adam(learning_rate))

    return library.inject_hyperparams(build)(RATE)


class Case(NamedTuple):
    build: Callable[[Any], Any]
    """Takes the library."""
    dtype: Any = jnp.float32
    tolerance: float = 1e-3
    window: int = 1
    is_rebuilt: bool = False
    """Whether each step builds the optimizer anew."""


CASES = {
    "adam": Case(lambda o: o.adam(RATE)),
    "sgd": Case(lambda o: o.sgd(1.0)),
    "momentum": Case(lambda o: o.sgd(1.0, momentum=0.9)),
    "clip_adamw": Case(clipped_adamw),
    "schedule": Case(lambda o: clipped_adamw(o, o.cosine_decay_schedule(RATE, 10**6))),
    "bfloat16": Case(clipped_adamw, jnp.bfloat16, ROUNDED),
    "mu_dtype": Case(lambda o: clipped_adamw(o, mu_dtype=jnp.bfloat16), tolerance=ROUNDED),
    "injection": Case(lambda o: o.inject_hyperparams(o.adamw)(RATE, weight_decay=DECAY)),
    "injection_foreign": Case(injected_with_foreign),
    "decay_mask": Case(lambda o: clipped_adamw(o, mask=matrices)),
    "masked": Case(lambda o: o.chain(o.masked(o.scale_by_adam(), matrices), o.scale(-RATE))),
    "partition": Case(grouped),
    "MultiSteps": Case(lambda o: o.MultiSteps(clipped_adamw(o), WINDOW), window=WINDOW),
    "muon": Case(lambda o: o.contrib.muon(0.02), tolerance=1e-2),
    "rebuilt": Case(lambda o: o.adam(RATE), is_rebuilt=True),
}
PARTS = dict.fromkeys(CASES, "")


def contender(case: Case, library: Any, way: str, shapes: PyTree) -> Contender:
    shapes, tx = workloads.with_dtype(shapes, case.dtype), case.build(library)
    options: dict[str, Any] = {"window": case.window, "tolerance": case.tolerance}
    options["peer"] = None if library is optax else "Optax"

    def step(*arguments: PyTree) -> tuple[PyTree, PyTree]:
        own = case.build(library) if case.is_rebuilt else tx
        return through_update(own, library.apply_updates)(*arguments)

    if way == "vmapped":
        shapes = jax.tree.map(lambda x: x.update(shape=(MEMBERS, *x.shape)), shapes)
    params, grads = workloads.random_like(shapes), workloads.gradients(shapes)
    if way == "vmapped":
        return harness.Jitted(jax.vmap(step), params, jax.vmap(tx.init)(params), grads, **options)
    kind = Contender if way == "eager" else harness.Jitted
    return kind(step, params, tx.init(params), grads, **options)


def ratios(case: Case, way: str, shapes: PyTree, rounds: int, compiles: int) -> Figures:
    make = functools.partial(contender, case, way=way, shapes=shapes)
    contenders = {"Optax": make(optax), "gradtx": make(gradtx_optax)}
    theirs, ours = harness.race(contenders, rounds, compiles, 0.05).values()

    def ratio(figure: str) -> float:
        return ours[figure]["median"] / theirs[figure]["median"]

    row = {"Optax, ms": 1e3 * theirs["step_seconds"]["median"], "Step": ratio("step_seconds")}
    bars = {"Step": STEP_BAR}
    if way != "eager":
        row["Compile"] = ratio("compile_seconds")
        bars["Compile"] = NARROW_COMPILE_BAR if case.dtype == jnp.bfloat16 else COMPILE_BAR
    at_most(row, bars)
    return row


def run(
    parts: list[str],
    rounds: int = 11,
    compiles: int = 3,
    tiny: bool = False,
    out: Path = results.OUT,
) -> None:
    trees = workloads.TINY_TREES if tiny else workloads.TREES
    ways = {"jitted": trees["small"], "vmapped": SMALL_MLP, "eager": trees["mlp"]}
    table = {
        f"{name}, {way}": ratios(CASES[name], way, shapes, rounds, compiles)
        for name in parts or CASES
        for way, shapes in ways.items()
        if way == "eager" or not CASES[name].is_rebuilt
    }
    section = {"title": f"Times of gradtx.optax over Optax's ({results.machine()})", "table": table}
    results.merge(out / "swap.json", ", ".join(parts) or "all", section)
    print(as_text(section))
    if missed := [name for name, row in table.items() if "MISSED" in row["Bars"]]:
        sys.exit(f"The swap costs too much for: {'; '.join(missed)}.")
