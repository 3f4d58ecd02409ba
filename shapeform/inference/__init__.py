"""Standard errors, tests, intervals and marginal effects, all computed on first use."""
