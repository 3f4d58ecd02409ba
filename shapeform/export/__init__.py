"""Export of a fitted model: saved files and their schema, SQL and CVXPY."""
