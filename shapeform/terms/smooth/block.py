"""The block of a smooth term: a low-rank basis, penalized variables and shape constraints."""

from bisect import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from scipy import linalg, sparse

from shapeform.arrays import Array, Matrix, densify_small
from shapeform.linalg.design_matrix import (
    DesignMatrix,
    as_design_matrix,
)
from shapeform.linalg.tensor_operator import TensorOperator, should_use_tensor_operator
from shapeform.program.block import BlockSolution, Constraints, WorkingSet
from shapeform.solvers.presolve.reduced_basis import ReducedBlock, ReducibleBlock
from shapeform.terms.base import PiecewiseStructure, TermBlock
from shapeform.terms.function import Function
from shapeform.terms.saved import SavedBasis
from shapeform.terms.smooth.basis import SplineBasis, TensorComponent
from shapeform.terms.smooth.conditions import ExtendedConstraints, ShapeConstraints


class Basis(Protocol):
    """Basis functions of a term's covariates. A smooth fit is a linear combination of them."""

    form: ClassVar[type[SavedBasis]]

    @property
    def size(self) -> int: ...

    def __call__(self, x: Array) -> Matrix:
        """Return the basis matrix ``(row_count, size)``, sparse or dense, at ``x`` in original
        units.
        """


@dataclass(frozen=True)
class Prior:
    """A smooth term's penalty, as independent Gaussian priors on reparameterized variables.

    ``transform`` ``(basis_size, variable_count)`` maps variables to basis coefficients. ``groups``
    ``(group_count, variable_count)`` maps the estimated variance components to the variables'
    variances. ``slopes`` indexes the unpenalized variables, at most one per covariate. The basis
    functions in the mask ``constant`` sum to one, and the variables in the mask ``nonnegative`` are
    at least zero. ``components`` gives each tensor component's variables. Where the basis depends
    on the response, standard errors multiply each prior variance by ``undersmoothing_factor``.
    ``min_variances`` bounds each group's variance, relative to that of the response's mean.
    """

    transform: Array
    groups: Array
    slopes: Array
    constant: Array
    nonnegative: Array | None = None
    components: Mapping[TensorComponent, slice] = field(default_factory=dict)
    undersmoothing_factor: Array | float = 1.0
    min_variances: Array | float = 0.0

    @property
    def group_keys(self) -> list[tuple[int, int]]:
        """Each variance group's component number, and its index within that component."""
        starts = [span.start for span in self.components.values()]
        components = [bisect(starts, loadings.argmax()) for loadings in self.groups]
        return [(index, i - components.index(index)) for i, index in enumerate(components)]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SmoothBlock(TermBlock, ReducibleBlock):
    """A penalized basis expansion. ``to_function`` maps basis coefficients to the fitted function.

    The slopes of monotone covariates (``constrained``) are variables, because the constraints
    involve them; the other slopes are unpenalized columns. Call ``with_penalties`` before solving.
    Dependence among rows has multiplied each penalty by its entry of ``design_effects``.
    """

    has_small_basis = True
    supports_pointwise = True

    basis: Basis
    prior: Prior
    shape_constraints: ShapeConstraints | ExtendedConstraints
    basis_matrix: DesignMatrix
    to_function: Callable[[Array], Function]
    unconstrained_slopes: Array
    constrained_slopes: Array
    penalized_variables: Array
    penalties: Array
    design_effects: Array
    unpenalized_names: list[str]
    size: int
    description: str
    is_constrained: bool = True

    @classmethod
    def from_basis(
        cls,
        basis: Basis,
        prior: Prior,
        shape: ShapeConstraints,
        basis_matrix: DesignMatrix,
        names: Sequence[str],
        constrained: Array,
        to_function: Callable[[Array], Function],
        description: str,
        **fields: Any,
    ) -> Self:
        """Return the unpenalized block. ``fields`` are those that a subclass adds."""
        return cls(
            basis=basis,
            prior=prior,
            shape_constraints=shape,
            basis_matrix=basis_matrix,
            to_function=to_function,
            unconstrained_slopes=prior.slopes[~constrained],
            constrained_slopes=prior.slopes[constrained],
            penalized_variables=np.flatnonzero(prior.groups.any(axis=0)),
            penalties=np.zeros(prior.transform.shape[1]),
            design_effects=np.ones(prior.transform.shape[1]),
            unpenalized_names=[name for name, flag in zip(names, constrained) if not flag],
            size=prior.transform.shape[1] - int(np.count_nonzero(~constrained)),
            description=description,
            **fields,
        )

    @cached_property
    def constraint_matrix(self) -> Matrix:
        if not self.is_constrained:
            return np.zeros((0, len(self.penalties)))
        return self.shape_constraints.matrix

    @cached_property
    def variables(self) -> Array:
        if not self.is_constrained:
            return self.penalized_variables
        return np.delete(np.arange(self.constraint_matrix.shape[1]), self.unconstrained_slopes)

    @property
    def unpenalized_columns(self) -> Array:
        return self.basis_matrix @ self.prior.transform[:, self.unconstrained_slopes]

    @cached_property
    def constrained_slope_columns(self) -> Array:
        return self.basis_matrix @ self.prior.transform[:, self.constrained_slopes]

    @property
    def groups(self) -> Array:
        """The prior's ``groups``, restricted to the penalized variables."""
        return self.prior.groups[:, self.penalized_variables]

    def with_penalties(self, penalties: Array) -> "SmoothBlock":
        """Return the block with ``penalties`` ``(variable_count,)`` on the prior's variables."""
        return replace(self, penalties=penalties)

    def with_directions(self, directions: Array) -> Self:
        """Return the block with an added variable for each column of ``directions``
        ``(variable_count, added_count)``, in a last group whose minimum variance is one.

        This adds ``directions @ directions.T`` to the prior covariance, and keeps the shape.
        """
        prior, (count, added_count) = self.prior, directions.shape
        ones = np.ones(added_count)
        extended = replace(
            prior,
            transform=np.hstack([prior.transform, prior.transform @ directions]),
            groups=linalg.block_diag(prior.groups, ones),
            nonnegative=None,
            undersmoothing_factor=np.append(np.full(count, prior.undersmoothing_factor), ones),
            min_variances=np.append(np.full(len(prior.groups), prior.min_variances), 1),
        )
        constraints = ExtendedConstraints(self.shape_constraints, directions, prior.nonnegative)
        return replace(
            self,
            prior=extended,
            shape_constraints=constraints,
            penalized_variables=np.flatnonzero(extended.groups.any(axis=0)),
            penalties=np.pad(self.penalties, (0, added_count)),
            design_effects=np.append(self.design_effects, ones),
        )

    def with_basis_matrix(self, basis_matrix: Matrix) -> "SmoothBlock":
        """Return the block with another ``basis_matrix`` ``(row_count, basis_size)``."""
        return replace(self, basis_matrix=as_design_matrix(basis_matrix))

    def drop_constraints(self) -> "SmoothBlock":
        """Return the block without shape constraints, slopes or penalties."""
        prior, penalties = replace(self.prior, nonnegative=None), np.zeros(len(self.penalties))
        return replace(self, prior=prior, penalties=penalties, is_constrained=False)

    def get_initial_working_set(self) -> WorkingSet:
        return WorkingSet(self.variables, np.arange(self.constraint_matrix.shape[0]))

    def build_columns(self, variables: Array) -> Array:
        return self.basis_matrix @ self._pad_zeros(self.prior.transform)[:, variables]

    def evaluate_columns(self, x: Array) -> tuple[Array, Array]:
        columns = self.basis(x) @ self._pad_zeros(self.prior.transform)
        return columns[:, self.unconstrained_slopes], columns[:, self.variables]

    def get_piecewise_structure(self) -> PiecewiseStructure | None:
        return _get_structure(self.basis)

    def compute_fitted(self, point: BlockSolution) -> Array:
        return self.basis_matrix @ (self.prior.transform @ self._scatter_solution(point))

    def build_constraints(self, working: WorkingSet) -> Constraints:
        mask = np.zeros(0, dtype=bool) if self.prior.nonnegative is None else self.prior.nonnegative
        matrix = -densify_small(self.constraint_matrix)[:, working.variables]
        return Constraints(
            self._pad_zeros(mask)[working.variables], matrix, np.zeros(matrix.shape[0])
        )

    def get_penalty(self, variables: Array) -> Array:
        return self._pad_zeros(self.penalties)[variables]

    def reduce_basis(self, working: WorkingSet) -> ReducedBlock:
        reduced = self.with_basis_matrix(_build_identity(self.basis.size))
        unconstrained = self.unconstrained_slopes if self.is_constrained else self.prior.slopes
        null_space = np.column_stack([self.prior.constant, self.prior.transform[:, unconstrained]])
        return ReducedBlock(reduced, self.basis_matrix, null_space, True, self.basis_matrix)

    def build_function(self, unpenalized_coef: Array, point: BlockSolution) -> Function:
        coef = self._scatter_solution(point)
        coef[self.unconstrained_slopes] = unpenalized_coef
        return self.to_function(self.prior.transform @ coef)

    def _scatter_solution(self, point: BlockSolution) -> Array:
        """Return all the prior's variables at ``point``, with zeros for the
        unconstrained slopes.
        """
        coef = np.zeros(self.constraint_matrix.shape[1])
        coef[point.working_set.variables] = point.coefficients
        return coef[: len(self.penalties)]

    def _pad_zeros(self, values: Array) -> Array:
        """Append zeros to ``values`` for the constraints' auxiliary variables."""
        extra = np.zeros(
            (*values.shape[:-1], self.constraint_matrix.shape[1] - values.shape[-1]), values.dtype
        )
        return np.concatenate([values, extra], axis=-1)


@lru_cache
def _build_identity(size: int) -> Matrix:
    return sparse.eye_array(size, format="csr")


def _get_structure(basis: Basis) -> PiecewiseStructure | None:
    if not isinstance(basis, SplineBasis):
        return None
    box, components = basis.box, basis.components
    mains = basis.main_marginals  # an interaction's knots are among theirs
    knots = [np.unique(a + w * m.knots) for a, w, m in zip(box.start, box.width, mains)]
    degrees = [marginal.degree for marginal in mains]
    return PiecewiseStructure([c.axes for c in components], degrees, knots)


def build_basis_matrix(basis: Basis, x: Array) -> DesignMatrix:
    """Return the basis matrix at ``x``; for very many rows, a matrix-free tiled operator."""
    # The operator interpolates continuous, at most cubic functions between the knots.
    is_tileable = (
        x.shape[1] == 2
        and isinstance(basis, SplineBasis)
        and all(1 <= m.degree <= 3 and m.domain == (0, 1) for m in basis.main_marginals)
    )
    structure = _get_structure(basis) if is_tileable else None
    if structure and should_use_tensor_operator(len(x), structure.knots):
        return TensorOperator(basis, structure.knots, x)
    return as_design_matrix(basis(x))
