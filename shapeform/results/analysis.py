"""A fit with its training data, and the inference that is computed lazily from them."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from shapeform.arrays import Array
from shapeform.constraints.cutting_planes import ConstraintStatus
from shapeform.data.design import Design
from shapeform.data.sample import Sample
from shapeform.design.bound_model import resolve_shaped_terms
from shapeform.diagnostics import functional_anova, shapley
from shapeform.diagnostics.constraint_cost import ConstraintCost, compute_constraint_costs
from shapeform.diagnostics.decomposition import Decomposition
from shapeform.diagnostics.extrapolation import TrainingSupport
from shapeform.diagnostics.near_duplicates import find_near_duplicates
from shapeform.errors import ConfigError, DataError, ShapeformError
from shapeform.estimation.pipeline import Fit, limit_blas_threads
from shapeform.export.snapshot import Snapshot
from shapeform.formula import TermSpec
from shapeform.inference.breakpoint_intervals import (
    LineErrors,
    compute_line_errors,
    get_broken_lines,
)
from shapeform.inference.covariance.coefficients import CoefficientCovariance
from shapeform.inference.fit_metadata import FitMetadata
from shapeform.inference.fit_statistics import FitStatistics, compute_term_edf
from shapeform.inference.hypotheses import score_tests, wald
from shapeform.inference.hypotheses.instruments import Diagnostics
from shapeform.inference.hypotheses.score_tests import TestResult
from shapeform.inference.marginal_effects import MarginalEffects
from shapeform.inference.monotone_axes import estimate_violations
from shapeform.inference.nuisance_std_err import compute_nuisance_std_err
from shapeform.inference.prediction_intervals import ConformalCalibration
from shapeform.inference.unconstrained_model import UnconstrainedModel
from shapeform.inference.working_model import WorkingModel
from shapeform.losses import Loss
from shapeform.results.scales import Scales
from shapeform.results.uncertainty import (
    CovarianceBuilder,
    build_unconstrained_model,
    get_equations,
)

T = TypeVar("T")

_CANCELLATION_RTOL = 1e-8  # relative to the sum of an equation's absolute weights


class Analysis:
    """Every attribute of a ``Snapshot``, plus the computations that need the training data."""

    def __init__(
        self,
        design: Design,
        sample: Sample,
        loss: Loss,
        fit: Fit,
        cov_type: str,
        seed: int,
        is_moderated: bool,
    ) -> None:
        self.design, self.sample, self.fit = design, sample, fit
        self.predictor, self.certificate = fit.predictor, fit.certificate
        self.metadata = FitMetadata.from_fit(sample, loss, fit, cov_type, seed, is_moderated)
        self.has_two_way_clusters = sample.second_clusters is not None

    @cached_property
    def statistics(self) -> FitStatistics:
        statistics = FitStatistics.from_fit(self.design, self.metadata.loss, self.sample, self.fit)
        # df_model excludes the intercept, which an equality may already have removed.
        return replace(statistics, df_model=max(statistics.df_model + self._has_fixed_intercept, 0))

    @property
    def _has_fixed_intercept(self) -> bool:
        return self.fit.has_constant and any(map(_fixes_intercept, self.fit.conditions))

    @cached_property
    def smearing(self) -> float:
        scales = Scales(self.design.graph.response, self.metadata.loss)
        return scales.compute_smearing(self.sample.response - self.fit.fitted, self.sample.weights)

    @cached_property
    def overall_test(self) -> TestResult:
        untested = TestResult("all slopes are zero", "F", np.nan, np.nan)
        if self.design.graph.shaped or not self.metadata.loss.is_quadratic:
            return untested
        estimates = get_raw_coefficients(self)
        test = try_compute(
            partial(wald.run_overall_f_test, self.covariance, estimates, self.fit.has_constant)
        )
        return untested if isinstance(test, str) else test

    @cached_property
    def zero_tests(self) -> dict[int, TestResult | str]:
        return self._test_terms("zero")

    @cached_property
    def curvature_tests(self) -> dict[int, TestResult | str]:
        return self._test_terms("curvature")

    @cached_property
    def shape_tests(self) -> dict[int, TestResult | str]:
        return self._test_terms("shape")

    @cached_property
    def edf(self) -> Array:
        return compute_term_edf(self.design, self.fit, self._has_fixed_intercept)

    @cached_property
    def covariance(self) -> CoefficientCovariance:
        # A misspecified shape biases the fit. As the largest t statistic of its test goes from the
        # critical value to one above it, the errors add that bias. In the second half of that
        # range the bands also cease to assume monotonicity, which would remove the added width.
        # Over the unit below the critical value, monotone bands add the estimated violations.
        excesses = {
            index: test.statistic - test.critical_value
            for index, test in self.shape_tests.items()
            if not isinstance(test, str)
        }
        excess = min(max([0.0, *excesses.values()]), 1.0)
        is_smooth = all(term.smooth for term in self.shaped_terms.values())
        is_untested = bool(self.shaped_terms and self.design.graph.instruments)
        bias_weight = excess if is_smooth and not is_untested else 1.0
        covariance = self._uncertainty.build_covariance(bias_weight)
        weights = {i: min(1 + e, 1.0) for i, e in excesses.items() if e > -1 and excess < 1}
        violations = tuple(
            estimate_violations(self.design, self.sample.inputs, covariance, weights)
        )
        return replace(
            covariance, monotone_weight=min(2 * (1 - excess), 1.0), violations=violations
        )

    @cached_property
    def constraint_costs(self) -> tuple[ConstraintCost, ...]:
        with limit_blas_threads():
            loss, seed = self.metadata.loss, self.metadata.seed
            return tuple(compute_constraint_costs(self.design, self.sample, loss, self.fit, seed))

    @cached_property
    def shaped_terms(self) -> dict[int, TermSpec]:
        """The shaped terms as they were fitted."""
        return resolve_shaped_terms(self.design.graph, self.sample.inputs, self.metadata.loss)

    @cached_property
    def unconstrained_model(self) -> UnconstrainedModel:
        """The unconstrained smooth model from which standard errors and tests are computed."""
        return build_unconstrained_model(
            self.design, self.sample, self.fit, self.metadata, self.shaped_terms
        )

    @cached_property
    def _uncertainty(self) -> CovarianceBuilder:
        return CovarianceBuilder(
            self.design, self.sample, self.fit, self.metadata.cov_type, self.unconstrained_model
        )

    @cached_property
    def instruments(self) -> Diagnostics | None:
        if not self.design.graph.instruments:
            return None
        with limit_blas_threads():
            return Diagnostics.from_model(self.unconstrained_model, self.metadata.cov_type)

    @cached_property
    def alpha_std_err(self) -> float | None:
        loss = self.metadata.loss
        if not loss.estimated_nuisance or self.metadata.ar1 or np.isnan(self.statistics.llf):
            return None
        with limit_blas_threads():
            return compute_nuisance_std_err(self.unconstrained_model, self.metadata.cov_type)

    @property
    def leverage(self) -> Array:
        """Each row's leverage in the smooth model, in the sample's order."""
        with limit_blas_threads():
            return self.unconstrained_model.regression.leverage

    @cached_property
    def conformal(self) -> ConformalCalibration | str:
        if self.design.graph.instruments:
            return "not available with instruments"
        model, eta = self.unconstrained_model, self.fit.fitted
        if weight := self.covariance.bias_weight:  # no leverages: use the unconstrained model's fit
            smooth_eta = model.bound_model.unwhiten(model.working.fitted)
            eta = (1 - weight) * eta + weight * (smooth_eta + self.sample.inputs.offset)
        with limit_blas_threads():
            arguments = self.sample, self.metadata.loss, eta, model
            return try_compute(partial(ConformalCalibration.calibrate, *arguments))

    @cached_property
    def support(self) -> TrainingSupport:
        return TrainingSupport.from_inputs(
            self.sample.inputs, self.design.graph, self.predictor.terms, self.fit.fitted
        )

    @cached_property
    def component_sizes(self) -> dict[int, tuple[functional_anova.ComponentMoments, ...]]:
        inputs, weights = self.sample.inputs, self.sample.weights
        return {
            index: functional_anova.compute_component_moments(
                extent, inputs.covariates[index], inputs.groups.get(index), weights
            )
            for index, extent in self.support.term_supports.items()
        }

    @cached_property
    def importances(self) -> dict[str, float] | None:
        inputs, weights = self.sample.inputs, self.sample.weights
        return shapley.compute_importances(build_decomposition(self), inputs, weights)

    @cached_property
    def near_duplicates(self) -> dict[int, tuple[tuple[int, ...], ...]]:
        """The groups of near-duplicate covariates of each shaped term, by term index."""
        return {
            index: find_near_duplicates(self.sample.inputs.covariates[index], term.level_counts)
            for index, term in self.shaped_terms.items()
        }

    @cached_property
    def line_errors(self) -> dict[int, tuple[LineErrors, ...]]:
        """The breakpoint errors of each ``by=`` level, by term index; empty without breakpoints."""
        errors = {}
        for index, term in self.predictor.terms.items():
            lines = get_broken_lines(self.shaped_terms[index], term)
            arguments = index, lines, self.metadata.cov_type, get_equations(self.fit)
            with limit_blas_threads():
                errors[index] = (
                    compute_line_errors(self.unconstrained_model, *arguments) if lines else ()
                )
        return errors

    @cached_property
    def random_means(self) -> Array:
        """The mean of each random factor's effects over the training rows."""
        by_row = self.predictor.evaluate_random_terms(self.sample.inputs)
        return np.array([np.average(effects, weights=self.sample.weights) for effects in by_row])

    def build_working_model(self) -> WorkingModel:
        """Return the IRLS working response and weights at the fitted linear predictor."""
        iid = self.metadata.cov_type == "classical"
        model, eta = self.unconstrained_model.bound_model, self.fit.fitted
        if model.whitening:
            eta = eta - self.sample.inputs.offset
            whitening = model.build_whitening(eta, model.whitening.correlation)
            model, eta = model.with_whitening(whitening), whitening.matrix @ eta
        return WorkingModel.from_model(model, eta, iid)

    def run_score_test(self, kind: str, index: int) -> TestResult:
        """Run the score test ``kind`` on the shaped term at ``index`` in the formula."""
        if self.design.graph.instruments:
            raise ConfigError("tests of a term do not allow for instruments")
        fitted = self.fit.fitted - self.sample.inputs.offset
        fitted = self.unconstrained_model.bound_model.whiten(fitted)
        term, seed = self.shaped_terms[index], self.metadata.seed
        with limit_blas_threads():
            return score_tests.run_score_test(
                kind, term, index, self.unconstrained_model, fitted, seed, self.edf[index]
            )

    def build_margins(self, scale: str) -> MarginalEffects:
        """Build the marginal effects on ``scale``, with the training rows in input order."""
        sample, scales = self.sample, get_scales(self)
        order = np.argsort(sample.position)
        return MarginalEffects(
            self.design,
            self.predictor,
            self.covariance,
            sample.table.take(order),
            sample.weights[order],
            sample.inputs.effects[order],
            sample.inputs.random[order],
            partial(scales.compute_mean, scale=scale),
            scales.compute_log_mean,
            lambda inputs, training: self.support.is_outside(inputs, training),
            list(self.shaped_terms.values()),
            lambda: self._uncertainty.random_effect_variance,
            is_link_scale=scale == "link",
        )

    def _test_terms(self, kind: str) -> dict[int, TestResult | str]:
        return {i: try_compute(partial(self.run_score_test, kind, i)) for i in self.predictor.terms}


# The input of predictions and reports: a fit with its training data, or a loaded model.
FitState = Analysis | Snapshot


def make_snapshot(state: FitState) -> Snapshot:
    """Evaluate every attribute of ``state`` that a saved model stores."""
    return Snapshot(**{field.name: getattr(state, field.name) for field in fields(Snapshot)})


def require_training_data(state: FitState, purpose: str) -> Analysis:
    """Return ``state`` if it has training data; else raise a ``DataError`` naming ``purpose``."""
    if not isinstance(state, Analysis):
        raise DataError(
            f"{purpose} needs the training rows, which a saved model does not keep; fit it again"
        )
    return state


def get_scales(state: FitState) -> Scales:
    """Return the prediction scales of ``state``."""
    return Scales(state.design.graph.response, state.metadata.loss, state.smearing)


def build_decomposition(state: FitState) -> Decomposition:
    """Return the predictor of ``state`` with the training means that center its components."""
    means = get_linear_means(state) if state.design.columns else np.zeros(0)  # skips the covariance
    return Decomposition(
        state.design,
        state.predictor,
        state.support,
        state.component_sizes,
        means,
        state.random_means,
    )


def compute_baseline(state: FitState) -> tuple[float, Array]:
    """Return ``eta`` with every term of ``state`` at its mean and no offset, and the corresponding
    model matrix row ``(column_count,)``.
    """
    covariance, predictor = state.covariance, state.predictor
    features = covariance.means.copy()
    features[:1] += state.design.graph.intercept
    return predictor.intercept + get_linear_means(state) @ predictor.coefficients, features


def get_linear_means(state: FitState) -> Array:
    """Return the training means ``(linear_count,)`` of the linear columns of ``state``."""
    contrasts = state.covariance.build_linear_contrasts()
    start = len(contrasts) - len(state.predictor.coefficients)
    return np.asarray(contrasts[start:] @ state.covariance.means)


def get_raw_coefficients(state: FitState) -> Array:
    """Return the coefficients ``(param_count,)`` that ``state`` predicts with, including arbitrary
    values for aliased columns.
    """
    intercept = [state.predictor.intercept] * state.design.graph.reports_intercept
    return np.append(intercept, state.predictor.coefficients)


def _fixes_intercept(constraint: ConstraintStatus) -> bool:
    """Return whether ``constraint`` is an equality that a constant shift of the fit violates."""
    if (equations := constraint.equations) is None:
        return False
    ones = np.ones(equations.weights.shape[1])
    change = equations.weights @ ones + equations.coefficients[0]
    return bool((np.abs(change) > _CANCELLATION_RTOL * (abs(equations.weights) @ ones)).any())


def try_compute(compute: Callable[[], T]) -> T | str:
    """Return ``compute()``, or the reason why it raised a ``ShapeformError``."""
    try:
        return compute()
    except ShapeformError as error:
        return "not available: " + str(error).partition("\n")[0]
