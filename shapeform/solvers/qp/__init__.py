"""Quadratic programs: their arrays, their solvers, and active-set polishing."""
