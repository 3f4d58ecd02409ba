"""The inner-product space of the solver's vectors: by default, weighted residualized rows."""

import numpy as np

from shapeform.arrays import Array, Matrix
from shapeform.linalg.design_matrix import DesignMatrix
from shapeform.linalg.residualizer import Residualizer

# A column with a smaller relative residual is collinear with the unpenalized columns. Using it
# would need coefficients so large that the fitted function could not be evaluated.
COLLINEAR_RTOL = 1e-11
_CANCELLATION_RTOL = 1e-3  # below this relative norm, a projected column is reorthogonalized


class ResidualSpace:
    """The vectors of ``residualizer``, with the unpenalized columns and effects projected out.

    ``target`` is the response as such a vector, and ``size`` is the row count.
    """

    def __init__(self, residualizer: Residualizer, target: Array) -> None:
        self.residualizer, self.target = residualizer, target
        self.size, self.weights = len(residualizer.sqrt_weights), residualizer.sqrt_weights**2

    @property
    def full_space(self) -> "ResidualSpace":
        """The space on the rows that this space represents."""
        return self

    def embed_columns(self, columns: Array) -> tuple[Array, Array, Array, Array]:
        """Return ``columns`` ``(size, k)`` as ``k`` row vectors, their ``apply_gram`` images,
        and their norms ``(k,)`` after and before projection.
        """
        new = self.residualizer.embed_values(columns.T)
        raw_norm = np.sqrt(np.einsum("ij,ij->i", new, new))
        self.residualizer.residualize(new)
        norm = np.sqrt(np.einsum("ij,ij->i", new, new))
        if (is_small := norm < _CANCELLATION_RTOL * raw_norm).any():
            new[is_small] = self.residualizer.residualize(new[is_small])
        return new, new, norm, raw_norm

    def apply_gram(self, vectors: Array) -> Array:
        """Apply this space's Gram matrix to ``vectors`` ``(..., size)``."""
        return vectors

    def compute_squared_norm(self, vector: Array) -> float:
        return max(0.0, float(vector @ self.apply_gram(vector)))

    def residualize(self, vector: Array) -> Array:
        return self.residualizer.residualize(vector)

    def compute_scores(self, vector: Array) -> Array:
        """Return ``s`` ``(size,)`` such that ``s @ column`` is a column's inner product with
        ``vector``.
        """
        return self.residualizer.sqrt_weights * vector[: self.size]

    def build_norm_bound_vector(self, column: Array) -> Array:
        """Return the vector of `PricingData.norm_bound_vector` for ``column`` ``(size,)``."""
        (vector,), _, (norm,), (raw_norm,) = self.embed_columns(column[:, None].copy())
        return (
            self.compute_scores(vector) / norm
            if norm > COLLINEAR_RTOL * raw_norm
            else np.zeros(self.size)
        )

    def embed_values(self, values: Array) -> Array:
        """Convert ``values`` ``(size,)``, a combination of a block's columns, to a vector."""
        return self.residualize(self.residualizer.embed_values(values))

    def expand_to_rows(self, values: Array) -> Array:
        """Map ``values`` ``(size,)``, a combination of a block's columns, to ``(row_count,)``."""
        return values

    def prolongate(
        self, residual: Array, onto: "ResidualSpace | None" = None
    ) -> tuple["ResidualSpace", Array]:
        """Map ``residual`` to the ancestor space ``onto``, by default the full space."""
        return self, residual

    def restrict_gram(self, basis: DesignMatrix) -> tuple[Matrix, Array]:
        """Return the Gram matrix of ``basis`` ``(size, k)`` and its products with the unpenalized
        basis.
        """
        unpenalized, sqrt_w = self.residualizer.basis[: self.size], self.residualizer.sqrt_weights
        return basis.compute_gram(self.weights), basis.compute_cross_product(unpenalized, sqrt_w)
