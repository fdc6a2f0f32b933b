"""Kernels for the CPU: C that is generated from a jaxpr, built once, and called through XLA."""
