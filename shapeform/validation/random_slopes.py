"""Reject random slopes whose covariance the other terms leave unidentified."""

import numpy as np

from shapeform.design.bound_model import BoundModel
from shapeform.errors import DataError

_SPAN_RTOL = 1e-8  # relative residual norm below which a column is spanned


def check_random_slopes(model: BoundModel) -> None:
    """Raise if unpenalized terms give each level of a term with slopes its own intercept or slope.

    A column with random effects is in their span only if every level's column is.
    """
    if not model.inputs.slopes:
        return
    residualizer, rng = model.build_residualizer(), np.random.default_rng(0)
    for index, term in enumerate(model.graph.random.values()):
        if not term.slopes:
            continue
        codes, slopes = model.inputs.random[:, index], model.inputs.slopes[index]
        effects = rng.normal(size=codes.max() + 1)[codes]
        names = ["intercept", *(f"slope in {node.label}" for node in term.slopes)]
        for name, column in zip(names, [1.0, *slopes.T]):
            vector = residualizer.embed_values(effects * column)
            tolerance = _SPAN_RTOL * np.linalg.norm(vector)
            if np.linalg.norm(residualizer.residualize(vector)) < tolerance:
                raise DataError(
                    f"the other terms already give each level of {term.label} its own {name}, so "
                    "the covariance of its effects cannot be estimated; remove those terms"
                )
