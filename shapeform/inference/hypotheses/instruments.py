"""Instrumental variables: structural residuals, first-stage F and overidentification tests."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg
from scipy.special import fdtrc

from shapeform.arrays import TINY, Array
from shapeform.inference.covariance.sandwich import compute_covariance_factor
from shapeform.inference.hypotheses.score_tests import TestResult
from shapeform.inference.hypotheses.wald import compute_whitening_matrix
from shapeform.inference.penalized_regression import PenalizedRegression
from shapeform.inference.unconstrained_model import UnconstrainedModel

WEAK_INSTRUMENT_F = 10.0  # Staiger and Stock's rule for the first-stage F
_MIN_RESIDUAL_FRACTION = 0.99  # of an overidentifying combination, after residualizing
_EXOGENEITY_NULL = "the instruments are unrelated to the noise"


@dataclass(frozen=True)
class Diagnostics:
    """``strength`` is each endogenous variable's first-stage F. ``overidentification`` is a
    test, or the reason why none is available.
    """

    strength: dict[str, float]
    overidentification: TestResult | str

    @classmethod
    def from_model(cls, model: UnconstrainedModel, cov_type: str) -> "Diagnostics":
        return cls(
            _compute_first_stage_f(model, cov_type), _test_overidentification(model, cov_type)
        )


def use_structural_residuals(model: UnconstrainedModel) -> UnconstrainedModel:
    """Return ``model`` with the residuals of the observed columns instead of the projected ones."""
    bound_model, regression = model.bound_model, model.regression
    residuals = model.compute_first_stage_residuals(model.get_coefficients(regression))
    response = model.working.response - residuals[bound_model.sample.pattern_index]
    return model.rebind(bound_model, replace(model.working, response=response))


def _compute_first_stage_f(model: UnconstrainedModel, cov_type: str) -> dict[str, float]:
    """Return each endogenous variable's first-stage F, conditional on the others.

    It is the explained sum of squares over its expectation under the null. A robust Wald
    statistic would overstate the strength of weak instruments when clusters are few.
    """
    stage, pattern_index = model.bound_model.first_stage, model.working.sample.pattern_index
    assert stage
    values = np.column_stack(list(stage.endogenous.values()))
    projected, count = stage.project(values), stage.excluded.shape[1]

    def fit_regression(response: Array, extra: Array) -> PenalizedRegression:
        working = replace(model.working, response=response[pattern_index])
        return PenalizedRegression.fit(np.hstack([stage.exogenous, extra]), [], working)

    f_statistics = {}
    for index, name in enumerate(stage.endogenous):
        others = np.arange(values.shape[1]) != index
        slopes = fit_regression(values[:, index], projected[:, others]).unpenalized_coefficients
        partial_residual = values[:, index] - values[:, others] @ slopes[stage.exogenous.shape[1] :]
        first_stage = fit_regression(partial_residual, stage.excluded)
        explained = first_stage.estimate[-count:]
        cov_factor = compute_covariance_factor(first_stage, cov_type)[-count:]
        ratio = explained @ explained / np.maximum(np.sum(cov_factor**2), TINY)
        f_statistics[name] = float(ratio * count / (count - others.sum()))
    return f_statistics


def _test_overidentification(model: UnconstrainedModel, cov_type: str) -> TestResult | str:
    """Add the combinations of instruments that are orthogonal to the fit, and test them."""
    stage, working = model.bound_model.first_stage, model.working
    assert stage
    excluded = PenalizedRegression.fit(stage.exogenous, [], working).design.residualize(
        stage.excluded
    )
    sqrt_weights = model.regression.design.residualizer.sqrt_weights[:, None]
    basis = linalg.qr(sqrt_weights * excluded, mode="economic")[0]
    eigenvalues, eigenvectors = linalg.eigh(
        basis.T @ (sqrt_weights * model.regression.design.residualize(basis / sqrt_weights))
    )
    surplus = basis @ eigenvectors[:, eigenvalues > _MIN_RESIDUAL_FRACTION] / sqrt_weights
    if not (count := surplus.shape[1]):
        return "not available: no instrument is spare"
    regression, clusters = model.fit_regression(surplus), working.sample.clusters
    if cov_type != "classical":  # the larger model's residuals would make a sandwich too small
        regression = replace(regression, residual=model.regression.residual)
    cov_factor = compute_covariance_factor(regression, cov_type)
    whitening = compute_whitening_matrix(regression.design.to_unpenalized[-count:] @ cov_factor)
    df = regression.df if clusters is None else clusters.max()
    if whitening is None or df <= count:
        return "not available: too few rows or clusters"
    statistic = float(np.mean((whitening @ regression.unpenalized_coefficients[-count:]) ** 2))
    return TestResult(_EXOGENEITY_NULL, "F", statistic, float(fdtrc(count, df, statistic)))
