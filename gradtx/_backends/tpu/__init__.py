"""Kernels for the TPU, written in Pallas."""
