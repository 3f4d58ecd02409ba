"""Reject the models that ``by=g, pooled`` cannot fit."""

from shapeform.data.effects import MAX_MIXED_LEVELS
from shapeform.design.bound_model import BoundModel
from shapeform.errors import DataError
from shapeform.terms.smooth.sizing import is_product_term


def check_pooled_terms(model: BoundModel) -> None:
    """Raise if a pooled term of ``model`` has no tensor product form or is in a condition, or if
    the deviations make the dense part of the mixed model equations too large.
    """
    pooled = [(term, term.pooled_by) for term in model.shaped.values() if term.pooled_by]
    for term, factor in pooled:
        if is_product_term(term) or term.level_counts:
            raise DataError(
                f"{term.label} cannot be pooled, because it has a factor or more than 3 "
                "covariates; move those to another term"
            )
        for constraint in model.constraints:
            if constraint.get_functionals((*term.covariates, factor)):
                raise constraint.make_error(
                    f"it involves {term.label}, whose levels keep only the term's shape. Constrain "
                    "other terms, or remove pooled"
                )
    if pooled and model.random:
        factors = model.random.append_to(model.effects)
        sizes = sorted(sum(factors.level_counts[block]) for block in factors.blocks)
        if (count := sum(sizes[:-1])) > MAX_MIXED_LEVELS:
            raise DataError(
                f"beside the largest, the deviations and effects have {count:,} coefficients; the "
                f"limit is {MAX_MIXED_LEVELS:,}. Pool by one factor, or use fewer knots"
            )
