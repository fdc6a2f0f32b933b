"""Times whole train steps beside Optax: the forward pass, the backward pass and the optimizer.

Every step is jitted, in float32, with the parameters and the state donated, on JAX's default
device. A case's contenders must agree on their first two steps, and are then timed in turn.
"""

import gc
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from benchmarks import harness, kernels, results, transformer, workloads
from benchmarks.harness import Figures, Jitted, Step
from benchmarks.recipes import RATE, clipped_adamw
from benchmarks.workloads import PyTree
from gradtx import optax as gradtx_optax

OPTAX, DROP_IN = "Optax", "`from gradtx import optax`"
LEVEL = 0.05  # A speed within this much of Optax's is reported as level.
BATCHES = 32


class Sizes(NamedTuple):
    model: transformer.Model
    table: tuple[int, int]
    examples: int
    sample_seconds: float


FULL = Sizes(transformer.Model(6, 512, 20_000, 128), (1_000_000, 64), 1024, sample_seconds=0.5)
TINY = Sizes(transformer.Model(1, 64, 64, 8), (1000, 4), 8, sample_seconds=1e-3)
FEATURES = 26  # Ids in one example, as in Criteo's click logs.

Case = tuple[str, dict[str, Jitted]]  # A title, and the contenders by name. Optax's comes first.


def _contender(
    gradient: Callable[[PyTree, Any], PyTree], apply: Step, *args: Any, **options: Any
) -> Jitted:
    def step(params: PyTree, state: PyTree, batch: Any) -> tuple[PyTree, PyTree]:
        return apply(params, state, gradient(params, batch))

    # Some gradients are zero but for rounding, which Adam magnifies: the keys' bias, for one.
    return harness.optimizer(step, *args, tolerance=1e-2, **options)


def _by_either_import(
    build: Callable[[Any], Any], loss: Any, params: PyTree, batches: Sequence[Any], window: int = 1
) -> dict[str, Jitted]:
    """One program written for Optax, with `update` and `apply_updates`, under each import."""
    contenders = {}
    for name, library, peer in (OPTAX, optax, None), (DROP_IN, gradtx_optax, OPTAX):
        tx = build(library)
        apply = harness.through_update(tx, library.apply_updates)
        contenders[name] = _contender(
            jax.grad(loss), apply, tx, params, batches, peer=peer, window=window
        )
    return contenders


def _language_model(model: transformer.Model, sequences: int, micro_batches: int = 1) -> Case:
    params = workloads.random_like(model.shapes(scanned=False))
    batches = [jnp.asarray(model.tokens(seed, (sequences,))) for seed in range(BATCHES)]

    def loss(params: PyTree, tokens: jax.Array) -> jax.Array:
        return jax.vmap(transformer.loss, (None, 0))(params, tokens).mean()

    def build(library: Any) -> Any:
        tx = clipped_adamw(library)
        return library.MultiSteps(tx, micro_batches) if micro_batches > 1 else tx

    contenders = _by_either_import(build, loss, params, batches, micro_batches)
    if kernels.can_build():
        accumulation = [gradtx.accumulate(micro_batches)] if micro_batches > 1 else []
        tx = gradtx.chain(gradtx.fused(strict=True), *accumulation, clipped_adamw(gradtx))
        apply, options = harness.through_step(tx), {"peer": OPTAX, "window": micro_batches}
        fused = _contender(jax.grad(loss), apply, tx, params, batches, **options)
        contenders["gradtx, `fused`, by `step`"] = fused
    else:
        print(f"Skipped `fused`, because {kernels.NO_COMPILER}.", file=sys.stderr)

    tokens = f"{sequences * model.context:,} tokens"
    if micro_batches > 1:
        tokens = f"{micro_batches} micro-batches of {tokens}"
    return f"{workloads.size(params) / 1e6:.2g}M transformer, {tokens}", contenders


def small_batch(sizes: Sizes) -> Case:
    """a transformer with clip + AdamW, on one sequence a step"""
    return _language_model(sizes.model, sequences=1)


def large_batch(sizes: Sizes) -> Case:
    """the same on 8 sequences a step"""
    return _language_model(sizes.model, sequences=8)


def accumulation(sizes: Sizes) -> Case:
    """the same 8 sequences one at a time, against optax.MultiSteps; a step is all 8 calls"""
    return _language_model(sizes.model, sequences=1, micro_batches=8)


def embedding(sizes: Sizes) -> Case:
    """a click model, an MLP over a large table, with Adam: row-sparse (lazy) against dense"""
    height, width = sizes.table
    table = jax.ShapeDtypeStruct(sizes.table, jnp.float32)
    mlp = workloads.mlp(FEATURES * width, 8 * width, 4 * width, 1)
    params = workloads.random_like({"table": table, "mlp": mlp})

    # Ids follow Zipf's law, with the common ones scattered over the table.
    rng, shape = np.random.default_rng(0), (BATCHES, sizes.examples)
    ranks = (height ** rng.random((*shape, FEATURES))).astype(int) - 1
    ids = rng.permutation(height).astype(np.int32)[ranks]
    ids[1] = ids[0]  # Lazy and dense Adam agree only while no row is left idle.
    clicks = (rng.random(shape) < 0.25).astype(np.float32)
    batches = jax.device_put(list(zip(ids, clicks, strict=True)))

    def loss(params: PyTree, batch: Any) -> jax.Array:
        ids, clicks = batch
        x = params["table"][ids].reshape(len(ids), -1)
        for layer in params["mlp"][:-1]:
            x = jax.nn.relu(transformer.dense(layer, x))
        logits = transformer.dense(params["mlp"][-1], x)[:, 0]
        return optax.sigmoid_binary_cross_entropy(logits, clicks).mean()

    def row_gradient(params: PyTree, batch: Any) -> PyTree:
        return gradtx.value_and_row_grad(loss, gradtx.select("table"))(params, batch)[1]

    contenders = _by_either_import(lambda library: library.adam(RATE), loss, params, batches)
    tx = gradtx.adam(RATE)
    contenders["gradtx, row-sparse (lazy Adam)"] = _contender(
        row_gradient, harness.through_step(tx), tx, params, batches, peer=OPTAX
    )
    return f"{height:,} x {width} table and an MLP, {sizes.examples:,} examples", contenders


CASES = {case.__name__: case for case in (small_batch, large_batch, accumulation, embedding)}
PARTS = {name: case.__doc__ for name, case in CASES.items()}


def measure(
    contenders: Mapping[str, Jitted], rounds: int, seconds: float
) -> dict[str, list[float]]:
    """Each contender's seconds for a whole step, in each round. A sample fills `seconds`.

    `harness.race` takes an untimed step before each sample, which would double the time here.
    """
    for contender in contenders.values():
        contender.compile()
    harness.check(contenders)

    def sampler(contender: Jitted) -> Callable[[], float]:
        def sample() -> float:
            time.sleep(seconds / 5)  # The previous contender may still be freeing memory.
            steps: list[float] = []
            while sum(steps) < seconds:
                steps.append(contender.advance(1) * contender.window)
            return float(np.mean(steps))

        return sample

    return harness.interleave({name: sampler(x) for name, x in contenders.items()}, rounds)


def rows(title: str, seconds: Mapping[str, Sequence[float]]) -> list[list[str]]:
    """A speed is the median of the rounds' own ratios, in which the machine's drift cancels."""
    found = []
    for name, samples in seconds.items():
        step: Any = harness.spread(1e3 * x for x in samples)
        speed: Any = harness.spread(np.divide(seconds[OPTAX], samples))
        cells = [name, "{median:,.0f} ({low:,.0f} to {high:,.0f})".format(**step)]
        found.append([title, *cells, ""] if name == OPTAX else ["", *cells, _speed(speed)])
    return found


def _speed(speed: Figures) -> str:
    is_level = abs(speed["median"] - 1) < LEVEL or speed["low"] <= 1 <= speed["high"]
    return "level: " * is_level + "{median:.2f}x ({low:.2f} to {high:.2f})".format(**speed)


def run(parts: list[str], rounds: int = 7, tiny: bool = False) -> None:
    sizes, table = TINY if tiny else FULL, []
    for name in parts or CASES:
        print(f"{name}: {CASES[name].__doc__}", file=sys.stderr)
        title, contenders = CASES[name](sizes)
        table += rows(title, measure(contenders, rounds, sizes.sample_seconds))
        del contenders
        gc.collect()
    header = ["Model and batch", "Optimizer", "Whole step, ms (quartiles)", "Speed (quartiles)"]
    print(results.markdown(header, table))
    print(f"\nMedians of {rounds} interleaved rounds on {results.machine()}.")
