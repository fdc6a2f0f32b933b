"""Carrying a state to another chain or model, on the devices."""
