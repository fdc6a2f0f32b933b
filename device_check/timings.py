"""The headline cases of the benchmarks, beside Optax."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

import gradtx
from benchmarks import cases, harness, transformer, workloads
from benchmarks.cases import LOSS_SCALE
from benchmarks.field import Contenders, Field, Trees
from benchmarks.harness import ROUNDED
from benchmarks.recipes import DECAY, PRECISION_OPTIONS, RATE, clipped_adamw

ABOUT = """Medians of interleaved rounds, with the parameters and the state donated. Each contender
is first checked to compute what Optax does. A speed above 1 is faster than the case's Optax."""

MODEL = transformer.Model(layers=12, width=384, vocabulary=4096, context=256)
TOY = transformer.Model(layers=2, width=64, vocabulary=64, context=8)


def cases_of(small: bool) -> dict[str, Callable[[], list[dict[str, str]]]]:
    trees = workloads.TINY_TREES if small else workloads.TREES
    races = {
        "clip + AdamW": partial(adamw, trees),
        "the same, guarded": partial(guarded, trees),
        "the same, accumulating 8": partial(cases.accumulate, trees),
        "NAdam on 4,096 rows": partial(table, trees),
        "whole train step": partial(whole_step, TOY if small else MODEL),
    }
    return {name: partial(timed, name, make, small) for name, make in races.items()}


def timed(case: str, make: Callable[[], Contenders], small: bool) -> list[dict[str, str]]:
    contenders = make()
    entered = {name: x for name, x in contenders.items() if isinstance(x, harness.Contender)}
    for contender in entered.values():
        # Optax's bias correction cancels, and so magnifies the error of an accelerator's power.
        contender.tolerance = max(contender.tolerance, 1e-2)
    race = harness.race(entered, *((2, 1, 0.01) if small else (7, 1, 0.1)))
    first = next(iter(race.values()))

    def row(name: str) -> dict[str, str]:
        if name in race:
            step, compiling = race[name]["step_seconds"], race[name]["compile_seconds"]
            cells = [
                f"{1e3 * step['median']:.4g}",
                f"{1e3 * step['low']:.4g} to {1e3 * step['high']:.4g}",
                f"{first['step_seconds']['median'] / step['median']:.2f}x",
                f"{compiling['median']:.1f}",
            ]
        else:
            cells = ["skipped", contenders[name].reason, "", ""]
        title = f"{case} ({first['parameters'] / 1e6:.3g}M)"
        header = "Case (parameters)", "Contender", "Step, ms", "Quartiles", "Speed", "Compile, s"
        return dict(zip(header, [title, name, *cells], strict=True))

    return list(map(row, contenders))


def adamw(trees: Trees) -> Contenders:
    wide, narrow = Field(trees["gpt30"]), Field(workloads.with_dtype(trees["gpt30"], jnp.bfloat16))
    ours, (_, lean) = clipped_adamw(gradtx), PRECISION_OPTIONS["bfloat16, int8 state"]
    return {
        "Optax": wide.optax(clipped_adamw(optax)),
        "gradtx": wide.gradtx(ours, peer="Optax"),
        "gradtx, fused": wide.fused(ours, peer="Optax"),
        "gradtx, fused, bfloat16, int8": narrow.fused(*lean, ours, peer="Optax", tolerance=ROUNDED),
    }


def guarded(trees: Trees) -> Contenders:
    field, peer = Field(trees["gpt30"]), "Optax, apply_if_finite"
    return {
        peer: field.optax(optax.apply_if_finite(clipped_adamw(optax), 10)),
        "gradtx, loss scale": field.gradtx(LOSS_SCALE, clipped_adamw(gradtx), peer=peer),
    }


def table(trees: Trees) -> Contenders:
    field, theirs = cases.table_field(trees["table"]), optax.nadam(RATE)
    dense = [x.to_dense(len(field.params)) for x in field.grads[:2]]
    step = harness.through_update(theirs, optax.apply_updates)
    return {
        "Optax, dense": harness.optimizer(step, theirs, field.params, dense),
        "gradtx, Rows": field.gradtx(gradtx.nadam(RATE), peer="Optax, dense"),
    }


def whole_step(model: transformer.Model) -> Contenders:
    params = workloads.random_like(model.shapes())
    batches = jax.device_put([model.tokens(0), model.tokens(1)])

    def contender(build: Any, library: Any, peer: str | None = "Optax") -> harness.Contender:
        # The keys' bias has a gradient of zero but for rounding, of which an accelerator's products
        # have much. A large ε keeps Adam from magnifying that, and takes the same time.
        tx = library.adamw(RATE, eps=1e-3, weight_decay=DECAY)
        step = build(tx)
        options = {"peer": peer, "tolerance": ROUNDED}
        return harness.optimizer(lambda *args: step(*args)[1:], tx, params, batches, **options)

    return {
        "Optax": contender(transformer.plain, optax, None),
        "gradtx": contender(transformer.plain, gradtx),
        "gradtx, value_and_step": contender(transformer.in_backward_pass, gradtx),
    }
