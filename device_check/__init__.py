"""Checks gradtx on JAX's default device. `python -m device_check` runs it."""
