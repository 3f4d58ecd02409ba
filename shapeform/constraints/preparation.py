"""Validate that a model's terms support its constraints, and materialize their blocks."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from shapeform.constraints.matrix import ConstraintBuilder, LinearConstraints
from shapeform.constraints.oracle.max_violation import SeparationOracle
from shapeform.design.bound_constraint import BoundConstraint, extend_domain
from shapeform.design.bound_model import BoundModel
from shapeform.terms.base import PiecewiseStructure
from shapeform.terms.basis_spec import BasisSpec
from shapeform.terms.lattice.sizing import compute_thinned_spacing

MAX_COLUMNS = 1_000  # of a lattice, since all of them enter the working set
_THINNED_COLUMNS = 400  # empirical: resolution against solve time


def build_oracles(model: BoundModel) -> list[SeparationOracle]:
    """Return a separation oracle per constraint of ``model``; raise if one cannot be verified."""
    by_term: dict[int, list[PiecewiseStructure | None]] = {}
    for layout in model.layouts.values():
        term, block = model.shaped[layout.term_index], layout.block
        for constraint in get_constraints_on_term(model, layout.term_index):
            if not block.supports_pointwise:
                raise constraint.make_error(
                    f"{term.label} has no fixed columns between the rows of the data. Use a smooth "
                    "term, and no truncate="
                )
            by_term.setdefault(layout.term_index, []).append(block.get_piecewise_structure())
    structures = {index: PiecewiseStructure.merge(parts) for index, parts in by_term.items()}
    return [SeparationOracle(constraint, structures) for constraint in model.constraints]


def revise_for_constraints(
    selected: BoundModel, bases: Mapping[int, BasisSpec]
) -> dict[int, BasisSpec]:
    """Return, by term index, the changes to ``bases`` that binding constraints would need.

    ``selected`` is the model that selection derived from ``bases``. A constrained term must cover
    the constraints' domain, and a default lattice must fit in the working set.
    """
    inequalities, revised = [c for c in selected.constraints if not c.condition.is_equality], {}
    for index, spec in selected.bases.items():
        if not get_constraints_on_term(selected, index):
            continue
        term, x = spec.term, selected.inputs.covariates[index]
        size = max(layout.block.size for layout in selected.get_layouts(index).values())
        if not spec.extends_domain and len(extend_domain(inequalities, index, x)):
            revised[index] = replace(bases[index], extends_domain=True)
        elif not term.smooth and term.spacing is None and size > MAX_COLUMNS:
            thinned = spec.with_options(spacing=compute_thinned_spacing(term, _THINNED_COLUMNS))
            revised[index] = replace(thinned, uses_level_sets=False)
    return revised


def materialize_blocks(model: BoundModel, names: Iterable[str]) -> BoundModel:
    """Return ``model`` with the blocks ``names`` materialized, as shared constraints require."""
    for name in names:
        layout = model.layouts[name]
        term, size = model.shaped[layout.term_index], layout.block.size
        if not term.smooth and size > MAX_COLUMNS:
            raise get_constraints_on_term(model, layout.term_index)[0].make_error(
                f"{term.label} has {size:,} columns, and the limit under a condition that "
                f"binds is {MAX_COLUMNS:,}. Use a smooth term, or fewer knots, as in knots=20"
            )
        model = model.with_block(name, layout.block.materialize())
    return model


def build_smooth_equalities(model: BoundModel, surrogate: BoundModel) -> LinearConstraints | None:
    """Return the equalities of ``model`` on smooth terms only, over the blocks of ``surrogate``."""
    if model.effects or model.random:
        return None
    oracles, names = [], set()
    for constraint in model.constraints:
        indices = {
            i for i, term in model.shaped.items() if constraint.get_functionals(term.expressions)
        }
        if (
            constraint.condition.is_equality
            and indices
            and all(model.shaped[i].smooth for i in indices)
        ):
            blocks = {
                n: layout for n, layout in surrogate.layouts.items() if layout.term_index in indices
            }
            oracles.append(
                SeparationOracle(
                    constraint,
                    {p.term_index: p.block.get_piecewise_structure() for p in blocks.values()},
                )
            )
            names |= set(blocks)
    builder = ConstraintBuilder(surrogate, oracles, sorted(names))
    return (
        LinearConstraints.concatenate([builder.build_spanning(i) for i in range(len(oracles))])
        if oracles
        else None
    )


def get_constraints_on_term(model: BoundModel, term_index: int) -> list[BoundConstraint]:
    """Return the constraints of ``model`` that involve the shaped term ``term_index``."""
    return [c for c in model.constraints if c.get_functionals(model.shaped[term_index].expressions)]
