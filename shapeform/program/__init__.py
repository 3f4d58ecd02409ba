"""The optimization problem of a fit: variable blocks, a loss, penalties and constraints."""
