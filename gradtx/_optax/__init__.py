"""Optax's transforms on gradtx's engine, with Optax's state."""
