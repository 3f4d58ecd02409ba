"""Linear coefficients and fixed effects, labeled and in original units."""

from functools import cached_property

import numpy as np
import pandas as pd

from shapeform.arrays import Array, to_dense
from shapeform.data.design import Design
from shapeform.data.effects import Effect
from shapeform.errors import translate_memory_error
from shapeform.formula.graph import Product, format_product
from shapeform.inference.covariance.complete_case_intercept import get_complete_case_effects
from shapeform.inference.hypotheses import wald
from shapeform.inference.hypotheses.score_tests import TestResult
from shapeform.results.analysis import FitState, get_raw_coefficients
from shapeform.results.base import ResultsBase

_ZERO_RTOL = 1e-12  # solver error in a constrained zero, relative to the largest contribution


class CoefficientResults(ResultsBase):
    """The linear coefficients of `Results`, their inference, and the fixed effects."""

    @cached_property
    def params(self) -> pd.Series:
        """The linear coefficients in original units; NaN where they are not identified."""
        state, design = self.state, self.state.design
        keys = [(-1, "Intercept")] * design.graph.reports_intercept
        keys += [(column.term_index, column.name) for column in design.columns]
        aliased = [key in state.metadata.collinearity.lost for key in keys]
        values = design.params_transform @ np.where(
            aliased, np.nan, _get_reported_coefficients(state)
        )
        if design.graph.constraints and len(values):
            values = np.where(np.abs(values) <= _compute_zero_tolerance(state), 0.0, values)
        return pd.Series(values, [name for _, name in keys])

    @property
    def intercept(self) -> float:
        """The constant of the linear predictor, also under fixed effects, where ``params`` has none."""
        design, predictor = self.state.design, self.state.predictor
        constant = predictor.intercept + get_complete_case_effects(design, predictor.random).sum()
        coefficients = np.append(constant, predictor.coefficients)
        return float((design.reparameterization.params_transform @ coefficients)[0])

    @property
    def fixed_effects(self) -> dict[str, pd.Series]:
        """Each factor's effects, centered. They depend on any arbitrary choice among collinear columns."""
        design = self.state.design
        factors = zip(
            design.graph.effects, design.effects, self.state.predictor.effects, strict=True
        )
        return {
            format_product(product): pd.Series(values, build_level_index(design, product, effect))
            for product, effect, values in factors
        }

    def cov_params(self) -> pd.DataFrame:
        factor, _ = self._factor_and_df
        return pd.DataFrame(factor @ factor.T, self.params.index, self.params.index)

    @property
    def bse(self) -> pd.Series:
        return pd.Series(self._compute_std_errors(), self.params.index)

    @property
    def tvalues(self) -> pd.Series:
        errors = self._compute_std_errors()
        if self.graph.constraints:  # a coefficient that equalities fix cannot be tested
            errors[errors == 0] = np.nan
        with np.errstate(all="ignore"):
            return pd.Series(self.params.to_numpy() / errors, self.params.index)

    @property
    def pvalues(self) -> pd.Series:
        _, df = self._factor_and_df
        pvalues = self.state.covariance.compute_pvalues(self.tvalues.to_numpy(), df)
        return pd.Series(pvalues, self.params.index)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """The ``1 - alpha`` confidence limits of ``params``."""
        _, df = self._factor_and_df
        critical_values = self.state.covariance.compute_critical_values(alpha, df)
        with np.errstate(all="ignore"):
            offsets = np.outer(critical_values * self._compute_std_errors(), [-1, 1])
            return pd.DataFrame(self.params.to_numpy()[:, None] + offsets, self.params.index)

    def wald_test(self, restrictions: str) -> TestResult:
        """Test linear restrictions on the coefficients, such as ``"a = b, c = 0"``."""
        state, covariance = self.state, self.state.covariance
        matrix, targets = wald.parse_restrictions(restrictions, list(self.params.index))
        matrix = matrix @ state.design.params_transform
        raw, reported = get_raw_coefficients(state), _get_reported_coefficients(state)
        return wald.run_wald_test(
            covariance, raw, reported, matrix, targets, restrictions, covariance.use_t
        )

    def _compute_std_errors(self) -> Array:
        return np.asarray(np.linalg.norm(self._factor_and_df[0], axis=1))

    @cached_property
    @translate_memory_error("the standard errors")
    def _factor_and_df(self) -> tuple[Array, Array]:
        """A covariance factor ``(param_count, any)`` of ``params``, and their degrees of freedom."""
        covariance, transform = self.state.covariance, to_dense(self.state.design.params_transform)
        contrasts, factor = covariance.combine_coefficients(
            transform, get_raw_coefficients(self.state)
        )
        df = covariance.compute_df(contrasts, factor[:, -1])
        factor[np.isnan(self.params.to_numpy())] = np.nan
        return factor, df


def _get_reported_coefficients(state: FitState) -> Array:
    """Return the coefficients ``(param_count,)`` of ``state`` with the complete-case intercept."""
    values = get_raw_coefficients(state)
    values[:1] += get_complete_case_effects(state.design, state.predictor.random).sum()
    return values


def _compute_zero_tolerance(state: FitState) -> Array:
    """Return the magnitude ``(param_count,)`` below which each parameter is numerically zero."""
    support, intercept = state.support, [1.0] * state.design.graph.reports_intercept
    scales = np.append(intercept, np.maximum(np.abs(support.low), np.abs(support.high)))
    term_values = [extent.heights for extent in support.term_supports.values()]
    max_value = np.abs(np.concatenate([get_raw_coefficients(state) * scales, *term_values])).max()
    tolerance = _ZERO_RTOL * max_value / np.where(scales > 0, scales, 1)
    return np.asarray(abs(state.design.params_transform) @ tolerance)


def build_level_index(design: Design, product: Product, effect: Effect) -> pd.Index:
    """Return the level labels of ``effect``, with one index level per factor of ``product``."""
    labels = effect.get_labels([design.get_type(node) for node in product])
    index = pd.MultiIndex.from_arrays(labels, names=[node.label for node in product])
    return index if len(product) > 1 else index.get_level_values(0)
