"""Benchmarks of gradtx beside Optax and PyTorch. Run them from the root of the repository."""
