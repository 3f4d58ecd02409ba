"""Build the unconstrained smooth model of a fit, and the coefficient covariance from it."""

from dataclasses import dataclass, replace
from functools import cached_property

from shapeform.arrays import Array
from shapeform.constraints.cutting_planes import Equations
from shapeform.data.design import Design
from shapeform.data.sample import Sample
from shapeform.design.bound_model import build_bound_model
from shapeform.estimation.pipeline import Fit, limit_blas_threads
from shapeform.formula import TermSpec
from shapeform.inference.covariance.absorbed_effects import MAX_STORED_MEANS, AbsorbedEffectVariance
from shapeform.inference.covariance.coefficients import CoefficientCovariance
from shapeform.inference.covariance.complete_case_intercept import (
    CompleteCaseIntercept,
    get_complete_case_codes,
)
from shapeform.inference.covariance.satterthwaite import compute_variance_components
from shapeform.inference.equality_restrictions import Equalities, fit_restricted
from shapeform.inference.fit_metadata import FitMetadata
from shapeform.inference.hypotheses.instruments import use_structural_residuals
from shapeform.inference.unconstrained_model import UnconstrainedModel
from shapeform.inference.working_model import WorkingModel
from shapeform.selection.basis_size import select_smooth_model
from shapeform.terms import get_smooth_surrogate
from shapeform.terms.basis_spec import BasisSpec

_UNDERSMOOTHING_FACTOR = 30.0  # empirical: reveals more smoothing bias, but widens intervals


def build_unconstrained_model(
    design: Design, sample: Sample, fit: Fit, record: FitMetadata, terms: dict[int, TermSpec]
) -> UnconstrainedModel:
    """Return the smooth model of ``fit`` on ``design`` and ``sample``. If it has none, fit one with
    smooth surrogates for ``terms``, under the loss and covariance type of ``record``.
    """
    with limit_blas_threads():
        smooth, eta = fit.smooth, fit.fitted
        if smooth is None:
            surrogates = {
                index: BasisSpec(get_smooth_surrogate(term)) for index, term in terms.items()
            }
            model = build_bound_model(design, sample, record.loss, surrogates)
            smooth = select_smooth_model(model) if terms else None
        if smooth is not None:
            model, eta = smooth.model, smooth.fitted + smooth.model.sample.inputs.offset
        model = model if model.whitening else model.with_response(sample.response)
        working = WorkingModel.from_model(model, eta, record.cov_type == "classical")
        working = replace(working, is_moderated=record.is_moderated)
        result = UnconstrainedModel(model, working, record.collinearity.pinned)
        return use_structural_residuals(result) if model.first_stage else result


def get_equations(fit: Fit) -> list[Equations]:
    """Return the equality constraints of ``fit``."""
    return [constraint.equations for constraint in fit.conditions if constraint.equations]


@dataclass(frozen=True)
class CovarianceBuilder:
    """Lazy steps from the unconstrained ``model`` of ``fit`` to its covariance of ``cov_type``."""

    design: Design
    sample: Sample
    fit: Fit
    cov_type: str
    model: UnconstrainedModel

    def build_covariance(self, bias_weight: float) -> CoefficientCovariance:
        """Build the covariance. ``bias_weight`` weights the squared distance from the smooth model."""
        model, random = self._undersmoothed, self.fit.predictor.random
        bias_weight = bias_weight if model is self.model else 1.0
        with limit_blas_threads():
            regression, fitted = fit_restricted(model, self._equalities), self._compute_fixed_eta()
            cov = CoefficientCovariance.fit(model, regression, self.cov_type, bias_weight, fitted)
            between = compute_variance_components(model, regression, random)
        mean_count = sum(len(blup.effects) + 1 for blup in random) * cov.basis.column_count
        is_stored = 0 < mean_count <= MAX_STORED_MEANS and not self.design.effects
        variance = self.random_effect_variance if is_stored else None
        return replace(
            cov, between=between, random_levels=variance, complete=self._build_complete()
        )

    @cached_property
    def random_effect_variance(self) -> AbsorbedEffectVariance:
        random = self.fit.predictor.random
        with limit_blas_threads():
            return AbsorbedEffectVariance.from_random_effects(
                self.model, self._compute_fixed_eta(), random
            )

    @cached_property
    def _equalities(self) -> list[Equalities]:
        return [
            Equalities.from_equations(eq, self.model.model_matrix) for eq in get_equations(self.fit)
        ]

    @cached_property
    def _undersmoothed(self) -> UnconstrainedModel:
        """The model with reduced penalties.

        Near an equality constraint the variance vanishes but the smoothing bias does not; the
        difference from an undersmoothed fit estimates it. A term with an adaptive basis is
        undersmoothed too, to account for the variance of selecting the basis.
        """
        shaped = self.model.model_matrix.term_indices >= 0
        has_equality = any(equality.matrix[:, shaped].any() for equality in self._equalities)
        return self.model.undersmooth(_UNDERSMOOTHING_FACTOR if has_equality else 1.0)

    def _build_complete(self) -> CompleteCaseIntercept | None:
        codes, robust = get_complete_case_codes(self.design), self.cov_type != "classical"
        if (codes < 0).all():
            return None
        with limit_blas_threads():
            return CompleteCaseIntercept.from_model(
                self.model, self.random_effect_variance, codes, robust
            )

    def _compute_fixed_eta(self) -> Array:
        """Return ``eta`` ``(row_count,)`` minus the offset and the random effects."""
        inputs = self.sample.inputs
        eta = self.fit.fitted - inputs.offset - self.fit.predictor.sum_random_effects(inputs)
        return self.model.bound_model.whiten(eta)
