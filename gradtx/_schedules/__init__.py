"""Schedules: their mathematics, their type and their constructors."""
