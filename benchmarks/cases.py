"""The races of the suite. Each case takes the trees by name, and returns its contenders."""

import copy
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import gradtx
from benchmarks import kernels, rivals, workloads
from benchmarks.field import FUSED, Contenders, Field, Trees, with_kernels
from benchmarks.harness import (
    ROUNDED,
    Contender,
    Jitted,
    Skipped,
    optimizer,
    through_step,
    through_update,
)
from benchmarks.recipes import DECAY, MAX_NORM, PRECISION_OPTIONS, RATE, clipped_adamw
from benchmarks.workloads import PyTree
from gradtx import optax as gradtx_optax

# The scale is a value in the state, so the program is the same at any scale. At 1, every contender
# can be given the same gradients.
LOSS_SCALE = gradtx.dynamic_loss_scale(init_scale=1)


def gpt30(trees: Trees) -> Contenders:
    """Clip + AdamW on 30M parameters"""
    return _large(trees["gpt30"])


def gpt2(trees: Trees) -> Contenders:
    """Clip + AdamW on 124M parameters"""
    return _large(trees["gpt2"])


def _large(shapes: PyTree) -> Contenders:
    field, ours, theirs = Field(shapes), clipped_adamw(gradtx), clipped_adamw(optax)
    contenders = {
        "Optax": field.optax(theirs),
        "Optax, flatten": field.optax(optax.flatten(theirs), peer="Optax"),
        "gradtx": field.gradtx(ours, peer="Optax"),
        "Optax, apply_if_finite": field.optax(optax.apply_if_finite(theirs, 10), peer="Optax"),
        "gradtx, loss scale": field.gradtx(LOSS_SCALE, ours, peer="Optax, apply_if_finite"),
    }
    if pytorch := _pytorch():
        contenders["PyTorch, fused"] = pytorch.clipped_adamw(field.params, field.grads, "Optax")
    return contenders | {"limit: streaming 8 words": _stream(workloads.size(shapes), "Optax")}


def _stream(size: int, peer: str) -> Contender:
    """Five reads and three writes an element: a pass for the norm, and one for all the rest."""

    def step(p: jax.Array, slots: PyTree, grads: PyTree) -> tuple[jax.Array, PyTree]:
        return p + grads[0], (slots[0] + grads[1], -slots[1])

    p, m, v, *grads = (jnp.ones(size) for _ in range(5))
    return Jitted(step, p, (m, v), [grads], peer=peer, tolerance=None)


def drop_in(trees: Trees) -> Contenders:
    """Clip + AdamW from `gradtx.optax` on 30M parameters, by `update` unless fused"""
    field, contenders = Field(trees["gpt30"]), Contenders()
    for suffix in "", ", guarded":
        peer = f"Optax{suffix}"
        libraries = {"Optax": optax, "gradtx": gradtx, "gradtx.optax": gradtx_optax}
        for name, library in libraries.items():
            tx = clipped_adamw(library)
            tx = library.apply_if_finite(tx, 10) if suffix else tx
            contenders[name + suffix] = field.optax(tx, peer=None if library is optax else peer)

    def fused() -> Jitted:
        tx = gradtx_optax.chain(FUSED, clipped_adamw(gradtx_optax))
        return optimizer(through_step(tx), tx, field.params, field.grads, peer="Optax")

    return contenders | {"gradtx.optax, fused": with_kernels(fused)}


def fused_gpt30(trees: Trees) -> Contenders:
    """Fused clip + AdamW by `step` on 30M parameters, in bfloat16 unless marked"""
    return _fused(trees["gpt30"], with_rivals=True)


def fused_gpt2(trees: Trees) -> Contenders:
    """As `fused_gpt30`, on 124M parameters"""
    return _fused(trees["gpt2"], with_rivals=False)  # With them, it would not fit in 24 GB.


def _fused(shapes: PyTree, with_rivals: bool) -> Contenders:
    wide, narrow = Field(shapes), Field(workloads.with_dtype(shapes, jnp.bfloat16))
    ours, peer = clipped_adamw(gradtx), "Optax, float32"
    contenders: Contenders = {
        peer: wide.optax(clipped_adamw(optax)),
        "gradtx fused, float32": wide.fused(ours, peer=peer),
    }
    for name in (
        "bfloat16",
        "master 32",
        "bfloat16, int8 state",
        "bfloat16, int4 state",
        "master 24, int8 state",
    ):
        _, stages = PRECISION_OPTIONS[name]
        contenders[f"gradtx fused, {name}"] = narrow.fused(
            *stages, ours, peer=peer, tolerance=_tolerance(name)
        )
    if pytorch := _pytorch():
        contenders["PyTorch fused, float32"] = pytorch.clipped_adamw(wide.params, wide.grads, peer)
    if with_rivals:
        contenders |= rivals.installed(wide, narrow, peer)
    return contenders | {"limit: streaming 8 words": _stream(workloads.size(shapes), peer)}


def _tolerance(option: str) -> float:
    """Four bits round a moment by a seventh of its block's largest."""
    return 2 * ROUNDED if "int4" in option else ROUNDED


def tracked(trees: Trees) -> Contenders:
    """Clip + AdamW by `step` on 30M parameters, with and without `track_norms`"""
    field, ours, track = Field(trees["gpt30"]), clipped_adamw(gradtx), gradtx.track_norms()
    return {
        "gradtx": field.gradtx(ours, by_step=True),
        "gradtx, tracked": field.gradtx(track, ours, by_step=True, peer="gradtx"),
        "gradtx fused": field.fused(ours, peer="gradtx"),
        "gradtx fused, tracked": field.fused(track, ours, peer="gradtx"),
    }


def fused_chains(trees: Trees) -> Contenders:
    """Other chains with and without `fused` on 30M parameters, by `step` unless marked"""
    return _fused_chains(trees["gpt30"])


def fused_chains_gpt2(trees: Trees) -> Contenders:
    """As `fused_chains`, on 124M parameters"""
    return _fused_chains(trees["gpt2"])


def _fused_chains(shapes: PyTree) -> Contenders:
    field, contenders = Field(shapes), {}
    half = copy.copy(field)
    half.grads = workloads.gradients(workloads.with_dtype(shapes, jnp.float16))

    def pair(name: str, field: Field, *stages: Any, by_step: bool = True) -> None:
        peer = f"gradtx, {name}"
        contenders[peer] = field.gradtx(*stages, by_step=by_step)
        contenders[f"gradtx fused, {name}"] = field.fused(*stages, by_step=by_step, peer=peer)

    pair("float16 gradients", half, LOSS_SCALE, clipped_adamw(gradtx))
    pair("NAdam", field, gradtx.nadam(RATE))
    pair("SGD-momentum", field, gradtx.sgd(1.0, momentum=0.9))
    pair("by update", field, clipped_adamw(gradtx), by_step=False)
    return contenders


def alone(trees: Trees) -> Contenders:
    """Optimizers without clipping on 30M parameters"""
    field, contenders = Field(trees["gpt30"]), {}
    for name, build in {
        "AdamW": lambda library: library.adamw(RATE, weight_decay=DECAY),
        "NAdam": lambda library: library.nadam(RATE),
        "SGD-momentum": lambda library: library.sgd(1.0, momentum=0.9),
    }.items():
        contenders[f"Optax {name}"] = field.optax(build(optax))
        contenders[f"gradtx {name}"] = field.gradtx(build(gradtx), peer=f"Optax {name}")
    return contenders


def mlp(trees: Trees) -> Contenders:
    """Clip + AdamW on an MLP of 6 leaves"""
    field = Field(trees["mlp"])
    return {
        "Optax": field.optax(clipped_adamw(optax)),
        "gradtx": field.gradtx(clipped_adamw(gradtx), peer="Optax"),
    }


def deep(trees: Trees) -> Contenders:
    """Clip + AdamW on 1,012 small leaves"""
    field, ours, theirs = Field(trees["deep"]), clipped_adamw(gradtx), clipped_adamw(optax)
    return {
        "Optax": field.optax(theirs),
        "Optax, flatten": field.optax(optax.flatten(theirs), peer="Optax"),
        "gradtx": field.gradtx(ours, peer="Optax"),
        "gradtx, loss scale": field.gradtx(LOSS_SCALE, ours, peer="Optax"),
        "gradtx, packed": field.gradtx(gradtx.packed(), ours, peer="Optax"),
        "gradtx fused": field.fused(ours, peer="Optax"),
        "gradtx fused, first build": _first_build(gradtx.chain(FUSED, ours), trees["deep"]),
        "limit: no state": field.optax(optax.scale(-RATE), peer="Optax", tolerance=None),
    }


def _first_build(tx: Any, shapes: PyTree) -> Contender | Skipped:
    if jax.default_backend() != "cpu":
        return Skipped("kernels are built only for a CPU")
    if not kernels.can_build():
        return Skipped(kernels.NO_COMPILER)
    return kernels.FirstBuild(tx, shapes)


def scaling(trees: Trees) -> Contenders:
    """Compiling loss scale + clip + AdamW for ten times the leaves"""

    def adding(shapes: PyTree) -> Contender:
        def step(params: PyTree, slots: PyTree, grads: PyTree) -> tuple[PyTree, PyTree]:
            params, *slots = (jax.tree.map(lax.add, x, grads) for x in (params, *slots))
            return params, slots

        return Jitted(step, shapes, [shapes, shapes], [shapes])

    return _scaling(trees, LOSS_SCALE, clipped_adamw(gradtx)) | {
        "limit: 3 additions a leaf, 1,012": adding(trees["deep"]),
        "limit: 3 additions a leaf, 10,120": adding(trees["deeper"]),
    }


def scaling_packed(trees: Trees) -> Contenders:
    """Compiling packed + loss scale + clip + AdamW for ten times the leaves"""
    return _scaling(trees, gradtx.packed(), LOSS_SCALE, clipped_adamw(gradtx))


def _scaling(trees: Trees, *stages: Any) -> Contenders:
    few, many = Field(trees["deep"], run=False), Field(trees["deeper"], run=False)
    return {
        "gradtx, 1,012 leaves": few.gradtx(*stages),
        "gradtx, 10,120 leaves": many.gradtx(*stages),
    }


def eager(trees: Trees) -> Contenders:
    """`update` of clip + AdamW outside `jit`"""

    def updating(tx: Any, field: Field, **options: Any) -> Contender:
        # What is carried and checked is the updates, since nothing applies them.
        def step(_: PyTree, state: PyTree, grads: PyTree) -> tuple[PyTree, PyTree]:
            return tx.update(grads, state, field.params)

        zeros = jax.tree.map(jnp.zeros_like, field.params)
        return Contender(step, zeros, tx.init(field.params), field.grads, **options)

    contenders = {}
    for name in ("mlp", "gpt30", "deep"):
        field, peer = Field(trees[name]), f"Optax, {name}"
        contenders[peer] = updating(clipped_adamw(optax), field)
        contenders[f"gradtx, {name}"] = updating(clipped_adamw(gradtx), field, peer=peer)
    return contenders


def accumulate(trees: Trees) -> Contenders:
    """The mean call of accumulate 8 + clip + AdamW on 30M parameters"""
    field, peer = Field(trees["gpt30"], gradients=3), "Optax, MultiSteps"  # 3, so windows differ.
    ours = gradtx.accumulate(8), clipped_adamw(gradtx)
    return {
        peer: field.optax(optax.MultiSteps(clipped_adamw(optax), 8), window=8),
        "gradtx, update": field.gradtx(*ours, window=8, peer=peer),
        "gradtx, step": field.gradtx(*ours, by_step=True, window=8, peer=peer),
    }


def micro_batch(trees: Trees) -> Contenders:
    """A fused call within a window on 30M parameters, by the gradients' and the sums' formats"""
    contenders: Contenders = {}

    def length(window: jax.Array) -> jax.Array:
        """The first window is checked, and the second never ends."""
        return jnp.where(window == 0, 2, 2**30)

    for dtype in "float32", "bfloat16":
        field = Field(workloads.with_dtype(trees["gpt30"], dtype))
        peer, sgd = f"gradtx fused, {dtype} into float32", gradtx.sgd(100.0)
        contenders[peer] = field.fused(gradtx.accumulate(length), sgd)
        contenders[f"gradtx fused, {dtype} into int8"] = field.fused(
            gradtx.accumulate(length, "int8"), sgd, peer=peer, tolerance=ROUNDED
        )
    return contenders


def precision(trees: Trees) -> Contenders:
    """Clip + AdamW by `step` on 30M parameters, in bfloat16 unless marked"""
    return _precision(trees["gpt30"], [x for x in PRECISION_OPTIONS if "state" not in x])


def precision_state(trees: Trees) -> Contenders:
    """As `precision`, with compressed state"""
    return _precision(trees["gpt30"], [x for x in PRECISION_OPTIONS if "state" in x])


def bfloat16(trees: Trees) -> Contenders:
    """Plain AdamW on 64 bfloat16 leaves, for the time to compile its rounding"""
    field = Field(workloads.with_dtype(trees["small"], jnp.bfloat16))
    rounded = {"peer": "Optax", "tolerance": ROUNDED}
    return {
        "Optax": field.optax(optax.adamw(RATE)),
        "gradtx, step": field.gradtx(gradtx.adamw(RATE), by_step=True, **rounded),
        "gradtx, update": field.gradtx(gradtx.adamw(RATE), **rounded),
        "gradtx.optax": field.optax(gradtx_optax.adamw(RATE), **rounded),
    }


def precision_gpt2(trees: Trees) -> Contenders:
    """The memory of the leanest options on 124M parameters"""
    return _precision(trees["gpt2"], ["master 24, int8 state", "bfloat16, int8 state"], run=False)


def _precision(shapes: PyTree, names: list[str], run: bool = True) -> Contenders:
    dtypes, peer = (jnp.float32, jnp.bfloat16), "Optax, float32"
    fields = {dtype: Field(workloads.with_dtype(shapes, dtype), run=run) for dtype in dtypes}
    rounded = {"peer": peer, "tolerance": ROUNDED}
    contenders = {
        peer: fields[jnp.float32].optax(clipped_adamw(optax)),
        "Optax, bfloat16": fields[jnp.bfloat16].optax(clipped_adamw(optax), **rounded),
    }
    for name in names:
        dtype, stages = PRECISION_OPTIONS[name]
        options = {"peer": peer} if name == "float32" else rounded | {"tolerance": _tolerance(name)}
        contenders[f"gradtx, {name}"] = fields[dtype].gradtx(
            *stages, clipped_adamw(gradtx), by_step=True, **options
        )
    return contenders


def table(trees: Trees) -> Contenders:
    """4,096 rows of a table of 1,000,000 x 64"""
    field = table_field(trees["table"])
    dense = [x.to_dense(len(field.params)) for x in field.grads[:2]]  # Made outside the timed step.

    def densely(tx: Any) -> Contender:
        return optimizer(through_update(tx, optax.apply_updates), tx, field.params, dense)

    guarded = optax.chain(optax.clip_by_global_norm(MAX_NORM), optax.nadam(RATE))
    ours = gradtx.skip_nonfinite(), gradtx.clip_by_global_norm(MAX_NORM), gradtx.nadam(RATE)
    contenders = {
        "Optax NAdam": densely(optax.nadam(RATE)),
        "gradtx NAdam": field.gradtx(gradtx.nadam(RATE), peer="Optax NAdam"),
        "Optax NAdam, guard, clip": densely(optax.apply_if_finite(guarded, 10)),
        "gradtx NAdam, guard, clip": field.gradtx(*ours, peer="Optax NAdam, guard, clip"),
    }
    if pytorch := _pytorch():
        peer = "PyTorch SparseAdam"
        contenders[peer] = pytorch.sparse_adam(field.params, field.grads)
        contenders["gradtx Adam"] = field.gradtx(gradtx.adam(RATE, eps_hat=True), peer=peer)
    return contenders


def table_tall(trees: Trees) -> Contenders:
    """NAdam on the same rows, spread over a table ten times as tall"""
    field, tx = table_field(trees["table"]), gradtx.nadam(RATE)
    return {
        "gradtx, 1M rows": field.gradtx(tx),
        "gradtx, 10M rows": optimizer(
            through_update(tx, gradtx.apply_updates),
            tx,
            jnp.repeat(field.params, 10, axis=0),
            [gradtx.Rows(10 * x.indices, x.values) for x in field.grads],
            peer="gradtx, 1M rows",
            view=lambda table: table[::10],
        ),
    }


def table_field(shape: jax.ShapeDtypeStruct) -> Field:
    """Enough batches of ids that no row is still cached when its turn comes again."""
    height, width = shape.shape
    ids = np.random.default_rng(0).integers(height, size=(64, workloads.ROWS_PER_STEP))
    ids[1] = ids[0]  # Lazy and dense Adam agree only while no row is left idle.
    values = workloads.gradients(shape.update(shape=(workloads.ROWS_PER_STEP, width)))
    field = Field(shape, gradients=0)
    field.grads = [gradtx.Rows(jnp.int32(x), values[i % 2]) for i, x in enumerate(ids)]
    return field


def demo(trees: Trees) -> Contenders:
    """The demo's whole train step, in float16, on one device"""
    from examples import char_model  # Only this case needs Flax.

    model, scale = char_model.Transformer(dtype=jnp.float16), 2.0**10
    params, text = char_model.init(model), char_model.encode(char_model.manual()[0])
    batches = [jnp.asarray(char_model.batch(text, seed, (16,))) for seed in range(64)]

    def recipe(library: Any) -> Any:
        schedule = library.warmup_cosine_decay_schedule(0.0, 5e-3, 60, 1200)
        return clipped_adamw(library, schedule, mask=jax.tree.map(lambda x: x.ndim > 1, params))

    def training(tx: Any, apply: Any, scaled: Any, **options: Any) -> Jitted:
        def step(params: PyTree, state: PyTree, windows: jax.Array) -> tuple[PyTree, PyTree]:
            grads = jax.grad(lambda p: scaled(char_model.loss(model, p, windows), state))(params)
            return apply(params, state, grads)

        return optimizer(step, tx, params, batches, **options)

    def ours(*first: Any) -> Jitted:
        tx = gradtx.chain(*first, gradtx.dynamic_loss_scale(scale), recipe(gradtx))
        # The first steps of the warm-up move a norm's scale by only some hundred roundings.
        return training(tx, through_step(tx), gradtx.scale_loss, peer="Optax", tolerance=2e-3)

    # Optax has no dynamic loss scale, so it gets a fixed one.
    theirs = optax.apply_if_finite(optax.chain(optax.scale(1 / scale), recipe(optax)), 10)
    by_optax = through_update(theirs, optax.apply_updates)
    return {
        "Optax": training(theirs, by_optax, lambda loss, _: scale * loss),
        "gradtx": ours(),
        "gradtx fused": with_kernels(lambda: ours(FUSED)),
    }


def _pytorch() -> Any:
    """The module of PyTorch's contenders, if PyTorch is installed and can use JAX's device."""
    if importlib.util.find_spec("torch") is None:
        return None
    from benchmarks import pytorch

    return pytorch if pytorch.USABLE else None


CASES: dict[str, Callable[[Trees], Contenders]] = {
    case.__name__: case
    for case in (
        *(gpt30, gpt2, drop_in, fused_gpt30, fused_gpt2, fused_chains, fused_chains_gpt2),
        *(tracked, alone, mlp, deep, scaling, scaling_packed, eager, accumulate, micro_batch),
        *(precision, precision_state, bfloat16, precision_gpt2, table, table_tall, demo),
    )
}
SLOW = ("scaling", "fused_chains_gpt2")  # These run only when they are named.
