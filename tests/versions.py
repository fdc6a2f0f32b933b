"""What the tests need from JAX under a name that depends on its version."""

import contextlib

import jax
import jax.experimental
import pytest

JAX = tuple(map(int, jax.__version__.split(".")[:3]))

enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64


def needs_jax(*version, because):
    """Skips a test on an older JAX, which lacks something that the test itself uses."""
    return pytest.mark.skipif(version > JAX, reason=f"JAX {jax.__version__} {because}")


@contextlib.contextmanager
def listening(listener):
    """Passes JAX's timed events, such as compilations, to `listener`."""
    active = [listener]
    jax.monitoring.register_event_duration_secs_listener(
        lambda *args, **kwargs: [f(*args, **kwargs) for f in active]
    )
    try:
        yield
    finally:
        active.clear()  # Older versions cannot remove a listener.


NORM_IN_PLACE = needs_jax(
    0, 10, 2, because="stores a leaf's squares on the CPU before it sums them"
)
