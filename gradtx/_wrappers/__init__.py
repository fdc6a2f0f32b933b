"""Stages that decide how the stages after them run."""
