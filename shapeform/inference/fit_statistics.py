"""Goodness-of-fit statistics: deviance, R-squared, degrees of freedom, AIC and BIC."""

from dataclasses import dataclass

import numpy as np

from shapeform.arrays import Array
from shapeform.data.design import Design
from shapeform.data.sample import Sample
from shapeform.design.bound_model import build_fixed_effects
from shapeform.estimation.pipeline import Fit
from shapeform.inference.serial_noise import compute_whitened_statistics
from shapeform.linalg.residualizer import Residualizer
from shapeform.losses import Loss

# Meyer and Woodroofe (2000): a knot that the data chose costs more than a fixed column.
_DF_PER_KNOT = 1.5
_EDF_DECIMALS = 8  # removes the rounding error of a trace that is an integer


@dataclass(frozen=True)
class FitStatistics:
    """Named as in statsmodels; NaN where there is no valid figure.

    ``rsquared`` is the fraction of the deviance (or pinball loss) that the fit removes.
    ``pearson_dispersion`` is the estimate for counts and proportions, whose ``scale`` is one.
    """

    rsquared: float
    rsquared_adj: float
    df_model: float
    df_resid: float
    scale: float
    llf: float
    aic: float
    bic: float
    deviance: float
    null_deviance: float
    centered_tss: float
    ess: float
    rsquared_within: float
    pearson_dispersion: float | None = None

    @classmethod
    def from_fit(cls, design: Design, loss: Loss, sample: Sample, fit: Fit) -> "FitStatistics":
        """Return the statistics of ``fit`` to ``sample``."""
        nobs, weights, y = len(sample), sample.weights, sample.response
        deviance = float(weights @ loss.compute_deviance(y, fit.fitted))
        null = _compute_null_deviance(loss, sample)
        is_centered = fit.has_constant or not loss.is_quadratic
        total = null if is_centered else float(weights @ (y - sample.inputs.offset) ** 2)
        edf = fit.compute_edf()
        shaped = sum(edf.values())
        smooth = sum(
            edf[name]
            for name, term_index in fit.block_terms.items()
            if fit.predictor.terms[term_index].functions[0].is_penalized
        )
        # As in fixest, each effect costs its levels less one, even if the panel is disconnected.
        effects = () if loss.is_stratified else design.effects
        rank: float = fit.rank + sum(len(effect.combinations) - 1 for effect in effects)
        rank -= round(sum(fit.compute_edf_reductions().values()), _EDF_DECIMALS)
        random_edf = sum(effect.edf for effect in fit.predictor.random)
        total_edf = rank + random_edf + shaped
        # A search over planes costs far more than their parameters, by an unknown amount.
        validity = np.nan if any(term.traits.is_nonconvex for term in design.graph.shaped) else 1.0
        trials = loss.get_trial_counts(y, weights)
        squares = loss.profile(y, fit.fitted, weights).compute_pearson_squares(y, fit.fitted)
        pearson = (weights if trials is None else trials) @ squares
        scale_df = nobs - rank - random_edf - smooth - _DF_PER_KNOT * (shaped - smooth)
        dispersion = float(validity * pearson / scale_df) if scale_df > 0 else np.nan
        scale = loss.dispersion or dispersion
        is_binary = loss.compute_boundary_sign(y).all()
        llf = loss.compute_log_likelihood(y, fit.fitted, weights, scale)
        if fit.smooth and sample.time_index:  # under a link there is only a quasi-likelihood
            arguments = fit.smooth.model, fit.fitted - sample.inputs.offset, scale_df
            scale, llf = (
                compute_whitened_statistics(*arguments) if loss.is_quadratic else (scale, np.nan)
            )
        if design.graph.instruments:  # such a fit maximizes no likelihood
            llf = np.nan
        ols_factor = 1.0 if loss.is_quadratic else np.nan
        within = (
            _compute_within_ss(design, sample) if design.effects and loss.is_quadratic else np.nan
        )
        parameter_count = total_edf + loss.parameter_count - loss.absorbs_intercept
        parameter_count += bool(sample.time_index)
        return cls(
            1 - deviance / total if total else np.nan,
            1 - ols_factor * dispersion * (nobs - fit.has_constant) / total if total else np.nan,
            total_edf - fit.has_constant,
            max(0.0, nobs - (parameter_count if loss.absorbs_intercept else total_edf)),
            scale,
            llf,
            float(validity * (2 * parameter_count - 2 * llf)),
            float(validity * (np.log(nobs) * parameter_count - 2 * llf)),
            deviance,
            null,
            ols_factor * null,
            ols_factor * (total - deviance),
            1 - deviance / within if within else np.nan,
            dispersion if loss.dispersion and not is_binary else None,
        )


def compute_term_edf(design: Design, fit: Fit, has_fixed_intercept: bool) -> Array:
    """Return the edf ``(term_count,)`` of each term in ``fit``, with its unpenalized columns.

    The intercept counts as one, or as zero if ``has_fixed_intercept``.
    """
    term_edf = np.array(
        [fit.unpenalized_terms.count(i) for i in range(len(design.graph.terms))], float
    )
    edf = fit.compute_edf()
    for name, term_index in fit.block_terms.items():
        term_edf[term_index] += edf[name]
    reductions, weights = fit.compute_edf_reductions(), np.zeros(len(term_edf))
    remainder = reductions.pop(-1, 0.0) - has_fixed_intercept
    for term_index, reduction in reductions.items():
        term_edf[term_index] -= reduction
        weights[term_index] = abs(reduction)
    # The rest of the intercept's reduction belongs to the terms that the constraints involve.
    weights[list(fit.block_terms.values())] += 1
    if weights.any():
        term_edf = np.maximum(term_edf - remainder * weights / weights.sum(), 0)
    term_edf[list(design.graph.random)] = [effect.edf for effect in fit.predictor.random]
    for column, coefficient in zip(design.columns, fit.predictor.coefficients):
        term_edf[column.term_index] += bool(column.sign and coefficient)
    return term_edf


def _compute_within_ss(design: Design, sample: Sample) -> float:
    """Return the residual sum of squares of the model with only the fixed effects."""
    weights = sample.weights / sample.weights.sum()
    response = sample.response - sample.inputs.offset
    effects = build_fixed_effects(design, sample.inputs)
    projection = Residualizer(np.ones((len(sample), 1)), weights, True, effects)
    residual = projection.residualize(projection.sqrt_weights * (response - weights @ response))
    return float(residual @ residual * sample.weights.sum())


def _compute_null_deviance(loss: Loss, sample: Sample) -> float:
    """Return the deviance of the model with only a constant and the offset."""
    y, offset, weights = sample.response, sample.inputs.offset, sample.weights
    eta = offset + loss.fit_intercept(y, offset, weights)
    return float(weights @ loss.profile(y, eta, weights).compute_deviance(y, eta))
