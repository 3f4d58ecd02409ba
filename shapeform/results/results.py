"""The public interface of a fitted model: statistics and reports here, the rest in its bases."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from shapeform.errors import abbreviate_calls, check_alpha, check_choice, translate_memory_error
from shapeform.inference.hypotheses import score_tests
from shapeform.inference.hypotheses.score_tests import TestResult
from shapeform.results.analysis import get_scales, require_training_data
from shapeform.results.classes import ClassResults
from shapeform.results.coefficients import CoefficientResults
from shapeform.results.contributions import ContributionResults
from shapeform.results.diagnosis import Diagnosis, build_diagnosis
from shapeform.results.document import Document
from shapeform.results.draws import DrawResults
from shapeform.results.exports import ExportResults, get_fill_values
from shapeform.results.margins import MarginsResults
from shapeform.results.summary import build_summary
from shapeform.results.survival import SurvivalResults
from shapeform.results.terms import LinearTerm, RandomTerm, ShapedTerm, build_terms, find_term_index
from shapeform.results.zero_tests import run_deviation_test, run_zero_test

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _delegate(name: str) -> Any:
    return property(lambda self: getattr(self.state.statistics, name))


class Results(
    CoefficientResults,
    DrawResults,
    ContributionResults,
    MarginsResults,
    SurvivalResults,
    ClassResults,
    ExportResults,
):
    """A certified fit. Names follow statsmodels, and inference runs only when first asked for.

    Attributes
    ----------
    graph : ModelGraph
    certificate : Certificate
    instruments : Diagnostics or None
        The ``strength`` of any instruments, and their ``overidentification`` test.
    alpha_std_err : float or None
        The standard error of ``negbin``'s alpha or ``beta``'s phi, if that was estimated.
    ar1 : float or None
        Under ``ar1=``, the noise's correlation at the most frequent interval between rows.
    fvalue, f_pvalue : float
        The F test of all slopes being zero; NaN with shaped terms, which have ``test``.
    nobs, ssr, rsquared, rsquared_adj, df_model, df_resid, scale, llf, aic, bic, deviance, cov_type
        As in statsmodels.
    """

    rsquared, rsquared_adj = _delegate("rsquared"), _delegate("rsquared_adj")
    df_model, df_resid, scale = _delegate("df_model"), _delegate("df_resid"), _delegate("scale")
    llf, aic, bic = _delegate("llf"), _delegate("aic"), _delegate("bic")
    centered_tss, ess, mse_resid = _delegate("centered_tss"), _delegate("ess"), _delegate("scale")
    deviance, null_deviance = _delegate("deviance"), _delegate("null_deviance")
    loss = property(lambda self: str(self.state.metadata.loss))
    rsquared_within = _delegate("rsquared_within")
    nobs = property(lambda self: self.state.metadata.nobs)
    ssr = property(lambda self: self.state.metadata.ssr)
    cov_type = property(lambda self: self.state.metadata.cov_type)
    use_t = property(lambda self: self.state.covariance.use_t)
    fvalue = property(lambda self: self.state.overall_test.statistic)
    f_pvalue = property(lambda self: self.state.overall_test.pvalue)
    certificate = property(lambda self: self.state.certificate)
    instruments = property(lambda self: self.state.instruments)
    alpha_std_err = property(lambda self: self.state.alpha_std_err)

    @property
    def ar1(self) -> float | None:
        noise = self.state.metadata.ar1
        return noise.correlation if noise else None

    def __repr__(self) -> str:
        return f"<Results of {abbreviate_calls(self.graph.text)}, on {self.nobs:,} rows>"

    @property
    def fills(self) -> pd.Series:
        """The value imputed for each column under ``missing="indicator"``."""
        return pd.Series(get_fill_values(self.state.design), dtype=object)

    @cached_property
    def terms(self) -> list[LinearTerm | ShapedTerm | RandomTerm]:
        """The terms in formula order, without the intercept."""
        return build_terms(self.state)

    @translate_memory_error("this test")
    def test(self, kind: str = "curvature", term: int | str | None = None) -> TestResult:
        """Test a term, given by position or text; the first shaped one by default.

        ``"zero"``: does it matter at all? This takes any term, and the others a shaped one.
        ``"curvature"``: is it more than multilinear? ``"interaction"``: is it more than additive?
        ``"shape"``: do the data contradict its declared shape? ``"groups"``: do the functions of
        the levels of ``by=`` differ by more than constants?
        """
        check_choice("test", kind, score_tests.KINDS)
        index = find_term_index(self.graph, term, linear=kind == "zero")
        if kind == "zero":
            return run_zero_test(self.state, index)
        analysis = require_training_data(self.state, "test")
        if kind == "groups" and analysis.shaped_terms[index].pooled_by:
            return run_deviation_test(analysis, index)
        return analysis.run_score_test(kind, index)

    @translate_memory_error("the summary")
    def summary(self, alpha: float = 0.05, exponentiate: bool = False) -> Document:
        """The fit as statsmodels would show it: text, HTML in a notebook, or ``.as_latex()``.

        With ``exponentiate`` the coefficients are shown as odds, rate or hazard ratios.
        """
        return build_summary(self.state, alpha, exponentiate)

    @translate_memory_error("the diagnostics")
    def diagnose(self, alpha: float = 0.05) -> Diagnosis:
        """Check the fit, and say what to do about each finding; ``.table`` has the figures.

        ``alpha`` bounds the probability that any test flags a correct model.
        """
        return build_diagnosis(require_training_data(self.state, "diagnose"), alpha)

    def plot(
        self,
        kind: str | None = None,
        term: int | str | None = None,
        ax: Any = None,
        scale: str = "link",
        alpha: float = 0.05,
        simultaneous: bool = False,
        covariates: Any = None,
        data: Any = None,
        reference: Any = None,
    ) -> "Figure":
        """Draw one term, or all that support this kind of plot.

        Parameters
        ----------
        kind : str, optional
            Of a term: curves, slopes, contour, surface, cells, effects or path. Of the model:
            residuals, importances, calibration or lift.
        term : int or str, optional
            Its position, text or kind.
        ax : Axes or a list of them, optional
            Where to draw, with one for each panel.
        scale : {"link", "response", "original"}
            ``"link"`` shows a term's centered effect, unless a condition reads ``fit``. Then it
            shows the prediction, as the others do, through every term that reads the covariate.
        alpha : float
            One minus the confidence level of the bands.
        simultaneous : bool
            Let each band cover its whole curve at once.
        covariates : list, optional
            The covariates to draw, each a name or a pair such as ``"age:region"``.
        data : DataFrame, optional
            Rows with the response, for calibration and lift; the training rows by default.
        reference : dict, optional
            Draw odds, rate or hazard ratios along these covariates, relative to these values.
        """
        from shapeform.results import plots

        get_scales(self.state).get_label(scale)
        check_alpha(alpha)
        index = None if term is None else find_term_index(self.graph, term, random=True)
        options = plots.PlotOptions(scale, alpha, simultaneous)
        return plots.plot_fit(self.state, kind, index, ax, options, covariates, data, reference)
