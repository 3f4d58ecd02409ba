"""Covariance estimators for the coefficients and for absorbed effects."""
