"""The standard error of a loss's estimated nuisance parameter, such as the negative binomial alpha.

The mean is estimated too, so the efficient score and information are used: the parameter's score
is residualized on the mean's score. A parameter that is not orthogonal to the mean, such as the beta
precision, also adds to the covariance of the coefficients.
"""

from dataclasses import replace

import numpy as np

from shapeform.arrays import Array
from shapeform.inference.covariance.sandwich import compute_covariance_factor
from shapeform.inference.covariance.variance_uncertainty import estimate_variance_uncertainty
from shapeform.inference.penalized_regression import PenalizedRegression
from shapeform.inference.unconstrained_model import UnconstrainedModel
from shapeform.likelihood.linearization import Likelihood, select_likelihood
from shapeform.linalg.factorizations import compute_symmetric_sqrt


def add_nuisance_uncertainty(
    factor: Array, model: UnconstrainedModel, regression: PenalizedRegression, cov_type: str
) -> Array:
    """Return the covariance ``factor`` ``(coordinate_count, any)`` of ``regression``, with a column
    for the error of a nuisance parameter that is not orthogonal to the mean.
    """
    working, sample, loss = model.working, model.working.sample, model.working.loss
    if loss.has_orthogonal_nuisance or not loss.estimated_nuisance:
        return factor
    y, eta = sample.response, working.fitted + sample.inputs.offset
    if (derivatives := loss.compute_nuisance_derivatives(y, eta)) is None:
        return factor
    weights = sample.weights / working.weights.sum()
    cross = regression.compute_coordinates(weights * derivatives[2] / regression.weights)
    design = regression.design
    if cov_type == "classical" and not (design.is_penalized or design.absorption):
        # Invert the observed information of the coefficients and the parameter, as statsmodels does.
        excess = regression.weights - weights * loss.compute_observed_curvature(y, eta)
        rows = regression.build_rows(slice(None))
        gram = rows.T @ (excess[:, None] * rows)
        hessian = np.eye(len(cross)) - gram - np.outer(cross, cross) / (weights @ derivatives[1])
        return np.asarray(compute_symmetric_sqrt(np.linalg.inv(hessian)) @ factor)
    return np.column_stack(
        [factor, cross * np.nan_to_num(compute_nuisance_std_err(model, cov_type))]
    )


def compute_nuisance_std_err(model: UnconstrainedModel, cov_type: str) -> float:
    """Return the standard error of the nuisance parameter of ``model`` under ``cov_type``, from the
    observed information. It is NaN if the parameter is at a bound.
    """
    working, sample, loss = model.working, model.working.sample, model.working.loss
    y, eta = sample.response, working.fitted + sample.inputs.offset
    if (derivatives := loss.compute_nuisance_derivatives(y, eta)) is None:
        return np.nan
    if select_likelihood(model.bound_model) is Likelihood.MARGINAL:
        return float(
            estimate_variance_uncertainty(model.bound_model, model.regression).std_errors[-1]
        )
    score, curvature, cross_curvature = derivatives

    # Minus the derivative of eta in the parameter is the fit of one weighted regression.
    mean_score, mean_curvature = loss.compute_derivatives(y, eta)
    _, weights, mean_curvature = loss.build_working_values(
        eta, sample.weights, mean_score, mean_curvature
    )
    target = cross_curvature / mean_curvature
    observed = replace(working, response=target, weights=weights)
    regression = model.rebind(model.bound_model, observed).regression
    sensitivity = target - regression.residual / np.sqrt(regression.weights)
    information = sample.weights @ (curvature - cross_curvature * sensitivity)
    if not information > 0:
        return np.nan
    if cov_type == "classical":
        return float(np.sqrt((loss.dispersion or 1.0) / information))

    # The estimation error is the mean influence, so regress the influences on a constant.
    influence = len(y) * sample.weights * (score - mean_score * sensitivity) / information
    mean_model = replace(working, response=influence, weights=np.ones(len(y)), intercept=True)
    mean_model = replace(
        mean_model, effects=None, random=None, non_nested_effects=[], is_moderated=False
    )
    constant = PenalizedRegression.fit(np.ones((len(model.bound_model.weights), 1)), [], mean_model)
    return float(np.linalg.norm(compute_covariance_factor(constant, cov_type)))
