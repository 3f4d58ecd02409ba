"""A fit as a CVXPY problem whose variables are named after the terms.

The problem holds the working sets of the fit, and under a link its last quadratic approximation.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import cvxpy as cp
import numpy as np
from scipy import sparse

from shapeform.arrays import Array, Matrix, to_dense
from shapeform.design.bound_model import BoundModel
from shapeform.design.ensemble import EnsembleMember
from shapeform.errors import ConfigError
from shapeform.program.block import Block, WorkingSet
from shapeform.program.program import EFFECTS
from shapeform.program.row_mapping import RepeatedRowsBlock
from shapeform.solvers.presolve.duplicate_rows import compute_pattern_means

INTERCEPT = "Intercept"

Variables = dict[str, cp.Variable]


def to_cvxpy(members: Sequence[EnsembleMember]) -> cp.Problem:
    """Return the CVXPY problem of the ensemble ``members``."""
    return build_problem(build_member_problems(members), {})[0]


@dataclass(frozen=True)
class MemberProblem:
    """An ensemble ``member``, with its shaped ``blocks`` by pattern and their ``working_sets``.

    ``suffix`` ends its variables' names. ``eta`` ``(pattern_count,)`` is the linear predictor, less
    the offset, at which the loss is approximated.
    """

    member: EnsembleMember
    suffix: str
    blocks: Mapping[str, Block]
    working_sets: Mapping[str, WorkingSet]
    eta: Array

    @property
    def bound_model(self) -> BoundModel:
        return self.member.model


@dataclass(frozen=True)
class Coefficients:
    """The intercept and linear coefficients as in ``params``: their ``names``, ``terms``, ``signs``
    and ``columns`` ``(pattern_count, coefficient_count)``.
    """

    names: list[str]
    terms: list[str]
    signs: Array
    columns: Array


@dataclass(frozen=True)
class _Component:
    """``columns @ weights`` is an additive component of ``term``, by covariate pattern."""

    term: str
    columns: Matrix
    weights: cp.Expression


def build_member_problems(members: Sequence[EnsembleMember]) -> list[MemberProblem]:
    """Return the subproblem of each of the ensemble ``members``."""
    parts = []
    for index, member in enumerate(members):
        model, result = member.model, member.candidate
        if result.iterate.master.program.shared:
            raise ConfigError(
                "to_cvxpy() cannot state the conditions of subject to; fit the formula without "
                "them, and add them to the problem as constraints"
            )
        solved = {name: result.iterate.master.program.blocks[name] for name in model.layouts}
        blocks = {
            name: b.inner if isinstance(b, RepeatedRowsBlock) else b for name, b in solved.items()
        }
        suffix = f"[member {index}]" if len(members) > 1 else ""
        eta = select_pattern_values(model, result.build_solution().fitted)
        parts.append(MemberProblem(member, suffix, blocks, result.sets, eta))
    return parts


def select_pattern_values(model: BoundModel, values: Array) -> Array:
    """Return the first of ``values`` ``(row_count,)`` in each covariate pattern of ``model``."""
    return values[np.flatnonzero(np.diff(model.sample.pattern_index, prepend=-1))]


def build_coefficients(model: BoundModel) -> Coefficients:
    """Return the intercept and linear coefficients of ``model``."""
    design, graph, count = model.design, model.graph, int(model.graph.intercept)
    columns = np.hstack([np.ones((len(model.unpenalized), count)), model.inputs.linear])
    reported = slice(count - graph.reports_intercept, None)
    columns[:, reported] = columns[:, reported] @ np.linalg.inv(to_dense(design.params_transform))
    return Coefficients(
        [INTERCEPT] * count + [column.name for column in design.columns],
        [INTERCEPT] * count + [graph.terms[column.term_index].label for column in design.columns],
        np.append(np.zeros(count), model.signs),
        columns,
    )


def _get_variable(variables: Variables, name: str, shape: tuple[int, ...] = ()) -> cp.Variable:
    """Return the variable with this ``name`` and ``shape``, creating it if necessary."""
    if name not in variables or variables[name].shape != shape:
        variables[name] = cp.Variable(shape, name=name)
    return variables[name]


def build_problem(
    parts: Sequence[MemberProblem], variables: Variables
) -> tuple[cp.Problem, list[dict[str, cp.Expression]]]:
    """Return the problem, and each part's term values by pattern. It adds to ``variables``."""
    builders = [_MemberBuilder(part, variables) for part in parts]
    objective = sum(part.member.weight * b.build_objective() for part, b in zip(parts, builders))
    constraints = [constraint for builder in builders for constraint in builder.constraints]
    if len(parts) > 1:
        for name in build_coefficients(parts[0].bound_model).names:
            mean = sum(part.member.weight * variables[name + part.suffix] for part in parts)
            constraints.append(_get_variable(variables, name) == mean)
    return cp.Problem(cp.Minimize(objective), constraints), [b.values for b in builders]


class _MemberBuilder:
    """One member in CVXPY. Shaped terms and fixed effects are centered, as in the results."""

    def __init__(self, part: MemberProblem, variables: Variables) -> None:
        self.part, self.model, self.variables = part, part.bound_model, variables
        self.scale = part.member.candidate.iterate.master.scale
        self.weights = self.model.weights / self.model.weights.sum()
        self.components: list[_Component] = []
        self.constraints: list[cp.Constraint] = []
        self.penalties: list[cp.Expression] = []
        self._add_coefficients()
        for term_index, term in self.model.shaped.items():
            names = self.model.get_layouts(term_index)
            self._add_centered([self._build_shaped(term.label, name) for name in names])
        if effects := self.model.effects:
            dummies = effects.build_columns(effects.get_initial_working_set().variables)
            levels = _get_variable(variables, EFFECTS + part.suffix, (dummies.shape[1],))
            for factor in map(slice, effects.offsets, effects.offsets[1:]):
                self._add_centered([_Component(EFFECTS, dummies[:, factor], levels[factor])])
        if random := self.model.random:
            for effect, block in zip(self.model.graph.random.values(), random.blocks):
                columns = random.indicators[:, random.get_variables(block)]
                levels = _get_variable(variables, effect.label + part.suffix, (columns.shape[1],))
                self.components.append(_Component(effect.label, columns, levels))
                size = random.level_counts[block.start]
                for j, penalty in enumerate(random.penalties[block]):
                    self.penalties.append(
                        penalty * cp.sum_squares(levels[j * size : (j + 1) * size])
                    )

    @property
    def values(self) -> dict[str, cp.Expression]:
        graph = self.model.graph
        terms = [INTERCEPT] * graph.intercept + [term.label for term in graph.terms]
        zero = cp.Constant(np.zeros(len(self.weights)))
        return {
            term: sum((c.columns @ c.weights for c in self.components if c.term == term), zero)
            for term in terms + [EFFECTS] * bool(graph.effects)
        }

    def build_objective(self) -> cp.Expression:
        model, sample, mask = self.model, self.model.sample, self.part.member.train_mask
        weights = model.row_weights if mask is None else model.row_weights * mask
        matrices = [component.columns for component in self.components]
        is_dense = not any(map(sparse.issparse, matrices))
        columns = np.hstack(matrices) if is_dense else sparse.hstack(matrices, format="csr")
        x = cp.hstack([component.weights for component in self.components])
        penalty = sum(self.penalties)
        if level := model.loss.quantile_level:
            target = sample.response - sample.inputs.offset
            residual = target / self.scale - (columns[sample.pattern_index] / self.scale) @ x
            pinball = weights @ cp.maximum((level - 1) * residual, level * residual)
            return 2 * (pinball + penalty / self.scale) / weights.sum()

        index = sample.pattern_index
        eta = np.where(np.bincount(index, weights) > 0, self.part.eta, 0)
        rows = sample.response, eta[index] + sample.inputs.offset
        derivatives = model.loss.profile(*rows, weights).compute_derivatives(*rows)
        if model.linearization:
            derivatives = model.linearization.compute_information(eta[index])
        (score, _), (curvature, weights) = (
            compute_pattern_means(index, d, weights) for d in derivatives
        )
        working = model.loss.build_working_values(eta, weights, score, curvature)
        total = working.weights.sum() * self.scale**2
        sqrt_weights = np.sqrt(working.weights / total)
        columns = sparse.diags_array(sqrt_weights) @ columns
        target = sqrt_weights * working.response
        if is_dense:  # the R factor has the same sums of squares in fewer rows
            r_factor = np.asarray(np.linalg.qr(np.column_stack([columns, target]), mode="r"))
            columns, target = r_factor[:, :-1], r_factor[:, -1]
        return cp.sum_squares(target - columns @ x) + penalty / total

    def _add_coefficients(self) -> None:
        coef = build_coefficients(self.model)
        for name, term, sign, column in zip(coef.names, coef.terms, coef.signs, coef.columns.T):
            variable = _get_variable(self.variables, name + self.part.suffix)
            self.components.append(_Component(term, column[:, None], cp.hstack([variable])))
            if sign:
                self.constraints.append(sign * variable >= 0)

    def _add_centered(self, components: list[_Component]) -> None:
        means = [(self.weights @ c.columns / self.scale) @ c.weights for c in components]
        self.constraints.append(cp.sum(cp.hstack(means)) == 0)
        self.components += components

    def _build_shaped(self, term: str, name: str) -> _Component:
        """Return the block's variables, unpenalized columns and a constant, all standardized."""
        block, working = self.part.blocks[name], self.part.working_sets[name]
        layout, count = self.model.layouts[name], len(working.variables)
        constant = np.zeros((len(self.weights), 1))
        constant[layout.pattern_selector] = 1
        basis = block.build_columns(working.variables) if count else constant[:, :0]
        stack = [basis, self.model.unpenalized[:, layout.unpenalized], constant]
        columns = sparse.hstack(stack, format="csr") if sparse.issparse(basis) else np.hstack(stack)
        norms = np.sqrt(self.weights @ (columns * columns))
        if sparse.issparse(basis):  # do not amplify a column that is nearly zero
            norms[:count] = norms[:count].max(initial=0)
        scales = self.scale / np.where(norms > 0, norms, 1)
        x = _get_variable(self.variables, name + self.part.suffix, (len(scales),))
        if count:
            self._constrain(block, working, x[:count], scales[:count])
        return _Component(term, columns @ sparse.diags_array(scales), x)

    def _constrain(self, block: Block, working: WorkingSet, x: cp.Expression, scale: Array) -> None:
        linear, penalty = block.build_constraints(working), block.get_penalty(working.variables)
        matrix = sparse.csr_array(linear.matrix) @ sparse.diags_array(scale)
        norms = np.sqrt((matrix * matrix).sum(axis=1))
        norms[norms == 0] = 1
        matrix, limits = sparse.diags_array(1 / norms) @ matrix, linear.limits / norms
        is_equality = linear.equality_mask
        if linear.nonnegative.any():
            self.constraints.append(x[linear.nonnegative] >= 0)
        if not is_equality.all():
            self.constraints.append(matrix[~is_equality] @ x <= limits[~is_equality])
        if is_equality.any():
            self.constraints.append(matrix[is_equality] @ x == limits[is_equality])
        if penalty.any():
            self.penalties.append(cp.sum_squares(cp.multiply(np.sqrt(penalty) * scale, x)))
