"""Stages that reshape a gradient or an update: clipping, rates, decay, groups, averages."""
