"""Correct the Gram matrix of REML from the information ``W`` to a profiled loss's ``W - C``.

The corrected model subtracts ``step @ C @ step``, where the step leads from the current ``eta``.
That vanishes at convergence, so it changes the penalties and the rate, but not the equations of the
fit. Effects are eliminated under ``W``, and the step counts only within their levels. This keeps the
Gram matrix positive semidefinite under any ridge on random effects.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import linalg, sparse

from shapeform.arrays import Array
from shapeform.linalg.absorption import Absorption
from shapeform.linalg.design_matrix import DesignMatrix, IndexedMatrix, hstack_columns
from shapeform.losses.profiled import GramCorrection
from shapeform.solvers.master_problem import MasterProblem
from shapeform.solvers.qp.quadratic_program import QuadraticProgram


class ProfileCorrection:
    """The ``correction`` at ``eta`` ``(row_count,)`` of the least squares problem ``master``.

    ``excess`` is the Gram matrix under ``C`` of minus the step at zero, the unpenalized basis and the
    smooth columns ``hstack(bases) @ transform``, within the levels of ``absorption``.
    """

    def __init__(
        self,
        correction: GramCorrection,
        master: MasterProblem,
        eta: Array,
        pattern_index: Array,
        bases: Sequence[DesignMatrix],
        transform: Array,
        absorption: Absorption | None,
    ) -> None:
        space, self.correction, self.eta = master.space, correction, eta
        sqrt_weights = space.residualizer.sqrt_weights
        pattern_eta = np.empty(space.size)
        pattern_eta[pattern_index] = eta
        offset = (
            pattern_eta - master.program.response
        ) / master.scale + space.target / sqrt_weights
        basis = space.residualizer.basis / sqrt_weights[:, None]
        columns = hstack_columns(np.column_stack([offset, basis]), *bases)
        transform = linalg.block_diag(np.eye(1 + basis.shape[1]), transform)
        self.basis = basis[pattern_index]
        self.projection = columns.compute_cross_product(basis, space.weights) @ transform
        if absorption:
            sums = absorption.compute_cross_product(columns) @ transform
            transform = np.vstack([transform, -absorption.solve_normal_equations(sums)])
            dummies = sparse.diags_array(1 / sqrt_weights) @ absorption.dummies
            columns = hstack_columns(columns, dummies)
        if space.size < len(eta):
            columns = IndexedMatrix(columns, pattern_index)
        self.excess = correction.compute_gram(columns, transform)

    def correct_program(self, qp: QuadraticProgram) -> QuadraticProgram:
        """Return ``qp``, from which the unpenalized basis was eliminated, under ``W - C``."""
        rank = self.basis.shape[1]
        unpenalized = slice(1, 1 + rank)
        others = np.delete(np.eye(len(self.excess)), unpenalized, axis=1)
        others[unpenalized, 1:] = -self.projection[:, 1 + rank :]
        cross = self.excess[unpenalized] @ others
        inverse = linalg.pinvh(np.eye(rank) - self.excess[unpenalized, unpenalized])
        excess = others.T @ self.excess @ others + cross.T @ inverse @ cross
        return replace(
            qp,
            gram=qp.gram - excess[1:, 1:],
            linear_term=qp.linear_term - excess[0, 1:],
            constant=qp.constant - excess[0, 0],
        )

    def refit_unpenalized(self, fitted: Array) -> Array:
        """Return ``fitted``, whose unpenalized part is optimal under ``W``, with that of ``W - C``."""
        corrected = self.correction.apply(self.basis)
        inverse = linalg.pinvh(np.eye(self.basis.shape[1]) - self.basis.T @ corrected)
        return np.asarray(fitted + self.basis @ (inverse @ ((fitted - self.eta) @ corrected)))
