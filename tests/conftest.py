import gc
import os
import tempfile
from importlib.metadata import version

import pytest

# Before JAX starts. Compiling is most of the suite, and it is much faster for unoptimised code,
# and with the older code generator that JAX has up to 0.10. The examples run without either, and
# so does `make test-optimized`.
FLAGS = ["--xla_force_host_platform_device_count=8"]
if not os.environ.get("GRADTX_TEST_OPTIMIZED"):
    FLAGS.append("--xla_backend_optimization_level=0")
    FLAGS.append("--xla_cpu_parallel_codegen_split_count=1")  # The workers already fill the cores.
    if version("jaxlib").startswith(("0.7.", "0.10.")):
        FLAGS.append("--xla_cpu_use_fusion_emitters=false")
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = " ".join(FLAGS)

# Tracing makes many objects, and JAX's caches keep them, so frequent collections only cost time.
gc.set_threshold(50_000, 20, 100)

# Kernels are built afresh, and not into the user's cache. Workers inherit the folder.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _CACHE = tempfile.TemporaryDirectory(prefix="gradtx-tests-")
    os.environ["GRADTX_CACHE_DIR"] = _CACHE.name


@pytest.hookimpl(trylast=True)  # After `-m` has selected.
def pytest_collection_modifyitems(config, items):
    """With `GRADTX_TEST_ONE_IN=n`, keeps every nth test, and all those of JAX's differences."""
    one_in = int(os.environ.get("GRADTX_TEST_ONE_IN", "1"))
    kept, dropped = [], []
    for index, item in enumerate(items):
        if index % one_in == 0 or item.path.name == "test_compat.py":
            kept.append(item)
        else:
            dropped.append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skips a test of a feature that gradtx refuses on this JAX. `test_compat.py` checks which."""
    try:
        return (yield)
    except NotImplementedError as error:
        if "needs JAX" not in str(error):
            raise
        pytest.skip(str(error))
