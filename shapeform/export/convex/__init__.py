"""A fit as a CVXPY expression, for use inside an optimization problem."""

from shapeform.export.convex.predictor import build_expression

__all__ = ["build_expression"]
