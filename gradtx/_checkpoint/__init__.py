"""Storing a state by name, and opening it again."""
