"""Estimation of a bound model, from hyperparameter selection to certified solutions."""
