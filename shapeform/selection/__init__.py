"""Choices that precede the solve: penalties by REML, basis sizes, interactions, bounds and modes."""
