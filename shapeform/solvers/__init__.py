"""Solve a program and certify its solution. This package is independent of the term types."""
