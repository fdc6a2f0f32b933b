"""Converting the states of Optax and PyTorch."""
