"""Fit non-crossing quantile curves as one program, by the cutting-plane method."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from shapeform.constraints.condition_oracle import ConditionOracle, build_equations
from shapeform.constraints.cutting_planes import CutOracle, run_cutting_planes
from shapeform.constraints.infeasibility import find_minimal_infeasible_subset, make_condition_error
from shapeform.constraints.matrix import NO_CONSTRAINT_INDEX, ConstraintBuilder, LinearConstraints
from shapeform.constraints.noncrossing import NoncrossingOracle
from shapeform.constraints.preparation import MAX_COLUMNS, build_oracles
from shapeform.data.design import Inputs
from shapeform.design.bound_model import BoundModel, Bounds
from shapeform.design.ensemble import EnsembleMember, average_members
from shapeform.errors import DataError, SolveError
from shapeform.estimation.pipeline import Fit
from shapeform.estimation.stacked_program import extract_level, format_level_name, stack_programs
from shapeform.program.program import Program
from shapeform.selection.variation_bound import Path
from shapeform.solvers.solve import CandidateSolution, solve_program
from shapeform.terms.lattice.sizing import compute_thinned_spacing

_MAX_ITER = 100
_THINNED_COLUMNS = 600  # column budget of a default lattice, over all quantile levels
_PROBE_COUNT = 50  # points per constraint in the infeasibility check


def prepare_noncrossing(model: BoundModel, level_count: int) -> BoundModel:
    """Return ``model`` with terms that support non-crossing constraints, or raise early."""
    if pooled := next((term for term in model.graph.shaped if term.pooled_by), None):
        raise DataError(f"the levels of {pooled.label} could cross; fit one quantile at a time")
    NoncrossingOracle([model])
    bases, spacings = {}, {term.label: term.spacing for term in model.graph.shaped}
    for term_index, term in model.shaped.items():
        size = sum(layout.block.size for layout in model.get_layouts(term_index).values())
        default = not (term.smooth or spacings[term.label])
        if default and level_count * size > _THINNED_COLUMNS:
            columns = _THINNED_COLUMNS // level_count // len(model.get_layouts(term_index))
            term = replace(term, spacing=compute_thinned_spacing(term, columns))
        elif not term.smooth and size > MAX_COLUMNS:
            raise DataError(
                f"{term.label} has {size:,} columns, and the limit for several quantiles is "
                f"{MAX_COLUMNS:,}. Use a smooth term, or fewer knots"
            )
        bases[term_index] = replace(
            model.bases[term_index], term=term, extends_domain=bool(model.constraints)
        )
    return model.with_bases(bases)


def fit_noncrossing(
    levels: Sequence[float], separate: Sequence[tuple[Fit, list[EnsembleMember]]]
) -> list[Fit]:
    """Fit increasing quantile ``levels`` jointly, with the ``separate`` fits' penalties and modes."""
    fits, members = [fit for fit, _ in separate], [ensemble[0] for _, ensemble in separate]
    models = [_materialize_blocks(member.model) for member in members]
    paths = [{i: _collapse_path(path) for i, path in fit.paths.items()} for fit in fits]
    program = stack_programs(levels, models, list(map(_get_bounds, paths, models)))
    order = NoncrossingOracle(models)
    curves = [
        _QuantileCurve(index, fit, replace(member, model=model, weight=1.0), order.response_scale)
        for index, (fit, member, model) in enumerate(zip(fits, members, models))
    ]
    pairs = [_AdjacentCurves(order, low, high) for low, high in pairwise(curves)]
    conditions = [condition for curve in curves for condition in curve.conditions]
    equations = [part for curve in curves for part in build_equations(curve.conditions)]
    relaxation = _JointRelaxation(program, curves, pairs)
    oracles: list[CutOracle] = [*pairs, *conditions]
    try:
        residual = run_cutting_planes(oracles, relaxation, equations, _MAX_ITER)
    except SolveError:
        relaxation.check_feasibility()
        raise
    if relaxation.candidate is None:
        return fits
    violation = max([residual, *(condition.violation for condition in conditions)])
    return [
        replace(
            fit,
            predictor=replace(curve.predictor, bounds=fit.predictor.bounds),
            fitted=curve.fitted,
            certificate=replace(fit.certificate, violation=violation),
            paths=level_paths,
            conditions=tuple(
                replace(status, is_active=oracle.is_active)
                for status, oracle in zip(fit.conditions, curve.conditions)
            ),
            is_joint=True,
        )
        for fit, curve, level_paths in zip(fits, curves, paths)
    ]


class _QuantileCurve:
    """The `RelaxedFit` of the quantile level at ``index``, starting from its separate ``fit``."""

    def __init__(self, index: int, fit: Fit, member: EnsembleMember, response_scale: float) -> None:
        self.member, self.response_scale = member, response_scale
        self.predictor, self.fitted = replace(fit.predictor, bounds=(-np.inf, np.inf)), fit.fitted
        self.oracles, self.prefix = build_oracles(member.model), format_level_name(index, "")
        self.conditions = [ConditionOracle(self, i) for i in range(len(self.oracles))]

    def make_builder(self) -> ConstraintBuilder:
        model = self.member.model
        return ConstraintBuilder(model, self.oracles, list(model.layouts), self.prefix)


@dataclass
class _AdjacentCurves:
    """The `CutOracle` that keeps ``low`` below ``high``. ``crossing`` bounds their difference."""

    order: NoncrossingOracle
    low: _QuantileCurve
    high: _QuantileCurve
    crossing: float = np.inf

    def find_cuts(self) -> LinearConstraints | None:
        self.crossing, inputs = self.order.find_crossing(self.low.predictor, self.high.predictor)
        return self.build_cuts(inputs) if inputs else None

    def check_satisfied(self) -> None:
        if not self.crossing <= 0:
            raise SolveError(
                "the quantiles could not be shown to keep their order everywhere: they may cross "
                f"by {self.crossing:.1e}. Use fewer knots or levels"
            )

    def build_cuts(self, inputs: Inputs) -> LinearConstraints:
        entries = {
            curve.prefix + name: sign * columns
            for curve, sign in ((self.low, 1), (self.high, -1))
            for name, columns in curve.make_builder().build_columns(inputs).items()
        }
        return LinearConstraints.from_upper_bound(
            entries, -self.order.min_separation, self.order.oracle.constraint.base_point
        )


@dataclass
class _JointRelaxation:
    """The `Relaxation` of the stacked ``program``. ``candidate`` is None until it is solved."""

    program: Program
    curves: Sequence[_QuantileCurve]
    pairs: Sequence[_AdjacentCurves]
    candidate: CandidateSolution | None = None

    def solve(self, cuts: LinearConstraints) -> CandidateSolution:
        eta = np.concatenate([curve.fitted for curve in self.curves])
        return solve_program(cuts.apply_to(self.program), self.candidate, initial_eta=eta)

    def set_solution(self, candidate: CandidateSolution) -> None:
        self.candidate = candidate
        for index, curve in enumerate(self.curves):
            postsolve = partial(extract_level, candidate, index, len(self.curves))
            member = replace(curve.member, candidate=replace(candidate, postsolve=postsolve))
            curve.predictor, curve.fitted = average_members([member], curve.predictor.random)

    def check_feasibility(self) -> None:
        """After a failed solve, raise if a subset of the constraints forces quantiles to meet."""
        model, scale = self.curves[0].member.model, self.curves[0].response_scale
        if not model.constraints:
            return
        indices = range(len(model.constraints))
        probes = LinearConstraints.concatenate(list(self._build_probes()))

        def is_infeasible(subset: Sequence[int]) -> bool:
            selected = np.flatnonzero(
                np.isin(probes.constraint_indices, [NO_CONSTRAINT_INDEX, *subset])
            )
            return not probes.take(selected).is_feasible(self.program, scale)

        if is_infeasible(indices):
            reason = (
                "would make the quantiles meet, but each must stay below the next. "
                "Leave room between the limits, or fit one level at a time"
            )
            raise make_condition_error(
                model, find_minimal_infeasible_subset(indices, is_infeasible), reason
            ) from None

    def _build_probes(self) -> Iterator[LinearConstraints]:
        """Yield user and non-crossing constraints at shared points, which cuts only approach."""
        builders = [curve.make_builder() for curve in self.curves]
        for index, oracle in enumerate(builders[0].oracles):
            named = oracle.constraint.get_named_points(builders[0].model.constraints)
            points = np.vstack([oracle.sample_points(_PROBE_COUNT), named])
            yield from (builder.build_at_points(index, points) for builder in builders)
            yield from (pair.build_cuts(oracle.build_stencil(points).inputs) for pair in self.pairs)


def _materialize_blocks(model: BoundModel) -> BoundModel:
    for name, layout in model.layouts.items():
        model = model.with_block(name, layout.block.materialize())
    return model


def _collapse_path(path: Path) -> Path:
    """Put all weight on the weighted mean of the bounds, which may have no held-out loss."""
    mean = path.shares @ path.bounds
    if mean in path.bounds:
        return replace(path, shares=1.0 * (path.bounds == mean))
    index = np.searchsorted(path.bounds, mean)
    bounds, losses = np.insert(path.bounds, index, mean), np.insert(path.losses, index, np.nan)
    return Path(bounds, losses, 1.0 * (bounds == mean))


def _get_bounds(paths: Mapping[int, Path], model: BoundModel) -> Bounds:
    given = {term_index: V[0] for term_index, V in model.V.items() if isinstance(V, tuple)}
    return given | {i: float(path.shares @ path.bounds) for i, path in paths.items()}
