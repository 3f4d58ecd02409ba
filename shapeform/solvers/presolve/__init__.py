"""Presolve: reversible reductions of a program. They affect only the speed of a fit."""
