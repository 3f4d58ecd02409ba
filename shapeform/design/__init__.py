"""A formula bound to data: its term blocks, model matrix and linear predictor."""
