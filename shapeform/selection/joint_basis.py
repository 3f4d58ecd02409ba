"""Adapt the basis of each smooth ``joint`` term to its partial residuals from a pilot fit."""

import numpy as np

from shapeform.arrays import Array
from shapeform.design.bound_model import BoundModel
from shapeform.selection.basis_size import select_smooth_model
from shapeform.selection.smoothing import get_smooth_blocks
from shapeform.terms import KINDS


def adapt_joint_bases(model: BoundModel) -> BoundModel:
    """Return ``model`` with adapted ``joint`` bases, or unchanged if it has none."""
    refiners = {
        term_index: refine
        for term_index, term in model.shaped.items()
        if (refine := KINDS[term.kind].refine) and term.smooth and len(term.x) > 1
    }
    if not refiners:
        return model
    partials, weights = _compute_partial_residuals(model)
    bases, patterns = dict(model.bases), model.sample.pattern_index
    for term_index, refine in refiners.items():
        levels = [layout.patterns for layout in model.get_layouts(term_index).values()]
        subsets = [np.arange(len(patterns)) if r is None else np.isin(patterns, r) for r in levels]
        x = model.sample.inputs.covariates[term_index]
        bases[term_index] = refine(bases[term_index], x, partials[term_index], weights, subsets)
    return model.with_bases(bases)


def _compute_partial_residuals(model: BoundModel) -> tuple[dict[int, Array], Array]:
    """Return each shaped term's partial residuals and the working weights, ``(row_count,)``."""
    sample = model.sample
    if model.loss.is_quadratic and len(model.graph.terms) == 1 and not model.effects:
        return {0: sample.response - sample.inputs.offset}, model.row_weights
    pilot = select_smooth_model(model)
    partials = dict.fromkeys(model.shaped, pilot.residual)
    for name, block in get_smooth_blocks(pilot.model).items():
        values = block.basis_matrix @ (block.prior.transform @ pilot.variables[name])
        term_index = pilot.model.layouts[name].term_index
        contribution = pilot.model.scatter_to_patterns(name, values)[sample.pattern_index]
        partials[term_index] = partials[term_index] + contribution
    return partials, pilot.weights
