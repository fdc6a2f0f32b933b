"""Optimizers as plain data."""
