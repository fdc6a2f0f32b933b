"""Transforms, rules and chains, and the program that runs them."""
