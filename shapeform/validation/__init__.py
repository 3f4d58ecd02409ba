"""Checks that a model is estimable: separation, collinearity and identifiability of shapes."""
