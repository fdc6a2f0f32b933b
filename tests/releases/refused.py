"""Chains that release 0.2.0 trained and that are now refused, each beside its correction.

With that release unpacked in RELEASE, this recorded `refused_0.2.0.msgpack.gz`:

    PYTHONPATH=RELEASE:. python -P -m tests.releases.refused

Never record it with later code.
"""

import contextlib
import gzip
import json
import pickle
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import gradtx
import gradtx.optax
from gradtx import chain, select
from tests.releases.chains import arrays_by_path

FILE = Path(__file__).resolve().with_name("refused_0.2.0.msgpack.gz")
STEPS = 4

WIDE = {"b": np.linspace(1, 2, 3, dtype="f"), "w": np.linspace(1, 2, 6, dtype="f").reshape(2, 3)}
HALF = {name: x.astype(jnp.bfloat16) for name, x in WIDE.items()}
STACKED = WIDE | {"stack": np.ones((2, 2, 3), "f")}
FLOAT8 = {"params": WIDE, "_overwrite_with_gradient": {"scale": np.ones(1, "f")}}


class Case(NamedTuple):
    old: Any
    new: Any
    params: Any = WIDE


ADAM, CLIP, GUARD = gradtx.adam(0.01), gradtx.clip_by_global_norm(1.0), gradtx.skip_nonfinite()
LOSS_SCALE, DECAY = gradtx.dynamic_loss_scale(8.0), gradtx.add_decayed_weights(0.1)
RATE, HALVE, W = gradtx.scale_by_learning_rate(0.01), gradtx.scale(0.5), select("w")
POSITIVE, FACTORS = gradtx.keep_params_nonnegative(), gradtx.scale_by_path({"w": 0.25})
MASTER, ONLY_W = gradtx.master_weights(), {"b": False, "w": True}
TWO_AXES = select(min_ndim=2) & ~select(min_ndim=3)
LAST_TWO = {"b": None, "w": gradtx.matrix(), "stack": gradtx.matrix()}


def by_optax(w, b):
    return optax.multi_transform({"w": w, "b": b}, {"w": "w", "b": "b"})


# These open as they are, and their state moves to the correction.
OWN = {
    "clip_before_loss_scale": Case(chain(CLIP, LOSS_SCALE, ADAM), chain(LOSS_SCALE, CLIP, ADAM)),
    "decay_after": Case(chain(ADAM, DECAY), gradtx.adamw(0.01, weight_decay=0.1)),
    "guard_after": Case(chain(ADAM, GUARD), chain(GUARD, ADAM)),
    "after_constraint": Case(chain(ADAM, POSITIVE, HALVE), chain(ADAM, HALVE, POSITIVE)),
    "two_rates": Case(chain(ADAM, gradtx.scale_by_learning_rate(0.5)), chain(ADAM, HALVE)),
    "idle_compression": Case(chain(ADAM, gradtx.compress_state("int8")), ADAM),
    "idle_counts": Case(chain(ADAM, gradtx.count_per_leaf()), chain(gradtx.count_per_leaf(), ADAM)),
    "idle_window": Case(chain(ADAM, gradtx.accumulate(2)), chain(gradtx.accumulate(2), ADAM)),
    "climbing_leaves": Case(gradtx.masked(ADAM, W), chain(gradtx.freeze(~W), ADAM)),
    "no_rate": Case(gradtx.adadelta(), gradtx.adadelta(1.0)),
    "muon": Case(gradtx.muon(0.01), gradtx.muon(0.01, muon_mask=TWO_AXES), STACKED),
    "soap": Case(gradtx.soap(0.01), gradtx.soap(0.01, matrices=LAST_TWO), STACKED),
    "factor_before": Case(chain(FACTORS, ADAM), chain(ADAM, FACTORS)),
}
# These open only as their correction.
NESTED = {
    "nested_master": Case(
        chain(CLIP, optax.masked(chain(MASTER, ADAM), ONLY_W), gradtx.masked(ADAM, ~W)),
        chain(CLIP, MASTER, optax.masked(ADAM, ONLY_W), gradtx.masked(ADAM, ~W)),
        HALF,
    ),
    "nested_masters": Case(
        chain(by_optax(*[chain(gradtx.master_weights(24), ADAM)] * 2)),
        chain(gradtx.master_weights(24), by_optax(ADAM, ADAM)),
        HALF,
    ),
    "named_master": Case(
        chain(optax.masked(gradtx.named_chain(("own", MASTER), ("rest", ADAM)), True)),
        chain(MASTER, optax.masked(gradtx.named_chain(("rest", ADAM)), True)),
        HALF,
    ),
    "nested_rates": Case(
        chain(by_optax(chain(ADAM, RATE), ADAM)),
        chain(by_optax(chain(ADAM, gradtx.scale_by_learning_rate(0.01, flip_sign=False)), ADAM)),
    ),
    "nested_guard": Case(
        chain(by_optax(chain(ADAM, GUARD), ADAM)), chain(by_optax(chain(GUARD, ADAM), ADAM))
    ),
    "nested_decay": Case(
        by_optax(chain(ADAM, DECAY), ADAM),
        by_optax(chain(gradtx.scale_by_adam(), DECAY, RATE), ADAM),
    ),
}
# Optax's chains store their parts by position.
BY_POSITION = {
    "drop_in": Case(
        gradtx.optax.chain(gradtx.optax.adam(0.01), GUARD),
        gradtx.optax.chain(GUARD, gradtx.optax.adam(0.01)),
    ),
    "window_in_optax": Case(
        optax.chain(gradtx.accumulate(2), optax.adam(0.01)), chain(gradtx.accumulate(2), ADAM)
    ),
}
STATISTICS = {
    "statistics": Case(chain(gradtx.count_per_leaf(), GUARD, ADAM), None, FLOAT8),
    "foreign_statistics": Case(chain(GUARD, optax.adam(0.01)), None, FLOAT8),
}
CASES = OWN | NESTED | BY_POSITION | STATISTICS


def gradient(params, t):
    return jax.tree.map(lambda x: (np.sin(x.astype("f") * (t + 1)) + 0.3).astype(x.dtype), params)


def record(case, folder):
    tx, params, state = case.old, case.params, case.old.init(case.params)
    for t in range(STEPS):
        updates, state = jax.jit(tx.update)(gradient(case.params, t), state, params)
        params = gradtx.apply_updates(params, updates)
    gradtx.save_state(folder / "file", tx, state, params)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(folder / "orbax")
    stored = {
        "file": (folder / "file").read_bytes(),
        "flax": flax.serialization.to_bytes(state),
        # What Orbax restores without a target: dicts, lists and arrays.
        "orbax": pickle.dumps(jax.tree.map(np.asarray, restored)),
        "state": arrays_by_path(state),
    }
    with contextlib.suppress(TypeError, ValueError):  # Optax's closures have neither.
        stored |= {"config": json.dumps(gradtx.to_config(tx)), "pickle": pickle.dumps(tx)}
    return stored


def record_all(cases, file):
    assert gradtx.__version__ == "0.2.0" and not file.exists(), __doc__
    assert file.parents[2] not in Path(gradtx.__file__).resolve().parents, __doc__
    recorded = {}
    for name, case in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            recorded[name] = record(case, Path(folder))
    file.write_bytes(gzip.compress(flax.serialization.msgpack_serialize(recorded), mtime=0))


if __name__ == "__main__":
    record_all(CASES, FILE)
