import pytest


@pytest.fixture(autouse=True)
def always_the_engine(request, monkeypatch):
    """Outside `jit`, many calls go to Optax's own code. That would be compared with itself."""
    if request.path.name != "test_eager.py":
        monkeypatch.setattr("gradtx._optax.eager.suits_optax", lambda *args: False)
