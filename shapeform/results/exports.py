"""Validate export arguments and pass the fitted state to the exporters."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from shapeform.data.dates import MISSING_LEVEL, Level
from shapeform.data.design import Design
from shapeform.data.linear import get_linear_factors
from shapeform.errors import ConfigError, check_choice, translate_memory_error
from shapeform.export import files
from shapeform.formula.functions import get_input_columns, unwrap_factor
from shapeform.formula.nodes import Call, Column, Node
from shapeform.losses.links import IDENTITY
from shapeform.losses.ordinal import Ordinal
from shapeform.results.analysis import FitState, get_scales, make_snapshot
from shapeform.results.base import ResultsBase

if TYPE_CHECKING:
    import cvxpy


class ExportResults(ResultsBase):
    """The export of `Results` to SQL, CVXPY and files."""

    def to_sql(
        self,
        table: str | Sequence[str],
        dialect: str | None = None,
        keep: Sequence[str] = (),
        scale: str = "response",
        unseen: str = "nan",
    ) -> str:
        """A query that gives a ``prediction`` for each row of a database table.

        Under ``loss="ordinal"`` it also gives the probability of each class, unless ``scale="link"``.

        Parameters
        ----------
        table : str or tuple of str
            Its name, in which a dot follows a schema, or the parts of that name.
        dialect : str, optional
            Any that sqlglot knows, such as ``"sqlite"``, ``"duckdb"`` or ``"postgres"``. Without
            one, the query runs unchanged on those three.
        keep : list of str
            Columns to select beside the prediction, such as a key.
        scale : {"response", "original", "link"}
            As in `predict`.
        unseen : {"nan", "average"}
            As in `predict`. A row that cannot be predicted gets NULL.

        Examples
        --------
        >>> import duckdb, shapeform as sf
        >>> sql = sf.fit("y ~ x", {"x": [0, 1, 2], "y": [1, 3, 5]}).to_sql("new")
        >>> round(duckdb.execute(f"WITH new AS (SELECT 10 AS x) {sql}").fetchone()[0], 9)
        21.0
        """
        return to_sql({"prediction": self.state}, table, dialect, keep, scale, unseen)

    def to_expression(self, tolerance: float = 1e-3, /, **columns: Any) -> "cvxpy.Expression":
        """The linear predictor as a convex or concave CVXPY expression.

        Parameters
        ----------
        tolerance : float
            The maximum error of the piecewise linear approximation to a smooth curve, relative to
            its range on the training data. Positional, since any keyword could name a column.
        **columns
            For each column that the model reads, a value, or an affine CVXPY expression.

        Examples
        --------
        >>> import cvxpy as cp, shapeform as sf
        >>> res = sf.fit("y ~ tc(x, smooth=none)", {"x": [0, 1, 2], "y": [0, 2, 1]})
        >>> x = cp.Variable()
        >>> best = cp.Problem(cp.Maximize(res.to_expression(x=x))).solve()
        >>> round(float(best), 6), round(float(x.value), 6)
        (2.0, 1.0)
        """
        from shapeform.export.convex import build_expression

        rmse = math.sqrt(self.state.metadata.ssr / self.state.metadata.nobs)
        return build_expression(self.state.design, self.state.predictor, columns, tolerance, rmse)

    @translate_memory_error("the saved model")
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as JSON for `shapeform.load`."""
        files.write_model(make_snapshot(self.state), path)


def to_sql(
    states: Mapping[str, FitState],
    table: str | Sequence[str],
    dialect: str | None,
    keep: Sequence[str],
    scale: str,
    unseen: str,
) -> str:
    """Return a query with one column per entry of ``states``; see `Results.to_sql` for the rest."""
    from shapeform.export import sql

    check_choice("unseen", unseen, ("nan", "average"))
    keep = [keep] if isinstance(keep, str) else keep
    if not isinstance(keep, Iterable):
        raise ConfigError(f"keep must list the names of columns, not {keep!r}")
    # Column names are case-insensitive in some engines.
    if reserved := [name for name in keep if str(name).lower() in states]:
        raise ConfigError(
            f"keep cannot include {reserved.pop()!r}, which is the name of the result"
        )
    query = sql.Query(table, dialect)
    columns = {name: query.select_column(name) for name in keep}
    for name, state in states.items():
        scales = get_scales(state)
        scales.get_label(scale)
        loss = scales.loss
        link = IDENTITY if scale == "link" or isinstance(loss, Ordinal) else loss.link
        mean = sql.build_prediction(query, state.design, state.predictor, link, unseen == "average")
        if scale == "original" and scales.log_transform:
            log_base, shift = scales.log_transform
            power = sql.build_exp(query.bind_value(log_base * mean))
            mean = power * scales.smearing - shift
        columns[name] = mean
        if isinstance(loss, Ordinal) and scale != "link":
            columns[name], probabilities = sql.build_class_columns(query, loss, mean)
            if reserved := [kept for kept in keep if kept in loss.probability_names]:
                raise ConfigError(f"keep cannot include {reserved[0]!r}, which names a probability")
            columns |= dict(zip(loss.probability_names, probabilities))
    return query.render_sql(columns)


def get_fill_values(design: Design) -> dict[str, Level]:
    """Return the imputed value of each column of ``design``. A pure factor may need none."""
    graph, linear = design.graph, get_linear_factors(design.graph)
    factors = [node for text, node in linear.items() if text in design.levels]
    factors += [term.by for term in graph.shaped if term.by]
    factors += [node for product in graph.effects for node in product]
    numeric = [node for text, node in linear.items() if text not in design.levels]
    numeric += [node for term in graph.shaped for node in term.covariates]
    numeric += [n for n in [*factors, *graph.groupings] if not isinstance(unwrap_factor(n), Column)]
    numeric += filter(None, [design.offset])
    as_values = {column.name for column in get_input_columns(*filter(_reads_values, numeric))}
    as_factors = {column.name for column in get_input_columns(*filter(_reads_values, factors))}
    return {
        name: fill.typical if name in as_values else fill.level
        for name, fill in design.fills.items()
        if name in as_values or (name in as_factors and fill.level != MISSING_LEVEL)
    }


def _reads_values(node: Node) -> bool:
    return not (isinstance(node, Call) and node.function == "isna")
