"""Linear and quadratic programs under the pinball loss."""
