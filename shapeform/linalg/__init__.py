"""Design matrices, factorizations, absorption of grouped effects, and penalized least squares."""
