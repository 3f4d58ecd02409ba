"""Hypothesis tests of terms, coefficients and instruments."""
