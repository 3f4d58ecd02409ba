"""Migrate the covariance of format 1 from a basis of hinge products to linear B-splines.

A hinge at 0.4 is the linear spline with the coefficients 0, 0 and 0.6 at the knots 0, 0.4 and 1,
also outside them. So each old column is a combination of B-splines, and no interval changes.
"""

import base64
from functools import reduce
from typing import Any

import numpy as np
from scipy import linalg

from shapeform.arrays import Array

Json = dict[str, Any]


def migrate_covariance(saved: Json, terms: list[Json]) -> Json:
    """Return the ``saved`` covariance in format 2. ``terms`` are already in format 2."""
    basis = saved["basis"]
    # Format 1 sorted its columns by rank: intercept, slopes, linear, hinges, and fits of maxmin.
    ranks = [0] * basis["intercept"] + [2] * basis["linear"]
    bases, maps = [], [np.eye(len(ranks))]
    for index, spline in basis["splines"].items():
        knots = _load(spline["knots"])
        components, products = _build_components(knots)
        constant = np.arange(len(products)) < components[0][0]["knots"]["shape"][0]
        for level in range(spline["levels"]):
            splines = {"kind": "splines", "box": spline["box"], "pieces": components}
            bases.append({"term": int(index), "level": level, "basis": splines})
            maps.append(np.column_stack([constant, products]) if level else products)
            ranks += [1] * bool(level) + np.where((knots > 0).any(axis=1), 3, 1).tolist()
    for index in map(int, basis["extra"]):
        (term,) = (term for term in terms if term["position"] == index)
        for level, pair in enumerate(zip(term["functions"], term["constants"]["values"])):
            column = {"kind": "column", "function": pair[0], "constant": pair[1]}
            bases.append({"term": index, "level": level, "basis": column})
        maps.append(np.ones((len(term["functions"]), 1)))
        ranks.append(4)
    to_basis = linalg.block_diag(*maps)[:, np.argsort(ranks, kind="stable")]
    from_basis = linalg.block_diag(maps[0], *map(np.linalg.pinv, maps[1:]))
    means = _load(saved["means"]) @ from_basis[np.argsort(ranks, kind="stable")]
    return {
        "features": {
            "intercept": basis["intercept"],
            "linear": basis["linear"],
            "nodes": bases,
            "pinned": basis.get("pinned", []),
        },
        **{key: _dump(to_basis @ _load(saved[key])) for key in ("coefficients", "null")},
        "spread": _pack_matrix(to_basis @ _load(saved["spread"])),
        **{key: saved[key] for key in ("collinear", "df", "use_t", "absorbed")},
        "means": _dump(means),
        "adds_gap": bool(bases),
        "levels": None,
    }


def _build_components(knots: Array) -> tuple[list[list[Json]], Array]:
    """Return a tensor component for each covariate subset, and the products' spline coefficients.

    A row of ``knots`` is a hinge product, in which 0 is a linear factor and NaN omits a covariate.
    """
    subsets = [tuple(np.flatnonzero(~np.isnan(row)).tolist()) for row in knots]
    components, blocks = [], []
    for subset in dict.fromkeys(subsets):
        hinges = knots[[other == subset for other in subsets]][:, subset]
        grids = [np.union1d(column, [0.0, 1.0]) for column in hinges.T]
        axes = zip(subset, grids)
        components.append([{"covariate": j, "knots": _dump(grid), "degree": 1} for j, grid in axes])
        factors = ([np.maximum(grid - knot, 0) for grid, knot in zip(grids, row)] for row in hinges)
        blocks.append(np.column_stack([reduce(np.kron, vectors) for vectors in factors]))
    return components, linalg.block_diag(*blocks)


def _load(array: Json) -> Array:
    return np.array(array["values"], dtype=float).reshape(array["shape"])


def _pack_matrix(matrix: Array) -> Json:
    row_count, width = matrix.shape
    values = base64.b64encode(matrix.astype("<f8").tobytes()).decode()
    return {"width": width, "lengths": [width] * row_count, "values": values}


def _dump(array: Array) -> Json:
    return {"shape": list(array.shape), "values": array.ravel().tolist()}
