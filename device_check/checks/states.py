"""Storing, converting and reading states, and `gradtx.optax`, whose state is Optax's."""

import importlib
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from benchmarks.harness import through_step, through_update
from benchmarks.recipes import clipped_adamw
from device_check import compare, models
from device_check.compare import Checks, Finding, draw, relative_error, share_that_differs

ABOUT = """A stored state must keep its bits, and the error is the share of elements that do not.
The rest is against Optax or NumPy in float64 on the host, in relative norm."""

SHAPES = {"table": (64, 64), "bias": (64,)}


def checks(small: bool) -> Checks:
    lean = gradtx.master_weights(24), gradtx.compress_state("int8"), gradtx.accumulate(2)
    return {
        "save and load": partial(resumes, *lean),
        "save and load, offload_state": partial(resumes, gradtx.offload_state()),
        "migrate_state": migrates,
        "from_optax": converts,
        "gradtx.optax": partial(stands_in, lambda library, tx: tx),
        "gradtx.optax, guarded, accumulated": partial(
            stands_in, lambda library, tx: library.apply_if_finite(library.MultiSteps(tx, 2), 3)
        ),
        "count_per_leaf, a late leaf": late_leaf,
        "tracked norms": partial(tracks),
        "tracked norms, fused, int8": partial(
            tracks, gradtx.fused(), gradtx.compress_state("int8")
        ),
        "reading and setting": reads_and_sets,
    }


def _problem(dtype: Any = np.float32) -> tuple[Any, list[Any]]:
    return draw(SHAPES, 0, dtype, 0.1), models.gradients(dtype, SHAPES)


def _after(tx: Any, params: Any, state: Any, grads: list[Any]) -> Any:
    """The last parameters and state, still on the device."""
    step = jax.jit(tx.step)
    for g in grads:
        params, state = step(g, state, params)
    return params, state


def _by_optax(tx: Any, params: Any, grads: list[Any]) -> compare.Run:
    return compare.train_on_host(through_update(tx, optax.apply_updates), tx.init, params, grads)


def resumes(*front: Any) -> Finding:
    tx = gradtx.chain(*front, gradtx.adamw(1e-2))
    params, grads = jax.device_put(_problem(jnp.bfloat16))
    params, state = _after(tx, params, tx.init(params), grads[:3])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "state.safetensors")
        gradtx.save_state(path, tx, state, params)
        loaded = gradtx.load_state(path, tx, params)
    imported = gradtx.import_state(tx, gradtx.export_state(tx, state, params), params)
    resumed, unbroken = (_after(tx, params, x, grads[3:]) for x in (loaded, state))
    return share_that_differs((imported, resumed), (state, unbroken))


def migrates() -> Finding:
    """A leaf is renamed, a table grows, and the moments go to 8 bits."""
    old, (start, grads) = gradtx.adam(1e-2), _problem()
    new = gradtx.chain(gradtx.compress_state("int8"), old)
    params, state = _after(old, start, old.init(jax.device_put(start)), grads)
    grown = {"table": jnp.pad(params["table"], ((0, 8), (0, 0))), "shift": params["bias"]}
    state = gradtx.migrate_state(old, state, params, new, grown, {"bias": "shift"}, report=None)
    exported, expected = gradtx.export_state(new, state, grown), {}
    moments = _by_optax(optax.adam(1e-2), start, grads).states[-1][0]
    for slot, own in ("mu", moments.mu), ("nu", moments.nu):
        expected[f"adam/{slot}/table"] = np.pad(own["table"], ((0, 8), (0, 0)))
        expected[f"adam/{slot}/shift"] = own["bias"]
    # Three bits of mantissa are within a sixteenth.
    return relative_error({name: exported[name] for name in expected}, expected, 2.0**-4)


def converts() -> Finding:
    ours, theirs, (start, grads) = clipped_adamw(gradtx), clipped_adamw(optax), _problem()
    early = compare.train(
        through_update(theirs, optax.apply_updates), theirs.init, start, grads[:3]
    )
    params, state = jax.device_put((early.params[-1], early.states[-1]))
    found, _ = _after(ours, params, gradtx.from_optax(ours, state, params), grads[3:])
    return compare.error_of_changes(start, [found], _by_optax(theirs, start, grads).params[-1:])


def stands_in(wrap: Any) -> Finding:
    library, (start, grads) = importlib.import_module("gradtx.optax"), _problem()
    ours, theirs = (wrap(x, clipped_adamw(x)) for x in (library, optax))
    found = compare.train(through_update(ours, library.apply_updates), ours.init, start, grads)
    expected = _by_optax(theirs, start, grads)
    slots = [
        jax.tree.map(lambda x: x if x.ndim else None, run.states[-2]) for run in (found, expected)
    ]
    changes = compare.error_of_changes(start, found.params, expected.params)
    return compare.worst(changes, relative_error(*slots))


def late_leaf() -> Finding:
    tx, (start, grads) = gradtx.chain(gradtx.count_per_leaf(), gradtx.adam(1e-2)), _problem()
    given = [g | {"bias": None} for g in grads[:3]] + grads[3:]
    found = compare.train(through_step(tx), tx.init, start, given).params[-1]
    expected = {
        key: _by_optax(optax.adam(1e-2), start, own).params[-1][key]
        for key, own in {"table": grads, "bias": grads[3:]}.items()
    }
    return compare.error_of_changes(start, [found], [expected])


def tracks(*front: Any) -> Finding:
    # A first step with momentum moves by the stored gradient, which 8 bits hold if it is a sign.
    tx = gradtx.chain(*front, gradtx.track_norms(gradtx.select("a")), gradtx.sgd(0.25, 0.9))
    params = draw(models.SHAPES)
    grads = jax.tree.map(lambda g: np.asarray(np.sign(g)), models.gradients()[0])
    state = compare.train(through_step(tx), tx.init, params, [grads]).states[-1]

    def norms(key: str) -> dict[str, np.ndarray]:
        layers = (3,) if key == "a" else ()
        g, p = (np.reshape(compare.in_float64(x[key]), (*layers, -1)) for x in (grads, params))
        arrays = {"grad_norm": g, "param_norm": p, "update_norm": g / 4}
        return {name: np.linalg.norm(x, axis=-1) for name, x in arrays.items()}

    return relative_error(gradtx.leaf_metrics(state), {key: norms(key) for key in params})


def reads_and_sets() -> Finding:
    """The functions on states and trees, each after two steps of SGD on one gradient."""
    w, g = draw({"w": (64, 64), "g": (64, 64)}).values()
    halves = jnp.asarray(w.astype(jnp.bfloat16))

    def twice(tx: Any) -> Any:
        return _after(tx, w, tx.init(jnp.asarray(w)), [g, g])

    averaging = gradtx.chain(gradtx.sgd(1.0), gradtx.average_params(0.5))
    injected = gradtx.inject_hyperparams(gradtx.sgd)(1.0)
    halved = gradtx.set_hyperparams(injected.init(jnp.asarray(w)), learning_rate=0.5)
    mastered = gradtx.chain(gradtx.master_weights(), gradtx.sgd(1.0))
    rounded, state = gradtx.with_master_params(mastered, mastered.init(halves), jnp.asarray(w))
    found = {
        "averaged_params": gradtx.averaged_params(averaging, *twice(averaging)[::-1]),
        "eval_params": gradtx.schedule_free_eval_params(
            *twice(gradtx.schedule_free_sgd(1.0))[::-1]
        ),
        "set_hyperparams": _after(injected, w, halved, [g, g])[0],
        "with_master_params": gradtx.master_params(mastered, state, rounded),
        "global_norm": gradtx.global_norm(jnp.asarray(g)),
        "incremental_update": gradtx.incremental_update(jnp.asarray(g), jnp.asarray(w), 0.25),
        "periodic_update": gradtx.periodic_update(jnp.asarray(g), jnp.asarray(w), jnp.int32(6), 3),
    }
    w, g = compare.in_float64((w, g))
    expected = {
        "averaged_params": w - 1.5 * g,
        "eval_params": w - 1.5 * g,
        "set_hyperparams": w - g,
        "with_master_params": w,
        "global_norm": np.linalg.norm(g),
        "incremental_update": 0.25 * g + 0.75 * w,
        "periodic_update": g,
    }
    return relative_error(found, expected, 1e-4)
