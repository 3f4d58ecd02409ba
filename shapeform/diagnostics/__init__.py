"""Descriptions of a fit: extrapolation, sizes of effects and costs of constraints."""
