"""Revise the basis of a lattice term whose working set has too many active knots."""

from dataclasses import replace

from shapeform.formula.graph import KnotSpacing, TermSpec
from shapeform.terms.basis_spec import BasisSpec

# Pairs (active knots, unexplained fraction): a default lattice is thinned above the first and below
# the second. Empirical: trades resolution on nearly noiseless data against run time.
_KNOT_LIMITS = ((600, 1e-8), (1_200, 1e-5))
_MAX_STEPS = 600  # of one monotone covariate; above this, level sets are faster
# after thinning: per covariate, and in total for an additive term
_THINNED_KNOTS, _ADDITIVE_KNOTS = 30, 500


def can_thin(term: TermSpec, knot_count: int) -> bool:
    """Return whether a lattice with ``knot_count`` knots on an axis can reach the knot limit."""
    return term.spacing is None and knot_count > _KNOT_LIMITS[0][0]


def revise_lattice(spec: BasisSpec, active_count: int, unexplained: float) -> BasisSpec | None:
    """Return a cheaper basis than ``spec`` if ``active_count`` knots are too many, else None.

    An isotonic term first switches to level sets. If the ``unexplained`` fraction is near zero
    almost every knot improves the fit, so a default lattice is thinned.
    """
    term = spec.term
    traits, count = term.traits, len(term.x)
    isotonic = traits.is_piecewise_constant and traits.has_total_shape and count == 1
    if isotonic and active_count > _MAX_STEPS and not spec.uses_level_sets:
        return replace(spec, uses_level_sets=True)
    exceeded = any(active_count > n and unexplained < limit for n, limit in _KNOT_LIMITS)
    if term.spacing is None and exceeded:
        additive = min(term.s, count) <= 1
        knots = max(_THINNED_KNOTS, _ADDITIVE_KNOTS // count) if additive else _THINNED_KNOTS
        spacing = (KnotSpacing("knots", knots),) * count
        return replace(spec.with_options(spacing=spacing), uses_level_sets=False)
    return None
