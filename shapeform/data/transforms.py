"""Stateful transforms, which learn parameters from the training rows and reuse them on new rows."""

from typing import Any

import numpy as np
import pandas as pd

from shapeform.arrays import Array
from shapeform.data.frames import Values
from shapeform.errors import DataError
from shapeform.formula.nodes import Call, Number

NAMES = ("center", "scale", "cut", "poly", "bs", "cr")


def apply(call: Call, values: Array, settings: dict[str, Any], state: dict[str, Any]) -> Values:
    """Transform ``values``, filling ``state`` (plain JSON data) if it is still empty."""
    name = call.function
    if not state:
        finite = values[np.isfinite(values)]
        min_count = {"center": 1, "poly": settings.get("degree", 1) + 1}.get(name, 2)
        if len(np.unique(finite)) < min_count:
            raise DataError(f"{call} needs at least {min_count} distinct values")
        if name == "cut":
            state["breaks"] = _compute_breaks(finite, settings["breaks"])
        elif settings.get("raw"):
            state["raw"] = True  # nothing to learn, but an empty state means not yet fitted
        elif name in ("center", "scale"):
            state["mean"] = float(finite.mean())
            state["sd"] = float(finite.std(ddof=1)) if name == "scale" else 1.0
    if name == "cut":
        return _bin_values(values, state["breaks"])
    if name in ("center", "scale"):
        return (values - state["mean"]) / state["sd"]
    try:
        return _build_basis(name, values, settings, state)
    except (ValueError, np.linalg.LinAlgError) as error:
        raise DataError(f"{call} cannot be built on these data: {error}") from None


def _compute_breaks(values: Array, breaks: int | list[float]) -> list[float | None]:
    if isinstance(breaks, list):
        return list(breaks)
    # The outer intervals are open (None), so that new values beyond the training range fit.
    return [None, *np.linspace(values.min(), values.max(), breaks + 1)[1:-1].tolist(), None]


def build_intervals(breaks: list[float | None]) -> tuple[Array, list[str]]:
    """Return the edges and labels of right-closed intervals at ``breaks``; the first is closed."""
    edges = np.array(breaks, dtype=float)
    edges[[0, -1]] = np.where(np.isnan(edges[[0, -1]]), [-np.inf, np.inf], edges[[0, -1]])
    texts = [f"{edge:.6g}" for edge in edges]
    if len(set(texts)) < len(texts):
        texts = [str(Number(float(edge))) for edge in edges]
    return edges, [f"{'(['[i == 0]}{a}, {b}]" for i, (a, b) in enumerate(zip(texts, texts[1:]))]


def _bin_values(values: Array, breaks: list[float | None]) -> pd.Categorical:
    edges, labels = build_intervals(breaks)
    codes = np.maximum(np.searchsorted(edges, values) - 1, 0)
    inside = (values >= edges[0]) & (values <= edges[-1])
    return pd.Categorical.from_codes(np.where(inside, codes, -1), labels)


def _build_basis(
    name: str, values: Array, settings: dict[str, Any], state: dict[str, Any]
) -> Array:
    from formulaic.transforms import TRANSFORMS

    # JSON has no integer keys, so poly's tables of recurrence terms are kept as lists.
    tables = ("alpha", "norms2")
    native = {k: dict(enumerate(v)) if k in tables else v for k, v in state.items()}
    extra = {"extrapolation": "extend"} if name == "bs" else {}
    basis = TRANSFORMS[name](values, **settings, **extra, _state=native)
    for key, entry in native.items():
        ordered = [entry[i] for i in range(len(entry))] if key in tables else entry
        state[key] = np.asarray(ordered).tolist()
    basis = getattr(basis, "__wrapped__", basis)
    return np.column_stack(list(basis.values())) if isinstance(basis, dict) else np.asarray(basis)
