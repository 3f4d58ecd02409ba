"""Inverse prediction: the extrema and level crossings of the prediction along one column.

An interval inverts the pointwise test that the slope is zero, or that the prediction equals the
level, around the estimate. For a line or a parabola this is Fieller's interval.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import brentq

from shapeform.arrays import Array, to_dense
from shapeform.data.design import get_group_key
from shapeform.data.frames import Table, Values
from shapeform.errors import ConfigError, DataError
from shapeform.formula import TermSpec
from shapeform.formula.cycles import get_column_period
from shapeform.formula.functions import get_input_columns
from shapeform.formula.nodes import Column, Node
from shapeform.inference.covariance.direction_violation import sum_shifts
from shapeform.inference.marginal_effects import MarginalEffects
from shapeform.inference.perturbations import build_difference
from shapeform.inference.simultaneous_bands import invert_band

_GRID_SIZE = 500  # evenly spaced, and as many again at quantiles
_ZERO_RTOL = 1e-9  # relative to the curve's range: a smaller difference is rounding error
_ROOT_RTOL = 1e-12  # relative to the grid spacing
_REFINEMENTS, _SUBGRID_SIZE = 7, 41  # each refinement shrinks the bracket 20-fold

# Location, kind, and lower and upper confidence limits.
Point = tuple[float, str, float, float]
Record = dict[str, Any]  # a row of the table of points
_UNIDENTIFIED: Point = (np.nan, "not identified", np.nan, np.nan)
_NO_POINT: Point = (np.nan, "none", np.nan, np.nan)
_POINT_COLUMNS = ["at", "kind", "ci_lower", "ci_upper", "note"]
_OPEN_NOTES = (
    "",
    "open below: ci_lower is the training minimum",
    "open above: ci_upper is the training maximum",
    "open on both sides: the limits are the training range",
)


@dataclass(frozen=True)
class Profile:
    """The range of the training ``values`` of a column, with every other as in ``reference_row``.

    ``is_level`` says whether the profile is that of a level of ``by=``.
    """

    effects: MarginalEffects
    name: str
    values: Array
    reference_row: dict[str, Values]
    is_level: bool

    @cached_property
    def period(self) -> float:
        """The period of the prediction along the column, or 0 if it has none."""
        return get_column_period(self.effects.design.expressions, Column(self.name))

    @cached_property
    def grid(self) -> Array:
        if self.period:  # the first period, with a margin for the intervals at its ends
            return self.values.min() + self.period * np.linspace(-0.5, 1.5, 2 * _GRID_SIZE)
        values, probabilities = self.values, np.linspace(0, 1, _GRID_SIZE)
        return np.union1d(
            np.linspace(values.min(), values.max(), _GRID_SIZE), np.quantile(values, probabilities)
        )

    def find_turning_points(self, alpha: float) -> list[Record]:
        """Return the peaks and troughs, with ``1 - alpha`` intervals."""
        effects, grid, covariance = self.effects, self.grid, self.effects.covariance
        interior = self._build_table(grid[1:-1])
        slopes, gradient, eta, se = effects.compute_effects(
            interior, build_difference(effects.table, interior, self.name)
        )
        if not covariance.is_identified(gradient).all():
            return self._build_records([_UNIDENTIFIED])
        # The endpoints have no slope estimate, so an interval can extend to them.
        slopes = np.pad(slopes, 1)
        margin = np.pad(covariance.compute_half_widths(gradient, eta, se, alpha), 1, mode="edge")
        curve, points = self._predict_eta(grid), []
        for before, after, sign in _find_sign_changes(np.diff(curve), _ZERO_RTOL * np.ptp(curve)):
            location = self._locate_extremum(grid[before], grid[after + 1], sign)
            limits = invert_band(grid, sign * slopes - margin, sign * slopes + margin, location)
            points.append((location, "peak" if sign > 0 else "trough", *limits))
        return self._build_records(points)

    def find_crossings(self, level: float, alpha: float) -> list[Record]:
        """Return where the prediction crosses ``level``, with ``1 - alpha`` intervals."""
        effects, grid, covariance = self.effects, self.grid, self.effects.covariance
        inputs = effects.build_inputs(self._build_table(grid))
        eta = effects.predictor(inputs)
        gradient = to_dense(covariance.basis.build_model_matrix(inputs))
        if not covariance.is_identified(gradient - gradient[:1]).all():
            return self._build_records([_UNIDENTIFIED])
        values = eta - inputs.offset - effects.predictor.sum_random_effects(inputs)
        identity = sparse.eye_array(len(grid))
        gradient, values, se = effects.separate_absorbed_effects(gradient, values, inputs, identity)
        if self.is_level and not covariance.is_identified(gradient).any():
            return self._build_records(
                [_UNIDENTIFIED]
            )  # fixed effects absorb the level's intercept
        if covariance.thresholds and not effects.is_link_scale:
            gradient, values, se = covariance.thresholds.split_predictions(
                gradient, values, se, eta
            )
        margin = covariance.compute_half_widths(gradient, values, se, alpha)
        shifts = sum_shifts(covariance.violations, inputs.covariates, inputs.groups, len(grid))
        margins = margin + covariance.monotone_weight * shifts
        limit_curves = [effects.scale(limit)[0] for limit in (eta - margins[0], eta + margins[1])]
        curve, points = effects.scale(eta)[0], []

        def compute_excess(location: float) -> float:
            return float(effects.scale(self._predict_eta(np.array([location])))[0][0] - level)

        for before, after, sign in _find_sign_changes(curve - level, _ZERO_RTOL * np.ptp(curve)):
            low, high = grid[before], grid[after]
            location = brentq(compute_excess, low, high, xtol=_ROOT_RTOL * (high - low))
            band = [sign * (limit - level) for limit in limit_curves]
            limits = invert_band(grid, np.minimum(*band), np.maximum(*band), location)
            points.append((location, "falling" if sign > 0 else "rising", *limits))
        return self._build_records(points)

    def _locate_extremum(self, low: float, high: float, sign: float) -> float:
        """Return the maximizer of ``sign * eta`` in ``[low, high]``; on a plateau, the leftmost."""
        for _ in range(_REFINEMENTS):
            fine = np.linspace(low, high, _SUBGRID_SIZE)
            best = int((sign * self._predict_eta(fine)).argmax())
            low, high = fine[max(best - 1, 0)], fine[min(best + 1, _SUBGRID_SIZE - 1)]
        return (low + high) / 2

    def _build_table(self, grid: Array) -> Table:
        first = np.zeros(len(grid), dtype=int)
        repeated = {name: column[first] for name, column in self.reference_row.items()}
        return Table(repeated | {self.name: grid}, pd.RangeIndex(len(grid)))

    def _predict_eta(self, grid: Array) -> Array:
        return self.effects.predictor(self.effects.build_inputs(self._build_table(grid)))

    def _build_records(self, points: list[Point]) -> list[Record]:
        if self.period:
            start = self.values.min()
            points = [p for p in points if not (p[0] < start or p[0] >= start + self.period)]
        records = []
        for location, kind, lower, upper in points or [_NO_POINT] * self.is_level:
            note = _OPEN_NOTES[(lower == self.grid[0]) + 2 * (upper == self.grid[-1])]
            records.append(dict(zip(_POINT_COLUMNS, (location, kind, lower, upper, note))))
        return records


def tabulate_profiles(
    effects: MarginalEffects,
    names: list[str],
    at: Any,
    find_points: Callable[[Profile], list[Record]],
) -> pd.DataFrame:
    """Apply ``find_points`` along each of ``names``, for each ``at`` setting and ``by=`` level."""
    typical = {name: get_typical_value(values) for name, values in effects.table.columns.items()}
    frames = []
    for name in names:
        if isinstance(effects.table.columns[name], pd.Categorical):
            raise DataError(f"{name} is not numeric, so there is no curve along it")
        records, columns = [], {"wrt": None}
        for setting, row in effects.expand_settings(at, Table(typical, pd.RangeIndex(1))):
            if name in setting:
                raise ConfigError(f"at cannot set {name}, because wrt={name!r} varies it")
            for labels, profile in _build_profiles(effects, name, row, set(setting)):
                labels |= {f"at {column}": value for column, value in setting.items()}
                records += [{"wrt": name} | labels | point for point in find_points(profile)]
                columns |= dict.fromkeys(labels)
        frame = pd.DataFrame(records, columns=[*columns, *_POINT_COLUMNS])
        for column in ("at", "ci_lower", "ci_upper"):
            frame[column] = effects.design.get_type(name).decode_values(frame[column].astype(float))
        frames.append(frame)
    table = pd.concat(frames, ignore_index=True)
    table = table[[*table.columns.drop(_POINT_COLUMNS), *_POINT_COLUMNS]]
    return table if any(table["note"]) else table.drop(columns="note")


def _build_profiles(
    effects: MarginalEffects, name: str, row: Table, specified: set[str]
) -> Iterator[tuple[dict[str, Any], Profile]]:
    """A profile, and its labels, for each observed combination of levels that ``row`` allows.

    The levels are those of ``by=`` in the terms that read the column ``name``.
    """
    design, table, column = effects.design, effects.table, Column(name)
    factors: dict[int, Node] = {
        index: factor
        for index, term in enumerate(design.graph.terms)
        if isinstance(term, TermSpec) and (factor := term.by or term.pooled_by)
        if column in get_input_columns(*term.covariates)
        if column not in get_input_columns(factor)
    }
    sources = {source.name for source in get_input_columns(*factors.values())}
    effects = replace(effects, specified_columns=frozenset(specified | sources))
    values = table.columns[name]
    observed = np.flatnonzero(~np.isnan(values))
    if not factors:
        yield {}, Profile(effects, name, values[observed], row.columns, False)
        return
    random_indices = {term.product: j for j, term in enumerate(design.graph.random.values())}

    def encode_levels(rows: Table) -> Array:
        inputs = effects.build_inputs(rows)
        groups = inputs.groups
        return np.column_stack(
            [
                groups[i] if i in groups else inputs.random[:, random_indices[f,]]
                for i, f in factors.items()
            ]
        )

    is_pooled = not any(term.by in factors.values() for term in design.graph.shaped)
    levels = [
        design.get_type(node).decode_levels(
            design.levels.get(get_group_key(node)) or design.random[random_indices[node,]].levels[0]
        )
        for node in factors.values()
    ]
    codes = pd.DataFrame(encode_levels(table)[observed])
    groups = codes.groupby([*codes]).indices
    # A pooled curve is estimated over the whole range, wherever its level has rows.
    quantiles = np.quantile(values[observed], np.linspace(0, 1, _GRID_SIZE))
    match_count = 0
    for indices in (observed[groups[key]] for key in sorted(groups)):
        combination = codes.to_numpy()[np.searchsorted(observed, indices[0])]
        typical_row = _select_typical_row(table.take(indices), sorted(sources))
        reference = row.columns | {source: typical_row[source] for source in sources - specified}
        if (
            sources & specified
            and (encode_levels(Table(reference, row.index)) != combination).any()
        ):
            continue  # ``at`` selects another level
        triples = zip(factors.values(), levels, combination)
        labels = {f"by {node.label}": names[code] for node, names, code in triples}
        match_count += 1
        support = quantiles if is_pooled else values[indices]
        yield labels, Profile(effects, name, support, reference, True)
    if not match_count and is_pooled and sources <= specified:
        yield {}, Profile(effects, name, quantiles, row.columns, True)  # the common curve
    elif not match_count:
        raise DataError(f"no training row has the levels of {', '.join(sorted(sources))} in at")


def _select_typical_row(table: Table, names: list[str]) -> dict[str, Values]:
    """The median row in lexicographic order. Separate medians could fall in another level."""
    keys = [pd.factorize(table.columns[name], sort=True)[0] for name in names]
    return table.take(np.lexsort(keys)[[len(table) // 2]]).columns


def get_typical_value(values: Values) -> Values:
    """Return the median or mode of ``values`` ``(row_count,)``, as a column of one row."""
    if not isinstance(values, pd.Categorical):
        return np.nanquantile(values, [0.5], method="nearest")
    mode = np.bincount(values.codes + 1).argmax() - 1  # a missing value has the code -1
    return values[[np.argmax(values.codes == mode)]]


def _find_sign_changes(values: Array, atol: float) -> list[tuple[int, int, float]]:
    """Return the indices on either side of each sign change, and the sign before it."""
    nonzero, signs = np.flatnonzero(np.abs(values) > atol).tolist(), np.sign(values)
    return [(a, b, signs[a]) for a, b in zip(nonzero, nonzero[1:]) if signs[a] != signs[b]]
