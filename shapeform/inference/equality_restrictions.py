"""Restricted least squares: the unconstrained model under equality constraints.

In the regression's coordinates the Hessian is the identity. So the restricted estimate is the
orthogonal projection onto the equalities, and it varies only in their null space.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from shapeform.arrays import Array, Matrix, multiply_thresholded, to_dense
from shapeform.constraints.cutting_planes import Equations
from shapeform.design.model_matrix import ModelMatrix
from shapeform.inference.penalized_regression import PenalizedRegression
from shapeform.inference.unconstrained_model import UnconstrainedModel
from shapeform.linalg.penalized_least_squares import eliminate_directions, whiten_equalities
from shapeform.tolerances import CANCELLATION_RTOL


@dataclass(frozen=True)
class Equalities:
    """The equalities ``matrix @ coefficients == targets``, possibly linearly dependent."""

    matrix: Array
    targets: Array

    @classmethod
    def from_equations(cls, equations: Equations, features: ModelMatrix) -> "Equalities":
        """Return the combinations of ``equations`` that involve no fixed or random effect, on the
        columns of the model matrix ``features``.
        """
        inputs, weights = equations.inputs, equations.weights
        matrix = build_restriction_matrix(equations, features)
        # A new random level has the effect zero, but the average fixed one is an estimate.
        dummies = [_build_dummies(codes + 1) for codes in inputs.effects.T]
        dummies += [_build_dummies(codes + 1)[:, 1:] for codes in inputs.random.T]
        effects = sparse.hstack([sparse.csr_array((len(inputs.offset), 0)), *dummies], format="csr")
        combinations = eliminate_directions(weights, effects)
        matrix = multiply_thresholded(combinations, matrix, CANCELLATION_RTOL)
        return cls(matrix, combinations.sum(axis=1) * equations.value)


def build_restriction_matrix(equations: Equations, features: ModelMatrix) -> Array:
    """Return ``equations`` as a matrix ``(equation_count, column_count)`` on ``features``."""
    matrix = to_dense(equations.weights @ features.build_model_matrix(equations.inputs))
    matrix[:, : features.offsets[0]] += equations.coefficients[int(not features.intercept) :]
    return matrix


def fit_restricted(
    model: UnconstrainedModel, equalities: Sequence[Equalities]
) -> PenalizedRegression:
    """Return the regression of ``model``, with its estimate and covariance under ``equalities``."""
    regression = model.regression
    if not equalities:
        return regression
    matrix = np.vstack([equality.matrix for equality in equalities])
    targets = np.concatenate([equality.targets for equality in equalities])
    violations = targets - matrix @ model.get_coefficients(regression)
    null_space = regression.design.residualizer.compute_null_space(is_centered=False)
    combinations, normals = whiten_equalities(
        matrix, model.build_coefficient_map(regression), model.expand_coefficients(null_space)
    )
    result = regression.restrict(normals, combinations @ violations)
    if model.bound_model.first_stage:  # residuals follow the true columns, not the projected ones
        step = model.get_coefficients(result) - model.get_coefficients(regression)
        correction = model.compute_first_stage_residuals(step)[result.pattern_index]
        return replace(result, residual=result.residual - np.sqrt(result.weights) * correction)
    return result


def _build_dummies(codes: Array) -> Matrix:
    return sparse.csr_array((np.ones(len(codes)), (np.arange(len(codes)), codes)))
