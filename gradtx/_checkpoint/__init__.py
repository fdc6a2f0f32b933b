"""Storing a state by name, and opening it again.

A `StateTable` names the arrays of a state. Every source is read into a `Checkpoint` of such names,
and `restore` places one in a table.
"""
