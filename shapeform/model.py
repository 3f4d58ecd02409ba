"""Public entry points: bind a formula to data, and fit it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from shapeform import progress
from shapeform.data.sample import Sample, prepare_sample
from shapeform.design.bound_model import BoundModel
from shapeform.design.ensemble import EnsembleMember
from shapeform.errors import ConfigError, SeparationError, check_choice, translate_memory_error
from shapeform.estimation.multi_quantile import fit_noncrossing, prepare_noncrossing
from shapeform.estimation.nuisance_parameters import estimate_with_loss
from shapeform.estimation.pipeline import Fit, estimate_model, limit_blas_threads
from shapeform.formula import Linear, ModelGraph
from shapeform.inference.covariance.sandwich import COVARIANCE_TYPES
from shapeform.losses import Loss, parse_loss
from shapeform.losses.quantile import Quantile, parse_quantile_levels
from shapeform.results import Quantiles, Results
from shapeform.results.analysis import Analysis
from shapeform.terms import parse
from shapeform.validation.model_checks import build_checked_model, check_instrument_options
from shapeform.validation.separation import check_separation

if TYPE_CHECKING:
    import cvxpy
    import pandas

_MIN_ROBUST_SERIES = 20  # fewer are too few for a clustered sandwich (Cameron and Miller, 2015)


class Model:
    """A formula bound to data. The arguments are those of `fit`.

    Attributes
    ----------
    graph : ModelGraph
        The parsed formula.
    """

    @translate_memory_error("this model")
    def __init__(
        self,
        formula: str,
        data: Any,
        weights: Any = None,
        offset: str | None = None,
        loss: str = "squared",
        missing: str = "drop",
        cov_type: str | None = None,
        cluster: Any = None,
        seed: int = 0,
        ar1: str | None = None,
    ) -> None:
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise ConfigError(f"seed must be a whole number, 0 or more, not {seed!r}")
        if not isinstance(ar1, str | None):
            raise ConfigError(
                f"ar1 must be the name of a column of times, not {type(ar1).__name__}"
            )
        self.graph: ModelGraph = parse(formula)
        self._seed: int = int(seed)
        parsed_loss = parse_loss(loss)
        check_instrument_options(self.graph, parsed_loss, cov_type)
        with limit_blas_threads():
            design, sample = prepare_sample(
                self.graph,
                data,
                weights,
                offset,
                missing,
                cluster,
                parsed_loss.compute_boundary_sign,
                parsed_loss.is_stratified,
                ar1,
                parsed_loss.evaluate_response,
            )
        self.graph = design.graph  # includes any missing-value indicator terms
        sample = _drop_series_clusters(sample, cov_type)
        weighted, clustered = weights is not None, sample.clusters is not None
        self._cov_type = _resolve_cov_type(cov_type, self.graph, parsed_loss, weighted, clustered)
        is_robust_default = cov_type is None and self._cov_type != "classical"
        self._is_moderated = is_robust_default and not (parsed_loss.link.is_identity or ar1)
        with limit_blas_threads():
            self._bound_model: BoundModel = build_checked_model(design, sample, parsed_loss)

    @cached_property
    def _estimates(self) -> tuple[Fit, list[EnsembleMember]]:
        with limit_blas_threads(), progress.track_progress():
            return estimate_with_loss(self._bound_model, self._seed)

    def _is_separated(self) -> bool:
        try:
            with limit_blas_threads():
                check_separation(self._bound_model)
        except SeparationError:
            return True
        return False

    @translate_memory_error("this fit")
    def fit(self) -> Results:
        """Fit the model and return its `Results`."""
        estimates, members = self._estimates
        return self._build_results(estimates, members[0].model.unwhitened.loss)  # as estimated

    @translate_memory_error("this fit")
    def _fit_quantiles(self, taus: Sequence[float]) -> Quantiles:
        with limit_blas_threads(), progress.track_progress():
            model = prepare_noncrossing(self._bound_model, len(taus))
            losses = list(map(Quantile, taus))
            fits = fit_noncrossing(
                taus, [estimate_model(model.with_loss(loss), self._seed) for loss in losses]
            )
        return Quantiles(map(self._build_results, fits, losses))

    def _build_results(self, estimates: Fit, loss: Loss) -> Results:
        design, sample = self._bound_model.design, self._bound_model.sample
        return Results(
            Analysis(
                design, sample, loss, estimates, self._cov_type, self._seed, self._is_moderated
            )
        )

    def to_cvxpy(self) -> "cvxpy.Problem":
        """Return the fit as one CVXPY problem over its working sets, with variables named by term.

        Under least squares the optimal value is the unexplained fraction of the variance between
        covariate patterns, plus any penalties. Under a link the problem is the last IRLS iteration,
        and for a quantile a linear program with those penalties added.
        """
        from shapeform.export import cvxpy_problem

        self._check_cvxpy_support("to_cvxpy")
        return cvxpy_problem.to_cvxpy(self._estimates[1])

    def from_cvxpy(self, problem: "cvxpy.Problem") -> "pandas.DataFrame":
        """Return the terms of a solved ``problem`` from `to_cvxpy`, as ``predict_terms`` does for
        the training rows.

        If constraints on linear coefficients were added, this first completes column generation
        under them, and stores the restricted coefficients in their variables.
        """
        from shapeform.export import cvxpy_solution

        self._check_cvxpy_support("from_cvxpy")
        with limit_blas_threads():
            return cvxpy_solution.from_cvxpy(self._estimates[1], problem)

    def _check_cvxpy_support(self, method: str) -> None:
        if self.graph.instruments:
            raise ConfigError(f"{method} is not available with instruments")
        if self._bound_model.sample.time_index:
            raise ConfigError(f"{method} is not available with ar1=")

    def explain(self) -> str:
        """Return the model graph as text, with the column count of each term on these data."""
        model, notes = self._bound_model, {}
        for term_index, term in enumerate(self.graph.terms):
            blocks = [layout.block for layout in model.get_layouts(term_index).values()]
            unpenalized = sum(index == term_index for index, _ in model.names)
            signs = [
                column.sign for column in model.design.columns if column.term_index == term_index
            ]
            constrained = sum(sign != 0 for sign in signs) + sum(block.size for block in blocks)
            counts = {"free": unpenalized, "constrained": constrained}
            sizes = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
            notes[term.label] = [
                *(b.description for b in blocks[:1]),
                f"columns: {sizes or 'none'}",
            ]
        for j, (random_term, effect) in enumerate(
            zip(self.graph.random.values(), model.design.random)
        ):
            slope_count = model.inputs.slopes[j].shape[1] if random_term.slopes else 0
            column_count = len(effect.combinations) * (1 + slope_count)
            notes[random_term.label] = [f"columns: {column_count:,} penalised"]
        footer = f"# {len(model.sample):,} rows, {len(model.weights):,} of them distinct"
        return f"{self.graph.format_tree(notes)}\n{footer}"


def fit(
    formula: str,
    data: Any,
    weights: Any = None,
    offset: str | None = None,
    loss: str = "squared",
    missing: str = "drop",
    cov_type: str | None = None,
    cluster: Any = None,
    seed: int = 0,
    ar1: str | None = None,
) -> Results | Quantiles:
    """Fit a formula to data, and certify the fit.

    Parameters
    ----------
    formula : str
        Such as ``"log(wage) ~ tc(education, experience) + C(region)"``.
    data : DataFrame or dict of arrays
        The training data, which are not modified.
    weights : str or array of shape (row_count,), optional
        Precisions, as in weighted least squares. Rows of weight zero are dropped.
    offset : str, optional
        A column, or an expression such as ``"log(years)"``, added to the fit with coefficient one
        and read again at ``predict``.
    loss : str
        ``"squared"``, ``"binomial"``, ``"probit"``, ``"cloglog"``, ``"beta"``, ``"poisson"``,
        ``"negbin"``, ``"gamma"``, ``"huber"``, ``"ordinal"``, ``"cox"``, ``"tweedie(p)"`` or
        ``"quantile(q)"``. Several levels, as in ``"quantile(0.1, 0.5, 0.9)"``, give `Quantiles`
        that do not cross.
    missing : {"drop", "raise", "indicator"}
        Treatment of rows with a missing value in a column that the model uses. ``"indicator"``
        imputes a numeric column's median and adds a penalized indicator; a factor gains a level.
    cov_type : {"classical", "HC1", "HC3"}, optional
        HC3 by default with weights, a shaped term, a sign-constrained ``lin``, counts or a quantile
        (HC1 with fixed or random effects or instruments), and otherwise classical. With few events
        or rows, the default under a link is moderated toward the model-based variance.
    cluster : str, list of two str, or array of shape (row_count,), optional
        Clusters of dependent rows, used for standard errors, tests, intervals and folds.
    seed : int
        Seeds all random number generation.
    ar1 : str, optional
        A column of numbers or dates. The noise is first-order autoregressive in it, within each
        cluster. With fewer than 20 clusters, or another ``cov_type``, they only separate the series.

    Examples
    --------
    >>> data = {"x": [0, 1, 2, 3, 4], "y": [1, 4, 4, 6, 5]}
    >>> fit("y ~ tc(x, smooth=none)", data).fittedvalues.round(3).tolist()
    [1.0, 3.667, 4.667, 5.667, 5.0]
    """
    taus = parse_quantile_levels(loss)
    first_loss = f"quantile({taus[0]})" if taus else loss
    model = Model(formula, data, weights, offset, first_loss, missing, cov_type, cluster, seed, ar1)
    return model._fit_quantiles(taus) if taus else model.fit()


def _drop_series_clusters(sample: Sample, cov_type: str | None) -> Sample:
    """Return ``sample`` without its clusters if they only separate the series of ``ar1``."""
    if not sample.time_index or sample.clusters is None or cov_type == "cluster":
        return sample
    if sample.second_clusters is not None:  # rejected by `check_ar1_model`
        return sample
    is_robust = cov_type is None and sample.clusters.max() + 1 >= _MIN_ROBUST_SERIES
    return sample if is_robust else replace(sample, clusters=None, cluster_name=None)


def _resolve_cov_type(
    cov_type: str | None, graph: ModelGraph, loss: Loss, weighted: bool, clustered: bool
) -> str:
    """Validate ``cov_type`` and return it, or return the default if it is None."""
    has_signs = any(any(term.signs) for term in graph.terms if isinstance(term, Linear))
    if clustered:
        default = "cluster"
    # Fixed effects bias an estimated scale, on which classical errors rely.
    elif weighted or graph.shaped or has_signs or loss.robust or (graph.effects and loss.has_scale):
        default = "HC1" if graph.effects or graph.random or graph.instruments else "HC3"
    else:
        default = "classical"
    cov_type = "classical" if cov_type == "nonrobust" else cov_type or default  # statsmodels' name
    check_choice("cov_type", cov_type, COVARIANCE_TYPES)
    if (cov_type == "cluster") != clustered:
        message = "cluster= and cov_type='cluster' go together; leave cov_type out with clusters"
        raise ConfigError(message)
    if graph.effects and cov_type == "HC3":
        raise ConfigError("HC3 is not available with fixed effects; use HC1 or cluster=")
    return cov_type
