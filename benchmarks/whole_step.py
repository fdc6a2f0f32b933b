"""The memory and the time of a whole train step: the forward pass, the backward pass and AdamW.

`cpu`, `tpu` and `h100` compile the step of a 319M-parameter transformer, with the parameters and
the state donated, and give its arguments and temporaries in bytes a parameter. Nothing runs, so
these repeat exactly. `tpu` and `h100` need the compilers that `benchmarks.accelerators` needs.
`time` runs a smaller model on the CPU.
"""

# This import goes before JAX's: it selects the CPU, and keeps libtpu off the network.
from benchmarks import accelerators  # isort: skip

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental.topologies import get_topology_desc
from jax.sharding import SingleDeviceSharding

import gradtx
from benchmarks import harness, results, workloads
from benchmarks.accelerators import Table
from benchmarks.recipes import DECAY, PRECISION_OPTIONS, RATE, clipped_adamw
from benchmarks.workloads import PyTree

# Takes the parameters, the state and tokens. Returns the loss, the parameters and the state.
TrainStep = Callable[[PyTree, PyTree, jax.Array], tuple[jax.Array, PyTree, PyTree]]

HEAD_WIDTH = 64


class Model(NamedTuple):
    """A transformer with scanned layers and a tied token table. A step takes one sequence."""

    layers: int
    width: int
    vocabulary: int
    context: int

    def shapes(self, dtype: Any = jnp.float32) -> PyTree:
        return workloads.with_dtype(workloads.scanned(workloads.gpt(*self)), dtype)

    def tokens(self, seed: int = 0) -> np.ndarray:
        rng = np.random.default_rng(seed)
        return rng.integers(self.vocabulary, size=self.context + 1, dtype=np.int32)

    def __str__(self) -> str:
        millions = workloads.size(self.shapes()) / 1e6
        return f"{millions:.3g}M parameters, {self.layers} layers, {self.context} tokens"


LARGE = Model(layers=24, width=1024, vocabulary=16384, context=256)
TIMED = Model(layers=12, width=384, vocabulary=4096, context=256)
TINY = Model(layers=8, width=64, vocabulary=64, context=8)


def _norm(params: PyTree, x: jax.Array) -> jax.Array:
    # The scale counts from one, so that small random parameters give activations of a usual size.
    return jax.nn.standardize(x) * (1 + params["scale"]) + params["bias"]


def _dense(params: PyTree, x: jax.Array) -> jax.Array:
    return x @ params["kernel"] + params["bias"]


def _layer(x: jax.Array, params: PyTree) -> tuple[jax.Array, None]:
    qkv = _dense(params["qkv"], _norm(params["norm1"], x)).reshape(len(x), -1, HEAD_WIDTH)
    attended = jax.nn.dot_product_attention(*jnp.split(qkv, 3, axis=1), is_causal=True)
    x += _dense(params["out"], attended.reshape(x.shape))
    hidden = jax.nn.gelu(_dense(params["fc"], _norm(params["norm2"], x)))
    return x + _dense(params["proj"], hidden), None


def loss(params: PyTree, tokens: jax.Array) -> jax.Array:
    """The cross-entropy of each next token. Layers compute in the parameters' dtype."""
    x = params["tokens"][tokens[:-1]] + params["positions"]
    x, _ = jax.lax.scan(jax.checkpoint(_layer, prevent_cse=False), x, params["blocks"])
    x = _norm(params["norm"], x)
    logits = jnp.einsum("td,vd->tv", x, params["tokens"], preferred_element_type=jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()


def plain(tx: Any) -> TrainStep:
    """Every gradient first, and then the optimizer's step."""
    if isinstance(tx, gradtx.Transform):
        apply = harness.through_step(tx)
    else:
        apply = harness.through_update(tx, optax.apply_updates)

    def step(params: PyTree, state: PyTree, tokens: jax.Array) -> Any:
        value, grads = jax.value_and_grad(loss)(params, tokens)
        return value, *apply(params, state, grads)

    return step


def in_backward_pass(tx: Any) -> TrainStep:
    return gradtx.value_and_step(loss, tx)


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
    dtype, stages = PRECISION_OPTIONS["stochastic, int8 state"]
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
        memory: Any = jitted.lower(*arguments).compile(options).memory_analysis()
        # An output that cannot reuse a donated argument needs memory too.
        fresh = memory.output_size_in_bytes - memory.alias_size_in_bytes
        total = memory.argument_size_in_bytes + fresh + memory.temp_size_in_bytes
        return total / workloads.size(params)

    table = {}
    for name, row in rows.items():
        figures = table[name] = {}
        if row.optax_tx is not None:
            figures["Optax"] = bytes_a_parameter(plain, row.optax_tx, row.dtype)
        figures["Plain step"] = bytes_a_parameter(plain, row.tx, row.dtype)
        figures["value_and_step"] = bytes_a_parameter(in_backward_pass, row.tx, row.dtype)
        if row.bar is not None:
            accelerators._at_most(figures, {"value_and_step": row.bar})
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
    for name, tx in {"AdamW": adamw(gradtx), "clip + AdamW": clipped_adamw(gradtx)}.items():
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
    accelerators._at_most(table["AdamW, value_and_step"], {"Ratio": 1.05})
    return table


SECTIONS = {section.__name__: section for section in (cpu, tpu, h100, time)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.whole_step", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--report", action="store_true", help="only print what the JSON holds")
    parser.add_argument("--tiny", action="store_true", help="try the sections out on a toy model")
    parser.add_argument("--out", type=Path, default=results.OUT)
    args = parser.parse_args()
    if unknown := [name for name in args.sections if name not in SECTIONS]:
        parser.error(f"no section {', '.join(unknown)}. The sections are {', '.join(SECTIONS)}.")

    path = args.out / ("whole_step_tiny.json" if args.tiny else "whole_step.json")
    for name in args.sections or SECTIONS:
        if not args.report:
            model = TIMED if name == "time" else LARGE
            if args.tiny:
                model = TINY
            setting = results.machine() if name == "time" else f"JAX {jax.__version__}"
            title = f"{SECTIONS[name].__doc__} ({model}; {setting})"
            results.merge(path, name, {"title": title, "table": SECTIONS[name](model)})
        if section := results.load(path).get(name):
            print(accelerators._text(section), flush=True)
        else:
            print(f"{path} has nothing for {name} yet.\n")


if __name__ == "__main__":
    main()
