"""Bind the ``re`` terms to the training rows, as one block with a factor per intercept and slope.

Each term's columns start orthonormal, so that nothing depends on the origin and units of its
covariates. REML then rotates them to the principal axes of the effects' covariance.
"""

import numpy as np
from scipy import linalg

from shapeform.arrays import Array
from shapeform.data.design import Design, Inputs
from shapeform.data.deviations import get_deviation_bases, label_prior_groups
from shapeform.errors import DataError
from shapeform.formula import Random
from shapeform.formula.graph import Deviation, format_product
from shapeform.linalg.residualizer import Residualizer
from shapeform.program.linear_blocks import RandomEffects


def build_random_effects(design: Design, inputs: Inputs, weights: Array) -> RandomEffects | None:
    """Return the block on the rows of ``inputs``, with zero penalties until REML selects them."""
    sizes = tuple(len(effect.combinations) for effect in design.random)
    if not inputs.slopes:
        return RandomEffects(inputs.random, sizes, np.zeros(len(sizes))) if sizes else None
    values, axes, groups = [], [], []
    for index, term in enumerate(design.graph.random.values()):
        slopes = inputs.slopes.get(index, np.zeros((len(weights), 0)))
        columns = np.column_stack([np.ones(len(weights)), slopes])
        if isinstance(term, Deviation):  # its prior identifies the columns, which may be collinear
            axes.append(np.eye(columns.shape[1]))
            groups += label_prior_groups(get_deviation_bases(design.graph, term, design.states))
        else:
            _check_variation(term, inputs.random[:, index], slopes)
            axes.append(_orthonormalize_columns(term, columns, weights))
            groups += [0] * columns.shape[1]
        values.append(columns @ axes[-1])
    widths = tuple(map(len, axes))
    return RandomEffects(
        np.repeat(inputs.random, widths, axis=1),
        tuple(np.repeat(sizes, widths).tolist()),
        np.zeros(sum(widths)),
        linalg.block_diag(*axes),
        np.array(groups),
        values=np.hstack(values),
        widths=widths,
    )


def _check_variation(term: Random, codes: Array, slopes: Array) -> None:
    """Raise if a column of ``slopes`` is constant within each level of ``codes``."""
    reference = np.empty((codes.max() + 1, slopes.shape[1]))
    reference[codes] = slopes
    for node, is_constant in zip(term.slopes, (slopes == reference[codes]).all(axis=0)):
        if is_constant:
            raise DataError(
                f"{node.label} is constant within each level of {format_product(term.product)}, "
                f"so the levels have no slopes in it; remove it from {term.label}"
            )


def _orthonormalize_columns(term: Random, columns: Array, weights: Array) -> Array:
    """Return the matrix that makes ``columns`` ``(row_count, width)`` orthonormal."""
    residualizer = Residualizer(columns, weights / weights.sum(), intercept=True)
    if residualizer.rank < columns.shape[1]:
        dropped = np.setdiff1d(np.arange(columns.shape[1]), residualizer.kept)[0]
        raise DataError(
            f"{term.slopes[dropped - 1].label} is collinear with the intercept and the earlier "
            f"slopes of {term.label}; remove it"
        )
    return residualizer.coefficient_map * np.sign(residualizer.r_factor.diagonal())
