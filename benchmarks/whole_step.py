"""The memory and the time of a whole train step: the forward pass, the backward pass and AdamW.

`cpu`, `tpu` and `h100` compile the step of a 319M-parameter transformer, with the parameters and
the state donated, and give its arguments and temporaries in bytes a parameter. Nothing runs, so
these repeat exactly. `tpu` and `h100` need the compilers of the benchmark `accelerators`.
`time` runs a smaller model on the CPU.
"""

# This import goes before JAX's: it selects the CPU, and keeps libtpu off the network.
from benchmarks import accelerators  # isort: skip

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.experimental.topologies import get_topology_desc
from jax.sharding import SingleDeviceSharding

import gradtx
from benchmarks import harness, results, workloads
from benchmarks.recipes import DECAY, LAYERS, PRECISION_OPTIONS, RATE, clipped_adamw
from benchmarks.sections import Table, at_most, print_sections
from benchmarks.transformer import Model, TrainStep, compiled_bytes, in_backward_pass, plain

LARGE = Model(layers=24, width=1024, vocabulary=16384, context=256)
TIMED = Model(layers=12, width=384, vocabulary=4096, context=256)
TINY = Model(layers=8, width=64, vocabulary=64, context=8)


def adamw(library: Any) -> Any:
    return library.adamw(RATE, weight_decay=DECAY)


class Row(NamedTuple):
    """An optimizer, Optax's equal if it has one, and the most bytes `value_and_step` may take."""

    tx: Any
    optax_tx: Any = None
    bar: float | None = None
    dtype: Any = jnp.float32


def _float32_rows(bar: float) -> dict[str, Row]:
    return {
        "AdamW, float32": Row(adamw(gradtx), adamw(optax), bar),
        "clip + AdamW, float32": Row(clipped_adamw(gradtx), clipped_adamw(optax), bar),
    }


def _lean_rows(bar: float | None, fused: bool) -> dict[str, Row]:
    dtype, stages = PRECISION_OPTIONS["bfloat16, int8 state"]
    name = "AdamW, bfloat16, stochastic rounding, int8"
    if fused:
        name, stages = f"{name}, fused", (gradtx.fused(), *stages)
    return {name: Row(gradtx.chain(*stages, adamw(gradtx)), bar=bar, dtype=dtype)}


def _memory(rows: Mapping[str, Row], model: Model, device: Any, **options: str) -> Table:
    sharding = SingleDeviceSharding(device)

    def bytes_a_parameter(build: Callable[[Any], TrainStep], tx: Any, dtype: Any) -> float:
        params = model.shapes(dtype)
        arguments = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            (params, jax.eval_shape(tx.init, params), model.tokens()),
        )
        jitted = jax.jit(build(tx), donate_argnums=(0, 1), out_shardings=sharding)
        return compiled_bytes(jitted.lower(*arguments).compile(options)) / workloads.size(params)

    table = {}
    for name, row in rows.items():
        figures = table[name] = {}
        if row.optax_tx is not None:
            figures["Optax"] = bytes_a_parameter(plain, row.optax_tx, row.dtype)
        figures["Plain step"] = bytes_a_parameter(plain, row.tx, row.dtype)
        figures["value_and_step"] = bytes_a_parameter(in_backward_pass, row.tx, row.dtype)
        if row.bar is not None:
            at_most(figures, {"value_and_step": row.bar})
    return table


def cpu(model: Model) -> Table:
    """CPU compiler: bytes a parameter of the whole step"""
    accumulating = gradtx.chain(gradtx.accumulate(4), adamw(gradtx))
    rows = _float32_rows(13.3) | _lean_rows(None, fused=True)
    rows["accumulate + AdamW, float32"] = Row(accumulating, optax.MultiSteps(adamw(optax), 4), 17.5)
    return _memory(rows, model, jax.devices("cpu")[0])


def tpu(model: Model) -> Table:
    """TPU v5e compiler: bytes a parameter of the whole step"""
    rows = _float32_rows(14.2) | _lean_rows(5.2, fused=True)
    return _memory(rows, model, get_topology_desc("v5e:2x2", "tpu").devices[0])


def h100(model: Model) -> Table:
    """H100 compiler: bytes a parameter of the whole step"""
    topology = get_topology_desc("h100", "cuda", target_config=accelerators.H100, topology="1x1x1")
    rows = _float32_rows(13.3) | _lean_rows(4.6, fused=False)
    return _memory(rows, model, topology.devices[0], xla_gpu_autotune_level="0")


def time(model: Model) -> Table:
    """Time of the whole step on the CPU, in float32"""
    params, batches = workloads.random_like(model.shapes()), [model.tokens(0), model.tokens(1)]

    def contender(build: Callable[[Any], TrainStep], tx: Any, peer: str | None = None) -> Any:
        step = build(tx)
        # The keys' bias has a gradient of zero but for rounding, which Adam magnifies.
        options = {"peer": peer, "tolerance": 1e-2}
        return harness.optimizer(lambda *args: step(*args)[1:], tx, params, batches, **options)

    contenders = {}
    recipes = {
        "AdamW": adamw(gradtx),
        "clip + AdamW": clipped_adamw(gradtx),
        "running norm + AdamW": gradtx.chain(LAYERS, gradtx.clip_by_running_norm(), adamw(gradtx)),
    }
    for name, tx in recipes.items():
        peer = f"{name}, plain step"
        contenders[peer] = contender(plain, tx)
        contenders[f"{name}, value_and_step"] = contender(in_backward_pass, tx, peer)
    race, table = harness.race(contenders, rounds=2 if model == TINY else 11), {}

    for name, figures in race.items():
        seconds = figures["step_seconds"]
        table[name] = {
            "Step, ms": 1e3 * seconds["median"],
            "Quartiles": f"{1e3 * seconds['low']:.1f} to {1e3 * seconds['high']:.1f}",
            "Compile, s": figures["compile_seconds"]["median"],
        }
        if figures["peer"]:
            table[name]["Ratio"] = (
                seconds["median"] / race[figures["peer"]]["step_seconds"]["median"]
            )
    clipped, unclipped = (
        table["running norm + AdamW, value_and_step"],
        table["AdamW, value_and_step"],
    )
    clipped["Of the unclipped step"] = clipped["Step, ms"] / unclipped["Step, ms"]
    at_most(clipped, {"Of the unclipped step": 1.1})
    at_most(table["AdamW, value_and_step"], {"Ratio": 1.05})
    return table


SECTIONS = {section.__name__: section for section in (cpu, tpu, h100, time)}
PARTS = {name: section.__doc__ for name, section in SECTIONS.items()}


def run(
    parts: list[str], report: bool = False, tiny: bool = False, out: Path = results.OUT
) -> None:
    def measure(name: str) -> tuple[str, Table]:
        model = TIMED if name == "time" else LARGE
        if tiny:
            model = TINY
        setting = results.machine() if name == "time" else f"JAX {jax.__version__}"
        return f"{PARTS[name]} ({model}; {setting})", SECTIONS[name](model)

    print_sections(out / f"whole_step{'_tiny' * tiny}.json", parts or PARTS, measure, report)
