"""Sets JAX up for the tests. It must not start JAX: the device check's own process imports it."""

import atexit
import fnmatch
import gc
import os
import tempfile
from importlib.metadata import version

import pytest

ON_DEVICE = bool(os.environ.get("GRADTX_TEST_ON_DEVICE"))
"""Set by `make check-device`, whose tests run on the user's device with the user's settings."""

# Compiling is most of the suite, and it is much faster for unoptimised code, and with the older
# code generator that JAX has up to 0.10. `make test-optimized` runs without either.
FLAGS = ["--xla_force_host_platform_device_count=8"]
FLAGS.append("--xla_cpu_parallel_codegen_split_count=1")  # The workers already fill the cores.
if not os.environ.get("GRADTX_TEST_OPTIMIZED"):
    FLAGS.append("--xla_backend_optimization_level=0")
    if version("jaxlib").startswith(("0.7.", "0.10.")):
        FLAGS.append("--xla_cpu_use_fusion_emitters=false")
if not ON_DEVICE:
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["XLA_FLAGS"] = " ".join(FLAGS)
    os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"  # Only a profiler would read them.

# Tracing makes many objects, and JAX's caches keep them, so frequent collections only cost time.
gc.set_threshold(50_000, 20, 100)

# Kernels are built afresh, and not into the user's cache. Workers inherit the folder, and CI gives
# all its runs the same one.
if "GRADTX_TEST_KERNELS" not in os.environ:
    _CACHE = tempfile.TemporaryDirectory(prefix="gradtx-tests-")
    os.environ["GRADTX_TEST_KERNELS"] = _CACHE.name
os.environ["GRADTX_CACHE_DIR"] = os.environ["GRADTX_TEST_KERNELS"]


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Marks with `sweep` each case of a `mostly_swept` test whose id matches no pattern."""
    made = yield
    cases = made if isinstance(made, list) else []
    if cases and (mark := cases[0].get_closest_marker("mostly_swept")):
        ids, quick = [case.callspec.id for case in cases], set()
        for pattern in mark.args:
            matches = fnmatch.filter(ids, pattern)
            assert matches, f"{cases[0].originalname} has no case {pattern!r}, only {ids}."
            quick.update(matches)
        for case in cases:
            if case.callspec.id not in quick:
                case.add_marker("sweep")
    return made


@pytest.fixture
def warm_caches(monkeypatch):
    """Keeps a benchmark from emptying JAX's caches, which the later tests would have to refill."""
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    monkeypatch.setattr(gc, "collect", lambda: 0)


def pytest_sessionfinish(session):
    """Spares the seconds that it takes to search and free thousands of programs on the way out."""
    gc.freeze()
    if hasattr(session.config, "workerinput") and not ON_DEVICE:
        atexit.register(os._exit, 0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Skips a test of a feature that gradtx refuses on this JAX. `test_compat.py` checks which."""
    try:
        return (yield)
    except Exception as error:
        if isinstance(error, NotImplementedError) and "needs JAX" in str(error):
            pytest.skip(str(error))
        if ON_DEVICE and "there is no working C compiler" in str(error):
            pytest.skip("`fused` needs a C compiler, and there is none that works.")
        if ON_DEVICE and type(error).__name__ in ("JaxRuntimeError", "XlaRuntimeError"):
            # On a GPU every later call may now fail too, so pytest-xdist has to start a new worker.
            item.addfinalizer(lambda: os._exit(1))
        raise
