"""2SLS first stage: replace each endogenous column by its projection on the instruments.

With that projection ``P``, the squared norms of ``P (y - X b)`` and of ``y - P X b`` differ by a
constant. So the second stage is an ordinary program, with its shapes, penalties and certificate.

An exogenous smooth term is a *control*. Its penalty keeps it from using the full span of its basis,
and the remainder would act as many weak instruments. The projection therefore omits what only those
columns explain, which gives the endogenous terms their estimates under unpenalized controls.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.interpolate import BSpline

from shapeform.arrays import Array, Matrix, to_dense
from shapeform.data.design import Design, Inputs
from shapeform.errors import DataError, format_list
from shapeform.linalg.residualizer import Residualizer
from shapeform.program.linear_blocks import FixedEffects

_DEGREE = 3  # cubic splines of the instruments
_MAX_KNOTS = 20  # empirical: trades flexibility against many-instrument bias
_MIN_INSTRUMENTS = 3  # with fewer, only the penalty would determine a term's curvature


class SmoothBasis(NamedTuple):
    """The ``basis_matrix`` ``(pattern_count, basis_size)`` of one level of a smooth term."""

    term_index: int
    basis_matrix: Matrix


class FirstStage:
    """The first stage of two-stage least squares, with one row per covariate pattern.

    ``endogenous`` has each endogenous linear column or covariate by name, ``exogenous`` the other
    columns, and ``excluded`` linearly independent columns of the instruments.
    """

    def __init__(
        self,
        design: Design,
        inputs: Inputs,
        instruments: Array,
        smooth: Mapping[str, SmoothBasis],
        weights: Array,
        effects: FixedEffects | None,
    ) -> None:
        graph, weights = design.graph, weights / weights.sum()
        self.is_endogenous = np.array(
            [col.term_index in graph.endogenous for col in design.columns], dtype=bool
        )
        columns = zip(design.columns, inputs.linear.T, self.is_endogenous)
        self.endogenous = {col.name: values for col, values, chosen in columns if chosen}
        curves = {
            name: term for name, term in smooth.items() if term.term_index in graph.endogenous
        }
        required = len(self.endogenous) + _MIN_INSTRUMENTS * len(curves)
        exogenous = [
            np.ones((len(weights), int(graph.intercept))),
            inputs.linear[:, ~self.is_endogenous],
        ]
        controls = [
            to_dense(term.basis_matrix) for name, term in smooth.items() if name not in curves
        ]
        splines: dict[str, Array] = {}
        for index in dict.fromkeys(term.term_index for term in curves.values()):
            codes = inputs.groups.get(index, np.zeros(len(weights), dtype=int))
            for code, name in enumerate(
                name for name in curves if curves[name].term_index == index
            ):
                level = codes == code
                self.endogenous[name] = inputs.covariates[index][:, 0] * level
                splines[name] = _expand_instruments(instruments, level)
                if code:
                    exogenous.append(level[:, None])
        self.exogenous, self.has_controls = np.hstack(exogenous + controls), bool(controls)
        if controls:
            self._with_controls = Residualizer(self.exogenous, weights, graph.intercept, effects)
            self._no_controls = Residualizer(
                np.hstack(exogenous), weights, graph.intercept, effects
            )

        def extend_exogenous(extra: Array) -> tuple[Residualizer, Array]:
            """Return the joint residualizer, and the ``extra`` columns that increase its rank."""
            span = Residualizer(
                np.hstack([self.exogenous, extra]), weights, graph.intercept, effects
            )
            kept = span.kept - self.exogenous.shape[1]
            return span, extra[:, kept[kept >= 0]]

        instruments = np.hstack(list(splines.values())) if curves else instruments
        self._projection, self.excluded = extend_exogenous(instruments)
        names, count = format_list(self.endogenous), self.excluded.shape[1]
        if count < required:
            advice = ". A curve needs an instrument with many values" if curves else ""
            raise DataError(
                f"too few instruments for {names}: it takes {required} column{'s' * (required > 1)} "
                f"beyond the exogenous terms and fixed effects, and they give {count}{advice}"
            )
        for name, basis in splines.items():
            if len(splines) > 1 and extend_exogenous(basis)[1].shape[1] < _MIN_INSTRUMENTS:
                raise DataError(
                    f"too few instruments for {name}: a curve needs an instrument with many "
                    "values on its own rows"
                )
        projected = self.project(np.column_stack(list(self.endogenous.values())))
        if extend_exogenous(projected)[1].shape[1] < len(self.endogenous):
            raise DataError(
                f"the instruments cannot identify {names}: what they predict is collinear with "
                "the other terms or the fixed effects"
            )

    def predict(self, values: Matrix) -> Array:
        """Return the fit of ``values`` ``(pattern_count, ...)`` on instruments and exogenous
        columns.
        """
        return _project(self._projection, to_dense(values))

    def project(self, values: Matrix) -> Array:
        """Return ``predict(values)``, less the part that only the controls explain."""
        values, fitted = to_dense(values), self.predict(values)
        if self.has_controls:
            fitted -= _project(self._with_controls, values) - _project(self._no_controls, values)
        return fitted

    def project_linear(self, linear: Array) -> Array:
        """Return ``linear`` ``(pattern_count, column_count)`` with its endogenous columns
        projected.
        """
        projected = linear.copy()
        if self.is_endogenous.any():
            projected[:, self.is_endogenous] = self.project(linear[:, self.is_endogenous])
        return projected


def _project(residualizer: Residualizer, values: Array) -> Array:
    sqrt_weights = residualizer.sqrt_weights
    center = sqrt_weights**2 @ values if residualizer.intercept else 0.0
    residuals = residualizer.residualize(np.multiply((values - center).T, sqrt_weights, order="C"))
    return values - (residuals / sqrt_weights).T


def _expand_instruments(instruments: Array, mask: Array) -> Array:
    """Expand each of ``instruments`` with over two values in cubic B-splines, zero outside
    ``mask``.

    The instruments divide a knot budget that grows as the cube root of the row count.
    """
    subset = instruments[mask]
    is_continuous = np.array([len(np.unique(column)) > 2 for column in subset.T], dtype=bool)
    count = int(min(_MAX_KNOTS, len(subset) ** (1 / 3)) / max(is_continuous.sum(), 1))
    columns = [subset[:, ~is_continuous]]
    for column in subset.T[is_continuous]:
        knots = np.unique(np.quantile(column, np.linspace(0, 1, count + 2)))
        padded = np.pad(knots, _DEGREE, mode="edge")
        columns.append(BSpline.design_matrix(column, padded, _DEGREE).toarray())
    splines = np.zeros((len(mask), sum(part.shape[1] for part in columns)))
    splines[mask] = np.hstack(columns)
    return splines
