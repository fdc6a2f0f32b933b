"""Subclasses of Flax's classes. Importing it imports Flax."""
