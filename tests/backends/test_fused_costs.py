"""What kernels cost in memory, calls and builds, and how they use threads and memory."""

import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import jax
import numpy as np
import pytest

import gradtx
from gradtx import Slot, chain
from gradtx._backends.cpu import calls
from tests.helpers import abstract, compile_step
from tests.kernels import EXACT, fuse, kernel_calls

CLIP, INT8 = gradtx.clip_by_global_norm(1.0), gradtx.compress_state("int8")
MAIN = chain(CLIP, gradtx.adamw(1e-2, weight_decay=0.1))
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("front", "dtype", "use_step"),
    [
        (chain(), "float32", True),
        pytest.param(chain(), "float32", False, marks=pytest.mark.sweep),
        pytest.param(gradtx.master_weights(), "bfloat16", True, marks=pytest.mark.sweep),
        (chain(gradtx.master_weights(24), INT8), "bfloat16", True),
    ],
)
def test_a_step_needs_no_temporaries_and_few_calls(front, dtype, use_step):
    tx = fuse(chain(gradtx.dynamic_loss_scale(4.0), front, MAIN))
    compiled = compile_step(tx, abstract([(1024, 1024)] * 13, dtype), use_step=use_step)
    assert compiled.memory_analysis().temp_size_in_bytes < 1e6
    assert len(kernel_calls(compiled)) == 3  # One for the norm, and two for the thirteen leaves.


def test_a_new_rate_or_shape_builds_no_new_kernel():
    def kernels(rate, decay, shapes):
        tx = fuse(chain(CLIP, gradtx.adamw(rate, b1=decay, weight_decay=decay)))
        return set(kernel_calls(compile_step(tx, abstract(shapes), use_step=True)))

    assert len(kernels(1e-2, 0.9, [(4, 8)]) | kernels(3e-4, 0.8, [(5,), (3, 2, 70)])) == 2


def test_no_text_of_the_users_is_in_the_source(monkeypatch):
    @jax.jit
    def zebra_function(x):
        with jax.named_scope("zebra_scope"):
            return x * 0.5

    class ZebraRule(gradtx.Rule):
        def slots(self):
            return {"zebra_slot": Slot()}

        def apply(self, g, slots, scalars, leaf):
            slots["zebra_slot"] = zebra_function(slots["zebra_slot"]) + g
            return slots["zebra_slot"]

    sources, registered = [], calls.registered
    monkeypatch.setattr(calls, "registered", lambda text: sources.append(text) or registered(text))
    compile_step(fuse(ZebraRule()), abstract({"zebra */ leaf": (3,)}), use_step=True)
    assert sources
    assert "zebra" not in "".join(sources).lower()


def test_a_dropped_optimizer_is_freed():
    class Local(gradtx.Rule):
        weights: object

        def apply(self, g, slots, scalars, leaf):
            return g * self.weights.array

    class Weights:
        array = np.ones(3, np.float32)

    weights, w = Weights(), jax.numpy.ones(3)
    tx = fuse(chain(Local(weights), EXACT))
    step = jax.jit(lambda w, tx=tx: tx.step(w, tx.init(w), w))
    assert kernel_calls(step.lower(w).compile())
    step(w)
    references = weakref.ref(tx._program), weakref.ref(weights)
    del tx, step, weights
    gc.collect()
    assert [reference() for reference in references] == [None, None]


ON_SOME_CORES = """
import hashlib, os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import gradtx, jax, numpy as np
rng = np.random.default_rng(0)
params = [rng.normal(size=s).astype("f") for s in [(700_001,), (5, 70_001), (9001, 33)]]
params[0][::7] *= 1e-20  # Their squares are subnormal, which every thread must treat alike.
tx = gradtx.chain(
    gradtx.fused(strict=True), gradtx.clip_by_global_norm(1e3), gradtx.adamw(1e-2, weight_decay=0.1)
)
step, state, digest = jax.jit(tx.step), tx.init(params), hashlib.sha256()
for _ in range(5):
    params, state = step(params, state, params)
for x in jax.tree.leaves((params, state)):
    digest.update(np.asarray(x).tobytes())
print(digest.hexdigest())
"""


def python(*arguments, **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    options = {"env": environment, "cwd": ROOT, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, *arguments], **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.sweep
@pytest.mark.skipif(
    not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2,
    reason="It needs to choose between one core and two.",
)
def test_the_number_of_threads_changes_no_bit():
    one, two = (python("-c", ON_SOME_CORES, cores, XLA_FLAGS="") for cores in "12")
    assert one == two


@pytest.mark.sweep
def test_kernels_stay_inside_their_arrays():
    """Runs the tests of odd shapes again, with kernels that AddressSanitizer checks."""
    found = subprocess.run(["cc", "-print-file-name=libasan.so"], capture_output=True, text=True)
    if not Path(found.stdout.strip()).is_absolute():
        pytest.skip("The compiler has no AddressSanitizer.")
    chosen = "ragged or each_element or many_leaves or wrappers or broadcasts or each_row"
    python(
        *("-m", "pytest", "-qs", "-m", "not sweep", "-k", chosen, "tests/backends/test_fused.py"),
        CC="cc -fsanitize=address",
        # The sanitizer has to find the C++ library as it starts, to pass exceptions on.
        LD_PRELOAD=f"{found.stdout.strip()} libstdc++.so.6",
        ASAN_OPTIONS="detect_leaks=0",
    )
