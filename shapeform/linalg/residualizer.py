"""Project out the unpenalized columns by QR (Frisch-Waugh-Lovell), and detect collinear ones.

With an intercept and the column 1, 2, 3, the vector 1, 4, 4 has the coefficients 0 and 1.5, and the
residuals -0.5, 1, -0.5. The other variables are fitted to the residuals, so these two are never in
a working set.
"""

import numpy as np
from scipy import sparse
from scipy.linalg import blas, lapack

from shapeform.arrays import Array, Matrix
from shapeform.linalg.absorption import Absorption
from shapeform.linalg.factor_codes import FactorCodes
from shapeform.linalg.factorizations import solve_upper

# A column is collinear if its residual on the earlier columns is below these fractions of its
# standard deviation and of its mean, which bounds the rounding of its raw values.
_STD_RTOL, _MEAN_RTOL = 1e-10, 1e-14
_NULL_SPACE_FACTOR = 100  # multiple of the rank tolerance below which a contribution is rounding
_MIN_RECURSIVE_WIDTH = 32  # columns, from which LAPACK's recursive QR is up to three times faster
_BATCH_ENTRIES = 500_000  # entries per batch when absorbing effects


class Residualizer:
    """An orthonormal ``basis`` of the weighted ``columns`` ``(row_count, k)``, from left to right.

    Vectors are premultiplied by ``sqrt_weights``, and ``weights`` sum to one. With ``intercept``
    the first column is constant. The ``effects`` are projected out before the other columns.
    For each level with a positive ``ridge``, a vector has one more entry, so that its squared norm
    includes the penalty.
    """

    def __init__(
        self,
        columns: Array,
        weights: Array,
        intercept: bool,
        effects: FactorCodes | None = None,
        ridge: Array | float = 0.0,
    ) -> None:
        count = columns.shape[1]
        self.sqrt_weights, self.intercept = np.sqrt(weights), intercept
        self.means = weights @ columns if intercept else np.zeros(count)
        self.means[:1] = 0
        self._penalized_count = np.count_nonzero(ridge)
        centered = np.zeros((len(weights) + self._penalized_count, count), order="F")
        np.subtract(columns, self.means, out=centered[: len(weights)])
        centered[: len(weights)] *= self.sqrt_weights[:, None]
        std = np.sqrt(np.einsum("ij,ij->j", centered, centered))
        self.absorption = Absorption(effects, self.sqrt_weights, ridge) if effects else None
        # Fixed effects span the constant. It stays the first basis vector, to carry the mean.
        self.absorbs_intercept = bool(intercept and effects and not np.all(ridge))
        for batch in _split_batches(centered.T[int(self.absorbs_intercept) :]) if effects else ():
            self._absorb(batch)
            self._absorb(batch)  # reorthogonalization
        self.rank_tolerance = _STD_RTOL * std + _MEAN_RTOL * np.abs(self.means)
        basis, self.r_factor = compute_thin_qr(centered)
        self.kept = np.arange(count)
        if (
            len(self.r_factor) < count
            or (abs(self.r_factor.diagonal()) <= self.rank_tolerance).any()
        ):
            self.kept, rotation = _select_independent(self.r_factor, self.rank_tolerance)
            basis, self.r_factor = np.asfortranarray(basis @ rotation), rotation.T @ self.r_factor
        self.basis = basis

    @property
    def rank(self) -> int:
        return len(self.kept)

    @property
    def dimension(self) -> int:
        """The rank together with the effects."""
        return self.rank + (self.absorption.rank - self.absorbs_intercept if self.absorption else 0)

    def build_spanning_matrix(self) -> Matrix:
        """Return sparse columns that span the basis and the effects."""
        absorption = self.absorption
        dummies = [absorption.augmented * (1 / absorption.norms)] if absorption else []
        return sparse.hstack([sparse.csc_array(self.basis), *dummies], format="csc")

    def embed_values(self, values: Array) -> Array:
        """Return unweighted ``values`` ``(..., row_count)`` as vectors, not yet residualized."""
        vectors = values * self.sqrt_weights
        if not self._penalized_count:
            return vectors
        return np.concatenate([vectors, np.zeros((*vectors.shape[:-1], self._penalized_count))], -1)

    def residualize(self, vectors: Array) -> Array:
        """Project the basis out of a vector, or out of each row of a matrix, in place."""
        self._absorb(vectors)
        coords = vectors @ self.basis
        if vectors.ndim == 2 and vectors.flags.c_contiguous and coords.size:  # with no temporary
            blas.dgemm(-1.0, self.basis, coords.T, 1.0, vectors.T, overwrite_c=True)
        else:
            vectors -= coords @ self.basis.T
        return vectors

    def release_basis(self) -> Array:
        """Return the unweighted basis, computed in place. No projection is possible afterwards."""
        columns = self.basis
        del self.basis
        columns /= self.sqrt_weights[:, None]
        return columns

    def compute_coefficients(self, values: Array) -> Array:
        """Return the coefficients ``(k,)`` for unweighted ``values``; zero for a
        collinear column.
        """
        mean = self.sqrt_weights**2 @ values if self.intercept else 0.0  # avoids cancellation
        coefficients = self._uncenter(self._solve(self.embed_values(values - mean) @ self.basis))
        coefficients[:1] += mean
        return coefficients

    @property
    def coefficient_map(self) -> Array:
        """The matrix ``(k, rank)`` that maps coordinates in the basis to coefficients."""
        return self._uncenter(self._solve(np.eye(self.rank)))

    def compute_null_space(self, is_centered: bool = True) -> Array:
        """Return a basis ``(k, k - rank)`` of the null space of the columns, which are centered if
        ``is_centered``. The two bases differ only in the intercept's row.
        """
        count = self.r_factor.shape[1]
        dropped = np.delete(np.arange(count), self.kept)
        null = -self._solve(self.r_factor[:, dropped])
        contributions = np.abs(null) * np.linalg.norm(self.r_factor, axis=0)[:, None]
        tolerance = _NULL_SPACE_FACTOR * self.rank_tolerance[dropped]
        null[contributions <= tolerance] = 0
        null[dropped, np.arange(len(dropped))] = 1
        if not is_centered:
            shifts = self.means @ null
            null[:1] -= np.where(np.abs(shifts) <= tolerance, 0, shifts)
        return null

    def _absorb(self, vectors: Array) -> None:
        if self.absorption:
            self.absorption.residualize(vectors)

    def _solve(self, rotated: Array) -> Array:
        full = np.zeros((self.r_factor.shape[1], *rotated.shape[1:]))
        full[self.kept] = solve_upper(self.r_factor[:, self.kept], rotated)
        return full

    def _uncenter(self, coefficients: Array) -> Array:
        coefficients[:1] -= self.means @ coefficients
        return coefficients


def _split_batches(vectors: Array) -> list[Array]:
    """Split ``vectors`` into views. Long rows go singly, as a sparse product would copy them."""
    return np.array_split(vectors, np.clip(vectors.size // _BATCH_ENTRIES, 1, max(len(vectors), 1)))


def compute_thin_qr(matrix: Array) -> tuple[Array, Array]:
    """Return the economic QR factors of ``matrix`` ``(row_count, k)``, overwriting it."""
    size = min(matrix.shape)
    if not size:
        return matrix[:, :0], matrix[:0]
    if size < _MIN_RECURSIVE_WIDTH:
        packed, scalars, _, _ = lapack.dgeqrf(matrix, overwrite_a=True)
        r_factor = np.triu(packed[:size])
        return lapack.dorgqr(packed[:, :size], scalars, overwrite_a=True)[0], r_factor
    packed, block, _ = lapack.dgeqrt(size, matrix, overwrite_a=True)
    r_factor, reflectors = np.triu(packed[:size]), packed[:, :size]
    reflectors[:size] = np.tril(reflectors[:size], -1) + np.eye(size)
    # The routine's Q is I - V T V', with the reflectors V and the block T.
    right = np.triu(block) @ reflectors[:size].T
    basis = blas.dtrmm(-1.0, right, reflectors, side=1, overwrite_b=True)
    basis[:size] += np.eye(size)
    return basis, r_factor


def _select_independent(r_factor: Array, tolerance: Array) -> tuple[Array, Array]:
    """Gram-Schmidt that skips collinear columns. Pivoting would not keep the earlier ones."""
    basis = np.zeros((len(r_factor), min(r_factor.shape)), order="F")
    kept: list[int] = []
    for index, column in enumerate(r_factor.T):
        previous = basis[:, : len(kept)]
        for _ in range(2):
            column = column - previous @ (column @ previous)
        if (norm := np.linalg.norm(column)) > tolerance[index] and len(kept) < basis.shape[1]:
            basis[:, len(kept)] = column / norm
            kept.append(index)
    return np.array(kept, dtype=int), basis[:, : len(kept)]
