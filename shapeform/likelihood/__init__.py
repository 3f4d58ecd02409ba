"""Likelihoods from which fixed or random effects are eliminated, as least squares models."""
