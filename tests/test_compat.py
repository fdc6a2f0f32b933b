"""What an older JAX cannot do is refused by name, and nothing is refused on a newer one."""

import jax
import jax.numpy as jnp
import pytest

import gradtx
from tests.versions import JAX

OFFLOADED = gradtx.chain(gradtx.offload_state(), gradtx.adam(0.1))


def test_offload_state_is_refused_by_name_on_an_old_jax(monkeypatch):
    w = jnp.ones(2)
    state = gradtx.adam(0.1).init(w)
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 1))
    for call in lambda: OFFLOADED.init(w), lambda: OFFLOADED.step(w, state, w):
        with pytest.raises(NotImplementedError, match=r"offload_state\(\) needs JAX 0.10.2"):
            call()


def test_offload_state_is_refused_only_on_an_old_jax():
    try:
        OFFLOADED.init(jnp.ones(2))
    except NotImplementedError:
        assert JAX < (0, 10, 2)
    else:
        assert JAX >= (0, 10, 2)
