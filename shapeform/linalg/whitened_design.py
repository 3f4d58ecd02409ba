"""The columns of a penalized regression in *coordinates* whose Hessian is the identity.

`Residualizer` orthonormalizes the unpenalized columns, `Absorption` eliminates fixed and random
effects, and `PenalizedLeastSquares` factors what remains (block Cholesky factorization). The
estimate is then a weighted sum of the responses, a row's leverage is its weight times its squared
norm, and an equality is an orthogonal projection. The matrix ``columns @ transform`` is never
formed in full, because ``columns`` can be sparse or implicit.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg, sparse

from shapeform.arrays import Array
from shapeform.linalg.absorption import Absorption
from shapeform.linalg.design_matrix import DenseMatrix, DesignMatrix, hstack_columns, iter_chunks
from shapeform.linalg.penalized_least_squares import PenalizedLeastSquares
from shapeform.linalg.residualizer import Residualizer

_GRAM_RTOL = 1e-14  # rounding error of a Gram matrix, relative to its diagonal


@dataclass(frozen=True)
class WhitenedDesign:
    """``columns`` has the ``orthonormal`` basis of ``residualizer``, the penalized bases, and the
    dummies of ``absorption`` if a coordinate needs them.

    The other matrices have a column for each coordinate. ``transform`` maps to coefficients of
    ``columns``, ``to_unpenalized`` and ``to_basis`` to those of the given columns, and
    ``to_variables`` to the penalized variables. ``loadings`` has a row for each random level: its
    effect's contribution to the estimate, in residual standard deviations.
    """

    residualizer: Residualizer
    orthonormal: Array
    absorption: Absorption | None
    columns: DesignMatrix
    transform: Array
    to_unpenalized: Array
    to_basis: Array
    to_variables: Array
    loadings: Array

    @classmethod
    def from_blocks(
        cls,
        residualizer: Residualizer,
        bases: Sequence[DesignMatrix],
        variables: Array,
        random: Absorption | None,
        basis_gram: Array | None = None,
    ) -> "WhitenedDesign":
        """Whiten the columns of ``residualizer``, whose basis is released, and the ``bases``.

        ``variables`` ``(basis_size, variable_count)`` maps variables of unit ridge penalty to
        coefficients of all ``bases``. ``random`` absorbs any fixed effects and the random ones.
        ``basis_gram`` is the weighted Gram matrix of the ``bases``, if it is known.
        """
        sqrt_weights, rank = residualizer.sqrt_weights, residualizer.rank
        orthonormal, absorption = residualizer.release_basis(), random or residualizer.absorption
        columns = hstack_columns(orthonormal, *bases) if bases else DenseMatrix(orthonormal)
        transform, hessian, jitter = np.eye(rank), np.eye(rank), np.zeros(rank)
        to_variables = loadings = np.zeros((0, rank + variables.shape[1]))
        if bases:
            if basis_gram is None:
                gram = columns.compute_gram(sqrt_weights**2)
            else:
                cross = columns.compute_cross_product(orthonormal, sqrt_weights**2)
                gram = np.block([[cross], [cross[:, rank:].T, basis_gram]])
            projected = np.vstack([-(gram[:rank, rank:] @ variables), variables])
            transform = np.hstack([np.eye(len(projected), rank), projected])
            hessian = linalg.block_diag(hessian, projected.T @ (gram @ projected))
            # Rounding error in the Gram matrix could outweigh a very small penalty.
            norms = gram.diagonal()[rank:] @ variables**2
            jitter = np.append(jitter, _GRAM_RTOL * len(norms) * norms)
        if absorption and (bases or random):
            sums = absorption.compute_cross_product(columns) @ transform
            if residualizer.absorption:  # the constant keeps its coordinate beside fixed effects
                sums[:, 0] = 0
            effects = absorption.solve_normal_equations(sums)
            hessian -= sums.T @ effects
            transform = np.vstack([transform, -effects])
            dummies = sparse.diags_array(1 / sqrt_weights) @ absorption.dummies
            columns = hstack_columns(columns, dummies)
            scales = np.sqrt(absorption.ridge) / absorption.norms
            loadings = scales[scales > 0, None] * effects[scales > 0]
        if bases or random:
            penalty = np.repeat([0.0, 1.0], [rank, variables.shape[1]])
            factor = PenalizedLeastSquares.from_gram(hessian, penalty, jitter).covariance_factor
            transform, to_variables, loadings = transform @ factor, factor[rank:], loadings @ factor
        to_unpenalized = residualizer.coefficient_map @ transform[:rank]
        maps = to_unpenalized, transform[rank : rank + len(variables)], to_variables, loadings
        return cls(residualizer, orthonormal, absorption, columns, transform, *maps)

    @property
    def is_penalized(self) -> bool:
        """Whether there are penalized variables or random effects."""
        return bool(len(self.to_variables) or len(self.loadings))

    def compute_log_determinant(self) -> float:
        """Return the log-determinant of the Hessian, with the effects, less the penalty's."""
        factor = np.vstack([self.to_unpenalized[self.residualizer.kept], self.to_variables])
        effects = self.absorption.compute_log_determinant() if self.absorption else 0.0
        return float(effects - 2 * np.linalg.slogdet(factor)[1])

    def restrict(self, normals: Array) -> "WhitenedDesign":
        """Return the design that cannot vary along the orthonormal rows of ``normals``."""
        transform, loadings = (m - m @ normals.T @ normals for m in (self.transform, self.loadings))
        return replace(self, transform=transform, loadings=loadings)

    def solve(self, values: Array) -> Array:
        """Return the estimate, in coordinates, for each column of ``values`` ``(row_count, ...)``."""
        weighted = values.T * self.residualizer.sqrt_weights**2
        return np.asarray(weighted @ self.columns @ self.transform).T

    def estimate_effects(self, values: Array) -> Array:
        """Return the effects ``(level_count,)`` in a fit to ``values`` ``(row_count,)``."""
        assert self.absorption and self.is_penalized
        norms = self.absorption.norms
        adjustment = self.transform[-len(norms) :] @ self.solve(values) / norms
        return np.asarray(self.absorption.estimate_effects(values) + adjustment)

    def compute_unit_leverage(self) -> Array:
        """Return each row's leverage per unit weight ``(row_count,)``, including all effects."""
        norms = self.columns.compute_squared_row_norms(self.transform)
        # Fixed effects span the constant, which is also the first coordinate.
        norms -= bool(self.residualizer.absorption)
        return norms + self.absorption.unit_leverage if self.absorption else norms

    def residualize(self, values: Array) -> Array:
        """Return the residuals of each column of ``values`` ``(row_count, column_count)``."""
        residual = np.array(values, dtype=float, order="F")
        self.residualize_in_place(residual)
        return residual

    def residualize_in_place(self, values: Array) -> None:
        """Overwrite ``values`` ``(row_count, column_count)`` with its residuals."""
        weights = self.residualizer.sqrt_weights**2
        if len(self.loadings):  # shrinkage is no projection, so it must follow the estimate
            values -= weights @ values
            estimates = self.solve(values)
            self._remove_effects(values)
        else:
            self._remove_effects(values)
            chunks = list(iter_chunks(len(weights), self.residualizer.rank + values.shape[1]))
            products = [self.orthonormal[s].T * weights[s] @ values[s] for s in chunks]
            coefficients = np.sum(products, axis=0)
            for chunk in chunks:
                values[chunk] -= (coefficients.T @ self.orthonormal[chunk].T).T
            if not self.is_penalized:
                return
            estimates = self.solve(values)
        values -= self.columns @ (self.transform @ estimates)

    def _remove_effects(self, values: Array) -> None:
        if self.absorption:
            values *= self.absorption.sqrt_weights[:, None]
            self.absorption.residualize(values.T)
            values /= self.absorption.sqrt_weights[:, None]
