"""Row-sparse gradients, and stepping inside the backward pass."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from benchmarks.harness import Step, through_update
from device_check import compare, models
from device_check.compare import TOLERANCE, Checks, Finding, draw
from device_check.models import ADAM, SMALL_RATE
from tests.features import FEATURES, Feature

ABOUT = """Rows against a plain NumPy model of lazy Adam, and `value_and_step` against `jax.grad`
and Optax, both in float64 on the host. Errors are relative norms of the parameters' changes."""

HEIGHT, WIDTH, LOOKUPS = 2048, 64, 256
NETWORK = {"layers": {"w": (3, 256, 256), "b": (3, 256)}, "head": (256,)}


def checks(small: bool) -> Checks:
    fused, master = gradtx.fused(), gradtx.master_weights()
    guard, clip = FEATURES["skip_nonfinite"], FEATURES["clip_by_global_norm"]
    return {
        "Rows": partial(rows, [ADAM], given_rows),
        "Rows, guard, clip": partial(rows, [guard, clip, ADAM], given_rows),
        "Rows, master 32": partial(
            rows, [models.master_weights(32), ADAM, SMALL_RATE], given_rows, jnp.bfloat16
        ),
        "value_and_row_grad": partial(rows, [ADAM], found_rows),
        "value_and_step": partial(in_backward_pass, adamw),
        "value_and_step, clip": partial(in_backward_pass, clipped),
        "value_and_step, accumulate": partial(in_backward_pass, accumulated),
        "value_and_step, offload_state": partial(in_backward_pass, adamw, gradtx.offload_state()),
        "value_and_step, fused, int8": partial(
            in_backward_pass, adamw, fused, gradtx.compress_state("int8"), tolerance=0.1
        ),
        "value_and_step, fused, master 32": partial(
            in_backward_pass, adamw, fused, master, dtype=jnp.bfloat16, tolerance=0.1
        ),
    }


def given_rows(tx: Any) -> Step:
    return lambda params, state, x: tx.step({"table": gradtx.Rows(*x)}, state, params)


def found_rows(tx: Any) -> Step:
    def loss(params: Any, ids: jax.Array, slopes: jax.Array) -> jax.Array:
        return jnp.sum(jnp.take(params["table"], ids, 0, fill_value=0) * slopes)

    def step(params: Any, state: Any, x: Any) -> Any:
        _, grads = gradtx.value_and_row_grad(loss, gradtx.select("table"))(params, *x)
        return tx.step(grads, state, params)

    return step


def rows(chain: list[Feature], step_for: Any, dtype: Any = np.float32) -> Finding:
    """Ids repeat within a step, some are padding, and most rows stay idle."""
    rng, inputs, dense = np.random.default_rng(0), [], []
    for _ in range(models.STEPS):
        ids = 4 * rng.integers(HEIGHT // 4, size=LOOKUPS, dtype=np.int32)
        ids[-3:] = HEIGHT
        values = rng.normal(size=(LOOKUPS, WIDTH)).astype(dtype)
        table = np.zeros((HEIGHT + 1, WIDTH))
        np.add.at(table, ids, values.astype(np.float64))
        inputs.append((ids, values))
        dense.append({"table": table[:HEIGHT]})
    # `Rows` need no stage to be lazy, but the model of a dense gradient does.
    lazy = Feature(gradtx.identity(), FEATURES["lazy_rows"].model)
    params = draw({"table": (HEIGHT, WIDTH)}, 0, dtype, 0.1)
    return models.follows([lazy, *chain], params, dense, step_for=step_for, inputs=inputs)


def adamw(library: Any) -> Any:
    # With a small ε, Adam would magnify the rounding error of a gradient near zero.
    return library.adamw(1e-3, eps=1e-2, weight_decay=0.1)


def clipped(library: Any) -> Any:
    return library.chain(library.clip_by_global_norm(0.5), adamw(library))


def accumulated(library: Any) -> Any:
    return library.MultiSteps(adamw(library), 2)


def loss(params: Any, x: jax.Array) -> jax.Array:
    def layer(x: jax.Array, own: Any) -> tuple[jax.Array, None]:
        product = jnp.matmul(x, own["w"].astype(x.dtype), precision="highest")
        return jnp.tanh(product + own["b"]), None

    x, _ = jax.lax.scan(jax.checkpoint(layer), x, params["layers"])
    return jnp.mean((jnp.sum(x * params["head"], -1) - 1) ** 2)


def in_backward_pass(
    recipe: Any, *front: Any, dtype: Any = np.float32, tolerance: float = TOLERANCE
) -> Finding:
    ours, theirs = gradtx.chain(*front, recipe(gradtx)), recipe(optax)
    params = draw(NETWORK, 0, dtype, 1 / 16)
    batches = [draw({"x": (8, 256)}, 1 + step)["x"] for step in range(4)]
    step = gradtx.value_and_step(loss, ours)
    plan = str(step.explain(params, jax.eval_shape(ours.init, params), batches[0]))
    if "layer by layer" not in plan:
        raise AssertionError(f"the layers are not updated inside the backward loop:\n{plan}")
    run = compare.train(lambda *args: step(*args)[1:], ours.init, params, batches)
    found = run.params[-1]
    if "master_weights" in run.states[-1]:
        found = gradtx.master_params(ours, run.states[-1], found)

    def plain_step(params: Any, state: Any, x: jax.Array) -> Any:
        return through_update(theirs, optax.apply_updates)(params, state, jax.grad(loss)(params, x))

    expected = compare.train_on_host(plain_step, theirs.init, params, batches).params[-1]
    return compare.error_of_changes(params, [found], [expected], tolerance)
