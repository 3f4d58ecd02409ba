"""The changes of one data column whose effects are slopes, elasticities and contrasts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from shapeform.data.design import Design
from shapeform.data.frames import Table, Values
from shapeform.errors import ConfigError, DataError
from shapeform.formula import TermSpec
from shapeform.formula.nodes import Column
from shapeform.inference.column_usage import classify_usage, get_ordered_levels

_STEP = 1e-6  # half-width of a central difference, in standard deviations of the column
# Relative to the value: rounding dominates a smaller step, a logarithm's curvature a larger one.
_MIN_STEP, _MAX_STEP = 1e-12, 1e-4


@dataclass(frozen=True)
class Perturbation:
    """A change of ``column`` from ``low`` to ``high``; ``multiplier`` scales its effect."""

    column: str
    kind: str
    low: Values
    high: Values
    multiplier: Any = 1.0

    @property
    def is_derivative(self) -> bool:
        return self.kind in ("slope", "elasticity")


def iter_perturbations(
    design: Design,
    shaped: Sequence[TermSpec],
    training: Table,
    table: Table,
    name: str,
    kind: str,
    pair: Any,
) -> Iterator[Perturbation]:
    """Yield the changes of column ``name`` in ``table``: ``kind``, or the contrast ``pair``.

    Factors, steps and columns that are binary in ``training`` always have contrasts.
    """
    values = training.columns[name]
    usage = classify_usage(design.graph, shaped, Column(name))
    levels = get_ordered_levels(design, name, values)
    if pair is not None and (np.ndim(pair) != 1 or len(pair) != 2):
        raise ConfigError(
            f"a contrast is from one value to another, as in wrt={{{name!r}: (0, 1)}}"
        )
    dtype = design.get_type(name)
    pair = None if pair is None else [dtype.encode_value(value, name) for value in pair]
    discrete = isinstance(values, pd.Categorical) or len(levels) == 2
    if pair is not None or discrete or usage == "factor":
        pairs = [(levels[0], level) for level in levels[1:]] if pair is None else [pair]
        for low, high in pairs:
            label = f"{dtype.format_value(high)} vs {dtype.format_value(low)}"
            yield Perturbation(
                name,
                label,
                make_constant_column(low, len(table)),
                make_constant_column(high, len(table)),
            )
    elif kind == "elasticity" and usage != "smooth":
        raise ConfigError(
            f"{name} enters through steps, so it has no elasticity; ask for a contrast between "
            f"two of its values, as in wrt={{{name!r}: (10, 11)}}"
        )
    elif kind == "contrast" or usage != "smooth":
        yield Perturbation(name, "+1", table.columns[name], table.columns[name] + 1)
    else:
        yield build_difference(training, table, name, kind)


def build_difference(training: Table, table: Table, name: str, kind: str = "slope") -> Perturbation:
    """Return the central difference in column ``name`` at each row of ``table``.

    At a knot it averages the two one-sided slopes. At the column's minimum and maximum it is
    one-sided, from inside the range of ``training``.
    """
    values = table.columns[name].astype(float)
    observed, size = training.columns[name], abs(values)
    step = np.full(len(values), _STEP * float(np.nanstd(observed)) or _STEP)
    step = np.where(values != 0, np.clip(step, _MIN_STEP * size, _MAX_STEP * size), step)
    low, high = values - step, values + step
    # Zero is the edge of a power's domain, so there the difference stays on the data's side.
    low = np.where((values == 0) & (np.nanmin(observed) >= 0), 0, low)
    high = np.where((values == 0) & (np.nanmax(observed) <= 0) & (low < 0), 0, high)
    minimum, maximum = np.nanmin(observed), np.nanmax(observed)
    if minimum < maximum:
        low = np.where((low < minimum) & (minimum <= values), minimum, low)
        high = np.where((values <= maximum) & (maximum < high), maximum, high)
    multiplier = (values if kind == "elasticity" else 1) / (high - low)
    return Perturbation(name, kind, low, high, np.where(np.isnan(values), 0, multiplier))


def make_constant_column(value: Any, row_count: int) -> Values:
    """Return a column ``(row_count,)`` filled with ``value``, a finite number or a level."""
    if isinstance(value, str):
        return pd.Categorical.from_codes(np.zeros(row_count, dtype=int), [value])
    if not isinstance(value, int | float | np.number | np.bool_) or not np.isfinite(value):
        raise DataError(f"{value!r} is neither a finite number nor a level")
    return np.full(row_count, float(value))
